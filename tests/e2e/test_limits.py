"""docs/limits.md agrees with the code, real sizes fit, and larger ones are refused in little
memory."""

import functools
import re
import resource
import struct
import zlib
from pathlib import Path

import pytest

from harness import ROOT, kymo, need_program, program, record, run
from perf_support import samples
from perfetto_mock import pb, varint
from test_record import SPANS

UNITS = {"": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}
ROWS = [[cell.strip() for cell in line.split("|")[1:-1]]
        for line in (ROOT / "docs/limits.md").read_text().split("\n## ")[0].splitlines()
        if line.startswith("| ")][1:]


@functools.cache
def definitions(pattern):
    """The macros and enumerators of some files, as C."""
    text = "".join(path.read_text() for path in (ROOT / "src").glob(pattern))
    text = re.sub(r"/\*.*?\*/", "", text, flags=re.S)
    return dict(re.findall(r"^#define (\w+) (.+)", text, re.M)
                + re.findall(r"^ +([A-Z][A-Z_0-9]*) = (.+?),? *$", text, re.M))


def evaluate(expression, file):
    known = {**definitions("**/*.h"), **definitions(file if "include/" in file else f"**/{file}")}
    plain = re.sub(r"\(size_t\)|UINT\d+_C|(?<=\d)U?L*\b", "", expression).replace("/", "//")
    return eval(re.sub(r"\b[A-Z]\w+", lambda name: str(evaluate(known[name[0]], file)), plain))


def test_each_figure_is_that_of_its_constant():
    checked = 0
    for what, limit, _, constants in ROWS:
        values = [evaluate(expression, part.split()[0]) for part in constants.split("; ") if part
                  for expression in re.findall(r"`(.*?)`", part)]
        figures = [int(digits.replace(",", "")) * UNITS[unit] for digits, unit in re.findall(
            r"(\d+(?:,\d{3})*) ?([KMG]iB|)", re.sub(r"\(about .*?\)", "", limit))]
        if len(set(values)) == 1:
            values, figures = values[:1], sorted(set(figures))
        assert not values or values == figures, what
        checked += len(values)
    assert checked > 100


def capped(*arguments, **options):
    """Runs kymo with 256 MiB of address space, a quarter of what some of the inputs claim."""
    return kymo(*arguments, status=125, timeout=20, **options,
                preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (256 << 20,) * 2)).stderr


def numbered(form, times):
    return [form.format(number) for number in range(times)]


@pytest.mark.plain
@pytest.mark.parametrize("arguments, message", [
    (["record", "--memory=1023K"], "from 1M to"),
    (["record", "--memory=1000000G"], "half of this machine's memory"),
    (["watch", "--dir=dumps", "--memory=300M"], "lower --memory or raise ulimit -v"),
    (["record", "--rotate=63K"], "at least 64K"),
    (["record", "--rotate=249ms"], "250ms"),
    (["record", "--poll=9ms"], "at least 10ms"),
    (["record", "--sources=stacks", "-F", "2000000000"], "perf_event_max_sample_rate"),
    (["record", "--stack-size=65K"], "64K"),
    (["record", "--categories", "c" * 1024], "over 1023 bytes"),
    (["record", *numbered("--label=k{}=v", 65)], "at most 64 labels"),
    (["record", f"--label={'k' * 65}=v"], "keys of 64 bytes"),
    (["watch", "--dir=dumps", *numbered("--on=slow=s{}:1s", 64)], "fewer than 64 triggers"),
    (["stat", "-e", ",".join(["page-faults"] * 33)], "at most 32"),
], ids=lambda value: value if isinstance(value, str) else value[0])
def test_an_option_past_its_limit(arguments, message):
    assert message in capped(*arguments, "--", "touch", "ran")
    assert not Path("ran").exists()


def test_options_at_their_limits():
    kymo("watch", "--dir=dumps", *SPANS, "--memory=1M", "--categories", "c" * 1023,
         *numbered("--label={:064}=v", 64), *numbered("--on=slow=s{}:1s", 63), "true")


BUFFER = "buffers { size_kb: 4 } "


@pytest.mark.plain
@pytest.mark.parametrize("config, message", [
    (None, "larger than the limit"),
    (BUFFER + "unknown { " * 33 + "}" * 33, "at most 32|no field"),
    (BUFFER * 129, "at most 128 buffers"),
    (BUFFER + 'data_sources { config { name: "x" } } ' * 257, "256 data sources"),
    (BUFFER + "trigger_config { trigger_mode: STOP_TRACING trigger_timeout_ms: 1 "
     + "".join(numbered('triggers {{ name: "{}" }} ', 257)) + "}", "at most 256 triggers"),
    ("buffers { size_kb: 4000000000 }" * 100, "half of this machine's memory"),
], ids=["size", "depth", "buffers", "sources", "triggers", "memory"])
def test_a_config_past_its_limit(config, message):
    Path("config").write_text(config or "")
    assert re.search(message, capped("record", "-c", "config" if config else "/dev/zero", "true"))


def sparse(head, size):
    with open("input", "wb") as file:
        file.write(head)
        file.truncate(size)
    return "input"


def batch(packets):
    return pb((1, pb((50, zlib.compress(packets, 9)))))


@pytest.mark.plain
@pytest.mark.parametrize("command", [("report",), ("export", "-o", "out.json"), ("open", "-n")])
def test_a_trace_past_its_limits(command):
    assert "a packet of more than 32" in capped(
        *command, sparse(b"\x0a" + varint(1 << 30), 1 << 31))
    packet = pb((1, pb((1000, bytes(1 << 20)))))
    for content in batch(packet * 33), batch(packet * 8) * 100:
        Path("bomb").write_bytes(content)
        assert "expands further than any real trace" in capped(*command, "bomb")


@pytest.mark.plain
def test_a_perf_data_past_its_limit():
    events, entry = 4097, 128 + 16
    header = struct.pack("<8s12Q", b"PERFILE2", 104, entry, 104, events * entry, 1 << 20, 8,
                         *[0] * 6)
    attribute = struct.pack("<II", 1, 128).ljust(entry, b"\0")
    assert "more than 4096 events" in capped("import", sparse(header + attribute * events, 1 << 21))


def reach(*arguments):
    return record(*SPANS, "--", program("limits-reach"), *arguments)


@pytest.mark.parametrize("size, shown", [(1024, "n" * 1024), (1025, "n" * 1021 + "…")],
                         ids=["at", "past"])
def test_a_long_name(size, shown):
    trace = reach("name", size)
    assert trace.column("select name from slice where name like 'nnn%'") == [shown]
    assert trace.column("select name from process_counter_track") == [shown]


def test_spans_past_the_depth_are_counted():
    result = kymo("record", *SPANS, "-o", "trace", program("limits-reach"), "depth", 100000)
    assert result.summary["spans"] == (2 * 254, 2 * (100000 - 254))


def test_a_long_command_line():
    words = ["true", *numbered("-I/a/folder/{:04}", 1500)]
    trace = record("--sources=procs", "--", *words)
    assert " ".join(words) in trace.column("select cmdline from process")


def test_a_long_cpp_name_is_demangled():
    names = numbered("Argument{:03}", 200)
    Path("long.cc").write_text(
        "".join(f"struct {name};" for name in names) + "template <class...> void spin() {"
        "for (volatile int i = 0; i < 100000000;) i = i + 1; }"
        f"int main() {{ spin<{', '.join(names)}>(); }}")
    run(need_program("c++"), "long.cc", "-o", "long")
    assert any(sample.stack.endswith(f";main;spin<{', '.join(names)}>;")
               for sample in samples(record("--sources=stacks", "--", "./long")))


@pytest.mark.plain
def test_as_many_live_threads_as_the_limit():
    result = kymo("record", *SPANS, "-o", "trace", program("limits-reach"), "threads", 35840,
                  timeout=300)
    assert result.summary["spans"] == (35840, 0)
