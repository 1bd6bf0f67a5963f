"""Privileges and outside programs. A test that lacks one skips, which in CI is a failure."""

import functools
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from .build import TOOLS


def need(condition, why):
    __tracebackhide__ = True
    if not condition:
        pytest.skip(why)


def need_root():
    need(os.geteuid() == 0, "needs root")


def need_program(name):
    """The path of an installed program."""
    path = shutil.which(name)
    need(path, f"needs {name}: run scripts/install-packages test")
    return path


@functools.cache
def _get_peer(name):
    return subprocess.run([TOOLS / "get-peer", name], capture_output=True, text=True)


def peer(name):
    """The folder of a peer that tests/tools/get-peer knows, fetched on first use."""
    fetched = _get_peer(name)
    need(fetched.returncode == 0, fetched.stderr.strip())
    return Path(fetched.stdout.strip())


def chromium(profile):
    """The start of a command line for headless Chromium, with its profile in that folder."""
    sandbox = ["--no-sandbox"] if os.geteuid() == 0 else []
    return [
        need_program("chromium"), "--headless", "--disable-gpu", "--disable-quic",
        "--no-first-run", "--disable-background-networking", "--disable-component-update",
        "--disable-sync", f"--user-data-dir={profile}", *sandbox,
    ]
