"""The limits on the flight recorder, passed under a memory cap."""

import contextlib
import json
import socket
from pathlib import Path

import pytest

from harness import WITH_TRACEFS, Trace, kymo, need_root, program, wait_until
from limits_support import cap, new_thread_held
from perf_support import WORKLOAD, Workload, frozen
from test_descriptors import abstract_sockets
from test_record import count, own_events
from test_stacks import ONE_CPU
from test_watch import Watch, script


def test_callers_that_wait():
    watch = Watch()
    name, = (name for _, name in abstract_sockets(watch.process.pid)
             if f"/p{watch.process.pid}/" in name)
    with contextlib.ExitStack() as stack:
        for _ in range(256):
            caller = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            caller.connect(name)
        watch.ask("snap", status=125)
    wait_until(lambda: watch.ask("snap", status=None).status == 0, "room for a caller")


def test_runs_of_a_hook():
    watch = Watch("--on-dump", script("echo >>runs; exec sleep 600"))
    for _ in range(9):
        watch.ask("snap")
    watch.process.wait_for("its last 8 runs have not ended")
    wait_until(lambda: Path("runs").exists() and Path("runs").read_text() == "\n" * 8, "8 runs")


def test_a_dump_that_waits_for_another_keeps_its_history():
    watch = Watch("--cooldown=0", "--keep=2s", before=cap(1024))
    with new_thread_held(watch.process, lambda: watch.process.send("trigger=first\n")):
        watch.orders += 1  # Watch.order() would take the loop's stop for its end
        wait_until(lambda: watch.counts("app") == (1, 0), "the first trigger")
        watch.order("spans=100", "trigger=second")
        wait_until(lambda: watch.counts("app") == (2, 0), "the second trigger")
        watch.order("sleep=4000")  # by when nothing else would keep the spans
        assert not list(Path("dumps").glob("*.pftrace"))
    second = Trace(watch.dump(2)).assert_healthy()
    assert count(second) == 100
    assert [mark["detail"].split()[-1] for mark in own_events(second, "trigger")] == ["second"]


def test_hits_of_an_event_that_nobody_reads():
    """The few hits of other programs count too."""
    need_root()
    watch = Workload(*WITH_TRACEFS, *cap(1024), program("kymo"), "watch", "--dir=dumps",
                     "--after=0", "--sources=procs", "--on=event=syscalls/sys_enter_getppid", "--",
                     *ONE_CPU, WORKLOAD)

    def hits():
        status = json.loads(kymo("status", "--json", "--pid", watch.process.pid).stdout)
        return sum(rule["fired"] + rule["suppressed"] for rule in status["triggers"])

    fits = (256 << 10) // 20  # a hit of this event takes 20 bytes
    with frozen(watch.process):
        watch.do(f"call={fits * 98 // 100}")
    wait_until(lambda: hits() >= fits * 98 // 100, "every hit")
    with frozen(watch.process):
        watch.do(f"call={3 * fits}")
    wait_until(lambda: hits() > 1.9 * fits, "the hits that were kept")
    assert hits() == pytest.approx(2 * fits, rel=0.03)
