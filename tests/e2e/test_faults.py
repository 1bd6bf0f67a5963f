"""Failed allocations, short writes and exhausted descriptors.

Each ends in the right result, a clear error or a stated loss: never a crash, a hang or silence.
"""

import os
import re
import resource
import sqlite3
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import pytest

from faults_support import stutter, sweep
from harness import Trace, kymo, need_root, program, run, start, wait_until
from perf_support import WORKLOAD, samples
from perfetto_mock import START, Producer, Thread, connect, pb
from serve_support import Consumer
from test_import import DWARF, perf_record
from test_record import count, own_events, puppet
from test_watch import Watch

CAUSES = {"memory": "out of memory|Cannot allocate memory", "descriptors": "descriptors|open files",
          "space": "No space left on device|disk is full"}
CAUSES.update(famine=CAUSES["memory"], stutter="$^")

ORDERS = ("begin=outer", "spans=100", "churn=1", "switches=20", "burn=8", "sleep=3", "end")
EVENTS = 2 * (1 + 100 + 2)


def tells(result, fault):
    return bool(re.search(f"^kymo: .*({CAUSES[fault.kind]})", result.stderr, re.M))


def failed_clearly(result, fault):
    """Whether kymo failed. If so, it must have named the cause."""
    assert result.status in (0, 125), result
    assert result.status == 0 or tells(result, fault), result
    return result.status != 0


@pytest.fixture(scope="module")
def shop():
    need_root()
    kymo("record", "-o", "shop", "--", program("export-shop"), 12)
    return Path("shop").resolve()


def content(path):
    if path.suffix != ".sqlite":
        return path.read_bytes()
    with closing(sqlite3.connect(path)) as database:
        return list(database.iterdump())


class Conversion:
    """A command that must give what it gives unharmed, or else fail and leave no file."""

    def __init__(self, *arguments):
        self.arguments, self.expected = arguments, None
        self.expected = self.outcome(kymo(*arguments))

    def outcome(self, result):
        return result.stdout, {path.name: content(path) for path in Path().glob("out*")}

    def __call__(self, fault):
        result = fault.kymo(*self.arguments)
        if failed_clearly(result, fault):
            assert set(os.listdir()) <= {"fault.log"}, f"left {os.listdir()}: {result}"
        elif self.outcome(result) != self.expected:
            raise AssertionError(f"a wrong result from: {result.command}\n{result.stderr}")
        return result.status != 0


REPORTS = [("report",), ("report", "--json"), ("report", "--why", "order"),
           ("report", "--json", "--why", "order")]
WRITERS = [("report", "--html=out.html"),
           *(("export", "-f", format, "-o", f"out.{format}")
             for format in ("pprof", "folded", "json", "sqlite", "perfetto"))]


@pytest.mark.parametrize("kind", ["memory", "famine"])
@pytest.mark.parametrize("command", REPORTS + WRITERS, ids=" ".join)
def test_reading_without_memory(shop, command, kind):
    sweep(Conversion(*command, shop), kind, 10)


@pytest.mark.parametrize("command", WRITERS, ids=" ".join)
def test_writing_without_space_or_descriptors(shop, command):
    scene = Conversion(*command, shop)
    sweep(scene, "space", 5)
    sweep(scene, "descriptors", 8, range(4, 12))
    stutter(scene)


def test_a_report_to_a_full_disk(shop):
    with open("/dev/full", "w") as full:
        for command in ("report",), ("report", "--json"), ("export", "-f", "json"):
            assert "No space left" in kymo(*command, shop, stdout=full, status=125).stderr


def assert_rests(process):
    """No thread is in a busy loop."""
    def all_asleep():
        with suppress(OSError):
            return not process.alive() or all(
                path.read_text().rpartition(") ")[2].startswith("S")
                for path in Path(f"/proc/{process.pid}/task").glob("*/stat"))

    wait_until(all_asleep, "kymo to sleep")


def judge_spans(result, fault, path):
    """The puppet's spans are all there, or are counted as lost, or kymo tells of the fault."""
    assert "damaged" not in result.stderr, result
    spans, trace = result.summary.get("spans"), Trace(path)
    if tells(result, fault):
        return True
    assert spans and spans.events + spans.lost == EVENTS, result
    assert spans.lost or count(trace) == 100, result
    return bool(spans.lost)


def record_puppet(fault):
    result = fault.kymo("record", "-o", "trace", "--", puppet(), *ORDERS)
    if not failed_clearly(result, fault):
        return judge_spans(result, fault, "trace")
    if Path("trace").exists() and Path("trace").stat().st_size:
        Trace("trace")
    return True


def watch_puppet(fault):
    """One dump is asked for while it runs, and one follows the end."""
    recorder = fault.start("watch", "--dir=dumps", "--after=0", "--memory=2M", "--on=exit", "--",
                           puppet(), stdin=subprocess.PIPE)
    with suppress(BrokenPipeError), recorder.popen.stdin:
        recorder.send("".join(f"{order}\n" for order in ORDERS))
        wait_until(lambda: recorder.stdout.count("done") == len(ORDERS) or not recorder.alive())
        snap = kymo("snap", "--dir=dumps", status=None, timeout=30)
        assert_rests(recorder)
    result = recorder.wait(None, timeout=30)
    dumps = sorted(Path().glob("dumps/*"))
    assert not list(Path().glob("dumps/.*")) and all(map(Trace, dumps))
    if failed_clearly(result, fault):
        return True
    if snap.status or len(dumps) != 2:
        assert tells(result, fault), (snap, result)
        return True
    return judge_spans(result, fault, dumps[1])


class WaryConsumer(Consumer):
    """A session that is refused ends before the next call is answered."""

    ending, has_ended = None, False

    def _receive(self):
        frame = super()._receive()
        self.has_ended |= frame[2] == self.ending
        return frame


def trace_through(producers, consumers):
    """The trace of a session, or None if the daemon refused or hung up on either side."""
    # The last two are how the mocks take a reply that says that a call failed.
    with suppress(ConnectionError, FileNotFoundError, AttributeError, KeyError):
        producer, consumer = Producer(producers), WaryConsumer(consumers)
        with producer.socket, consumer.socket:
            producer.register()
            consumer.enable((1, pb((1, 1024))), (2, pb((1, pb((1, "track_event"))))))
            consumer.call("QueryCapabilities")
            producer.sync()
            if producer.memory and any(kind == START for kind, _ in producer.commands):
                thread = Thread(producer.started())
                thread.spans("step", 300)
                thread.close()
                producer.sync()
            producer.close()
            consumer.tell("DisableTracing")
            return None if consumer.has_ended or consumer.ended() else consumer.read()
    return None


def held(process):
    return {int(fd) for fd in os.listdir(f"/proc/{process.pid}/fd")}


def trace_with_few_descriptors(daemon, sockets, spare):
    """Callers wait while there is none for them, so more are allowed once all are in use."""
    assert_rests(daemon)
    allowed = set(range(sorted(set(range(1000)) - held(daemon))[spare]))
    _, hard = resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE)
    limit = resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, (len(allowed), hard))
    with connect(next(iter(sockets))), ThreadPoolExecutor() as pool:
        session = pool.submit(trace_through, *sockets)
        wait_until(lambda: session.done() or held(daemon) >= allowed)
        assert_rests(daemon)
        resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, limit)
        return session.result()


def serve_producer(fault):
    """A limit on descriptors comes once it is serving, as that many more than it holds."""
    late = fault.kind == "descriptors"
    with tempfile.TemporaryDirectory() as folder:
        sockets = {f"PERFETTO_{side}_SOCK_NAME": f"{folder}/{side}"
                   for side in ("PRODUCER", "CONSUMER")}
        daemon = (partial(start, program("kymo")) if late else fault.start)(
            "serve", "-p", os.getpid(), env=sockets)
        wait_until(lambda: daemon.stderr or not daemon.alive())
        data = (trace_with_few_descriptors(daemon, sockets.values(), fault.step) if late
                else trace_through(*sockets.values()))
        assert_rests(daemon)
        result = daemon.stop(timeout=30)
    Path("trace").write_bytes(data or b"")
    whole = bool(data) and count(Trace("trace")) == 300
    assert failed_clearly(result, fault) or whole or tells(result, fault), result
    return not whole or tells(result, fault)


@pytest.mark.parametrize("kind", ["memory", "famine"])
@pytest.mark.parametrize("scene", [record_puppet, watch_puppet, serve_producer])
def test_recording_without_memory(scene, kind):
    need_root()
    sweep(scene, kind, 5)


@pytest.mark.parametrize("scene, steps", [
    (record_puppet, range(4, 110)), (watch_puppet, range(4, 110)), (serve_producer, range(12))],
    ids=["record", "watch", "serve"])
def test_recording_without_descriptors(scene, steps):
    need_root()
    sweep(scene, "descriptors", 4, steps)


@pytest.mark.parametrize("scene", [record_puppet, watch_puppet])
def test_recording_without_space(scene):
    need_root()
    sweep(scene, "space", 2)


@pytest.mark.parametrize("scene", [record_puppet, watch_puppet, serve_producer])
def test_recording_with_short_and_interrupted_writes(scene):
    need_root()
    stutter(scene)


class Import:
    def __init__(self):
        perf_record(*DWARF, "--", WORKLOAD, "spin=30")
        self.arguments = ("import", Path("perf.data").resolve(), "-o", "trace")
        kymo(*self.arguments)
        self.expected = self.outcome()

    def outcome(self):
        return samples(Trace("trace"))

    def __call__(self, fault):
        result = fault.kymo(*self.arguments)
        if failed_clearly(result, fault) or tells(result, fault):
            return True
        assert self.outcome() == self.expected, result
        return False


def test_import():
    scene = Import()
    sweep(scene, "memory", 15)
    sweep(scene, "famine", 15)
    sweep(scene, "space", 2)
    sweep(scene, "descriptors", 10, range(4, 14))
    stutter(scene)


@pytest.mark.plain
def test_a_dump_tells_of_programs_that_came_while_descriptors_were_used_up():
    watch = Watch(sources="spans")
    limit = watch.use_up_descriptors()
    watch.order("spans=10", "churn=3", "trigger=now")
    path = watch.dump(1)
    assert_rests(watch.process)
    resource.prlimit(watch.process.pid, resource.RLIMIT_NOFILE, limit)
    trace = Trace(path)
    assert count(trace) == 10 and own_events(trace, "shortage") == [{"of": "descriptors"}]
    assert "ran out of descriptors" in kymo("report", path).stdout
    assert "ran out of descriptors" in watch.status()["notes"][-1]
    # Their calls waited, so nothing is missing after all.
    assert watch.finish().summary["spans"] == (2 * 16 + 1, 0)


def test_old_dumps_make_way_on_a_disk_that_is_smaller_than_their_limit():
    need_root()
    mount = 'mkdir dumps; mount -t tmpfs -o size=1m none dumps; exec "$@"'
    watch = Watch("--compress=none", "--keep=1h", before=("unshare", "-m", "sh", "-c", mount, "-"))
    inside = Path(f"/proc/{watch.process.pid}/cwd/dumps")
    watch.order("spans=8000", "trigger=the only one")
    first = watch.dump(1).name
    names = [Path(watch.ask("snap").stdout.strip()).name for _ in range(8)]
    kept = sorted(os.listdir(inside))
    assert 3 <= len(kept) < 8 and kept == [first, *names[1 - len(kept):]]
    run("cp", inside / names[-1], "dump")
    assert count(Trace("dump").assert_healthy()) == 8000
