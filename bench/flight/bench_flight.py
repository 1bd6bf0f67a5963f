"""The recorder as a whole: starting up, idling, keeping history, dumping it, and churn."""

import json
import os
import time
from collections.abc import Iterator
from typing import Any

from benchlib import (WITH_TRACEFS, Process, Row, interleave, median, need_program, program, run,
                      wait_until)

MIB = 1 << 20

# What docs/flight-recorder.md says that the recorder takes beside --memory.
FIXED_MIB = 72


def watch(*orders: str) -> Process:
    """kymo watch, with its defaults, around a puppet."""
    recorder = Process(program("kymo"), "watch", "--dir=dumps", "--after=0", "--",
                       program("bench-puppet"), *orders, "sleep=1000000")
    wait_until(lambda: "keeping the last" in recorder.output()[1])
    return recorder


def status() -> dict[str, Any]:
    text = run(program("kymo"), "status", "--json", "--dir=dumps").stdout
    found: dict[str, Any] = json.loads(text)
    found["sources"] = {source["name"]: source for source in found["sources"]}
    return found


def bench_start() -> Iterator[Row]:
    walls = interleave(7, {
        "kymo": lambda: run(program("kymo"), "record", "-o", "trace", "--", "true").wall_s,
        "perf": lambda: run(*WITH_TRACEFS, need_program("perf"), "record", "true").wall_s,
    })
    kymo, perf = (1000 * median(walls[name]) for name in ("kymo", "perf"))
    yield Row("Record `true`, default sources", kymo, "ms", {"perf": perf}, at_most=perf / 5)


def bench_idle() -> Iterator[Row]:
    with watch() as recorder:
        time.sleep(2)
        before = recorder.cpu_s()
        time.sleep(10)
        yield Row("Watch an idle command", (recorder.cpu_s() - before) * 10, "% CPU", at_most=0.3)


def bench_history() -> Iterator[Row]:
    """A round trip between two threads is up to six scheduling events."""
    with Process(program("bench-puppet"), "rate=10000", "switches=400000"), \
            watch("rate=53000", "spans=2000000"):
        time.sleep(33)
        found = status()
    for name, events_each in ("spans", 2), ("sched", 1):
        source = found["sources"][name]
        yield Row(f"Rate of {name}", source["events"] / events_each / found["uptime_seconds"], "/s",
                  at_least=50000)
        yield Row(f"History of {name} at that rate", source["history_seconds"], "s", at_least=30)


def bench_dump() -> Iterator[Row]:
    with watch("rate=1000000", "spans=100000000"):
        time.sleep(5)
        assert sum(source["history_bytes"] for source in status()["sources"].values()) > 62 * MIB
        seconds = run(program("kymo"), "snap", "--dir=dumps").wall_s
        lost = sum(source["lost"] for source in status()["sources"].values())
    yield Row("Dump of a full 64 MiB history", seconds, "s", at_most=2)
    yield Row("Events lost meanwhile, at 1 M spans/s", lost, "events", at_most=0)


def bench_churn() -> Iterator[Row]:
    """500 short threads and 500 short processes a second, for $KYMO_CHURN_S seconds."""
    seconds = int(os.environ.get("KYMO_CHURN_S", 600))
    with watch("rate=500", f"churn={500 * seconds}") as recorder:
        time.sleep(seconds / 2)
        halfway = recorder.peak_bytes()
        time.sleep(seconds / 2)
        peak = recorder.peak_bytes()
    yield Row(f"Peak memory in {seconds} s of churn", peak / MIB, "MiB", at_most=64 + FIXED_MIB)
    yield Row("Its growth in the second half", (peak - halfway) / MIB, "MiB", at_most=1)
