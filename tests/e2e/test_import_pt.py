"""kymo import of Intel PT, judged by single-stepping and by perf script."""

import collections
import itertools
import random
import re
import shutil
import struct
import subprocess
from pathlib import Path

import pytest

from harness import kymo, need_program, program, run
from pt_support import KERNEL, Recording, flatten, function_at, slices_of, stepper, summary

SCENES = ["calls", "tails", "recursion", "jumps", "nested_jumps", "signals", "libraries",
          "exceptions"]
MIXED = ("tails", "recursion", "jumps", "libraries", "signals")
COUNTED = ("--timing", "none", "--untimed-records")
SLICES = ("select tid, ts, dur, depth, s.name from slice s join thread_track t on t.id = track_id"
          " join thread using (utid) order by tid, s.id")
AUX, FIRST_OF_PERF, AUXTRACE_INFO, AUXTRACE, COMPRESSED = 11, 64, 70, 71, 81


@pytest.fixture(scope="module")
def path(module_path):
    return stepper(module_path)


def named(rows):
    return pytest.mark.parametrize("options", rows.values(), ids=rows.keys())


def perf_lines(kinds, fields):
    return run(need_program("perf"), "script", "-i", "perf.data", f"--itrace={kinds}", "-F",
               fields).stdout.splitlines()


def records():
    """The offset and type of each record in perf.data."""
    data = Path("perf.data").read_bytes()
    at, size = struct.unpack_from("QQ", data, 40)
    end = at + size
    while at < end:
        kind, _, size, more = struct.unpack_from("IHHQ", data, at)
        yield at, kind
        at += size + more * (kind == AUXTRACE)


def offsets(wanted):
    return [at for at, kind in records() if kind == wanted]


def patch(at, form, *values):
    data = bytearray(Path("perf.data").read_bytes())
    struct.pack_into(form, data, at, *values)
    Path("perf.data").write_bytes(data)


def counts(trace):
    return collections.Counter(trace.column("select name from slice"))


@pytest.mark.parametrize("scene", SCENES)
def test_every_slice_has_its_true_depth_and_length(path, scene):
    trace, pairs = Recording(path(scene), *COUNTED).assert_true()
    assert "times are instruction counts" in trace.result.stderr
    start = pairs[0][0][2]
    assert [(name, begin - start, end - start) for (_, name, begin, end), _ in pairs] == [
        true[1:] for _, true in pairs]
    assert counts(trace)[scene] >= 1


@named({
    "per-thread": (),
    "as-perf-per-thread": ("--untimed-records",),
    "counted": COUNTED,
    "one-cpu": ("--cpus", 1, "--timing", "tsc"),
    "two-cpus": ("--cpus", 2, "--sync", 200, "--chunk", 300),
    "three-cpus-as-root": ("--cpus", 3, "--cpu-wide", "--timing", "cyc", "--plain-returns"),
    "interrupted": ("--cpus", 2, "--interrupt", 37, "--sync", 64),
    "kernel": ("--cpus", 2, "--kernel", "--interrupt", 300, "--sync", 100),
    "snapshots": ("--cpus", 2, "--chunk", 500, "--snapshot", 1201, "--sync", 200),
    "pipe": ("--cpus", 2, "--pipe", "--chunk", 500),
})
def test_threads_keep_their_own_stacks(path, options):
    recording = Recording(path("threads", *MIXED), *options)
    trace, _ = recording.assert_true()
    assert trace.rows("select count(distinct utid), count(distinct upid), min(process.name)"
                      " from slice join thread_track t on t.id = track_id join thread using (utid)"
                      " join process using (upid)") == [(4, 1, "pt-scenes")]


@pytest.mark.parametrize("scene", ["threads", "plugins", "children", "exceptions", "signals"])
def test_perf_sees_the_same_calls(path, scene):
    recording = Recording(path(scene), "--cpus", 2, "--sync", 1000)
    trace, pairs = recording.assert_true()
    assert len(perf_lines("i1ie", "ip")) == recording.instructions
    calls = [line.split() for line in perf_lines("be", "tid,flags,addr") if " call " in line]
    assert sorted((int(words[0]), int(words[-1], 16)) for words in calls) == sorted(
        (event.tid, event.target) for event in recording.events if event.kind == "call")
    called = collections.Counter(line.split()[-1] for line in perf_lines("c", "flags,addr,sym,ip")
                                 if line.split()[0] == "call")
    leaves = {name: called[name] for name in ("leaf", "clean_up", "red_inner", "blue_inner")}
    assert any(leaves.values()) and leaves == {name: counts(trace)[name] for name in leaves}


def test_a_plugin_at_a_reused_address_has_its_own_code(path):
    recording = Recording(path("plugins"), "--cpus", 1)
    red, blue = (m for m in recording.mappings if m.path.endswith(("red.so", "blue.so")))
    found = counts(recording.assert_true()[0])
    assert red.start == blue.start and (found["red_inner"], found["blue_inner"]) == (3, 4)


def test_a_child_follows_its_exec(path):
    trace, _ = Recording(path("children"), "--cpus", 1).assert_true()
    assert trace.rows("select process.name, count(*) from slice s join thread_track t on"
                      " t.id = track_id join thread using (utid) join process using (upid)"
                      " where s.name = 'bare_leaf'") == [("pt-bare", 5)]


def test_a_stub_is_followed_by_its_function(path):
    trace, _ = Recording(path("libraries"), *COUNTED).assert_true()
    names = trace.column("select name from slice where depth = 2 order by id")
    assert names[0] == "linked_entry@plt"
    assert names[names.index("linked_entry"):][:6] == [
        "linked_entry", "linked_entry@plt"] * 2 + ["linked_entry", "time@plt"]


def test_each_visit_to_the_kernel_is_a_slice(path):
    recording = Recording(path("jumps"), "--interrupt", 100)
    visits = sum(event.kind == "syscall" for event in recording.events)
    after_syscalls = sum(event.kind == "syscall" and event.instructions % 100 == 0
                         for event in recording.events)
    interrupts = (recording.instructions - 1) // 100 - after_syscalls
    assert counts(recording.assert_true()[0])[KERNEL] == visits + interrupts


def test_a_signal_may_come_at_any_instruction(path):
    recording = Recording(path("tails", "recursion", "libraries", signal_period=31), *COUNTED)
    signals = sum(event.kind == "signal" for event in recording.events)
    assert counts(recording.assert_true()[0])["on_tick"] == signals > 500


def test_coroutines_do_not_pile_up(path):
    recording = Recording(path("coroutines"))
    trace = recording.imported()
    assert summary(trace) == (recording.instructions, recording.calls, 0)
    assert dict(trace.rows(
        "select parent.name, count(*) from slice s join slice parent on parent.id = s.parent_id"
        " where s.name = 'leaf' group by 1")) == {"middle": 10, "descend": 27}
    assert trace.value("select max(depth) from slice where name = 'leaf'") == 4


# An MTC packet comes every 320 ns. A CYC packet times the first of up to six branches.
@pytest.mark.parametrize("timing, error_ns", [("mtc", 320), ("cyc", 50)])
@pytest.mark.parametrize("cpus", [0, 2])
def test_times_are_as_close_as_the_packets_allow(path, timing, error_ns, cpus):
    trace, pairs = Recording(path(*MIXED), "--timing", timing, "--cpus", cpus, "--sync", 1000,
                             "--interrupt", 1500).assert_true()
    assert "instruction counts" not in trace.result.stderr
    errors = [abs(ours[at] - true[at]) for ours, true in pairs for at in (2, 3)
              if ours[1] in ("leaf", "middle", "fibonacci")]
    assert len(errors) > 1000 and max(errors) <= error_ns


@pytest.mark.parametrize("scene", ["recursion", "tails"])
def test_a_trace_may_start_and_end_anywhere(path, scene):
    whole, chance = Recording(path(scene)), random.Random(scene)
    for _ in range(4):
        first = chance.randrange(1, whole.instructions // 2)
        last = chance.choice([e for e in whole.events if e.instructions > first + 100 and
                              e.kind == "branch"]).instructions
        Recording(path(scene), "--skip", first, "--stop", last, *COUNTED).assert_true()


def test_callers_appear_as_a_deep_stack_returns(path):
    deepest = max(Recording(path("recursion")).events, key=lambda event: event.depth)
    trace, _ = Recording(path("recursion"), "--skip", deepest.instructions).assert_true()
    assert trace.column("select name from slice where ts = (select min(ts) from slice"
                        " where name = 'main') and name != 'recording' order by depth") == [
        "main", "recursion", *["descend"] * 151, "calls", "middle", "leaf"]


@pytest.mark.parametrize("starts_deep", [False, True])
def test_slices_too_deep_for_perfetto_are_left_out_and_counted(path, starts_deep):
    deepest = max(Recording(path("abyss")).events, key=lambda event: event.depth)
    recording = Recording(path("abyss"), "--skip", starts_deep * deepest.instructions, *COUNTED)
    trace = recording.imported()
    ours, true = (flatten(*threads.values(), lambda *_: False) for threads in (
        slices_of(trace), recording.expected("instructions", ())))
    kept, shift = [row for row in true if row[0] < 255], ours[0][2] - true[0][2]
    assert [(depth, name, begin - shift, end - shift) for depth, name, begin, end in ours] == kept
    assert f" {len(true) - len(kept)} slices are left out" in trace.result.stderr
    assert summary(trace) == (recording.instructions, recording.calls, 0)


def test_a_trace_may_start_in_a_signal_handler(path):
    entry = next(event for event in Recording(path("signals")).events if event.kind == "signal")
    trace = Recording(path("signals"), "--skip", entry.instructions + 1).imported()
    assert trace.column("select name from slice where depth <= 1 and name not in (?, 'recording')"
                        " order by id", KERNEL)[:2] == ["main", "signals"]
    assert counts(trace)["on_signal"] == 5


def branches_in(recording, name):
    return [event.instructions for event, mapping in recording.located()
            if event.kind == "branch" and function_at(mapping, event.target) == name]


@named({"counted": COUNTED, "per-cpu": ("--cpus", 1, "--sync", 100), "cyc": ("--timing", "cyc")})
def test_an_overflow_is_a_gap(path, options):
    # Each loss follows a branch that has a packet, so there is no doubt where it starts.
    places = branches_in(Recording(path("recursion")), "middle")
    losses = [f"--overflow={places[at]}:{size}" for at, size in ((10, 1), (90, 700), (-1, 50))]
    trace, _ = Recording(path("recursion"), *losses, *options).assert_true(gaps=3)
    assert counts(trace)["[gap: overflow]"] == 3


def test_overflows_anywhere_cost_only_their_own_calls(path):
    chance, total = random.Random(2), Recording(path("threads", *MIXED)).instructions
    losses = [f"--overflow={at + chance.randrange(500)}:{chance.randrange(1, 300)}"
              for at in range(1000, total - 1000, 2000)]
    recording = Recording(path("threads", *MIXED), "--cpus", 2, "--sync", 300, *losses)
    instructions, calls, gaps = summary(recording.imported())
    assert len(losses) <= gaps <= 2 * len(losses)
    # What ran between the last packet and a loss is not known.
    assert 0 <= recording.instructions - instructions <= 50 * gaps
    assert 0 <= recording.calls - calls <= 3 * gaps


def test_code_that_is_in_no_file_is_a_gap(path):
    recording = Recording(path("generated", "calls"), "--plain-returns")
    trace = recording.imported()
    recording.assert_nesting(trace)
    assert summary(trace) == (recording.instructions - 3, recording.calls, 1)


def test_decoding_goes_on_after_missing_code_despite_compressed_returns(path):
    recording = Recording(path("generated", "calls", "tails"))
    trace = recording.imported()
    # A compressed return to a frame from before the gap cannot be followed either.
    assert 1 <= summary(trace)[2] == counts(trace)["[gap: missing code]"] <= 4
    assert counts(trace)["pong"] == 100


def copy_code(recording):
    for mapping in recording.mappings:
        if mapping.path.startswith("/"):
            copy = Path("root" + mapping.path)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(mapping.path, copy)


def test_a_stripped_program_nests_the_same(path):
    recording = Recording(path("jumps", "exceptions", "signals", "tails"), *COUNTED)
    copy_code(recording)
    # A function's cold part is now a slice of its own, so only the innermost ones compare.
    query = ("select ts, dur, depth from slice where id not in"
             " (select parent_id from slice where parent_id is not null) and depth > 2 order by id")
    named_rows = recording.assert_true("perf.data", "--symfs", "root")[0].rows(query)
    run(need_program("strip"), f"root{program('pt-scenes')}")
    trace = recording.imported("perf.data", "--symfs", "root")
    assert "leaf" not in counts(trace) and len(named_rows) > 500
    assert set(named_rows) <= set(trace.rows(query))


def test_another_build_is_not_used(path):
    recording = Recording(path("libraries", "calls"), "--plain-returns")
    copy_code(recording)
    assert "recorded build" not in recording.assert_true("perf.data", "--symfs",
                                                         "root")[0].result.stderr

    library = program("libpt-linked.so")
    shutil.copy(program("libpt-red.so"), f"root{library}")
    trace = recording.imported("perf.data", "--symfs", "root")
    assert f"not the recorded build ({library})" in trace.result.stderr
    recording.assert_nesting(trace, missing=library.name)
    assert summary(trace)[2] == 3


def test_min_duration_drops_exactly_the_short_slices(path):
    recording = Recording(path("threads", *MIXED), "--cpus", 2)
    every = recording.imported().rows(SLICES)
    for limit_ns in (5, 100, 3000):
        trace = recording.imported("perf.data", "--min-duration", f"{limit_ns}ns")
        kept = [row for row in every if row.dur >= limit_ns]
        assert trace.rows(SLICES) == kept and 0 < len(kept) < len(every)
        assert summary(trace) == (recording.instructions, recording.calls, 0)


@pytest.mark.concurrent
@named({
    "per-thread": ("--sync", 24, *COUNTED),
    "per-cpu": ("--cpus", 2, "--timing", "cyc", "--sync", 500),
    "kernel": ("--cpus", 1, "--kernel", "--sync", 100),
})
def test_any_number_of_threads_gives_the_same_trace(path, options):
    # The interrupts make it large enough to be cut into several pieces.
    recording = Recording(path("threads", *MIXED), "--interrupt", 9, *options)
    assert Path("perf.data").stat().st_size > 96 * 1024
    recording.assert_true("perf.data", "--threads", 1)
    kymo("import", "perf.data", "--threads", 4, "-o", "other")
    assert Path("other").read_bytes() == Path("trace").read_bytes()


@named({"counted": COUNTED, "timed": ()})
def test_raw_packets(path, options):
    recording = Recording(path("exceptions", "signals"), "--raw", "--sync", 500, *options)
    images = [f"--image={m.path}@{m.start - m.offset:#x}" for m in recording.mappings
              if m.path.startswith("/")]
    clock = () if options else ("--tsc-mhz", 2000, "--mtc-period", 3, "--tsc-ctc-ratio", "80/1")
    _, pairs = recording.assert_true("--pt", "perf.data", "--cpu", "6/85/4", *images, *clock)
    (_, _, begin, end), (_, _, true_begin, true_end) = pairs[0]
    assert abs((end - begin) - (true_end - true_begin)) <= (0 if options else 320)


@named({"file": (), "pipe": ("--pipe",)})
def test_a_truncated_file_goes_as_far_as_it_can(path, options):
    recording = Recording(path("recursion"), "--cpus", 1, "--chunk", 200, *options)
    query = "select ts from slice where name = 'leaf' order by ts"
    leaves = len(recording.imported().column(query))
    data, reached = Path("perf.data").read_bytes(), []
    first = data.index(b"\x02\x82" * 8)
    for size in (first + 150, first + 451, first + 802):
        Path("cut").write_bytes(data[:size])
        trace = recording.imported("cut")
        assert "cut is truncated" in trace.result.stderr
        instructions, calls, _ = summary(trace)
        assert calls == sum(e.kind == "call" and e.instructions <= instructions
                            for e in recording.events)
        reached.append(len(trace.column(query)))
    assert 0 <= reached[0] < reached[1] < reached[2] < leaves


def compress():
    """Packs the kernel's records, and as in perf -z, leaves perf's own and the packets alone."""
    data = Path("perf.data").read_bytes()
    start, size = struct.unpack_from("QQ", data, 40)
    body, bounds = b"", itertools.pairwise([*records(), (start + size, None)])
    for is_kernels, group in itertools.groupby(bounds, lambda pair: pair[0][1] < FIRST_OF_PERF):
        plain = b"".join(data[at:end] for (at, _), (end, _) in group)
        if is_kernels:
            frame = subprocess.check_output([need_program("zstd"), "-c"], input=plain)
            plain = b"".join(struct.pack("IHH", COMPRESSED, 0, 8 + len(part)) + part
                             for part in (frame[:21], frame[21:]))
        body += plain
    features = bytearray(data[start + size:])
    for at in range(0, 16 * int.from_bytes(data[72:104], "little").bit_count(), 16):
        offset, = struct.unpack_from("Q", features, at)
        struct.pack_into("Q", features, at, offset + len(body) - size)
    Path("perf.data").write_bytes(data[:start] + body + features)
    patch(48, "Q", len(body))


@named({"per-thread": (), "per-cpu": ("--cpus", 2)})
def test_a_compressed_file_gives_the_same_slices(path, options):
    recording = Recording(path("threads", *MIXED), "--chunk", 2000, *options)
    plain = recording.imported().rows(SLICES)
    compress()
    assert offsets(COMPRESSED) and min(kind for _, kind in records()) >= FIRST_OF_PERF
    assert recording.assert_true()[0].rows(SLICES) == plain


def test_data_that_the_kernel_dropped_is_a_gap(path):
    recording = Recording(path(*MIXED), "--cpus", 1, "--chunk", 300, "--sync", 200)
    # The record of the second chunk says that the ring was full after it, and the third is gone.
    patch(offsets(AUX)[1] + 24, "Q", 1)
    data, starts = Path("perf.data").read_bytes(), offsets(AUX)
    filler = struct.pack("IHH", 68, 0, 8) * ((starts[3] - starts[2]) // 8)
    Path("perf.data").write_bytes(data[:starts[2]] + filler + data[starts[3]:])
    trace = recording.imported()
    assert counts(trace)["[gap: lost data]"] == summary(trace)[2] == 1
    assert counts(trace)["on_signal"] == 5


def test_what_ran_between_snapshots_is_a_gap(path):
    recording = Recording(path(*MIXED), "--chunk", 1000, "--snapshot", 601, "--sync", 100)
    trace = recording.imported()
    snapshots = len(offsets(AUXTRACE))
    assert snapshots - 2 <= summary(trace)[2] == counts(trace)["[gap: lost data]"] < snapshots
    # kymo follows a snapshot's last direct calls, which need no packet.
    calls = sum(" call " in line for line in perf_lines("c", "flags,ip"))
    assert calls <= summary(trace)[1] <= calls + 2 * snapshots < recording.calls


@pytest.mark.parametrize("kind, at, form, value", [
    (AUXTRACE, 8, "Q", 2**63), (AUXTRACE, 8, "Q", 2**64 - 48), (AUXTRACE, 6, "H", 16),
    (AUXTRACE_INFO, 6, "H", 24),
], ids=["huge", "negative", "short", "short-info"])
def test_bad_sizes_are_errors(path, kind, at, form, value):
    Recording(path("calls"))
    patch(offsets(kind)[0] + at, form, value)
    assert re.search("damaged.*bad size", kymo("import", "perf.data", "-o", "t", status=125).stderr)


def test_damage_never_crashes(path):
    Recording(path("threads", *MIXED), "--cpus", 2, "--timing", "cyc", "--sync", 300)
    data, chance = Path("perf.data").read_bytes(), random.Random(3)
    info, with_gaps = offsets(AUXTRACE_INFO)[0], 0
    for _ in range(40):
        copy = bytearray(data)
        for _ in range(chance.choice([1, 4, 30])):
            at = chance.choice([chance.randrange(len(copy)), info + chance.randrange(8, 152)])
            copy[at] = chance.choice([0, 2, 255, chance.randrange(256)])
        Path("damaged").write_bytes(copy)
        result = kymo("import", "damaged", "-o", "trace", status=None)
        assert result.status in (0, 125)
        with_gaps += bool(re.search(r" [1-9]\d* gaps", result.stderr))
    assert with_gaps >= 5
