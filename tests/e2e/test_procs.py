"""The procs source: the process tree, names, lives and the crash trigger."""

import os
import re
import signal
import subprocess
from pathlib import Path

import pytest
from harness import Trace, need_root, program, record, start, wait_until

LIVES = """
    select s.name, s.ts, s.dur, p.pid, p.cmdline, parent.pid as ppid,
           extract_arg(s.arg_set_id, 'debug.exit_code') as exit_code,
           extract_arg(s.arg_set_id, 'debug.signal') as signal
    from slice s join process_track t on t.id = s.track_id join process p using (upid)
    left join process parent on parent.upid = p.parent_upid
    where s.category = 'kymo.process' order by s.ts, p.pid"""

EXACT_FEEDS = ["any", "perf"]


def record_procs(feed, *command, **options):
    if feed == "connector":
        need_root()
    return record("--sources", "procs", "--procs-feed", feed, "--", *command, **options)


def triggers(path):
    return Trace(path).assert_healthy().rows("""
        select extract_arg(arg_set_id, 'debug.name') as name,
               extract_arg(arg_set_id, 'debug.pid') as pid,
               extract_arg(arg_set_id, 'debug.detail') as detail
        from slice where name = 'trigger'""")


@pytest.mark.concurrent
@pytest.mark.parametrize("feed", EXACT_FEEDS)
def test_every_short_process_is_named_under_its_parent(feed):
    trace = record_procs(feed, "sh", "-c", "for i in $(seq 200); do /bin/true $i; done")
    shell, seq, *children = trace.rows(LIVES)
    assert (shell.name, seq.name) == ("sh", "seq")
    assert [(child.name, child.ppid) for child in children] == [("true", shell.pid)] * 200
    # Arguments are caught in a race, but never another process's.
    for number, child in enumerate(children, 1):
        assert child.cmdline in (f"/bin/true {number}", "true")
        assert shell.ts < child.ts < child.ts + child.dur < shell.ts + shell.dur
    assert trace.result.summary["procs"].events == 202


@pytest.mark.parametrize("feed", ["any", "perf", "connector", "poll"])
def test_the_command_never_appears_as_kymo(feed):
    trace = record_procs(feed, "true", "an argument", env={"PASSWORD": "hunter2"})
    life = trace.row(LIVES)
    assert (life.name, life.cmdline) == ("true", "true an argument")
    assert trace.column("select name from thread where tid = ?", life.pid) == ["true"]


@pytest.mark.parametrize("feed", ["any", "perf", "connector", "poll"])
def test_arguments_are_those_of_the_target_alone(feed):
    outsider = start("sh", "-c", "echo ready; read line", "outside-secret", stdin=subprocess.PIPE)
    outsider.wait_for("ready")
    script = "sh -c 'sleep 0.6; :' inside-word; :"
    trace = record("--sources", "procs", "--procs-feed", feed, "--compress", "none", "--",
                   "sh", "-c", script, env={"PASSWORD": "hunter2"})
    assert {life.cmdline for life in trace.rows(LIVES)} >= {
        f"sh -c {script}", "sh -c sleep 0.6; : inside-word", "sleep 0.6"}
    assert not re.search(b"outside-secret|hunter2", trace.path.read_bytes())
    if os.geteuid() == 0:
        assert trace.value("select name from process where pid = ?", outsider.pid) == "sh"


@pytest.mark.parametrize("feed", EXACT_FEEDS)
def test_short_threads_have_their_own_or_their_makers_name(feed):
    trace = record_procs(feed, program("procs-load"), "name-threads", 50)
    names = trace.rows("""
        select t.name, count(*) from thread t join process p using (upid)
        where p.pid = ? and tid != pid group by 1""", trace.row(LIVES).pid)
    assert dict(names) == {f"worker-{i}": 2 for i in range(50)}


@pytest.mark.parametrize("feed", EXACT_FEEDS)
def test_an_exec_in_a_second_thread_is_the_same_process(feed):
    trace = record_procs(feed, program("procs-load"), "exec-in-thread")
    life = trace.row(LIVES)
    assert life.name == "true" and life.dur > 0
    assert trace.value("select count(*) from process where pid = ?", life.pid) == 1


def test_a_life_ends_with_its_status():
    need_root()
    trace = record_procs("any", "sh", "-c", "sh -c 'exit 3'; sh -c 'kill -9 $$'; exit 7", status=7)
    assert [(life.exit_code, life.signal) for life in trace.rows(LIVES)] == [
        (7, None), (3, None), (None, 9)]


def test_a_daemon_stays_in_the_target_and_is_unfinished():
    os.mkfifo("go")
    trace = record_procs("any", "sh", "-c",
                         "( (read line <go; sleep 30 >go) </dev/null >/dev/null 2>&1 & ); "
                         "echo >go; exec 3<go; sleep 0.6")
    daemon, = (life for life in trace.rows(LIVES) if life.cmdline == "sleep 30")
    assert daemon.dur == -1


def test_a_running_process_is_recorded_with_its_children():
    parent = start(program("procs-load"), "idle-crowd", 3, stdin=subprocess.PIPE)
    parent.wait_for("ready")
    trace = record("--sources", "procs", "-d", "0.1", "-p", parent.pid)
    assert trace.column("""
        select child.cmdline from process child join process p on p.upid = child.parent_upid
        where p.pid = ?""", parent.pid) == [f"{program('procs-load')} idle-crowd 3"] * 3
    assert trace.value("""select extract_arg(arg_set_id, 'debug.kymo_began_ns') < ts from slice
                          where category = 'kymo.process'""") == 1


def test_without_root_short_processes_are_still_named(nobody):
    nobody.kymo("record", "--sources", "procs", "-o", "t", "--",
                "sh", "-c", "for i in $(seq 50); do /bin/true; done")
    names = [life.name for life in Trace(nobody.folder / "t").assert_healthy().rows(LIVES)]
    assert names == ["sh", "seq"] + ["true"] * 50


@pytest.mark.plain
def test_all_of_many_short_threads_are_grouped():
    need_root()
    trace = record_procs("any", program("procs-load"), "churn", 20000, input="")
    assert trace.result.summary["procs"].lost == 0
    assert trace.value("select count(*) from thread join process using (upid) where pid = ?",
                       trace.row(LIVES).pid) == 20001


def watch(*arguments):
    return start(program("kymo"), "watch", "--dir", "dumps", "--after", 0, "--memory", "8M",
                 "--sources", "procs", *arguments, stdin=subprocess.PIPE)


@pytest.mark.concurrent
@pytest.mark.parametrize("feed, mode", [("any", "die"), ("any", "die-late"), ("perf", "die")])
def test_a_childs_crash_fires_once(feed, mode):
    if mode == "die-late":
        need_root()
    watcher = watch("--procs-feed", feed, "--", program("procs-load"), mode, signal.SIGABRT.value)
    victim = int(watcher.wait_for(r"victim (\d+)")[1])
    dump = watcher.wait_for(r"saved (\S+)")[1]
    watcher.send("\n")
    assert "triggers suppressed: 0" in watcher.wait().stderr
    assert triggers(dump) == [("crash", victim, f"victim (pid {victim}) died of SIGABRT")]


@pytest.mark.parametrize("feed", EXACT_FEEDS)
def test_the_commands_own_crash_fires_once(feed):
    watcher = watch("--procs-feed", feed, "--", "sh", "-c", "ulimit -c 0; kill -SEGV $$")
    assert "triggers suppressed: 0" in watcher.wait(128 + signal.SIGSEGV).stderr
    dump, = Path("dumps").glob("*.pftrace")
    assert [trigger.name for trigger in triggers(dump)] == ["crash"]


def test_a_crash_names_its_thread():
    need_root()
    # The end of its life, which names the thread too, comes after the trigger.
    watcher = watch("--after=1s", "--", program("procs-load"), "die", signal.SIGSEGV.value)
    tid = int(watcher.wait_for(r"raiser (\d+)")[1])
    dump = watcher.wait_for(r"saved (\S+)")[1]
    watcher.send("\n")
    watcher.wait()
    assert Trace(dump).column("""
        select int_value from args where key in ('debug.tid', 'debug.signal_tid')""") == [tid] * 2


def test_a_crash_does_not_wait_for_a_slow_core_dump(guest):
    guest.run("""
        echo '|/bin/sleep 600' >/proc/sys/kernel/core_pattern
        echo 1 >/proc/sys/kernel/core_pipe_limit
        kymo watch --dir slow --after 0 --sources procs -- sh -c 'kill -SEGV $$' 2>said &
        until grep -q saved said; do sleep 0.1; done
    """).expect(0)
    trigger, = triggers(*(guest.folder / "slow").glob("*.pftrace"))
    assert trigger.detail == f"sh (pid {trigger.pid}) is dumping core"


def test_what_is_no_crash_of_the_target_fires_nothing():
    load = program("procs-load")
    watcher = watch("--", "sh", "-c", f"{load} handle-fault; {load} die {signal.SIGKILL.value}")
    watcher.wait_for("ready")
    outsider = start(load, "die", signal.SIGSEGV.value, stdin=subprocess.PIPE)
    outsider.wait_for("ready")
    watcher.send("\n")
    wait_until(lambda: not watcher.alive(), "kymo to end")
    assert "dumps: 0 saved" in watcher.wait().stderr
