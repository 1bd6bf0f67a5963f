"""What the tests of limits share: a cap on memory, and ways to hold one of kymo's threads up."""

import contextlib
import ctypes
import os
import platform
import zlib
from pathlib import Path

from harness import SANITIZERS, Trace, program, run, wait_until
from perf_support import thread_states
from perfetto_mock import pb
from serve_support import Daemon

DETACH, GET_EVENT, SEIZE, INTERRUPT, TRACE_CLONE = 17, 0x4201, 0x4206, 0x4207, 8
WAIT_FOR_THREADS = 0x40000000
EPOLL_CALLS = {"x86_64": ("232", "281", "441"), "aarch64": ("22", "441")}


def cap(mib=256):
    """Put before a command: limits its address space, unless a sanitizer needs terabytes of it."""
    return [] if SANITIZERS else ["prlimit", f"--as={mib << 20}"]


def cap_running(process, mib=1024):
    if not SANITIZERS:
        run(*cap(mib), f"--pid={process.pid}")


def capped(*arguments, **options):
    return run(*cap(1024), program("kymo"), *arguments, **options)


def recorded(*arguments, **options):
    return Trace("trace", capped("record", "-o", "trace", *arguments, **options))


def capped_daemon(*options):
    daemon = Daemon(*options)
    cap_running(daemon.process, 256)
    return daemon


def numbered(form, times):
    return [form.format(number) for number in range(times)]


def batch(packets):
    return pb((1, pb((50, zlib.compress(packets, 9)))))


def ptrace(request, tid, data=0):
    if ctypes.CDLL(None, use_errno=True).ptrace(request, tid, None, ctypes.c_void_p(data)):
        raise OSError(ctypes.get_errno(), f"ptrace request {request:#x}")


def wait_until_idle(process):
    wait_until(lambda: thread_states(process.pid) <= {"S", "t"}, "kymo to be idle")


@contextlib.contextmanager
def loop_held(process):
    """Stops kymo's loop between two events, where it holds no lock. Its other threads go on."""
    def stop_if_idle():
        ptrace(SEIZE, process.pid)
        ptrace(INTERRUPT, process.pid)
        os.waitpid(process.pid, 0)
        call = Path(f"/proc/{process.pid}/syscall").read_text().split()[0]
        return call in EPOLL_CALLS[platform.machine()] or ptrace(DETACH, process.pid)

    wait_until(stop_if_idle, "kymo's loop to be idle")
    try:
        yield
        wait_until_idle(process)
    finally:
        ptrace(DETACH, process.pid)


@contextlib.contextmanager
def new_thread_held(process, cause):
    """Calls `cause`, and keeps the next thread that kymo's loop makes from starting."""
    ptrace(SEIZE, process.pid, TRACE_CLONE)
    tid = ctypes.c_ulong()
    try:
        cause()
        wait_until(lambda: os.waitpid(process.pid, os.WNOHANG)[0], "a new thread")
        ptrace(GET_EVENT, process.pid, ctypes.addressof(tid))
    finally:
        ptrace(DETACH, process.pid)
    os.waitpid(tid.value, WAIT_FOR_THREADS)
    try:
        yield
    finally:
        ptrace(DETACH, tid.value)
