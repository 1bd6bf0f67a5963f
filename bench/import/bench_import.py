"""Importing DWARF samples, beside perf script."""

from collections.abc import Iterator
from pathlib import Path

from benchlib import Row, Unavailable, interleave, median, need_program, program, run, trace_sql

SOURCE = "#include <regex>\nbool has(char *a, char *b) { return regex_search(a, std::regex(b)); }\n"


def compare(what: str, frequency: int, *command: str) -> Row:
    perf = need_program("perf")
    run(perf, "record", "-e", "cpu-clock", "-F", frequency, "--call-graph", "dwarf", "-m", "16M",
        "-N", "-o", "perf.data", "--", *command)
    # Without --no-inline perf also runs addr2line, which kymo has no part to set against.
    script = ("sh", "-c", 'exec "$0" script --no-inline >/dev/null', perf)
    walls = interleave(3, {
        "kymo": lambda: run(program("kymo"), "import", "perf.data", "-o", "trace").wall_s,
        "perf": lambda: run(*script).wall_s,
    })
    samples = len(run(perf, "script", "-G", "-F", "tid").stdout.splitlines())
    if int(trace_sql("trace", "select count(*) from perf_sample")[0][0]) != samples:
        raise Unavailable("kymo and perf read different numbers of samples")
    ours, theirs = median(walls["kymo"]), median(walls["perf"])
    return Row(f"Import {samples} DWARF samples of {what}", ours, "s", {"perf script": theirs},
               at_most=theirs / 3)


def bench_import() -> Iterator[Row]:
    Path("search.cc").write_text(SOURCE)
    yield compare("g++", 4999, need_program("g++"), "-O2", "-c", "search.cc")
    yield compare("Python", 999, "/usr/bin/python3", "-c", "sorted(map(str, range(2000000)))")
