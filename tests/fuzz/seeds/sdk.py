"""Calls to libkymo between a recorder's writes, in the steps of fuzz_sdk.c."""

import struct

from report_support import message
from seeds.spans import PAGES, step

RUNS = 200
MAX_LENGTH = 1024
POKE, FILL, CALL, THREAD, RECORDING = range(1, 6)
RECORDER, CATEGORIES, SITES_USED, DRAINS = 24, 32, 1056, 1064
CALLS = [step(CALL, which, "name", 1, 0) for which in (1, 2, 3, 8 + 32, 9, 10, 11, 12, 13)]
LARGE = step(CALL, 1 + 17 * 16, "x", 130, 5000)


def seeds():
    for before in ([], [step(POKE, CATEGORIES, "-na*,name,,other")],
                   [step(POKE, CATEGORIES, "other")],
                   [step(POKE, SITES_USED, struct.pack("<I", (PAGES - 4096) // 8 - 4))],
                   [step(FILL, 0, 1024, 0x10000003)], [step(FILL, 1, 1024, 0x50000002), LARGE],
                   [step(POKE, RECORDER, bytes(4)), LARGE],
                   [(THREAD, CALLS), (THREAD, CALLS), step(RECORDING, 3)]):
        yield message(*before, *CALLS, step(POKE, PAGES + 32, b"\xff" * 8),
                      step(POKE, DRAINS, b"\1"), step(FILL, 0, 1, 0), step(RECORDING, 5), *CALLS)
