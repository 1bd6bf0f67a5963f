"""Fixtures, and the rules that hold for every end-to-end test."""

import contextlib
import os
import signal
import tempfile
from pathlib import Path

import pytest

from harness import SANITIZERS
from harness.places import Guest, Nobody
from harness.process import SANITIZER_ENV, closing_new_processes
from harness.trace import engine


def pytest_configure():
    os.environ.update(SANITIZER_ENV)
    # Under sudo, kymo would hand its commands and traces to the invoking user.
    for name in ("SUDO_UID", "SUDO_GID", "SUDO_USER"):
        os.environ.pop(name, None)
    # Run in the background or under nohup, the tests would pass ignored signals on to commands.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGQUIT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def pytest_unconfigure():
    engine.close()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "guest" in item.fixturenames:
            item.add_marker("plain")
    if SANITIZERS:
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("plain")])
        items[:] = [i for i in items if not i.get_closest_marker("plain")]


def _fail_skip_in_ci(report):
    if report.skipped and os.environ.get("CI") == "true":
        report.outcome = "failed"
        report.longrepr = f"no test may skip in CI: {report.longrepr}"
        vars(report).pop("wasxfail", None)


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    _fail_skip_in_ci((yield).get_result())


@pytest.hookimpl(hookwrapper=True)
def pytest_make_collect_report():
    _fail_skip_in_ci((yield).get_result())


@pytest.fixture(autouse=True, scope="module")
def module_path(request, tmp_path_factory):
    """The current folder of a module's own fixtures. What they start ends with the module."""
    folder = tmp_path_factory.mktemp(request.path.stem)
    with contextlib.chdir(folder), closing_new_processes():
        yield folder


@pytest.fixture(autouse=True)
def _test_path(tmp_path):
    with contextlib.chdir(tmp_path), closing_new_processes():
        yield


@pytest.fixture(scope="module")
def guest(tmp_path_factory):
    return Guest(tmp_path_factory.mktemp("guest"))


@pytest.fixture
def nobody():
    # pytest's own folders are closed to other users.
    with tempfile.TemporaryDirectory(prefix="kymo-") as folder, closing_new_processes():
        yield Nobody(Path(folder))
