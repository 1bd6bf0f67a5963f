"""The stacks source: what samples say, and that they are all there."""

import collections
import os
import re
import shutil
import signal
import struct
from pathlib import Path

import pytest

from harness import BIN, Trace, kymo, need_program, need_root, program, record, run, wait_until
from perf_support import (MAIN_TO_SPIN, WORKLOAD, Recording, Workload, assert_share, attach, count,
                          counter_totals, open_files, samples, thread_states)

# Each call=N step then gives exactly N samples.
EACH_CALL = ("--sample-event", "syscalls:sys_enter_getppid")
ONE_CPU = ("taskset", "-c", min(os.sched_getaffinity(0)))


def sample(*arguments, **options):
    return record("--sources", "stacks", *arguments, **options)


def after_start(trace):
    """The samples but for those of loading and leaving, which a slow machine has many of."""
    found = samples(trace)
    inside = [i for i, sample in enumerate(found) if ";main;" in sample.stack]
    return found[inside[0]:inside[-1] + 1] if inside else found


@pytest.mark.parametrize("linked", ["workload", "fixed", "static", "shared", "pointers"])
def test_the_whole_stack_however_the_program_was_linked(linked):
    trace = sample("--", program(f"perf-{linked}"), "spin=300")
    found = after_start(trace)
    assert_share(found, MAIN_TO_SPIN, 0.99, at_least=250)
    assert sum(sample.stack.startswith(";_start;") for sample in found) >= 0.99 * len(found)
    assert trace.result.summary["stacks"].events == trace.value("select count(*) from perf_sample")


def test_stacks_cross_the_vdso_and_signal_frames():
    found = after_start(sample("--", WORKLOAD, "clock=4000000", "signal=100"))
    handled = [sample for sample in found if ";handler;spin;" in sample.stack]
    assert_share(handled, ";main;interrupt;", 1)
    assert_share([sample for sample in found if sample not in handled], ";main;read_clock;", 0.95)


def test_a_deep_stack_is_finished_from_frame_pointers_or_else_marked_as_cut():
    finished = after_start(sample("--", program("perf-pointers"), "deep=150"))
    assert_share(finished, ";main;deep;" + "descend;" * 60 + "a;b;spin;", 0.97)
    trace = sample("--", WORKLOAD, "deep=150")
    cut = [sample for sample in samples(trace) if ";a;b;spin;" in sample.stack]
    assert_share(cut, ";[cut];descend;", 1)
    assert "of stacks were cut" in trace.result.stderr


def test_rings_are_shared_among_the_cpus_that_are_there():
    need_root()
    Path("possible").write_text("0-239\n")
    result = run("unshare", "--mount", "sh", "-c",
                 'mount --bind possible /sys/devices/system/cpu/possible && exec "$@"', "-",
                 program("kymo"), "record", "--sources", "stacks", "--", "true")
    assert ("stacks are sampled at" in result.stderr) == (os.cpu_count() > 64)


def test_kernel_frames_follow_the_users_and_hide_their_addresses():
    need_root()
    trace = sample("--sample-event", "cs", "--sample-period", 1, "--", WORKLOAD, "nap=10")
    pattern = r";main;nap;usleep;.*_sys_clock_nanosleep;.*;do_nanosleep;schedule;"
    assert sum(bool(re.search(pattern, sample.stack)) for sample in samples(trace)) == 10
    assert trace.column("select distinct rel_pc from stack_profile_frame f join"
                        " stack_profile_mapping m on m.id = mapping where m.name like '%[kernel]'"
                        ) == [0]


def test_a_stripped_file_keeps_its_build_id_and_addresses():
    run(need_program("strip"), "-o", "stripped", WORKLOAD)
    trace = sample("--", "./stripped", "spin=100")
    build_id, address, name = trace.row(
        "select build_id, rel_pc, f.name from perf_sample join stack_profile_callsite c"
        " on c.id = callsite_id join stack_profile_frame f on f.id = frame_id"
        " join stack_profile_mapping m on m.id = mapping"
        " where m.name = ? group by f.id order by count(*) desc limit 1", f"{Path.cwd()}/stripped")
    assert not name
    assert f"Build ID: {build_id}\n" in run("readelf", "-n", WORKLOAD).stdout
    assert run("addr2line", "-fe", WORKLOAD, hex(address)).stdout.split()[0] == "spin"


def test_stack_bytes_never_reach_the_file():
    secret = "hunter2-" * 8
    trace = sample("--compress", "none", "--", WORKLOAD, "spin=50", env={"SECRET": secret})
    assert count(samples(trace), MAIN_TO_SPIN) > 20
    assert secret.encode() not in trace.path.read_bytes()


def test_a_library_is_named_for_its_own_time_at_an_address_that_two_had():
    found = samples(sample("--", WORKLOAD, f"visit={BIN}/libperf-spin.so",
                           f"visit={BIN}/libperf-spun.so"))
    names = [name for s in found for name in re.findall(";main;visit;(spin|spun);", s.stack)]
    assert names == sorted(names) and min(names.count("spin"), names.count("spun")) > 80


def test_short_processes_are_named_even_in_a_mount_namespace_that_ends_with_them():
    need_root()
    os.mkdir("inside")
    # The path leads to another program outside.
    shutil.copy(program("perf-twin"), "inside/app")
    script = f"mount -t tmpfs none inside && cp {program('perf-fixed')} inside/app"
    found = samples(sample("--", "sh", "-c", f"{WORKLOAD} spin=50;"
                           f" unshare -m sh -c '{script} && exec inside/app spin=50'"))
    for name in ("perf-workload", "app"):
        assert count([sample for sample in found if sample.thread == name], MAIN_TO_SPIN) >= 45
    assert count(found, "spun") == 0


@pytest.mark.parametrize("kymo_inside", [False, True])
def test_a_pid_namespace_has_the_ids_that_the_recorder_sees(kymo_inside):
    need_root()
    unshare = ("unshare", "--pid", "--fork", "--mount-proc")
    recorder = (program("kymo"), "record", "-o", "trace", "--sources", "stacks,procs", "--")
    prefix = unshare + recorder if kymo_inside else recorder + unshare
    workload = Workload(*prefix, WORKLOAD)
    workload.do("spin=100")
    found = samples(Trace("trace", workload.finish()).assert_healthy())
    (pid, thread), = {(s.pid, s.thread) for s in found if MAIN_TO_SPIN in s.stack}
    assert (pid == workload.pid) == kymo_inside and thread == "perf-workload"


@pytest.mark.parametrize("change", ["deleted", "replaced"])
def test_a_file_that_kymo_has_seen_keeps_its_names(change):
    shutil.copy(program("perf-fixed"), "app")
    recording = Recording("--", "./app")
    wait_until(lambda: f"{Path.cwd()}/app" in open_files(recording.process.pid))
    os.unlink("app")
    if change == "replaced":
        shutil.copy(program("perf-twin"), "app")
    recording.do("spin=100")
    assert count(samples(recording.trace()), MAIN_TO_SPIN) >= 90


@pytest.mark.parametrize("replace", ["rm app; cp twin app", "cat twin >app"])
def test_a_file_that_is_gone_before_kymo_sees_it_has_no_names(replace):
    shutil.copy(program("perf-fixed"), "app")
    shutil.copy(program("perf-twin"), "twin")
    recording = Recording("-F", 200, "--stack-size", "2K", "--", "sh", "-c",
                          f"{WORKLOAD}; ./app spin=100; {replace}; echo replaced")
    recording.freeze()
    recording.process.send("exit\n")
    recording.process.wait_for("^replaced")
    recording.process.signal(signal.SIGCONT)
    found = samples(Trace("trace", recording.process.wait()).assert_healthy())
    assert sum(sample.thread == "app" for sample in found) >= 15
    assert count(found, ";spin;") == count(found, ";spun;") == 0


def test_malformed_and_truncated_files_do_no_harm():
    library = bytearray((BIN / "libperf-spin.so").read_bytes())
    Path("short.so").write_bytes(library)
    # The loader ignores section headers.
    offset, = struct.unpack_from("<Q", library, 0x28)
    library[offset:] = b"\xfe" * (len(library) - offset)
    Path("bad.so").write_bytes(library)
    found = samples(sample("--", WORKLOAD, "visit=./bad.so", "spin=50", "shrink=./short.so"))
    assert len(found) >= 220 and count(found, MAIN_TO_SPIN) >= 45


def test_sample_counts_agree_with_perf_record():
    perf = need_program("perf")
    run(perf, "record", "-e", "cpu-clock", "-F", 999, "-N", "-o", "perf.data", "--",
        program("kymo"), "record", "--sources", "stacks", "-o", "trace", "--", WORKLOAD,
        "family=300")
    theirs = collections.Counter(map(int, run(perf, "script", "-F", "pid").stdout.split()))
    ours = collections.Counter(sample.pid for sample in samples(Trace("trace").assert_healthy())
                               if sample.thread.startswith("x"))
    assert len(ours) == 3
    for pid, found in ours.items():
        assert found == pytest.approx(theirs[pid], rel=0.03)


@pytest.mark.plain
def test_ten_thousand_children_exhaust_nothing():
    need_root()
    recording = Recording(*EACH_CALL, "--stack-size", "2K", "--", WORKLOAD)
    status = Path(f"/proc/{recording.process.pid}/status")

    def usage():
        resident = int(re.search(r"RssAnon:\s+(\d+) kB", status.read_text())[1])
        return len(open_files(recording.process.pid)), resident

    recording.do("children=1000")
    files, kib = usage()
    recording.do("children=9000")
    files_after, kib_after = usage()
    trace = recording.trace()
    assert files_after <= files + 8 and kib_after < kib + 32 * 1024
    assert trace.result.summary["stacks"] == (10000, 0)
    assert_share(samples(trace), ";call;", 1)
    assert trace.value("select count(distinct utid) from perf_sample") == 10000


@pytest.mark.concurrent
def test_lost_samples_are_counted_and_a_larger_ring_takes_over():
    need_root()
    # Sanitizer runs turn address randomization off, and samples shrink at the very top of memory.
    randomized = ("setarch", os.uname().machine)
    recording = Recording(*EACH_CALL, "--", *randomized, *ONE_CPU, WORKLOAD)
    maps = Path(f"/proc/{recording.process.pid}/maps")

    def rings():
        found = re.findall(r"^(\w+)-(\w+) .*perf_event", maps.read_text(), re.M)
        return sorted(int(end, 16) - int(start, 16) for start, end in found)

    def burst(calls):
        recording.freeze()
        recording.do(f"call={calls}")
        recording.thaw()

    before = rings()
    fits = before[-1] // 65536
    burst(3 * fits)
    recording.do("call=1")
    wait_until(lambda: rings()[-1] > 3 * before[-1] and len(rings()) == len(before), "a new ring")
    burst(3 * fits)
    # No record follows this loss to tell of it.
    burst(5 * fits)

    trace = recording.trace()
    events, lost = trace.result.summary["stacks"]
    assert events + lost == 11 * fits + 1
    assert events == pytest.approx(8 * fits, abs=3)
    assert trace.value("select sum(extract_arg(arg_set_id, 'debug.events')) from slice"
                       " where name = 'loss'") == lost


def test_a_smaller_stack_lets_a_ring_hold_more_hits_of_a_tracepoint():
    need_root()
    recording = Recording(*EACH_CALL, "--stack-size", "2K", "--", *ONE_CPU, WORKLOAD)
    recording.freeze()
    recording.do("call=160")
    recording.thaw()
    assert recording.trace().result.summary["stacks"] == (160, 0)


@pytest.mark.concurrent
def test_pausing_switches_the_whole_family_and_its_future_members():
    need_root()
    recording = Recording("--paused", *EACH_CALL, "--counters", EACH_CALL[1], "--", WORKLOAD)
    recording.do("call=1", "children=2", "relay=2")
    recording.tell(signal.SIGUSR1)
    recording.do("call=4", "children=8", "finish=8", "spin=1")
    recording.tell(signal.SIGUSR2)
    recording.do("call=32", "children=64")
    trace = recording.trace()
    assert trace.result.summary["stacks"] == (4 + 8 + 2 * 8, 0)
    assert counter_totals(trace)[f"{EACH_CALL[1]}/s"] == pytest.approx(4 + 8 + 2 * 8)


def test_a_program_can_resume_and_pause_its_family():
    need_root()
    recording = Recording("--paused", *EACH_CALL, "--", program("perf-instrumented"),
                          sources="spans,stacks")
    recording.do("call=1", "paused=0", "nap=100")
    recording.tell(signal.SIGCONT)
    recording.do("call=2", "children=4")
    # A pause counts from the moment of the call, however late kymo hears of it.
    recording.freeze()
    recording.do("paused=1", "call=8")
    recording.thaw()
    recording.do("children=16")
    assert recording.trace().result.summary["stacks"] == (2 + 4, 0)


def test_a_recording_with_no_samples_says_why():
    assert "never resumed" in sample("--paused", "--", WORKLOAD, "spin=20").result.stderr
    stderr = sample("--sample-event", "alignment-faults", "--", WORKLOAD, "spin=20").result.stderr
    assert "alignment-faults gave no samples" in stderr


@pytest.mark.parametrize("arguments, message", [
    (["--sample-event", "cpu-clok"], "did you mean cpu-clock?"),
    (["--sample-event", "cs,faults"], "give one event"),
    (["-F", 2000000000], "perf_event_max_sample_rate"),
    (["-F", 10, "--sample-period", 10], "not both"),
    (["--stack-size", "1M"], "64K"),
])
def test_bad_options_are_errors_even_with_default_sources(arguments, message):
    assert message in kymo("record", *arguments, "--", "true", status=125).stderr


@pytest.mark.concurrent
def test_attaching_neither_misses_nor_doubles_threads_that_are_born_meanwhile():
    need_root()
    workload = Workload("sh", "-c", f"{WORKLOAD}; true")
    workload.do("relay=12")
    recorder = attach(program("kymo"), "record", "--sources", "stacks", "-o", "trace", *EACH_CALL,
                      "-p", workload.process.pid)
    workload.do("finish=3", "children=5")
    workload.finish()
    found = samples(Trace("trace", recorder.wait()).assert_healthy())
    calls = collections.Counter(sample.tid for sample in found if ";run_leg;call;" in sample.stack)
    assert list(calls.values()) == [3] * 12
    assert len(found) == 3 * 12 + 5


def test_a_process_whose_main_thread_has_exited_is_named():
    shutil.copy(program("perf-fixed"), "app")
    workload = Workload("./app")
    os.unlink("app")
    workload.process.send("abdicate=200\n")
    wait_until(lambda: thread_states(workload.pid) == {"Z", "S"}, "the main thread to exit")
    recorder = attach(program("kymo"), "record", "--sources", "stacks", "-o", "trace", "-p",
                      workload.pid)
    workload.finish()
    found = samples(Trace("trace", recorder.wait()).assert_healthy())
    assert_share(found, ";a;b;spin;", 0.9, at_least=150)


@pytest.mark.parametrize("memlock_kib", [64, 8192])
def test_an_ordinary_user_gets_whole_stacks(nobody, memlock_kib):
    result = nobody.run("sh", "-c", f'ulimit -l {memlock_kib} && exec "$@"', "-",
                        nobody.program("kymo"), "record", "-o", "trace", "--",
                        nobody.program("perf-workload"), "spin=300")
    assert "stacks" in result.summary
    assert ("samples leave out time in the kernel" in result.stderr) == (
        int(Path("/proc/sys/kernel/perf_event_paranoid").read_text()) > 1)
    assert_share(after_start(Trace(nobody.folder / "trace").assert_healthy()), MAIN_TO_SPIN, 0.99)


def test_a_flight_recorder_samples_at_49_hz_and_a_late_window_is_named():
    watcher = Workload(program("kymo"), "watch", "--dir", "dumps", "--memory", "8M", "--keep", "1s",
                       "--after", 0, "--on", "exit", "--sources", "stacks", "--", WORKLOAD)
    watcher.do("spin=2000")
    watcher.finish()
    dump, = Path("dumps").glob("*.pftrace")
    found = after_start(Trace(dump).assert_healthy())
    assert_share(found, MAIN_TO_SPIN, 0.8, at_least=5)
    assert len(found) <= 49 * 1.6


@pytest.mark.concurrent
def test_a_dump_is_right_across_the_renewals_of_its_stack_table():
    need_root()
    watcher = Workload(program("kymo"), "watch", "--dir", "dumps", "--memory", "32M", "--after", 0,
                       "--on", "exit", "--sources", "stacks", *EACH_CALL, "--stack-size", "16K",
                       "--", WORKLOAD)
    # Each stack takes 4 KB of a table that is replaced at 4 MiB.
    watcher.do(*["count=3", "nap=1"] * 800)
    lost = watcher.finish().summary["stacks"].lost
    dump, = Path("dumps").glob("*.pftrace")
    digits = [re.findall("zero|one", sample.stack) for sample in samples(Trace(dump))]
    numbers = [int("".join(str(int(name == "one")) for name in names), 2) for names in digits]
    assert {len(names) for names in digits} == {501}
    assert numbers == sorted(set(numbers)) and len(numbers) + lost == 2400 > 2 * lost
