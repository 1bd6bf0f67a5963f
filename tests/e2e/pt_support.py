"""Intel PT recordings of stepped programs, and the slices that their true paths amount to."""

import collections
import functools
import re
from dataclasses import dataclass, field
from pathlib import Path

from harness import BIN, Trace, kymo, need, need_program, program, run

KERNEL = "[kernel]"
# Which names a system library has, and so where its tail calls are, depends on what is installed.
FOREIGN = "(foreign)"

Event = collections.namedtuple("Event", "kind pid tid instructions ns source target depth lost")
Mapping = collections.namedtuple("Mapping", "pid start end offset path")


@functools.cache
def functions(path):
    """Start, end and name of each function in one of the project's own files."""
    rows = (line.split() for line in run(need_program("nm"), "-S", path).stdout.splitlines())
    return [(int(row[0], 16), int(row[0], 16) + int(row[1], 16), row[3].removesuffix(".cold"))
            for row in rows if len(row) == 4 and row[2] in "tT"]


@functools.cache
def own_names():
    files = [*BIN.glob("libpt-*.so"), program("pt-scenes"), program("pt-bare")]
    return {name for file in files for _, _, name in functions(str(file))} - {"_start"}


@functools.cache
def function_at(mapping, address):
    if not Path(mapping.path).name.startswith(("pt-", "libpt-")):
        return FOREIGN
    if not mapping.path.endswith("pt-bare"):
        address += mapping.offset - mapping.start
    return next((name for start, end, name in functions(mapping.path) if start <= address < end),
                FOREIGN)


@dataclass
class Slice:
    name: str
    begin: int
    end: int = None
    children: list = field(default_factory=list)
    depth: int = 0  # on the real stack
    is_handler: bool = False


class Nesting:
    """One thread's slices, by the rules in docs/intel-pt.md but from the real stack's depth."""

    def __init__(self):
        self.done, self.stretch, self.stack = [], [], []
        self.since = self.now = None

    def open(self, name, depth, **more):
        if self.since is None:
            self.since = self.now
        opened = Slice(name, self.now, depth=depth, **more)
        (self.stack[-1].children if self.stack else self.stretch).append(opened)
        self.stack.append(opened)

    def close(self, above):
        while self.stack and self.stack[-1].depth > above:
            self.stack.pop().end = self.now

    def end_stretch(self, gap=None):
        self.close(float("-inf"))
        self.done += self.stretch
        self.stretch, self.since = [], None
        if gap and not (self.done and self.done[-1].name == gap):
            self.done.append(Slice(gap, self.now, self.now))

    def follow(self, event, name):
        top = self.stack[-1] if self.stack else None
        if not top or event.kind in ("call", "signal"):
            self.open(name, event.depth, is_handler=event.kind == "signal")
        elif event.kind == "return" and top.is_handler:
            self.close(event.depth)
            self.open(name, top.depth)
        else:
            self.close(event.depth)
            if not self.stack:
                self.stack = [Slice(name, self.since, children=self.stretch, depth=event.depth)]
                self.stretch = self.stack[:]
            elif name != self.stack[-1].name and event.kind != "syscall":
                left = self.stack[-1]
                self.close(event.depth - 1)
                self.open(name, event.depth, is_handler=left.is_handler)


def flatten(slices, touching, depth=0):
    """Rows of depth, name, begin and end. Foreign neighbours merge, if `touching` says they do."""
    merged = []
    for this in slices:
        last = merged[-1] if merged else None
        if last and last.name == this.name == FOREIGN and touching(last, this):
            merged[-1] = Slice(FOREIGN, last.begin, this.end, last.children + this.children)
        elif this.name != KERNEL:
            merged.append(this)
    rows = []
    for this in merged:
        rows += [(depth, this.name, this.begin, this.end),
                 *flatten(this.children, touching, depth + 1)]
    return rows


def slices_of(trace):
    """The outermost slices of each thread, by its id."""
    found, by_id = collections.defaultdict(list), {}
    for row in trace.rows("select s.id, s.parent_id, s.name, ts, dur, tid from slice s"
                          " join thread_track t on t.id = track_id join thread using (utid)"
                          " order by s.id"):
        assert row.dur >= 0, row
        is_known = row.name in own_names() or row.name.startswith((KERNEL, "[gap"))
        by_id[row.id] = Slice(row.name if is_known else FOREIGN, row.ts, row.ts + row.dur)
        siblings = found[row.tid] if row.parent_id is None else by_id[row.parent_id].children
        siblings.append(by_id[row.id])
    return found


class Recording:
    """perf.data in the current folder, made from a path with pt-encode's options, and its truth."""

    def __init__(self, path, *options):
        self.options = [str(option) for option in options]
        self.instructions = int(run(program("pt-encode"), *options, "--truth", "truth", path,
                                    "perf.data").stdout)
        self.lines = []
        for line in Path("truth").read_text().splitlines():
            kind, *words = line.split(" ", 5 if line.startswith("map") else -1)
            if kind == "map":
                self.lines.append(Mapping(int(words[0]), *(int(w, 16) for w in words[1:4]),
                                          words[4]))
            else:
                self.lines.append(Event(kind, *(int(word, 16 if i in (4, 5) else 10)
                                                for i, word in enumerate(words))))
        self.events = [line for line in self.lines if isinstance(line, Event)]
        self.mappings = [line for line in self.lines if isinstance(line, Mapping)]
        self.calls = sum(event.kind == "call" and not event.lost for event in self.events)

    def located(self):
        """Each event, and what was mapped at its target then. No two processes disagree on that."""
        mappings = []
        for line in self.lines:
            if isinstance(line, Mapping):
                mappings.insert(0, line)
            else:
                yield line, next((m for m in mappings if m.start <= line.target < m.end), None)

    def expected(self, clock, missing):
        threads = collections.defaultdict(Nesting)
        for event, mapping in self.located():
            thread = threads[event.tid]
            if event.lost:
                thread.end_stretch("[gap: overflow]")
                continue
            thread.now = getattr(event, clock)
            if event.kind == "exec":
                thread.end_stretch()
            elif mapping and mapping.path.endswith(missing):
                thread.end_stretch("[gap: missing code]")
            elif mapping:
                thread.follow(event, function_at(mapping, event.target))
            elif thread.stack:
                thread.close(event.depth)
        for thread in threads.values():
            thread.end_stretch()
        return {tid: thread.done for tid, thread in threads.items()}

    def imported(self, *options):
        trace = Trace("trace", kymo("import", *(options or ["perf.data"]), "-o", "trace"))
        return trace.assert_healthy()

    def assert_nesting(self, trace, missing=("//anon",)):
        """Returns pairs of rows, kymo's and the true ones, which agree in depth and name."""
        __tracebackhide__ = True
        is_counted = "none" in self.options
        expected = self.expected("instructions" if is_counted else "ns", missing)
        found = slices_of(trace)
        if "--raw" in self.options:
            found = dict(zip(expected, found.values(), strict=True))
        assert found.keys() == expected.keys()

        def touching(first, second):
            return not is_counted or first.end == second.begin

        pairs = []
        for tid, slices in expected.items():
            ours, true = flatten(found[tid], touching), flatten(slices, touching)
            for at, (our, real) in enumerate(zip(ours + [()], true + [()])):
                near = slice(max(at - 4, 0), at + 4)
                assert our[:2] == real[:2], (f"slice {at} of thread {tid}\nkymo: {ours[near]}\n"
                                             f"true: {true[near]}")
            pairs += zip(ours, true)
        return pairs

    def assert_true(self, *options, gaps=0):
        __tracebackhide__ = True
        trace = self.imported(*options)
        true = (self.instructions, self.calls, gaps)
        assert summary(trace) == true, f"not {true}:\n{trace.result.stderr}"
        return trace, self.assert_nesting(trace)


def summary(trace):
    """Instructions, calls and gaps."""
    found = re.search(r"(\d+) instructions, (\d+) calls, (\d+) gaps", trace.result.stderr)
    return tuple(map(int, found.groups()))


def stepper(folder):
    """A function that gives the path of some scenes of pt-scenes, and steps them only once."""
    @functools.cache
    def path(*scenes, signal_period=0):
        need((BIN / "pt-step").exists(), "needs libipt-dev on x86-64")
        file = folder / "-".join([*scenes, str(signal_period)])
        run(program("pt-step"), "--marked", "--signal", signal_period, file, program("pt-scenes"),
            *scenes, env={"LD_BIND_NOW": ""})
        return file
    return path
