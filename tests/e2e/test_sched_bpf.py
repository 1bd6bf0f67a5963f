"""The BPF back end of `sched`, judged by ftrace's record of the same moments."""

import re

import pytest

from bpf_support import PLACES, Ran, need_bpf
from harness import WITH_TRACEFS, Trace, need_root, program, record, run

FLOOD_ROUNDS = 30_000

SCRIPTS = {
    "both": """
        kymo record --sources sched --sched-backend ftrace -o ftrace.pftrace -- \\
          kymo record --sources sched --sched-backend bpf -o bpf.pftrace -- \\
          waits-scenes 500 chatter mutex pipe sleep >out
    """,
    # The recorder stands still while one CPU has more events than its ring holds.
    "flood": f"""
        kymo record --sources sched --sched-backend bpf -o trace.pftrace -- sh -c '
          kill -STOP $PPID
          taskset -c 0 waits-scenes {FLOOD_ROUNDS} chatter >out
          kill -CONT $PPID
          sleep 0.5
          taskset -c 0 waits-scenes sleep >after'
    """,
    "killed": """
        input=$(mktemp -u); mkfifo $input; exec 3<>$input; rm $input
        kymo record --sources sched,waits -o trace.pftrace -- waits-scenes input <&3 >out &
        until_printed reading out
        ids=$(awk '$1 == "prog_id:" {print $2}' /proc/$!/fdinfo/* | sort -u)
        for id in $ids; do /sbin/bpftool prog show id $id; done >loaded
        kill -KILL $!
        for id in $ids; do
          while /sbin/bpftool prog show id $id >/dev/null; do sleep 0.05; done
        done
        echo >&3
    """,
}


@pytest.fixture(scope="module", params=PLACES)
def ran(request):
    return Ran(request, SCRIPTS)


def history(trace, tids):
    """All that Perfetto knows of these threads' scheduling, but for the times."""
    among = ", ".join(map(str, tids))
    slices = trace.rows(
        "select tid, cpu, end_state, priority from sched join thread using (utid)"
        f" where tid in ({among}) order by tid, ts")
    # A row for each event: its CPU, who was running, and every field.
    events = trace.rows(
        "select name, cpu, (select tid from thread where utid = e.utid) as tid,"
        " common_flags & 0x18 as context,"
        " (select group_concat(key || '=' || display_value, ' ') from"
        "   (select * from args where arg_set_id = e.arg_set_id order by key)) as fields"
        " from ftrace_event e where name in ('sched_switch', 'sched_waking') and"
        f" (extract_arg(arg_set_id, 'next_pid') in ({among}) or"
        f"  extract_arg(arg_set_id, 'pid') in ({among})) order by cpu, ts, name")
    return slices, events


def test_back_ends_agree(ran):
    pid, = ran.printed("both", "pid")
    echo, switches = ran.printed("both", "echo")
    bpf = Trace(ran.path("both", "bpf.pftrace")).assert_healthy()
    helpers = bpf.column(
        "select tid from thread where name in ('holder', 'writer') and tid != ?", pid)
    assert len(helpers) == 2
    # The command's first thread is older than the inner recording.
    slices, events = history(bpf, [echo, *helpers])
    ftrace = Trace(ran.path("both", "ftrace.pftrace")).assert_healthy()
    assert history(ftrace, [echo, *helpers]) == (slices, events)

    own = [row for row in slices if row.tid == echo]
    assert len(own) > switches >= 250
    assert len({row.priority for row in own}) == 2
    assert {"S", "X", "Z"} <= {row.end_state for row in slices}
    fields = " ".join(event.fields for event in events)
    assert "next_comm=echo " in fields and "next_comm=fifteen-letters " in fields
    assert {0, 0x08} <= {event.context for event in events if event.name == "sched_waking"}


def test_back_ends_agree_on_times(ran):
    echo, _ = ran.printed("both", "echo")
    bpf, ftrace = (
        Trace(ran.path("both", f"{name}.pftrace")).column(
            "select ts from sched join thread using (utid) where tid = ? order by ts", echo)
        for name in ("bpf", "ftrace"))
    # Each tracepoint calls one and then the other, so their times alternate.
    first, second = sorted((bpf, ftrace))
    merged = [time for pair in zip(first, second, strict=True) for time in pair]
    assert merged == sorted(merged)


def test_full_ring_is_counted(ran):
    counts = ran["flood"].summary["sched"]
    # A round has two switches and at least one waking, of which a ring holds under 65,536.
    assert counts.lost >= 3 * FLOOD_ROUNDS - 65_536
    trace = Trace(ran.path("flood"))
    assert counts.lost == trace.value(
        "select sum(extract_arg(arg_set_id, 'debug.events')) from slice where name = 'loss'")
    after = int(ran.path("flood", "after").read_text().split()[1])
    assert trace.value("select count(*) from thread_state join thread using (utid)"
                       " where tid = ? and state = 'S' and dur > 19e6", after) >= 1


def test_nothing_outlives_the_recorder(ran):
    """The script has waited until the kernel no longer knew any of these programs."""
    names = set(re.findall(r"name (\w+)", ran.path("killed", "loaded").read_text()))
    assert names >= {"kymo_switch", "kymo_waking", "kymo_first_run", "kymo_fork"}


def test_is_chosen_by_itself():
    need_root()
    need_bpf()
    trace = record("--sources", "sched", "--", "sh", "-c", "cat /proc/$PPID/fdinfo/* || true")
    assert "sched_switch" in trace.result.stdout
    assert "ftrace" not in trace.result.stderr.replace(".pftrace", "")


def test_without_the_right_it_says_so(nobody):
    need_bpf()
    result = nobody.kymo("record", "--sources", "sched", "--sched-backend", "bpf", "--", "true",
                         status=125)
    assert "BPF needs root, or CAP_BPF and CAP_PERFMON" in result.stderr


def test_ftrace_stands_in_and_says_why():
    need_root()
    need_bpf()
    result = run(*WITH_TRACEFS, "setpriv", "--bounding-set=-bpf,-sys_admin", program("kymo"),
                 "record", "--sources", "sched", "--", program("waits-scenes"), "sleep")
    assert re.search(r"sched used ftrace.*BPF needs root", result.stderr)
    assert result.summary["sched"].events > 0


@pytest.mark.parametrize("source", ["sched", "waits"])
def test_pid_namespace_is_refused(source):
    need_root()
    need_bpf()
    result = run("unshare", "--pid", "--fork", "--mount-proc", program("kymo"), "record",
                 "--sources", source, "--sched-backend", "bpf", "--", "true", status=125)
    assert "host's pid namespace" in result.stderr
