"""The flight recorder with no target, in the guest: other users' programs, and real OOM kills."""

import re

import pytest

from harness import ROOT, Trace, need_program
from test_record import count, own_events

WATCH = """
cp "$(command -v flight-puppet)" /run/puppet
watch() {
    kymo watch --dir "$@" --after 0 --memory 16M 2>"$1.log" &
    recorder=$!
    until grep -q 'keeping the last' "$1.log"; do kill -0 $recorder; sleep 0.1; done
}
stop() { kill $recorder; wait $recorder; }
await_dumps() { until [ "$(grep -c 'kymo: saved' "$1.log")" -ge "$2" ]; do sleep 0.1; done; }
as() { setpriv --reuid "$1" --regid "$1" --clear-groups /run/puppet "${@:2}"; }
"""

USERS = WATCH + """
mkfifo /run/orders
as 1001 </run/orders >/run/done &
exec 3>/run/orders
watch first
printf 'await\\nspans=11\\ntrigger=early\\n' >&3
await_dumps first 1
as 1002 await triggers=500
await_dumps first 2
as 1003 await spans=13 trigger=late
await_dumps first 3
kill -KILL $recorder
watch second
until kymo status --json | grep -Eq '"spans"[^}]*"events": ?[1-9]'; do echo span=back >&3; done
kymo snap
stop
"""

OOM = WATCH + """
echo +memory >/sys/fs/cgroup/cgroup.subtree_control
mkdir /sys/fs/cgroup/$name
echo 48M >/sys/fs/cgroup/$name/memory.max
watch $name
(echo $BASHPID >/sys/fs/cgroup/$name/cgroup.procs; exec /run/puppet await rate=$rate leak=200) \\
    >/run/spans || echo status $?
tail -n 1 /run/spans
until grep -q 'saved.*oom' $name.log; do sleep 0.1; done
stop
"""

MEMORY_THEN_OOM = WATCH + """
echo +memory >/sys/fs/cgroup/cgroup.subtree_control
mkdir /sys/fs/cgroup/both
echo 16M >/sys/fs/cgroup/both/memory.max
watch both --sources procs,spans --on memory=0 --on oom
echo 1 >/proc/sys/vm/compact_memory
await_dumps both 1
(echo $BASHPID >/sys/fs/cgroup/both/cgroup.procs; exec /run/puppet await leak=200) || true
await_dumps both 2
stop
"""

SHIELD = """
printf '#!/bin/sh\\ncat /proc/self/oom_score_adj\\n' >/run/hook
chmod +x /run/hook
echo 7 >/proc/self/oom_score_adj
kymo watch --dir shield --sources spans --on exit --on-dump /run/hook -- \\
    sh -c 'cat /proc/$PPID/oom_score_adj /proc/self/oom_score_adj'
"""

# systemd as a service manager that is not init, which applies the same restrictions.
SERVICE = f"""
export XDG_RUNTIME_DIR=/run/manager XDG_CONFIG_HOME=/run/config
export SYSTEMD_GENERATOR_PATH=/none SYSTEMD_ENVIRONMENT_GENERATOR_PATH=/none
mkdir -p $XDG_RUNTIME_DIR /run/systemd/{{system,unit-root}} /run/config/systemd/user /run/bin
cp "$(command -v kymo)" "$(command -v flight-puppet)" /run/bin
printf '#!/bin/sh\\necho scores $(cat /proc/$PPID/oom_score_adj /proc/$$/oom_score_adj) >&2\\n' \\
    >/run/bin/hook
chmod +x /run/bin/hook
sed -e 's|KYMO_OPTIONS=--|&on-dump /run/bin/hook --|' \\
    -e 's|^ExecStart=|&/run/bin/|' -e '/^.Unit/a DefaultDependencies=no' \\
    -e '/^.Service/a StandardError=append:/run/service.log' \\
    {ROOT}/packaging/kymo.service >/run/config/systemd/user/kymo.service
mkdir -p /dev/pts /dev/shm && mount -t devpts none /dev/pts
touch /run/service.log
await() {{ timeout 90 grep -qm1 "$1" <(tail -fn+1 /run/service.log) || cat /run/service.log; }}
unshare -m sh -c 'mount -t tmpfs none /tmp; mount -t tmpfs none /var/tmp
    exec /lib/systemd/systemd --user --unit=kymo.service' &
manager=$!
await 'keeping the last'
setpriv --reuid 1001 --regid 1001 --clear-groups /run/bin/flight-puppet await spans=5 burn=500 \\
    sleep=300 crash || true
await 'saved.*crash'
await ^scores
kill $manager
wait $manager
cp /run/config/kymo/*crash*.pftrace service.pftrace
cat /run/service.log
"""


@pytest.fixture(scope="module")
def ran(guest):
    need_program("/lib/systemd/systemd")
    return guest.run_all({
        "users": USERS,
        "fast": "name=fast rate=0" + OOM,
        "slow": "name=slow rate=100" + OOM,
        "both": MEMORY_THEN_OOM,
        "shield": SHIELD,
        "service": SERVICE,
    }, timeout=600)


def test_programs_of_any_user_are_picked_up_and_keep_their_own_triggers(guest, ran):
    ran["users"].expect(0)
    dumps = sorted((guest.folder / "first").glob("*.pftrace"))
    assert [path.stem.split("Z-")[1] for path in dumps] == [
        "app-uid1001", "app-uid1002", "app-uid1003"]
    assert dict(Trace(dumps[2]).assert_healthy().rows(
        "select process.uid, count(*) from slice s join thread_track t on t.id = s.track_id join"
        " thread using (utid) join process using (upid) where s.name = 'step' group by 1")) == {
            1001: 11, 1003: 13}


def test_a_program_is_picked_up_again_after_a_restart(guest, ran):
    ran["users"].expect(0)
    assert count(Trace(*(guest.folder / "second").glob("*.pftrace")).assert_healthy(), "back")


@pytest.mark.parametrize("name", ["fast", "slow"])
def test_a_process_that_allocates_until_killed_leaves_its_last_span(guest, ran, name):
    _, status, last_printed = ran[name].expect(0).stdout.split()
    assert status == "137"
    trace = Trace(*(guest.folder / name).glob("*oom*.pftrace")).assert_healthy()
    kill, = (mark for mark in own_events(trace, "trigger") if mark["name"] == "oom")
    assert "puppet" in kill["detail"]
    last = trace.row(
        "select extract_arg(s.arg_set_id, 'debug.number') as number, dur, tid from slice s join"
        " thread_track t on t.id = s.track_id join thread using (utid) where s.name = 'allocate'"
        " order by ts desc limit 1")
    assert last.number - int(last_printed) in (0, 1)
    assert (last.dur, last.tid) == (-1, kill["pid"])
    assert count(trace, "allocate") == last.number


def test_the_cooldown_of_a_memory_dump_spares_the_oom_dump(guest, ran):
    ran["both"].expect(0)
    first, second = sorted((guest.folder / "both").glob("*.pftrace"))
    assert [path.stem.split("Z-")[1] for path in (first, second)] == ["memory", "oom"]
    assert count(Trace(second).assert_healthy(), "allocate") > 0


def test_the_oom_killer_spares_the_recorder_but_not_its_command_or_hook(ran):
    assert ran["shield"].expect(0).stdout.split() == ["-900", "7", "7"]


def test_the_hardened_service_records_everything(guest, ran):
    log = ran["service"].expect(0).stdout
    assert "left out" not in log and "on memory, oom, crash, app" in log
    assert re.search(r"^scores -900 \d+$", log, re.M)
    trace = Trace(guest.folder / "service.pftrace").assert_healthy()
    assert count(trace) == 5
    assert "burn_ms" in trace.column("select name from stack_profile_frame")
