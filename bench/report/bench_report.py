"""How fast `kymo report` reads traces, and in how much memory.

Perfetto's native engine is in no package. It loads 3.06 M scheduling events in 2.2 s and 543 MB,
which sets the targets; the peer here is the same engine as its UI runs it, in WebAssembly.
"""

import json
from collections.abc import Iterator

from benchlib import ROOT, Row, median, need_program, peer, perfetto, program, run

EVENTS_A_SECOND = 10e6
BYTES_AN_EVENT = 543e6 / 3.06e6 / 10
SCHED_CONFIG = """
buffers { size_kb: 131072 }
data_sources { config { name: "linux.ftrace" ftrace_config {
    buffer_size_kb: 16384
    compact_sched { enabled: true }
    ftrace_events: "sched/sched_switch"
    ftrace_events: "sched/sched_waking" } } }
"""


def pipe_workload() -> tuple[object, ...]:
    return "taskset", "-c", 0, need_program("perf"), "bench", "sched", "pipe", "-l", 1_000_000


def record(file: str, sources: str, compress: str, *command: object) -> None:
    run(program("kymo"), "record", "-o", file, "--sources", sources, "--compress", compress,
        "--", *command)


def measure(file: str, *options: str) -> tuple[int, float, int]:
    """Events, seconds and peak bytes."""
    command = program("kymo"), "report", file, "--json", *options
    first = run(*command, memory=True)
    seconds = median(run(*command).wall_s for _ in range(3))
    return json.loads(first.stdout)["trace"]["events"], seconds, first.peak_bytes


def rows(name: str, file: str) -> Iterator[Row]:
    peer("ui")
    events, seconds, peak = measure(file)
    engine = run(ROOT / "tests/tools/trace-sql", file, "select 1", memory=True)
    yield Row(f"{name}: {events / 1e6:.1f} M events", events / seconds / 1e6, "M/s",
              {"engine (wasm)": events / engine.wall_s / 1e6}, at_least=EVENTS_A_SECOND / 1e6)
    yield Row(f"{name}: memory", peak / 1e6, "MB", {"engine (wasm)": engine.peak_bytes / 1e6},
              at_most=events * BYTES_AN_EVENT / 1e6)


def bench_sched() -> Iterator[Row]:
    record("trace", "sched,procs", "none", *pipe_workload())
    yield from rows("kymo's scheduling", "trace")
    events, seconds, peak = measure("trace", "--why")
    yield Row("--why over all of it", seconds, "s")
    yield Row("--why over all of it: memory", peak / 1e6, "MB",
              at_most=events * BYTES_AN_EVENT / 1e6)


def bench_daemons() -> Iterator[Row]:
    with perfetto(SCHED_CONFIG, "trace"):
        run(*pipe_workload())
    yield from rows("Perfetto's scheduling", "trace")


def bench_spans() -> Iterator[Row]:
    record("small", "spans", "none", program("bench-report-spans"), 500_000)
    yield from rows("Spans", "small")
    record("deflated", "spans", "deflate", program("bench-report-spans"), 500_000)
    events, seconds, _ = measure("deflated")
    yield Row("Spans, deflated", events / seconds / 1e6, "M/s")


def bench_growth() -> Iterator[Row]:
    costs = []
    for requests in (500_000, 5_000_000):
        record("trace", "spans", "none", program("bench-report-spans"), requests)
        events, seconds, peak = measure("trace")
        costs.append(seconds / events)
    yield Row("Time an event, at ten times the size", costs[1] / costs[0], "x", at_most=1.1)
    yield Row(f"Memory for {events / 1e6:.0f} M events", peak / 1e6, "MB",
              at_most=events * BYTES_AN_EVENT / 1e6)
