"""A family of processes in a cgroup with limits, in the steps of fuzz_procs.c."""

from report_support import MS, START, message
from seeds.spans import step

RUNS = 1500
MAX_LENGTH = 4096
MESSAGE, TEXT, FLUSH, OVERFLOW, WATCH, MACHINE = range(1, 7)
FORK, EXEC, USER, NAME, CRASH, EXIT = 1, 2, 4, 0x200, 0x40000000, 0x80000000
FILES = {"proc/100/task/100/x": b"", "proc/100/task/101/x": b"", "proc/102/task/102/x": b"",
         "c g/a/b/x": b""}
WORDS = ["18446744073709551615", "-1", ") ", "/..", "\\040", "kworker/", "\nNSpid:\t"]


def event(kind, time_ms, *words, name=b""):
    return MESSAGE, [(1, kind), (2, START + time_ms * MS), (3, name), (4, 0), (5, 0),
                     *((6, word) for word in words)]


def stat(name, parent):
    return b"7 (%s) S %d 0 0 0 0 0 " % (name, parent) + b"9 " * 43


TEXTS = [step(TEXT, number, text, 0) for number, text in enumerate([
    stat(b"a) R 1\n\xff", 0), b"Name:\ta\nTgid:\t100\nUid:\t1\nNSpid:\t100\t1\nRssFile:\t4 kB\n",
    b"90 20 10", b"run\0--fast\0", b"5 6 7", b"1:cpu:/\n0::/a/b\n",
    b"1 2 0:3 / /c\\040g rw - cgroup2 none rw\n", b"1000 100000", b"4096", b"100",
    b"usage_usec 1\nnr_throttled 2\nthrottled_usec 3\n", b"MemTotal: 9 kB\n",
    b"   8 0 sda 1 2 3 4 5 6 7 8 9 10 11\n"])]
SCENES = [
    [event(FORK, 1, 100, 100, 101, 100), event(FORK, 2, 100, 100, 102, 102),
     event(EXEC, 3, 102, 102), event(NAME, 4, 101, 100, name=b"\x1b[2J\xffsixteen bytes"),
     event(USER, 5, 102, 102, 1000), step(FLUSH, 0), event(CRASH, 299, 102, 102),
     event(EXIT, 300, 102, 102, 11),
     event(FORK, 301, 101, 100, 102, 102), event(EXIT, 302, 101, 100, 0), step(FLUSH, 1)],
    [step(TEXT, 0, stat(b"kworker/0:1-events", 100), 102), (OVERFLOW, 1), step(FLUSH, 0),
     step(TEXT, 2, b"99 30 10", 0), event(EXEC, 400, 100, 100), step(FLUSH, 0)],
]


def seeds():
    for scene in SCENES:
        for is_watching in 0, 1:
            yield message((WATCH, is_watching), (MACHINE, 0), *TEXTS, step(FLUSH, 0), *scene)
