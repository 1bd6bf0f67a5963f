"""Importing Intel PT, beside perf script.

The trace is one round of bench/import/queries.c, single-stepped and then repeated: 1.8 M
instructions in about 780 functions, with a call every 35. It is encoded as perf records by default:
a buffer per CPU, return compression, MTC packets and a sync point every 16 KiB.
"""

import math
import re
from collections.abc import Iterator

from benchlib import Row, Unavailable, Usage, interleave, median, need_program, program, run

INSTRUCTIONS = 100_000_000
# The options with which magic-trace has perf decode a recording.
BRANCHES = "--ns --itrace=bep -F pid,tid,time,flags,ip,addr,sym,symoff,synth,dso,event,period"
CALLS = "--ns --itrace=cre -F tid,time,flags,ip,addr,sym"


def encode(output: str, repeats: int) -> int:
    """Gives the number of instructions. The timer interrupts 1,000 times a second."""
    return int(run(program("pt-encode"), "--cpus", 2, "--interrupt", 1_000_000, "--repeat", repeats,
                   "path", output).stdout)


def imported(file: str, instructions: int, *options: object, memory: bool = False) -> Usage:
    usage = run(program("kymo"), "import", file, "-o", "trace", *options, memory=memory)
    if not re.search(rf"\b{instructions} instructions, \d+ calls, 0 gaps", usage.stderr):
        raise Unavailable(f"kymo did not decode {instructions} instructions:\n{usage.stderr}")
    return usage


def perf_script(options: str, memory: bool = False) -> Usage:
    return run("sh", "-c", f'exec "$0" script {options} >/dev/null', need_program("perf"),
               memory=memory)


def bench_pt() -> Iterator[Row]:
    run(program("pt-step"), "--marked", "path", program("bench-import-queries"))
    repeats = math.ceil(INSTRUCTIONS / encode("perf.data", 1))
    count = encode("perf.data", repeats)
    walls = {name: median(times) for name, times in interleave(3, {
        "kymo": lambda: imported("perf.data", count).wall_s,
        "alone": lambda: imported("perf.data", count, "--threads", 1).wall_s,
        "thin": lambda: imported("perf.data", count, "--min-duration", "1us").wall_s,
        "branches": lambda: perf_script(BRANCHES).wall_s,
        "calls": lambda: perf_script(CALLS).wall_s,
    }).items()}
    what = f"Import {count / 1e6:.0f} M instructions of Intel PT"
    for name, peer, ratio in (("branches", "perf, all branches", 10), ("calls", "perf, calls", 2)):
        yield Row(what, walls["kymo"], "s", {peer: walls[name]}, at_most=walls[name] / ratio)
    yield Row("The same, on one thread", walls["alone"], "s")
    yield Row("The same, with --min-duration 1us", walls["thin"], "s")

    peak = imported("perf.data", count, memory=True).peak_bytes / 1e6
    yield Row("Its peak memory", peak, "MB",
              {"perf, calls": perf_script(CALLS, memory=True).peak_bytes / 1e6})
    larger = imported("larger.data", encode("larger.data", 10 * repeats), memory=True)
    yield Row("Peak memory with ten times the instructions", larger.peak_bytes / 1e6, "MB",
              at_most=2 * peak)
    yield Row("Time with ten times the instructions", larger.wall_s, "s")
