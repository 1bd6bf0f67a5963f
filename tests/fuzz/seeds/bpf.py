"""Each kind of record, in the steps of fuzz_bpf.c."""

import struct

from report_support import MS, START, message
from seeds.spans import step

RUNS = 1500
MAX_LENGTH = 2048
EVENT, WAIT, FLUSH, WATCH, RESUME = range(1, 6)
CURRENT, SWITCH, PREEMPTION, WAKING, BY_HARDIRQ = range(1, 6)
WOKEN, BLOCKING, RESUMED, GONE = range(4)
PLACE = [(1, 0x1000), (2, 0x7000), (3, 0x7000), (4, struct.pack("<2q", -4096, -8192))]


def event(cpu, kind, time_ms, tid, detail=0, repeats=0):
    return step(EVENT, cpu, kind, START + time_ms * MS, tid, b"run", 121, detail, repeats)


def wait(kind, tid, woken_ms=0):
    return step(WAIT, kind, 100, tid, 102, START + MS, woken_ms and START + woken_ms * MS,
                PLACE, PLACE, struct.pack("<4Q", 0x7010, 0x1100, 0, 0x1200))


SCENES = [
    [event(0, CURRENT, 0, 0), event(0, SWITCH, 1, 100), event(0, WAKING, 5, 101, 1),
     event(0, SWITCH, 9, 0, 2), event(1, PREEMPTION, 9, 101), event(1, BY_HARDIRQ, 20, 100),
     step(FLUSH, 0), step(EVENT, 1, CURRENT, 3, 102, b"sixteen bytes \xff\x1b", 0, 1, 0),
     event(1, SWITCH, 300, 100, 0x402, repeats=200), step(FLUSH, 1)],
    [wait(BLOCKING, 100), wait(WOKEN, 100, 9), wait(RESUMED, 100), step(FLUSH, 0),
     wait(BLOCKING, 101), wait(GONE, 101), wait(WOKEN, 103, 300), step(FLUSH, 1)],
]


def seeds():
    for scene in SCENES:
        for is_watching, has_resume in (0, 0), (0, 1), (1, 1):
            yield message((WATCH, is_watching), (RESUME, has_resume), *scene)
