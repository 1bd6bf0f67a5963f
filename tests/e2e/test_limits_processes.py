"""The limits on processes, passed under a memory cap."""

import re
from pathlib import Path
from signal import SIGINT
from subprocess import PIPE

import pytest

from harness import Trace, need_root, program, start, wait_until
from limits_support import cap, cap_running, loop_held, numbered, recorded, wait_until_idle
from perf_support import WORKLOAD, Recording, attach, frozen, open_files
from test_procs import LIVES


@pytest.mark.parametrize("count", [1500, 5000])
def test_a_long_command_line(count):
    words = ["true", *numbered("-I/a/folder/{:04}", count)]
    trace = recorded("--sources=procs", "--", *words).assert_healthy()
    kept = trace.value("select cmdline from process where cmdline like 'true -I%'")
    assert " ".join(words).startswith(kept) and len(kept) >= min(len(" ".join(words)), 32760)
    assert len(kept) <= 32768


@pytest.mark.parametrize("count", [1024, 65536])
def test_a_process_in_many_groups(count):
    """A directory service gives long ids, and they come early in the process's status."""
    need_root()
    process = start("sh", "-c", "kill -STOP $$", extra_groups=range(10**9, 10**9 + count))
    status = wait_until(lambda: re.search(r"State:\tT.*", Path(
        f"/proc/{process.pid}/status").read_text(), re.S), "it to stop")[0]
    trace = recorded("--sources=system", "-d", "0.1", "-p", process.pid).assert_healthy()
    assert trace.column("""select distinct value from counter join counter_track t
                           on t.id = track_id where name = 'mem.rss.file'""") == [
        int(re.search(r"RssFile:\s*(\d+)", status)[1]) * 1024]


def test_statuses_in_one_poll():
    parent = start("sh", "-c", "for i in $(seq 40); do sleep 600 & done; echo ready; wait")
    parent.wait_for("ready")
    trace = recorded("--sources=system", "-d", "0.1", "-p", parent.pid).assert_healthy()
    assert dict(trace.rows("""select name, count(*) from counter join counter_track t
        on t.id = track_id where name in ('mem.rss', 'mem.rss.file') and ts = (select min(ts)
        from counter join process_counter_track t on t.id = track_id) group by 1""")) == {
        "mem.rss": 41, "mem.rss.file": 32}


def test_a_long_line_of_unknown_ancestors():
    Path("descend").write_text(
        "if [ $1 = 1 ]; then echo pid $$; exec sleep 600; fi; sh descend $(($1 - 1)); exit")
    pid = int(start("sh", "descend", 600).wait_for(r"pid (\d+)\n")[1])
    trace = recorded("--sources=procs", "-d", "0.01", "-p", pid).assert_healthy()
    parents = dict(trace.rows("""select p.pid, parent.pid from process p
                                 join process parent on parent.upid = p.parent_upid"""))
    line = [pid]
    while parents.get(line[-1]):
        line.append(parents[line[-1]])
    assert len(line) == 512


def test_command_lines_that_wait():
    need_root()
    shell = start(*cap(1024), program("kymo"), "record", "-o", "trace", "--sources=procs",
                  "--procs-feed=connector", "--", "sh", stdin=PIPE)
    shell.send(f"long={'n' * 40_000}; echo ready\n")
    shell.wait_for("ready")
    with loop_held(shell):
        shell.send("mkfifo gate; exec 3<>gate\n" + "sh -c 'echo up; read x' $long <&3 &\n" * 300)
        shell.wait_for(r"(up\n){300}")
        wait_until_idle(shell)
        shell.send("echo >&3\n" * 300 + "wait; echo gone\n")
        shell.wait_for("gone")
    shell.send("exit\n")
    trace = Trace("trace", shell.wait()).assert_healthy()
    lives = trace.rows(LIVES)
    assert sum(life.name == "sh" for life in lives) == 301
    assert sum("nnn" in life.cmdline for life in lives) in (255, 256)  # less mkfifo's few bytes


def test_process_events_that_wait():
    """Other programs' events count too, and can only add to the loss."""
    need_root()
    recording = Recording("--procs-feed=connector", "--", WORKLOAD, sources="procs")
    cap_running(recording.process)
    with loop_held(recording.process):
        for _ in range(80):
            recording.do("rename=1000")
            wait_until_idle(recording.process)
    assert 80_000 - 65_536 <= recording.finish().summary["procs"].lost < 65_536


def test_a_process_that_starts_while_the_kernels_socket_is_full():
    need_root()
    shell = start("sh", stdin=PIPE)
    recorder = attach(*cap(1024), program("kymo"), "record", "-o", "trace", "--sources=procs",
                      "--procs-feed=connector", "-p", shell.pid)
    with frozen(recorder):
        shell.send(f"{WORKLOAD} rename=100000; sleep 600 & echo started $!\n")
        pid = int(shell.wait_for(r"started (\d+)\n")[1])
        wait_until(lambda: Path(f"/proc/{pid}/cmdline").read_text() == "sleep\x00600\0", "exec")
    trace = Trace("trace", recorder.stop(SIGINT))
    assert trace.result.summary["procs"].lost
    assert trace.column("select cmdline from process where pid = ?", pid) == ["sleep 600"]


def test_exit_statuses_that_are_awaited_without_root(nobody):
    shell = nobody.start(*cap(1024), nobody.program("kymo"), "record", "-o", "trace",
                         "--sources=procs", "--procs-feed=perf", "--", "sh", stdin=PIPE)

    def pidfds():
        return sum("pidfd" in name for name in open_files(shell.pid))

    shell.send("mkfifo gate; exec 3<>gate; echo ready\n")
    shell.wait_for("ready")
    shell.send("(read x <&3; exit 3) &\n" * 300 + "echo forked\n")
    shell.wait_for("forked")
    wait_until(lambda: pidfds() >= 256, "the processes to be followed")
    wait_until_idle(shell)
    assert pidfds() == 256
    shell.send("echo >&3\n" * 300 + "wait; exit 0\n")
    lives = Trace(nobody.folder / "trace", shell.wait()).assert_healthy().rows(LIVES)
    assert len(lives) == 302 and {life.exit_code for life in lives[2:]} <= {3, None}
