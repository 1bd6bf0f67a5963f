"""The command line of `kymo record`: its command, its signals and its output file."""

import fcntl
import os
import pty
import re
import resource
import signal
import struct
import subprocess
import termios
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import Trace, kymo, need_root, program, record, run, start, wait_until

SPANS = ("--sources", "spans")


def puppet():
    return program("flight-puppet")


def count(trace, name="step"):
    return trace.value("select count(*) from slice where name = ? and dur >= 0", name)


def own_events(trace, name):
    """The arguments of each of kymo's own events of that name."""
    events = {}
    for event, key, value in trace.rows(
            "select s.id, key, coalesce(string_value, int_value) from slice s join args"
            " using (arg_set_id) where s.category = 'kymo' and s.name = ? order by ts", name):
        events.setdefault(event, {})[key.removeprefix("debug.")] = value
    return list(events.values())


def test_every_command_has_help_with_examples():
    assert re.fullmatch(r"kymo \d+\.\d+\.\d+\n", kymo("--version").stdout)
    commands = re.findall(r"^  ([a-z]+)   ", kymo("--help").stdout, re.M)
    assert {"record", "watch", "snap", "status"} <= set(commands)
    for command in commands:
        text = kymo(command, "--help").stdout
        assert f"kymo {command}" in text.split("Examples:")[1]


@pytest.mark.parametrize("arguments, message", [
    ("recrod", "did you mean 'record'"),
    ("record --ouptut x -- true", "did you mean --output"),
    ("record -o", "--output needs a value"),
    ("record -d soon -- true", "'soon' is not a duration"),
    ("record --compress xz -- true", "deflate, zstd, none"),
    ("record --sources spams -- true", "'spams' is not one of"),
    ("record --rotate 5 -- true", "such as 100M"),
    ("record --label x -- true", "KEY=VALUE"),
    ("record --memory 1000T -- true", "half of this machine's memory"),
    ("record", "give one target"),
    ("record -a -- true", "give one target"),
    ("record -p 2147483647", "there is no process"),
    ("record --cgroup /tmp", "not a cgroup"),
    ("record --user no-such-user -- true", "there is no user"),
    ("watch -- true", "--dir"),
    ("watch --dir d --on-dump no-such-program -- true", "cannot run"),
])
def test_a_mistake_is_explained_and_leaves_nothing(arguments, message):
    assert message in kymo(*arguments.split(), status=125).stderr
    assert not os.listdir()


def test_the_command_keeps_its_streams_and_status():
    script = "cat; echo error >&2; exit 3"
    result = kymo("record", "--", "sh", "-c", script, input="text", status=3)
    assert result.stdout == "text" and "\nerror\n" in "\n" + result.stderr
    kymo("record", "--", "sh", "-c", "kill -KILL $$", status=137)


def test_the_command_inherits_nothing_of_kymo_but_the_socket_for_spans():
    script = ("grep -E '^Sig(Blk|Ign)' /proc/self/status; ulimit -n; nice; ls /proc/self/fd;"
              " cat /proc/self/oom_score_adj; readlink /proc/self/ns/mnt")

    def prepare():
        resource.setrlimit(resource.RLIMIT_NOFILE, (900, 1024))
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)

    for command in (["bash", "-c", script], ["grep", "^Sig[BI]", "/proc/self/status"]):
        expected = run(*command, preexec_fn=prepare).stdout
        for verb in (["record"], ["watch", "--dir=d"]):
            lines = kymo(*verb, "--", *command, preexec_fn=prepare).stdout.splitlines()
            if command[0] == "bash":
                lines.remove("1023")
            assert lines == expected.splitlines()


@pytest.mark.concurrent
@pytest.mark.parametrize("method", ["deflate", "zstd", "none"])
def test_the_summary_agrees_with_the_trace(method):
    trace = record("--compress", method, "--label", "build=7=b", "--", puppet(), "spans=50000")
    assert count(trace) == 50000
    assert trace.result.summary["spans"] == (100000, 0)
    assert trace.result.summary == {
        source["source"]: (source["events"], source["lost"])
        for source in own_events(trace, "source")}
    recording, = own_events(trace, "recording")
    assert (recording["label_build"], recording["host"]) == ("7=b", os.uname().nodename)
    assert (trace.path.stat().st_size > 20 * 50000) == (method == "none")


def test_default_names_are_numbered_and_private():
    for _ in range(3):
        result = kymo("record", *SPANS, "--", "true", umask=0)
    assert "kymo report trace-3.pftrace" in result.stderr
    assert {path.name: path.stat().st_mode & 0o777 for path in Path().iterdir()} == {
        "trace.pftrace": 0o600, "trace-2.pftrace": 0o600, "trace-3.pftrace": 0o600}


@pytest.mark.parametrize("output, message", [
    ("missing/trace", "No such file"), (".", "Is a directory"), ("/proc/trace", "cannot create"),
    ("notes", "is not a trace"),
])
def test_a_bad_output_fails_before_the_command_starts(output, message):
    Path("notes").write_text("\nA text file that starts as a packet does.\n" * 10)
    assert message in kymo("record", "-o", output, "--", "touch", "ran", status=125).stderr
    assert os.listdir() == ["notes"] and Path("notes").stat().st_size == 430


def test_a_trace_is_overwritten_only_by_a_command_that_runs():
    record(*SPANS, "--", puppet(), "spans=5000")
    assert "cannot run" in kymo("record", "-o", "trace.pftrace", "--", "typo", status=127).stderr
    kymo("record", "--", "/etc/passwd", status=126)
    assert os.listdir() == ["trace.pftrace"] and count(Trace("trace.pftrace")) == 5000
    assert count(record(*SPANS, "--", puppet(), "spans=1")) == 1


def test_a_trace_can_go_to_a_pipe():
    run("sh", "-c", '"$0" record --sources spans -o /dev/stdout -- "$1" spans=9 | cat >piped',
        program("kymo"), puppet())
    assert count(Trace("piped").assert_healthy()) == 9


def test_root_follows_no_link_of_another_user(nobody):
    need_root()
    Path("victim").touch()
    nobody.run("ln", "-s", Path("victim").resolve(), "file")
    nobody.run("ln", "-s", Path.cwd(), "folder")
    for arguments in (["record", "-o", nobody.folder / "file"],
                      ["record", "-o", nobody.folder / "folder/new"],
                      ["watch", "--dir", nobody.folder / "folder"],
                      ["watch", "--dir", nobody.folder / "folder/new"]):
        assert "another user's symbolic link" in kymo(*arguments, "true", status=125).stderr
    assert os.listdir() == ["victim"] and not Path("victim").stat().st_size


def test_a_full_disk_keeps_what_was_written():
    need_root()
    script = ('mkdir disk; mount -t tmpfs -o size=1m none disk; "$@"; status=$?;'
              " cp disk/trace kept; exit $status")
    result = run("unshare", "-m", "sh", "-c", script, "-", program("kymo"), "record", *SPANS,
                 "--compress=none", "-o", "disk/trace", "--", "sh", "-c",
                 '"$0" rate=500000 spans=200000; echo finished', puppet(), status=125)
    assert "No space left on device" in result.stderr and "is kept" in result.stderr
    assert result.stdout == "finished\n"
    assert 20000 < count(Trace("kept").assert_healthy()) < 200000


def test_under_sudo_all_belongs_to_the_invoking_user(nobody):
    need_root()
    sudo = {"SUDO_UID": nobody.uid, "SUDO_GID": nobody.gid}
    trace = record("--", "sh", "-c", 'id -u; id -G; echo $USER; exec "$0" spans=4',
                   nobody.program("flight-puppet"), env=sudo)
    assert trace.result.stdout.split() == [str(nobody.uid), str(nobody.gid), "nobody"]
    assert trace.path.stat().st_uid == nobody.uid and count(trace) == 4
    trace = record(*SPANS, "--user", "root", "--", "id", "-u", env=sudo, output="root")
    assert trace.result.stdout == "0\n" and trace.path.stat().st_uid == 0
    unknown = {"SUDO_UID": 54321, "SUDO_GID": 12345}
    assert record(*SPANS, "--", "id", "-G", env=unknown, output="new").result.stdout == "12345\n"


def test_without_privileges_it_records_spans_and_says_what_is_missing(nobody):
    result = nobody.kymo("record", "--", nobody.program("flight-puppet"), "spans=7")
    assert len(re.findall(r"^kymo: left out .*root", result.stderr, re.M)) == 1
    assert count(Trace(nobody.folder / "trace.pftrace").assert_healthy()) == 7
    assert "cannot record waits" in nobody.kymo(
        "record", "--sources=waits", "true", status=125).stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_reaches_the_command_and_the_trace_is_whole(number):
    recorder = start(program("kymo"), "record", "--", puppet(), stdin=subprocess.PIPE)
    recorder.send("spans=1000\n")
    recorder.wait_for("^done")
    result = recorder.stop(number, status=-number if number == signal.SIGINT else 128 + number)
    assert result.summary["spans"] == (2000, 0) and "died of" not in result.stderr
    trace = Trace("trace.pftrace").assert_healthy()
    assert count(trace) == 1000 and own_events(trace, "source")


@pytest.mark.parametrize("command", ["record --sources spans", "stat"])
def test_ctrl_c_stops_a_shells_loop(command):
    shell = start("bash", "-c", f"for i in 1 2; do {program('kymo')} {command} -- "
                                "sh -c 'echo ready; exec sleep 20'; done")
    shell.wait_for("^ready")
    os.killpg(shell.pid, signal.SIGINT)
    assert shell.wait(-signal.SIGINT).stdout == "ready\n"


def test_a_commands_death_is_told():
    result = kymo("record", *SPANS, "--", "sh", "-c", "ulimit -c 0; kill -SEGV $$", status=139)
    assert result.stderr.endswith("kymo: sh died of signal 11 (Segmentation fault)\n")
    assert "died" not in kymo("record", *SPANS, "--", "sh", "-c", "exit 139", status=139).stderr


def test_the_trace_is_finished_while_a_stubborn_command_runs_on():
    recorder = start(program("kymo"), "record", *SPANS, "--", "sh", "-c",
                     "trap '' TERM; echo ready; read line; exit 4", stdin=subprocess.PIPE)
    recorder.wait_for("^ready")
    recorder.signal(signal.SIGTERM)
    recorder.wait_for("^kymo: recorded")
    assert own_events(Trace("trace.pftrace"), "source") and recorder.alive()
    recorder.send("\n")
    recorder.wait(4)


def test_a_duration_ends_the_command():
    trace = record(*SPANS, "-d", "300ms", "--", "sleep", "1000")
    assert trace.value("select end_ts - start_ts from trace_bounds") >= 300e6


def test_a_threads_id_is_told_from_its_process():
    with ThreadPoolExecutor(1) as pool:
        tid = pool.submit(threading.get_native_id).result()
        assert f"give its process, -p {os.getpid()}" in kymo("record", "-p", tid, status=125).stderr


def test_recording_a_process_ends_with_it():
    target = start(puppet(), stdin=subprocess.PIPE)
    target.send("span=before\n")
    target.wait_for("^done")
    recorder = start(program("kymo"), "record", "-p", target.pid)
    target.send("await\nspans=10\n")
    target.popen.stdin.close()
    recorder.wait(0)
    assert count(Trace("trace.pftrace").assert_healthy()) == 10


def test_a_terminal_shows_a_status_line_and_ctrl_c_works():
    master, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("HHHH", 24, 100, 0, 0))
    os.set_blocking(master, False)
    recorder = start(
        program("kymo"), "record", *SPANS, "--", puppet(), env={"TERM": "xterm"}, stdin=terminal,
        stdout=terminal, stderr=terminal, preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0))
    screen = bytearray()

    def shows(text):
        with open(master, "rb", buffering=0, closefd=False) as output:
            screen.extend(output.read() or b"")
        return text in screen

    os.write(master, b"spans=600\n")
    wait_until(lambda: shows(b"1,200 events, 0 lost"), "the status line")
    os.write(master, b"\x03")
    recorder.wait(-signal.SIGINT)
    wait_until(lambda: shows(b"kymo: next"), "the summary")
    assert screen.rindex(b"\x1b[1;23r") < screen.rindex(b"\x1b[r") < screen.index(b"kymo: recorded")
    assert count(Trace("trace.pftrace").assert_healthy()) == 600
    os.close(master)
    os.close(terminal)


def test_parts_do_not_mix_with_those_of_an_earlier_recording():
    rotating = ("record", *SPANS, "--rotate=1h")
    kymo("record", *SPANS, "-o", "kept.pftrace", "true")
    for name in ("trace.0007.pftrace", "old.0002.pftrace", "old.2.pftrace", "old.0003.copy"):
        os.link("kept.pftrace", name)
    Path("old.0004.pftrace").write_text("notes")
    assert "in trace-2.0001.pftrace" in kymo(*rotating, "true").stderr
    kymo(*rotating, "-o", "old.pftrace", "./missing", status=127)
    assert Path("old.0002.pftrace").exists()
    kymo(*rotating, "-o", "old.pftrace", "true")
    assert sorted(os.listdir()) == [
        "kept.pftrace", "old.0001.pftrace", "old.0003.copy", "old.0004.pftrace", "old.2.pftrace",
        "trace-2.0001.pftrace", "trace.0007.pftrace"]


@pytest.mark.concurrent
@pytest.mark.parametrize("limit", ["300ms", "256K"])
def test_parts_stand_alone_and_add_up(limit):
    result = kymo("record", "--rotate", limit, "--compress=none", "--", puppet(), "begin=whole",
                  "rate=50000", "spans=60000", "end")
    parts = sorted(Path().glob("trace.*.pftrace"))
    assert len(parts) >= 3 and f"{len(parts)} parts" in result.stderr
    steps, events = 0, dict.fromkeys(result.summary, 0)
    for part in parts:
        trace = Trace(part).assert_healthy()
        steps += count(trace)
        for source in own_events(trace, "source"):
            events[source["source"]] += source["events"]
        assert set(trace.rows(
            "select parent.name, thread.name from slice s left join slice parent on parent.id ="
            " s.parent_id join thread_track t on t.id = s.track_id join thread using (utid)"
            " where s.name = 'step'")) <= {("whole", "flight-puppet")}
    assert steps == 60000
    assert events == {name: counts.events for name, counts in result.summary.items()}
