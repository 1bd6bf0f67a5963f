"""Recordings in both of perf's formats, as the fields of support/perf_records.h."""

import struct

from report_support import MS, START, message
from seeds import intel_pt, perf_ring
from seeds.elf import BUILD_ID
from seeds.perf_ring import (BYTES, CODE, COMPRESSED, COUNTED, KERNEL_TEXT, MMAP, RECORD, SAMPLE,
                             USER, WORD, fields, ids, life, other, record, switches, text,
                             user_stack)

RUNS = 1000
MAX_LENGTH = 8192
FILES = {**perf_ring.FILES, "sys/kernel/notes": BUILD_ID, "pt": intel_pt.PROGRAM}
ATTR, TRACING_DATA, LISTED_BUILD, FINISHED_ROUND, EVENT_UPDATE, FEATURE = 64, 66, 67, 68, 78, 80
IP, TID, TIME, READ, CHAIN, ID, CPU, PERIOD = 1, 2, 4, 16, 32, 64, 128, 256
RAW, BRANCHES, REGISTERS, STACK, IDENTIFIER = 1 << 10, 1 << 11, 1 << 12, 1 << 13, 1 << 16
AUX_WRITTEN, ITRACE_START, AUXTRACE_INFO, PT_TYPE = 11, 12, 70, 8
AUX, IS_BARE, PIECE_SIZE, MIN_DURATION = 8, 9, 10, 11
COMMON = IP | TID | TIME | CPU | IDENTIFIER


def attr(sample_type, read_format=0, kind=1, config=0):
    flags = 1 << 10 | 1 << 18 | 1 << 26  # freq, sample_id_all, context_switch
    return [96 << 32 | kind, config, 1000, sample_type, read_format, flags, *[0] * 4, 0xff01ff, 48]


def counted(words):
    return struct.pack("<I", len(text(words))) + text(words)


def listed_build(path):
    return record(LISTED_BUILD, struct.pack("<i20sI", -1, BUILD_ID, len(BUILD_ID)), path + b"\0",
                  misc=1 << 15)


def size(parts):
    """Of what these fields become."""
    total = 0
    for number, value in parts:
        if number in (COUNTED, RECORD):
            total += 8 + size(value) + (-size(value) % 8 if number == RECORD else 0)
        else:
            total += {WORD: 8, BYTES: number == BYTES and len(value)}.get(number, 0)
    return total


EVENTS = [attr(COMMON | PERIOD | CHAIN | REGISTERS | STACK),
          attr(COMMON | READ | RAW | BRANCHES, read_format=1 | 4 | 8, kind=2)]
FEATURES = {2: [listed_build(b"[kernel.kallsyms]"), listed_build(b"/gone")],
            3: fields(counted(b"host")), 4: fields(counted(b"6.1.0")),
            6: fields(counted(b"x86_64")),
            12: fields(8 << 32 | 1, 0, b"\1\0\0\0", counted(b"cpu-clock"), 1)}
RECORDS = [
    other(MMAP, 0, 0, 2**32 - 1, KERNEL_TEXT, 0x1000, KERNEL_TEXT,
          text(b"[kernel.kallsyms]_text"), more=[0]),
    *life(more=[1]), record(FINISHED_ROUND), *switches(more=[1]),
    record(SAMPLE, 1, CODE + 4, ids(100, 100), START + 5 * MS, 0, 1000, 2, USER, CODE + 4,
           *user_stack(CODE + 4), misc=2),
    record(SAMPLE, 2, KERNEL_TEXT + 0x104, ids(101, 101), START + 6 * MS, 1, 2, 9, 5, 1, 6, 2,
           b"\4\0\0\0data", 1, CODE, CODE + 4, 0, misc=1),
    record(FINISHED_ROUND), record(EVENT_UPDATE, 2, 2, text(b"named")),
    record(TRACING_DATA, 8), (WORD, 0)]


def as_pipe(records, events=EVENTS):
    return message(*fields(b"PERFILE2", 16),
                   *(record(ATTR, *event, number) for number, event in enumerate(events, 1)),
                   *(record(FEATURE, number, *parts) for number, parts in FEATURES.items()),
                   *records)


def as_file(records):
    table = 104 + 8 * len(EVENTS)
    data = table + 112 * len(EVENTS)
    offset, places = data + size(records) + 16 * len(FEATURES), []
    for parts in FEATURES.values():
        places += [offset, size(parts)]
        offset += size(parts)
    return message(
        *fields(b"PERFILE2", 104, 112, table, data - table, data, size(records), 0, 0,
                sum(1 << number for number in FEATURES), 0, 0, 0, 1, 2),
        *(field for i, event in enumerate(EVENTS) for field in fields(*event, 104 + 8 * i, 8)),
        *records, *fields(*places), *(part for parts in FEATURES.values() for part in parts))


def with_pt(is_per_cpu, is_snapshot, has_times):
    settings = [1, PT_TYPE, 1, 1, START, has_times, 1 << 10, 1 << 11, 2, is_snapshot, is_per_cpu,
                1 << 9, 15 << 14, 2, 1, 2, 20, 0]
    first, second = intel_pt.run(4 * MS * 2), intel_pt.interrupted(9 * MS * 2)
    length = sum(len(packets) for _, packets in first)
    records = [record(AUXTRACE_INFO, *settings),
               record(FEATURE, 9, counted(b"GenuineIntel,6,85,4")),
               *life(b"/pt", more=[1]), other(ITRACE_START, 3 * MS, 100, ids(100, 100), more=[1]),
               *switches(more=[1]), other(AUX_WRITTEN, 9 * MS, 100, 0, length, 1, more=[1]),
               (AUX, fields(0, 0, ids(0, 100), 0, *first)),
               (AUX, fields(length, 0, ids(0, 100), 0, *first * is_snapshot, *second)),
               (AUX, fields(0, 0, ids(1, 101), 1, *intel_pt.run(21 * MS * 2)))]
    return as_pipe(records, [attr(COMMON, kind=PT_TYPE, config=0xe603)]) + message((PIECE_SIZE, 32))


def seeds():
    for options in (1, 0, 1), (0, 0, 1), (1, 1, 1), (0, 0, 0):
        yield with_pt(*options)
    yield message((IS_BARE, 1), *intel_pt.endless())
    for ticks in 0, MS:
        yield message((IS_BARE, 1), (PIECE_SIZE, 16), (MIN_DURATION, 1), *intel_pt.run(ticks),
                      *intel_pt.interrupted(2 * ticks))
    yield as_file(RECORDS)
    yield as_pipe(RECORDS)
    yield as_pipe([listed_build(b"/app"), (COMPRESSED, RECORDS)])
    yield as_pipe([record(SAMPLE, CODE, ids(100, 100), 1)], [attr(IP | TID | ID)] * 2)
    yield as_pipe([record(14, ids(100, 100), START + i, misc=i % 2 << 13) for i in range(3)],
                  [attr(TID | TIME)])
