"""The BPF back end of `sched`, judged by ftrace's record of the same moments."""

import re

import pytest

from bpf_support import PLACES, Ran, need_bpf
from harness import WITH_TRACEFS, Trace, need_root, program, record, run
from report_support import UNSEEN

FLOOD_ROUNDS = 30_000

BOTH = ("kymo record --sources sched --sched-backend ftrace -o ftrace.pftrace -- "
        "kymo record --sources sched --sched-backend bpf -o bpf.pftrace --")

SCRIPTS = {
    "both": f"{BOTH} waits-scenes 500 chatter mutex pipe sleep >out",
    "exec": f"{BOTH} waits-scenes exec >out",
    # The recorder stands still while one CPU has more events than its ring holds.
    "flood": f"""
        {BOTH} sh -c '
          taskset -c 0 waits-scenes sleep >before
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


@pytest.mark.parametrize("back_end", ["bpf", "ftrace"])
def test_break_in_the_chain_is_told_and_blames_no_one(ran, back_end):
    """No switch tells that a thread which execs has become its process's first."""
    former, = ran.printed("exec", "former")
    echo, _ = ran.printed("exec", "echo")
    assert ran["exec"].stderr.count("did not report how a thread got its CPU") == 2
    trace = Trace(ran.path("exec", f"{back_end}.pftrace")).assert_healthy()
    assert trace.value("select end_state from sched join thread using (utid) where tid = ?"
                       " order by ts desc limit 1", former) == "S"
    wakers = trace.column(
        "select tid from ftrace_event join thread using (utid) where ftrace_event.name ="
        " 'sched_waking' and extract_arg(arg_set_id, 'pid') = ?", echo)
    assert former not in wakers


def flood_pid(ran, file):
    return int(ran.path("flood", file).read_text().split()[1])


def test_full_ring_is_counted(ran):
    lost = int(re.search(r"([\d,]+) lost", ran["flood"].stderr)[1].replace(",", ""))
    # A round has two switches and at least one waking, of which a ring holds under 65,536.
    assert lost >= 3 * FLOOD_ROUNDS - 65_536
    trace = Trace(ran.path("flood", "bpf.pftrace"))
    assert lost == trace.value(
        "select sum(extract_arg(arg_set_id, 'debug.events')) from slice where name = 'loss'")
    after = flood_pid(ran, "after")
    assert trace.value("select count(*) from thread_state join thread using (utid)"
                       " where tid = ? and state = 'S' and dur > 19e6", after) >= 1


def test_nothing_outlives_the_recorder(ran):
    """The script has waited until the kernel no longer knew any of these programs."""
    names = set(re.findall(r"name (\w+)", ran.path("killed", "loaded").read_text()))
    assert names >= {"kymo_switch", "kymo_waking", "kymo_first_run", "kymo_fork"}


# After the others that use `ran`, or pytest would run the scripts of each place twice.
@pytest.mark.parametrize("ran", PLACES[1:], indirect=True)
def test_kept_and_lost_add_up_to_what_ftrace_saw(ran):
    """In the guest, where nothing else could fill the other CPU's ring."""
    def total(back_end):
        trace = Trace(ran.path("flood", f"{back_end}.pftrace"))
        edges = [trace.value("select max(ts) from sched join thread using (utid) where tid = ?",
                             flood_pid(ran, file)) for file in ("before", "after")]
        return trace.value(
            "select count(*) from ftrace_event where cpu = 0 and ts between ? and ? and (name ="
            " 'sched_waking' or name = 'sched_switch' and"
            f" extract_arg(arg_set_id, 'prev_state') != {UNSEEN})", *edges) + trace.value(
            "select total(extract_arg(arg_set_id, 'debug.events')) from slice where name = 'loss'")

    assert total("bpf") == total("ftrace") >= 3 * FLOOD_ROUNDS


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


def test_rings_are_for_the_cpus_that_are_there_and_as_many_again():
    need_root()
    need_bpf()
    result = run("unshare", "--mount", "sh", "-ec", """
        echo 0-239 >possible; echo 0 >present
        for list in possible present; do mount --bind $list /sys/devices/system/cpu/$list; done
        "$0" record --sources sched --sched-backend bpf -- \\
          sh -c 'grep bpf-map /proc/$PPID/maps; echo 0-2 >present'""", program("kymo"))
    sizes = [int(end, 16) - int(start, 16)
             for start, end in re.findall(r"^(\w+)-(\w+)", result.stdout, re.MULTILINE)]
    assert max(sizes) >> 20 == 2 * 2
    assert "BPF misses the CPUs from 2 up" in result.stderr
