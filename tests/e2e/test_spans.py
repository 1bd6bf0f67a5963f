"""libkymo and the spans source, judged by Perfetto's engine."""
import fcntl
import json
import os
import re
import signal
import sys
import termios
from pathlib import Path
from subprocess import PIPE

import pytest

from harness import (ROOT, WITH_TRACEFS, Trace, kymo, need, need_program, need_root, program,
                     record, run, start, wait_until)
from locked_file import locked

SCENES = program("spans-scenes")
OURS = """select s.*, t.tid, t.name as thread, p.pid from slice s
          join thread_track k on k.id = s.track_id join thread t using (utid)
          join process p using (upid)"""


def spans(*command, options=(), **more):
    return record("--sources", "spans", *options, "--", *command, **more)


def counts(trace):
    return dict(trace.rows(f"select name, count(*) as n from ({OURS}) group by name"))


def argument(trace, span, key):
    return trace.value("select extract_arg(arg_set_id, ?) as a from slice where name = ?",
                       f"debug.{key}", span)


class Puppet:
    """The puppet scene, alone or as the command of a recorder."""

    def __init__(self, *recorder):
        self.process = start(*recorder, SCENES, "puppet", stdin=PIPE)
        self.lines = 0
        self.do("nothing -")

    def do(self, *lines):
        for line in lines:
            self.process.send(line + "\n")
        self.lines += len(lines)
        self.process.wait_for(rf"done {self.lines}\n")

    def finish(self):
        self.process.popen.stdin.close()
        return self.process.wait()


@pytest.mark.concurrent
@pytest.mark.parametrize("build", ["spans-scenes", "spans-static", "spans-shared"])
def test_every_kind_of_event(build):
    trace = spans(program(build), "api", "made later")
    found = trace.rows(f"select name, depth, coalesce(category, '') as c from ({OURS}) order by ts")
    assert found == [
        ("constructor", 0, "life"), ("api", 0, ""), ("query", 1, "db"), ("packet", 2, "net.debug"),
        ("made later", 3, "net.send"), ("plain", 1, "db"), ("ask", 1, ""), ("reply", 0, "")]
    values = [argument(trace, "api", key) for key in "int uint real text part long".split()]
    assert values == [-3, 4, 0.5, "café", "ab", "x" * 4093 + "…"]
    assert trace.column("select value from counter order by ts") == [-2, 1.5, 3]
    assert trace.value("select count(distinct track_id) as n from counter") == 1
    assert trace.rows("""select a.name as a, b.name as b from flow join slice a on a.id = slice_out
                         join slice b on b.id = slice_in""") == [("ask", "reply")]
    assert trace.value("select dur from slice where name = 'request'") > 0
    assert trace.value(f"select thread from ({OURS}) where name = 'reply'") == "helper"
    assert trace.result.summary["spans"] == (18, 0)


def test_categories_leave_spans_out_and_keep_the_nesting():
    trace = spans(SCENES, "api", "sent", options=["--categories", "net.*,-net.debug"])
    assert trace.rows(f"select name, depth from ({OURS}) where dur >= 0 order by ts") == [
        ("api", 0), ("sent", 1), ("ask", 1), ("reply", 0)]
    assert "end a pattern" in kymo("record", "--categories", "*x", "true", status=125).stderr


def test_more_names_than_a_sequence_keeps():
    found = counts(spans(SCENES, "names", 20000))
    assert found == {"constructor": 1, "step": 20000, **{f"name {i}": 1 for i in range(20000)}}


def test_text_is_right_however_often_it_comes():
    count, stems = 17000, ["plain", "漢", "bad\ufffd"]
    often = [f"{stems[i % 3]} {i % 50}" for i in range(count)]
    seldom = [f"{stems[i // 4 % 3]} {i // 4}" for i in range(count)]
    once = [f"{stems[i % 3]} {i:0{i % 120}}" for i in range(count)]
    trace = spans(SCENES, "texts", count, options=["--compress", "none"])
    values = ", ".join(f"extract_arg(s.arg_set_id, 'debug.{key}') as {key}"
                       for key in ("i", "often", "seldom", "once"))
    assert trace.rows(f"""select s.name, k.name as track, {values} from slice s
                          join process_track k on k.id = track_id where dur >= 0 order by i"""
                      ) == list(zip(often, often, range(count), often, seldom, once))
    assert trace.rows(f"select name, category from ({OURS}) order by ts")[1:] == list(
        zip(often, once))
    kymo("export", "-o", "out.json", trace.path)
    events = json.loads(Path("out.json").read_text())["traceEvents"]
    assert [(event["name"], event["args"]["often"], event["args"]["once"]) for event in events
            if "once" in event.get("args", ())] == list(zip(often, often, once))
    # Each track needs its name, but most of the three other uses of it are interned.
    assert len(re.findall(rb"\x08plain [1-4]\d", Path(trace.path).read_bytes())) < 2 * sum(
        bool(re.fullmatch(r"plain [1-4]\d", text)) for text in often)


def test_every_bit_of_an_async_id_counts():
    assert spans(SCENES, "ids").rows(
        """select category, depth, extract_arg(arg_set_id, 'debug.begun') as begun,
                  extract_arg(arg_set_id, 'debug.ended') as ended
           from slice where name = 'job' order by begun""") == [("web", 0, n, n) for n in range(65)]


def test_each_site_keeps_its_own_names():
    rows = spans(program("spans-sites")).rows(
        f"select name, category, key, int_value from ({OURS}) join args using (arg_set_id)")
    assert len(rows) == 2 * (20000 + 20 * 320)
    assert rows == [(f"s{n}", "named", "debug.n", n) if n >= 10000
                    else (f"s{n}", f"c{n}", f"debug.a{n}", n) for *_, n in rows]


def test_spans_past_the_depth_limit_count_as_lost():
    trace = spans(SCENES, "deep", 600)
    assert counts(trace)["deep"] == 254 and trace.result.summary["spans"].lost == 2 * (600 - 254)
    assert trace.column("select depth from slice where name in ('deep', 'bottom')"
                        " order by id") == list(range(255))
    assert trace.value("select depth from slice where name = 'step'") == 0


@pytest.mark.parametrize("death", [0, signal.SIGSEGV, signal.SIGKILL])
def test_sudden_death_loses_nothing(death):
    trace = spans(program("spans-static"), "die", int(death), status=None)
    assert counts(trace)["step"] == 1001
    assert trace.column("select name from slice where dur < 0 order by 1") == ["asleep", "dying"]


def test_brief_programs_are_complete():
    trace = spans("sh", "-c", 'for i in $(seq 100); do "$0" brief; done', program("spans-static"))
    assert counts(trace) == {"constructor": 100, "step": 100, "atexit": 100}
    assert trace.value(f"select count(distinct pid) as n from ({OURS})") == 100


def test_sleeping_threads_do_not_starve_busy_ones():
    trace = spans(program("spans-static"), "crowd", 100000)
    assert counts(trace) == {"constructor": 1, "asleep": 1000, "step": 401000}


@pytest.mark.plain
def test_short_threads_share_memory():
    trace = spans(SCENES, "churn", 10000)
    assert counts(trace)["step"] == 10000 and trace.result.summary["spans"].lost == 0
    # A chunk each would be 21 MB; this holds even if the recorder never gets to run.
    assert int(trace.result.stdout) < 1400
    assert run(SCENES, "churn", 2000).stdout == "0\n"


@pytest.mark.parametrize("raw", [0, 1])
def test_fork_in_a_span_while_another_thread_writes(raw):
    trace = spans(program("spans-static"), "forks", raw)
    assert counts(trace) == {"constructor": 1, "parent": 1, "child": 10, "step": 100020}
    assert trace.value(f"""select count(*) as n from ({OURS}) where name = 'child' and depth = 0
                           and pid = tid and pid = extract_arg(arg_set_id, 'debug.pid')""") == 10


def test_exec_ends_open_spans():
    trace = spans(SCENES, "execs")
    assert trace.rows(f"select name, depth from ({OURS}) where dur >= 0 order by ts") == [
        (name, 0) for name in ("constructor", "before exec", "constructor", "step", "atexit")]


def test_recording_waits_for_a_daemon():
    assert counts(spans(program("spans-static"), "daemon")) == {"constructor": 1, "daemon": 1}


def test_signal_handlers():
    trace = spans(SCENES, "signals", 200000)
    assert counts(trace) == {"constructor": 1, "step": 200000, "handler": int(trace.result.stdout)}
    assert trace.value("select count(*) as n from slice where dur < 0") == 0


@pytest.mark.parametrize("build", ["spans-scenes", "spans-shared"])
def test_unloaded_plugins(build):
    trace = spans(program(build), "plugins", program("spans-plugin.so"))
    assert counts(trace) == {"constructor": 1, "plugin": 50, "unloading": 50}


@pytest.mark.parametrize("options", [[], ["--no-tsc"]])
def test_times_are_boottime(options):
    trace = spans(SCENES, "timed", 30, options=options)
    bounds = [tuple(map(int, line.split())) for line in trace.result.stdout.splitlines()]
    times = trace.column("select ts from slice where name = 'sleep' order by ts")
    assert len(times) == 30
    assert all(low - 5000 <= time <= high + 5000 for time, (low, high) in zip(times, bounds))


@pytest.mark.parametrize("options", [[], ["--no-tsc"]])
def test_pid_mount_and_time_namespaces(options):
    need_root()
    shift_s = 5000
    trace = spans("unshare", "-pfmT", "--mount-proc", f"--boottime={shift_s}", SCENES, "timed", 3,
                  options=options)
    low, high = (int(word) - shift_s * 10**9 for word in trace.result.stdout.split()[:2])
    first = trace.row(f"select ts, pid, tid from ({OURS}) where name = 'sleep' order by ts limit 1")
    assert low - 5000 <= first.ts <= high + 5000 and first.pid == first.tid != 1


def test_pause_stops_samples_and_not_spans():
    need_root()
    trace = record("--sources", "spans,stacks", "-F", 1000, "--", program("spans-static"), "pauses")
    samples = dict(trace.rows(f"""
        select name, (select count(*) from perf_sample p where p.ts between s.ts and s.ts + s.dur) n
        from ({OURS}) s where name in ('paused', 'resumed')"""))
    assert samples["paused"] == 0 < samples["resumed"]


def test_a_span_holds_its_sleep():
    need_root()
    run(*WITH_TRACEFS, program("kymo"), "record", "-o", "t", "--sources", "spans,sched,procs", "--",
        SCENES, "timed", 5)
    assert Trace("t").value("""
        select count(distinct s.id) as n from slice s join thread_track k on k.id = s.track_id
        join thread_state z on z.utid = k.utid and z.state = 'S'
        where s.name = 'sleep' and z.ts > s.ts and z.ts + z.dur < s.ts + s.dur""") == 5


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_garbage_harms_only_its_producer(seed):
    trace = spans("sh", "-c", f'"$0" scribble {seed}; "$0" api x', program("spans-static"))
    assert counts(trace)["api"] == counts(trace)["reply"] == 1
    assert "damaged its shared memory" in trace.result.stderr


@pytest.mark.plain
def test_a_stopped_recorder_counts_every_loss():
    puppet = Puppet(program("kymo"), "record", "-o", "t", "--sources", "spans", "--")
    puppet.do("begin outer", "begin cut")
    puppet.process.signal(signal.SIGSTOP)
    puppet.do("steps 2500000", "end -", "begin unseen")
    puppet.process.signal(signal.SIGCONT)
    puppet.do("shrink 8000", "begin after", "end -", "end -", "begin last", "end -", "end -")
    summary = puppet.finish().summary["spans"]
    assert summary.lost > 0 and summary.events + summary.lost == 1 + 2 * (2500000 + 5)
    trace = Trace("t")
    trace.assert_healthy()
    assert trace.rows(f"""select name, depth from ({OURS}) where name != 'step' and dur > 0
                          order by ts""") == [("outer", 0), ("cut", 1), ("after", 1), ("last", 1)]
    assert argument(trace, "cut", "kymo_end_lost") == 1


def unread_bytes(pipe):
    return int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), sys.byteorder)


def test_spans_nest_after_blocks_that_a_stalled_output_lost():
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        puppet = Puppet(program("kymo"), "record", "-o", "pipe", "--sources", "spans", "--memory",
                        "1M", "--compress", "none", "--")
        puppet.do("begin outer", "begin interrupted")
        data = bytearray()
        wait_until(lambda: data.extend(pipe.read() or b"") or b"interrupted" in data)
        puppet.do("steps 30000")  # ten times what the pipe holds, so the encoder stalls
        wait_until(lambda: unread_bytes(pipe) > 32768, "the pipe to fill")
        puppet.do("steps 170000", "end -", "begin unseen", "begin inner", "steps 100000",
                  "shrink 1000", "end -", "end -", "end -")
        puppet.process.popen.stdin.close()
        os.set_blocking(pipe.fileno(), True)
        Path("t").write_bytes(data + pipe.read())
    summary = puppet.process.wait().summary["spans"]
    assert summary.lost > 0 and summary.events + summary.lost == 1 + 2 * (300000 + 4)
    trace = Trace("t")
    trace.assert_healthy()
    assert trace.rows(f"""select name, depth from ({OURS}) where name != 'step' and dur >= 0
                          order by ts""") == [
        ("constructor", 0), ("outer", 0), ("interrupted", 1), ("unseen", 1), ("inner", 2)]
    assert argument(trace, "interrupted", "kymo_end_lost") == 1
    assert trace.value("select depth from slice where name = 'step' order by ts desc limit 1") == 3


def test_a_killed_recorders_file_holds_what_came_before():
    puppet = Puppet()
    recorder = attach(puppet, "t", "--compress", "none")
    puppet.do("await on", "steps 1000", "begin latest")
    wait_until(lambda: b"latest" in Path("t").read_bytes())
    recorder.stop(signal.SIGKILL)
    assert counts(Trace("t")) == {"step": 1000, "latest": 1}


def test_a_library_of_another_version_is_named():
    newer = """if True:
        import fcntl, os, socket, struct
        memory = os.memfd_create("kymo-spans", os.MFD_ALLOW_SEALING)
        os.write(memory, struct.pack("II", 0, 999))
        seals = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
        fcntl.fcntl(memory, fcntl.F_ADD_SEALS, seals)
        recorder, token = (int(n, 16) for n in os.environ["KYMO_RECORDING"].split(":")[1:3])
        peer = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        peer.connect(f"\\0kymo-recording-{recorder:08x}")
        socket.send_fds(peer, [struct.pack("QQ", 999, token)], [memory])"""
    assert "its libkymo speaks another version" in spans(sys.executable, "-c", newer).result.stderr


def test_a_setuid_program_ignores_what_it_inherits(nobody):
    need_root()
    need(not os.statvfs(nobody.folder).f_flag & os.ST_NOSUID, "the test's folder is nosuid")
    copy = nobody.program("spans-static")
    os.chown(copy, nobody.uid, nobody.gid)
    command = "sh", "-c", '"$0" brief; env -i "$0" brief', copy
    assert counts(spans(*command))["constructor"] == 2
    copy.chmod(0o4700)
    assert "constructor" not in counts(spans(*command))


def attach(puppet, output, *options):
    return start(program("kymo"), "record", "-o", output, "--sources", "spans", *options, "-p",
                 puppet.process.pid)


@pytest.mark.concurrent
def test_attach_after_a_killed_recorder_and_beside_a_live_one():
    puppet = Puppet()
    first = attach(puppet, "first")
    puppet.do("await on", "begin old", "steps 100")
    other = kymo("record", "-o", "other", "--sources", "spans", "-d", "10ms",
                 "-p", puppet.process.pid)
    assert "feeds another recorder" in other.stderr
    first.stop(signal.SIGKILL)
    puppet.do("steps 2500000")
    second = attach(puppet, "second")
    wait_until(lambda: Path("second").exists() and Path("second").stat().st_size)
    puppet.do("steps 1000", "end -", "steps 1")
    assert second.stop(signal.SIGINT).summary["spans"] == (2002, 0)
    puppet.do("await off")
    assert Trace("second").rows("select depth, count(*) as n from slice where name = 'step'") == [
        (0, 1001)]


def shared_kib(process):
    return int(re.search(r"RssShmem:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])


@pytest.mark.parametrize("backlog, most_kib", [(0, 400), (2500000, 4400)])
def test_a_program_switches_off_when_its_recorder_is_killed(backlog, most_kib):
    puppet = Puppet()
    recorder = attach(puppet, "t")
    puppet.do("await on")
    recorder.signal(signal.SIGSTOP)
    puppet.do(f"steps {backlog}", "await on")
    recorder.stop(signal.SIGKILL)
    puppet.do("steps 100000", "await off", "steps 2500000")
    # A page that has been used keeps 4 of its 32 KiB.
    assert shared_kib(puppet.process) < most_kib


@pytest.mark.parametrize("wrapper", ["env", "env -i unshare -n"])
def test_a_program_does_not_give_up_on_a_recorder_that_has_yet_to_answer(wrapper):
    if "unshare" in wrapper:
        need_root()
    script = f'kill -STOP $PPID; {wrapper} "$0" puppet; kill -CONT $PPID'
    trace = spans("sh", "-c", script, program("spans-static"), input="steps 200000")
    assert trace.result.summary["spans"] == (400001, 0)


@pytest.mark.parametrize("wrapper", ["env -i", "unshare -n", "env -i unshare -npfm --mount-proc"])
def test_a_program_without_our_environment_or_network_is_whole(wrapper):
    if "unshare" in wrapper:
        need_root()
    trace = spans("sh", "-c", f'{wrapper} "$0" brief; {wrapper} "$0" forks; {wrapper} "$0" api x',
                  program("spans-static"), options=["--categories=-db,-net.*"])
    # Brief threads in a pid namespace are on tracks of their own, which counts() leaves out.
    found = dict(trace.rows("select name, count(*) as n from slice group by name"))
    assert found.items() >= {"constructor": 3, "atexit": 1, "child": 10, "step": 100021}.items()
    assert found["api"] == 1 and "query" not in found
    assert "missing" not in trace.result.stderr


def test_a_program_that_cannot_announce_itself_is_found_with_a_note():
    puppet = Puppet(program("kymo"), "record", "-o", "t", "--sources", "spans", "--", "bash", "-c",
                    'exec setsid env -i "$@" 1023>&-', "-")
    puppet.do("await on", "steps 10")
    result = puppet.finish()
    assert result.summary["spans"] == (20, 0) and "the first spans of" in result.stderr


@pytest.mark.parametrize("recorder_sleeps", [False, True])
def test_a_brief_program_that_cannot_announce_itself_is_noted(recorder_sleeps):
    stop = "STOP" if recorder_sleeps else "CONT"
    script = f'kill -{stop} $PPID; env -i "$0" brief 1023>&-; kill -CONT $PPID'
    assert "the first spans of" in spans("bash", "-c", script, SCENES).result.stderr


def test_a_stranger_in_the_commands_process_group_is_left_alone():
    script = """mkfifo started ended
        "$0" record --sources spans -- sh -c ': >started; : <ended' &
        : <started; "$1" timed 10; : >ended; wait"""
    assert run("sh", "-c", script, program("kymo"), SCENES).summary["spans"] == (0, 0)


def test_the_innermost_recorder_gets_a_program_without_the_environment():
    outer = spans(program("kymo"), "record", "-o", "inner", "--sources", "spans", "--", "env", "-i",
                  program("spans-static"), "brief")
    assert counts(outer) == {}
    assert counts(Trace("inner")) == {"constructor": 1, "step": 1, "atexit": 1}


def test_a_users_descriptor_is_not_replaced_by_the_door():
    run("bash", "-c", '"$0" record --sources spans -- bash -c "echo kept >&1023" 1023>file',
        program("kymo"))
    assert Path("file").read_text() == "kept\n"


def watch(*options, command=()):
    return Puppet(program("kymo"), "watch", "--dir", "dumps", "--sources", "spans", "--after", "0",
                  "--memory", "8M", *options, "--", *command)


def saved(puppet):
    dumps = wait_until(lambda: list(Path("dumps").glob("*.pftrace")))
    puppet.finish()
    trace = Trace(dumps[0])
    trace.assert_healthy()
    return trace


@pytest.mark.concurrent
def test_a_dump_nests_under_spans_from_before_its_window():
    puppet = watch("--on", "app", "--memory", "4M")
    puppet.do("begin outer", "begin inner", "async job", "steps 300000", "trigger broken")
    trace = saved(puppet)
    assert trace.column("select distinct depth from slice where name = 'step'") == [2]
    assert 0 < counts(trace)["step"] < 300000
    assert set(trace.column("select name from slice where dur < 0")) == {"inner", "job", "outer"}
    assert argument(trace, "trigger", "detail").endswith(": broken")


@pytest.mark.concurrent
def test_a_program_that_holds_its_memorys_lock_does_not_stall_draining():
    puppet = watch("--on", "app", command=["sh", "-c", 'echo pid $$; exec "$0" "$1"'])
    pid = puppet.process.wait_for(r"pid (\d+)\n")[1]
    memfd = next(path for path in Path(f"/proc/{pid}/fd").iterdir()
                 if "kymo-spans" in os.readlink(path))
    threads = Path(f"/proc/{puppet.process.pid}/task")
    with open(memfd, "r+b") as file:
        with locked(file.fileno(), os.fstat(file.fileno()).st_size - 1):
            puppet.do("steps 100000")
            wait_until(lambda: "kymo-sweep" in run("grep", "-sh", "", *threads.glob("*/comm"),
                                                   status=None).stdout)
            puppet.do("steps 1000", "trigger locked")
            wait_until(lambda: list(Path("dumps").glob("*.pftrace")))
            held = os.fstat(file.fileno()).st_blocks
        wait_until(lambda: os.fstat(file.fileno()).st_blocks < held / 2)
    assert counts(saved(puppet))["step"] == 101000


def test_a_dump_has_just_the_async_spans_that_are_still_open():
    puppet = watch("--on", "app", "--memory", "4M")
    puppet.do("jobs 1000", "steps 300000", "trigger broken")
    found = saved(puppet).column("""select extract_arg(arg_set_id, 'debug.id') as n from slice
                                    where name in ('job', 'nap') order by n""")
    assert found == list(range(100, 1001, 100))


def test_an_async_span_that_ends_late_is_slow():
    puppet = watch("--on", "slow=nap:4ms")
    puppet.do("jobs 0")
    assert argument(saved(puppet), "trigger", "subject") == "nap"


@pytest.mark.parametrize("verb", ["begin", "async"])
def test_a_span_that_never_ends_is_slow(verb):
    puppet = watch("--on", "slow=stuck:600ms", "--keep", "100ms")
    puppet.do("begin stuck", "end -", "begin other", f"{verb} stuck")
    trace = saved(puppet)
    assert argument(trace, "trigger", "subject") == "stuck"
    fired = trace.value("select ts from slice where name = 'trigger'")
    assert fired - trace.value("select ts from slice where name = 'stuck' and dur < 0") == 600e6


def test_a_span_that_ends_late_is_slow():
    puppet = watch("--on", "slow=sleep:15ms", command=["sh", "-c", '"$0" timed 1; exec "$0" "$1"'])
    assert argument(saved(puppet), "trigger", "subject") == "sleep"


@pytest.mark.plain
def test_whole_machine(guest):
    guest.run("""
        cp "$(which spans-static)" /run/scenes
        play() { printf 'await on begin %s end -' "$1" | "${@:2}" /run/scenes puppet; }
        play before & before=$!
        until grep -qs kymo-spans /proc/[0-9]*/maps; do sleep 0.1; done
        kymo record -o all.pftrace -a --sources spans --categories=-mine & recorder=$!
        wait $before
        play after
        play other setpriv --reuid=65534
        play apart unshare -n
        play launched kymo record -o own.pftrace --sources spans --
        # Without its environment and door, the command falls to the machine's recorder at first.
        printf 'await on category mine begin claimed end -' |
            kymo record -o claim.pftrace --sources spans -- \\
                bash -c 'exec setsid env -i /run/scenes puppet 1023>&-'
        kill -TERM $recorder
        wait $recorder

        # Only memory may push spans out, however slow the guest is.
        kymo watch --dir dumps --sources spans --memory 1M --keep 1h --after 0 --on exit &
        recorder=$!
        play quiet
        for i in 1 2; do echo await on steps 50000 | setpriv --reuid=65534 /run/scenes puppet; done
        kill -TERM $recorder
        wait $recorder""")
    found = counts(Trace(guest.folder / "all.pftrace")).keys() - {"constructor"}
    assert found == {"before", "after", "other", "apart"}
    assert "launched" in counts(Trace(guest.folder / "own.pftrace"))
    assert "claimed" in counts(Trace(guest.folder / "claim.pftrace"))
    kept = counts(Trace(next(guest.folder.glob("dumps/*.pftrace"))))
    assert kept["quiet"] == 1 and 0 < kept["step"] < 100000


@pytest.mark.plain
def test_installed_library():
    prefix = Path("prefix").resolve()
    run("cmake", "-S", ROOT, "-B", "alone", "-DKYMO_RECORDER=OFF", "-DCMAKE_INSTALL_LIBDIR=lib",
        f"-DCMAKE_INSTALL_PREFIX={prefix}")
    run("cmake", "--build", "alone", "--target", "install", "-j2")
    source = """#include <kymo.h>
        int main(int argc, char **argv)
        {
            KYMO_SCOPE("main", KYMO_STR("self", argv[0]));
            KYMO_COUNTER("arguments", argc);
            kymo_trigger("done");
            return 0;
        }
    """
    for name in "user.c", "user.cc":
        Path(name).write_text(source)
    Path("CMakeLists.txt").write_text("""cmake_minimum_required(VERSION 3.18)
        project(user C)
        find_package(kymo 0.1 REQUIRED)
        add_executable(user user.c)
        target_link_libraries(user kymo::kymo)""")
    run("cmake", "-S", ".", "-B", "user", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", "user")
    flags = run("pkg-config", "--cflags", "--libs", "kymo",
                env={"PKG_CONFIG_PATH": os.fspath(prefix / "lib/pkgconfig")}).stdout.split()
    strict = ["-Wall", "-Wextra", "-Wpedantic", "-Wconversion", "-Werror",
              f"-Wl,-rpath,{prefix}/lib"]
    run(need_program("g++"), "-std=c++11", "-Wold-style-cast", *strict, "user.cc", *flags,
        "-o", "cc")
    run("cc", "-std=c11", *strict, "user.c", *flags, "-o", "c")
    run("cc", "-std=c11", "-DKYMO_DISABLE", *strict, f"-I{prefix}/include", "user.c", "-o", "off")
    trace = spans("sh", "-c", "user/user; ./cc; ./c; ./off")
    assert counts(trace) == {"main": 3, "kymo_trigger": 3}


def test_threads_of_a_process_that_is_gone_before_the_recorder_looks():
    script = 'kill -STOP $PPID; "$0" api x; kill -CONT $PPID'
    assert counts(spans("sh", "-c", script, program("spans-static")))["reply"] == 1
