"""Cgroups, namespaces, reused ids and closed perf, in the guest."""

import re

import pytest
from harness import Trace

HELPERS = """
ready() { until grep -qs "$1" "$2"; do sleep 0.05; done; }
nobody() { setpriv --reuid 65534 --regid 65534 --clear-groups "$@"; }
group=/sys/fs/cgroup
echo '+cpu +memory' >$group/cgroup.subtree_control
"""

SCRIPTS = {
    "cgroup": """
        mkdir -p $group/box/inner $group/boxer
        echo '20000 100000' >$group/box/cpu.max
        echo 200M >$group/box/memory.max
        inside() { echo $BASHPID >$group/$1/cgroup.procs; shift; exec "$@"; }
        mkfifo /run/hold; exec 3<>/run/hold
        inside box/inner procs-load hold 16 early-member <&3 >early & ready ready early
        inside boxer procs-load hold 1 outside-secret <&3 >outside & ready ready outside
        kymo watch --dir cgroup --after 0 --memory 8M --sources procs,system --on exit \\
            --compress none --cgroup $group/box 2>log & kymo=$!
        ready keeping log
        inside box/inner procs-load spin 300 late-member <&3 >late & ready ready late
        sleep 1.2
        kill $kymo; wait $kymo
        grep throttled_usec $group/box/cpu.stat
        echo 1 >$group/box/cgroup.kill; echo 1 >$group/boxer/cgroup.kill
    """,
    "reuse": """
        kymo record -o reuse --sources procs,sched -- bash -c '
            for name in first second third; do
                cp /bin/sleep /run/$name
                echo 4999 >/proc/sys/kernel/ns_last_pid
                /run/$name 0.02
            done; :'
    """,
    "contained": """
        kymo record -o contained -F 200 -- \\
            unshare --pid --mount-proc --time --boottime 86400 --monotonic 5000 --fork procs-traced
    """,
    "inside": """
        unshare --pid --mount-proc --time --boottime 86400 --monotonic 5000 --fork \\
            kymo record -o inside -F 200 -- procs-traced
    """,
    "inside-time": """
        unshare --time --boottime 86400 --monotonic 5000 --fork \\
            kymo record -o inside-time -F 200 -- procs-traced
    """,
    "foreign-proc": """
        unshare --pid --fork kymo record -o foreign-proc -F 200 -- procs-traced
    """,
    "closed": """
        echo 3 >/proc/sys/kernel/perf_event_paranoid
        mkdir -m 777 /run/open; cp "$(command -v kymo)" "$(command -v procs-traced)" /run/open
        nobody /run/open/kymo doctor
        nobody /run/open/kymo record -o /run/open/closed -- sh -c '/run/open/procs-traced; :'
        cp /run/open/closed .
    """,
    "machine": """
        kymo watch --dir machine --after 0 --memory 8M --sources procs,sched 2>log & kymo=$!
        ready keeping log
        procs-load name-threads 20
        cp "$(command -v procs-load)" /run/load
        nobody /run/load die 11
        ready saved log
        kill $kymo; wait $kymo
    """,
}


@pytest.fixture(scope="module")
def ran(guest):
    return guest.run_all({name: HELPERS + script for name, script in SCRIPTS.items()})


@pytest.fixture
def trace_of(guest, ran):
    def load(name):
        path = guest.folder / name
        result = ran[name].expect(0)
        return Trace(*path.glob("*.pftrace") if path.is_dir() else [path], result).assert_healthy()
    return load


def test_a_cgroup_holds_who_was_in_it_and_who_joined(trace_of):
    trace = trace_of("cgroup")
    assert trace.column("select cmdline from process where cmdline like '% %' order by 1") == [
        "procs-load hold 16 early-member", "procs-load spin 300 late-member"]
    assert b"outside-secret" not in trace.path.read_bytes()


def test_a_cgroups_limits_and_throttling_are_recorded(trace_of):
    trace = trace_of("cgroup")
    last = dict(trace.rows("""
        select t.name, max(value) from counter c join track t on t.id = c.track_id
        join track parent on parent.id = t.parent_id where parent.name = '/box' group by 1"""))
    throttled_us = int(re.search(r"throttled_usec (\d+)", trace.result.stdout)[1])
    assert last["cgroup.cpu.throttled_ns"] == throttled_us * 1000 > 0
    assert last["cgroup.memory.max"] == 200 << 20
    assert 16 << 20 < last["cgroup.memory.current"] < 40 << 20
    assert trace.column("""select extract_arg(arg_set_id, 'debug.path') from slice
                           where name = 'cgroup'""") == ["/box", "/box"]


def test_a_reused_pid_is_a_new_process(trace_of):
    trace = trace_of("reuse")
    first, second, third = rows = trace.rows("""
        select t.name, life.name as life, life.ts, min(s.ts) as first_run, max(s.ts) as last_run
        from process p join thread t using (upid) join sched s using (utid)
        join process_track track on track.upid = p.upid join slice life on life.track_id = track.id
        where p.pid = 5000 group by p.upid order by p.start_ts""")
    assert [(row.name, row.life) for row in rows] == [
        (name, name) for name in ("first", "second", "third")]
    assert (first.ts < first.first_run < first.last_run < second.ts < second.first_run
            < second.last_run < third.ts < third.first_run)
    assert trace.value("select count(*) from thread where tid = 5000") == 3


def test_every_thread_that_ran_on_the_machine_has_its_process(trace_of):
    trace = trace_of("machine")
    assert trace.rows("""
        select distinct tid, t.name from sched join thread t using (utid)
        left join process p using (upid) where tid != 0 and p.name is null""") == []
    assert trace.value("""select count(distinct utid) from sched join thread t using (utid)
                          where t.name like 'worker-%'""") == 40


def test_with_no_target_any_crash_fires(trace_of):
    trace = trace_of("machine")
    victim = int(re.search(r"victim (\d+)", trace.result.stdout)[1])
    assert trace.value("""select extract_arg(arg_set_id, 'debug.pid') from slice
                          where name = 'trigger'""") == victim
    assert trace.value("select uid from process where pid = ?", victim) == 65534


SPANS = """
    select s.name, s.ts, s.dur, t.utid, t.name as thread, t.upid
    from slice s join thread_track track on track.id = s.track_id join thread t using (utid)
    where s.name like ? order by s.ts"""


@pytest.mark.parametrize("name", ["contained", "inside", "inside-time", "foreign-proc"])
def test_spans_scheduling_and_samples_share_threads_and_clock(trace_of, name):
    trace = trace_of(name)
    spin = trace.row(SPANS, "spin")
    assert spin.thread == "procs-traced"
    assert trace.column("select upid from process where name like '%procs-traced'") == [spin.upid]
    assert trace.value("select end_ts - start_ts from trace_bounds") < 60e9

    during = f"utid = {spin.utid} and ts between {spin.ts} and {spin.ts + spin.dur}"
    assert trace.value(f"select count(*) from perf_sample where {during}") >= 5

    naps = trace.rows(SPANS, "nap-%")
    assert len({nap.utid for nap in naps}) == len(naps) == 40
    for nap in naps:
        assert (nap.thread, nap.upid) == (nap.name, spin.upid)
        # A thread is on a CPU when it begins a span.
        assert trace.value("""select count(*) from sched where utid = ? and ? between ts - 1e5
                              and ts + dur + 1e5""", nap.utid, nap.ts)


@pytest.mark.parametrize("name", ["inside", "foreign-proc"])
def test_a_recorder_in_a_pid_namespace_says_so_and_shows_nobody_else(trace_of, name):
    trace = trace_of(name)
    assert "pid namespace" in trace.result.stderr
    assert trace.column("""select distinct upid from sched join thread using (utid)
                           where tid != 0""") == [trace.row(SPANS, "spin").upid]


def test_with_perf_closed_there_are_spans_a_tree_and_cpu_time(trace_of):
    trace = trace_of("closed")
    assert re.search(r"stacks +fails.*\n.*perf_event_paranoid", trace.result.stdout)
    spin = trace.row(SPANS, "spin")
    assert trace.value("""select parent.name from process p join process parent
                          on parent.upid = p.parent_upid where p.upid = ?""", spin.upid) == "sh"
    assert trace.value("""
        select max(value) from counter c join thread_counter_track t on t.id = c.track_id
        where t.name = 'cpu.time_ns' and utid = ?""", spin.utid) >= 200e6
