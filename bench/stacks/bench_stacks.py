"""Stack samples and counters, beside perf."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchlib import Process, Row, interleave, median, need_program, program, run, trace_sql

SOURCE = """
#include <iostream>
#include <map>
#include <regex>
int main(int, char **argv)
{
    std::map<std::string, int> found;
    found[argv[2]] = std::regex_search(argv[2], std::regex(argv[1]));
    std::cout << found.size();
}
"""

# A stack counts as complete if it reaches the C library's start routine, or the loader's.
START_ROUTINES = ("__libc_start_main", "_dl_start")
COMPLETE = f"""
    with recursive below(id) as (
        select c.id from stack_profile_callsite c join stack_profile_frame f on f.id = frame_id
        where name in {START_ROUTINES}
        union select c.id from stack_profile_callsite c join below on parent_id = below.id)
    select count(*) from perf_sample where callsite_id in below"""


@dataclass
class Profile:
    """The figures of one recording, for each sample that it holds."""

    cpu_us: float
    file_bytes: float
    complete_percent: float

    @classmethod
    def of(cls, samples: int, cpu_s: float, file: str, complete: int) -> "Profile":
        return cls(cpu_s * 1e6 / samples, Path(file).stat().st_size / samples,
                   100 * complete / samples)


def with_kymo(command: list[str], *options: str) -> Profile:
    usage = run(program("kymo"), "record", "--sources", "stacks", "-o", "trace", *options, "--",
                *command)
    samples, lost = usage.summary["stacks"]
    return Profile.of(samples + lost, usage.own_cpu_s, "trace",
                      int(trace_sql("trace", COMPLETE)[0][0]))


def with_perf(command: list[str], stack_size: int) -> Profile:
    perf = need_program("perf")
    recorded = run(perf, "record", "-e", "cpu-clock", "-F", 999, "--call-graph",
                   f"dwarf,{stack_size}", "-m", "4M", "-N", "-B", "-o", "perf.data", "--", *command)
    named = run(perf, "script", "-F", "tid,ip,sym", "--no-inline", "--max-stack", 1024)
    stacks = named.stdout.strip().split("\n\n")
    # In some runs perf stops one frame short in every stack, which is not held against it.
    ends = (*START_ROUTINES, "__libc_start_call_main")
    complete = sum(any(name in stack for name in ends) for stack in stacks)
    return Profile.of(len(stacks), recorded.own_cpu_s + named.cpu_s, "perf.data", complete)


def bench_compiler() -> Iterator[Row]:
    Path("search.cc").write_text(SOURCE)
    command = [need_program("g++"), "-O2", "-c", "search.cc"]
    usual = with_kymo(command)
    ours, perf = with_kymo(command, "--stack-size", "32K"), with_perf(command, 32768)
    yield Row("Recorder CPU per named sample of g++", usual.cpu_us, "us", {"perf": perf.cpu_us},
              at_most=perf.cpu_us / 5)
    yield Row("Complete stacks, 32 KiB copied", ours.complete_percent, "%",
              {"perf": perf.complete_percent}, at_least=perf.complete_percent)
    yield Row("Complete stacks, defaults", usual.complete_percent, "%", at_least=95)
    yield Row("File size per sample", usual.file_bytes, "B", {"perf": perf.file_bytes}, at_most=100)


def bench_start() -> Iterator[Row]:
    kymo, perf = program("kymo"), need_program("perf")
    walls = interleave(5, {
        "record": lambda: run(kymo, "record", "--sources", "stacks", "-o", "trace", "true").wall_s,
        "perf record": lambda: run(perf, "record", "-N", "-g", "true").wall_s,
        "stat": lambda: run(kymo, "stat", "true").wall_s,
        "perf stat": lambda: run(perf, "stat", "true").wall_s,
    })
    for name in ("record", "stat"):
        yield Row(f"kymo {name} of `true`", median(walls[name]) * 1e3, "ms",
                  {"perf": median(walls[f"perf {name}"]) * 1e3})


def bench_idle() -> Iterator[Row]:
    with Process(program("kymo"), "watch", "--dir", "dumps", "--on", "exit", "--sources", "stacks",
                 "--", "sleep", 100) as watcher:
        time.sleep(1)
        before = watcher.cpu_s()
        time.sleep(4)
        yield Row("Watching an idle command, stacks only", (watcher.cpu_s() - before) * 25,
                  "% of a CPU", at_most=0.1)


def bench_switches() -> Iterator[Row]:
    perf, rounds = need_program("perf"), 100000
    command = ["taskset", "-c", "0", perf, "bench", "sched", "pipe", "-l", str(rounds)]
    ours = run(program("kymo"), "record", "--sources", "sched", "--sched-backend", "perf", "-o",
               "trace", "--", *command)
    theirs = run(perf, "record", "-e", "dummy", "--switch-events", "-N", "-B", "--", *command)
    switches = 2 * rounds
    yield Row("Recorder CPU per switch, without root", ours.own_cpu_s * 1e9 / switches, "ns",
              {"perf": theirs.own_cpu_s * 1e9 / switches})
    yield Row("File size per switch", Path("trace").stat().st_size / switches, "B",
              {"perf": Path("perf.data").stat().st_size / switches})
    yield Row("Switches lost", ours.summary["sched"][1], "", at_most=0)
