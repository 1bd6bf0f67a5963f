"""Runs a scene again and again, with a fault one step further on each time.

A sweep tries an even sample of its steps; with KYMO_SWEEP=all it tries every one.
"""

import contextlib
import os
import resource
import shutil
from pathlib import Path

from harness import program, run, start
from harness.process import closing_new_processes

NEVER = 1 << 30


class Fault:
    """One of those in tests/programs/faults/inject.c, or `descriptors`, which is a real limit."""

    def __init__(self, kind, step):
        self.kind, self.step = kind, step
        self.log = Path("fault.log").resolve()

    def start(self, *arguments, env={}, **options):
        if self.kind == "descriptors":
            options["preexec_fn"] = lambda: resource.setrlimit(resource.RLIMIT_NOFILE,
                                                               (self.step, self.step))
        else:
            env = {"LD_PRELOAD": program("faults-inject.so"), "FAULT_LOG": self.log,
                   "FAULT": f"{self.kind}:{self.step}", **env}
        # json-c leaks when it runs out of memory, and looking for leaks takes descriptors.
        env = {**env, "ASAN_OPTIONS": os.environ["ASAN_OPTIONS"]
               + ":verify_asan_link_order=0:detect_leaks=0"}
        return start(program("kymo"), *arguments, env=env, **options)

    def kymo(self, *arguments, **options):
        return self.start(*arguments, **options).wait(None, timeout=30)

    def logged(self):
        return self.log.read_text().strip("\0").split() if self.log.exists() else []

    def __str__(self):
        verb, *calls = self.logged() or [""]
        lines = run("addr2line", "-spfie", program("kymo"), *calls[:4]).stdout if calls else ""
        return f"{self.kind}:{self.step}\n{lines if verb == 'failed' else ''}"


@contextlib.contextmanager
def _empty_folder():
    Path("step").mkdir()
    with contextlib.chdir("step"), closing_new_processes():
        yield
    shutil.rmtree("step")


def sweep(scene, kind, samples, steps=None):
    """Calls scene(fault) for each step, in an empty folder. It returns whether the fault showed."""
    if not steps:
        with _empty_folder():
            fault = Fault(kind, NEVER)
            assert not scene(fault)
            steps = range(1, int(fault.logged()[1]) + 1)
    stride = 1 if os.environ.get("KYMO_SWEEP") == "all" else -(-len(steps) // samples)
    shown, problems = 0, []
    for step in steps[::stride]:
        with _empty_folder():
            fault = Fault(kind, step)
            try:
                shown += scene(fault)
            except Exception as problem:
                problems.append(f"{fault}{type(problem).__name__}: {problem}")
    assert not problems, f"{len(problems)} of {len(steps)} steps:\n\n" + "\n\n".join(problems)
    assert shown, "no fault had any effect"


def stutter(scene):
    """Writes that are short or interrupted must change nothing."""
    with _empty_folder():
        fault = Fault("stutter", 0)
        assert not scene(fault) and fault.logged()[0] == "failed"
