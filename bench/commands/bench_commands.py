"""Every subcommand's wall time, on a usual trace and on one ten times as large.

The traces are wide: thousands of processes, threads, names and async spans. A command that reads
one may take twelve times as long on the large one, which leaves room for the processor's caches.
"""

import json
import re
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path

from benchlib import Process, Row, median, need_program, program, run, wait_until

USUAL_ROUNDS = 500
READERS: list[tuple[str, ...]] = [
    ("report",),
    ("report", "--json"),
    ("report", "--why"),
    ("report", "--why", "true"),
    ("report", "--why", "--thread", "bench-mixed"),
    ("report", "--process", "bench-mixed", "--from", "-500ms"),
    ("report", "--baseline", "TRACE"),
    ("report", "--html", "out.html"),
    *(("export", "-o", f"out.{kind}") for kind in ("pb.gz", "folded", "json", "db", "pftrace")),
]


def wall_ms(*arguments: object) -> float:
    def once() -> float:
        for old in Path().glob("out.*"):
            old.unlink()
        return run(program("kymo"), *arguments).wall_s * 1e3

    return median(once() for _ in range(3))


def scaled(measure: str, unit: str, figure: Callable[[int], float]) -> Row:
    usual = figure(USUAL_ROUNDS)
    return Row(measure, figure(10 * USUAL_ROUNDS), unit, {"a tenth the size": usual},
               at_most=12 * usual)


def record_ms(rounds: int) -> float:
    usage = run(program("kymo"), "record", "-o", f"{rounds}.pftrace", "--",
                program("bench-mixed"), rounds)
    assert not any(lost for _, lost in usage.summary.values()), usage.stderr
    return usage.own_cpu_s * 1e3


def open_ms(rounds: int) -> float:
    """Until a client has the whole trace."""
    began = time.perf_counter()
    with Process(program("kymo"), "open", "--no-browser", f"{rounds}.pftrace") as server:
        def address() -> re.Match[str] | None:
            return re.search(r"http://127\.0\.0\.1:\d+/\S*", server.output()[0])

        wait_until(address)
        found = address()
        assert found
        request = urllib.request.Request(found[0], headers={"Origin": "https://ui.perfetto.dev"})
        with urllib.request.urlopen(request) as response:
            response.read()
        return (time.perf_counter() - began) * 1e3


def report_rows(trace: str) -> Iterator[Row]:
    """Against the targets of bench/report."""
    usage = run(program("kymo"), "report", "--json", "--top", 1, trace, memory=True)
    events = json.loads(usage.stdout)["trace"]["events"]
    yield Row(f"report: {events / 1e6:.1f} M events", events / wall_ms("report", trace) / 1e3,
              "M/s", at_least=10)
    yield Row("report: memory", usage.peak_bytes / 1e6, "MB", at_most=events * 543 / 3.06e6 / 10)


def bench_traces() -> Iterator[Row]:
    yield scaled("record: the recorder's CPU", "ms", record_ms)
    for words in READERS:
        def read_ms(rounds: int) -> float:
            trace = f"{rounds}.pftrace"
            return wall_ms(words[0], trace, *(word.replace("TRACE", trace) for word in words[1:]))

        yield scaled(" ".join(words), "ms", read_ms)
    yield scaled("open", "ms", open_ms)
    yield from report_rows(f"{10 * USUAL_ROUNDS}.pftrace")


def bench_imports() -> Iterator[Row]:
    def import_ms(rounds: int) -> float:
        run(need_program("perf"), "record", "-g", "--switch-events", "--sample-cpu", "-o", "data",
            program("bench-mixed"), rounds)
        return wall_ms("import", "-o", "out.pftrace", "data")

    yield scaled("import", "ms", import_ms)


def bench_watchers() -> Iterator[Row]:
    figures = {}
    for rounds in USUAL_ROUNDS, 10 * USUAL_ROUNDS:
        script = f'"$0" {rounds} && echo done && exec sleep 600'
        with Process(program("kymo"), "watch", "--dir=dumps", "--after=0", "--keep=10m", "--",
                     "sh", "-c", script, program("bench-mixed")) as recorder:
            wait_until(lambda: "done" in recorder.output()[0], timeout_s=120)
            figures[rounds] = {name: wall_ms(name, "--dir=dumps") for name in ("status", "snap")}
    for name in "status", "snap":
        yield scaled(name, "ms", lambda rounds: figures[rounds][name])


def bench_without_input() -> Iterator[Row]:
    for words in ("--help",), ("doctor",), ("stat", "--", "true"):
        yield Row(" ".join(words), wall_ms(*words), "ms")
