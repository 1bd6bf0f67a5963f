"""Finds programs, runs them, and measures their time and memory."""

import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from .launch import Counts, Group, parse_summary

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("KYMO_BUILD_DIR", ROOT / "build")).resolve()

# Put before a command, this gives it tracefs in a mount namespace of its own.
WITH_TRACEFS = (str(ROOT / "tests/tools/with-tracefs"),)


class Unavailable(Exception):
    """A benchmark lacks a program or a privilege."""


def program(name: str) -> Path:
    """The path of one of the build's programs."""
    path = BUILD / "bin" / name
    if not path.exists():
        raise Unavailable(f"{path} is missing: build with -DKYMO_BENCH=ON")
    return path


def need_program(name: str) -> str:
    path = shutil.which(name)
    if not path:
        raise Unavailable(f"needs {name}: run scripts/install-packages bench")
    return path


def peer(name: str) -> Path:
    """The folder of a peer that tests/tools/get-peer knows, fetched on first use."""
    fetched = subprocess.run([ROOT / "tests/tools/get-peer", name], capture_output=True, text=True)
    if fetched.returncode:
        raise Unavailable(fetched.stderr.strip())
    return Path(fetched.stdout.strip())


def trace_sql(trace: Path | str, sql: str) -> list[list[str]]:
    """Rows from Perfetto's own engine, such as the number of events that a figure is divided by."""
    peer("ui")
    rows = run(ROOT / "tests/tools/trace-sql", trace, sql).stdout
    return [row.split("\t") for row in rows.splitlines()]


def wait_until(condition: Callable[[], object], timeout_s: float = 20) -> None:
    deadline = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout_s} s")
        time.sleep(0.005)


@dataclass
class Usage:
    """What a finished command cost."""

    wall_s: float
    cpu_s: float  # of the command and every descendant that was waited for
    own_cpu_s: float  # of the command's own threads: a recorder without its workload
    peak_bytes: int  # resident in the largest of those processes, if run with memory=True
    stdout: str
    stderr: str

    @property
    def summary(self) -> dict[str, Counts]:
        return parse_summary(self.stderr)


class Process(Group):
    """A background command, which ends with its `with` block."""

    def __init__(self, *command: object, env: Mapping[str, str] | None = None) -> None:
        self._started = time.perf_counter()
        super().__init__(*command, env=env, process_group=0)

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *_: object) -> None:
        self.end()

    def cpu_s(self) -> float:
        """The CPU time so far of all its threads, living or not, but not of its children."""
        return time.clock_gettime(~self.pid << 3 | 2)  # what clock_getcpuclockid(3) gives

    def peak_bytes(self) -> int:
        """The most memory that it has had resident so far. It must still be running."""
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024

    def wait(self, check: bool = True) -> Usage:
        os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
        wall_s, own_cpu_s = time.perf_counter() - self._started, self.cpu_s()
        _, status, used = os.wait4(self.pid, 0)
        self.popen.returncode = os.waitstatus_to_exitcode(status)
        stdout, stderr = self.output()
        if check and self.popen.returncode:
            raise RuntimeError(f"{self.command} ended with {self.popen.returncode}:\n{stderr}")
        return Usage(wall_s, used.ru_utime + used.ru_stime, own_cpu_s, 0, stdout, stderr)

    def stop(self, number: int = signal.SIGTERM) -> Usage:
        os.kill(self.pid, number)
        return self.wait(check=False)


def run(*command: object, env: Mapping[str, str] | None = None, check: bool = True,
        memory: bool = False) -> Usage:
    """Runs a command to its end. With `memory`, the result has peak_bytes but no own_cpu_s."""
    if not memory:
        with Process(*command, env=env) as process:
            return process.wait(check)
    # A child's peak starts at its parent's size, so a small program has to be the parent.
    with tempfile.NamedTemporaryFile("r") as peak_kib:
        usage = run(need_program("time"), "-qf%M", "-o", peak_kib.name, *command, env=env,
                    check=check)
        usage.peak_bytes, usage.own_cpu_s = int(peak_kib.read()) * 1024, float("nan")
        return usage
