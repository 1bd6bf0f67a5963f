"""What it costs to take in the packets of Perfetto's producers, beside traced."""

import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from benchlib import Row, interleave, median, need_program, perfetto, program, run

CONFIG = 'buffers { size_kb: 262144 } data_sources { config { name: "track_event" } }'
PAGE = "data:text/html,<p id=a><script>setInterval(() => a.textContent = Math.random())</script>"


def compare(measure: str, command: Callable[[], list[object]], rounds: int) -> Row:
    """The recorder's own CPU time for each MB of an uncompressed trace, writing included."""
    def under_kymo() -> float:
        usage = run(program("kymo"), "record", "-o", "trace", "--sources", "spans",
                    "--compress", "none", "--", *command(), check=False)
        if usage.summary["perfetto"][1]:
            raise RuntimeError(f"packets were lost:\n{usage.stderr}")
        return usage.own_cpu_s / os.path.getsize("trace")

    def under_traced() -> float:
        with perfetto(CONFIG) as recording:
            run(*command(), env=recording.env, check=False)
        return recording.cpu_s / os.path.getsize(recording.file)

    costs = interleave(rounds, {"kymo": under_kymo, "traced": under_traced})
    kymo, traced = (median(costs[name]) * 1e9 for name in ("kymo", "traced"))
    return Row(measure, kymo, "ms", {"traced": traced}, at_most=traced / 2)


def bench_chromium() -> Iterator[Row]:
    def command() -> list[object]:
        run("rm", "-rf", "profile")
        return ["unshare", "-n", "timeout", 5, need_program("chromium"), "--headless",
                "--no-sandbox", "--disable-gpu", "--user-data-dir=profile",
                "--remote-debugging-port=0", "--enable-features=EnablePerfettoSystemTracing", PAGE]

    yield compare("CPU per MB from Chromium", command, 1)


def bench_flood() -> Iterator[Row]:
    flood = Path(__file__).with_name("flood.py")
    yield compare("CPU per MB of small packets at 40 MB/s", lambda: [sys.executable, flood], 3)
