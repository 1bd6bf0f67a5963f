"""-e, --filter and event=, on this machine's kernel."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from ftrace_support import arguments, count_events, dumps, only_dump, triggers
from harness import WITH_TRACEFS, Trace, kymo, need, need_root, program, record, run, start

CPU = max(os.sched_getaffinity(0))
PROCS = ("--sources", "procs")


@pytest.fixture(autouse=True)
def _root():
    need_root()


def calls(count, rate=0):
    return (program("ftrace-load"), "calls", count, rate)


@pytest.mark.concurrent
def test_system_calls_are_slices_of_the_target_alone():
    start(*calls(10**9, 1000))
    trace = record(*PROCS, "-e", "@syscalls", "--", "sh", "-c", '"$@" & "$@"; wait', "-",
                   *calls(3000))
    assert trace.result.summary["events"].lost == 0
    assert trace.column("select count(*) from slice where name = 'sys_getppid' and dur > 0"
                        " and extract_arg(arg_set_id, 'args[5]') = 5 group by track_id"
                        ) == [3000, 3000]
    last = trace.value("select max(arg_set_id) from slice where name = 'sys_getppid'"
                       " and extract_arg(arg_set_id, 'args[0]') = 2999")
    assert [arguments(trace, last)[f"args[{i}]"] for i in range(6)] == [2999, -1, 2, 3, 4, 5]


def test_a_running_process_is_followed_with_its_children():
    target = start("sh", "-c", 'echo ready; read _; "$@"; true', "-", *calls(500),
                   stdin=subprocess.PIPE)
    target.wait_for("ready")
    recorder = start(program("kymo"), "watch", "--dir", "dumps", "--memory", "8M", "--on", "exit",
                     *PROCS, "-e", "sys_enter_getppid", "-p", target.pid)
    recorder.wait_for("keeping the last")
    run(*calls(77))
    target.send("go\n")
    target.wait()
    recorder.stop()
    assert count_events(only_dump(Path("dumps")), "sys_enter_getppid") == 500


def test_the_kernel_filters_the_event_before_the_filter():
    failed_close = "ret == -9 && id == 3"
    trace = record(*PROCS, "-e", "raw_syscalls/sys_exit", "--filter", failed_close,
                   "-e", "syscalls:sys_enter_clos[e]", "--", program("ftrace-load"), "mixed")
    assert count_events(trace, "sys_exit") == 3
    assert count_events(trace, "sys_enter_close") > 3


def test_recorded_and_lost_add_up_after_an_overrun():
    script = '"$@"; kill -STOP $PPID; "$@"; kill -CONT $PPID; "$@"'
    result = kymo("record", "-o", "trace", *PROCS, "-e", "sys_enter_getppid", "--",
                  "taskset", "-c", CPU, "sh", "-c", script, "-", *calls(500000))
    counts = result.summary["events"]
    assert counts.lost > 0
    assert counts.events + counts.lost == 3 * 500000 + 1  # the shell asks once itself


def test_perfetto_draws_what_it_knows_and_no_field_is_dropped():
    trace = record(*PROCS, "-e", "@signals,@irq,@workqueues,@io,@memory,@power", "--",
                   "sh", "-c", 'echo $$; sleep 0.1; exec "$0" mixed', program("ftrace-load"),
                   allow=["rss_stat_unknown_thread_for_mm_id"])
    pid = int(trace.result.stdout)
    for name in ("signal_generate", "signal_deliver"):
        assert trace.value(
            "select count(*) from slice join thread_track track on track_id = track.id"
            " join thread using (utid) where tid = ? and slice.name = ?"
            " and extract_arg(slice.arg_set_id, 'signal.sig') = 10", pid, name) == 3
    extra = trace.value("select max(e.arg_set_id) from ftrace_event e join thread using (utid)"
                        " where e.name = 'signal_deliver.extra' and tid = ?", pid)
    assert set(arguments(trace, extra)) == {"errno", "sa_handler"}
    assert trace.value("select count(*) from slice where category = 'irq' and dur > 0") > 0
    assert trace.value("select count(*) from counter join process_counter_track track"
                       " on track_id = track.id join process using (upid)"
                       " where pid = ? and track.name = 'mem.rss.anon'", pid) > 0


def test_scheduling_events_are_never_doubled():
    for sources in ("sched", "procs"):
        # Some kernels leave out switches, and -e passes on what it gets.
        trace = record("--sources", sources, "-e", "sched/sched_switch", "--", "sleep", 0.05,
                       allow=["mismatched_sched_switch_tids"])
        assert trace.value("select count(*) from sched") > 0
        # The mark for a switch that the kernel left out shares the time of the next one.
        assert trace.value("select count(*) - count(distinct ts || ' ' || cpu || ' ' || utid)"
                           " from ftrace_event where name = 'sched_switch'") == 0


def test_trace_marker_gives_slices():
    option = "/sys/kernel/tracing/options/copy_trace_marker"
    need(run(*WITH_TRACEFS, "test", "-e", option, status=None).status == 0, f"needs {option}")
    script = 'exec >/sys/kernel/tracing/trace_marker; echo "B|$$|marked"; echo "E|$$"'
    run(*WITH_TRACEFS, program("kymo"), "record", "-o", "trace", *PROCS, "-e", "@marker", "--",
        "sh", "-c", script)
    assert Trace("trace").assert_healthy().value(
        "select count(*) from slice where name = 'marked' and dur > 0") == 1
    assert "cannot filter ftrace/print" in kymo("record", "-e", "@marker", "--filter", "ip > 0",
                                                "--", "true", status=125).stderr


@pytest.mark.parametrize("options, message", [
    (("-e", "sched/sched_swich"), "did you mean sched/sched_switch?"),
    (("-e", "sched/switch"), "did you mean sched/sched_switch?"),
    (("-e", "rq_issue"), "did you mean block/block_rq_issue?"),
    (("-e", "@irq", "--filter", "bogus > 1"), "refuses the filter 'bogus > 1' for irq/"),
    (("--filter", "pid == 1"), "after each -e"),
])
def test_mistakes_are_errors_before_the_command_runs(options, message):
    assert message in kymo("record", *options, "--", "touch", "ran", status=125).stderr
    assert not Path("ran").exists()


def test_a_flood_of_hits_is_one_dump_and_is_counted():
    result = kymo("watch", "--dir", "dumps", "--after", 0, "--memory", "8M", *PROCS,
                  "--on", "event=syscalls/sys_enter_getppid", "--", *calls(1000, 1000))
    assert len(dumps(Path("dumps"))) == 1
    assert triggers(only_dump(Path("dumps")))[0]["subject"] == "syscalls/sys_enter_getppid"
    assert int(re.findall(r"suppressed: ([\d,]+)", result.stderr)[0].replace(",", "")) >= 990
