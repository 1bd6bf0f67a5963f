"""kymo import, judged by perf script."""

import collections
import os
import random
import re
import shutil
import struct
from pathlib import Path

import pytest

from harness import Trace, kymo, program, run
from perf_support import MAIN_TO_SPIN, WORKLOAD, assert_share, count, perf_record, samples
from report_support import report

CLOCK = ("-e", "cpu-clock", "-F", 999)
DWARF = (*CLOCK, "--call-graph", "dwarf")
MMAP2, COMM, SAMPLE, LOST, ATTR, ROUND, AUXTRACE_INFO, AUXTRACE = 10, 3, 9, 2, 64, 68, 70, 71
HEADING = re.compile(r"\s*(.*?)\s+(\d+)/(\d+)\s+\[(\d+)\]\s+(\d+)\.(\d{9}):\s+(\S+):")


def perf_script(*options):
    return run("perf", "script", "-i", "perf.data", "--ns", "--no-inline", *options).stdout


def imported(*options, file="perf.data"):
    return Trace("trace", kymo("import", file, "-o", "trace", *options)).assert_healthy()


def own_frames(names):
    """The workload's frames. perf and kymo may pick different aliases in libc and the kernel."""
    return [name for name in names if name in {"main", "a", "b", "spin", "work", "descend", "deep"}]


def assert_agrees(trace):
    expected = []
    for text in perf_script("-F", "comm,pid,tid,cpu,time,event,ip,sym").strip().split("\n\n"):
        heading, *frames = text.split("\n")
        _, pid, tid, cpu, seconds, ns, _ = HEADING.match(heading).groups()
        names = [frame.split(None, 1)[1] for frame in reversed(frames)]
        expected.append(((int(seconds + ns), int(pid), int(tid), int(cpu)), own_frames(names)))
    times = trace.column("select ts from perf_sample order by ts")
    found = [((time, s.pid, s.tid, s.cpu), own_frames(s.stack.split(";")))
             for time, s in zip(times, samples(trace), strict=True)]
    assert sum(names[:4] == ["main", "a", "b", "spin"] for _, names in expected) >= 20
    unjudged = 0
    for (key, ours), (perf_key, theirs) in zip(sorted(found), sorted(expected), strict=True):
        assert key == perf_key
        # perf stops at code with no unwind table, such as the C library's clone3. kymo goes on.
        assert ours == theirs or (not theirs and ours[0] in ("main", "work")), key
        unjudged += ours != theirs and len(ours) > 1
    assert unjudged <= len(found) // 20  # perf fails on a few, and on more when the machine is busy


@pytest.mark.parametrize("pipe", [False, True], ids=["file", "pipe"])
@pytest.mark.parametrize("packing", [(), ("-z",)], ids=["plain", "zstd"])
def test_dwarf_samples_agree_with_perf(pipe, packing):
    perf_record(*DWARF, *packing, "--", WORKLOAD, "spin=60", "family=10", pipe=pipe)
    trace = imported()
    assert_agrees(trace)
    assert {"perf-workload", "x1", "x2", "x3"} <= set(trace.column("select name from process"))


def test_call_chains_agree_with_perf():
    perf_record(*CLOCK, "-g", "--", program("perf-pointers"), "spin=60", "deep=20", "family=10")
    assert_agrees(imported())


def test_stacks_pass_through_the_vdso_and_the_kernel():
    perf_record(*DWARF, "--", WORKLOAD, "clock=3000000", "touch=20000")
    found = samples(imported())
    assert_share([s for s in found if "clock_gettime" in s.stack], ";main;read_clock;", 1, 10)
    assert count(found, "page_fault;") == sum(
        "page_fault\n" in stack + "\n" for stack in perf_script("-F", "ip,sym").split("\n\n")) > 0


@pytest.mark.parametrize("events", ["cpu-clock/freq=999/,page-faults/period=7/,task-clock/freq=99/",
                                    "{cpu-clock,page-faults}:S"])
def test_every_event_is_kept(events):
    perf_record("-e", events, "--", WORKLOAD, "spin=50", "touch=2000")
    expected = collections.Counter(line.strip()[:-1] for line in
                                   perf_script("-F", "event").splitlines())
    trace = imported()
    assert len(expected) == events.count(",") + 1
    assert dict(re.findall(r"kymo:   (\S+): (\d+) samples", trace.result.stderr)) == {
        name: str(number) for name, number in expected.items()}
    assert sorted(trace.column("select count(*) from perf_sample group by perf_session_id")) == (
        sorted(expected.values()))


def test_an_event_that_is_recorded_twice_counts_once():
    perf_record("-e", "cpu-clock", "-e", "cpu-clock", "--", WORKLOAD, "spin=20")
    imported()
    ours = report("trace")
    assert [row["name"] for row in ours["events"]] == ["cpu-clock", "cpu-clock #2"]
    assert ours["samples"] == ours["events"][0]["samples"]


def test_samples_with_no_times_keep_their_place_among_forks():
    # perf empties the last CPU's ring last, so the order of the file is the true one.
    perf_record(*DWARF, "--no-timestamp", "--", "taskset", "-c", max(os.sched_getaffinity(0)),
                "sh", "-c", '"$0" spin=20 & wait', WORKLOAD)
    trace = imported()
    found = samples(trace)
    assert "the samples have no times" in trace.result.stderr and count(found, MAIN_TO_SPIN) >= 10
    assert trace.value("select end_ts - start_ts from trace_bounds") <= len(found) * 10**9 // 999
    assert trace.value("select count(*) - count(distinct pid) from process") == 0


@pytest.mark.parametrize("has_cpus", [True, False])
def test_context_switches_agree_with_perf(has_cpus):
    perf_record(*CLOCK, "--switch-events", *([] if has_cpus else ["--no-sample-cpu"]), "--",
                WORKLOAD, "nap=20", "rally=50")
    arrivals = {(int(tid), int(seconds + ns)) for tid, seconds, ns in re.findall(
        r"(\d+)\s+(\d+)\.(\d{9}): PERF_RECORD_SWITCH IN",
        perf_script("-F", "tid,time", "--show-switch-events"))}
    trace = imported()
    found = set(map(tuple, trace.rows("select tid, ts from sched join thread using (utid)"
                                      " where tid != 0")))
    # The one other slice starts at the exec, where the events were enabled.
    assert len(arrivals) >= 20 and arrivals <= found and len(found - arrivals) == 1
    assert ("made up" in trace.result.stderr) != has_cpus


@pytest.mark.parametrize("options", [(), ("--buildid-mmap",), ("-B",)],
                         ids=["listed", "in-records", "by-inode"])
def test_another_build_is_not_used(options):
    shutil.copy(program("perf-fixed"), "app")
    app = Path("app").resolve()
    perf_record(*DWARF, *options, "--", app, "spin=60")
    assert_share(samples(imported()), MAIN_TO_SPIN, 0.5)

    kept = Path("root") / app.relative_to("/")
    kept.parent.mkdir(parents=True)
    app.rename(kept)
    shutil.copy(program("perf-twin"), app)
    trace = imported()
    assert count(samples(trace), ";spun;") == count(samples(trace), ";main;") == 0
    assert f"not the recorded build ({app})" in trace.result.stderr
    assert_share(samples(imported("--symfs", "root")), ";a;b;spin;", 0.5)


@pytest.mark.parametrize("pipe", [False, True], ids=["file", "pipe"])
def test_a_truncated_file_goes_as_far_as_it_can(pipe):
    # Were it to move, its mappings could be in another CPU's ring, and so past the cut.
    pinned = ("taskset", "-c", min(os.sched_getaffinity(0)))
    perf_record(*DWARF, "--", *pinned, WORKLOAD, "spin=80", pipe=pipe)
    data = Path("perf.data").read_bytes()
    assert "truncated" not in imported().result.stderr
    at, ends = 16 if pipe else struct.unpack_from("Q", data, 40)[0], []
    while len(ends) < 60:
        kind, _, size = struct.unpack_from("IHH", data, at)
        at += size
        ends += [at] * (kind == SAMPLE)
    Path("cut").write_bytes(data[:ends[-1] - 100])
    trace = imported(file="cut")
    assert "cut is truncated" in trace.result.stderr
    assert len(samples(trace)) == 59
    assert_share(samples(trace), MAIN_TO_SPIN, 0.5)


def entry(kind, body=b"", misc=2):
    return struct.pack("IHH", kind, misc, 8 + len(body)) + body


def sample(pid, time):
    return entry(SAMPLE, struct.pack("QIIQQ", 0x1000, pid, pid, time, 0))


def made(*records):
    """A pipe with one event, whose samples have an address, ids, a time and a call chain."""
    attr = struct.pack("IIQQQ32x", 1, 64, 0, 1000, 0x27)
    Path("perf.data").write_bytes(b"PERFILE2" + struct.pack("Q", 16) + entry(ATTR, attr) +
                                  b"".join(records))


def test_names_never_come_from_this_machine():
    named, unnamed, later = os.getpid(), os.getppid(), 10**18
    made(entry(COMM, struct.pack("II16s", named, named, b"elsewhere")),
         sample(named, later), sample(unnamed, later + 1), sample(named, later + 10**10))
    trace = imported()
    assert [(s.pid, s.thread) for s in samples(trace)] == [
        (named, "elsewhere"), (unnamed, None), (named, "elsewhere")]
    assert trace.column("select name from process where name != ''") == ["elsewhere"]


def test_another_hardware_trace_is_passed_over_with_a_notice():
    made(entry(AUXTRACE_INFO, struct.pack("II", 3, 0)), sample(7, 100),
         entry(AUXTRACE, struct.pack("Q32x", 40)), sample(8, 150), sample(7, 200))
    trace = imported()
    assert "the hardware trace is not Intel PT" in trace.result.stderr
    assert [s.pid for s in samples(trace)] == [7, 7]


def test_events_with_no_names_are_told_apart_by_what_they_count():
    user, kernel, core, atom = 1 << 5, 1 << 4, 4 << 32, 8 << 32
    events = [(core, user), (atom, user), (core, kernel), (atom | 1, 0)]
    Path("perf.data").write_bytes(b"PERFILE2" + struct.pack("Q", 16) + b"".join(
        entry(ATTR, struct.pack("IIQQQQQ16xQ", 0, 64, config, 1000, 0x10006, 0, excluded, id))
        for id, (config, excluded) in enumerate(events, 1)) + b"".join(
        entry(SAMPLE, struct.pack("QIIQ", id, 7, 7, 100 * id)) for id in range(1, 5)))
    imported()
    assert [tuple(row.values()) for row in report("trace")["events"]] == [
        ("cycles:u", 2), ("cycles:k", 1), ("instructions", 1)]


def test_a_long_pipe_on_standard_input_keeps_samples_and_losses():
    made(*(sample(7, 10**9 + 50000 * (i ^ 1)) + entry(ROUND) * (i % 99 == 0)
           for i in range(70000)), entry(LOST, struct.pack("QQ", 0, 5)))
    result = run("sh", "-c", 'cat perf.data | "$0" import - -o trace', program("kymo"))
    assert "70000 samples, 0 context switches, 5 lost" in result.stderr
    assert Trace("trace").value("select count(distinct ts) from perf_sample") == 70000
    assert re.search(r"70,?000 samples|70\.0 ?[kK] samples", kymo("report", "trace").stdout)


@pytest.mark.parametrize("record, message", [
    (struct.pack("IHH", SAMPLE, 0, 0), "the record at byte 128 has a bad size"),
    (entry(SAMPLE, struct.pack("QIIQQ", 0, 7, 7, 1, 2**61)), "bad size in its fields"),
    (entry(MMAP2, b"short   "), "bad size in its fields"),
    (entry(ATTR, struct.pack("II56x", 1, 4000)), "bad size in an event's attributes"),
    (entry(67, bytes(8)), "bad size in the list of build ids"),
    (entry(81, b"not zstd"), "is not valid zstd"),
], ids=["zero", "chain", "mmap", "attr", "build-id", "zstd"])
def test_bad_sizes_are_errors(record, message):
    made(sample(7, 100), record, sample(7, 200))
    assert message in kymo("import", "perf.data", "-o", "trace", status=125).stderr
    assert not Path("trace").exists()


def test_other_files_are_refused_and_kept():
    Path("text").write_text("hello, world\n")
    assert "not a perf.data" in kymo("import", "text", status=125).stderr
    made(sample(7, 100))
    assert "is not a trace" in kymo("import", "perf.data", "-o", "perf.data", status=125).stderr
    assert len(samples(imported())) == 1


def test_damage_never_crashes():
    perf_record(*CLOCK, "--call-graph", "dwarf,64", "--switch-events", "--", WORKLOAD, "family=2")
    data, chance = Path("perf.data").read_bytes(), random.Random(1)
    statuses = set()
    for _ in range(100):
        copy = bytearray(data)
        for _ in range(chance.choice([1, 4, 30])):
            at = chance.randrange(chance.choice([400, len(copy)]))
            copy[at] = chance.choice([0, 1, 128, 255])
        Path("damaged").write_bytes(copy)
        statuses.add(kymo("import", "damaged", "-o", "trace", status=None).status)
    assert statuses == {0, 125}
