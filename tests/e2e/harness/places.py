"""Other places to run a command: an emulated machine, and an account without privileges."""

import os
import pwd
import shutil
from pathlib import Path

from .build import BIN, BUILD, TOOLS, program
from .needs import need_program, peer
from .process import Result, run, start


class Guest:
    """Runs bash scripts as root in a disposable machine, with the build's programs on PATH.

    Each call boots once, which takes several seconds. Scripts start in `folder`, the only one
    that both sides can write, and stop at the first command that fails.
    """

    def __init__(self, folder):
        need_program("qemu-system-x86_64")
        peer("kernel")
        self.folder = folder

    def run(self, script, status=0, **machine):
        __tracebackhide__ = True
        return self.run_all({"script": script}, **machine)["script"].expect(status)

    def run_all(self, scripts, memory_mib=512, cpus=2, timeout=300):
        """Runs {name: script} in order, whatever each one's status, and returns {name: Result}."""
        for name, script in scripts.items():
            (self.folder / f"{name}.sh").write_text(script)
        loop = 'for s; do bash -eu "./$s.sh" >"$s.stdout" 2>"$s.stderr"; echo $? >"$s.status"; done'
        run(TOOLS / "in-guest", "-m", memory_mib, "-c", cpus, "bash", "-c", loop, "-", *scripts,
            cwd=self.folder, timeout=timeout + 30,
            env={"PATH": f"{BIN}:{os.environ['PATH']}", "KYMO_GUEST_TIMEOUT": timeout})
        return {name: self._result(name) for name in scripts}

    def _result(self, name):
        status, stdout, stderr = (
            (self.folder / f"{name}.{part}").read_text(errors="backslashreplace")
            for part in ("status", "stdout", "stderr"))
        return Result(f"{name}.sh in the guest", int(status), stdout, stderr).expect(None)


class Nobody:
    """Runs commands in `folder` as the user nobody or, if the tests are not root, as their user."""

    def __init__(self, folder):
        self.folder = folder
        self.uid, self.gid = os.getuid(), os.getgid()
        self._options = {"cwd": folder}
        if self.uid == 0:
            self.uid, self.gid = pwd.getpwnam("nobody")[2:4]
            self._options.update(user=self.uid, group=self.gid, extra_groups=[])
        os.chown(folder, self.uid, self.gid)
        for library in BUILD.rglob("libkymo*.so*"):
            shutil.copy(library, folder)

    def program(self, name):
        """A copy of a built program, since the build may be out of this user's reach."""
        copy = self.folder / name
        return copy if copy.exists() else Path(shutil.copy(program(name), copy))

    def start(self, *command, **options):
        return start(*command, **self._with(options))

    def run(self, *command, **options):
        __tracebackhide__ = True
        return run(*command, **self._with(options))

    def kymo(self, *arguments, **options):
        __tracebackhide__ = True
        return self.run(self.program("kymo"), *arguments, **options)

    def _with(self, options):
        env = {"HOME": self.folder, "LD_LIBRARY_PATH": self.folder, "XDG_RUNTIME_DIR": None}
        return {**self._options, **options, "env": {**env, **options.get("env", {})}}
