"""For the tests of `kymo report`: made-up traces, and the same figures from Perfetto's engine."""

import json
import math
import random
import zlib

from harness import kymo

START = 10**12
UNSEEN = 0x101  # the state of a switch that kymo made up, so no queueing is known to end there
MS = 10**6
BEGIN, END, INSTANT, COUNTER = 1, 2, 3, 4
RUNNABLE, SLEEPING, UNINTERRUPTIBLE, DEAD, PREEMPTED = 0, 1, 2, 0x20, 0x100


def report(*arguments):
    return json.loads(kymo("report", "--json", *arguments).stdout)


def varint(number):
    out = bytearray()
    while number > 127:
        out.append(number & 127 | 128)
        number >>= 7
    return bytes(out) + bytes([number])


def message(*fields):
    """Encodes (number, value) pairs. A value is an int, text, bytes, or a list of such pairs."""
    out = b""
    for number, value in fields:
        if isinstance(value, int):
            out += varint(number << 3) + varint(value)
            continue
        if isinstance(value, list):
            value = message(*value)
        if isinstance(value, str):
            value = value.encode()
        out += varint(number << 3 | 2) + varint(len(value)) + value
    return out


def packet(*fields):
    return message((1, list(fields)))


def deflated(packets):
    return packet((50, zlib.compress(packets)))


def annotations(values):
    return [(4, [(10, name), (4 if isinstance(value, int) else 6, value)])
            for name, value in values.items()]


class MadeTrace:
    """Times count from START. A thread's track has its tid as uuid."""

    def __init__(self):
        self.packets = [packet((45, [(1, [(1, "Linux"), (3, "6.1.0")])])),
                        packet((10, 2), (13, 1), (59, [(12, [(1, [(2, 1000)])])]))]
        self.running, self.names, self.pids, self.stacks = {}, {0: "swapper"}, {}, {}
        self.tracks = {}

    def add(self, time, *fields):
        self.packets.append(packet((8, START + time), (10, 1), *fields))

    def thread(self, tid, name, pid=None):
        self.names[tid], self.pids[tid] = name, pid or tid
        if not pid:
            self.add(0, (2, [(1, [(1, tid), (2, 1), (3, name)])]))
        self.add(0, (60, [(1, tid), (4, [(1, pid or tid), (2, tid), (5, name)])]))

    def track(self, name, parent=0, counter=False):
        if (name, parent) not in self.tracks:
            self.tracks[name, parent] = 10**6 + len(self.tracks)
            self.add(0, (60, [(1, self.tracks[name, parent]), (2, name),
                              *[(5, parent)] * bool(parent), *[(8, [])] * counter]))
        return self.tracks[name, parent]

    def event(self, time, track, kind, title="", category="app", **values):
        named = [(23, title), (22, category)] if kind != END else []
        self.add(time, (11, [(9, kind), (11, track), *named, *annotations(values)]))

    def span(self, track, title, begin, end, category="app", **values):
        self.event(begin, track, BEGIN, title, category, **values)
        if end is not None:
            self.event(end, track, END)

    def note(self, time, title, track=None, **values):
        self.event(time, track or self.track("kymo"), INSTANT, title, "kymo", **values)

    def wait(self, tid, begin, end, **values):
        self.span(self.track("waits", tid), "wait", begin, end, "kymo.wait", **values)

    def count(self, time, track, value):
        self.add(time, (11, [(9, COUNTER), (11, track), (30, value)]))

    def memory(self, time, pid, kilobytes):
        self.add(time, (9, [(1, [(1, pid), (3, kilobytes)])]))

    def kernel(self, time, cpu, field, payload):
        event = [(1, START + time), (2, self.running.get(cpu, 0)), (field, payload)]
        self.packets.append(packet((10, 1), (1, [(1, cpu), (2, event)])))

    def switch(self, time, cpu, tid, state=SLEEPING):
        previous = self.running.get(cpu, 0)
        self.kernel(time, cpu, 4, [(1, self.names[previous]), (2, previous), (3, 120), (4, state),
                                   (5, self.names[tid]), (6, tid), (7, 120)])
        self.running[cpu] = tid

    def wake(self, time, cpu, tid):
        self.kernel(time, cpu, 20, [(1, self.names[tid]), (2, tid), (3, 120), (5, cpu)])

    def sample(self, time, tid, *functions):
        """The functions go from the outermost."""
        interned = []
        if functions not in self.stacks:
            iid = self.stacks[functions] = 100 * (len(self.stacks) + 1)
            interned = [(17, [(1, iid), (2, "app")]), (19, [(1, iid), (7, iid)]),
                        (7, [(1, iid), *[(2, iid + i) for i in range(len(functions))]])]
            for i, name in enumerate(functions, iid):
                interned += [(5, [(1, i), (2, name)]), (6, [(1, i), (2, i), (3, iid), (4, i)])]
        self.packets.append(packet(
            (8, START + time), (10, 2), (12, interned),
            (66, [(1, 0), (2, self.pids[tid]), (3, tid), (4, self.stacks[functions])])))

    def save(self, path="made.pftrace"):
        with open(path, "wb") as file:
            file.write(b"".join(self.packets))
        return path


def random_trace(seed):
    """Eight threads on three CPUs, which switch, wake each other, nest spans and get sampled."""
    rng, made = random.Random(seed), MadeTrace()
    tids = range(100, 108)
    for tid in tids:
        made.thread(tid, f"task{tid}", pid=tid - tid % 2 if tid % 2 else None)
    depth, ready, time = dict.fromkeys(tids, 0), set(), 0
    for _ in range(3000):
        time += rng.choice([1, 90, 20_000, 3 * MS]) + rng.randrange(50)
        cpu, action = rng.randrange(3), rng.random()
        tid = made.running.get(cpu, 0)
        if action < 0.3:
            state = rng.choice([SLEEPING, SLEEPING, UNINTERRUPTIBLE, RUNNABLE, PREEMPTED])
            chosen = rng.choice([0, *sorted(ready)])
            if tid or chosen:
                made.switch(time, cpu, chosen, state if tid else RUNNABLE)
                ready = ready - {chosen} | ({tid} if tid and not state & 0xff else set())
        elif action < 0.5:
            woken = rng.choice(tids)
            made.wake(time, cpu, woken)
            ready |= {woken} - set(made.running.values())
        elif tid and action < 0.6:
            made.sample(time, tid, "main", *rng.choices("fgh", k=rng.randrange(4)))
        elif tid and action < 0.62:
            made.memory(time, made.pids[tid], rng.randrange(1, 10**6))
        elif tid:
            kind = END if depth[tid] and rng.random() < 0.55 else BEGIN
            depth[tid] += 1 if kind == BEGIN else -1
            made.event(time, tid, kind, rng.choice(["parse", "plan", "run"]))
    return made


def spans_by_sql(trace):
    rows = trace.rows("""
        with inner as (select parent_id as id, sum(dur) as dur from slice
                       where dur > 0 group by parent_id)
        select name, slice.dur, slice.dur - ifnull(inner.dur, 0)
        from slice left join inner using (id)
        where slice.dur != 0 and ifnull(category, '') not like 'kymo%' order by slice.dur""")
    spans = {}
    for name in {row[0] for row in rows}:
        own = [row for row in rows if row[0] == name]
        done = [row[1] for row in own if row[1] > 0]
        rank = {key: done[math.ceil(len(done) * percent / 100) - 1] if done else 0
                for key, percent in [("p50_ns", 50), ("p99_ns", 99), ("max_ns", 100)]}
        spans[name] = {"name": name, "count": len(done), "unfinished": len(own) - len(done),
                       "total_ns": sum(done), "self_ns": sum(r[2] for r in own if r[1] > 0), **rank}
    return spans


def states_by_sql(trace, begin, end, by="process.pid"):
    """{(id, state): (total, longest)} inside a window. Only a thread's last state can be open."""
    rows = trace.rows(f"""
        select {by}, iif(state = 'R+', 'R', state), sum(inside), max(inside) from (
            select *, min(iif(dur < 0, {end}, ts + dur), {end}) - max(ts, {begin}) as inside
            from thread_state
            where dur >= 0 or id in (select max(id) from thread_state group by utid)
        ) join thread using (utid) join process using (upid)
        where inside > 0 and tid != 0 and not (state in ('R', 'R+') and (tid, ts + dur) in (
            select extract_arg(arg_set_id, 'next_pid'), ts from ftrace_event
            where name = 'sched_switch' and extract_arg(arg_set_id, 'prev_state') = {UNSEEN}))
        group by 1, 2""")
    return {(row[0], row[1]): (row[2], row[3]) for row in rows}


def assert_scheduling_agrees(trace, answer, pids):
    states = states_by_sql(trace, answer["trace"]["from_ns"], answer["trace"]["to_ns"])
    rows = {row["pid"]: row for row in answer["processes"]}
    assert pids
    for pid in pids:
        runnable = rows[pid]["runnable"]
        assert rows[pid]["cpu_ns"] == states[pid, "Running"][0]
        assert (runnable["total_ns"], runnable["max_ns"]) == states.get((pid, "R"), (0, 0))
        assert rows[pid]["uninterruptible_ns"] == states.get((pid, "D"), (0, 0))[0]


def assert_spans_agree(trace, answer):
    assert answer["spans"]
    assert {row["name"]: row for row in answer["spans"]} == spans_by_sql(trace)


def assert_functions_agree(trace, answer):
    rows = trace.rows("""
        with recursive up(sample, site, innermost) as (
            select id, callsite_id, 1 from perf_sample union all
            select sample, parent_id, 0 from up join stack_profile_callsite on id = site)
        select frame.name, sum(innermost), count(distinct sample) from up
        join stack_profile_callsite on stack_profile_callsite.id = site
        join stack_profile_frame frame on frame.id = frame_id
        where frame.name != '' and frame.name not like '[%' group by 1""")
    assert rows
    assert answer["samples"] == trace.value("select count(*) from perf_sample")
    assert {(row["name"], row["self"], row["total"]) for row in answer["functions"]
            if not row["name"].startswith("[")} == set(map(tuple, rows))


def assert_adds_up(account):
    assert sum(account["parts_ns"].values()) == account["duration_ns"]
    for part, ns in account["parts_ns"].items():
        assert sum(cause["ns"] for cause in account["causes"] if cause["part"] == part) == ns
    for cause in account["causes"]:
        if "meanwhile" in cause:
            assert cause["meanwhile"]["duration_ns"] <= cause["ns"]
            assert_adds_up(cause["meanwhile"])


def explain(*arguments):
    """The first thing that --why explains, and its first cause."""
    answer = report("--why", *arguments)
    for account in answer["explained"]:
        assert_adds_up(account)
    return answer["explained"][0], answer["explained"][0]["causes"][0]
