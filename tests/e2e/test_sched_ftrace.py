"""The sched source on ftrace: exact counts, loss, instances, and the rules about waits."""

import os
import re
import shutil
import signal
from pathlib import Path

import pytest

from ftrace_support import SCHED, assert_every_switch, instances, only_dump, triggers
from harness import WITH_TRACEFS, Trace, kymo, need_root, program, record, run, start, wait_until

CPU = max(os.sched_getaffinity(0))


@pytest.fixture(autouse=True)
def _root():
    need_root()


def instance_of(recorder):
    links = (os.readlink(fd) for fd in Path(f"/proc/{recorder.pid}/fd").iterdir())
    name, = set(re.findall(r"kymo-[0-9a-f]{16}", " ".join(links)))
    return name


def watch(*arguments):
    return ("watch", "--dir", "dumps", "--after", 0, "--memory", "8M", *SCHED, *arguments)


@pytest.mark.concurrent
def test_every_switch_and_its_waker():
    trace = record(*SCHED, "--", "taskset", "-c", CPU, program("ftrace-load"), "pingpong", 5000)
    assert trace.result.summary["sched"].lost == 0
    assert_every_switch(trace, trace.result.stdout)
    tids = dict(line.split()[:2] for line in trace.result.stdout.splitlines())
    wakers = trace.column(
        "select waker.tid from thread_state join thread using (utid)"
        " join thread waker on waker_utid = waker.utid where thread.tid = ?", int(tids["pong"]))
    assert wakers.count(int(tids["ping"])) >= len(wakers) - 5 > 0


def test_an_overrun_is_loss_on_that_cpu_and_nobody_gets_its_time():
    script = 'kill -STOP $PPID; "$0" pingpong 60000; kill -CONT $PPID'
    trace = record(*SCHED, "--", "taskset", "-c", CPU, "sh", "-c", script, program("ftrace-load"),
                   allow=["ftrace_cpu_has_data_loss"])
    assert CPU in trace.column(
        "select idx from stats where name = 'ftrace_cpu_has_data_loss' and value")
    players = [line.split() for line in trace.result.stdout.splitlines()]
    counts = trace.result.summary["sched"]
    assert counts.lost > 0
    assert counts.events + counts.lost >= sum(int(player[4]) for player in players)
    gap_end_ns = trace.value("select ts from slice where name = 'loss'"
                             " order by extract_arg(arg_set_id, 'debug.events') desc limit 1")
    assert trace.value("select count(*) from sched join thread using (utid) where cpu = ?"
                       " and tid != 0 and ts < ? and (ts + dur >= ? or dur < 0)",
                       CPU, gap_end_ns, gap_end_ns) == 0


def test_a_dead_recorders_instance_is_removed_and_no_one_elses():
    def recorder(name):
        process = start(program("kymo"), "record", "-o", name, *SCHED, "--",
                        "sh", "-c", "echo ready; exec sleep 600")
        process.wait_for("ready")
        return process

    lookalike = f"/sys/kernel/tracing/instances/kymo-test-{os.getpid()}"
    run(*WITH_TRACEFS, "mkdir", lookalike)
    try:
        alive, killed = recorder("alive"), recorder("killed")
        alives, killeds = instance_of(alive), instance_of(killed)
        killed.stop(signal.SIGKILL)
        kymo("record", "-o", "next", *SCHED, "--", "true")
        assert killeds not in instances()
        assert {alives, Path(lookalike).name} <= instances()
        alive.stop()
        assert alives not in instances()
    finally:
        run(*WITH_TRACEFS, "rmdir", lookalike)


def test_ftrace_is_refused_where_its_ids_would_be_wrong_or_it_is_closed(nobody):
    arguments = ("record", "-o", "trace", *SCHED, "--", "true")
    assert "pid namespace" in run("unshare", "-pf", "--mount-proc", program("kymo"), *arguments,
                                  status=125).stderr
    assert "run as root" in nobody.kymo(*arguments, status=125).stderr


def test_times_follow_the_recorders_time_namespace():
    result = run("unshare", "-Tf", "--boottime", 86400, program("kymo"), "record", "-o", "trace",
                 *SCHED, "--", program("ftrace-load"), "pingpong", 100)
    assert_every_switch(Trace("trace").assert_healthy(), result.stdout)


def test_blocked_fires_once_for_the_targets_thread_alone():
    start("sleep", 600)
    result = kymo(*watch("--on", "blocked=sleep:200ms", "--on", "blocked=other:1ms", "--",
                         "sh", "-c", "sleep 0.8 & echo $!; wait"))
    trigger, = triggers(only_dump(Path("dumps")))
    assert (trigger["name"], trigger["tid"]) == ("blocked", int(result.stdout))
    assert "triggers suppressed: 0" in result.stderr


def test_a_wait_that_meets_a_cooldown_fires_as_that_ends():
    recorder = start(program("kymo"), *watch("--on", "blocked=sleep:100ms", "--cooldown", "3s",
                                             "--after", "0", "--", "sh", "-c",
                                             "sleep 1; exec sleep 600"))
    recorder.wait_for("(?s)kymo: saved.*kymo: saved")
    assert "dumps: 2 saved" in recorder.stop(status=143).stderr


def test_one_rules_cooldown_holds_back_no_other():
    recorder = start(program("kymo"), *watch(
        "--on", "blocked=sleep:100ms", "--on", "blocked=sleep:3s", "--cooldown", "1h",
        "--after", "0", "--", "sh", "-c", "sleep 1; exec sleep 600"))
    recorder.wait_for(r"kymo: saved .* was blocked for ([3-9]|\d\d)\.\d+ s")
    assert "dumps: 2 saved" in recorder.stop(status=143).stderr


def test_a_rule_matches_a_name_that_the_kernel_has_cut():
    for name in ("a-very-long-program", "a-very-long-"):
        Path(name).symlink_to(shutil.which("sleep"))
    result = kymo(*watch("--on", "blocked=a-very-long-program:200ms", "--", "sh", "-c",
                         "./a-very-long- 0.8 & ./a-very-long-program 0.8 & echo $!; wait"))
    assert [trigger["tid"] for trigger in triggers(only_dump(Path("dumps")))] == [
        int(result.stdout)]


def test_blocked_fires_for_a_wait_that_began_earlier_and_never_ends():
    sleeper = start("sleep", 600)
    wait_until(lambda: "(sleep) S" in Path(f"/proc/{sleeper.pid}/stat").read_text())
    recorder = start(program("kymo"), *watch("--on", "blocked=sl*:100ms", "-p", sleeper.pid))
    recorder.wait_for("kymo: saved")
    recorder.stop()
    assert [trigger["tid"] for trigger in triggers(only_dump(Path("dumps")))] == [sleeper.pid]


def test_busy_fires_once_for_a_long_spell_and_not_for_a_long_sleep():
    result = kymo(*watch("--on", "busy=sh:400ms", "--on", "busy=sleep:2s", "--", "sh", "-c",
                         "sleep 2.2; echo $$; sleep 1 && kill $$ & while :; do :; done"),
                  status=128 + signal.SIGTERM)
    dump = only_dump(Path("dumps"))
    trigger, = triggers(dump)
    assert (trigger["name"], trigger["tid"]) == ("busy", int(result.stdout))
    assert "triggers suppressed: 0" in result.stderr


def test_busy_fires_for_a_loop_that_began_earlier_and_never_ends():
    spinner = start("sh", "-c", "echo ready; while :; do :; done")
    spinner.wait_for("ready")
    recorder = start(program("kymo"), *watch("--on", "busy=*:100ms", "--on", "runnable=1h",
                                             "-p", spinner.pid))
    recorder.wait_for("kymo: saved")
    recorder.stop()
    assert [trigger["tid"] for trigger in triggers(only_dump(Path("dumps")))] == [spinner.pid]


def test_short_waits_fire_nothing():
    kymo(*watch("--on", "blocked=p?ng:10s", "--on", "runnable=10s", "--on", "busy=*:10s",
                "--", program("ftrace-load"), "pingpong", 5000))
    assert not list(Path("dumps").glob("*.pftrace"))
