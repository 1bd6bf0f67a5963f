"""What needs a machine of its own: whole CPUs, cgroups, hotplug and closed perf events."""

import json

import pytest

from harness import Trace
from perf_support import MAIN_TO_SPIN, count, samples

EACH_CALL = "--sources stacks --sample-event syscalls:sys_enter_getppid --stack-size 8K"

HELPERS = """
# Runs kymo in the background, and returns once it records.
attach() {
    kymo "$@" &
    recorder=$!
    until grep -qs kymo-drain /proc/$recorder/task/*/comm; do kill -0 $recorder; sleep 0.05; done
}
detach() { kill -INT $recorder; wait $recorder; }
plug() { echo $1 >/sys/devices/system/cpu/cpu1/online; }
as_nobody() { (cd /run/nobody && setpriv --reuid 65534 --regid 65534 --clear-groups "$@"); }
"""

SCRIPTS = {
    "machine": """
        mkfifo /run/steps
        perf-workload </run/steps >/dev/null &
        exec 3>/run/steps
        attach record -o machine.pftrace -a --sources stacks -F 200
        # A virtual CPU that waits for a real one misses timer samples, so spin for long.
        echo spin=1200 >&3; echo exit >&3; wait %1
        perf-twin spin=1200
        detach""",
    "cgroup": f"""
        echo +pids >/sys/fs/cgroup/cgroup.subtree_control
        mkdir /sys/fs/cgroup/box
        inside() {{ (echo $BASHPID >/sys/fs/cgroup/box/cgroup.procs; exec "$@"); }}
        kymo stat --json -e syscalls:sys_enter_getppid --cgroup /box 2>/run/said &
        counter=$!
        attach record -o cgroup.pftrace --cgroup /box {EACH_CALL}
        until grep -q counting /run/said; do sleep 0.05; done
        perf-workload call=7
        inside perf-workload call=20 children=3
        detach; kill -INT $counter; wait $counter""",
    # The recorder opens the new cgroup at a tick, and takes a dump only between two.
    "restarted": f"""
        mkdir /sys/fs/cgroup/unit
        attach watch --dir restarted --after 0 --cgroup /unit {EACH_CALL} --sources waits
        rmdir /sys/fs/cgroup/unit; mkdir /sys/fs/cgroup/unit
        while ls -l /proc/$recorder/fd | grep -q 'unit (deleted)'; do sleep 0.05; done
        sleep 0.3; rm $(kymo snap --dir restarted)
        (echo $BASHPID >/sys/fs/cgroup/unit/cgroup.procs; perf-workload call=9; exec sleep 0.2)
        mv $(kymo snap --dir restarted) restarted.pftrace; detach""",
    "gone": f"""
        outlast() {{
            mkfifo /run/$1
            (echo $BASHPID >/sys/fs/cgroup/box/cgroup.procs; exec perf-workload) </run/$1 >$1.out &
            old=$!
            exec 3>/run/$1
            until grep -qs pid $1.out; do sleep 0.05; done
            attach record -o $1.pftrace "${{@:2}}" {EACH_CALL}
            kill -STOP $recorder
            echo call=5 >&3; echo exit >&3; wait $old
            kill -CONT $recorder; detach
        }}
        outlast gone-machine -a
        outlast gone-cgroup --cgroup /box""",
    "hotplug_command": f"""
        plug 0
        export -f plug
        kymo record -o command.pftrace {EACH_CALL} -- bash -ec '
            for calls in 10 20; do plug 1; taskset -c 1 perf-workload call=$calls; plug 0; done'""",
    "hotplug_machine": f"""
        attach record -o plugged.pftrace -a {EACH_CALL}
        events() {{ ls -l /proc/$recorder/fd | grep -c perf_event; }}
        plug 1; sleep 1.5; taskset -c 1 perf-workload call=10
        before=$(events)
        plug 0; plug 1; sleep 1.5; taskset -c 1 perf-workload call=20
        test $before = $(events)
        detach""",
    "exits": """
        attach record -o exits.pftrace -a --sources stacks --stack-size 8K \\
            --sample-event sched:sched_process_exit
        for _ in {1..10}; do /bin/true; done
        detach""",
    "switches": """
        attach record -o switches.pftrace -a --sources sched --sched-backend perf
        perf-workload nap=30 spin=100
        detach""",
    "time_namespace": f"""
        unshare --fork --time --boottime 100000 \
            kymo record -o shifted.pftrace {EACH_CALL} -- perf-workload call=30""",
    "closed": """
        mkdir -m 777 /run/nobody; cp "$(command -v kymo)" /run/nobody
        for level in 3 4; do
            echo $level >/proc/sys/kernel/perf_event_paranoid
            as_nobody ./kymo record -o trace -- true 2>&1 | grep 'left out'
            as_nobody ./kymo record -o trace --sources stacks -- true 2>&1 || echo status $?
            as_nobody ./kymo stat -- true 2>&1 || echo status $?
        done
        echo 2 >/proc/sys/kernel/perf_event_paranoid
        as_nobody ./kymo record -o trace --sources stacks,sched -- true""",
}


@pytest.fixture(scope="module")
def ran(guest):
    return guest.run_all({name: HELPERS + script for name, script in SCRIPTS.items()})


def load(guest, name):
    return Trace(guest.folder / f"{name}.pftrace").assert_healthy()


def calls(trace):
    return [sample for sample in samples(trace) if ";call;" in sample.stack]


def test_the_machine_has_old_and_new_processes_and_no_idle_time(guest, ran):
    ran["machine"].expect(0)
    found = samples(load(guest, "machine"))
    assert count(found, MAIN_TO_SPIN) > 30 and count(found, ";main;a;b;spun;") > 30
    assert all(sample.tid for sample in found)


def test_no_option_is_advised_for_processes_that_have_given_up_their_stacks(guest, ran):
    assert "of stacks were cut" not in ran["exits"].expect(0).stderr
    assert count(samples(load(guest, "exits")), ";[cut];") >= 10


def test_a_cgroup_that_is_made_again_is_followed(guest, ran):
    ran["restarted"].expect(0)
    trace = load(guest, "restarted")
    assert len(calls(trace)) == 9
    assert trace.value("select count(*) from slice where category = 'kymo.wait' "
                       "and name glob '*nanosleep*'") == 1


def test_a_cgroup_has_its_own_processes_only(guest, ran):
    assert json.loads(ran["cgroup"].expect(0).stdout)["counters"][0]["value"] == 23
    assert len(calls(load(guest, "cgroup"))) == 23


@pytest.mark.parametrize("target", ["machine", "cgroup"])
def test_an_old_process_is_named_though_it_exits_before_kymo_reads_a_sample(guest, ran, target):
    ran["gone"].expect(0)
    assert count(samples(load(guest, f"gone-{target}")), ";main;call;") == 5


@pytest.mark.parametrize("script, name", [("hotplug_command", "command"),
                                          ("hotplug_machine", "plugged")])
def test_a_cpu_is_sampled_whenever_it_is_online(guest, ran, script, name):
    ran[script].expect(0)
    assert [sample.cpu for sample in calls(load(guest, name))] == [1] * 30


def test_perfs_switches_can_cover_the_machine(guest, ran):
    ran["switches"].expect(0)
    sleeps, milliseconds = load(guest, "switches").row(
        "select sum(end_state = 'S'), sum(dur) / 1e6 from sched join thread using (utid)"
        " where name = 'perf-workload'")
    assert sleeps >= 30 and milliseconds >= 99


def test_sixteen_cpus_need_no_settings_even_with_little_locked_memory(guest):
    result = guest.run(HELPERS + """
        mkdir -m 777 /run/nobody; cp $(command -v kymo perf-static) /run/nobody
        echo 2 >/proc/sys/kernel/perf_event_paranoid
        ulimit -l 64
        as_nobody ./kymo record -o trace -F 49 -- sh -c '
            for cpu in $(seq 0 15); do taskset -c $cpu ./perf-static spin=100; done'
        cp /run/nobody/trace sixteen.pftrace""", cpus=16)
    assert {"stacks", "sched", "procs"} <= set(result.summary)
    found = samples(load(guest, "sixteen"))
    assert {sample.cpu for sample in found if MAIN_TO_SPIN in sample.stack} == set(range(16))


def test_samples_are_on_the_clock_of_the_recorders_time_namespace(guest, ran):
    ran["time_namespace"].expect(0)
    trace = load(guest, "shifted")
    assert trace.value("select min(ts) from perf_sample") > 100000e9
    assert count(samples(trace), ";main;call;") == 30


def test_closed_perf_events_come_with_a_remedy_that_works(ran):
    result = ran["closed"].expect(0)
    lines = result.stdout.splitlines()
    for level, (left_out, record, record_status, stat, stat_status) in ((3, lines[:5]),
                                                                        (4, lines[5:])):
        remedy = f"paranoid {level}; run as root, or `sudo sysctl kernel.perf_event_paranoid=2`"
        assert all(remedy in line for line in (left_out, record, stat))
        assert record_status == stat_status == "status 125"
    assert set(result.summary) == {"stacks", "sched"}
