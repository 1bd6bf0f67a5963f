"""Runs a module's shell scripts both on the host and in the guest."""

import os

import pytest

from harness import BIN, WITH_TRACEFS, need, need_root, program, run

PLACES = ("host", pytest.param("guest", marks=pytest.mark.plain))

# `until_printed PATTERN FILE` and `until_recording` wait for the latest background command.
PRELUDE = """
until_printed() { until grep -qs "$1" $2; do kill -0 $!; sleep 0.02; done; }
until_recording() { until_printed kymo-drain "/proc/$!/task/*/comm"; }
"""


def need_bpf():
    need(b"this build has no BPF" not in program("kymo").read_bytes(),
         "needs a build with clang and libbpf")


class Ran:
    """What a set of scripts left behind. Each script has a folder of its own name."""

    def __init__(self, request, scripts, guest_only=None):
        need_bpf()
        self.in_guest = request.param == "guest"
        scripts = {name: f"{PRELUDE}mkdir {name}; cd {name}\n{script}"
                   for name, script in {**scripts, **(self.in_guest and guest_only or {})}.items()}
        if self.in_guest:
            guest = request.getfixturevalue("guest")
            self.folder, self.results = guest.folder, guest.run_all(scripts)
            return
        need_root()
        self.folder = request.getfixturevalue("module_path")
        self.results = {
            name: run(*WITH_TRACEFS, "bash", "-euc", script, cwd=self.folder, status=None,
                      env={"PATH": f"{BIN}:{os.environ['PATH']}"})
            for name, script in scripts.items()}

    def __getitem__(self, name):
        """The result of a script that succeeded."""
        return self.results[name].expect(0)

    def path(self, name, file="trace.pftrace"):
        self[name]
        return self.folder / name / file

    def printed(self, name, word):
        """The numbers on the line of the workload's output that starts with `word`."""
        lines = self.path(name, "out").read_text().splitlines()
        line, = (line.split() for line in lines if line.startswith(word + " "))
        return [int(number) for number in line[1:]]
