"""ftrace on Linux 6.1: beside other tracers, against their decoding, and with CPU hotplug."""

import re

import pytest

from ftrace_support import SCHED, SHELL, arguments, assert_every_switch, count_events
from harness import Trace, need_program, run

EVENTS = ("sched/sched_process_exec", "task/task_rename", "signal/signal_generate",
          "raw_syscalls/sys_exit", "syscalls/sys_enter_close", "timer/hrtimer_start",
          "kmem/kmalloc")

TOGETHER = f"""
    cd /sys/kernel/tracing
    state() {{ ls instances; grep -H '' tracing_on trace_clock set_event set_event_pid options/* \\
                 buffer_percent current_tracer; }}
    state >/run/before
    kymo record -o /run/alone --sources sched,system -e @irq -- true
    state | diff /run/before - >&2
    grep -q '^14..$' buffer_size_kb  # the size that it would have taken when first used
    mkdir instances/text
    echo boot >instances/text/trace_clock; echo nohash-ptr >instances/text/trace_options
    cd - >/dev/null

    record=(kymo record {" ".join(SCHED)} -e {",".join(EVENTS)})
    trace-cmd record -B cmd -C boot {" ".join("-e " + e.replace("/", ":") for e in EVENTS)} \\
      --compression none -o /run/cmd.dat \\
      "${{record[@]}}" -o outer.pftrace -- "${{record[@]}}" -o inner.pftrace -- sh -c '
        ftrace-load pingpong 300 >pingpong
        echo $$ >pid; cd /sys/kernel/tracing/instances/text
        echo $$ >set_event_pid; echo {" ".join(e.replace("/", ":") for e in EVENTS)} >set_event
        exec ftrace-load mixed'
    cp /run/cmd.dat .
    cat /sys/kernel/tracing/instances/text/trace >text; rmdir /sys/kernel/tracing/instances/text
    ls /sys/kernel/tracing/instances
"""

# A recorder in a pid namespace of its own cannot see the others' processes.
NAMESPACES = f"""
    watch alive {" ".join(SCHED)} --on exit
    ls /sys/kernel/tracing/instances >/run/alive
    unshare -pf --mount-proc kymo record -o /run/inner -- true
    kymo record -o /run/outer --sources sched -- true
    ls /sys/kernel/tracing/instances | diff /run/alive - >&2
    stop alive
"""

WORK = """
    kymo record -o work.pftrace --sources procs -e @workqueues -- \\
      sh -c 'echo 1 >/proc/sys/vm/stat_refresh'
"""

NAP = """
    kymo record -o nap.pftrace --sources spans,sched --sched-backend ftrace -- ftrace-load nap 20
"""

HOTPLUG = f"""
    online() {{ echo $1 >/sys/devices/system/cpu/cpu$2/online; }}
    play() {{ taskset -c $1 ftrace-load pingpong 50; taskset -c $1 ftrace-load calls 10 0; }}
    export -f online play
    online 0 15
    kymo record -o hotplug.pftrace {" ".join(SCHED)} -e sys_enter_getppid -- bash -c '
        play 7; online 0 7; online 1 15; play 15; online 1 7; play 7; play 0'
"""


@pytest.fixture(scope="module")
def ran(guest):
    need_program("trace-cmd")
    scripts = {"formats": "test_ftrace_format", "together": TOGETHER, "namespaces": NAMESPACES,
               "work": WORK, "nap": NAP}
    return guest.run_all({name: SHELL + script for name, script in scripts.items()})


def recorded(trace, tid):
    """Each event's fields, by the event's name, from the exec of the workload on."""
    events = {}
    for name, arg_set_id in trace.rows("""
            with own as (select e.* from ftrace_event e join thread using (utid) where tid = ?)
            select name, arg_set_id from own
            where ts >= (select max(ts) from own where name = 'sched_process_exec') order by ts
            """, tid):
        fields = arguments(trace, arg_set_id)
        if name.endswith(".extra"):
            events[name.removesuffix(".extra")][-1].update(fields)
        elif name not in ("sched_switch", "sched_waking"):
            events.setdefault(name, []).append(fields)
    return events


def printed(text, tid):
    """The same from lines of text, in which system calls have forms of their own."""
    text = re.sub(r"sys_close\(fd: (\w+)\)", r"sys_enter_close: fd=\1", text)
    text = re.sub(r"NR (-?\d+) = (-?\d+)", r"id=\1 ret=\2", text)
    lines = re.findall(rf"-{tid} +\[\d+\].*? [\d.]+: +(\w+): +(.*)", text)
    last_exec = max(i for i, (name, _) in enumerate(lines) if name == "sched_process_exec")
    events = {}
    for name, fields in lines[last_exec:]:
        events.setdefault(name, []).append(dict(re.findall(r"(\w+)=(\S+)", fields)))
    return events


def agrees(value, text):
    if isinstance(value, str):
        return re.sub(r"/0x\w+$", "", text).removesuffix("+0x0") == value
    readings = {int(text, base) % 2**64 for base, form in ((10, r"-?\d+"), (16, "(0x)?[0-9a-f]+"))
                if re.fullmatch(form, text)}
    return value % 2**64 in readings


def test_every_format_parses(ran):
    assert "SKIPPED" not in ran["formats"].expect(0).stdout + ran["formats"].stderr


def test_recorders_run_side_by_side_and_leave_nothing(guest, ran):
    assert "kymo-" not in ran["together"].expect(0).stdout
    for name in ("outer", "inner"):
        assert_every_switch(Trace(guest.folder / f"{name}.pftrace").assert_healthy(),
                            (guest.folder / "pingpong").read_text())
    ran["namespaces"].expect(0)


@pytest.mark.parametrize("judge, symbolic", [
    # Each judge prints these fields in a form that cannot be compared; the other covers them.
    ("text", {"mode", "gfp_flags", "accounted"}),
    ("report", {"call_site", "function"}),
])
def test_fields_agree_with_other_decoders(guest, ran, judge, symbolic):
    ran["together"].expect(0)
    tid = int((guest.folder / "pid").read_text())
    theirs = printed((guest.folder / "text").read_text() if judge == "text" else
                     run("trace-cmd", "report", "-R", "-i", guest.folder / "cmd.dat").stdout, tid)
    for name in ("outer", "inner"):
        ours = recorded(Trace(guest.folder / f"{name}.pftrace"), tid)
        assert set(ours) == set(theirs) == {event.split("/")[1] for event in EVENTS}
        for event in ours:
            for our, their in zip(ours[event], theirs[event], strict=True):
                shared = our.keys() & their.keys()
                assert shared and (judge == "text" or shared == their.keys()), (our, their)
                assert all(agrees(our[key], their[key]) for key in shared - symbolic), (our, their)


def test_work_items_are_named_after_their_functions(guest, ran):
    ran["work"].expect(0)
    assert Trace(guest.folder / "work.pftrace").assert_healthy().value(
        "select count(*) from slice where name = 'refresh_vm_stats'") == 2


def test_a_span_around_a_sleep_holds_its_switch_and_waking(guest, ran):
    trace = Trace(guest.folder / "nap.pftrace").assert_healthy()
    assert ran["nap"].expect(0).summary["sched"].events == (
        count_events(trace, "sched_switch") + count_events(trace, "sched_waking"))
    assert trace.column("""
        select (select count(*) from thread_state sleep join thread_state woken using (utid)
                where utid = track.utid and sleep.state = 'S' and sleep.ts > nap.ts
                  and woken.state = 'R' and woken.ts = sleep.ts + sleep.dur
                  and woken.ts + woken.dur < nap.ts + nap.dur)
        from slice nap join thread_track track on track_id = track.id where nap.name = 'nap'
        """) == [1] * 20


def test_sixteen_cpus_that_come_and_go(guest):
    result = guest.run(HOTPLUG, cpus=16)
    trace = Trace(guest.folder / "hotplug.pftrace").assert_healthy()
    assert len(result.stdout.splitlines()) == 8
    assert_every_switch(trace, result.stdout)
    assert trace.rows("select cpu, count(*) from ftrace_event e join thread using (utid)"
                      " where e.name = 'sys_enter_getppid' and thread.name = 'ftrace-load'"
                      " group by cpu") == [(0, 10), (7, 20), (15, 10)]
    assert count_events(trace, "sched_switch") > 400
