"""Traces with samples of several events, or of varying periods, judged by perf report."""

import collections
import gzip
import re
import sqlite3
from pathlib import Path

import pytest

from harness import kymo, record, run
from perf_support import WORKLOAD, perf_record
from report_support import MS, START, packet, report

EVENTS = ["page-faults/freq=3000/", "cpu-clock/freq=999/", "minor-faults/period=7/"]


@pytest.fixture(scope="module")
def mixed(module_path):
    perf_record("-e", ",".join(EVENTS), "--", WORKLOAD, "spin=60", "touch=20000")
    kymo("import", "perf.data", "-o", "trace")
    return module_path


def perf_report(file):
    """For each event: its samples, the sum of their periods, and that sum by function."""
    text = run("perf", "report", "-i", file, "--stdio", "--no-group", "-F", "sample,period,sym",
               "-t", "\t").stdout
    found = {}
    for table in text.split("# Samples: ")[1:]:
        name, table = re.fullmatch(r".*? of events? '(.*?)'\n(.*)", table, re.S).groups()
        rows = [line.split("\t") for line in table.splitlines() if line and line[0] != "#"]
        periods = collections.Counter()
        for _, period, symbol in rows:
            periods[symbol.strip()[4:]] += int(period)
        found[name] = sum(int(row[0]) for row in rows), periods.total(), periods
    return found


@pytest.mark.parametrize("event, function", zip(EVENTS, ["touch", "spin", "touch"]))
def test_each_event_has_the_shares_that_perf_gives(mixed, event, function):
    samples, total, periods = perf_report(mixed / "perf.data")[event]
    ours = report(mixed / "trace", "--event", event.split("/")[0])
    own = {row["name"]: row["self"] for row in ours["functions"]}
    assert (ours["event"], ours["samples"]) == (event, samples)
    assert own[function] * total == periods[function] * ours["weight"]


def test_the_clock_is_the_default_and_alone_gives_cpu_time(mixed):
    theirs, ours = perf_report(mixed / "perf.data"), report(mixed / "trace")
    samples = theirs[EVENTS[1]][0]
    assert (ours["event"], ours["samples"]) == (EVENTS[1], samples)
    assert {row["name"]: row["samples"] for row in ours["events"]} == {
        name: row[0] for name, row in theirs.items()}
    assert sum(row["cpu_ns"] for row in ours["processes"]) == samples * (10**9 // 999)
    assert not any(row["cpu_ns"] for row in report(mixed / "trace", "--event", "page-faults")
                   ["processes"])
    text = kymo("report", mixed / "trace").stdout
    assert f"samples of {EVENTS[1]})" in text
    assert f"for --event: {EVENTS[0]} ({theirs[EVENTS[0]][0]}), {EVENTS[2]}" in text


def test_exports_keep_events_apart(mixed):
    theirs, trace = perf_report(mixed / "perf.data"), mixed / "trace"

    def folded(*options):
        result = kymo("export", "--format", "folded", trace, *options)
        return sum(int(line.split()[-1]) for line in result.stdout.splitlines()), result.stderr

    total, notice = folded()
    assert total == theirs[EVENTS[1]][0] and f"took the samples of {EVENTS[1]}" in notice
    assert folded("--event", "page-faults") == (theirs[EVENTS[0]][1], "")
    assert kymo("export", "--format", "json", trace).stdout.count('"ph":"P"') == total

    kymo("export", trace, "-o", "faults.pprof", "--event", "page-faults")
    assert EVENTS[0].encode() in gzip.decompress(Path("faults.pprof").read_bytes())
    kymo("export", trace, "-o", "all.db")
    rows = sqlite3.connect("all.db").execute(
        "select event, count(*), sum(coalesce(period, period_ns, 7)) from sample group by 1")
    assert {name: (count, total) for name, count, total in rows} == {
        name: row[:2] for name, row in theirs.items()}
    assert "not for sqlite" in kymo("export", trace, "-o", "all.db", "--event", "cpu-clock",
                                    status=125).stderr


def test_a_cut_keeps_each_samples_weight(mixed):
    kymo("export", mixed / "trace", "-o", "all.db")
    middle, = sqlite3.connect("all.db").execute(
        "select time_ns - start_ns from sample, trace where event = ? and period > 1"
        " order by time_ns limit 1 offset 3", EVENTS[:1]).fetchone()
    window = ("--from", f"{middle}ns")
    kymo("export", mixed / "trace", *window, "-o", "cut.pftrace")
    whole, part = (report(mixed / "trace", "--event", "page-faults", *w) for w in ((), window))
    assert report("cut.pftrace", "--event", "page-faults")["weight"] == part["weight"]
    assert part["samples"] < part["weight"] < whole["weight"]


def test_a_groups_member_is_weighed_by_its_own_count():
    perf_record("-e", "{cpu-clock,page-faults}:S", "--", WORKLOAD, "spin=20", "touch=5000")
    kymo("import", "perf.data", "-o", "trace")
    for name, (samples, total, _) in perf_report("perf.data").items():
        ours = report("trace", "--event", name)
        assert (ours["samples"], ours["weight"]) == (samples, total) and total > samples
    assert len(ours["events"]) == 2


def test_a_live_recording_weighs_its_samples_too():
    record("--sources", "stacks", "--sample-event", "page-faults", "-F", 3000, "--", WORKLOAD,
           "touch=20000", output="trace")
    ours = report("trace")
    # The faults after the last sample are in none, and the first periods are short.
    assert ours["samples"] < ours["weight"] < 21000 and ours["functions"][0]["name"] == "touch"


def made(*timebases):
    """Sequence N has N samples, each with a period of 10 ** N."""
    packets = b""
    for number, timebase in enumerate(timebases, 1):
        packets += packet((10, number), (13, 1), (59, [(12, [(1, [(2, 1000), *timebase])])]))
        packets += packet((10, number), (8, START + MS),
                          (66, [(2, 7), (3, 7), (2000, 10**number)])) * number
    Path("trace").write_bytes(packets)


@pytest.mark.parametrize("names, event, samples, weight", [
    (["cpu_core/cycles:ppp/", "cpu_atom/cycles:ppp/"], "cycles:ppp", 3, 210),
    (["cpu_atom/instructions/", "cpu_atom/cycles/Pu", "cpu_core/cycles/Pu"], "cycles:Pu", 5, 3200),
    (["armv8_cortex_a53/branches/", "armv8_cortex_a72/branches/"], "branches", 3, 210),
    (["cycles:u", "cycles:k"], "cycles:u", 1, 10),
    (["uncore_imc_0/reads/", "uncore_cha_0/reads/"], "uncore_imc_0/reads/", 1, 10),
    (["cycles_idle", "task-clock"], "task-clock", 2, 200),
])
def test_only_the_parts_of_one_measure_are_joined(names, event, samples, weight):
    made(*([(10, name)] for name in names))
    ours = report("trace")
    assert (ours["event"], ours["samples"], ours["weight"]) == (event, samples, weight)


def test_perfettos_counters_have_perfs_names():
    made([(4, 2)], [(3, [(1, "sched/sched_switch")])], [(4, 10), (10, "mine")])
    ours = report("trace")
    assert [row["name"] for row in ours["events"]] == ["page-faults", "sched/sched_switch", "mine"]
    assert ours["event"] == "mine"


def test_an_unclear_event_is_refused():
    made([(10, "cycles:u")], [(10, "cycles:k")])
    assert report("trace", "--event", "cycles:k")["samples"] == 2
    for name, fault in (("cycles", "several events named"), ("cycle", "no event")):
        assert f"{fault} '{name}'; it has samples of cycles:u (1), cycles:k (2)" in kymo(
            "report", "trace", "--event", name, status=125).stderr
