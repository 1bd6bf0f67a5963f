"""Runs programs under time limits, and leaves none behind. A sanitizer's report fails the test."""

import contextlib
import os
import re
import subprocess
import tempfile
import time
from dataclasses import dataclass
from signal import SIGTERM

from .build import TOOLS, program
from .launch import Group, parse_summary

TIMEOUT_S = 60

# The status tells of a report even where a test has redirected standard error.
SANITIZER_STATUS = 86
SANITIZER_ENV = {
    "ASAN_OPTIONS": f"exitcode={SANITIZER_STATUS}",
    "UBSAN_OPTIONS": f"exitcode={SANITIZER_STATUS}:print_stacktrace=1",
    "TSAN_OPTIONS": f"exitcode={SANITIZER_STATUS}:halt_on_error=1:atexit_sleep_ms=0",
}
_SANITIZER_REPORT = re.compile(r"(ERROR|WARNING|FATAL): \w+Sanitizer|:\d+: runtime error: ")

# Put before a command, this gives it tracefs in a mount namespace of its own.
WITH_TRACEFS = (TOOLS / "with-tracefs",)

# Every Process that is not closed yet, oldest first.
running = []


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
        counts = parse_summary(self.stderr)
        assert counts, f"no summary from: {self}"
        return counts


class Process(Group):
    """A test's command, in a session of its own."""

    def __init__(self, *command, **options):
        super().__init__(*command, **{"start_new_session": True, **options})
        running.append(self)

    @property
    def stdout(self):
        return self.output()[0]

    @property
    def stderr(self):
        return self.output()[1]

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
            stdout, stderr = self.output()
            match = re.search(pattern, stdout, re.M) or re.search(pattern, stderr, re.M)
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
        if self in running:
            running.remove(self)
            self.end()
        return self._result()

    def _result(self):
        return Result(self.command, self.popen.returncode, *self.output())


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
