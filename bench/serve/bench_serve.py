"""kymo serve beside traced, with the same producers, config and client."""

import contextlib
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from benchlib import (Process, Row, interleave, median, need_program, peer, program, run,
                      wait_until)
from benchlib.perfetto import private_tracefs

BUFFER = "buffers { size_kb: 262144 } "
EVENTS = BUFFER + 'data_sources { config { name: "track_event" } }'
FTRACE = (BUFFER + 'data_sources { config { name: "linux.ftrace" ftrace_config { '
          'ftrace_events: "raw_syscalls/sys_enter" buffer_size_kb: 16384 } } }')
PAGE = "data:text/html,<p id=a><script>setInterval(() => a.textContent = Math.random())</script>"


@dataclass
class Service:
    daemon: Process
    env: dict[str, str]

    def wait_for(self, pattern: str) -> None:
        query = (peer("perfetto") / "perfetto", "--query")
        wait_until(lambda: re.search(pattern, run(*query, env=self.env, check=False).stdout))


@contextlib.contextmanager
def serve(name: str) -> Iterator[Service]:
    command = ([program("kymo"), "serve", "-p", os.getpid()] if name == "kymo"
               else [peer("perfetto") / "traced"])
    with tempfile.TemporaryDirectory() as folder:
        env = {f"PERFETTO_{side}_SOCK_NAME": f"{folder}/{side}"
               for side in ("PRODUCER", "CONSUMER")}
        with Process(*command, env=env) as daemon:
            service = Service(daemon, env)
            service.wait_for("Service")
            yield service


@contextlib.contextmanager
def probes(service: Service) -> Iterator[Process]:
    with private_tracefs() as prefix, \
            Process(*prefix, peer("perfetto") / "traced_probes", env=service.env) as process:
        service.wait_for("linux.ftrace.*traced_probes")
        yield process


def compare(measure: str, config: str, command: Callable[[], list[object]], rounds: int) -> Row:
    """The daemon's CPU time for each MB of trace, from the config until the file is complete."""
    def cost(name: str) -> float:
        Path("config").write_text(config)
        with serve(name) as service, contextlib.ExitStack() as stack:
            if "linux.ftrace" in config:
                stack.enter_context(probes(service))
            before_s = service.daemon.cpu_s()
            with Process(peer("perfetto") / "perfetto", "--txt", "-c", "config", "-o", "trace",
                         env=service.env) as client:
                service.wait_for(r"STARTED +\(")
                run(*command(), env=service.env, check=False)
                client.stop()
            cpu_s = service.daemon.cpu_s() - before_s
        return cpu_s / os.path.getsize("trace")

    costs = interleave(rounds, {"kymo": lambda: cost("kymo"), "traced": lambda: cost("traced")})
    kymo, traced = (median(costs[name]) * 1e9 for name in ("kymo", "traced"))
    return Row(measure, kymo, "ms", {"traced": traced}, at_most=traced / 2)


def bench_serve_chromium() -> Iterator[Row]:
    def command() -> list[object]:
        run("rm", "-rf", "profile")
        return ["unshare", "-n", "timeout", 4, need_program("chromium"), "--headless",
                "--no-sandbox", "--disable-gpu", "--user-data-dir=profile",
                "--remote-debugging-port=0", "--enable-features=EnablePerfettoSystemTracing", PAGE]

    yield compare("CPU per MB from Chromium", EVENTS, command, 1)


def bench_serve_probes() -> Iterator[Row]:
    calls: list[object] = ["dd", "if=/dev/zero", "of=/dev/null", "bs=1", "count=500000"]
    yield compare("CPU per MB from traced_probes", FTRACE, lambda: calls, 3)


def bench_serve_flood() -> Iterator[Row]:
    flood = Path(__file__).parents[1] / "perfetto/flood.py"
    yield compare("CPU per MB of small packets", EVENTS, lambda: [sys.executable, flood], 3)


def bench_serve_idle() -> Iterator[Row]:
    with serve("kymo") as service:
        kymo = service.daemon.peak_bytes() / 1e6
    with serve("traced") as service, probes(service) as process:
        stock = (service.daemon.peak_bytes() + process.peak_bytes()) / 1e6
    yield Row("Resident when idle", kymo, "MB", {"traced and traced_probes": stock},
              at_most=stock / 2)
