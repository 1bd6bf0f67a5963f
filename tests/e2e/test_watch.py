"""The flight recorder around a command: windows, cooldowns, the folder, snap and status."""

import datetime
import fcntl
import json
import os
import re
import resource
import signal
import subprocess
from pathlib import Path

import pytest

from harness import Trace, kymo, need_root, program, run, start, wait_until
from test_record import count, own_events, puppet

DUMP_NAME = r"kymo-\d{8}T\d{6}\.\d{3}Z-([a-z+]+)\.pftrace"


class Watch:
    """kymo watch around a puppet, which takes orders."""

    def __init__(self, *options, sources="spans,procs", before=()):
        self.process = start(
            *before, program("kymo"), "watch", "--dir=dumps", "--after=0", "--memory=8M",
            *(["--sources", sources] if sources else []), *options, "--", puppet(),
            stdin=subprocess.PIPE)
        self.orders = 0
        self.order("await")

    def order(self, *orders):
        self.process.send("".join(f"{order}\n" for order in orders))
        self.orders += len(orders)
        self.process.wait_for(rf"(done\n){{{self.orders}}}")

    def dump(self, number):
        """Waits for that dump, counting from 1, and returns its path."""
        return Path(wait_until(lambda: re.findall(r"^kymo: saved (\S+)", self.process.stderr,
                                                  re.M)[number - 1:], f"dump {number}")[0])

    def ask(self, command, *arguments, **options):
        return kymo(command, "--pid", self.process.pid, *arguments, **options)

    def snap(self, *reason):
        return Trace(self.ask("snap", *reason).stdout.strip()).assert_healthy()

    def status(self):
        return json.loads(self.ask("status", "--json").stdout)

    def counts(self, rule):
        found, = (t for t in self.status()["triggers"] if t["name"] == rule)
        return found["fired"], found["suppressed"]

    def use_up_descriptors(self):
        """Lowers the recorder's limit so that it can open nothing, and returns the old one."""
        held = {int(fd) for fd in os.listdir(f"/proc/{self.process.pid}/fd")}
        _, hard = resource.prlimit(self.process.pid, resource.RLIMIT_NOFILE)
        first_free = min(set(range(len(held) + 1)) - held)
        return resource.prlimit(self.process.pid, resource.RLIMIT_NOFILE, (first_free, hard))

    def finish(self, status=0):
        self.process.popen.stdin.close()
        return self.process.wait(status)


def script(text, name="hook"):
    path = Path(name).resolve()
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def saved():
    return [re.fullmatch(DUMP_NAME, name)[1] for name in sorted(os.listdir("dumps"))]


def test_nothing_is_written_while_all_is_well():
    watch = Watch(sources=None)
    watch.order("spans=1000", "sleep=600")
    assert watch.finish().summary["spans"] == (2000, 0)
    assert saved() == []


@pytest.mark.concurrent
def test_a_dump_has_the_window_the_trigger_and_the_labels():
    watch = Watch("--keep=1s", "--after=2s", "--label=region=eu 1")
    watch.order("span=too early", "sleep=2000", "span=before", "trigger=checksum failed",
                "span=after")
    path = watch.dump(1)
    watch.order("span=too late")
    assert json.loads(kymo("report", "--json", path).stdout)["trace"]["unknown_packets"] == 0
    trace = Trace(path).assert_healthy()
    assert trace.column("select name from slice where name like 'too%' or name in"
                        " ('before', 'after') order by ts") == ["before", "after"]

    recording, = own_events(trace, "recording")
    trigger, = own_events(trace, "trigger")
    assert (recording["label_region"], recording["host"]) == ("eu 1", os.uname().nodename)
    assert trigger["name"] == "app" and "checksum failed" in trigger["detail"]
    at = dict(trace.rows("select name, ts from slice where category = 'kymo'"))
    assert at["trigger"] - at["recording"] == 1e9 and at["source"] - at["trigger"] >= 1.99e9
    assert {source["from_ns"] for source in own_events(trace, "source")} == {at["recording"]}

    fired = datetime.datetime.fromisoformat(trigger["wall_time"])
    assert 2 <= path.stat().st_mtime - fired.timestamp() + 0.1 < 60
    assert path.stat().st_mode & 0o777 == 0o600 and path.parent.stat().st_mode & 0o777 == 0o700
    assert saved() == ["app"]


def test_keep_counts_from_the_start_of_a_slow_span():
    watch = Watch("--keep=500ms", "--on=slow=hang:3s")
    watch.order("sleep=1000", "span=cause", "begin=hang")
    at = dict(Trace(watch.dump(1)).assert_healthy().rows("select name, ts from slice"))
    assert at["recording"] < at["cause"] < at["hang"] == at["recording"] + 500e6


def test_cooldown_counts_what_it_suppresses_and_spares_other_triggers():
    watch = Watch()
    watch.order("trigger=first")
    watch.dump(1)
    watch.order("rate=1000", "triggers=1000")
    wait_until(lambda: watch.counts("app") == (1, 1000), "every trigger to be counted")
    watch.process.send("crash\n")
    assert "triggers suppressed: 1,000" in watch.process.wait(139).stderr
    assert saved() == ["app", "crash"]


def test_a_hang_that_meets_a_cooldown_is_saved_as_that_ends():
    watch = Watch("--cooldown=2s", "--on=slow=work:50ms")
    watch.order("begin=work")
    watch.dump(1)
    watch.order("end", "begin=work")
    first, second = (Trace(watch.dump(n)).value("select ts from slice where name = 'trigger'")
                     for n in (1, 2))
    assert second - first >= 2e9 and watch.counts("slow") == (2, 0)


def test_a_lost_dump_does_not_start_a_cooldown():
    watch = Watch()
    os.rmdir("dumps")
    Path("dumps").touch()
    watch.order("trigger=first")
    watch.process.wait_for("lost the dump")
    os.remove("dumps")
    watch.order("sleep=2100", "trigger=second")
    assert "second" in own_events(Trace(watch.dump(1)), "trigger")[0]["detail"]


def test_a_trigger_inside_a_window_is_marked_there():
    watch = Watch("--after=1h", "--on=app", "--on=crash", "--on=exit")
    for number, reason in enumerate(["one", "two"], 1):
        watch.order(f"trigger={reason}")
        wait_until(lambda: watch.counts("app") == (number, 0), "the trigger")
    watch.process.send("begin=last\ncrash\n")
    watch.process.wait(139)
    assert [sorted(name.split("+")) for name in saved()] == [["app", "crash", "exit"]]
    trace = Trace(watch.dump(1)).assert_healthy()
    assert [mark["name"] for mark in own_events(trace, "trigger")] == [
        "app", "app", "crash", "exit"]
    assert trace.value("select dur from slice where name = 'last'") == -1


@pytest.mark.parametrize("sources", ["spans", "spans,procs"])
def test_a_crash_of_the_command_is_marked_once(sources):
    kymo("watch", "--dir=dumps", "--sources", sources, "--", puppet(), "spans=3", "crash",
         status=139)
    trace = Trace(*Path("dumps").iterdir()).assert_healthy()
    assert [mark["name"] for mark in own_events(trace, "trigger")] == ["crash"]
    assert count(trace) == 3


def test_a_dump_stays_until_its_hook_has_ended():
    hook = script('until [ -e go ]; do sleep 0.01; done; flock "$1" test -s "$1" && echo whole')
    watch = Watch("--max-disk=1", "--on-dump", hook)
    watch.snap()
    watch.snap()
    Path("go").touch()
    wait_until(lambda: watch.process.stdout.count("whole") == 2, "both hooks")
    wait_until(lambda: watch.snap() and not watch.dump(1).exists(), "the first dump to go")


def test_a_stuck_log_stops_nothing():
    reader, writer = os.pipe()
    recorder = start(program("kymo"), "watch", "--dir=dumps", "--after=0", "--sources=procs",
                     "--on=crash", "--", "sleep", 600, stderr=writer)
    assert b"keeping" in os.read(reader, 4096)
    size = fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ)
    os.write(writer, bytes(size))
    for _ in range(2):
        kymo("snap", "--pid", recorder.pid)
    os.read(reader, size)
    recorder.stop(signal.SIGTERM, status=143)
    assert os.read(reader, size).startswith(b"kymo: messages dropped while nothing read them: 2\n")
    os.close(reader)
    os.close(writer)


def test_sigterm_finishes_the_dump_in_progress():
    watch = Watch("--after=1h")
    watch.order("spans=500", "trigger=now")
    wait_until(lambda: watch.counts("app") == (1, 0), "the trigger")
    assert not list(Path("dumps").glob("*.pftrace"))
    watch.process.stop(signal.SIGTERM, status=143)
    assert saved() == ["app"] and count(Trace(watch.dump(1)).assert_healthy()) == 500


@pytest.mark.concurrent
def test_a_storm_of_triggers_with_no_cooldown_stays_within_the_disk_limit():
    watch = Watch("--cooldown=0", "--max-disk=300K", "--compress=none")
    Path("dumps/mine.pftrace").write_bytes(bytes(1 << 20))
    watch.order("spans=2000", "rate=1000", "triggers=1500")
    wait_until(lambda: sum(watch.counts("app")) == 1500, "every trigger to be counted")
    written = watch.finish().stderr.count("kymo: saved")
    dumps = list(Path("dumps").glob("kymo-*"))
    assert written > len(dumps) and sum(path.stat().st_size for path in dumps) <= 300 << 10
    assert watch.dump(written).exists() and Path("dumps/mine.pftrace").exists()
    assert count(Trace(watch.dump(written)).assert_healthy()) == 2000


def test_the_hook_gets_the_path_through_no_shell():
    hook = script('printf "%s\\n" "$#" "$1" >given', "hook; false")
    kymo("watch", "--dir", "a $(b) c", "--on=exit", "--on-dump", hook, "--sources=spans", "true")
    dump, = Path("a $(b) c").resolve().iterdir()
    assert Path("given").read_text().splitlines() == ["1", str(dump)]


@pytest.mark.parametrize("tidy", [("rm", "-r", "dumps"), ("mv", "dumps", "collected")])
def test_a_folder_that_was_taken_away_is_made_again(tidy):
    watch = Watch()
    watch.order("spans=7")
    run(*tidy)
    assert count(watch.snap()) == 7 and saved() == ["snap"]
    assert "another kymo watch" in kymo("watch", "--dir=dumps", "true", status=125).stderr


@pytest.mark.plain
def test_a_caller_waits_quietly_while_descriptors_are_used_up():
    watch = Watch(sources="spans")
    limit = watch.use_up_descriptors()
    caller = start(program("kymo"), "status", "--json", "--dir=dumps")

    def sleeps():
        status = Path(f"/proc/{watch.process.pid}/status").read_text()
        return int(re.search(r"^voluntary_ctxt_switches:\s+(\d+)", status, re.M)[1])

    before = sleeps()
    wait_until(lambda: sleeps() > before + 10, "the loop to go on sleeping")
    resource.prlimit(watch.process.pid, resource.RLIMIT_NOFILE, limit)
    caller.wait(None)
    assert watch.status()["dumps"] == 0 and "accept" not in watch.process.stderr


def test_snap_prints_a_path_that_opens_whatever_its_bytes():
    folder = b"caf\xe9\tdumps"
    recorder = start(program("kymo"), "watch", "--dir", folder, "--after=0", "--memory=1M",
                     "--sources=spans", "sleep", "600")
    recorder.wait_for("keeping the last")
    with open("printed", "wb") as printed:
        kymo("snap", "--dir", folder, stdout=printed)
    dump, = os.listdir(folder)
    assert Path("printed").read_bytes() == os.path.realpath(folder + b"/" + dump) + b"\n"


def test_a_signal_ends_the_wait_for_a_stuck_hook():
    hook = script("trap 'echo hook stopped' TERM; echo hook runs; while :; do sleep 0.1; done")
    recorder = start(program("kymo"), "watch", "--dir=dumps", "--on=exit", "--on-dump", hook,
                     "--sources=spans", "sh", "-c", "exit 3")
    recorder.wait_for("hook runs")
    recorder.wait_for("waiting for .* to end")
    recorder.stop(signal.SIGTERM, status=3)
    wait_until(lambda: "hook stopped" in recorder.stdout, "the hook to get the signal")


def test_the_hook_takes_none_of_the_input():
    kymo("watch", "--dir=dumps", "--on=exit", "--on-dump", script("cat >taken"), "--sources=spans",
         "true", input="for the command")
    assert Path("taken").read_text() == ""


def test_snap_and_status():
    watch = Watch("--keep=1s")
    watch.order("sleep=1100", "spans=100")
    for reason in ("why \033[2J?", "and again"):
        assert [(mark["name"], mark["detail"]) for mark in own_events(watch.snap(reason), "trigger")
                ] == [("snap", reason)]

    status = watch.status()
    spans, = (source for source in status["sources"] if source["name"] == "spans")
    assert (spans["events"], spans["lost"], spans["history_seconds"]) == (200, 0, 1)
    assert (status["dumps"], status["dir"]) == (2, str(Path("dumps").resolve()))
    assert status["cpu_seconds"] > 0 and status["resident_bytes"] > 1 << 20
    assert re.search(r"^spans +1.00 s .* 200 +0$", kymo("status", "--dir=dumps").stdout, re.M)
    assert "no such flight recorder" in kymo("snap", "--dir=.", status=125).stderr


def test_only_the_owner_can_snap(nobody):
    need_root()
    watch = Watch()
    for command in ("snap", "status"):
        assert "try sudo" in nobody.kymo(command, "-p", watch.process.pid, status=125).stderr
    assert saved() == []


@pytest.mark.plain
def test_memory_is_reserved_up_front():
    watch = Watch("--memory=48M", sources=None)
    status = Path(f"/proc/{watch.process.pid}/status").read_text()
    assert int(re.search(r"^RssAnon:\s+(\d+) kB", status, re.M)[1]) > (48 + 8) << 10


def test_a_dump_has_the_programs_that_came_while_the_recorder_was_held_up():
    watch = Watch()
    os.kill(watch.process.pid, signal.SIGSTOP)
    watch.order("churn=150")
    snap = start(program("kymo"), "snap", "--pid", watch.process.pid)
    wait_until(lambda: "(kymo) S" in Path(f"/proc/{snap.pid}/stat").read_text())
    os.kill(watch.process.pid, signal.SIGCONT)
    assert count(Trace(snap.wait().stdout.strip()), "brief") == 2 * 150


def test_a_trigger_that_nothing_watches_is_an_error():
    result = kymo("watch", "--dir=dumps", "--sources=procs", "--on=slow=a:1s", "touch", "ran",
                  status=125)
    assert "needs the spans source" in result.stderr and not Path("ran").exists()


def test_a_full_disk_loses_one_dump():
    need_root()
    mount = 'mkdir dumps; mount -t tmpfs -o size=1m none dumps; exec "$@"'
    watch = Watch(before=("unshare", "-m", "sh", "-c", mount, "-"))
    inside = Path(f"/proc/{watch.process.pid}/cwd/dumps")
    (inside / "filler").write_bytes(bytes(1 << 20))
    watch.order("spans=50")
    assert "No space left on device" in watch.ask("snap", status=125).stderr
    assert os.listdir(inside) == ["filler"]

    (inside / "filler").unlink()
    run("cp", inside / Path(watch.ask("snap").stdout.strip()).name, "dump")
    assert count(Trace("dump").assert_healthy()) == 50
    assert (watch.status()["dumps"], watch.status()["failed_dumps"]) == (1, 1)


@pytest.mark.plain
def test_after_a_hundred_wraps_everything_is_named_and_nests():
    need_root()
    watch = Watch("--memory=2M", "-F", "999", sources=None)
    watch.order("begin=outer", "hang=sleeper", "begin=inner", "burn=20")
    for _ in range(10):  # each round's 16-byte spans fill the memory more than ten times
        watch.order("rate=0", "churn=5", "rate=4000000", "spans=1400000")
    watch.order("churn=5", "burn=50", "spans=1000")
    trace = watch.snap()

    assert set(trace.rows(
        "select s.name, parent.name, thread.name, process.name is not null from slice s"
        " left join slice parent on parent.id = s.parent_id join thread_track t on t.id ="
        " s.track_id join thread using (utid) left join process using (upid)"
        " where coalesce(s.category, '') not like 'kymo%'")) == {
            ("outer", None, "flight-puppet", 1), ("inner", "outer", "flight-puppet", 1),
            ("step", "inner", "flight-puppet", 1), ("hang", None, "sleeper", 1),
            ("brief", None, "brief-thread", 1), ("brief", None, "brief-child", 1)}
    frames = trace.column(
        "select f.name from stack_profile_frame f join stack_profile_mapping m on m.id = f.mapping"
        " where m.name like '%flight-puppet'")
    assert all(frames) and {"main", "burn_ms"} <= set(frames)

    start_ns = trace.value("select ts from slice where name = 'recording'")
    sources = {source["source"]: source for source in own_events(trace, "source")}
    assert sources["spans"]["from_ns"] > start_ns == sources["procs"]["from_ns"]


@pytest.mark.plain
def test_a_storm_of_switches_does_not_evict_quiet_spans():
    need_root()
    watch = Watch("--memory=1M", sources="spans,sched")
    watch.order("spans=1000")

    def sched_is_cut():
        watch.order("switches=20000")
        history = {s["name"]: s["history_seconds"] for s in watch.status()["sources"]}
        return history["sched"] < history["spans"] / 2

    wait_until(sched_is_cut, "the scheduling history to wrap")
    assert count(Trace(watch.ask("snap").stdout.strip())) == 1000
