"""Good text for each parser, in the order of fuzz_text.c."""

from export_support import HOSTILE

RUNS = 20000
MAX_LENGTH = 1024
WORDS = ["18446744073709551615", "9223372036854775808", "1e308", "nan", "inf", " (deleted)"]
TEXTS = [
    [b"1.5 GiB", b"50ms", b"999"],
    [HOSTILE],
    [b"memory=12.5%", b"slow=a:b:1ms", b"runnable=1s", b"blocked=io:2s", b"event=irq/*", b"oom"],
    [b"@irq,sched/*,sched:sched_switch,softirq_entry"],
    [b"cycles:u,LLC-load-misses,r1a8,page-faults:k", b"sched:sched_switch"],
    [b"7 (a) b) S 1 " + b"4 " * 48, b"Tgid:\t7\nUid:\t1\t1\nNSpid:\t8\t2\n"],
    [b"MemTotal: 9 kB\nSwapFree: 1 kB\n", b"pgfault 3\n", b"cpu  1 2 3 4 5 6 7 8\ncpu0 1 2 3 4\n",
     b"some avg10=0.00 total=5\nfull total=1\n", b"   8 0 sda 1 2 3 4 5 6 7 8 9 10 11\n", b"0-3,8"],
    [b"field: local_t commit;\toffset:8;\tsize:8;\nfield: char data;\toffset:16;\tsize:4080;\n",
     b'{ 0x01, "S" }, { 2, "D" }, { 32, "x" }'],
    [b"1000-5000 r-xp 00000000 08:01 7   /a b\n2000-3000 r-xp 00001000 00:00 0 \n"],
    [b"ffffffff81000000 T _text\nffffffff80000100 t read\t[ext4]\n", b"_ZN3app3runIiEEvT_@plt",
     b"_RNvC3app4main", b"_ZN3app4main17h0123456789abcdefE"],
    [b") R 1 (\n", b"kworker/0:1-a b"],
]


def seeds():
    for choice, texts in enumerate(TEXTS):
        for text in texts:
            yield bytes([choice]) + text
