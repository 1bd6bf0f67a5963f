"""What the procs and system sources cost. The workloads need -DKYMO_TESTS=ON."""

import re
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchlib import Process, Row, perfetto, program, run, trace_sql

PERIOD_MS = 100
WARM_UP_S = 0.5
MEASURED_S = 3

PROCESS_STATS = f"""
buffers {{ size_kb: 65536 }}
data_sources {{ config {{
    name: "linux.process_stats"
    process_stats_config {{ proc_stats_poll_ms: {PERIOD_MS} }}
}} }}
"""


@contextmanager
def load(*arguments: object) -> Iterator["subprocess.Popen[str]"]:
    """Runs procs-load up to its first pause."""
    command = [str(word) for word in (program("procs-load"), *arguments)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as it:
        assert it.stdout
        it.stdout.readline()
        yield it


def cpu_percent(*arguments: object, seconds: float = MEASURED_S) -> float:
    """What a running kymo takes of one CPU."""
    with Process(program("kymo"), *arguments) as kymo:
        time.sleep(WARM_UP_S)
        before_s = kymo.cpu_s()
        time.sleep(seconds)
        used_s = kymo.cpu_s() - before_s
        kymo.stop()
    return 100 * used_s / seconds


def bench_polling() -> Iterator[Row]:
    for kind in ("idle", "restless"):
        with load(f"{kind}-crowd", 2000) as crowd:
            ours = cpu_percent("record", "-o", "trace", "--sources", "procs,system",
                               "--poll", f"{PERIOD_MS}ms", "-p", crowd.pid)
            with perfetto(PROCESS_STATS) as recording:
                time.sleep(MEASURED_S)
        theirs = 100 * recording.cpu_s / MEASURED_S
        yield Row(f"Poll 2,000 {kind} processes every {PERIOD_MS} ms", ours, "% CPU",
                  {"Perfetto": theirs}, at_most=theirs / 2)


def bench_idle() -> Iterator[Row]:
    for count in (0, 2000):
        with load("idle-crowd", count) as crowd:
            used = cpu_percent("watch", "--dir", "dumps", "--sources", "procs,system",
                               "-p", crowd.pid, seconds=10)
        yield Row(f"Watch {count + 1:,} idle processes", used, "% CPU", {},
                  at_most=None if count else 0.3)


def bench_churn() -> Iterator[Row]:
    """The recorder's growth between the first 5,000 short threads and all 50,000."""
    command = [str(program("kymo")), "record", "-o", "trace", "--sources", "procs", "--",
               str(program("procs-load")), "churn", "50000"]
    sizes = []
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE,
                          stderr=subprocess.DEVNULL, text=True) as kymo:
        assert kymo.stdin and kymo.stdout
        while kymo.stdout.readline():
            time.sleep(0.6)
            status = Path(f"/proc/{kymo.pid}/status").read_text()
            sizes.append(int(re.findall(r"VmHWM:\s+(\d+)", status)[0]))
            print(file=kymo.stdin, flush=True)
    yield Row("Growth over 45,000 short threads", sizes[1] - sizes[0], "KiB", {}, at_most=1000)


def bench_arguments() -> Iterator[Row]:
    script = "for i in $(seq 1000); do /bin/true $i; done"
    for feed in ("any", "perf", "poll"):
        run(program("kymo"), "record", "-o", "trace", "--sources", "procs", "--procs-feed", feed,
            "--", "sh", "-c", script)
        caught = trace_sql("trace", "select count(*) from process where cmdline like '/bin/true %'")
        yield Row(f"Arguments caught of `true`, feed {feed}", int(caught[0][0]) / 10, "%", {})
