"""The limits on libkymo, passed under a memory cap."""

import contextlib
import json
import os
import re
import resource
import select
import socket
import sqlite3
from subprocess import PIPE

import pytest

from harness import kymo, need, program, start, wait_until
from limits_support import cap, recorded
from perfetto_mock import Thread, now
from report_support import BEGIN, END, report
from test_descriptors import abstract_sockets
from test_perfetto_programs import Session, names
from test_record import SPANS
from test_watch import Watch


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


@pytest.mark.parametrize("option, events, lost", [
    (f"--as={100 << 20}", 0, 2), (f"--fsize={(100 << 20) - 1}", 0, 0),
    (f"--fsize={100 << 20}", 2, 0)])
def test_a_program_with_no_room_for_libkymo_runs_on(option, events, lost):
    result = kymo("record", *SPANS, "--", "prlimit", option, program("limits-reach"), "depth", 1)
    assert result.summary["spans"] == (events, lost)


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


def test_open_spans_and_their_arguments():
    """Each thread keeps a little over 1 MiB open."""
    watch = start(*cap(1024), program("kymo"), "watch", "--dir=dumps", *SPANS, "--",
                  program("limits-reach"), "open", 4096, stdin=PIPE)
    watch.wait_for("keeping the last")

    def events():
        status = json.loads(kymo("status", "--json", "--pid", watch.pid).stdout)
        return sum(source["events"] for source in status["sources"])

    for threads, more in (16, 16), (31, 15):
        watch.send("\n" * more)
        wait_until(lambda: events() == 254 * threads, "the spans to be drained")
    watch.send("\n")
    wait_until(lambda: events() > 254 * 31, "the last thread's spans")
    kymo("snap", "--pid", watch.pid)
    watch.send("x")
    result = watch.wait()
    assert re.search(r"later spans of limits-reach \(pid \d+\) are missing: its open spans take",
                     result.stderr)
    assert result.summary["spans"].events <= 254 * 32


@pytest.mark.plain
def test_processes_of_one_user():
    """They take 1.6 TiB of kymo's address space, so the cap is on its heap."""
    need(resource.getrlimit(resource.RLIMIT_NOFILE)[1] >= 17000, "needs a `ulimit -Hn` of 17,000")
    recorder = start("prlimit", f"--data={1 << 30}", "--nofile=17000", program("kymo"), "record",
                     *SPANS, "--", program("limits-reach"), "processes", 128, stdin=PIPE)
    # One that found the recorder's socket full would have to be alive to be found later.
    for batches in range(1, 129):
        recorder.send("\n")
        wait_until(lambda: len(os.listdir(f"/proc/{recorder.pid}/fd")) > 128 * batches, "a batch")
    recorder.send("x")
    result = recorder.wait()
    # The parent is one of them, and writes nothing.
    assert result.summary["spans"] == (16383, 0)
    assert result.stderr.count("its user has too many instrumented programs") == 1


def test_programs_that_have_yet_to_send_their_memory():
    watch = Watch(before=cap(1024))
    name, = (name for _, name in abstract_sockets(watch.process.pid) if "-recording-" in name)
    with contextlib.ExitStack() as stack:
        callers = [stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
                   for _ in range(65)]
        for caller in callers:
            caller.connect(name)
        assert select.select(callers, [], [], 60)[0] == callers[64:]
