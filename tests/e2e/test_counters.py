"""kymo stat, and counters on the timeline."""

import json
import signal
from pathlib import Path

import pytest

from harness import kymo, need, need_program, need_root, program, record, start, wait_until
from perf_support import WORKLOAD, Workload, counter_totals, open_files, tell

CALLS = "syscalls:sys_enter_getppid"


def totals(result):
    report = json.loads(result.stdout.splitlines()[-1])
    return [counter["value"] for counter in report["counters"]]


def test_totals_are_exact_and_include_children_that_have_exited():
    need_root()
    assert totals(kymo("stat", "--json", "-e", CALLS, "--", WORKLOAD, "call=1000", "children=200",
                       "relay=3", "finish=10")) == [1230]


def test_totals_agree_with_perf_stat():
    events = "task-clock,page-faults"
    workload = Workload(program("kymo"), "stat", "--json", "-e", events, "--", WORKLOAD)
    perf = start(need_program("perf"), "stat", "-x,", "-e", events, "-p", workload.pid)
    wait_until(lambda: open_files(perf.pid).count("anon_inode:[perf_event]") == 2
               and "poll" in Path(f"/proc/{perf.pid}/wchan").read_text().replace("sleep", "poll"))
    workload.do("family=100", "touch=20000")
    lines = perf.stop(signal.SIGINT).stderr.split()
    milliseconds, faults = [float(line.split(",")[0]) for line in lines if line[0].isdigit()]
    assert totals(workload.finish()) == pytest.approx([milliseconds * 1e6, faults], rel=0.03)


def test_attaching_counts_each_thread_once_however_it_was_born():
    need_root()
    workload = Workload(WORKLOAD)
    workload.do("call=5", "relay=12")
    # With many events, threads are born while only some of them are open.
    counters = [start(program("kymo"), "stat", "--json", *["-e", CALLS] * 8, "-p", workload.pid)
                for _ in range(3)]
    for counter in counters:
        counter.wait_for("counting")
    workload.do("finish=100", "children=7")
    workload.finish()
    for counter in counters:
        assert totals(counter.wait()) == [1207] * 8


def test_the_text_shows_totals_and_the_status_is_the_commands():
    result = kymo("stat", "--", "sh", "-c", f"{WORKLOAD} touch=5000; echo \033; exit 7", status=7)
    assert result.stdout == "\033\n" and "\033" not in result.stderr
    faults, = [line.split()[0] for line in result.stderr.splitlines() if "  page-faults" in line]
    assert 5000 < int(faults.replace(",", "")) < 6000
    assert " ms  task-clock" in result.stderr and " ms  elapsed" in result.stderr


def test_a_duration_ends_the_command():
    report = json.loads(kymo("stat", "--json", "-d", "50ms", "--", "sleep", 100).stdout)
    assert report["target"] == "sleep 100" and report["elapsed_ns"] >= 50e6


def test_signals_pause_and_resume_counting_and_one_to_stop_reaches_the_command():
    need_root()
    workload = Workload(program("kymo"), "stat", "--json", "-e", CALLS, "--", WORKLOAD)
    workload.do("call=1")
    tell(workload.process, signal.SIGUSR2)
    workload.do("call=2", "children=4")
    tell(workload.process, signal.SIGUSR1)
    workload.do("call=8")
    assert totals(workload.process.stop(signal.SIGTERM, status=128 + signal.SIGTERM)) == [1 + 8]


def test_mistakes_are_explained():
    assert "longer than zero" in kymo("stat", "-d", "0s", "--", "true", status=125).stderr
    assert "did you mean cycles?" in kymo("stat", "-e", "cylces", "--", "true", status=125).stderr
    assert "cannot run" in kymo("stat", "--", "./missing", status=127).stderr
    assert "no event" in kymo("record", "--counters", "nope", "--", "true", status=125).stderr


def test_an_ordinary_user_is_told_what_is_not_counted_and_never_shown_a_false_zero(nobody):
    need(Path("/proc/sys/kernel/perf_event_paranoid").read_text() == "2\n", "paranoid is not 2")
    result = nobody.kymo("stat", "--json", "--", nobody.program("perf-workload"), "touch=5000")
    counters = {c["event"]: c["value"] for c in json.loads(result.stdout)["counters"]}
    assert 5000 < counters["page-faults:u"] < 5500 and "context-switches" not in counters
    assert "kernel.perf_event_paranoid=1" in result.stderr
    assert "paranoid=0" in nobody.kymo("stat", "-a", "-d", "1ms", status=125).stderr


@pytest.mark.concurrent
def test_rates_on_the_timeline_add_up_to_the_totals():
    need_root()
    trace = record("--sources", "procs", "--counters", f"{CALLS},task-clock", "--", WORKLOAD,
                   "call=3000", "spin=200", "children=50")
    areas = counter_totals(trace)
    assert areas[f"{CALLS}/s"] == pytest.approx(3050)
    assert 0.2 <= areas["task-clock (CPUs)"] < 2
