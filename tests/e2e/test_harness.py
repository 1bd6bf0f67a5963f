"""The harness must notice what the other tests rely on it to notice."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness import BUILD, Result, Trace, TraceError, run, start, wait_until
from harness.process import closing_new_processes

pytestmark = pytest.mark.plain


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, *parts):
    if isinstance(parts[0], int):
        return varint(number << 3) + varint(parts[0])
    return varint(number << 3 | 2) + varint(sum(map(len, parts))) + b"".join(parts)


def instant(name, *extra):
    event = field(11, field(9, 3), field(23, name.encode()))
    return field(1, field(8, 2**62 + 1), field(10, 1), event, *extra)


def load(name, data):
    Path(name).write_bytes(data)
    return Trace(name)


def test_rows_keep_their_types_and_text():
    name = "it's\ta\nname é?"
    trace = load("a", instant(name)).assert_healthy()
    row = trace.row("select ts, name, 2.0 as float, null from slice where name = ?", name)
    assert row == (2**62 + 1, name, 2.0, None)
    assert isinstance(row.float, float)


def test_traces_do_not_mix():
    first, second = load("a", instant("a")), load("b", instant("b"))
    with pytest.raises(TraceError, match="no such table"):
        second.rows("select * from missing")
    names = [trace.column("select name from slice") for trace in (first, second, first)]
    assert names == [["a"], ["b"], ["a"]]


def test_zstd_packets_are_read_up_to_a_cut():
    frame = subprocess.check_output(["zstd", "-c"], input=instant("packed"))
    packet = field(1, field(133, frame))
    trace = load("a", instant("bare") + packet + packet[:-3])
    assert trace.column("select name from slice order by name") == ["bare", "packed"]


def test_a_loss_rated_as_information_is_unhealthy():
    needs_missing_state = field(13, 2)
    trace = load("a", instant("a", needs_missing_state))
    with pytest.raises(AssertionError, match="tokenizer_skipped_packets"):
        trace.assert_healthy()
    trace.assert_healthy(allow=["tokenizer_skipped_packets"])


def test_summary():
    result = Result("kymo", 0, "", "  spans  1,234 events   5 lost\n  procs 1 event 0 lost\n")
    assert result.summary == {"spans": (1234, 5), "procs": (1, 0)}


@pytest.mark.parametrize("report", [
    "==7==ERROR: LeakSanitizer: detected memory leaks",
    "WARNING: ThreadSanitizer: data race (pid=7)",
    "a.c:3:9: runtime error: signed integer overflow",
])
def test_a_sanitizer_report_fails_whatever_the_status(report):
    with pytest.raises(AssertionError, match="sanitizer"):
        Result("kymo", 125, "", report).expect(125)


def test_children_end_with_their_scope():
    def ended():
        try:
            return " Z " in Path(f"/proc/{orphan}/stat").read_text()
        except (FileNotFoundError, ProcessLookupError):
            return True

    with closing_new_processes():
        orphan = int(run("sh", "-c", "sleep 100 & echo $!").stdout)
        with pytest.raises(AssertionError, match="still running"):
            start("sleep", 100).wait(timeout=0.01)
        assert not ended()
    wait_until(ended)


def test_finished_commands_hold_no_descriptors():
    before = os.listdir("/proc/self/fd")
    process = start("echo", "kept")
    process.wait()
    assert os.listdir("/proc/self/fd") == before
    assert process.stdout == "kept\n"


@pytest.mark.parametrize("ci, status", [("true", 1), (None, 0)])
def test_a_skip_fails_only_in_ci(ci, status):
    Path("test_skips.py").write_text("import harness\ndef test(): harness.need(False, 'no judge')")
    result = run(sys.executable, "-m", "pytest", "-rsf", "-p", "conftest", status=status,
                 env={"CI": ci, "PYTHONPATH": Path(__file__).parent, "KYMO_BUILD_DIR": BUILD})
    assert "no judge" in result.stdout


def test_nobody_has_no_privileges(nobody):
    assert int(nobody.run("sh", "-c", "touch file && id -u").stdout) == nobody.uid != 0


def test_guest_scripts_run_apart_and_share_a_folder(guest):
    results = guest.run_all({"a": "echo no >&2; false; true", "b": "uname -r | tee release"})
    assert (results["a"].status, results["a"].stderr) == (1, "no\n")
    release = results["b"].expect(0).stdout
    assert release == (guest.folder / "release").read_text() != os.uname().release + "\n"
