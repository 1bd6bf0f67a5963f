"""The image cache beside libipt's, and loading symbols beside addr2line."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchlib import Row, Unavailable, interleave, median, need_program, program, run

ADD, READ = 0, 1


def cache_ns(figure: int, who: str, sections: int, threads: int) -> float:
    return float(run(program("bench-image-cache"), who, sections, threads).stdout.split()[figure])


def bench_read() -> Iterator[Row]:
    for sections, factor, rounds in (1, 2, 7), (10_000, 50, 3):
        times = interleave(rounds, {
            who: partial(cache_ns, READ, who, sections, 1) for who in ("kymo", "libipt")
        })
        libipt = median(times["libipt"])
        yield Row(f"Read, {sections:,} in the cache", median(times["kymo"]), "ns",
                  {"libipt": libipt}, at_most=libipt / factor)


def bench_threads() -> Iterator[Row]:
    def gain(who: str) -> float:
        return cache_ns(READ, who, 1, 1) / cache_ns(READ, who, 1, 2)

    gains = interleave(5, {who: partial(gain, who) for who in ("kymo", "libipt")})
    yield Row("Reads of two threads, against one", median(gains["kymo"]), "x",
              {"libipt": median(gains["libipt"])}, at_least=1.7)


def bench_fill() -> Iterator[Row]:
    times = interleave(3, {
        "small": partial(cache_ns, ADD, "kymo", 250_000, 0),
        "large": partial(cache_ns, ADD, "kymo", 1_000_000, 0),
    })
    # Were the fill quadratic, an add would take four times as long.
    small = median(times["small"])
    yield Row("Add, filling 1,000,000 sections", median(times["large"]), "ns",
              {"filling 250,000": small}, at_most=small * 1.5)


def first_name_ms(file: str, address: str) -> float:
    return 1e3 * float(run(program("bench-image-symbols"), file, address).stdout.split()[0])


def bench_symbols() -> Iterator[Row]:
    compiler = run(need_program("g++"), "-print-prog-name=cc1plus").stdout.strip()
    listed = run(need_program("nm"), "-D", compiler).stdout.splitlines()
    address = next(line for line in listed if " T " in line).split()[0]
    times = interleave(7, {
        "kymo": lambda: first_name_ms(compiler, address),
        "addr2line": lambda: 1e3 * run("addr2line", "-fC", "-e", compiler, address).wall_s,
    })
    yield Row("First name in cc1plus", median(times["kymo"]), "ms",
              {"addr2line": median(times["addr2line"])})


def bench_kallsyms() -> Iterator[Row]:
    listed = Path("/proc/kallsyms").read_text().splitlines()
    address = next(line for line in listed if line.endswith(" schedule")).split()[0]
    if int(address, 16) == 0:
        raise Unavailable("kernel addresses are hidden; run as root")
    times = interleave(7, {
        "kymo": lambda: first_name_ms("kernel", address),
        "wc": lambda: 1e3 * run("wc", "-l", "/proc/kallsyms").wall_s,
    })
    yield Row("First name in the kernel", median(times["kymo"]), "ms",
              {"reading /proc/kallsyms": median(times["wc"])})
