"""Starts commands, reads their output and ends them. The benchmarks link to this file."""

import contextlib
import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Mapping
from signal import SIGCONT, SIGKILL, SIGTERM
from typing import IO, Any, NamedTuple


class Counts(NamedTuple):
    events: int
    lost: int


def parse_summary(stderr: str) -> dict[str, Counts]:
    """kymo's closing summary, by source."""
    lines = re.findall(r"^ +(\S+) +(\d+) events? +(\d+) lost", stderr.replace(",", ""), re.M)
    return {name: Counts(int(events), int(lost)) for name, events, lost in lines}


class Group:
    """A command that leads a process group, which the caller asks of Popen.

    `env` adds to the environment, where None removes a variable. Other options go to Popen.
    Output goes to files, so neither a full pipe nor a surviving child can hold anything up.
    """

    def __init__(self, *command: object, env: Mapping[str, object] | None = None,
                 **options: Any) -> None:
        words = [os.fsdecode(word) if isinstance(word, bytes) else str(word) for word in command]
        self.command = shlex.join(words)
        self._out, self._err = tempfile.TemporaryFile("a+b"), tempfile.TemporaryFile("a+b")
        merged = dict[str, object](os.environ) | dict(env or {})
        variables = {name: str(value) for name, value in merged.items() if value is not None}
        options = {"stdin": subprocess.DEVNULL, "stdout": self._out, "stderr": self._err, **options}
        self.popen = subprocess.Popen(words, env=variables, **options)
        self.pid = self.popen.pid
        self._group_alive = True
        self._last_output: tuple[str, str] | None = None

    def output(self) -> tuple[str, str]:
        """Standard output and standard error so far."""
        return self._last_output or (_text_of(self._out), _text_of(self._err))

    def alive(self) -> bool:
        if self.popen.poll() is None:
            return True
        self._signal_group(0)
        return False

    def end(self) -> None:
        """Ends the whole group: gently at first, so that a recorder can undo its kernel state."""
        with self._out, self._err:
            if self.alive():
                self._signal_group(SIGTERM)
                self._signal_group(SIGCONT)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self.popen.wait(5)
            self._signal_group(SIGKILL)
            self.popen.kill()
            self.popen.wait()
            self._last_output = self.output()

    def _signal_group(self, number: int) -> None:
        # Once the group is empty, its id may go to a stranger.
        try:
            if self._group_alive:
                os.killpg(self.pid, number)
        except ProcessLookupError:
            self._group_alive = False


def _text_of(file: IO[bytes]) -> str:
    fd = file.fileno()
    return os.pread(fd, os.fstat(fd).st_size, 0).decode(errors="backslashreplace")
