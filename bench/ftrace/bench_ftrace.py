"""The recorder's cost for each kernel event, beside Perfetto's daemons on the same workloads."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchlib import (Process, Row, interleave, median, perfetto, program, run, trace_sql,
                      wait_until)

ROUNDS = 3
SCHED_EVENTS = ("sched/sched_switch", "sched/sched_waking", "sched/sched_wakeup_new")
# Perfetto has no message for these, so both write them in the generic form.
GENERIC_EVENTS = ("syscalls/sys_enter_read", "syscalls/sys_exit_read", "syscalls/sys_enter_write",
                  "syscalls/sys_exit_write", "x86_fpu/x86_fpu_regs_deactivated")


@dataclass
class Cost:
    cpu_s: float
    size: int
    events: int = 0


def load(*arguments: object) -> tuple[object, ...]:
    return ("taskset", "-c", max(os.sched_getaffinity(0)), program("bench-ftrace-load"), *arguments)


def with_perfetto(events: Sequence[str], workload: Sequence[object], extra: str = "") -> Cost:
    """Its buffers are large enough to lose nothing, as kymo's defaults are."""
    listed = " ".join(f'ftrace_events: "{event}"' for event in events)
    config = f"""buffers {{ size_kb: 262144 }} {extra}
        data_sources {{ config {{ name: "linux.ftrace" ftrace_config {{ {listed}
            buffer_size_kb: 32768 compact_sched {{ enabled: true }} }} }} }}"""
    with perfetto(config) as recording:
        run(*workload)
    return Cost(recording.cpu_s, recording.file.stat().st_size)


def with_kymo(options: Sequence[object], workload: Sequence[object], source: str) -> Cost:
    """Less the cost of starting and stopping, which is left out of Perfetto's too."""
    command = (program("kymo"), "record", "-o", "kymo.pftrace", *options, "--")
    idle = run(*command, "true")
    usage = run(*command, *workload)
    events, lost = usage.summary[source]
    if lost:
        raise RuntimeError(f"kymo lost {lost} events")
    return Cost(usage.own_cpu_s - idle.own_cpu_s, Path("kymo.pftrace").stat().st_size, events)


def compare(measure: str, options: Sequence[object], source: str, events: Sequence[str],
            workload: Sequence[object], share: float, extra: str = "") -> tuple[Row, float, float]:
    """The row for CPU time, and kymo's and Perfetto's bytes for each event."""
    costs = interleave(ROUNDS, {"kymo": lambda: with_kymo(options, workload, source),
                                "Perfetto": lambda: with_perfetto(events, workload, extra)})
    # The workload is the same, so kymo's count stands for both.
    count = median(cost.events for cost in costs["kymo"])
    ours, theirs = (median(cost.cpu_s for cost in costs[name]) / count * 1e9 for name in costs)
    our_size, their_size = (median(cost.size for cost in costs[name]) / count for name in costs)
    row = Row(measure, ours, "ns", {"Perfetto": theirs}, at_most=theirs * share)
    return row, our_size, their_size


def sched_rows(backend: str) -> Iterator[Row]:
    for method, extra, share in (("none", "", 0.4),
                                 ("deflate", "compression_type: COMPRESSION_TYPE_DEFLATE", 0.33)):
        options = ("--sources", "sched", "--sched-backend", backend, "--compress", method)
        row, ours, theirs = compare(f"CPU per scheduling event, {backend}, {method}", options,
                                    "sched", SCHED_EVENTS, load("pingpong", 600_000), share, extra)
        yield row
        yield Row(f"File per scheduling event, {backend}, {method}", ours, "B",
                  {"Perfetto": theirs}, at_most=theirs * 1.2)


def bench_sched_bpf() -> Iterator[Row]:
    return sched_rows("bpf")


def bench_sched() -> Iterator[Row]:
    return sched_rows("ftrace")


def watched(backend: str, workload: Sequence[object]) -> Cost:
    status = (program("kymo"), "status", "--json", "--dir", "dumps")
    with Process(program("kymo"), "watch", "--dir", "dumps", "--on", "exit", "--sources", "sched",
                 "--sched-backend", backend, "--", "sleep", 600) as recorder:
        wait_until(lambda: "keeping" in recorder.output()[1])
        before_s = recorder.cpu_s()
        run(*workload)
        run("sleep", 0.3)
        cpu_s = recorder.cpu_s() - before_s
        sched, = (source for source in json.loads(run(*status).stdout)["sources"]
                  if source["name"] == "sched")
    return Cost(cpu_s, sched["history_bytes"], sched["events"])


def ringed(workload: Sequence[object]) -> Cost:
    """A ring so small that reading it out at the end costs next to nothing."""
    listed = " ".join(f'ftrace_events: "{event}"' for event in SCHED_EVENTS)
    with perfetto(f"""buffers {{ size_kb: 512 }} data_sources {{ config {{ name: "linux.ftrace"
            ftrace_config {{ {listed} buffer_size_kb: 32768 compact_sched {{ enabled: true }} }}
            }} }}""") as recording:
        run(*workload)
    (count,), = trace_sql(recording.file, "select count(*) from ftrace_event")
    return Cost(recording.cpu_s, recording.file.stat().st_size, int(count))


def bench_sched_history() -> Iterator[Row]:
    workload = load("pingpong", 200_000)
    costs = interleave(ROUNDS, {"bpf": lambda: watched("bpf", workload),
                                "ftrace": lambda: watched("ftrace", workload),
                                "Perfetto": lambda: ringed(workload)})
    count = median(cost.events for cost in costs["ftrace"])
    cpu_ns = {name: median(cost.cpu_s for cost in costs[name]) / count * 1e9 for name in costs}
    for backend in ("bpf", "ftrace"):
        yield Row(f"CPU per scheduling event kept, {backend}", cpu_ns[backend], "ns",
                  {"Perfetto": cpu_ns["Perfetto"]}, at_most=cpu_ns["Perfetto"] / 3)
    ours, theirs = (median(cost.size / cost.events for cost in costs[name])
                    for name in ("ftrace", "Perfetto"))
    yield Row("History per scheduling event", ours, "B", {"Perfetto": theirs}, at_most=theirs)


def bench_events() -> Iterator[Row]:
    for name, events, workload in (
            ("system call", ("raw_syscalls/sys_enter", "raw_syscalls/sys_exit"),
             load("calls", 300_000, 500_000)),
            ("generic", GENERIC_EVENTS, load("pingpong", 60_000))):
        options = ("--sources", "procs", "--compress", "none", "-e", ",".join(events))
        yield compare(f"CPU per {name} event", options, "events", events, workload, 0.5)[0]


def bench_no_loss() -> Iterator[Row]:
    usage = run(program("kymo"), "record", "-o", "kymo.pftrace", "-e", "@syscalls", "--",
                *load("calls", 2_500_000, 500_000))
    yield Row("Lost of 1 M events a second, for 5 s, by default", usage.summary["events"][1], "",
              at_most=0)
