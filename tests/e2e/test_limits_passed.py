"""The limits past which kymo goes on, under a memory cap: what is within them stays right."""

import contextlib
import json
import re
import socket
import sqlite3
import struct
from pathlib import Path

import pytest

from export_support import private_network
from harness import Trace, kymo, need_program, need_root, program, record, run, start, wait_until
from perf_support import samples
from perfetto_mock import (MEMORY, Producer, Thread, Writer, fields, now, pb, plain_instant,
                           sealed_memory)
from report_support import BEGIN, END, INSTANT, MS, START, MadeTrace, explain, report
from serve_support import Consumer, bytecode
from test_descriptors import abstract_sockets
from test_limits import batch, cap, capped_daemon, numbered
from test_perfetto_programs import Session, names
from test_record import SPANS
from test_serve import is_started
from test_watch import Watch, script


def capped(*arguments, **options):
    return run(*cap(1024), program("kymo"), *arguments, **options)


def recorded(*arguments, **options):
    return Trace("trace", capped("record", "-o", "trace", *arguments, **options))


def reach(*arguments):
    return recorded(*SPANS, "--", program("limits-reach"), *arguments, timeout=300)


def cut(size, limit):
    return "n" * size if size <= limit else "n" * (limit - 3) + "…"


@pytest.mark.parametrize("size", [63, 64, 127, 128, 1024, 1025, 4096, 4097, 1 << 24])
def test_long_texts(size):
    trace = reach("text", size).assert_healthy()
    assert trace.rows("""select name, category, key, string_value
                         from slice join args using (arg_set_id) where name like 'nnn%'""") == [
        (cut(size, 1024), cut(size, 127), f"debug.{cut(size, 63)}", cut(size, 4096))]
    assert trace.column("select name from process_counter_track") == [cut(size, 1024)]
    # Each string's length takes two bytes of the room.
    assert trace.column("""select string_value from slice join args using (arg_set_id)
                           where name = 'two' order by key""") == [
        cut(size, 4096), cut(size, min(4096, 5632 - 2 - min(size, 4096)))]


@pytest.mark.parametrize("count", [16, 17])
def test_arguments(count):
    assert reach("arguments", count).column("""select int_value from slice join args
        using (arg_set_id) where name = 'many' order by key""") == list(range(16))


def test_more_call_sites_than_have_room_for_their_names():
    assert names(reach("sites", 5000).assert_healthy()) == {"n" * 1000: 5000}


def test_more_counters_than_get_a_short_id():
    assert tuple(reach("counters", 66000).assert_healthy().row(
        "select count(distinct track_id), count(*) from counter")) == (66000, 2 * 66000)


def test_spans_past_the_depth_are_counted():
    assert reach("depth", 100000).result.summary["spans"] == (2 * 254, 2 * (100000 - 254))


def test_more_open_async_spans_than_are_watched():
    assert reach("async-apart", 66000).result.summary["spans"] == (2 * 66000, 0)
    row, = report("trace")["spans"]
    assert (row["count"], row["unfinished"]) == (66000, 0)


@pytest.mark.plain
def test_live_threads():
    events, lost = reach("threads", 44000).result.summary["spans"]
    assert events >= 35840 and lost and events + lost == 44000


@pytest.mark.parametrize("option, events", [
    (f"--as={100 << 20}", 0), (f"--fsize={(100 << 20) - 1}", 0), (f"--fsize={100 << 20}", 2)])
def test_a_program_with_no_room_for_libkymo_runs_on(option, events):
    result = kymo("record", *SPANS, "--", "prlimit", option, program("limits-reach"), "depth", 1)
    assert result.summary["spans"] == (events, 0)


def deep_async_spans(depth):
    reach("async-nested", depth)


def deep_producer(depth):
    session = Session()
    thread, began_ns = Thread(session.connect().offer()), now()
    for step in range(2 * depth):
        thread.event(*((BEGIN, "level") if step < depth else (END, None)), began_ns + step)
    thread.close()
    session.end()


@pytest.mark.parametrize("make", [deep_async_spans, deep_producer])
def test_slices_deeper_than_perfetto_shows_are_reported_and_exported(make):
    depth = 1000
    make(depth)
    kymo("export", "-o", "deep.db", "trace")
    with contextlib.closing(sqlite3.connect("deep.db")) as database:
        depths, begins, lengths, own, finished = zip(*database.execute(
            "select depth, begin_ns, duration_ns, self_ns, finished from slice "
            "where name = 'level' order by depth"))
    ends = [begin + length for begin, length in zip(begins, lengths)]
    assert depths == tuple(range(depth)) and all(finished)
    assert [*begins, *reversed(ends)] == sorted([*begins, *ends]) and sum(own) == lengths[0]

    kymo("export", "--format=perfetto", "-o", "cut", "trace")
    for path in "trace", "cut":
        row, = report(path)["spans"]
        assert (row["count"], row["unfinished"], row["self_ns"], row["max_ns"]) == (
            depth, 0, lengths[0], lengths[0])
    events = json.loads(kymo("export", "--format=json", "trace").stdout)["traceEvents"]
    assert sorted(round(event["dur"] * 1000) for event in events
                  if event.get("name") == "level" and event["ph"] == "X") == sorted(lengths)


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


@pytest.mark.parametrize("count", [1500, 5000])
def test_a_long_command_line(count):
    words = ["true", *numbered("-I/a/folder/{:04}", count)]
    trace = recorded("--sources=procs", "--", *words).assert_healthy()
    kept = trace.value("select cmdline from process where cmdline like 'true -I%'")
    assert " ".join(words).startswith(kept) and len(kept) >= min(len(" ".join(words)), 32760)
    assert len(kept) <= 32768


@pytest.mark.parametrize("count", [1024, 65536])
def test_a_process_in_many_groups(count):
    """A directory service gives long ids, and they come early in the process's status."""
    need_root()
    process = start("sh", "-c", "kill -STOP $$", extra_groups=range(10**9, 10**9 + count))
    status = wait_until(lambda: re.search(r"State:\tT.*", Path(
        f"/proc/{process.pid}/status").read_text(), re.S), "it to stop")[0]
    trace = recorded("--sources=system", "-d", "0.1", "-p", process.pid).assert_healthy()
    assert trace.column("""select distinct value from counter join counter_track t
                           on t.id = track_id where name = 'mem.rss.file'""") == [
        int(re.search(r"RssFile:\s*(\d+)", status)[1]) * 1024]


def test_a_long_cpp_name_is_demangled():
    names = numbered("Argument{:03}", 200)
    Path("long.cc").write_text(
        "".join(f"struct {name};" for name in names) + "template <class...> void spin() {"
        "for (volatile int i = 0; i < 100000000;) i = i + 1; }"
        f"int main() {{ spin<{', '.join(names)}>(); }}")
    run(need_program("c++"), "long.cc", "-o", "long")
    assert any(sample.stack.endswith(f";main;spin<{', '.join(names)}>;")
               for sample in samples(record("--sources=stacks", "--", "./long")))


def test_a_stack_of_many_frames():
    Path("deep.c").write_text("""int left = 1500;
        void descend(void) { if (left--) descend(); for (int i = 0; i < 1e8 * (left == -1); i++);
                             left--; }
        int main(void) { descend(); }""")
    run(need_program("cc"), "deep.c", "-o", "deep")
    found = samples(recorded("--sources=stacks", "--stack-size=64K", "-F", 99, "--", "./deep"))
    assert ";[cut];" + "descend;" * 1023 in {sample.stack for sample in found}


@pytest.mark.parametrize("depth, root", [(1023, ";"), (1024, ";[cut];"), (8000, ";[cut];")])
def test_an_imported_chain_of_frame_pointers(depth, root):
    ip_tid_time_and_chain, user_part, address = 0x27, 2**64 - 512, 0x1000
    attribute = struct.pack("<II3Q", 1, 128, 0, 1000, ip_tid_time_and_chain).ljust(128, b"\0")
    sample = struct.pack(f"<Q2I{depth + 3}Q", address, 7, 7, MS, depth + 1, user_part,
                         *[address] * depth)
    Path("perf.data").write_bytes(b"PERFILE2" + struct.pack("<Q", 16) + b"".join(
        struct.pack("<IHH", kind, 2, 8 + len(body)) + body
        for kind, body in ((64, attribute), (9, sample))))
    capped("import", "-o", "trace", "perf.data")
    assert [sample.stack for sample in samples(Trace("trace"))] == [root + "?;" * 1023]


def test_statuses_in_one_poll():
    parent = start("sh", "-c", "for i in $(seq 40); do sleep 600 & done; echo ready; wait")
    parent.wait_for("ready")
    trace = recorded("--sources=system", "-d", "0.1", "-p", parent.pid).assert_healthy()
    assert dict(trace.rows("""select name, count(*) from counter join counter_track t
        on t.id = track_id where name in ('mem.rss', 'mem.rss.file') and ts = (select min(ts)
        from counter join process_counter_track t on t.id = track_id) group by 1""")) == {
        "mem.rss": 41, "mem.rss.file": 32}


def test_callers_that_wait():
    watch = Watch()
    name, = (name for _, name in abstract_sockets(watch.process.pid)
             if f"/p{watch.process.pid}/" in name)
    with contextlib.ExitStack() as stack:
        for _ in range(256):
            caller = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            caller.connect(name)
        watch.ask("snap", status=125)
    wait_until(lambda: watch.ask("snap", status=None).status == 0, "room for a caller")


def test_runs_of_a_hook():
    watch = Watch("--on-dump", script("echo >>runs; exec sleep 600"))
    for _ in range(9):
        watch.ask("snap")
    watch.process.wait_for("its last 8 runs have not ended")
    wait_until(lambda: Path("runs").exists() and Path("runs").read_text() == "\n" * 8, "8 runs")


@pytest.fixture
def daemon():
    served = capped_daemon()
    yield served
    served.close()


def session(daemon, *more):
    consumer = Consumer(daemon.consumers)
    consumer.enable((1, pb((1, 1024))), (2, pb((1, pb((1, "track_event"))))), *more)
    assert consumer.call("GetTraceStats")
    return consumer


def test_a_producers_memory(daemon):
    assert [Producer(daemon.producers, memory_fd=sealed_memory(size)).adopted
            for size in (32 << 20, (32 << 20) + 4096, 1 << 40)] == [True, False, False]
    consumer = session(daemon, (6, pb((1, "greedy"), (2, 1 << 20))))
    producer = Producer(daemon.producers, "greedy").offer()
    assert producer.command(MEMORY) and len(producer.memory) == 32 << 20
    consumer.close()


def test_a_producers_descriptors(daemon):
    producer = Producer(daemon.producers)
    descriptor = pb((1, "a"), (99, bytes((64 << 10) - 8)))
    assert len(descriptor) == 64 << 10
    assert [producer.call("RegisterDataSource", (1, descriptor)) == {} for _ in range(17)] == [
        True] * 16 + [False]


def test_a_producers_name(daemon):
    consumer = Consumer(daemon.consumers)
    consumer.enable((1, pb((1, 64))), (2, pb((1, pb((1, "track_event"))), (2, "n" * 1024))))
    assert consumer.call("GetTraceStats")
    assert [is_started(Producer(daemon.producers, "n" * size))
            for size in (1023, 1024, 100_000)] == [False, True, True]
    consumer.close()


def test_a_producer_that_reads_no_replies(daemon):
    producer = Producer(daemon.producers)
    frame = pb((2, 9), (3, pb((1, "ProducerPort"))))  # its reply lists every method
    with pytest.raises(ConnectionError):
        for _ in range(1000):
            producer.socket.sendall((struct.pack("<I", len(frame)) + frame) * 1000)
    assert Producer(daemon.producers).register() == {}


def test_unanswered_flushes(daemon):
    consumer, silent = session(daemon), Producer(daemon.producers).offer()
    calls = [consumer._invoke("Flush", pb((1, 600_000)), False) for _ in range(65)]
    reply = consumer._receive()
    assert reply[2] == calls[64] and not dict(fields(reply[6])).get(1)
    silent.close()
    assert [consumer._receive()[2] for _ in range(64)] == calls[:64]


def test_triggers_in_a_request_and_in_a_trace(daemon):
    rule = pb((1, 2), (2, pb((1, "stop"), (3, 600_000))), (3, 600_000))
    consumer = session(daemon, (17, rule))
    producer = Producer(daemon.producers)
    for others, requests, listed in (64, 1, 0), (63, 1, 1), (0, 20, 1023):
        for _ in range(requests):
            producer.call("ActivateTriggers", *[(1, "other")] * others, *[(1, "stop")] * 100)
        packets = [dict(fields(packet)) for _, packet in fields(consumer.read())]
        assert sum(46 in packet for packet in packets) == listed


def test_polls_that_are_asked_for_too_often():
    trace = recorded("-c", "-", "sleep", "0.3", input="""buffers { size_kb: 1024 } data_sources {
        config { name: "linux.sys_stats" sys_stats_config { meminfo_period_ms: 1 } } }""")
    polls, span_ns = trace.row("""select count(*), max(ts) - min(ts) from counter
                                  join counter_track t on t.id = track_id where name = 'MemFree'""")
    assert 1 <= polls <= span_ns / (10 * MS) + 4


def test_warnings():
    config = "buffers { size_kb: 4 }" + "".join(
        numbered('data_sources {{ config {{ name: "absent{}" }} }}', 100))
    said = capped("record", "-c", "-", "true", input=config).stderr
    assert said.count("kymo has no data source") == 64 and "there is more to warn of" in said


@pytest.mark.parametrize("depth, is_kept", [(100, True), (101, False)])
def test_nesting_under_a_filter(daemon, depth, is_kept):
    code = bytecode([(1, 1)], [(900, 1), 901])
    consumer, producer = session(daemon, (33, pb((2, code)))), Producer(daemon.producers).offer()
    nested = pb((901, "innermost"))
    for _ in range(depth - 1):
        nested = pb((900, nested))
    writer = Writer(producer)
    writer.write(plain_instant("outermost") + nested)
    writer.close()
    producer.sync()
    assert (b"innermost" in consumer.read()) == is_kept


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
