"""What the tests of stacks, counters and perf's scheduling records share."""

import collections
import contextlib
import signal
import subprocess
from pathlib import Path
from typing import NamedTuple

from harness import Trace, need_program, need_root, program, run, start, wait_until

WORKLOAD = program("perf-workload")
MAIN_TO_SPIN = ";main;a;b;spin;"


class Sample(NamedTuple):
    pid: int
    tid: int
    thread: str
    cpu: int
    stack: str  # ";root;...;leaf;", with "?" for a frame that has no name


def samples(trace):
    stacks = {None: ";"}
    for id, parent, name in trace.rows(
            "select c.id, parent_id, name from stack_profile_callsite c"
            " join stack_profile_frame f on f.id = frame_id order by depth"):
        stacks[id] = f"{stacks[parent]}{name or '?'};"
    return [Sample(*row[:-1], stacks[row[-1]]) for row in trace.rows(
        "select pid, tid, thread.name, cpu, callsite_id from perf_sample"
        " join thread using (utid) left join process using (upid) order by ts")]


def count(found, part):
    return sum(part in sample.stack for sample in found)


def assert_share(found, part, share, at_least=20):
    """Checks that the stacks of enough of the samples contain `part`."""
    __tracebackhide__ = True
    others = collections.Counter(sample.stack for sample in found if part not in sample.stack)
    assert len(found) >= at_least and count(found, part) >= share * len(found), (
        f"{count(found, part)} of {len(found)} have {part}; others: {others.most_common(5)}")


def counter_totals(trace):
    """The area under each track of rates."""
    return dict(trace.rows(
        "select name, sum(area) from (select name, value * (lead(ts) over"
        " (partition by track_id order by ts) - ts) / 1e9 as area"
        " from counter join counter_track t on t.id = track_id) group by name"))


class Workload:
    """A process that runs perf-workload, which takes its steps from standard input."""

    def __init__(self, *command, start=start):
        self.process = start(*command, stdin=subprocess.PIPE)
        self.pid = int(self.process.wait_for(r"^pid (\d+)")[1])
        self.steps = 0

    def do(self, *steps):
        self.steps += len(steps)
        self.process.send("".join(f"{step}\n" for step in steps))
        self.process.wait_for(rf"^done {self.steps}$")

    def finish(self):
        self.process.send("exit\n")
        return self.process.wait()


class Recording(Workload):
    """A workload under `kymo record`, which is `process`."""

    def __init__(self, *arguments, sources="stacks"):
        super().__init__(program("kymo"), "record", "-o", "trace", "--sources", sources, *arguments)

    def freeze(self):
        freeze(self.process)

    def thaw(self):
        self.tell(signal.SIGCONT)

    def tell(self, number):
        tell(self.process, number)

    def trace(self):
        return Trace("trace", self.finish()).assert_healthy()


def tell(process, number):
    """Sends kymo a signal, and waits until it has done all that there is to do."""
    process.signal(number)
    status = Path(f"/proc/{process.pid}/status")
    wait_until(lambda: "ShdPnd:\t0000000000000000" in status.read_text(), "a signal's delivery")
    wait_until(lambda: thread_states(process.pid) == {"S"}, "kymo to be idle")


def freeze(process):
    process.signal(signal.SIGSTOP)
    wait_until(lambda: thread_states(process.pid) == {"T"}, "kymo to stop")


@contextlib.contextmanager
def frozen(process):
    freeze(process)
    yield
    tell(process, signal.SIGCONT)


def thread_states(pid):
    return {stat.read_text().rpartition(") ")[2][0]
            for stat in Path(f"/proc/{pid}/task").glob("*/stat")}


def attach(*command, start=start):
    """Starts a `kymo record` of something that is already running, and waits until it records."""
    recorder = start(*command)
    names = Path(f"/proc/{recorder.pid}/task")

    def is_recording():
        assert recorder.alive(), recorder.wait(None)
        return any(name.read_text() == "kymo-drain\n" for name in names.glob("*/comm"))

    wait_until(is_recording, "kymo to attach")
    return recorder


def open_files(pid):
    found = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        try:
            found.append(str(link.readlink()))
        except FileNotFoundError:
            continue
    return found


def perf_record(*arguments, pipe=False):
    need_root()
    command = (need_program("perf"), "record", "-N", "--no-bpf-event", "--sample-cpu", "-m", "8M")
    if pipe:
        run("sh", "-c", '"$@" >perf.data', "sh", *command, "-o", "-", *arguments)
    else:
        run(*command, "-o", "perf.data", *arguments)
