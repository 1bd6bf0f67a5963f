"""Real reclaim, compaction, OOM kills and starved threads, in the guest."""

import shlex

import pytest

from ftrace_support import SHELL, count_events, dumps, only_dump, triggers
from harness import Trace

MIB = 1 << 20
SOURCES = "--sources procs,spans,sched,system --sched-backend ftrace"
HUGE = "/sys/kernel/mm/transparent_hugepage/enabled"


def killed(name, huge_pages, load):
    return f"""
        echo {huge_pages} >{HUGE}; limit {name} memory.max 48M
        kymo watch --dir {name} --after 1s --memory 8M --poll 1h --on oom {SOURCES} -- \\
          "${{inside[@]}}" {name} ftrace-load hog {load} || [ $? = 137 ]
    """


SCRIPTS = {
    "fast": killed("fast", "never", "1024 0"),
    "huge": killed("huge", "always", "1024 0"),
    "slow": killed("slow", "never", "2048 50000"),
    # Reads of files outside the current folder go through the page cache.
    "healthy": """
        limit healthy memory.max 8M
        watch calm --sources procs; watch eager --sources procs --on memory=0
        "${inside[@]}" healthy bash -c 'for i in {0..11}; do
            dd if=$0 of=/dev/null bs=1M skip=$i count=1 status=none; sleep 0.1; done' "$BIG_FILE"
        saved eager; sleep 1.2; stop calm eager
    """,
    "stalled": """
        limit stalled memory.high 8M
        watch stalled --sources procs
        mkdir -m 777 /run/nobody; cp "$(command -v kymo)" /run/nobody
        "${inside[@]}" stalled ftrace-load hog 1024 0 &
        hog=$!
        PATH=/run/nobody:$PATH HOME=/run/nobody IN=/run/nobody/ \\
          AS='setpriv --reuid 65534 --regid 65534 --clear-groups' \\
          watch unprivileged --sources procs --on memory --cgroup /sys/fs/cgroup/stalled
        saved stalled; saved unprivileged; kill -KILL $hog; stop stalled unprivileged
        cp -r /run/nobody/unprivileged .
    """,
    "neighbour": """
        limit ours memory.max 24M; limit theirs memory.max 24M
        watch shared --sources procs --on oom --cgroup /sys/fs/cgroup/ours
        "${inside[@]}" theirs ftrace-load hog 1024 0 || saved shared
        "${inside[@]}" ours ftrace-load hog 1024 20000 || :
        twice() { [ "$(grep -c 'kymo: saved' shared.log)" = 2 ]; }
        await twice; stop shared
    """,
    # Both CPUs trip the wire while the recorder is stopped, and nothing happens afterwards.
    "once": """
        echo 0 >/proc/sys/vm/compaction_proactiveness
        watch once --sources procs --on memory=0 --cooldown 0
        kill -STOP $(<once.pid)
        for cpu in 0 1; do taskset -c $cpu sh -c 'echo 1 >/proc/sys/vm/compact_memory'; done
        kill -CONT $(<once.pid); saved once; sleep 2.5; stop once
    """,
    "idle": f"""
        watch idle-memory {SOURCES} --on memory=0
        watch idle-event --sources procs --on event=sys_enter_getpgid
        taskset -c 1 perl -e 'syscall 121, 0'; saved idle-event
        taskset -c 1 sh -c 'echo 1 >/proc/sys/vm/compact_memory'; saved idle-memory
        stop idle-memory idle-event
    """,
    # A recorder that is stopped cannot have put its perf events on the new CPU before the exec.
    "late": f"""
        echo 0 >/sys/devices/system/cpu/cpu1/online
        watch late {SOURCES} --on memory=0; watch hit --sources procs --on event=sys_enter_getpgid
        kill -STOP $(<late.pid)
        echo 1 >/sys/devices/system/cpu/cpu1/online
        taskset -c 1 sh -c 'echo 1 >/proc/sys/vm/compact_memory; kill -CONT $0; kill -STOP $$' \\
          $(<late.pid) &
        taskset -c 1 perl -e 'syscall 121, 0; print $$'
        saved late; saved hit; kill -KILL $!; stop late hit
    """,
    # The kernel's own threads keep a tenth of the CPU, or no instance could be made.
    "starved": """
        echo 50000 >/proc/sys/kernel/sched_rt_runtime_us
        echo 55000 >/proc/sys/kernel/sched_rt_period_us
        spin=(sh -c ': >$0.spins; while :; do :; done')
        taskset -c 1 chrt -f 1 "${spin[@]}" victim &
        victim=$!
        await test -e victim.spins
        watch during --sources sched --sched-backend ftrace --on runnable=1s -p $victim
        chrt -f 2 taskset -c 1 "${spin[@]}" hog &
        hog=$!
        saved during
        watch running --sources sched --sched-backend ftrace --on runnable=1s -p $hog
        watch before --sources sched --sched-backend ftrace --on runnable=1s -p $victim
        saved before; kill $hog $victim; stop during before running
        echo $victim $hog
    """,
    # Last, since it empties the page cache.
    "machine": f"""
        echo always >{HUGE}
        watch machine --on oom --on memory=0 --after 2s {SOURCES}
        choom -n 1000 ftrace-load hog 4096 0 || [ $? = 137 ]
        await grep -q 'saved .*oom' machine.log; stop machine
    """,
    "kernel": "dmesg",
}


@pytest.fixture(scope="module")
def ran(guest, module_path):
    big_file = module_path / "big"
    big_file.write_bytes(bytes(12 * MIB))
    preamble = f"{SHELL}BIG_FILE={shlex.quote(str(big_file))}\n"
    return guest.run_all({name: preamble + script for name, script in SCRIPTS.items()},
                         memory_mib=384)


def stalls(trace):
    return set(trace.rows("""
        select slice.name, thread.name from slice join track on track_id = track.id
        join thread_track parent on track.parent_id = parent.id
        join thread on thread.utid = parent.utid where category = 'kymo.reclaim'"""))


def assert_killed_hog(trace):
    trigger, = (trigger for trigger in triggers(trace) if trigger["name"] == "oom")
    assert trigger["detail"] == f"ftrace-load (pid {trigger['pid']}) was killed for lack of memory"
    assert trace.row("select ts, tid from slice join thread_track track on track_id = track.id"
                     " join thread using (utid) where slice.name = 'mem.oom_kill'"
                     ) == (trigger["ts"], trigger["pid"])
    return trigger["pid"]


@pytest.mark.parametrize("name", ["fast", "huge", "slow"])
def test_a_killed_process_leaves_its_last_span_its_growth_and_the_kill(guest, ran, name):
    ran[name].expect(0)
    trace = only_dump(guest.folder / name).assert_healthy()
    pid = assert_killed_hog(trace)
    assert trace.value("select max(extract_arg(arg_set_id, 'debug.bytes')) from slice"
                       " where name = 'grow'") >= 40 * MIB
    sizes = trace.column("select value from counter join process_counter_track track"
                         " on track_id = track.id join process using (upid)"
                         " where pid = ? and track.name = 'mem.rss.anon' order by ts", pid)
    assert {int(size // (8 * MIB)) for size in sizes} >= {0, 1, 2, 3, 4, 5}
    assert len(sizes) < 300
    assert ("cgroup reclaim", "ftrace-load") in stalls(trace)


def test_the_machine_running_out_gives_a_memory_dump_and_the_kill(guest, ran):
    kills = [line for line in ran["kernel"].stdout.splitlines() if "] Out of memory:" in line]
    assert len(kills) == 1, ran["kernel"].stdout
    ran["machine"].expect(0)
    paths = dumps(guest.folder / "machine")
    assert "memory" in paths[0].name
    trace = Trace(next(path for path in paths if "oom" in path.name))
    assert_killed_hog(trace)
    assert ("direct reclaim", "ftrace-load") in stalls(trace)


def test_healthy_page_cache_turnover_writes_no_dump(guest, ran):
    ran["healthy"].expect(0)
    assert "entered reclaim" in triggers(only_dump(guest.folder / "eager"))[0]["detail"]
    assert not dumps(guest.folder / "calm")
    assert "pressure" not in (guest.folder / "calm.log").read_text()


@pytest.mark.parametrize("name", ["stalled", "unprivileged"])
def test_a_real_stall_fires_with_or_without_ftrace(guest, ran, name):
    ran["stalled"].expect(0)
    trigger = triggers(only_dump(guest.folder / name))[0]
    assert trigger["name"] == "memory"
    assert "stalled for memory" in trigger["detail"]


def test_a_neighbours_kill_does_not_suppress_the_targets(guest, ran):
    ran["neighbour"].expect(0)
    assert len({triggers(Trace(path))[-1]["pid"] for path in dumps(guest.folder / "shared")}) == 2


def test_wake_ups_on_two_cpus_count_once_and_old_events_fire_nothing(guest, ran):
    ran["once"].expect(0)
    assert len(triggers(only_dump(guest.folder / "once"))) == 1
    assert "triggers suppressed: 0" in (guest.folder / "once.log").read_text()


def test_one_hit_on_an_idle_cpu_fires_within_a_second(guest, ran):
    ran["idle"].expect(0)
    trace = only_dump(guest.folder / "idle-memory")
    hit_ns = trace.value("select min(ts) from slice where category = 'kymo.reclaim'")
    assert 0 < triggers(trace)[0]["ts"] - hit_ns < 1e9
    # This trigger bears the time of the hit, and a dump reads the clocks as it begins.
    trace = only_dump(guest.folder / "idle-event")
    assert 0 < trace.value("select max(ts) from clock_snapshot") - triggers(trace)[0]["ts"] < 1e9


def test_one_hit_on_a_cpu_that_started_offline_fires(guest, ran):
    ran["late"].expect(0)
    assert ("compaction", "sh") in stalls(only_dump(guest.folder / "late"))
    trace = only_dump(guest.folder / "hit").assert_healthy()
    trigger, = triggers(trace)
    assert trigger["tid"] == int(ran["late"].stdout)
    assert count_events(trace, "sys_enter_getpgid") == 1
    assert trace.row("select ts, cpu from ftrace_event where name = 'sys_enter_getpgid'"
                     ) == (trigger["ts"], 1)


def test_runnable_fires_for_a_wait_that_never_ends_and_not_for_a_thread_that_runs(guest, ran):
    victim, hog = map(int, ran["starved"].expect(0).stdout.split())
    for name in ("during", "before"):
        assert [(trigger["name"], trigger["tid"])
                for trigger in triggers(only_dump(guest.folder / name))] == [("runnable", victim)]
    assert not dumps(guest.folder / "running")
