"""Small libraries, assembled here, and samples of their stacks, in the fields of fuzz_elf.c."""

import lzma
import struct
import subprocess
import tempfile
from pathlib import Path

from report_support import message
from seeds.spans import step

RUNS = 4000
MAX_LENGTH = 8192
WORDS = [".eh_frame", ".eh_frame_hdr", ".debug_frame", ".plt.sec", ".iplt", "_ZN", "_RNv", "@plt"]
SECTION, POKE, SAMPLE, IS_ARM, PERF_MAP = range(1, 6)
LOAD, JIT, STACK = 0x10000, 0x20000, 0x7000
BUILD_ID = bytes(range(1, 9))


def function(name, body):
    return f".globl {name}; .type {name}, %function\n{name}: {body}\n.size {name}, . - {name}\n"


def described(name, body):
    return function(name, f".cfi_startproc; {body}; .cfi_endproc")


X86 = "".join([
    described("_ZN3app3runIiEEvT_", "push %rbp; .cfi_def_cfa_offset 16; .cfi_offset 6, -16;"
              "mov %rsp, %rbp; .cfi_def_cfa_register 6; call other@plt; leave; ret"),
    described("_RNvC3app4main", ".cfi_undefined 16; call bare; hlt"),
    described("aligned", ".cfi_escape 0x0f, 5, 0x76, 0x78, 6, 0x23, 8;"
              ".cfi_escape 0x10, 6, 2, 0x76, 0; .cfi_escape 0x16, 3, 5, 0x92, 7, 8, 0x31, 0x1c;"
              "nop; .cfi_register 3, 12; call *%rax; ret"),
    described("stub", ".cfi_escape 0x0f, 12, 0x77, 8, 0x80, 0, 0x3f, 0x1a, 8, 11, 0x2a, 0x33, 0x24,"
              " 0x22; nop; nop"),
    described("handler", ".cfi_signal_frame; nop; nop"),
    function("bare", "sub $24, %rsp; call 1f; call *8(%rbx); add $24, %rsp; 1: ret"),
    function("framed", "endbr64; push %rbp; mov %rsp, %rbp; call 1b; jmp other@plt"),
    "restorer: mov $15, %rax; syscall\nclone: xor %ebp, %ebp; pop %rdi; call *%r9; hlt\n"])
ARM = "".join([
    described("run", "stp x29, x30, [sp, -16]!; .cfi_def_cfa_offset 16; .cfi_offset 29, -16;"
              ".cfi_offset 30, -8; bl other; ret"),
    function("bare", "nop; ret"), "restorer: mov x8, 139; svc 0\n"])


def link(source, machine="x86_64", *options):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "a.s").write_text(source)
        subprocess.run(["clang", f"--target={machine}-linux-gnu", "-fuse-ld=lld", "-shared",
                        "-nostdlib", f"-Wl,--build-id=0x{BUILD_ID.hex()},--hash-style=sysv", "a.s",
                        *options], cwd=folder, check=True)
        return Path(folder, "a.out").read_bytes()


def sections(file):
    """By name: the type, flags, address, link, entry size and bytes."""
    start, count, names = struct.unpack_from("<Q12xHH", file, 40)
    headers = [struct.unpack_from("<IIQQQQI12xQ", file, start + 64 * i) for i in range(1, count)]
    return {file[headers[names - 1][4] + name:].split(b"\0")[0].decode():
            (kind, flags, address, linked, entry, file[offset:offset + size])
            for name, kind, flags, address, offset, size, linked, entry in headers}


def library(source=X86, machine="x86_64", *options):
    """Its addresses are its offsets."""
    return link(source, machine, "-Wl,-z,max-page-size=16,--no-rosegment", *options)


def samples(parts):
    _, _, start, _, _, code = parts[".text"]
    places = range(LOAD + start, LOAD + start + len(code))
    returns = [place + 5 for place in places if code[place - places[0]] == 0xe8] or [places[8]]
    for first in range(7):
        yield [(SAMPLE, [(1, pc), (2, STACK + 16), (3, places[8]),
                         *((4, word) for word in [returns[pc % len(returns)], 0, STACK + 32,
                                                  returns[0], STACK + 48, JIT + 4, 0, returns[-1]]),
                         (5, pc), (5, returns[0])])
               for pc in [*places[first::7], LOAD + parts[".plt"][2] + 6 * first]]


def seeds():
    plain = sections(library())
    stripped = {name: part for name, part in plain.items() if name != ".symtab"}
    packed = lzma.compress(library(), preset=0)
    for is_arm, parts in [
            (0, plain), (1, sections(library(ARM, "aarch64"))),
            (0, sections(library(".cfi_sections .debug_frame\n" + X86))),
            (0, {**stripped, ".gnu_debuglink": (1, 0, 0, 0, 0, b"a.debug\0" + bytes(4))}),
            (0, {**stripped, ".gnu_debugdata": (1, 0, 0, 0, 0, packed)})]:
        for some in samples(parts):
            yield message(*(step(SECTION, name, *part) for name, part in parts.items()), *some,
                          (IS_ARM, is_arm), step(POKE, 2 * 64 + 1, b"\0"), step(POKE, 2 * 7, b"\0"),
                          (PERF_MAP, "20000 10 old\n0x20002 8 JS:*new /a.js:1\n"))
