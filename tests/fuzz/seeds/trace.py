"""Made-up traces that hold, between them, every kind of packet that the reader knows."""

import struct

from export_support import HOSTILE
from report_support import (DEAD, INSTANT, MS, RUNNABLE, START, UNINTERRUPTIBLE, MadeTrace,
                            deflated, packet, varint)

RUNS = 1500
MAX_LENGTH = 8192
WORDS = ["<img", "memory", "oom", "span", "stall", "cgroup", "loss", "kymo.process", "kymo.wait",
         "kymo.reclaim", "[kernel.kallsyms]", " [k]", "callstack", "waker_callstack", "mem.rss",
         "try_to_free_pages", "kswapd"]


def two_threads():
    made = MadeTrace()
    made.thread(100, "run")
    made.thread(101, HOSTILE, pid=100)
    made.thread(102, "other")
    return made


def scheduling():
    made = two_threads()
    made.switch(1, 0, 100)
    made.switch(2, 1, 102)
    for at, length in (MS, MS), (3 * MS, MS), (5 * MS, 90 * MS):
        made.span(100, "run", at, at + length, rows=3)
    made.sample(6 * MS, 100, "main", "run")
    made.switch(7 * MS, 0, 101, UNINTERRUPTIBLE)
    made.wait(100, 7 * MS, 20 * MS, stack="io_schedule [k]\nread\nmain", waker_tid=102,
              waker_stack="write\nmain")
    made.sample(8 * MS, 102, "main", HOSTILE)
    made.wake(20 * MS, 1, 100)
    made.switch(30 * MS, 0, 100, DEAD)
    made.note(1, "cgroup", 102, path="/a")
    made.note(1, "cgroup", 100, path="/a")
    throttled = made.track("cgroup.cpu.throttled_ns", made.track("/a"), counter=True)
    made.count(MS, throttled, 0)
    made.count(50 * MS, throttled, 9 * MS)
    made.span(made.track("reclaim", 100), "direct reclaim", 35 * MS, 36 * MS, "kymo.reclaim")
    made.switch(40 * MS, 0, 102, RUNNABLE)
    made.switch(50 * MS, 1, 100)
    made.span(made.track("life", 100), "run", 1, 96 * MS, "kymo.process", exit_code=1)
    made.span(102, "unfinished", 60 * MS, None)
    made.wait(102, 70 * MS, None, stack="futex_wait [k]\nmain")
    made.note(96 * MS, "trigger", name="span", subject="run", pid=100, tid=100, suppressed=2)
    return made


def memory():
    made = two_threads()
    made.note(0, "recording", version="1", host=HOSTILE, target="run", target_pid=100,
              **{"label.k": "v"})
    made.note(1, "cgroup", 100, path="/a", age_s=60)
    made.switch(1, 0, 100)
    for step in range(1, 4):
        made.memory(step * MS, 100, 9000 * step)
        made.add(step * MS, (7, [(1, [(1, 1), (2, 9000)]), (1, [(1, 3), (2, 900 // step)])]))
        for name, parent in [(HOSTILE, 100), ("cpu.time_ns", 101), ("cpu.runnable_ns", 101),
                             ("last hour: RSS of run", 0)]:
            made.count(step * MS, made.track(name, parent, counter=True), step * MS)
    for time, field in enumerate([46, 47, 99, 103, 607, 608], 4):
        made.kernel(time * MS, 0, field, [])
    made.kernel(10 * MS, 0, 313, [(1, 1), (2, 4096), (3, 1), (4, 7)])
    made.kernel(11 * MS, 0, 334, [(1, 100)])
    made.note(12 * MS, "trigger", name="memory", detail=HOSTILE)
    made.note(13 * MS, "loss", source="sched", events=5)
    made.note(14 * MS, "source", source="sched", events=5, lost=5, from_ns=START)
    return made


def kernel():
    made = two_threads()
    made.add(0, (69, [(2, 1)]))
    made.add(0, (34, [(8, 1)]))
    made.add(0, (2, [(2, [(1, 103), (2, "worker"), (3, 100)])]))
    times = varint(START + 5) + bytes([100, 100])
    made.add(0, (1, [(1, 1), (3, 1), (4, [
        (5, "a"), (5, "b"), (1, times), (2, b"\1\0\2"), (3, b"def"), (4, b"xxx"), (6, b"\0\1\0"),
        (7, times), (8, b"efd"), (9, b"\0\0\0"), (10, b"xxx"), (11, b"\1\0\1"),
        (12, b"\0\10\0")])]))
    made.switch(1, 0, 100)
    made.kernel(MS, 0, 235, [(1, 104), (2, "child"), (3, 0x10000)])
    made.kernel(2 * MS, 0, 236, [(1, 104), (3, "renamed")])
    made.kernel(3 * MS, 0, 327, [(1, "event"), (2, [(1, "a"), (4, 1)]), (2, [(1, "b"), (3, "x")])])
    for time, line in enumerate(["B|100|run", "I|100|i", "C|100|c|4", "S|100|s|1", "F|100|s|1",
                                 "E|100"], 4):
        made.kernel(time * MS, 0, 3, [(2, line + "\n")])
    made.add(11 * MS, (46, [(1, "late")]))
    return made


def interned():
    made = two_threads()
    strings = [(table, [(1, 1), (2, "run")]) for table in (1, 2, 3, 5, 16, 17, 29)]
    made.packets += [
        packet((10, 3), (13, 1), (59, [(58, 64), (11, [(11, 100)])]),
               (6, [(1, [(1, 6), (2, START)]), (1, [(1, 3), (2, 5)]),
                    (1, [(1, 64), (2, 0), (3, 1), (4, 1000)])]),
               (12, [*strings, (19, [(1, 1), (2, 1), (7, 1)]), (6, [(1, 1), (3, 1), (4, 16)]),
                     (7, [(1, 1), (2, b"\1\1")])])),
        packet((10, 3), (13, 2), (8, 5), (11, [
            (9, 1), (10, 1), (3, 1), (56, 1), (47, 9), (4, [(1, 1), (17, 1)]),
            (4, [(10, "callstack"), (3, 1)]), (4, [(10, "b"), (2, 1)]), (4, [(10, "p"), (7, 1)]),
            (4, b"\x52\1d\x29" + struct.pack("<d", 0.5))])),
        packet((10, 3), (8, 5), (11, [(9, 2), (48, 9)])),
        packet((10, 3), (8, 5), (11, [(23, "old"), (6, [(2, ord("X")), (3, 7)])])),
        packet((10, 3), (8, 90_000), (58, 3), (66, [(1, 0), (2, 100), (3, 100), (4, 1)])),
        packet((10, 1), (60, [(1, 8), (3, [(1, 100), (6, "run")])])),
        packet((10, 1), (60, [(1, 9), (5, 8), (2, "sum"), (8, [(4, 2), (5, 1)])])),
        packet((10, 3), (8, 5), (11, b"\x48\4\x58\x09\xe1\2" + struct.pack("<d", 1.5))),
        packet((10, 1), (9900, START + 1)),
        packet((10, 3), (42, 1))]
    made.span(made.track("async", 8), "run", MS, 2 * MS)
    made.event(3 * MS, 101, INSTANT, HOSTILE)
    return made


def seeds():
    for make in scheduling, memory, kernel, interned:
        packets = b"".join(make().packets)
        for use in range(11):
            for query in 0, 0xf0:
                yield packet((10, use | query)) + packets
    yield deflated(packets)
