"""What a span costs, beside Tracy, LTTng-UST and two readings of the CPU's counter."""

import contextlib
import json
import os
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from benchlib import (Process, Row, Usage, interleave, median, need_program, peer, program, run,
                      wait_until)

HERE = Path(__file__).parent
BURST = 5000
RATE = 2_000_000  # spans a second, which every tracer here can keep up with
OFFLINE = ("unshare", "--net")  # both peers listen on the network by default
CALLS = [  # what it is, and its name in calls.h
    ("Instant", "INSTANT"),
    ("Counter", "COUNTER"),
    ("Span in a category", "CATEGORY"),
    ("Span with two numbers", "NUMBERS"),
    ("Span with a flow", "FLOW"),
    ("Async span", "ASYNC"),
]
STRINGS = [  # the same, and its text
    ("20-byte string", "STRING", "h" * 20),
    ("200-byte string", "STRING", "h" * 200),
    ("66-character Chinese string", "STRING", "漢" * 66),
]
NAMES = [
    ("20-byte run-time name", "NAMED", "h" * 20),
    ("200-byte run-time name", "NAMED", "h" * 200),
    ("kymo_begin(), 20-byte name", "FUNCTIONS", "h" * 20),
]
VARIETIES = {"always the same": 0, "512 in turn": 3, "never the same": 8}  # span.c's VARYING


def build(name: str, compiler: str, *options: object) -> Path:
    run(need_program(compiler), "-O2", f"-I{HERE}", f"-I{HERE.parents[1]}/include",
        f"-DUSE_{name.upper()}", "-o", name, HERE / "span.c", "-pthread", *options)
    return Path(name).resolve()


def build_tracy() -> Path:
    folder = peer("tracy")
    return build("tracy", "g++", "-DTRACY_ENABLE", f"-I{folder}/include/tracy", f"-L{folder}/lib",
                 f"-Wl,-rpath,{folder}/lib", "-lTracyClient")


@dataclass
class Lttng:
    """A session daemon of our own, with /run and /dev/shm to itself."""

    daemon: Process
    workload: Path

    def run(self, *command: object) -> Usage:
        return run("nsenter", "--target", self.daemon.pid, "--mount", "--net",
                   f"--wd={os.getcwd()}", *command)

    def daemons_cpu_s(self) -> float:
        children = " ".join(path.read_text() for path in
                            Path(f"/proc/{self.daemon.pid}/task").glob("*/children")).split()
        return self.daemon.cpu_s() + sum(time.clock_gettime(~int(pid) << 3 | 2) for pid in children)


@contextlib.contextmanager
def lttng() -> Iterator[Lttng]:
    workload = build("lttng", "gcc", "-llttng-ust", "-ldl")
    script = 'mount -t tmpfs none /run && mount -t tmpfs none /dev/shm && exec "$0" --no-kernel'
    with Process(*OFFLINE, "--mount", "sh", "-c", script, need_program("lttng-sessiond"),
                 env={"LTTNG_HOME": os.getcwd()}) as daemon:
        wait_until(Path(f"/proc/{daemon.pid}/root/run/lttng/lttng-sessiond.pid").exists)
        session = Lttng(daemon, workload)
        for command in (f"create bench --output={Path('lttng-trace').resolve()}",
                        "enable-channel --userspace --subbuf-size=1M --num-subbuf=16 wide",
                        "enable-event --userspace --channel=wide bench:*", "start"):
            session.run("env", f"LTTNG_HOME={os.getcwd()}", "lttng", "--no-sessiond",
                        *command.split())
        yield session


def record(kind: str, threads: int, bursts: int, rate: int, *options: str,
           memory: bool = False) -> Usage:
    Path("trace").unlink(missing_ok=True)
    return run(program("kymo"), "record", "-o", "trace", *options, "--",
               program(f"bench-span-{kind}"), threads, bursts, rate, memory=memory)


def bench_thread() -> Iterator[Row]:
    """The median of 200 bursts of 5,000 spans, in the thread's CPU time."""
    shape = (1, 200, RATE)
    tracy = build_tracy()

    def recorded(kind: str, threads: int) -> Usage:
        usage = record(kind, threads, 200, RATE, "--sources=spans")
        assert usage.summary["spans"] == (2 * BURST * 200 * threads, 0)
        return usage

    with lttng() as session:
        runs = interleave(3, {
            "static": lambda: recorded("static", 1),
            "shared": lambda: recorded("shared", 1),
            "two": lambda: recorded("static", 2),
            "off": lambda: run(program("bench-span-static"), *shape),
            "floor": lambda: run(program("bench-span-floor"), *shape),
            "tracy": lambda: run(*OFFLINE, tracy, *shape, env={"TRACY_NO_SYS_TRACE": "1"}),
            "lttng": lambda: session.run(session.workload, *shape),
        })
    ns = {name: median(float(usage.stdout) for usage in usages) for name, usages in runs.items()}
    peers = {"two counter reads": ns["floor"], "Tracy": ns["tracy"], "LTTng-UST": ns["lttng"]}
    yield Row("Span, static library", ns["static"], "ns", peers,
              at_most=min(1.2 * ns["floor"], ns["tracy"], ns["lttng"] / 6))
    yield Row("Span, shared library", ns["shared"], "ns", at_most=1.15 * ns["static"])
    yield Row("Span, two busy threads", ns["two"], "ns", at_most=1.15 * ns["static"])
    yield Row("Span, no recorder", ns["off"], "ns", at_most=1)


def time_calls(cases: Iterable[tuple[str, str, str, int]]) -> Iterator[Row]:
    """Each call on the program's thread, and then with the recorder's CPU.

    The goal is half of the best peer's time, or 1.2 times the counter readings if that is more.
    """
    tracy = build_tracy()
    bursts, rate = 200, 2_000_000

    def measure(session: Lttng, label: str, *call: object) -> Iterator[Row]:
        shape = (1, bursts, rate, *call)

        def recorded(kind: str) -> Usage:
            Path("trace").unlink(missing_ok=True)
            usage = run(program("kymo"), "record", "-o", "trace", "--sources=spans",
                        "--compress=none", "--", program(f"bench-span-{kind}"), *shape)
            assert usage.summary["spans"][1] == 0
            return usage

        def with_lttng() -> Usage:
            before_s = session.daemons_cpu_s()
            usage = session.run(session.workload, *shape)
            usage.cpu_s += session.daemons_cpu_s() - before_s
            return usage

        runs = interleave(3, {"static": lambda: recorded("static"), "LTTng": with_lttng}) | {
            "shared": [recorded("shared")],
            "counter": [run(program("bench-span-floor"), *shape)],
            "Tracy": [run(*OFFLINE, tracy, *shape, env={"TRACY_NO_SYS_TRACE": "1"})],
        }
        ns = {name: median(float(usage.stdout) for usage in runs[name]) for name in runs}
        all_ns = {name: median(usage.cpu_s for usage in runs[name]) * 1e9 / (bursts * BURST)
                  for name in runs}
        goal = max(min(ns["Tracy"], ns["LTTng"]) / 2, 1.2 * ns["counter"])
        yield Row(label, ns["static"], "ns",
                  {name: ns[name] for name in ("counter", "Tracy", "LTTng")}, at_most=goal)
        yield Row("  shared library", ns["shared"], "ns", at_most=1.15 * goal)
        yield Row("  with the recorder, uncompressed", all_ns["static"], "ns",
                  {"LTTng": all_ns["LTTng"]}, at_most=all_ns["LTTng"] / 2)

    with lttng() as session:
        for case in cases:
            yield from measure(session, *case)


def bench_calls() -> Iterator[Row]:
    """Every other kind of call that takes no text."""
    return time_calls((label, call, "not used", 0) for label, call in CALLS)


def time_texts(cases: Iterable[tuple[str, str, str]]) -> Iterator[Row]:
    """The cost of text made at run time depends on whether it has been seen before."""
    return time_calls((f"{label}, {variety}", call, text, varying)
                      for label, call, text in cases for variety, varying in VARIETIES.items())


def bench_strings() -> Iterator[Row]:
    return time_texts(STRINGS)


def bench_names() -> Iterator[Row]:
    return time_texts(NAMES)


def bench_total() -> Iterator[Row]:
    """All CPU time of the program and its recorder, for 4 M spans."""
    shape = (1, 800, RATE)

    def with_lttng(session: Lttng) -> float:
        before = session.daemons_cpu_s()
        return session.run(session.workload, *shape).cpu_s + session.daemons_cpu_s() - before

    with lttng() as session:
        runs = interleave(2, {
            "none": lambda: record("static", *shape, "--sources=spans", "--compress=none").cpu_s,
            "deflate": lambda: record("static", *shape, "--sources=spans").cpu_s,
            "lttng": lambda: with_lttng(session),
        })
    ns = {name: median(seconds) * 1e9 / (800 * BURST) for name, seconds in runs.items()}
    peers = {"LTTng": ns["lttng"]}
    yield Row("Span + recorder, uncompressed", ns["none"], "ns", peers, at_most=ns["lttng"] / 3)
    yield Row("Span + recorder, deflate", ns["deflate"], "ns", peers, at_most=ns["lttng"])


def bench_sustained() -> Iterator[Row]:
    usage = record("static", 1, 10_000, 5_000_000, memory=True)
    recorded, _ = usage.summary["spans"]
    yield Row("Missing of 5 M spans/s for 10 s", 100_000_000 - recorded, "events", at_most=0)
    yield Row("The recorder's peak memory", usage.peak_bytes / 1e6, "MB", at_most=64)
    yield Row("File size per span", Path("trace").stat().st_size / 50e6, "B")


def bench_threads() -> Iterator[Row]:
    """Growth after the first 5,000 of 50,000 short threads."""
    few, many = (run(program("kymo"), "record", "-o", f"{count}.pftrace", "--sources=spans", "--",
                     program("bench-span-scenes"), "churn", count, memory=True)
                 for count in (5000, 50_000))
    assert many.summary["spans"] == (1 + 2 * 50_000, 0)
    yield Row("Short threads, the program's growth", int(many.stdout) * 1024 / 1e6, "MB", at_most=1)
    yield Row("Short threads, the recorder's growth", (many.peak_bytes - few.peak_bytes) / 1e6,
              "MB", at_most=1)


def bench_kept() -> Iterator[Row]:
    """A flight recorder's cost for spans that it never dumps, once its history has wrapped."""
    def spans() -> dict[str, float]:
        status = json.loads(run(program("kymo"), "status", "--json", "--dir=dumps").stdout)
        return dict(status["sources"][0])

    with Process(program("kymo"), "watch", "--dir=dumps", "--sources=spans", "--",
                 program("bench-span-static"), 1, 10_000, 5_000_000) as recorder:
        time.sleep(2)
        before, before_s = spans(), recorder.cpu_s()
        time.sleep(3)
        after, after_s = spans(), recorder.cpu_s()
    count = (after["events"] - before["events"]) / 2
    yield Row("Recorder CPU per kept span", (after_s - before_s) * 1e9 / count, "ns", at_most=5)
    yield Row("History per span", after["history_bytes"] / after["history_seconds"] / 5e6, "B",
              {"Perfetto (quoted)": 43}, at_most=43 / 2)


def bench_size() -> Iterator[Row]:
    for kind in "static", "nothing":
        run(need_program("strip"), "-o", kind, program(f"bench-span-{kind}"))
    added = Path("static").stat().st_size - Path("nothing").stat().st_size
    yield Row("libkymo in a stripped program", added / 1000, "KB", at_most=40)
