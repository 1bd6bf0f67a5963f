"""Runs programs under time limits, and leaves none behind. A sanitizer's report fails the test."""

import contextlib
import os
import re
import shlex
import subprocess
import tempfile
import time
from dataclasses import dataclass
from signal import SIGCONT, SIGKILL, SIGTERM
from typing import NamedTuple

from .build import TOOLS, program

TIMEOUT_S = 60

# The status tells of a report even where a test has redirected standard error.
SANITIZER_STATUS = 86
SANITIZER_ENV = {
    "ASAN_OPTIONS": f"exitcode={SANITIZER_STATUS}",
    "UBSAN_OPTIONS": f"exitcode={SANITIZER_STATUS}:print_stacktrace=1",
    "TSAN_OPTIONS": f"exitcode={SANITIZER_STATUS}:halt_on_error=1:atexit_sleep_ms=0",
}
_SANITIZER_REPORT = re.compile(r"(ERROR|WARNING|FATAL): \w+Sanitizer|:\d+: runtime error: ")
_SUMMARY_LINE = re.compile(r"^ +(\S+) +([\d,]+) events? +([\d,]+) lost", re.M)

# Put before a command, this gives it tracefs in a mount namespace of its own.
WITH_TRACEFS = (TOOLS / "with-tracefs",)

# Every Process that is not closed yet, oldest first.
running = []


class Counts(NamedTuple):
    events: int
    lost: int


@dataclass(repr=False)
class Result:
    """A finished command. The status of one that a signal killed is minus that signal."""

    command: str
    status: int
    stdout: str
    stderr: str

    def __repr__(self):
        return (f"{self.command}\nstatus: {self.status}\n"
                f"stdout:\n{self.stdout[-4000:]}\nstderr:\n{self.stderr[-8000:]}")

    def expect(self, status):
        """Checks that no sanitizer spoke, and the status unless that is None."""
        __tracebackhide__ = True
        if self.status == SANITIZER_STATUS or _SANITIZER_REPORT.search(self.stderr + self.stdout):
            raise AssertionError(f"a sanitizer reported an error in: {self}")
        if status not in (None, self.status):
            raise AssertionError(f"expected status {status} from: {self}")
        return self

    @property
    def summary(self):
        """kymo's closing summary, as Counts by source."""
        lines = _SUMMARY_LINE.findall(self.stderr)
        assert lines, f"no summary from: {self}"
        return {name: Counts(*(int(n.replace(",", "")) for n in counts)) for name, *counts in lines}


class Process:
    """A command that leads a process group of its own.

    `env` adds to the environment, where None removes a variable. Other options go to Popen.
    Output goes to files, so neither a full pipe nor a surviving child can hold up a test.
    """

    def __init__(self, *command, env=None, **options):
        words = [word if isinstance(word, bytes) else str(word) for word in command]
        self.command = shlex.join(map(os.fsdecode, words))
        self._out, self._err = tempfile.TemporaryFile("a+b"), tempfile.TemporaryFile("a+b")
        env = {k: str(v) for k, v in {**os.environ, **(env or {})}.items() if v is not None}
        defaults = dict(stdin=subprocess.DEVNULL, stdout=self._out, stderr=self._err,
                        start_new_session=True)
        self.popen = subprocess.Popen(words, env=env, **{**defaults, **options})
        self.pid = self.popen.pid
        self._group_alive = True
        self._final = None
        running.append(self)

    @property
    def stdout(self):
        return self._final.stdout if self._final else _text_of(self._out)

    @property
    def stderr(self):
        return self._final.stderr if self._final else _text_of(self._err)

    def alive(self):
        if self.popen.poll() is None:
            return True
        self._signal_group(0)
        return False

    def signal(self, number):
        self.popen.send_signal(number)

    def send(self, text):
        """Writes to a process that was started with stdin=subprocess.PIPE."""
        self.popen.stdin.write(text.encode())
        self.popen.stdin.flush()

    def wait_for(self, pattern, timeout=TIMEOUT_S):
        """Waits until a regular expression matches either stream, and returns the match."""
        def found():
            alive = self.alive()
            match = re.search(pattern, self.stdout, re.M) or re.search(pattern, self.stderr, re.M)
            assert match or alive, f"ended without printing {pattern!r}: {self._result()}"
            return match

        return wait_until(found, f"{pattern!r} from {self.command}", timeout)

    def wait(self, status=0, timeout=TIMEOUT_S):
        __tracebackhide__ = True
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.popen.wait(timeout)
        if self.alive():
            raise AssertionError(f"still running after {timeout} s: {self._result()}")
        # Children that outlive it keep their output files until the test ends.
        return (self._result() if self._group_alive else self.close()).expect(status)

    def stop(self, number=SIGTERM, status=None, timeout=TIMEOUT_S):
        self.signal(number)
        return self.wait(status, timeout)

    def close(self):
        """Ends the whole group: gently at first, so that a recorder can undo its kernel state."""
        if self._final:
            return self._final
        running.remove(self)
        with self._out, self._err:
            if self.alive():
                self._signal_group(SIGTERM)
                self._signal_group(SIGCONT)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self.popen.wait(5)
            self._signal_group(SIGKILL)
            self.popen.kill()
            self.popen.wait()
            self._final = self._result()
        return self._final

    def _result(self):
        return Result(self.command, self.popen.returncode, self.stdout, self.stderr)

    def _signal_group(self, number):
        # Once the group is empty, its id may go to a stranger.
        try:
            if self._group_alive:
                os.killpg(self.pid, number)
        except ProcessLookupError:
            self._group_alive = False


def _text_of(file):
    fd = file.fileno()
    return os.pread(fd, os.fstat(fd).st_size, 0).decode(errors="backslashreplace")


@contextlib.contextmanager
def closing_new_processes():
    older = set(running)
    try:
        yield
    finally:
        results = [process.close() for process in running[::-1] if process not in older]
    for result in results:
        result.expect(None)


def start(*command, **options):
    """Starts a background Process, which ends with the test or fixture that started it."""
    return Process(*command, **options)


def run(*command, status=0, timeout=TIMEOUT_S, input=None, **options):
    """Runs a command to its end and checks its status; None accepts any."""
    __tracebackhide__ = True
    with tempfile.TemporaryFile() as stdin:
        if input is not None:
            os.pwrite(stdin.fileno(), os.fsencode(input), 0)
            options["stdin"] = stdin
        return Process(*command, **options).wait(status, timeout)


def kymo(*arguments, **options):
    __tracebackhide__ = True
    return run(program("kymo"), *arguments, **options)


def wait_until(condition, what="the condition", timeout=TIMEOUT_S):
    """Calls `condition` until it returns something true, and returns that."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(0.01)
    return value
