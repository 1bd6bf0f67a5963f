"""Chunks that are whole, cut, patched, scraped, dropped and abandoned."""

from perfetto_mock import (BEGIN, COMPLETE, CONTINUES_IN_NEXT, CONTINUES_PREVIOUS, DROP_MARKER, END,
                           NEEDS_PATCHES, WRITING, pb)

RUNS = 4000
MAX_LENGTH = 4096
WORDS = [DROP_MARKER, "slow"]
SCRAPE, ADD_WRITER, REMOVE_WRITER = pb((4, 10**9)), pb((5, 1)), pb((6, 1))
PID = 1 << 23
PROCESS, THREAD, SHARED = 1 << 60, 2 << 60, 5


def chunk(number, *fragments, state=COMPLETE, flags=0, writer=1):
    return pb((2, pb((1, number), (2, state), (3, number), (4, writer), (5, flags),
                     *((6, fragment) for fragment in fragments))))


def commit(page):
    return pb((3, pb((1, pb((1, page % 4), (2, 0), (3, 1))))))


def event(kind, delta, *more):
    return pb((8, delta), (13, 2), (11, pb((9, kind), *more)))


OPENING = (
    pb((13, 1), (59, pb((58, 64), (11, pb((11, THREAD))))),
       (6, pb((1, pb((1, 6), (2, 1000))), (1, pb((1, 64), (2, 1), (3, 1), (4, 1000)))))),
    pb((60, pb((1, SHARED), (5, PROCESS), (2, "shared")))),
    pb((60, pb((1, THREAD), (5, PROCESS), (4, pb((1, PID), (2, PID + 1)))))),
    pb((60, pb((1, PROCESS), (3, pb((1, PID))))), (12, pb((2, pb((1, 1), (2, "slow")))))))
SPANS = (event(BEGIN, 1, (10, 1)), event(BEGIN, 1, (23, "slow"), (11, SHARED), (31, SHARED)),
         event(END, 5000), event(END, 1, (11, SHARED)), event(END, 1, (11, SHARED)))


def seeds():
    yield chunk(0, *OPENING) + commit(0) + chunk(1, *SPANS) + commit(1) + REMOVE_WRITER
    yield (chunk(0, *OPENING[:2]) + commit(0) + chunk(1, *OPENING[2:], *SPANS[:2]) + commit(1)
           + SCRAPE)
    yield (ADD_WRITER + chunk(0, *OPENING, state=WRITING) + SCRAPE + chunk(0, *OPENING, *SPANS)
           + SCRAPE + commit(0) + chunk(1, SPANS[0], b"", state=WRITING))
    packet = SPANS[1]
    patch = pb((3, pb((2, pb((1, 1), (2, 1), (3, 0), (4, pb((1, 1), (2, packet[:4]))))))))
    yield (chunk(0, b"\0\0\0\0" + packet[4:6], flags=CONTINUES_IN_NEXT | NEEDS_PATCHES) + commit(0)
           + chunk(1, packet[6:], *SPANS, flags=CONTINUES_PREVIOUS) + commit(1) + patch)
    yield (chunk(0, b"....") + pb((1, pb((1, 16), (2, DROP_MARKER)))) + commit(0)
           + chunk(2, pb((42, 1)), pb((10, 7)), *OPENING) + commit(2)
           + chunk(3, *SPANS, writer=2) + pb((1, pb((1, 3 * 4096 + 3), (2, b"\x30")))) + commit(3))
