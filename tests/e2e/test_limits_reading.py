"""The limits on reading a trace, passed under a memory cap."""

import contextlib
import json
import socket
import sqlite3
from pathlib import Path

import pytest

from export_support import private_network
from harness import program, start
from limits_support import batch, cap, cap_running, capped
from perfetto_mock import pb
from report_support import BEGIN, END, INSTANT, MS, START, MadeTrace, explain, report
from test_viewing import HOSTED, serve


def test_a_deep_function_graph_leaves_a_report_as_it_was():
    made = MadeTrace()
    made.thread(7, "app")
    made.switch(0, 0, 7)
    made.span(7, "call", MS, 9 * MS)
    before = report(made.save())["spans"]
    for depth in range(1000):
        made.kernel(2 * MS + depth, 0, 437, [(1, depth), (2, 1)])
    for depth in reversed(range(1000)):
        made.kernel(3 * MS - depth, 0, 438, [(2, depth), (3, 1)])
    assert report(made.save())["spans"] == before


@pytest.mark.parametrize("cpu, is_read, is_cut", [
    (1023, True, True), (1024, True, False), (8191, True, False), (8192, False, False),
    (2**32 - 1, False, False)])
def test_cpus(cpu, is_read, is_cut):
    made = MadeTrace()
    made.thread(7, "app")
    made.span(7, "span", 0, 9 * MS)
    made.switch(MS, cpu, 7)
    made.switch(2 * MS, cpu, 0)
    capped("export", "--format=perfetto", "-o", "cut", made.save())
    for path, is_there in ("made.pftrace", is_read), ("cut", is_cut):
        rows = json.loads(capped("report", "--json", path).stdout)["processes"]
        assert sum(row["cpu_ns"] for row in rows) == MS * is_there


@pytest.mark.parametrize("count, tid", [(16, 7), (17, None), (10_000, None)])
def test_tracks_between_an_event_and_its_thread(count, tid):
    made, track = MadeTrace(), 7
    made.thread(7, "app")
    for _ in range(count):
        track = made.track("below", track)
    made.span(track, "span", 0, MS)
    capped("export", "-o", "made.db", made.save())
    with contextlib.closing(sqlite3.connect("made.db")) as database:
        assert database.execute("select tid from slice left join thread on thread.id = thread_id"
                                ).fetchall() == [(tid,)]


def test_a_time_centuries_ahead():
    made = MadeTrace()
    made.thread(7, "app")
    for name, time_ns in ("now", START), ("latest", 2**62), ("later", 2**62 + 1):
        made.event(time_ns - START, 7, INSTANT, name)
    shown = capped("export", "--format=json", made.save()).stdout
    assert [event["name"] for event in json.loads(shown)["traceEvents"] if event["ph"] == "i"] == [
        "now", "latest"]


def test_a_chain_of_wakers():
    made, tids = MadeTrace(), range(10, 30)
    for tid in tids:
        made.thread(tid, "link")
    made.event(0, 10, BEGIN, "request")
    for step, tid in enumerate(tids):
        made.switch(step, 0, tid)
    for step, tid in enumerate(reversed(tids[:-1])):
        made.wake(100 * MS + 2 * step, 0, tid)
        made.switch(100 * MS + 2 * step + 1, 0, tid)
    made.event(101 * MS, 10, END)
    (_, cause), followed = explain(made.save(), "request"), 0
    while "meanwhile" in cause:
        cause, followed = cause["meanwhile"]["causes"][0], followed + 1
    assert (followed, cause["waker"]["tid"]) == (8, 19)


@pytest.mark.plain
def test_too_many_events_for_a_browser():
    instant = pb((1, pb((8, 1), (10, 1), (11, pb((9, 3))))))
    Path("trace").write_bytes(batch(instant * 100_001) * 100)
    with private_network():
        viewer = start(*cap(1024), program("kymo"), "open", "-n", "trace")
        viewer.wait_for("10,000,100 events may be too many for a browser; `kymo export")


def test_a_page_of_a_large_trace():
    made = MadeTrace()
    for pid in range(1, 251):
        made.thread(pid, "app")
        made.span(pid, f"span{pid}", 0, MS)
        made.memory(0, pid, 1024)
        made.memory(MS, pid, 1024 + pid)
    for stack in range(2100):
        made.sample(stack, 1, "main", f"light{stack}", *["deep"] * 98)
    for time in range(5):
        made.sample(time, 1, "main", "heavy")
    capped("report", "--html", "page.html", made.save())
    page = Path("page.html").read_text()
    data, _ = json.JSONDecoder().raw_decode(page, page.index('{"report":'))
    assert (len(data["report"]["spans"]), len(data["resident"])) == (200, 8)
    assert len(report("made.pftrace")["spans"]) == 250
    flame = data["cpu_flame"]
    assert list(zip(flame["names"], flame["nodes"][3::4]))[-2:] == [("main", 2105), ("heavy", 5)]


def test_the_headers_of_a_request():
    def status_of(size):
        """Ends of lines do not count."""
        lines = ["GET / HTTP/1.1", "Host: 127.0.0.1:9001", f"Origin: {HOSTED}", "Fill: "]
        lines[-1] += "n" * (size - len("".join(lines)))
        with socket.create_connection(("127.0.0.1", 9001), timeout=30) as connection:
            connection.sendall("\r\n".join([*lines, "", ""]).encode())
            return int(connection.makefile("rb").readline().split()[1])

    made = MadeTrace()
    made.thread(7, "app")
    made.span(7, "span", 0, MS)
    with private_network():
        server, _, _ = serve(made.save())
        cap_running(server, 256)
        assert [status_of(size) for size in (16384, 16385, 100)] == [404, 400, 404]
