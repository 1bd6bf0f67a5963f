"""What tracing costs the workload: a storm of context switches, and a real server."""

import math
import os
import re
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import NormalDist

from benchlib import (
    WITH_TRACEFS, Process, Row, Unavailable, interleave, lower_quartile, median, need_program,
    perfetto, program, run, wait_until,
)

PIPE_SESSIONS, PIPE_RUNS, PIPE_ROUNDS = 4, 10, 15_000
PIPE = ("taskset", "-c", 0, "perf", "bench", "sched", "pipe", "-l", PIPE_ROUNDS)
REDIS_SESSIONS, REDIS_REQUESTS = 100, 20_000
SETTLE_S = 0.3  # past the recorder's first pass, which loads symbol tables once

COMPRESSIONS = ("deflate", "none")

PERFETTO_SCHED = """
buffers { size_kb: 65536 }
data_sources { config { name: "linux.ftrace" ftrace_config {
  ftrace_events: "sched/sched_switch"
  ftrace_events: "sched/sched_waking"
  compact_sched { enabled: true }
  buffer_size_kb: 16384
} } }
"""


@dataclass
class Session:
    round_ns: list[float]
    cpu_s: float = 0
    events: int = 0


def need_root() -> None:
    if os.geteuid() != 0:
        raise Unavailable("BPF needs root")


def round_ns_of(output: str) -> float:
    return 1000 * float(re.findall(r"([\d.]+) usecs/op", output)[0])


def pipe_runs() -> list[float]:
    return [round_ns_of(run(*PIPE).stdout) for _ in range(PIPE_RUNS)]


def pipe_under_kymo(compression: str) -> Session:
    with Process(program("kymo"), "record", "-o", "kymo.pftrace", "--sources", "sched",
                 "--sched-backend", "bpf", "--compress", compression, "--",
                 "sh", "-c", "echo ready; exec sleep 600") as kymo:
        wait_until(lambda: "ready" in kymo.output()[0])
        before_s = kymo.cpu_s()
        rounds = pipe_runs()
        usage = kymo.stop()
    events, lost = usage.summary["sched"]
    if lost:
        raise RuntimeError(f"kymo lost {lost} events")
    return Session(rounds, usage.own_cpu_s - before_s, events)


def pipe_under_perfetto(compression: str) -> Session:
    setting = "compression_type: COMPRESSION_TYPE_DEFLATE" if compression == "deflate" else ""
    with perfetto(PERFETTO_SCHED + setting) as recording:
        rounds = pipe_runs()
    return Session(rounds, recording.cpu_s)


def bench_pipe() -> Iterator[Row]:
    need_root()
    need_program("perf")
    tracers = {"kymo": pipe_under_kymo, "Perfetto": pipe_under_perfetto}
    sessions = interleave(PIPE_SESSIONS, {
        "untraced": lambda: Session(pipe_runs() + pipe_runs()),
        **{f"{name} {compression}": partial(tracer, compression)
           for compression in COMPRESSIONS for name, tracer in tracers.items()},
    })

    def of(prefix: str) -> list[Session]:
        return [one for name in sessions if name.startswith(prefix) for one in sessions[name]]

    def round_ns(prefix: str) -> float:
        return lower_quartile(ns for session in of(prefix) for ns in session.round_ns)

    added = {name: round_ns(name) - round_ns("untraced") for name in tracers}
    yield Row("Time added to a round of `perf bench sched pipe`", added["kymo"], "ns",
              {"Perfetto": added["Perfetto"], "an untraced round": round_ns("untraced")},
              at_most=added["Perfetto"] / 2)

    events = median(session.events for session in of("kymo"))
    for compression in COMPRESSIONS:
        cpu = {name: median(one.cpu_s for one in of(f"{name} {compression}")) * 1e9 / events
               for name in tracers}
        total = {name: added[name] * PIPE_RUNS * PIPE_ROUNDS / events + cpu[name] for name in cpu}
        yield Row(f"Recorder CPU per event, compression {compression}", cpu["kymo"], "ns",
                  {"Perfetto": cpu["Perfetto"]})
        yield Row("The same plus added time", total["kymo"], "ns",
                  {"Perfetto": total["Perfetto"]}, at_most=0.4 * total["Perfetto"])


def bench_waits() -> Iterator[Row]:
    """With no threshold, every sleep of the benchmark takes the path of a long wait."""
    need_root()
    need_program("perf")

    def measure(*options: str) -> Session:
        usage = run(program("kymo"), "record", "-o", "kymo.pftrace", *options, "--", *PIPE)
        return Session([round_ns_of(usage.stdout)], usage.own_cpu_s,
                       sum(usage.summary.get("waits", ())))

    sessions = interleave(15, {
        "sched": partial(measure, "--sources", "sched"),
        "short": partial(measure, "--sources", "sched,waits"),
        "long": partial(measure, "--sources", "sched,waits", "--min-wait", "0"),
    })
    round_ns = {name: lower_quartile(one.round_ns[0] for one in runs)
                for name, runs in sessions.items()}
    cpu_s = {name: median(one.cpu_s for one in runs) for name, runs in sessions.items()}
    waits = median(one.events for one in sessions["long"])
    yield Row("Time that `waits` adds to a round", round_ns["short"] - round_ns["sched"], "ns")
    yield Row("Time that a long wait adds to that",
              (round_ns["long"] - round_ns["short"]) * PIPE_ROUNDS / waits, "ns")
    yield Row("Recorder CPU per long wait", (cpu_s["long"] - cpu_s["short"]) * 1e9 / waits, "ns")


def redis_session(watched: bool) -> float:
    """Requests a second, from a new server that has been warmed up."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    Path("dumps").mkdir(exist_ok=True)
    watch = [*WITH_TRACEFS, program("kymo"), "watch", "--dir", "dumps", "--"] if watched else []

    def load(requests: int) -> float:
        table = run(need_program("redis-benchmark"), "-h", "127.0.0.1", "-p", port, "-t", "get",
                    "-n", requests, "--csv").stdout
        return float(re.findall(r'"GET","([\d.]+)"', table)[0])

    with Process(*watch, need_program("redis-server"), "--bind", "127.0.0.1", "--port", port,
                 "--save", "") as server:
        wait_until(lambda: "Ready to accept" in server.output()[0])
        if watched:
            time.sleep(SETTLE_S)
        load(REDIS_REQUESTS // 8)
        rate = load(REDIS_REQUESTS)
        messages = server.stop().stderr
    if "left out" in messages or "used ftrace" in messages:
        raise Unavailable(f"kymo watch lacks a default source:\n{messages}")
    return rate


def redis_rates(sessions: int) -> dict[str, list[float]]:
    return interleave(sessions, {"untraced": partial(redis_session, False),
                                 "kymo": partial(redis_session, True),
                                 "control": partial(redis_session, False)})


def change(rates: list[float], baselines: list[float]) -> tuple[float, float, float]:
    """The median of the paired changes, and its 95% interval, in percent.

    A run is a third slower when client and server share a CPU, which would swamp a mean.
    """
    changes = sorted(100 * (rate / baseline - 1) for rate, baseline in zip(rates, baselines))
    count = len(changes)
    rank = max(int((count - NormalDist().inv_cdf(0.975) * math.sqrt(count)) / 2), 1)
    return median(changes), changes[rank - 1], changes[-rank]


def redis_rows(rates: dict[str, list[float]]) -> Iterator[Row]:
    for name, label, bound in (("kymo", "under `kymo watch`", -2), ("control", "control", None)):
        mean, low, high = change(rates[name], rates["untraced"])
        yield Row(f"Change in redis throughput, {label}", mean, "%",
                  {"95% from": low, "to": high}, at_least=bound)


def bench_redis() -> Iterator[Row]:
    need_root()
    yield from redis_rows(redis_rates(REDIS_SESSIONS))
