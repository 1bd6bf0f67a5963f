"""`kymo export`, judged by pprof, sqlite3 and Perfetto's engine."""

import collections
import json
import os
import pty
import random
import re
import resource
import shutil
import signal
import stat
import zlib
from pathlib import Path

import pytest

from export_support import HOSTILE_TEXT, hostile_trace
from harness import (
    ROOT, WITH_TRACEFS, Trace, kymo, need_program, need_root, peer, program, run, start, wait_until,
)
from perfetto_mock import fields
from report_support import (
    BEGIN, END, INSTANT, MS, START, MadeTrace, packet, random_trace, report, spans_by_sql,
    states_by_sql,
)

OUTPUTS = ["out.pb.gz", "out.folded", "out.json", "out.db", "out.pftrace"]


def export(trace, output, *options):
    kymo("export", "-o", output, *options, getattr(trace, "path", trace))
    return output


def pprof(*arguments):
    home = {"HOME": Path.cwd(), "PPROF_TMPDIR": Path.cwd()}
    result = run(need_program("go"), "tool", "pprof", *arguments, env=home)
    return result.stdout


def pprof_stacks(path, index):
    """{(process, outermost, ..., innermost): weight}"""
    unit = [] if index == "samples" else ["-unit=ns"]
    stacks = collections.Counter()
    listing = pprof("-traces", f"-sample_index={index}", *unit, path)
    for entry in re.split(r"-+\+-+\n", listing)[1:-1]:
        process = re.search(r"process:  (.*)", entry)[1]
        weight, frames = re.search(r"^ *(\d+)(?:ns)?   (.*)", entry, re.M | re.S).groups()
        stacks[(process, *reversed([line.strip() for line in frames.splitlines()]))] += int(weight)
    return stacks


def folded_stacks(*arguments):
    lines = kymo("export", "--format", "folded", *arguments).stdout.splitlines()
    stacks = {tuple(stack.replace("_[k]", "").split(";")): int(weight)
              for stack, weight in (line.rsplit(" ", 1) for line in lines)}
    assert len(stacks) == len(lines)
    return stacks


def sql(database, query):
    out = run(need_program("sqlite3"), "-json", database, query).stdout
    return [tuple(row.values()) for row in json.loads(out or "[]")]


def engine_stacks(trace, where="1"):
    rows = trace.rows(f"""
        with recursive path(id, names) as (
            select site.id, name from stack_profile_callsite site
            join stack_profile_frame frame on frame.id = frame_id where parent_id is null
            union all
            select site.id, names || ';' || name from path
            join stack_profile_callsite site on parent_id = path.id
            join stack_profile_frame frame on frame.id = frame_id)
        select process.name, names, count(*) from perf_sample join path on path.id = callsite_id
        join thread using (utid) join process using (upid) where {where} group by 1, 2""")
    assert rows
    return {(process, *names.split(";")): count for process, names, count in rows}


def slices(trace, where="1"):
    return collections.Counter(map(tuple, trace.rows(f"""
        select tid, slice.name, ts, dur, depth from slice
        join thread_track on thread_track.id = track_id join thread using (utid) where {where}""")))


def runs(trace, begin, end, where="1"):
    """Who ran where and when, inside a window."""
    return sorted(map(tuple, trace.rows(f"""
        select * from (
            select cpu, tid, priority, max(ts, {begin}) as first,
                   min(iif(dur < 0, {end}, ts + dur), {end}) as last
            from sched join thread using (utid) where tid != 0 and {where}) where last > first""")))


@pytest.fixture(scope="module", params=[1, 2])
def made(request):
    return Trace(random_trace(request.param).save(f"made{request.param}.pftrace"))


@pytest.fixture(scope="module")
def shop():
    need_root()
    run(*WITH_TRACEFS, program("kymo"), "record", "-o", "shop.pftrace", "-F", 999,
        "--sources", "spans,sched,stacks,waits,procs,system", "--", program("export-shop"), 400)
    return Trace("shop.pftrace")


def test_profiles_hold_the_engines_stacks(made):
    expected = engine_stacks(made)
    assert folded_stacks(made.path) == expected
    export(made, "cpu.pb.gz")
    assert pprof_stacks("cpu.pb.gz", "samples") == expected
    assert pprof_stacks("cpu.pb.gz", "cpu") == {stack: n * MS for stack, n in expected.items()}


def test_profiles_are_narrowed(made):
    options = ["--process", "task102", "--from", "0.2s", "--to", "-0.2s"]
    window = report(made.path, *options)["trace"]
    expected = engine_stacks(made, f"pid = 102 and ts between {window['from_ns']} "
                                   f"and {window['to_ns']}")
    assert folded_stacks(made.path, *options) == expected
    assert pprof_stacks(export(made, "cpu.pb.gz", *options), "samples") == expected


def test_wait_profiles_weigh_time_blocked():
    made = MadeTrace()
    made.thread(7, "app")
    for begin, end, stack in [(0, 3, "futex [k]\nlock\nmain"), (4, 6, "futex [k]\nlock\nmain"),
                              (7, 17, "read\nmain")]:
        made.wait(7, begin * MS, end * MS, stack=stack)
    assert kymo("export", "-f", "folded", "--waits", made.save()).stdout == (
        "app;main;lock;futex_[k] 5000\napp;main;read 10000\n")
    assert pprof_stacks(export(made.save(), "waits.pb.gz", "--waits"), "delay") == {
        ("app", "main", "lock", "futex"): 5 * MS, ("app", "main", "read"): 10 * MS}
    assert "has no stack samples" in kymo("export", "-f", "folded", made.save(), status=125).stderr


def test_a_recording_reaches_pprof(shop):
    top = pprof("-top", "-sample_index=samples", "-nodefraction=0", export(shop, "cpu.pb.gz"))
    assert "File: export-shop" in top
    hottest = report(shop.path)["functions"][0]
    assert re.search(rf"^ *{hottest['self']} .* {hottest['name']}$", top, re.M)
    assert sum(folded_stacks(shop.path).values()) == shop.value("select count(*) from perf_sample")


def test_json_gives_the_engine_the_same_slices_and_runs(made):
    end = made.value("select end_ts from trace_bounds")
    expected, ran = slices(made), runs(made, 0, end)
    converted = Trace(export(made, "out.json")).assert_healthy()
    assert slices(converted, "category = 'app'") == collections.Counter(
        (tid, name, ts, dur if dur >= 0 else end - ts, depth)
        for tid, name, ts, dur, depth in expected.elements())
    assert sorted(map(tuple, converted.rows("""
        select cast(substr(thread.name, 5) as int), extract_arg(arg_set_id, 'args.tid'), 120, ts,
               ts + dur as last from slice join thread_track on thread_track.id = track_id
        join thread using (utid) where category = 'sched' and dur > 0"""))) == ran


def test_json_holds_every_sample_with_its_stack(made):
    data = json.loads(kymo("export", "-f", "json", made.path).stdout)
    frames = data["stackFrames"]
    processes = {event["pid"]: event["args"]["name"] for event in data["traceEvents"]
                 if event["name"] == "process_name"}

    def path(frame):
        return (*path(frames[frame].get("parent")), frames[frame]["name"]) if frame else ()

    assert collections.Counter((processes[event["pid"]], *path(str(event["sf"])))
                               for event in data["traceEvents"]
                               if event["ph"] == "P") == engine_stacks(made)


def test_json_of_a_recording_keeps_arguments_and_counters(shop):
    converted = Trace(export(shop, "out.json")).assert_healthy()
    assert sorted(converted.column("""select extract_arg(arg_set_id, 'args.number') from slice
                                      where name = 'order'""")) == list(range(1, 401))
    assert converted.value("""select sum(value) from counter join counter_track track
        on track.id = track_id where name like 'orders left%'""") == sum(range(401))


def test_sqlite_agrees_with_the_engine(made):
    database = export(made, "out.db")
    assert sql(database, "pragma integrity_check") == [("ok",)]
    assert set(sql(database, """select name, count(*), sum(duration_ns), sum(self_ns) from slice
                                where finished group by 1""")) == {
        (name, row["count"], row["total_ns"], row["self_ns"])
        for name, row in spans_by_sql(made).items()}

    letters = {"running": "Running", "runnable": "R", "sleeping": "S", "uninterruptible": "D"}
    states = sql(database, """
        select pid, state, sum(duration_ns), max(duration_ns) from thread_state
        join thread on thread.id = thread_id join process on process.id = process_id
        group by 1, 2""")
    assert {(pid, letters[state]): (total, most) for pid, state, total, most in states} == (
        states_by_sql(made, *sql(database, "select from_ns, to_ns from trace")[0]))

    stacks = sql(database, """
        with recursive path(id, names) as (
            select id, function from stack where caller_id is null union all
            select stack.id, names || ';' || function from path join stack on caller_id = path.id)
        select process.name, names, count(*) from sample join path on path.id = stack_id
        join thread on thread.id = thread_id join process on process.id = process_id
        group by 1, 2""")
    assert {(name, *names.split(";")): n for name, names, n in stacks} == engine_stacks(made)


def machine(host, spans):
    made = MadeTrace()
    made.thread(7, f"{host}-app")
    made.note(0, "recording", version="1", host=host, boot_id=f"boot-{host}", **{"label.dc": host})
    for i in range(spans):
        made.span(7, "step", 10 * i, 10 * i + 5, number=i)
    made.note(10 * spans, "source", source="spans", events=2 * spans, lost=0)
    return made.save(f"{host}.pftrace")


def test_machines_share_a_database_and_none_is_counted_twice():
    kymo("export", "-o", "all.db", machine("a", 3), machine("b", 100))
    again = kymo("export", "-o", "all.db", "b.pftrace", machine("c", 48))
    assert "b.pftrace is already in all.db" in again.stderr
    assert sql("all.db", """
        select host, boot_id, label.value, thread.name, source.events, count(*),
               max(args ->> 'number') from slice join trace on trace.id = slice.trace_id
        join thread on thread.id = thread_id join label on label.trace_id = trace.id
        join source on source.trace_id = trace.id group by host""") == [
        (host, f"boot-{host}", host, f"{host}-app", 2 * spans, spans, spans - 1)
        for host, spans in [("a", 3), ("b", 100), ("c", 48)]]


def test_a_failed_addition_leaves_the_database_as_it_was():
    before = Path(export(machine("a", 3), "all.db")).read_bytes()
    kymo("export", "-o", "all.db", "--from", "1h", machine("b", 100), status=125)
    assert Path("all.db").read_bytes() == before

    sql("theirs.db", "create table slice (x)")
    result = kymo("export", "-o", "theirs.db", "a.pftrace", status=125)
    assert "another program's database" in result.stderr
    assert sql("theirs.db", "select name from sqlite_master") == [("slice",)]


def test_the_documented_tables_and_queries_are_real(shop):
    database = export(shop, "out.db")
    manual = (ROOT / "docs/export.md").read_text()
    for table, in sql(database, "select name from sqlite_master"):
        row = re.search(rf"^\| `{table}` \|.*", manual, re.M)[0]
        for column, in sql(database, f"select name from pragma_table_info('{table}')"):
            assert column in ("id", "trace_id") or f"`{column}`" in row
    queries = re.findall(r"```sql\n(.*?)```", manual, re.S)
    assert queries and all(sql(database, query.split("\n", 1)[1]) for query in queries)


def assert_cut_agrees(trace, *options, tids=None):
    window = report(trace.path, *options)["trace"]
    begin, end = window["from_ns"], window["to_ns"]
    chosen = f"tid in ({', '.join(map(str, tids))})" if tids else "1"
    samples = """select ts, tid, frame.name from perf_sample join thread using (utid)
        join stack_profile_callsite site on site.id = callsite_id
        join stack_profile_frame frame on frame.id = frame_id where %s order by 1, 2"""
    sampled = trace.rows(samples % f"{chosen} and ts between {begin} and {end}")
    ran = runs(trace, begin, end, chosen)
    inside = slices(trace, f"{chosen} and ts <= {end} and (dur < 0 or ts + dur >= {begin})")
    expected = collections.Counter(
        (tid, name, max(ts, begin), -1 if dur < 0 or ts + dur > end else ts + dur - max(ts, begin),
         depth) for tid, name, ts, dur, depth in inside.elements())

    inherited = trace.problems()
    cut = Trace(export(trace, "cut.pftrace", *options)).assert_healthy(allow=inherited)
    assert ran and runs(cut, 0, end) == ran
    assert slices(cut) == expected
    assert cut.rows(samples % "1") == sampled
    first, last = cut.row("select * from trace_bounds")
    assert begin <= first and last <= end
    return cut


@pytest.mark.parametrize("options, tids", [
    ([], None),
    (["--from", "0.3s", "--to", "0.9s"], None),
    (["--from", "-0.5s"], None),
    (["--process", "task102", "--process", "106"], [102, 103, 106, 107]),
    (["--process", "task104", "--from", "0.11s", "--to", "-0.4s"], [104, 105]),
], ids=["whole", "window", "end", "processes", "both"])
def test_a_cut_trace_is_that_part_of_the_original(made, options, tids):
    assert_cut_agrees(made, *options, tids=tids)


def test_a_cut_recording_stands_alone(shop):
    tids = shop.column("select tid from thread where name like 'worker-_' and upid ="
                       " (select upid from process where name like '%export-shop')")
    options = ["--process", "export-shop", "--from", "30ms", "--to", "-30ms"]
    cut = assert_cut_agrees(shop, *options, tids=tids)
    assert set(cut.column("select tid from thread where tid != 0 and name != ''")) == set(tids)
    before, after = report(shop.path, *options), report(cut.path)
    assert after["sources"] == before["sources"] != []
    assert after["trace"]["host"] == before["trace"]["host"] != ""
    assert after["functions"] == before["functions"]


def test_events_at_time_zero_are_kept(monkeypatch):
    monkeypatch.setattr("report_support.START", 0)
    made = MadeTrace()
    made.thread(100, "main")
    made.span(100, "first", 0, 50)
    made.count(0, made.track("level", counter=True), 5)
    made.save("whole.pftrace")
    kymo("export", "-o", "cut.pftrace", "whole.pftrace")
    trace = Trace("cut.pftrace")
    assert trace.rows("select name, ts, dur from slice") == [("first", 0, 50)]
    assert trace.rows("select ts, value from counter") == [(0, 5)]


@pytest.mark.plain
def test_a_trace_of_perfettos_daemons_is_cut(monkeypatch):
    need_root()
    peer("perfetto")
    monkeypatch.syspath_prepend(ROOT / "bench")
    from benchlib import perfetto
    with perfetto("""buffers { size_kb: 65536 } data_sources { config { name: "linux.ftrace"
            ftrace_config { ftrace_events: "sched/sched_switch" ftrace_events: "sched/sched_waking"
            ftrace_events: "task/task_newtask" ftrace_events: "sched/sched_process_exit" } } }
            """) as recording:
        shop = start(program("export-shop"), 200)
        shop.wait()
    trace = Trace(recording.file)
    exits = f"select ts from raw join thread using (utid) where tid = {shop.pid} and raw.name = " \
            "'sched_process_exit'"
    expected = trace.column(exits)
    cut = assert_cut_agrees(trace, "--process", shop.pid, "--from", "1us",
                            tids=trace.column("select tid from thread join process using (upid) "
                                              f"where pid = {shop.pid}"))
    assert expected and cut.column(exits) == expected


def test_a_cut_carries_over_what_began_before_it():
    made = MadeTrace()
    made.thread(7, "app")
    depth = made.track("depth", counter=True)
    made.span(7, "empty", 0, 0)
    made.event(0, 7, BEGIN, "outer")
    made.span(7, "over", 0, 3)
    made.note(4, "trigger", name="early")
    for time, value in [(5, 1), (6, 2), (15, 3), (25, 4)]:
        made.count(time, depth, value)
    made.event(12, 7, END)
    cut = Trace(export(made.save(), "cut.pftrace", "--from", "10ns", "--to", "20ns"))
    assert cut.rows(f"select name, ts - {START}, dur, extract_arg(arg_set_id, "
                    "'debug.kymo_began_ns') from slice") == [("outer", 10, 2, START)]
    assert cut.rows(f"select ts - {START}, value from counter") == [(10, 2), (15, 3)]


def test_symbols_name_stripped_frames_in_every_format():
    need_root()
    os.mkdir("symbols")
    shutil.copy(program("export-shop"), "symbols")
    run("strip", "-o", "stripped", program("export-shop"))
    kymo("record", "-o", "t.pftrace", "--sources", "stacks", "-F", 999, "--", "./stripped", 200)
    assert not any("handle_order" in stack for stack in folded_stacks("t.pftrace"))
    named = folded_stacks("t.pftrace", "--symbols", "symbols")
    assert any("handle_order" in stack for stack in named)

    out = {name: export("t.pftrace", name, "--symbols", "symbols") for name in OUTPUTS}
    assert "handle_order" in pprof("-traces", out["out.pb.gz"])
    assert '"handle_order"' in Path(out["out.json"]).read_text()
    assert sql(out["out.db"], "select 1 from stack where function = 'handle_order'")
    assert folded_stacks(out["out.pftrace"]) == named
    assert Trace(out["out.pftrace"]).assert_healthy().value(
        "select count(*) from stack_profile_frame where name = 'handle_order'")


def test_hostile_names_stay_text():
    trace = hostile_trace()
    for output in OUTPUTS:
        result = kymo("export", "-o", output, trace)
        assert result.stdout == result.stderr == ""

    line, = Path("out.folded").read_text().splitlines()
    assert line.isprintable() and line.count(";") == 2 and line.endswith("%s%n 1")
    assert HOSTILE_TEXT in pprof("-raw", "out.pb.gz")

    text = Path("out.json").read_text()
    assert not re.search("[\x1b\x7f\x9b]", text)
    events = json.loads(text)["traceEvents"]
    assert {event["ph"] for event in events if event["name"] == HOSTILE_TEXT} == {"X", "i", "C"}
    assert [event["args"] for event in events
            if event.get("cat") == HOSTILE_TEXT] == [{HOSTILE_TEXT: HOSTILE_TEXT}]
    converted = Trace("out.json").assert_healthy()
    assert converted.value("select count(*) from slice where dur = 1e6") == 2

    assert sql("out.db", """select name, category, key, value, host from slice, json_each(args)
        join trace on trace.id = trace_id where kind = 'span'"""
               ) == [(HOSTILE_TEXT,) * 5]
    assert report("out.pftrace")["spans"] == report(trace)["spans"]


@pytest.mark.parametrize("output", OUTPUTS)
def test_a_truncated_trace_is_exported_as_far_as_it_goes(output):
    made = random_trace(3)
    made.packets[1500:] = []
    export(made.save("whole.pftrace"), f"whole-{output}")
    made.packets.append(made.packets[-1][:-3])
    assert "cut short" in kymo("export", "-o", output, made.save()).stderr
    if output == "out.db":
        assert sql(output, "select * from slice") == sql(f"whole-{output}", "select * from slice")
        assert "cut short" in sql(output, "select notices from trace")[0][0]
    else:
        assert Path(output).read_bytes() == Path(f"whole-{output}").read_bytes()


def test_damaged_bytes_never_crash_an_export_or_spoil_its_syntax():
    need_root()
    run(*WITH_TRACEFS, program("kymo"), "record", "-o", "real", "--compress", "none", "-F", 999,
        "--", program("export-shop"), 20)
    rng, seeds = random.Random(1), [Path(name).read_bytes() for name in ("real", hostile_trace())]
    for round in range(8):
        damaged = bytearray(seeds[round % 2])
        for _ in range(6):
            damaged[rng.randrange(len(damaged))] = rng.randrange(256)
        Path("damaged").write_bytes(damaged)
        for output in OUTPUTS:
            result = kymo("export", "-o", output, "--from", "1us", "damaged", status=None)
            assert result.status in (0, 125), result
        if os.path.exists("out.json"):
            assert json.loads(Path("out.json").read_text())["traceEvents"]


@pytest.mark.parametrize("output", OUTPUTS)
def test_empty_and_foreign_files_leave_no_output(output):
    for content, why in [(b"", "is empty"), (b"hello, world\n" * 9, "not a Perfetto trace")]:
        Path("input").write_bytes(content)
        assert why in kymo("export", "-o", output, "input", status=125).stderr
        assert os.listdir() == ["input"]


@pytest.mark.parametrize("output", [*OUTPUTS, "out.html"])
def test_outputs_are_private_and_replace_only_their_own_kind(output):
    trace = hostile_trace()
    original = Path(trace).read_bytes()
    command = ["report", trace, "--html"] if output == "out.html" else ["export", trace, "-o"]
    os.chmod(trace, 0o600)
    for _ in range(2):
        kymo(*command, output, umask=0)
        assert stat.S_IMODE(os.stat(output).st_mode) == 0o600
        os.chmod(output, 0o666)

    for link in os.link, os.symlink:
        os.remove(output)
        link(trace, output)
        assert "is the trace being read" in kymo(*command, output, status=125).stderr
    for content in original, b"my notes\n":
        os.remove(output)
        Path(output).write_bytes(content)
        assert "exists and is not" in kymo(*command, output, status=125).stderr
        assert Path(output).read_bytes() == content
    assert Path(trace).read_bytes() == original
    assert sorted(os.listdir()) == [trace, output]


def test_standard_output_is_neither_the_trace_nor_a_terminal_for_binary_formats():
    trace = hostile_trace()
    with open(trace, "ab") as same:
        result = kymo("export", "-f", "json", trace, stdout=same, status=125)
    assert "is the trace being read" in result.stderr
    outer, terminal = pty.openpty()
    assert "-o" in kymo("export", "-f", "pprof", trace, stdout=terminal, status=125).stderr
    os.close(outer)
    os.close(terminal)


@pytest.mark.parametrize("output", ["out.json", "out.db", "out.pftrace"])
def test_a_failed_write_keeps_the_earlier_export(output):
    before = Path(export(machine("a", 1), output)).read_bytes()
    limit = len(before) + 100

    def fill_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

    result = kymo("export", "-o", output, machine("b", 5000), status=125, preexec_fn=fill_disk)
    assert f"cannot write {output}" in result.stderr
    assert Path(output).read_bytes() == before
    assert sorted(os.listdir()) == ["a.pftrace", "b.pftrace", output]


def test_an_interrupted_export_leaves_nothing():
    Path("cut.pftrace").write_bytes(Path(machine("a", 9)).read_bytes()[:-3])
    # Its notice goes to a full pipe, which holds it just before the end.
    unread, full = os.pipe2(os.O_NONBLOCK)
    os.write(full, bytes(1 << 24))
    os.set_blocking(full, True)
    process = start(program("kymo"), "export", "-o", "out.json", "cut.pftrace", stderr=full)
    wait_until(lambda: any(part.stat().st_size for part in Path().glob("*.part")))
    process.stop(status=-signal.SIGTERM)
    assert sorted(os.listdir()) == ["a.pftrace", "cut.pftrace"]
    os.close(unread)
    os.close(full)


def test_under_sudo_the_output_is_the_invoking_users():
    need_root()
    kymo("export", "-o", "out.json", hostile_trace(), env={"SUDO_UID": 65534})
    assert os.stat("out.json").st_uid == 65534


@pytest.mark.parametrize("arguments, why", [
    (["t"], "choose a --format"),
    (["-f", "svg", "t"], "folded"),
    (["-f", "sqlite", "t"], "name one with -o"),
    (["-f", "json", "t", "u"], "name one trace"),
    (["-f", "json", "--waits", "t"], "--waits is for"),
    (["-o", "missing/out.json", "t"], "cannot create missing/out.json"),
])
def test_mistakes_are_explained(arguments, why):
    assert why in kymo("export", *arguments, status=125).stderr


@pytest.mark.parametrize("options", [["--process", "ours"], ["--from", "5ms"]])
def test_a_cut_keeps_only_the_interned_arguments_of_what_stays(options):
    made = MadeTrace()
    made.thread(10, "ours")
    made.thread(20, "theirs")
    strings = [(29, [(1, iid), (2, text)]) for iid, text in [(1, "secret"), (2, "a"), (3, "b")]]
    for time, tid, more, value in [(MS, 20, [(13, 1), (12, strings)], [(17, 1)]),
                                   (6 * MS, 10, [(13, 2)], [(17, 2)]),
                                   (7 * MS, 10, [(13, 2)], [(12, [(17, 2)]), (12, [(17, 3)])])]:
        made.packets.append(packet((8, START + time), (10, 7), *more, (11, [
            (9, INSTANT), (11, tid), (23, "event"), (4, [(10, "token"), *value])])))
    kymo("export", "--format", "perfetto", "-o", "cut", *options, made.save())
    assert Trace("cut").assert_healthy().column(
        "select string_value from slice join args using (arg_set_id) "
        "where key glob 'debug.token*' order by ts, key") == ["a", "a", "b"]
    packets = [dict(fields(body)) for _, body in fields(Path("cut").read_bytes())]
    assert not any(b"secret" in zlib.decompress(batch[50]) for batch in packets if 50 in batch)
