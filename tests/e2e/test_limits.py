"""docs/limits.md agrees with the code, and what passes a limit is refused in little memory.

The modules test_limits_AREA.py have the limits past which kymo goes on."""

import functools
import re
import struct
from pathlib import Path

import pytest

from harness import ROOT, kymo, program, run
from limits_support import batch, cap, capped_daemon, numbered
from perfetto_mock import pb, varint
from serve_support import Consumer
from test_record import SPANS
from test_watch import Watch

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


def refusal(*arguments, **options):
    """Runs kymo in a quarter of the memory that some of the inputs claim."""
    return run(*cap(), program("kymo"), *arguments, status=125, **options).stderr


@pytest.mark.parametrize("arguments, message", [
    (["record", "--memory=1023K"], "give from 1M to"),
    (["record", "--memory=1000000G"], "half of this machine's memory"),
    pytest.param(["watch", "--dir=dumps", "--memory=300M"], "lower --memory or raise ulimit -v",
                 marks=pytest.mark.plain),
    (["record", "--rotate=63K"], "at least 64K"),
    (["record", "--rotate=249ms"], "250ms"),
    (["record", "--poll=9ms"], "give a period of at least 10ms"),
    (["record", "--counter-interval=999us"], "give from 1ms to 250ms"),
    (["record", "--counter-interval=251ms"], "give from 1ms to 250ms"),
    (["record", "--sources=stacks", "-F", "2000000000"], "raise kernel.perf_event_max_sample_rate"),
    (["record", "--stack-size=65K"], "give from 1 byte to 64K"),
    (["record", "--categories", "c" * 1024], "over 1023 bytes; shorten it with *"),
    (["record", *numbered("--label=k{}=v", 65)], "use at most 64 labels"),
    (["record", f"--label={'k' * 65}=v"], "keys of 64 bytes"),
    (["watch", "--dir=dumps", *numbered("--on=slow=s{}:1s", 64)], "use fewer than 64 triggers"),
    (["stat", "-e", ",".join(["page-faults"] * 33)], "give at most 32"),
    (["import", "--threads=257"], "give at most 256"),
], ids=lambda value: value if isinstance(value, str) else value[0])
def test_an_option_past_its_limit(arguments, message):
    assert message in refusal(*arguments, "--", "touch", "ran")
    assert not Path("ran").exists()


@pytest.mark.parametrize("arguments", [
    ["watch", "--dir=dumps", *SPANS, "--memory=1M", "--categories", "c" * 1023,
     *numbered("--label={:064}=v", 64), *numbered("--on=slow=s{}:1s", 63)],
    ["record", "--sources=system,stacks", "--rotate=64K", "--poll=10ms", "--stack-size=64K",
     "--counters=page-faults", "--counter-interval=1ms"],
    ["record", *SPANS, "--rotate=250ms", "--counters=page-faults", "--counter-interval=250ms"],
    ["stat", "-e", ",".join(["page-faults"] * 32)],
], ids=["watch", "least", "most", "stat"])
def test_options_at_their_limits(arguments):
    kymo(*arguments, "--", "touch", "ran")
    assert Path("ran").exists()


def test_the_reason_for_a_snap():
    watch = Watch()
    assert "give a reason of at most 1024 bytes" in refusal("snap", "--pid", watch.process.pid,
                                                            "r" * 1025)
    assert watch.snap("r" * 1024).value("select extract_arg(arg_set_id, 'debug.detail') from slice "
                                        "where name = 'trigger'") == "r" * 1024


BUFFER = "buffers { size_kb: 4 } "


def filtered(pattern):
    return f'data_sources {{ config {{ name: "x" }} producer_name_regex_filter: "{pattern}" }} '


def triggers(count):
    return ("trigger_config { trigger_mode: STOP_TRACING trigger_timeout_ms: 600000 "
            + "".join(numbered('triggers {{ name: "{}" }} ', count)) + "}")


@pytest.mark.parametrize("make, limit, message", [
    (lambda n: " " * (n - len(BUFFER)), 1 << 20, "shorten the config to 1.00 MiB"),
    (lambda n: "statsd_metadata { " + "a { " * (n - 1) + "}" * n, 32, "nest at most 32 messages"),
    (lambda n: BUFFER * (n - 1), 128, "use at most 128 buffers"),
    (lambda n: 'data_sources { config { name: "x" } } ' * n, 256, "and 256 data sources"),
    (triggers, 256, "at most 256 triggers"),
    (lambda n: filtered("a" * n), 1024, "...' to 1024 bytes"),
    (lambda n: filtered("a") * n, 64, "at most 64 times in all"),
], ids=["size", "depth", "buffers", "sources", "triggers", "pattern", "patterns"])
def test_a_config_at_its_limit_and_past_it(make, limit, message):
    Path("config").write_text(BUFFER + make(limit + 1))
    assert message in refusal("record", "-c", "config", "touch", "ran")
    assert not Path("ran").exists()
    Path("config").write_text(BUFFER + make(limit))
    kymo("record", "-c", "config", "true")


def test_a_config_that_has_no_end_or_wants_all_memory():
    assert "shorten the config" in refusal("record", "-c", "/dev/zero", "true")
    assert re.search("shrink the buffers to .* half of this machine's memory", refusal(
        "record", "-c", "-", "true", input="buffers { size_kb: 4000000000 }" * 100))


@pytest.mark.parametrize("name", ["@" + "f" * 106 + "/s", "./" + "s" * 81], ids=["whole", "file"])
def test_a_sockets_name(name):
    assert re.search(r"a name of 1 to 10\d bytes, with at most 80 after its folder", refusal(
        "serve", env={"PERFETTO_PRODUCER_SOCK_NAME": name, "PERFETTO_CONSUMER_SOCK_NAME": "c"}))


@pytest.mark.parametrize("sizes_kib, message", [
    ([4] * 65, "there are 64 sessions already; end one"),
    ([32 << 10, 32 << 10, 4], "shrink them, or raise the --memory of kymo serve"),
    ([4, 4_000_000_000], "shrink them, or raise the --memory of kymo serve"),
], ids=["sessions", "memory", "terabytes"])
def test_a_session_past_the_daemons_limits(sizes_kib, message):
    daemon = capped_daemon("--memory=64M")
    consumers = [Consumer(daemon.consumers) for _ in sizes_kib]
    for consumer, size_kib in zip(consumers, sizes_kib):
        consumer.enable((1, pb((1, size_kib))))
        assert consumer is consumers[-1] or consumer.call("GetTraceStats")
    assert message in consumers[-1].ended()
    for consumer in consumers:
        consumer.close()
    daemon.close()


def sparse(head, size):
    with open("input", "wb") as file:
        file.write(head)
        file.truncate(size)
    return "input"


def filler(size):
    """A packet of this size, above 2 MiB, with one field that kymo does not know."""
    return pb((1, pb((1000, bytes(size - 6)))))


@pytest.mark.parametrize("command", [("report",), ("export", "-o", "out.json"), ("open", "-n")])
def test_a_trace_past_its_limits(command):
    for size in (32 << 20) + 1, 1 << 30:
        assert re.search("a packet of more than 32.0 MiB.*`head -c 0`",
                         refusal(*command, sparse(b"\x0a" + varint(size), 1 << 31)))
    for content in batch(filler((32 << 20) - 4)), batch(filler(8 << 20)) * 100:
        Path("bomb").write_bytes(content)
        assert re.search("expands further .* 32.0 MiB a batch, and 200 times .*no compression",
                         refusal(*command, "bomb"))


def test_a_trace_at_its_limits():
    event = pb((1, pb((8, 1), (10, 1), (11, pb((9, 3), (23, "last"))))))
    Path("trace").write_bytes(filler(32 << 20) + batch(filler((32 << 20) - 5)) + event)
    assert '"last"' in run(*cap(), program("kymo"), "export", "--format=json", "trace").stdout


@pytest.mark.plain
def test_a_reading_past_its_memory():
    backwards = b"".join(pb((1, pb((8, time), (11, pb((9, 1)))))) for time in (3, 2, 1))
    Path("bomb").write_bytes(batch(backwards * 100_000) * 90)
    assert re.search(r"the limit is 512 MiB plus 200 times the file\).*no compression",
                     run(*cap(1024), program("kymo"), "report", "bomb", status=125).stderr)


def perf_data(events, size):
    entry = 128 + 16
    header = struct.pack("<8s12Q", b"PERFILE2", 104, entry, 104, events * entry, 1 << 20, 8,
                         *[0] * 6)
    attributes = struct.pack("<II", 1, 128).ljust(entry, b"\0") * events
    end_of_round = struct.pack("<IHH", 68, 0, 8)
    return sparse((header + attributes).ljust(1 << 20, b"\0") + end_of_round, size)


def test_a_perf_data_at_its_limit_and_past_it():
    assert "more than 4096 events; record fewer" in refusal("import", perf_data(4097, 1 << 21))
    run(*cap(), program("kymo"), "import", "--threads=256", perf_data(4096, 1 << 21))


@pytest.mark.plain
def test_a_perf_data_too_large_to_map():
    assert re.search("1.00 GiB.*raise `ulimit -v`", refusal("import", perf_data(1, 1 << 30)))
