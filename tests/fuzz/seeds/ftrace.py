"""Pages that hold each event and each kind of entry, in the steps of fuzz_ftrace.c."""

import struct

from report_support import MS, START, message
from seeds.spans import step

RUNS = 2500
MAX_LENGTH = 4096
WORDS = ["pid", "comm", "size", "curr", "member", "prev_state", "next_comm", "prio", "dev", "id",
         "args", "function", "%ps", "%*d", "%%"]
PAGE, FLUSH, WATCH, FORMAT = 1, 2, 3, 4
PADDING, TIME_EXTEND, TIME_STAMP = 29, 30, 31


def entry(head, data, repeats=0):
    return step(5, head, data, repeats)


def record(event, layout, *values, flags=0, repeats=0):
    return entry(2 * MS << 5, struct.pack("<HBxi" + layout, event, flags, 100, *values), repeats)


def switch(previous, state, following, **options):
    return record(1, "16siiq16sii", b"run", previous, 120, state, b"run", following, 120, **options)


def waking(event, tid, **options):
    return record(event, "16siii", b"run", tid, 120, 1, **options)


def page(cpu, time, *entries, lost=0):
    return PAGE, [(1, cpu), (2, START + time), (3, lost), (4, 0), *entries]


SCENES = [
    [page(0, 0, switch(0, 0, 100), waking(3, 101), switch(100, 2, 101), waking(2, 100, flags=8)),
     page(1, MS, switch(0, 0, 102), switch(102, 0, 100, repeats=1)), step(FLUSH, 0),
     page(0, 300 * MS, switch(101, 16, 0), lost=3), step(FLUSH, 1)],
    [page(0, 0, record(4, "4xii4xq", 1, 1, 1 << 20, repeats=2), record(5, "i", 0),
          record(6, "q", 3), record(5, "i", 0), record(7, "iHH4s", 100, 16, 4, b"run"))],
    [page(2, 0, record(8, "I8s", 1 << 20, b"R"), record(9, "7q", *range(7)),
          record(10, "q", -4096), entry(TIME_EXTEND, b"\1\0\0\0"),
          entry(TIME_STAMP, struct.pack("<I", START + 10**9 >> 27)),
          entry(1 << 5 | PADDING, struct.pack("<II", 8, 0)),
          record(11, "bxhHHHHq120s", -1, 2, 28, 6, 8, 4, -8192, b"text"), entry(PADDING, b""))],
]


def seeds():
    for scene in SCENES:
        for is_watching in 0, 1:
            yield message((WATCH, is_watching), *scene)
    for scene, event, name in ((0, 0, "prev_state"), (0, 1, "comm"), (1, 3, "size"), (1, 6, "pid"),
                               (2, 7, "dev"), (2, 8, "args"), (2, 10, "list")):
        change = [(1, event), (2, "%d "), step(5, 0, name, 0, 8, 4, 1)]
        yield message((WATCH, 1), (FORMAT, change), *SCENES[scene])
