"""Scheduling without privileges, from perf's context-switch records."""

import os
import re
from pathlib import Path

import pytest

from harness import Trace
from perf_support import WORKLOAD, Recording, Workload, attach

ONE_CPU = ("taskset", "-c", min(os.sched_getaffinity(0)))


def switches(pid):
    """How often the kernel says that a thread has slept, and been preempted."""
    status = Path(f"/proc/{pid}/status").read_text()
    return [int(count) for count in re.findall(r"voluntary_ctxt_switches:\s+(\d+)", status)]


def end_states(trace, pid):
    return dict(trace.rows("select end_state, count(*) from sched join thread using (utid)"
                           " where tid = ? group by 1", pid))


def test_an_ordinary_user_sees_each_sleep_and_preemption_of_a_process(nobody):
    workload = Workload(*ONE_CPU, nobody.program("perf-workload"), start=nobody.start)
    rival = Workload(*ONE_CPU, WORKLOAD)
    recorder = attach(nobody.program("kymo"), "record", "--sources", "sched", "-o", "trace", "-p",
                      workload.pid, start=nobody.start)
    before = switches(workload.pid)
    rival.process.send("spin=60000\n")
    workload.do("nap=50", "spin=100")
    slept, preempted = (after - was for after, was in zip(switches(workload.pid), before))
    result = recorder.stop(status=0)

    trace = Trace(nobody.folder / "trace", result).assert_healthy()
    states = end_states(trace, workload.pid)
    # It may not have gone back to sleep yet when its counts are read.
    assert slept >= 50 and states["S"] == pytest.approx(slept, abs=1)
    assert preempted and states["R+"] == pytest.approx(preempted, abs=1)
    assert not end_states(trace, rival.pid)
    assert "no wakings" in result.stderr


def test_a_commands_threads_have_their_names_and_cpu_time_from_exec_to_exit(nobody):
    nobody.kymo("record", "--sources", "sched", "-o", "trace", "--",
                nobody.program("perf-workload"), "spin=30", "family=60")
    trace = Trace(nobody.folder / "trace").assert_healthy()
    threads = trace.rows("select name, sum(dur) / 1e6 as ms, sum(end_state = 'X') as exits"
                         " from sched join thread using (utid) where tid != 0 group by utid"
                         " order by name")
    assert [(thread.name, thread.exits) for thread in threads] == [
        (name, 1) for name in ("perf-workload", "x1", "x1", "x2", "x2", "x3", "x3")]
    for thread, spun in zip(threads, (30, 30, 30, 60, 60, 90, 90)):
        assert thread.ms >= spun - 1


@pytest.mark.concurrent
def test_a_full_ring_is_loss_and_gives_no_thread_the_gap():
    recording = Recording("--sched-backend", "perf", "--", "sh", "-c",
                          f"{WORKLOAD}; {' '.join(map(str, ONE_CPU))} {WORKLOAD} rally=40000;"
                          f" exec {WORKLOAD}", sources="sched")
    recording.freeze()
    recording.process.send("exit\n")
    recording.process.wait_for(r"(?s)^pid .*^pid ")
    recording.thaw()
    recording.do("nap=5")
    trace = Trace("trace", recording.finish()).assert_healthy(allow=[
        "ftrace_cpu_has_data_loss", "compact_sched_switch_skipped"])
    assert trace.result.summary["sched"].lost > 50000
    assert end_states(trace, recording.pid)["X"] == 1
