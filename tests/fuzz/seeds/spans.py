"""Programs that keep to the protocol, in the steps of fuzz_spans.c."""

import struct

from report_support import START, message

RUNS = 2500
MAX_LENGTH = 4096
POKE, SITE, CHUNK, RECORD, RELEASE, DRAIN, WATCH = range(1, 8)
NOTE, BEGIN, END, INSTANT, COUNTER, ASYNC_BEGIN, ASYNC_END, HIDDEN = range(8)
INT, UINT, DOUBLE, STRING, NAME, FLOW, FLOW_END, ID = range(1, 9)
BASE, THREAD, EXIT, TRIGGER, PAUSE, RESUME = range(1, 7)
PAGES = 4 << 20


def step(kind, *values):
    return kind, list(enumerate(values, 1))


def text(words):
    return struct.pack("<H", len(words)) + words


def description(name, *types):
    return text(b"app") + text(name) + bytes([len(types)]) + b"".join(
        bytes([kind]) + text(b"arg") for kind in types)


def word(number):
    return struct.pack("<Q", number)


def thread(note, tid):
    return [step(RECORD, NOTE, BASE, 0, word(START + 10**6)),
            step(RECORD, NOTE, note, 1, struct.pack("<q16s", tid, b"worker"))]


def record(kind, site=0, ticks=10, payload=b"", repeats=0):
    return step(RECORD, kind, site, ticks, payload, repeats)


SITES = [step(SITE, 1, description(b"run")),
         step(SITE, 20, description(b"args", INT, UINT, DOUBLE, STRING, FLOW, FLOW_END)),
         step(SITE, 40, description(b"depth", DOUBLE)), step(SITE, 60, description(b"run", ID)),
         step(SITE, 80, description(b"named", NAME))]
SCENES = [
    [record(BEGIN, 1), record(BEGIN, 20, 20, word(1) * 3 + text(b"\xff") + word(9) * 2),
     record(HIDDEN), step(DRAIN, 0), record(END, 0, 5 * 10**6, repeats=2)],
    [record(COUNTER, 40, 5, word(1 << 62), 1), record(INSTANT, 80, 6, text(b"made up"), 1),
     record(INSTANT, 0, 7, description(b"inline", STRING) + text(b"x")),
     record(NOTE, TRIGGER, 8, text(b"why")), record(NOTE, PAUSE), record(NOTE, RESUME)],
    [record(ASYNC_END, 60, 4, word(2)), record(ASYNC_BEGIN, 60, 5, word(1)), step(DRAIN, 1),
     record(ASYNC_BEGIN, 60, 3, word(2)), record(ASYNC_END, 60, 10**8, word(1)),
     record(ASYNC_BEGIN, 60, 5, word(3)), *[step(DRAIN, 0)] * 13],
    [record(BEGIN, 1, repeats=3), step(RELEASE, 2, 0), step(DRAIN, 1), step(CHUNK, 1, 1, 0, 1, 2),
     record(END, repeats=2), step(DRAIN, 0), record(END), record(BEGIN, 1), step(DRAIN, 1),
     *thread(EXIT, 101), *thread(THREAD, 100), record(BEGIN, 1), step(RELEASE, 0, 1)],
    [step(CHUNK, 2, 1, 1, 0, 0), *thread(THREAD, 102), record(BEGIN, 1, repeats=520),
     step(DRAIN, 0), record(END, repeats=100)],
    [step(POKE, PAGES + 8, word(3)), step(POKE, 1072, word(5)), step(POKE, PAGES, b"\3\0\0\x50")],
]


def seeds():
    for scene in SCENES:
        for is_watching in 0, 1:
            yield message((WATCH, is_watching), *SITES, step(CHUNK, 0, 5, 0, 0, 0),
                          *thread(THREAD, 101), *scene)
