"""What the tests of ftrace, its triggers and the scheduling source share."""

from harness import WITH_TRACEFS, Trace, run

SCHED = ("--sources", "procs,sched", "--sched-backend", "ftrace")

# Functions for a guest's scripts. Each recorder has a name, which is also its folder's.
SHELL = r"""
await() { for _ in $(seq 600); do "$@" && return; sleep 0.1; done; echo "never: $*" >&2; return 1; }
watch() {
  local name=$1; shift
  ${AS-} kymo watch --dir "${IN-}$name" --after 0 --memory 8M "$@" 2>"$name.log" &
  echo $! >"$name.pid"
  await grep -qs 'keeping the last' "$name.log"
}
saved() { await grep -q 'kymo: saved' "$1.log"; }
stop() { for name; do kill "$(<"$name.pid")" || :; wait "$(<"$name.pid")" || :; done; }
limit() {
  echo +memory >/sys/fs/cgroup/cgroup.subtree_control
  mkdir "/sys/fs/cgroup/$1"; echo "$3" >"/sys/fs/cgroup/$1/$2"
}
inside=(sh -c 'echo $$ >/sys/fs/cgroup/$0/cgroup.procs; exec "$@"')
"""


def instances():
    return set(run(*WITH_TRACEFS, "ls", "/sys/kernel/tracing/instances").stdout.split())


def dumps(folder):
    return sorted(folder.glob("*.pftrace"))


def only_dump(folder):
    path, = dumps(folder)
    return Trace(path)


def arguments(trace, arg_set_id):
    rows = trace.rows("select key, int_value, string_value from args where arg_set_id = ?",
                      arg_set_id)
    return {key.removeprefix("debug."): number if text is None else text
            for key, number, text in rows}


def triggers(trace):
    """The arguments of each trigger, with its time as `ts`."""
    rows = trace.rows("select ts, arg_set_id from slice"
                      " where category = 'kymo' and name = 'trigger' order by ts")
    return [{"ts": ts, **arguments(trace, arg_set_id)} for ts, arg_set_id in rows]


def count_events(trace, name):
    return trace.value("select count(*) from ftrace_event where name = ?", name)


def assert_every_switch(trace, pingpong_output):
    """Checks the trace against the kernel's own counts, as `ftrace-load pingpong` printed them."""
    players = [line.split() for line in pingpong_output.splitlines()]
    assert players
    for name, tid, from_ns, to_ns, switches in players:
        assert trace.row(
            "select count(*), min(name) from sched join thread using (utid)"
            " where tid = ? and dur >= 0 and ts + dur between ? and ?",
            int(tid), int(from_ns), int(to_ns)) == (int(switches), name)
