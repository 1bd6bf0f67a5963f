"""`kymo report` gives the figures of Perfetto's engine, and copes with any file."""

import json
import os
import pty
import random
import sys
import zlib
from pathlib import Path

import pytest
from harness import ROOT, Trace, kymo, need_root, peer, program, record, run
from report_support import (BEGIN, DEAD, END, INSTANT, MS, START, MadeTrace, assert_functions_agree,
                            assert_scheduling_agrees, assert_spans_agree, deflated, packet,
                            random_trace, report, spans_by_sql, varint)
from test_perfetto_stock import under_traced

STOCK_CONFIG = """
buffers { size_kb: 32768 }
buffers { size_kb: 4096 }
data_sources { config { name: "linux.ftrace" ftrace_config {
    buffer_size_kb: 8192
    compact_sched { enabled: %s }
    ftrace_events: "sched/sched_switch"
    ftrace_events: "sched/sched_waking"
    ftrace_events: "task/task_newtask"
    ftrace_events: "task/task_rename"
    ftrace_events: "sched/sched_process_free" } } }
data_sources { config { name: "linux.process_stats" target_buffer: 1
    process_stats_config { proc_stats_poll_ms: 100 } } }
"""
GROWER = """
import time
kept = []
for _ in range(20):
    kept.append(b"x" * 2**20)
    time.sleep(0.05)
"""


def error_of(*arguments):
    result = kymo("report", *arguments, status=125)
    assert not result.stdout
    return result.stderr


def assert_memory_agrees(trace, answer):
    peaks = trace.rows("""select pid, max(value) from counter join process_counter_track track
                          on track.id = track_id join process using (upid)
                          where track.name = 'mem.rss' group by upid""")
    assert answer["memory_growth"]
    assert {(row["pid"], row["peak_bytes"]) for row in answer["memory_growth"]} <= set(peaks)


@pytest.mark.parametrize("seed", range(3))
def test_figures_of_random_traces_equal_the_engines(seed):
    trace = Trace(random_trace(seed).save()).assert_healthy()
    answer = report(trace.path)
    assert_scheduling_agrees(trace, answer, [100, 102, 104, 106])
    assert_spans_agree(trace, answer)
    assert_functions_agree(trace, answer)
    assert_memory_agrees(trace, answer)


def test_process_and_time_narrow_the_report():
    trace = Trace(random_trace(7).save())
    answer = report(trace.path, "--from", "300ms", "--to", "-0.5s", "--process", "task102",
                    "--process", "104")
    bounds = answer["trace"]
    assert bounds["from_ns"] == bounds["start_ns"] + 300 * MS
    assert bounds["to_ns"] == bounds["end_ns"] - 500 * MS
    assert {row["pid"] for row in answer["processes"]} == {102, 104}
    assert_scheduling_agrees(trace, answer, [102, 104])
    assert answer["samples"] == trace.value(
        """select count(*) from perf_sample join thread using (utid)
           where tid between 102 and 105 and ts between ? and ?""",
        bounds["from_ns"], bounds["to_ns"])
    assert sum(row["count"] for row in answer["spans"]) == trace.value(
        """select count(*) from slice join thread_track on thread_track.id = track_id
           join thread using (utid)
           where tid between 102 and 105 and dur > 0 and ts + dur >= ? and ts <= ?""",
        bounds["from_ns"], bounds["to_ns"])


@pytest.mark.parametrize("arguments, words", [
    (["--process", "task1o2"], "the nearest name is 'task102'"),
    (["--from", "1h"], "leave nothing"),
    (["--from", "1s", "--to", "0.5s"], "--from is after --to"),
    (["--from", "soon"], "not a duration"),
    (["--why", "prase"], "the nearest name is 'parse'"),
    (["--why", "--thread", "9"], "no thread '9'"),
    (["--symbols", "nowhere"], "No such file"),
    (["--baseline", "missing"], "cannot open missing"),
])
def test_bad_options_name_the_fault(arguments, words):
    assert words in error_of(random_trace(1).save(), *arguments)


@pytest.mark.parametrize("compress", ["deflate", "zstd", "none"])
def test_figures_of_a_recording_equal_the_engines(compress):
    need_root()
    trace = record("--compress", compress, "--", program("report-causes"), "lock")
    answer = report(trace.path)
    assert_scheduling_agrees(trace, answer, trace.column(
        "select pid from process where name like '%report-causes'"))
    assert_spans_agree(trace, answer)
    assert_functions_agree(trace, answer)
    assert answer["trace"]["unknown_packets"] == 0
    assert answer["functions"][0]["name"] == "rebuild_index"


@pytest.mark.parametrize("compact, extra", [("true", "compression_type: COMPRESSION_TYPE_DEFLATE"),
                                            ("false", "")], ids=["compact", "full"])
def test_figures_of_perfettos_daemons_equal_the_engines(compact, extra, monkeypatch):
    need_root()
    peer("perfetto")
    monkeypatch.syspath_prepend(ROOT / "bench")
    from benchlib import perfetto
    with perfetto(STOCK_CONFIG % compact + extra) as recording:
        for cause in ("lock", "hog"):
            run(program("report-causes"), cause)
        run(sys.executable, "-c", GROWER)
    trace = Trace(recording.file)
    pids = trace.column("""select distinct pid from thread join process using (upid)
                           where thread.name in ('report-causes', 'hog')""")
    assert len(pids) == 3
    answer = report(trace.path)
    assert_scheduling_agrees(trace, answer, pids)
    assert_memory_agrees(trace, answer)


def test_markers_and_incremental_clocks_are_read_as_the_engine_does():
    made = MadeTrace()
    made.thread(7, "app")
    made.thread(8, "sdk", pid=7)
    made.switch(0, 0, 7)
    for time, text in enumerate(["B|7|outer", "B|7|inner", "E|7", "S|7|job|1", "E", "F|7|job|1"]):
        made.kernel(10 + time * time, 0, 3, [(2, text + "\n")])
    clocks = [(1, [(1, 3), (2, 5000)]), (1, [(1, 64), (2, 1), (3, 1), (4, 1000)])]
    made.packets += [
        packet((10, 1), (6, [(1, [(1, 6), (2, START)]), (1, [(1, 3), (2, 4000)])])),
        packet((10, 3), (13, 1), (59, [(58, 64), (11, [(11, 8)])]), (6, clocks)),
        packet((10, 3), (8, 2), (12, [(2, [(1, 1), (2, "step")])]), (11, [(9, BEGIN), (10, 1)])),
        packet((10, 3), (8, 30), (11, [(9, END)])),
        packet((10, 3), (42, 1), (13, 2), (8, 1), (11, [(9, BEGIN), (10, 1)]))]
    trace = Trace(made.save())
    answer = report(trace.path)
    assert_spans_agree(trace, answer)
    assert len(answer["spans"]) == 4
    assert answer["trace"]["end_ns"] == trace.value("select max(ts + dur) from slice")
    assert (answer["trace"]["skipped_events"], answer["trace"]["gaps"]) == (1, 1)


def test_legacy_events_are_read_as_the_engine_does():
    made = MadeTrace()
    made.thread(7, "app")
    for time_us, phase, name, length_us in [
            (0, "B", "frame", 0), (10, "X", "layout", 20), (12, "X", "style", 3),
            (15, "X", "measure", 15), (30, "X", "paint", 40), (35, "I", "mark", 0),
            (70, "B", "commit", 0), (75, "E", "commit", 0), (90, "E", "frame", 0)]:
        legacy = [(2, ord(phase)), *[(3, length_us)] * bool(length_us)]
        made.add(time_us * 1000, (11, [(11, 7), (22, "app"), (23, name), (6, legacy)]))
    trace = Trace(made.save())
    answer = report(trace.path)
    assert_spans_agree(trace, answer)
    assert {row["name"]: row["total_ns"] // 1000 for row in answer["spans"]} == {
        "frame": 90, "layout": 20, "style": 3, "measure": 15, "paint": 40, "commit": 5}


@pytest.mark.plain
def test_chromiums_spans_under_perfettos_daemon_equal_the_engines(tmp_path_factory):
    need_root()
    trace = under_traced(tmp_path_factory.mktemp("s"))
    ours, engines = {row["name"]: row for row in report(trace.path)["spans"]}, spans_by_sql(trace)
    assert len(engines) > 100 and set(engines) <= set(ours)
    for name in ("TimerFire", "FunctionCall", "v8.callFunction"):
        assert ours[name]["count"] == engines[name]["count"] > 0
        # The two place a span that crosses a clock snapshot a little apart.
        assert ours[name] == pytest.approx(engines[name], rel=0.01, abs=MS)


def test_thousands_of_tracks_keep_their_own_spans():
    """All are open at once, while polls add tracks that have no uuid."""
    rng, made = random.Random(1), MadeTrace()
    lengths = {f"{count} times": [rng.randrange(MS, 9 * MS) for _ in range(count)]
               for count in (1, 2, 63, 64, 65, 200, 5000)}
    ends = []
    for name, values in lengths.items():
        for length in values:
            track, begin = rng.getrandbits(64), len(ends)
            made.add(begin, (60, [(1, track), (2, name)]))
            made.event(begin, track, BEGIN, name)
            made.memory(begin, 100 + begin // 9, 4)
            ends.append((begin + length, track))
    for end, track in rng.sample(ends, len(ends)):
        made.event(end, track, END)
    rows = {row["name"]: row for row in report(made.save())["spans"]}
    assert rows.keys() == lengths.keys()
    for name, values in lengths.items():
        values.sort()
        ranks = [-(-len(values) * percent // 100) - 1 for percent in (50, 99, 100)]
        got = [rows[name][key] for key in ("count", "total_ns", "p50_ns", "p99_ns", "max_ns")]
        assert got == [len(values), sum(values), *(values[rank] for rank in ranks)]


@pytest.mark.parametrize("count", [3, 64, 65, 300])
def test_long_and_short_spans_of_one_name_keep_their_lengths(count):
    """Some need more than 32 bits of nanoseconds, and the last never ends."""
    rng, made = random.Random(count), MadeTrace()
    made.thread(100, "app")
    lengths = [rng.randrange(1, rng.choice([2**20, 2**33, 2**40])) for _ in range(count)]
    time = 0
    for length in lengths:
        made.span(100, "work", time, time + length)
        made.span(100, "other", time + length, time + length + 1)
        time += length + 1
    made.span(100, "work", time, None)
    lengths.sort()
    row = report(made.save())["spans"][0]
    assert row == {"name": "work", "count": count, "unfinished": 1, "total_ns": sum(lengths),
                   "self_ns": sum(lengths), "p50_ns": lengths[(count - 1) // 2],
                   "p99_ns": lengths[-(-count * 99 // 100) - 1], "max_ns": lengths[-1]}
    answer = report("made.pftrace", "--why", "work")
    assert [span["duration_ns"] for span in answer["explained"]] == lengths[:-4:-1]
    assert answer["typical"]["duration_ns"] in lengths[count // 4:count * 3 // 4]


def test_a_track_belongs_where_it_did_at_its_first_event():
    made = MadeTrace()
    made.thread(100, "app")
    made.thread(200, "other")
    for track, parent in (1, 100), (2, 200), (2, 1), (3, 4), (4, 3):
        made.add(0, (60, [(1, track), (5, parent)]))
    for track, name in (1, "child"), (2, "grandchild"), (3, "in a ring"):
        made.span(track, name, 0, MS)
    made.packets.append(packet((9900, START + 2 * MS)))
    made.add(2 * MS, (60, [(1, 1), (5, 200)]))
    made.span(1, "after a move", 2 * MS, 3 * MS)
    names = {row["name"] for row in report(made.save(), "--process", "app")["spans"]}
    assert names == {"child", "grandchild", "after a move"}
    assert len(report("made.pftrace")["spans"]) == 4


def test_a_reused_pid_is_a_new_process():
    made = MadeTrace()
    made.names[50] = "first"
    made.switch(0, 0, 50)
    made.switch(3 * MS, 0, 0, DEAD)
    made.names[50] = "second"
    made.kernel(4 * MS, 0, 235, [(1, 50), (2, "second"), (3, 0)])
    made.switch(5 * MS, 0, 50)
    made.switch(7 * MS, 0, 0)
    assert [(row["process"], row["cpu_ns"]) for row in report(made.save())["processes"]] == [
        ("first", 3 * MS), ("second", 2 * MS)]


@pytest.mark.parametrize("reuses, is_found", [(1024, True), (1025, False)])
def test_a_waker_is_found_through_a_limited_number_of_reuses(reuses, is_found):
    made = MadeTrace()
    made.thread(7, "app")
    made.wait(7, 0, MS + 1, stack="read", waker_tid=50)
    for i in range(reuses + 1):
        made.names[50] = f"owner{i}"
        made.switch((1 + 200 * i) * MS, 0, 50)
        made.switch((2 + 200 * i) * MS, 0, 0, DEAD)
    text = kymo("report", made.save()).stdout
    assert ("app (pid 7) in read" + ", woken by owner0 (pid 50)" * is_found + "\n") in text


def test_lost_switches_make_no_queueing():
    made = MadeTrace()
    made.thread(50, "app")
    made.switch(0, 0, 50)
    columns = [(5, "swapper"), (5, "app"), (1, varint(START + MS) + varint(9 * MS)),
               (2, b"\0\0"), (3, b"\0" + varint(50)), (4, b"\1\1"), (6, b"\0\1")]
    made.packets.append(packet((1, [(1, 0), (3, 1), (4, columns)])))
    answer = report(made.save())
    row = answer["processes"][0]
    assert (row["cpu_ns"], row["runnable"]["count"]) == (MS, 0)
    assert "lost" in answer["notices"][0]


def test_unseen_switches_make_no_queueing():
    made = MadeTrace()
    made.thread(50, "app")
    made.switch(0, 0, 50)
    # Preempted after 1 ms, and next seen leaving its CPU 9 ms later.
    columns = [(5, "swapper"), (5, "app"), (1, varint(START + MS) + varint(9 * MS) + varint(0)),
               (2, varint(0) + varint(0x101) + varint(1)), (3, b"\0" + varint(50) + b"\0"),
               (4, b"\1\1\1"), (6, b"\0\1\0")]
    made.packets.append(packet((1, [(1, 0), (4, columns)])))
    row = report(made.save())["processes"][0]
    assert (row["cpu_ns"], row["runnable"]["count"]) == (MS, 0)


def test_a_stall_that_was_recorded_twice_counts_once():
    made = MadeTrace()
    made.thread(50, "app")
    made.switch(0, 0, 50)
    made.kernel(MS, 0, 46, [])
    made.kernel(3 * MS, 0, 47, [])
    made.span(made.track("Memory stalls", 50), "direct reclaim", MS + 1, 3 * MS + 1, "kymo.reclaim")
    stalls = report(made.save())["reclaim_stalls"][0]["stalls"]
    assert (stalls["count"], stalls["total_ns"]) == (1, 2 * MS)


def test_unknown_packets_are_skipped_and_counted():
    made = random_trace(2)
    expected = report(made.save())
    for place in (0, 500, 1500):
        made.packets.insert(place, packet((10, 1), (7777, "from the future")))
    answer = report(made.save())
    assert answer["trace"]["unknown_packets"] == 3
    assert answer["spans"] == expected["spans"] and answer["processes"] == expected["processes"]
    assert "3 unknown packets" in kymo("report", "made.pftrace").stdout


def test_the_trigger_and_loss_come_first_and_it_fits_a_screen():
    made = random_trace(3)
    made.note(0, "recording", version="1", host="db-7", **{"label.rack": "b2"})
    made.note(MS, "trigger", name="crash", detail="task100 died of SIGSEGV")
    made.note(MS, "source", source="sched", events=9, lost=1234)
    lines = kymo("report", made.save()).stdout.splitlines()
    assert "db-7" in lines[0] and "rack=b2" in lines[0]
    assert lines[1] == "Trigger at 0.001s: crash: task100 died of SIGSEGV"
    assert "sched lost 1,234 events" in lines[2]
    assert len(lines) <= 40


def test_idle_threads_do_not_crowd_out_other_waits():
    made = MadeTrace()
    for tid in range(10, 30):
        made.thread(tid, "pool")
        made.wait(tid, 0, 900 * MS, stack="__x64_sys_futex [k]\n___pthread_cond_wait\nnext_job")
    made.wait(10, 950 * MS, 990 * MS,
              stack="__x64_sys_futex [k]\npthread_mutex_lock\nput\npoll_jobs")
    text = kymo("report", made.save()).stdout
    assert "pool (pid 10) in futex < pthread_mutex_lock < put" in text
    assert "leaving out 16 long waits" in text


def test_the_target_keeps_its_row_on_a_busy_machine():
    made = MadeTrace()
    for tid in range(10, 20):
        made.thread(tid, "other")
        made.switch(tid * 10 * MS, 0, tid)
    made.thread(7, "redis-server")
    made.add(1, (2, [(1, [(1, 7), (3, "/usr/bin/redis-server *:6379")])]))
    made.switch(200 * MS, 0, 7)
    made.span(7, "request", 200 * MS, 201 * MS)
    text = kymo("report", made.save()).stdout
    assert text.count("other (pid") == 4 and "  redis-server (pid 7)" in text
    assert "6 more (other: 60.0 ms)" in text

    made.note(0, "recording", version="1", target="redis-server", target_pid=7)
    table = kymo("report", made.save()).stdout.split("PROCESS\n")[1].split("\n\n")[0].splitlines()
    assert len(table) == 2 and table[0].endswith("  redis-server (pid 7)")
    assert table[1].endswith("  10 outside the target (other: 100 ms)")


def test_cpu_time_from_proc_where_there_is_no_scheduling():
    made = MadeTrace()
    made.thread(10, "app")
    for name, growth in [("cpu.time_ns", 7 * MS), ("cpu.runnable_ns", 2 * MS)]:
        made.count(0, made.track(name, 10, counter=True), 500 * MS)
        made.count(9 * MS, made.track(name, 10), 500 * MS + growth)
    answer = report(made.save())
    row = answer["processes"][0]
    assert (answer["cpu_from"], row["cpu_ns"], row["runnable"]["total_ns"]) == (
        "proc", 7 * MS, 2 * MS)


@pytest.mark.parametrize("arguments", [[], ["--why"], ["--baseline", "empty.pftrace"]], ids=str)
def test_strange_names_stay_text(arguments):
    name = b'"<b>\\%s\x1b[2J\n\xff\xc2\x9b\xc3\xa9'
    made = MadeTrace()
    made.note(0, "recording", version="1")
    made.save("empty.pftrace")
    made.thread(7, name)
    made.switch(0, 0, 7)
    made.sample(MS, 7, name)
    made.span(7, name, 0, 2 * MS, text=name)
    made.note(MS, "trigger", name=name, detail=name)
    made.note(MS, "source", source=name, lost=1)
    text = kymo("report", made.save(), *arguments).stdout
    assert r'"<b>\%s\x1b[2J\x0a\xff\xc2\x9bé' in text
    assert text.replace("\n", "").isprintable()
    text = kymo("report", "made.pftrace", "--json", *arguments).stdout
    assert text.replace("\n", "").isprintable()
    assert json.dumps(name.decode(errors="replace")) in json.dumps(json.loads(text))


@pytest.mark.parametrize("compressed", [False, True])
def test_a_truncated_trace_is_reported_as_far_as_it_goes(compressed):
    packets = random_trace(4).packets
    parts = [b"".join(packets[at:at + 500]) for at in range(0, 1500, 500)]
    parts = [*map(deflated, parts)] if compressed else parts
    Path("whole").write_bytes(parts[0] + parts[1])
    Path("cut").write_bytes(parts[0] + parts[1] + parts[2][:7])
    Path("damaged").write_bytes(parts[0] + parts[1] + bytes(100) + parts[2])
    expected = report("whole")
    assert [notice.split()[0] for notice in expected["notices"]] == ["Samples"]  # they are sparse
    for name, words in [("cut", "cut short"), ("damaged", "damaged")]:
        answer = report(name)
        assert answer["spans"] == expected["spans"] and answer["processes"] == expected["processes"]
        assert f"Notice: The file is {words}" in kymo("report", name).stdout


@pytest.mark.parametrize("content, words", [
    (b"", "is empty"),
    (b'{"traceEvents": []}', "not a Perfetto trace"),
    (b"\n\nSome text that opens as a packet would.\n" * 9, "not a Perfetto trace"),
    (b"PERFILE2" + random.Random(1).randbytes(999), "not a Perfetto trace"),
    (b"\x1f\x8b\x08" + bytes(30), "gunzip it first"),
], ids=["empty", "json", "text", "perf", "gzip"])
def test_a_foreign_file_gets_a_clear_error(content, words):
    Path("file").write_bytes(content)
    assert words in error_of("file")


def test_a_folder_or_a_pipe_gets_a_clear_error():
    os.mkfifo("pipe")
    assert "is a folder" in error_of(".")
    assert "not a regular file" in error_of("pipe")


@pytest.mark.parametrize("size, batches", [(40 << 20, 1), (16 << 20, 200)], ids=["one", "many"])
def test_a_decompression_bomb_is_refused(size, batches):
    Path("bomb").write_bytes(packet((50, zlib.compress(packet((7777, bytes(size)))))) * batches)
    assert "expands further than any real trace" in error_of("bomb")
    assert "32.0 MiB a batch" in error_of("bomb")


@pytest.mark.plain
def test_a_small_file_cannot_take_gigabytes():
    backwards = b"".join(packet((8, time), (11, [(9, BEGIN)])) for time in (3, 2, 1))
    Path("bomb").write_bytes(deflated(backwards * 100_000) * 90)
    assert "the limit is 512 MiB plus 200 times the file" in error_of("bomb")


def test_a_very_deep_stack_keeps_its_innermost_frames():
    made, names = MadeTrace(), [f"f{i}" for i in range(9000)]
    made.thread(7, "app")
    made.sample(0, 7, *reversed(names))
    made.wait(7, MS, 2 * MS, stack="\n".join(names))
    made.save()
    for waits in ([], ["--waits"]):
        line = kymo("export", "--format", "folded", *waits, "made.pftrace").stdout
        assert line.split()[0].split(";") == ["app", *reversed(names[:8192])]


def test_long_names_are_cut_and_so_are_stacks_of_them():
    made, names = MadeTrace(), [f"{i:03}" + "é" * 3000 for i in range(100)]
    made.thread(7, "app")
    made.sample(0, 7, *names)
    made.span(7, "a" * 4096, MS, 3 * MS)
    made.span(7, "b" * 4097, 4 * MS, 5 * MS)
    assert [row["name"] for row in report(made.save())["spans"]] == ["a" * 4096, "b" * 4093 + "…"]
    line = kymo("export", "--format", "folded", "made.pftrace").stdout
    assert line.split()[0].split(";") == ["app", *(name[:2048] + "…" for name in names[-64:])]


@pytest.mark.parametrize("count, is_kept", [(1024, True), (1025, False)])
def test_shared_values_and_their_number_are_limited(count, is_kept):
    made = MadeTrace()
    made.thread(7, "app")
    made.add(0, (13, 1), (12, [(29, [(1, 1), (2, "v" * 70_000)])]))
    made.add(1, (11, [(9, INSTANT), (11, 7), (23, "big"), (4, [(10, "text"), (17, 1)]),
                      *[(4, [(10, "n"), (4, 1)])] * (count - 1)]))
    made.span(7, "small", MS, 2 * MS)
    events = json.loads(kymo("export", "--format", "json", made.save()).stdout)["traceEvents"]
    texts = [event["args"]["text"] for event in events if event.get("name") == "big"]
    assert texts == ["v" * 65533 + "…"] * is_kept


def test_baseline_shows_what_changed():
    for path, pid, slow_ms in [("old", 7, 1), ("new", 70, 4)]:
        made = MadeTrace()
        made.thread(pid, "app")
        for i in range(10):
            made.span(pid, "steady", 10 * i * MS, (10 * i + 2) * MS)
            made.span(pid, "query", (10 * i + 3) * MS, (10 * i + 3 + slow_ms) * MS)
        made.span(pid, f"only {path}", 200 * MS, 205 * MS)
        made.save(path)
    changes = report("new", "--baseline", "old")["changes"]
    assert changes["span_p50_ns"][0] == {"name": "query", "before": MS, "after": 4 * MS}
    text = kymo("report", "new", "--baseline", "old").stdout
    assert "4.0x  query" in text and "new  only new" in text and "gone  only old" in text
    assert "steady" not in text
    assert "Nothing changed" in kymo("report", "old", "--baseline", "old").stdout


def test_symbols_names_frames_that_were_stripped():
    need_root()
    run("strip", "-o", "stripped", program("report-causes"))
    trace = record("--sources", "stacks", "--", "./stripped", "hot")
    assert report(trace.path)["functions"][0]["name"] == "[stripped]"
    assert "--symbols DIR" in kymo("report", trace.path).stdout
    Path("symbols/deep").mkdir(parents=True)
    run("cp", program("report-causes"), "symbols/deep/any-name")
    assert report(trace.path, "--symbols", "symbols")["functions"][0]["name"] == "hot_function"


@pytest.mark.plain
def test_a_long_reading_shows_progress_on_a_terminal_only():
    columns = [(5, "app"), (2, bytes(4000)), (3, b"\7\0" * 2000), (6, bytes(4000))]
    with open("long", "wb") as file:
        for i in range(1000):
            times = varint(START + i * MS) + b"\1" * 3999
            file.write(packet((1, [(1, 0), (4, [(1, times), *columns])])))
            file.write(packet((9900, START + i * MS)))
    assert not kymo("report", "long").stderr
    terminal, device = pty.openpty()
    with open(terminal, "rb", buffering=0) as screen:
        run("sh", "-c", f'exec "$0" report long 2>{os.ttyname(device)}', program("kymo"))
        os.write(device, b"end")
        shown = b""
        while not shown.endswith(b"end"):
            shown += screen.read(4096)
        os.close(device)
    assert b"reading the trace" in shown and shown.endswith(b"\r\x1b[Kend")


@pytest.mark.parametrize("seed", range(3))
def test_any_bytes_give_a_report_or_an_error(seed):
    rng, made = random.Random(seed), random_trace(seed)
    del made.packets[400:]
    made.wait(100, 0, 90 * MS, stack="read [k]\nmain", waker_tid=103, waker_callstack=100)
    made.note(0, "cgroup", track=100, path="/a")
    made.note(MS, "trigger", name=["slow", "memory", "blocked"][seed], subject="run", tid=100)
    for time in (0, 200 * MS):
        made.count(time, made.track("cgroup.cpu.throttled_ns", made.track("/a"), True), time // 3)
    for _ in range(int(os.environ.get("KYMO_FUZZ_ROUNDS", 40))):
        packets = [bytearray(whole) for whole in made.packets]
        for whole in rng.sample(packets, rng.choice([5, 50, 300])):
            # Past the packet's own length, so that reading goes on.
            whole[rng.randrange(3, len(whole))] ^= rng.choice([1, 4, 64, 128, rng.randrange(256)])
        Path("file").write_bytes(b"".join(packets))
        form = rng.choice([[], ["--why"], ["--thread", "101"], ["--baseline", "file"],
                           ["--why", "--process", "task100", "--from", "-0.1s"]])
        result = kymo("report", "file", *form, *rng.choice([[], ["--json"]]), status=None)
        assert (result.status, bool(result.stdout)) in [(0, True), (125, False)], result.stderr
