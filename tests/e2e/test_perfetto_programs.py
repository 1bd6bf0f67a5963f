"""Programs that carry Perfetto's SDK, under kymo record and kymo watch."""

import os
import random
import shutil
import struct
import sys
from pathlib import Path
from signal import SIGINT, SIGKILL
from subprocess import PIPE

import perfetto_mock as mock
import pytest
from harness import Trace, kymo, need_root, program, record, run, start, wait_until
from perfetto_mock import BEGIN, END, INSTANT, Producer, Thread, Writer, pb, plain_instant

SHOW_SOCKET = ("sh", "-c", 'echo "socket $PERFETTO_PRODUCER_SOCK_NAME"; read -r line')


class Session:
    """A recorder whose command waits, while the test itself acts as its producers."""

    def __init__(self, *arguments):
        arguments = arguments or ("record", "-o", "trace")
        self.process = start(program("kymo"), *arguments, "--sources", "spans", "--", *SHOW_SOCKET,
                             stdin=PIPE)
        self.socket = self.process.wait_for(r"socket (\S+)\n")[1]
        self.producers = []

    def connect(self, **options):
        self.producers.append(Producer(self.socket, **options))
        return self.producers[-1]

    def end(self):
        for producer in self.producers:
            producer.close()
        self.process.send("\n")
        return self.process.wait()

    def trace(self):
        result = self.end()
        return Trace("trace", result)

    def dump(self):
        wait_until(lambda: list(Path("dumps").glob("*.pftrace")), "a dump")
        self.end()
        path, = Path("dumps").glob("*.pftrace")
        return Trace(path)


def watch(*arguments):
    return Session("watch", "--dir", "dumps", "--after", "0", *arguments)


def names(trace):
    return dict(trace.rows("select name, count(*) from slice "
                           "where ifnull(category, '') != 'kymo' group by name"))


def lost(trace):
    return trace.result.summary["perfetto"].lost


def trigger_of(trace, argument):
    return trace.value("select extract_arg(arg_set_id, ?) from slice where name = 'trigger'",
                       f"debug.{argument}")


def test_unused_port_shows_nowhere():
    trace = record("--sources", "spans", "--", "printenv", "PERFETTO_PRODUCER_SOCK_NAME")
    assert trace.result.stdout.startswith("/tmp/kymo-")
    assert not os.path.exists(trace.result.stdout.strip())
    assert "perfetto" not in trace.result.summary
    assert {*trace.column("select string_value from args where key like 'debug.source%'")} == {
        "spans"}


def test_a_kill_leaves_no_socket():
    session = Session()
    session.connect()
    os.killpg(session.process.pid, SIGKILL)
    wait_until(lambda: not os.path.exists(session.socket), "the socket to go")


def test_a_read_only_tmp_gives_an_abstract_socket():
    need_root()
    script = 'mount --bind -o ro /tmp /tmp && exec "$@"'  # the current folder stays writable
    result = run("unshare", "-m", "sh", "-c", script, "sh", program("kymo"), "record",
                 "-o", "trace", "--sources", "spans", "--", sys.executable, mock.__file__, 0)
    assert names(Trace("trace", result)) == {"work": 1}


def test_no_port_without_spans():
    result = kymo("record", "--sources", "procs", "--", "env")
    assert "PERFETTO_PRODUCER_SOCK_NAME=/tmp/kymo-" not in result.stdout


@pytest.mark.concurrent
@pytest.mark.parametrize("own_memory", [False, True])
def test_every_span_arrives_once_however_often_it_is_scraped(own_memory):
    session = Session()
    producer = session.connect(memory_fd=mock.sealed_memory(64 * 1024) if own_memory else None)
    assert producer.adopted == own_memory
    thread = Thread(producer.offer())
    for _ in range(3):
        thread.spans("step", 3001)
        producer.commands.clear()
        producer.command(mock.CLEAR)  # follows a scrape
    trace = session.trace()
    trace.assert_healthy()
    assert names(trace) == {"step": 9003}
    assert trace.value("select count(*) from slice where name = 'step' and (dur < 0 or depth)") == 0
    assert lost(trace) == 0


def test_a_thousand_idle_writers_each_keep_a_chunk():
    session = Session()
    producer = session.connect().offer()
    for _ in range(1000):
        Writer(producer).write(plain_instant("idle"))
    trace = session.trace()
    assert names(trace) == {"idle": 1000}
    assert trace.result.summary["perfetto"] == (1000, 0)


def test_patches_hold_up_only_their_own_writer():
    session = Session()
    producer = session.connect().offer()
    late, never, other = Writer(producer), Writer(producer), Writer(producer)
    long_name = "x" * 100_000
    patch = late.write(plain_instant(long_name), patched=True)
    never.write(plain_instant("before"))
    never.write(plain_instant("y" * 100_000), patched=True)
    for writer in late, never, other:
        writer.write(plain_instant("after"))
        writer.commit()
    producer.sync()
    late.patch(*patch)
    trace = session.trace()
    assert names(trace) == {long_name: 1, "before": 1, "after": 3}
    assert lost(trace) == 1


def test_a_dropped_packet_is_counted_and_the_state_is_repaired():
    session = Session()
    producer = session.connect().offer()
    thread = Thread(producer)
    thread.spans("before", 10)
    thread.fragment(mock.padded(3) + b"abc")
    thread.commit(mock.CONTINUES_IN_NEXT)
    thread.open_chunk(mock.CONTINUES_PREVIOUS)
    thread.fragment(mock.DROP_MARKER)
    thread.commit()
    thread.write(pb((42, 257), (13, 2), (8, 1), (11, pb((9, INSTANT), (10, 1)))))
    producer.commands.clear()
    thread.commit()
    producer.command(mock.CLEAR)
    thread.spans("after", 10)
    trace = session.trace()
    trace.assert_healthy()
    assert names(trace) == {"before": 10, "after": 10}
    assert lost(trace) == 2  # the dropped one, and the one whose state may have gone with it


@pytest.mark.parametrize("across_chunks", [False, True])
def test_death_in_mid_packet_loses_only_that_packet(across_chunks):
    session = Session()
    thread = Thread(session.connect().offer())
    thread.spans("done", 100)
    if across_chunks:
        thread.fragment(mock.padded(3) + b"abc")
        thread.commit(mock.CONTINUES_IN_NEXT)
        thread.open_chunk(mock.CONTINUES_PREVIOUS)
    thread.fragment(b"\0\0\0\0\x40\x01")
    trace = session.trace()
    assert names(trace) == {"done": 100}
    assert lost(trace) == 1


def test_the_end_flushes_and_stops_but_does_not_wait_for_a_stalled_producer():
    session = Session()
    good, stalled = session.connect().offer(), session.connect().offer()
    Writer(stalled).write(plain_instant("stalled"))
    for producer in good, stalled:
        producer.sync()
    session.process.signal(SIGINT)
    good.tell("CommitData", (3, good.command(mock.FLUSH)[2]))
    good.command(mock.STOP)
    result = session.process.wait(status=None)
    assert names(Trace("trace")) == {"stalled": 1}
    assert result.summary["perfetto"].lost == 0


def test_packets_written_at_the_stop_are_kept():
    session = Session()
    producer = session.connect().offer()
    writer = Writer(producer)
    session.process.signal(SIGINT)
    producer.tell("CommitData", (3, producer.command(mock.FLUSH)[2]))
    instance = producer.command(mock.STOP)[1]
    writer.write(plain_instant("last words"))
    producer.tell("NotifyDataSourceStopped", (1, instance))
    session.process.wait(status=None)
    assert names(Trace("trace")) == {"last words": 1}


def test_forged_fields_and_foreign_buffers_are_refused():
    session = Session()
    producer = session.connect().offer()
    writer = Writer(producer)
    reserved = (3, 10, 33, 35, 36, 50, 69, 79, 98, 124, 125, 133, 9900)
    for number in reserved:
        writer.write(plain_instant("forged", (number, 1)))
        writer.write(plain_instant("honest"))
    writer.write(plain_instant("forged") + b"\x0a\x7f")  # would swallow the trusted fields
    foreign = Writer(producer, buffer=producer.buffer + 1)
    foreign.write(plain_instant("foreign"))
    foreign.commit()
    trace = session.trace()
    assert names(trace) == {"honest": len(reserved)}
    assert lost(trace) == len(reserved) + 1


def test_a_producer_cannot_write_on_tracks_that_are_not_its_own():
    session = Session()
    producer = session.connect().offer()
    writer = Writer(producer)
    for uuid in range(1, 10):
        writer.write(pb((8, mock.now()), (60, pb((1, uuid), (2, "mine")))))
        writer.write(pb((8, mock.now()), (11, pb((9, INSTANT), (23, "small"), (11, uuid)))))
    Thread(producer, tid=session.process.pid).spans("stolen", 1)
    trace = session.trace()
    trace.assert_healthy()
    assert trace.rows("select distinct t.name, t.type from slice s join track t on t.id = track_id "
                      "where s.name = 'small'") == [("mine", "track")]
    assert trace.value("select count(*) from thread_track t join slice s on t.id = track_id") == 0


def test_garbage_harms_only_its_sender():
    session = Session()
    thread = Thread(session.connect().offer())
    thread.spans("good", 100)
    dice = random.Random(1)
    for frame in struct.pack("<I", 128 * 1024), struct.pack("<I", 3) + b"\xff\xff\xff":
        with mock.connect(session.socket) as connection:
            connection.sendall(frame)
            assert connection.recv(1) == b""
    with mock.connect(session.socket) as silent:
        silent.sendall(b"\x10\0")
        assert not session.connect(memory_fd=mock.sealed_memory(4096, seals=0)).adopted
        assert not session.connect(memory_fd=mock.sealed_memory(4097)).adopted
        bad = session.connect(memory_fd=mock.sealed_memory(64 * 4096)).offer()
        for _ in range(20):
            bad.memory[:] = dice.randbytes(len(bad.memory))
            for page in range(70):
                bad.tell("CommitData", (1, pb((1, page), (2, dice.randrange(3)), (3, bad.buffer))))
            bad.sync()
        thread.spans("good", 100)
    trace = session.trace()
    assert names(trace) == {"good": 200}
    assert lost(trace) > 0


def test_limits_on_data_sources_and_connections():
    session = Session()
    producer = session.connect()
    assert [bool(producer.register(f"other{i}")) for i in range(257)] == [False] * 256 + [True]
    for _ in range(255):
        session.connect()
    with pytest.raises(ConnectionError):
        session.connect()
    session.end()


def test_only_the_targets_user_may_connect(nobody):
    need_root()
    session = Session()
    script = ("import socket, sys; s = socket.socket(socket.AF_UNIX); s.connect(sys.argv[1]);"
              "print(s.recv(1))")
    assert nobody.run(sys.executable, "-c", script, session.socket).stdout == "b''\n"
    session.end()
    copy = shutil.copy(mock.__file__, nobody.folder)
    trace = record("--sources", "spans", "--user", "nobody", "--", sys.executable, copy, 0)
    assert names(trace) == {"work": 1}


@pytest.mark.parametrize("chosen, expected", [
    ("db,net.*,-net.debug", [(2, b"db"), (2, b"net.*"), (1, b"net.debug"), (1, b"*")]),
    ("-noisy", [(1, b"noisy")]),
    ("*,-noisy", [(2, b"*"), (1, b"noisy")]),
])
def test_categories_reach_the_sdk(chosen, expected):
    session = Session("record", f"--categories={chosen}")
    assert mock.fields(session.connect().offer().config[113]) == expected
    session.end()


def test_defaults_that_arrive_before_their_track_still_find_the_thread():
    session = Session()
    thread = Thread(session.connect().offer())
    thread.reset(mock.now(), between=thread.commit)
    thread.spans("step", 5)
    trace = session.trace()
    trace.assert_healthy()
    assert trace.column("select tid from slice s join thread_track t on t.id = track_id "
                        "join thread using (utid) where s.name = 'step'") == [thread.tid] * 5


def test_a_track_may_hang_below_a_process_that_another_producer_describes_later():
    session = Session()
    parent, child = Writer(session.connect().offer()), Thread(session.connect().offer())
    for _ in range(2):
        parent.write(pb((60, pb((1, 77), (5, child.process_uuid), (2, "frame")))))
        parent.write(pb((8, mock.now()), (11, pb((9, INSTANT), (23, "paint"), (11, 77)))))
        parent.commit()
        parent.producer.sync()
        child.spans("step", 1)
        child.commit()
        child.producer.sync()
    trace = session.trace()
    trace.assert_healthy()
    assert trace.column("select pid from slice s join process_track t on t.id = track_id "
                        "join process using (upid) where s.name = 'paint'") == [child.pid] * 2


def test_spans_scheduling_and_samples_share_one_thread():
    need_root()
    trace = record("--sources", "procs,spans,sched,stacks", "--", sys.executable, mock.__file__, 3)
    rows = trace.rows("""
        select tid, upid, (select count(*) from thread o where o.tid = thread.tid) as entries,
               (select count(*) from process p where p.pid = process.pid) as processes,
               (select count(*) from sched where sched.utid = thread.utid) as runs,
               (select count(*) from perf_sample p where p.utid = thread.utid) as samples
        from slice s join thread_track t on t.id = track_id join thread using (utid)
        join process using (upid) where s.name = 'work'""")
    assert len({row.tid for row in rows}) == 4 and len({row.upid for row in rows}) == 1
    assert all(row.entries == row.processes == 1 and row.runs and row.samples for row in rows), rows

    why = kymo("report", trace.path, "--why", "work").stdout
    assert '"work" took' in why and "RUNNING" in why and "BLOCKED" in why


@pytest.mark.concurrent
def test_a_trigger_saves_a_dump():
    session = watch("--on", "app")
    producer = session.connect().offer()
    Thread(producer).spans("step", 10)
    producer.call("ActivateTriggers", (1, "checksum failed"))
    dump = session.dump()
    assert names(dump) == {"step": 10}
    assert trigger_of(dump, "detail") == f"mock (pid {os.getpid()}): checksum failed"


@pytest.mark.parametrize("ends", [True, False])
def test_a_slow_span_saves_a_dump(ends):
    session = watch("--on", "slow=request:10s")
    thread = Thread(session.connect().offer())
    began_ns = mock.now() - 25 * 10**9
    thread.event(BEGIN, "other", began_ns)
    thread.event(BEGIN, "request", began_ns + 1)
    thread.event(END, None, began_ns + 10**10)  # a nanosecond short
    thread.event(BEGIN, "request", began_ns + 10**10)
    thread.event(BEGIN, "inner", began_ns + 10**10)
    thread.event(END, None, began_ns + 10**10)
    if ends:
        thread.event(END, None, began_ns + 21 * 10**9)
    dump = session.dump()
    assert trigger_of(dump, "tid") == thread.tid
    assert trigger_of(dump, "suppressed") in (0, None)
    assert ("ran for 11.0 s" in trigger_of(dump, "detail")) == ends


def test_a_wrapped_ring_is_never_blank():
    session = watch("--on", "app", "--memory", "1M")
    producer = session.connect().offer()
    thread = Thread(producer)
    filler = (4, pb((10, "filler"), (6, "x" * 1000)))
    for _ in range(200):
        for _ in range(50):
            thread.event(INSTANT, "tick", None, filler)
        producer.sync()
    thread.event(INSTANT, "last")
    producer.call("ActivateTriggers", (1, "now"))
    dump = session.dump()
    dump.assert_healthy()
    assert names(dump).keys() == {"tick", "last"}
    assert 600 < names(dump)["tick"] < 1024


def test_slow_spans_on_a_shared_track():
    """Another span's end, read earlier, is not taken for this one's."""
    session = watch("--on", "slow=request:10s")
    producer = session.connect().offer()
    one, other = Thread(producer), Thread(producer)
    began_ns, first, second = mock.now() - 25 * 10**9, (11, 1 << 60), (11, 2 << 60)
    one.event(BEGIN, "other", began_ns, second)
    one.event(END, None, began_ns + 1000, second)
    one.event(BEGIN, "other", began_ns + 19 * 10**9, first)
    one.event(END, None, began_ns + 20 * 10**9, first)
    one.commit()
    other.event(BEGIN, "request", began_ns, first)
    other.event(END, None, began_ns + 1, first)
    other.event(BEGIN, "request", began_ns + 1000, second)
    other.event(END, None, began_ns + 1000 + 11 * 10**9, second)
    other.commit()
    dump = session.dump()
    assert "ran for 11.0 s" in trigger_of(dump, "detail")


def test_producer_in_a_nested_pid_namespace():
    need_root()
    trace = record("--sources", "spans,sched,procs", "--", "unshare", "--pid", "--fork",
                   sys.executable, mock.__file__, 2)
    rows = trace.rows("select tid, pid, (select count(*) from sched where utid = thread.utid) as "
                      "runs from slice join thread_track on track_id = thread_track.id join "
                      "thread using (utid) join process using (upid) where slice.name = 'work'")
    assert len({row.tid for row in rows}) == len(rows) == 3
    assert len({row.pid for row in rows}) == 1 and rows[0].pid > 3
    assert all(row.runs for row in rows)
