"""How fast `kymo export` and `kymo report --html` convert traces, small and large.

Perfetto converts a trace only after loading it, so the peer is that load alone, by the engine as
its UI runs it. The floor is `kymo report`, which reads the trace and writes next to nothing.
"""

import json
from collections.abc import Iterator
from pathlib import Path

from benchlib import ROOT, Row, median, need_program, peer, program, run

TIMELINES = ["out.json", "out.db", "out.pftrace", "out.html"]
PROFILES = ["out.pb.gz", "out.folded", "out.html"]
HEAVY_SOURCE = """#include <regex>
bool matches(const std::string &text) { return std::regex_search(text, std::regex("a+b")); }
"""


def record(sources: str, *arguments: object) -> None:
    run(program("kymo"), "record", "-o", "trace", "--sources", sources, *arguments)


def convert(output: str) -> tuple[float, int]:
    """Seconds and peak bytes."""
    command = ("report", "--html") if output == "out.html" else ("export", "-o")
    usages = []
    for memory in True, False, False, False:
        usages.append(run(program("kymo"), *command, output, "trace", memory=memory))
        Path(output).unlink()
    return median(usage.wall_s for usage in usages[1:]), usages[0].peak_bytes


def rows(name: str, outputs: list[str]) -> Iterator[Row]:
    peer("ui")
    report = run(program("kymo"), "report", "--json", "--top", 1, "trace")
    events = json.loads(report.stdout)["trace"]["events"]
    engine = run(ROOT / "tests/tools/trace-sql", "trace", "select 1", memory=True)
    peers = {"report": report.wall_s * 1e3, "engine's load (wasm)": engine.wall_s * 1e3}
    peak = 0
    for output in outputs:
        seconds, peak_bytes = convert(output)
        peak = max(peak, peak_bytes)
        yield Row(f"{name}, {events:,} events: {output}", seconds * 1e3, "ms", peers,
                  at_most=engine.wall_s * 1e3 / 2)
    yield Row(f"{name}: most memory", peak / 1e6, "MB", {"engine (wasm)": engine.peak_bytes / 1e6})


def bench_small() -> Iterator[Row]:
    record("spans,sched,stacks,procs", "-F", 999, "--", program("bench-report-spans"), 2000)
    yield from rows("A small trace", TIMELINES)


def bench_sched() -> Iterator[Row]:
    record("sched,procs", "--", "taskset", "-c", 0, need_program("perf"), "bench", "sched", "pipe",
           "-l", 500_000)
    yield from rows("Scheduling", TIMELINES)


def bench_spans() -> Iterator[Row]:
    record("spans", "--", program("bench-report-spans"), 300_000)
    yield from rows("Spans", TIMELINES)


def bench_stacks() -> Iterator[Row]:
    Path("heavy.cc").write_text(HEAVY_SOURCE)
    record("stacks,procs", "-F", 10_000, "--", need_program("g++"), "-O2", "-c", "heavy.cc")
    yield from rows("Samples of g++", PROFILES)
