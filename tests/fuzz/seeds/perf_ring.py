"""The kernel's records of a program that runs, forks and ends, in the steps of fuzz_perf_ring.c."""

import struct

from report_support import MS, START, message
from seeds.elf import BUILD_ID, LOAD, STACK, library, sections

RUNS = 2000
MAX_LENGTH = 4096
PROGRAM = library()
FILES = {"app": PROGRAM, "proc/kallsyms": b"ffffffff81000000 T _text\nffffffff81000100 t read\n",
         "proc/100/maps": b"30000-31000 r-xp 00000000 08:01 7 /app\n"}
CODE = LOAD + sections(PROGRAM)[".text"][2]
WORD, BYTES, COUNTED, RECORD, COMPRESSED, TYPE, MISC = range(1, 8)
MMAP, LOST, COMM, EXIT, THROTTLE, FORK, SAMPLE, MMAP2 = 1, 2, 3, 4, 5, 7, 9, 10
LOST_SAMPLES, SWITCH, SWITCH_CPU_WIDE = 13, 14, 15
KERNEL, USER = 2**64 - 128, 2**64 - 512
KERNEL_TEXT = 0xffffffff81000000
FLUSH, PAUSE, WATCH = 7, 8, 9


def fields(*values):
    """Numbers become words, and pairs stay fields."""
    return [(WORD, value) if isinstance(value, int) else (BYTES, value) if isinstance(value, bytes)
            else value for value in values]


def record(kind, *values, misc=0):
    return RECORD, [(TYPE, kind), (MISC, misc), *fields(*values)]


def text(words):
    return words + bytes(8 - len(words) % 8)


def ids(pid, tid):
    return tid << 32 | pid


def user_stack(pc):
    registers = [0] * 6 + [STACK + 16, STACK, pc] + [0] * 8
    return [2, *registers, (COUNTED, fields(CODE + 9, 0, STACK + 32, CODE + 9, 0, CODE + 16)), 48]


def sample(time, pid, pc):
    return record(SAMPLE, pc, ids(pid, pid), START + time, 0,
                  5, KERNEL, KERNEL_TEXT + 0x104, USER, pc, CODE + 9, *user_stack(pc), misc=1)


def other(kind, time, pid, *values, misc=0, cpu=0, more=()):
    return record(kind, *values, ids(pid, pid), START + time, cpu, *more, misc=misc)


def life(path=b"/app", **options):
    identity = struct.pack("<I20s", len(BUILD_ID), BUILD_ID)
    return [
        other(COMM, 1 * MS, 100, ids(100, 100), text(b"run"), misc=1 << 13, **options),
        other(MMAP2, 2 * MS, 100, ids(100, 100), LOAD, 0x1000, 0, identity, 5, text(path),
              misc=1 << 14 | 2, **options),
        other(MMAP2, 2 * MS, 100, ids(100, 100), 1 << 40, 0x2000, 0, 0, 0, 0, 5, text(b"[vdso]"),
              **options),
        other(MMAP, 2 * MS, 100, ids(100, 100), LOAD + 0x800, 0x100, 0, text(b"//anon"), **options),
        other(MMAP, 2 * MS, 100, ids(100, 100), 2 * LOAD, 0x100, 0, text(b"/gone"), **options),
        other(FORK, 3 * MS, 100, ids(101, 100), ids(101, 100), START + 3 * MS, **options),
        other(EXIT, 90 * MS, 101, ids(101, 100), ids(101, 100), START + 90 * MS, **options)]


def switches(**options):
    out, preempted = 1 << 13, 3 << 13
    return [other(SWITCH, 4 * MS, 100, **options),
            other(SWITCH, 9 * MS, 100, misc=preempted, **options),
            other(SWITCH, 9 * MS + 5, 101, **options),
            other(LOST, 10 * MS, 101, 1, 3, **options),
            other(SWITCH_CPU_WIDE, 20 * MS, 101, ids(100, 100), misc=out, cpu=1, **options),
            other(SWITCH_CPU_WIDE, 21 * MS, 100, ids(101, 101), cpu=1, **options)]


def seeds():
    for is_watching in 0, 1:
        yield message((WATCH, is_watching), (3, life()),
                      (1, [sample(5 * MS, 100, CODE + 4), sample(6 * MS, 101, 2 * LOAD)]),
                      (FLUSH, 1), (PAUSE, START + 301 * MS + 1), (PAUSE, START + 302 * MS),
                      (2, [sample(300 * MS, 100, LOAD + 0x804), other(THROTTLE, MS, 100, 0, 0, 0),
                           other(LOST, MS, 100, 1, 5), other(LOST_SAMPLES, MS, 100, 5)]))
        yield message((WATCH, is_watching), (5, life()), (6, switches()), (FLUSH, 0))
