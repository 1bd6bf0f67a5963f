"""Where threads wait, on the host's kernel and on one that has no sched_exit_tp."""

import shlex
from dataclasses import dataclass

import pytest

from bpf_support import PLACES, Ran, need_bpf
from harness import Trace, kymo, need, peer, run

HOLD_NS = 20_000_000
NAPS = 10_000
RECORD = "kymo record --sources waits -o trace.pftrace"

SCRIPTS = {
    "scenes": "kymo record -o trace.pftrace -- waits-scenes mutex pipe sleep sparse >out",
    "after-chatter": f"{RECORD} -- waits-scenes 1000 chatter mutex vfork >out",
    "stripped": f"""
        mkdir symbols; cp "$(command -v waits-scenes)" symbols
        own=$(mktemp -d)  # in the guest's shared folder, a new file's time changes by itself
        strip -o "$own/stripped" symbols/waits-scenes
        {RECORD} -- "$own/stripped" mutex >out
        rm -r "$own"
    """,
    "threshold": f"{RECORD} --min-wait 1m -- waits-scenes mutex pipe sleep >out",
    # The guest has no disk, so it syncs a device that takes 20 ms for each request.
    "sync": f"""
        if [ -z "$(ls /sys/block)" ]; then
          modprobe -d "$KERNEL" null_blk nr_devices=1 irqmode=2 completion_nsec={HOLD_NS}
          ln -s /dev/nullb0 synced
        fi
        kymo record --sources sched,waits --min-wait 20us -o trace.pftrace -- \\
          waits-scenes sync >out
        rm synced
    """,
    "deadlock": f"""
        waits-scenes deadlock >out & stuck=$!
        until_printed deadlocked out
        switches() {{ grep ctxt_switches /proc/$stuck/task/*/status | tail -n 4; }}
        switches >before
        {RECORD} -p $stuck -d 100ms
        switches >after
        kill $stuck
    """,
    "dump": """
        kymo watch --sources waits --dir . --keep 100ms --after 0 -- waits-scenes deadlock >out &
        until_printed deadlocked out
        sleep 0.5
        mv "$(kymo snap --dir .)" first.pftrace
        mv "$(kymo snap --dir .)" second.pftrace
        kill $!; wait || true
    """,
    # The reader is blocked before kymo starts, and the shell that wakes it is not recorded.
    "attach": f"""
        input=$(mktemp -u); mkfifo $input; exec 3<>$input; rm $input
        waits-scenes input sleep <&3 >out & reader=$!
        until_printed reading out
        until grep -q '^0 ' /proc/$reader/syscall; do sleep 0.02; done
        {RECORD} -p $reader &
        until_recording
        sleep 0.05
        echo >&3
        echo shell $$ >>shell
        wait $!
    """,
    "flood": f"""
        input=$(mktemp -u); mkfifo $input; exec 3<>$input; rm $input
        taskset -c 0 waits-scenes {NAPS} input naps input <&3 >out & napper=$!
        until_reading() {{
          until [ "$(grep -c reading out)" = $1 ] && grep -q '^0 ' /proc/$napper/syscall; do
            sleep 0.02
          done
          awk '/^voluntary/ {{ print $2 }}' /proc/$napper/status >>sleeps
        }}
        until_reading 1
        {RECORD} --min-wait 0 -p $napper &
        until_recording
        kill -STOP $!
        echo >&3
        until_reading 2
        kill -CONT $!; kill -INT $!; wait $!
        kill $napper
    """,
    "time-namespace": f"unshare --time --boottime 1000 --fork {RECORD} -- waits-scenes sleep >out",
}

GUEST_SCRIPTS = {
    "cgroup": f"""
        echo +pids >/sys/fs/cgroup/cgroup.subtree_control
        mkdir -p /sys/fs/cgroup/chosen/inner
        {RECORD} --cgroup /sys/fs/cgroup/chosen &
        until_recording
        waits-scenes sleep >outside
        sh -c 'echo $$ >/sys/fs/cgroup/chosen/inner/cgroup.procs; exec waits-scenes mutex' >out
        kill -INT $!; wait $!
    """,
    "machine": f"""
        {RECORD} -a &
        until_recording
        waits-scenes pipe >out
        echo kymo $! >>out
        kill -INT $!; wait $!
    """,
}


@pytest.fixture(scope="module", params=PLACES)
def ran(request):
    scripts = dict(SCRIPTS)
    if request.param == "guest":
        scripts["sync"] = f"KERNEL={shlex.quote(str(peer('kernel')))}\n{scripts['sync']}"
    return Ran(request, scripts, GUEST_SCRIPTS)


in_guest = pytest.mark.parametrize("ran", PLACES[1:], indirect=True)


@dataclass
class Stack:
    kernel: list
    user: list

    @classmethod
    def parse(cls, text):
        frames = text.split("\n") if text else []
        kernel = [frame.removesuffix(" [k]") for frame in frames if frame.endswith(" [k]")]
        return cls(kernel, frames[len(kernel):])

    def has(self, *callers):
        """Whether these user frames follow one another, in a stack that is complete."""
        complete = self.user and not self.user[-1].startswith("[")
        return complete and any(tuple(self.user[i:i + len(callers)]) == callers
                                for i in range(len(self.user)))


def waits_of(path):
    """Every wait, found through its track's parent, which must be its thread's track."""
    trace = Trace(path).assert_healthy()
    rows = trace.rows("""
        select pid, tid, s.name, ts, dur, extract_arg(s.arg_set_id, 'debug.state') as state,
          extract_arg(s.arg_set_id, 'debug.stack') as stack,
          extract_arg(s.arg_set_id, 'debug.waker_pid') as waker_pid,
          extract_arg(s.arg_set_id, 'debug.waker_tid') as waker_tid,
          extract_arg(s.arg_set_id, 'debug.waker_stack') as waker_stack,
          extract_arg(s.arg_set_id, 'debug.kymo_began_ns') as began_ns
        from slice s left join thread_track t on t.id = s.track_id
          left join thread using (utid) left join process using (upid)
        where category = 'kymo.wait' order by ts""")
    assert all(row.tid for row in rows)
    return trace, [row._replace(stack=Stack.parse(row.stack),
                                waker_stack=Stack.parse(row.waker_stack)) for row in rows]


def sleep_in(waits, *callers):
    """Loading a function's code can add a wait with the same callers, but in another state."""
    wait, = (wait for wait in waits if wait.state == "S" and wait.stack.has(*callers))
    return wait


def timed(ran, script, scene, *callers):
    """The one wait with these callers, which must lie within the call that the program timed."""
    trace, waits = waits_of(ran.path(script))
    wait = sleep_in(waits, *callers)
    before, after = ran.printed(script, scene)
    assert before <= wait.ts and wait.ts + wait.dur <= after
    assert [wait.pid] == [wait.tid] == ran.printed(script, "pid")
    return trace, wait


def name_of(trace, tid):
    return trace.value("select name from thread where tid = ?", tid)


def test_mutex(ran):
    trace, wait = timed(ran, "scenes", "mutex", "take_lock", "scene_mutex", "main")
    assert wait.dur >= HOLD_NS
    assert wait.name == "futex in take_lock"
    assert "futex_wait" in wait.stack.kernel
    assert (wait.waker_pid, name_of(trace, wait.waker_tid)) == (wait.pid, "holder")
    assert wait.waker_stack.has("release_lock", "holder")
    assert wait.waker_stack.kernel[0] == "try_to_wake_up"
    assert "futex_wake" in wait.waker_stack.kernel


def test_pipe(ran):
    trace, wait = timed(ran, "scenes", "pipe", "read_pipe", "scene_pipe", "main")
    assert wait.dur >= HOLD_NS
    assert wait.name == "read in read_pipe"
    assert any(frame.endswith("pipe_read") for frame in wait.stack.kernel)
    assert wait.waker_pid == wait.waker_tid != wait.pid
    assert name_of(trace, wait.waker_tid) == "writer"
    assert wait.waker_stack.has("write_pipe", "scene_pipe", "main")


@pytest.mark.parametrize("script", ["scenes", "time-namespace"])
def test_sleep(ran, script):
    _, wait = timed(ran, script, "sleep", "take_nap", "scene_sleep", "main")
    assert wait.ts + wait.dur >= ran.printed(script, "sleep")[0] + HOLD_NS
    assert "hrtimer_nanosleep" in wait.stack.kernel
    assert (wait.waker_tid, wait.waker_stack.user) == (None, [])
    assert "hrtimer_wakeup" in wait.waker_stack.kernel


def sleeps_of(trace, tid):
    return trace.rows("select ts, dur, state from thread_state join thread using (utid)"
                      " where tid = ? and state in ('S', 'D')", tid)


def test_disk_sync(ran):
    kind = run("stat", "-fc%T", ran.folder).stdout.strip()
    need(ran.in_guest or kind not in ("tmpfs", "ramfs"), "needs TMPDIR on a disk")
    trace, waits = waits_of(ran.path("sync"))
    before, after = ran.printed("sync", "sync")
    waits = [wait for wait in waits if before <= wait.ts <= after and "fsync" in wait.name]
    assert waits
    for wait in waits:
        assert wait.stack.has("sync_file", "scene_sync", "main")
        assert (wait.ts, wait.dur, "D") in sleeps_of(trace, wait.tid)
        assert wait.waker_stack.kernel[0] == "try_to_wake_up"
    assert sum(wait.dur for wait in waits) >= (HOLD_NS if ran.in_guest else 20_000)


def test_waits_are_the_long_sleeps_that_sched_saw(ran):
    trace, waits = waits_of(ran.path("scenes"))
    pid, = ran.printed("scenes", "pid")
    start, _ = ran.printed("scenes", "mutex")
    sleeps = [tuple(sleep) for sleep in sleeps_of(trace, pid)
              if sleep.ts >= start and sleep.dur >= 1_000_000]
    assert len(sleeps) >= 4
    assert sorted(sleeps) == [(wait.ts, wait.dur, wait.state) for wait in waits
                              if wait.tid == pid and wait.ts >= start]


def test_waits_are_not_samples_and_only_of_the_command(ran):
    trace, waits = waits_of(ran.path("scenes"))
    assert trace.value("select count(*) from perf_sample") == ran["scenes"].summary["stacks"].events
    assert len(waits) == ran["scenes"].summary["waits"].events
    assert len({wait.pid for wait in waits}) == 2
    assert not any("kymo" in frame for wait in waits for frame in wait.stack.user)


def test_untouched_stack_pages_are_crossed(ran):
    sleep_in(waits_of(ran.path("scenes"))[1], "take_nap", "below_buffer")


def test_many_short_waits_leave_budget_for_a_long_one(ran):
    timed(ran, "after-chatter", "mutex", "take_lock", "scene_mutex", "main")


def test_return_address_in_a_register(ran):
    _, waits = waits_of(ran.path("after-chatter"))
    wait, = (wait for wait in waits if wait.name == "vfork in scene_vfork")
    assert wait.stack.has("scene_vfork", "main") and wait.state == "D"


def test_symbols_names_stripped_waits(ran):
    path = ran.path("stripped")
    assert "take_lock" not in kymo("report", path).stdout
    assert "take_lock" in kymo("report", path, "--symbols", path.parent / "symbols").stdout


def test_min_wait(ran):
    assert ran["threshold"].summary["waits"] == (0, 0)


def assert_deadlock(waits):
    stuck = [sleep_in(waits, "take_lock", f"lock_{side}_first") for side in ("left", "right")]
    assert [(wait.dur, wait.waker_tid, wait.name) for wait in stuck] == [
        (-1, None, "futex in take_lock")] * 2
    assert stuck[0].tid != stuck[1].tid
    return stuck


def test_deadlock_is_read_without_stopping_it(ran):
    assert_deadlock(waits_of(ran.path("deadlock"))[1])
    assert ran.path("deadlock", "before").read_text() == ran.path("deadlock", "after").read_text()


def test_deadlock_is_in_every_dump_once(ran):
    beginnings = []
    for dump in ("first", "second"):
        trace, waits = waits_of(ran.path("dump", f"{dump}.pftrace"))
        stuck = assert_deadlock(waits)
        assert {wait.ts for wait in stuck} == {trace.value("select start_ts from trace_bounds")}
        assert all(wait.began_ns < wait.ts for wait in stuck)
        beginnings.append([wait.began_ns for wait in stuck])
    assert beginnings[0] == beginnings[1]


def test_earlier_wait_and_outside_waker(ran):
    _, waits = waits_of(ran.path("attach"))
    wait = sleep_in(waits, "scene_input", "main")
    assert wait.dur >= 50_000_000
    assert wait.waker_tid == int(ran.path("attach", "shell").read_text().split()[1])
    assert wait.waker_stack == Stack([], [])
    assert {wait.pid for wait in waits} == {*ran.printed("attach", "pid")}


def test_full_ring_is_counted(ran):
    counts = ran["flood"].summary["waits"]
    assert counts.events > 1000 and counts.lost > 1000
    # The kernel's own count, and the wait that was open at the start. A thread that is woken while
    # it is still leaving its CPU has no wait.
    before, after = map(int, ran.path("flood", "sleeps").read_text().split())
    assert counts.events + counts.lost <= after - before + 1
    if ran.in_guest:  # a host may leave wakings unreported
        assert counts.events + counts.lost >= 0.98 * (after - before)
    assert counts.events == Trace(ran.path("flood")).value(
        "select count(*) from slice where category = 'kymo.wait'")


@in_guest
def test_cgroup(ran):
    _, wait = timed(ran, "cgroup", "mutex", "take_lock", "scene_mutex", "main")
    assert wait.waker_stack.has("release_lock", "holder")
    assert {wait.pid for wait in waits_of(ran.path("cgroup"))[1]} == {wait.pid}


@in_guest
def test_whole_machine(ran):
    timed(ran, "machine", "pipe", "read_pipe", "scene_pipe", "main")
    _, waits = waits_of(ran.path("machine"))
    assert 1 in {wait.pid for wait in waits if wait.dur == -1}
    assert ran.printed("machine", "kymo")[0] not in {wait.pid for wait in waits}
    assert all(wait.stack.user or wait.stack.kernel for wait in waits)


def test_without_the_right_it_is_left_out(nobody):
    need_bpf()
    result = nobody.kymo("record", "--", "true")
    assert "waits (BPF needs root, or CAP_BPF and CAP_PERFMON)" in result.stderr
