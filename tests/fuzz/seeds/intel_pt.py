"""A small program, and Intel PT packets of its runs, for the seeds of perf_data.py."""

from seeds.elf import LOAD, function, library, sections

PROGRAM = library("".join([
    function("main", "0: call 1f; jz 0b; call *%rax; syscall; call other@plt; jmp 0b"),
    function("leaf", "1: jz 2f; call 1b; 2: ret"),
    function("tail", "jmp 1b"),
    function("forever", "3: jmp 3b"),
    function("bottomless", "4: call 4b")]))
MAIN = LOAD + sections(PROGRAM)[".text"][2]
AFTER_SYSCALL, LEAF, TAIL = MAIN + 11, MAIN + 18, MAIN + 26
TIP, ENABLED, FUP = 0x0d, 0x11, 0x1d
DISABLED, OVERFLOW, CYCLES = b"\1", b"\2\xf3", b"\xf3"


def ip(kind, address):
    return bytes([kind | 3 << 5]) + address.to_bytes(6, "little")


def taken(bits):
    return bytes([int(f"1{bits}0", 2)])


def sync(ticks, address):
    times = [b"\x19" + ticks.to_bytes(7, "little"), b"\2\x73" + bytes(5), b"\2\3\x14\0"]
    return [b"\2\x82" * 8, *times * bool(ticks), b"\x99\1", ip(FUP, address), b"\2\x23"]


def run(ticks):
    return [(2, packet) for packet in [
        *sync(ticks, MAIN), taken("011"), CYCLES, taken("10"), b"\x59\1", ip(TIP, TAIL),
        taken("11"), DISABLED, ip(ENABLED, AFTER_SYSCALL), ip(TIP, LEAF), CYCLES, taken("11"),
        taken("1"), *sync(ticks and ticks + 900, LEAF + 7), ip(TIP, MAIN + 5), taken("1")]]


def interrupted(ticks):
    return [(2, packet) for packet in [
        *sync(ticks, LEAF), taken("00"), ip(FUP, LEAF), ip(TIP, TAIL), taken("1"), OVERFLOW,
        ip(FUP, MAIN), taken("1"), b"\x99\x21", ip(FUP, LEAF + 7), ip(TIP, 0x900000), taken("1"),
        *sync(ticks and ticks + 900, MAIN), taken("11"), ip(FUP, MAIN + 5), DISABLED]]


def endless():
    """Enters the two functions that run on with no packet, again and again."""
    return [(2, packet) for address in [TAIL + 2, TAIL + 4] * 2
            for packet in [*sync(0, address), taken("1")]]
