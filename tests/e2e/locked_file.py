"""Holds the kernel's lock on a memfd, as a write from a page of a silent FUSE server would."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import platform
import struct
import threading

from harness import need_root

USERFAULTFD = {"x86_64": 323, "aarch64": 282}
UFFDIO_API, UFFDIO_REGISTER = 0xC018AA3F, 0xC020AA00


@contextlib.contextmanager
def locked(fd, offset):
    """It writes a zero at `offset` as it lets go."""
    need_root()
    faults = ctypes.CDLL(None).syscall(USERFAULTFD[platform.machine()], os.O_CLOEXEC)
    fcntl.ioctl(faults, UFFDIO_API, struct.pack("QQQ", 0xAA, 0, 0))
    page = mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(page))
    fcntl.ioctl(faults, UFFDIO_REGISTER, struct.pack("QQQQ", address, len(page), 1, 0))
    writer = threading.Thread(target=os.pwrite, args=(fd, memoryview(page)[:1], offset))
    writer.start()
    try:
        os.read(faults, 32)
        yield
    finally:
        os.close(faults)
        writer.join()
