"""The polled half of the system source, and kymo doctor."""

import json
import re
import subprocess
from pathlib import Path

import pytest
from harness import Trace, kymo, need_root, program, record, start

MIB = 1 << 20


def values(trace, name):
    return trace.column("""select value from counter c join track t on t.id = c.track_id
                           where t.name = ? order by ts""", name)


def field(path, key):
    return int(re.search(rf"^{key}\s+(\d+)", Path(path).read_text(), re.M)[1])


def start_load(*arguments):
    load = start(program("procs-load"), *arguments, stdin=subprocess.PIPE)
    load.wait_for("ready")
    return load


@pytest.mark.parametrize("sources", ["system", "procs,system"])
def test_a_processs_memory_agrees_with_its_status(sources):
    load = start_load("hold", 48)
    trace = record("--sources", sources, "-d", "0.1", "-p", load.pid)
    counters = dict(trace.rows("""
        select t.name, max(value) from counter c join process_counter_track t on t.id = c.track_id
        join process using (upid) where pid = ? group by 1""", load.pid))
    status = f"/proc/{load.pid}/status"
    assert counters["mem.virt"] == field(status, "VmSize:") * 1024
    assert counters["mem.rss.file"] == field(status, "RssFile:") * 1024
    # The kernel sums its per-CPU counts lazily.
    assert abs(counters["mem.rss"] - field(status, "VmRSS:") * 1024) < MIB
    assert 47 * MIB < counters["mem.rss.anon"] < 50 * MIB
    assert trace.column("""select distinct pid from process_counter_track t
                           join process using (upid) where t.name = 'mem.virt'""") == [load.pid]


@pytest.mark.plain
@pytest.mark.parametrize("sources", ["system", "procs,system"])
def test_a_command_has_none_of_kymos_memory_from_before_its_exec(sources):
    need_root()
    trace = record("--sources", sources, "--", "sleep", "0.1")
    assert "memory" in trace.result.summary
    assert max(values(trace, "mem.rss.anon")) < MIB / 2


def test_the_machines_counters_lie_between_two_readings():
    def read():
        cpus = re.findall(r"^cpu\d+ \d+ \d+ \d+ (\d+)", Path("/proc/stat").read_text(), re.M)
        return {"pgfault": field("/proc/vmstat", "pgfault"),
                "num_forks": field("/proc/stat", "processes"),
                "MemTotal": field("/proc/meminfo", "MemTotal:") * 1024}, len(cpus)

    before, cpus = read()
    trace = record("--sources", "system", "--", "sleep", "0.1")
    after, _ = read()
    for name in before:
        found = values(trace, name)
        assert len(found) >= 2 and before[name] <= found[0] <= found[-1] <= after[name], name
    assert trace.value("""select count(*) from cpu_counter_track
                          where name = 'cpu.times.idle_ns'""") == cpus


def test_without_sched_threads_get_their_cpu_time():
    load = start_load("spin", 120)
    trace = record("--sources", "procs,system", "-d", "0.1", "-p", load.pid)
    main, spinner = threads = trace.rows("""
        select tid, thread.name, max(value) as used_ns from counter c
        join thread_counter_track t on t.id = c.track_id join thread using (utid)
        where t.name = 'cpu.time_ns' group by utid order by tid != ?""", load.pid)
    assert (main.name, spinner.name) == ("procs-load", "spinner") and spinner.used_ns >= 120e6
    for tid, _, used_ns in threads:
        assert used_ns == int(Path(f"/proc/{load.pid}/task/{tid}/schedstat").read_text().split()[0])


def test_a_dump_has_the_last_hour_inside_its_window():
    watcher = start(program("kymo"), "watch", "--dir", "dumps", "--keep", "1s", "--after", 0,
                    "--memory", "8M", "--sources", "procs,system", "--on", "exit", "--",
                    "sh", "-c", f"sleep 30 | {program('procs-load')} hold 32 & sleep 1.9")
    trace = Trace(watcher.wait_for(r"saved (\S+)")[1]).assert_healthy()
    assert trace.value("select end_ts - start_ts from trace_bounds") < 1.5e9
    assert len(values(trace, "last hour: available memory")) == 2
    assert trace.value("""select max(value) from counter c join track t on t.id = c.track_id
                          where t.name like 'last hour: RSS of procs-load%'""") >= 31 * MIB
    assert trace.value("select max(extract_arg(arg_set_id, 'debug.age_s')) from slice") >= 1


def test_too_short_a_period_is_refused():
    assert "at least 10ms" in kymo("record", "--poll", "1ms", "--", "true", status=125).stderr


def states(result):
    return {source["name"]: source for source in json.loads(result.stdout)["sources"]}


def test_doctor_finds_the_default_sources_working_for_root():
    need_root()
    sources = states(kymo("doctor", "--json"))
    for name in ("procs", "spans", "sched", "stacks", "waits", "system"):
        assert sources[name]["state"] == "works", sources[name]
    assert re.search(r"^  procs +works ", kymo("doctor").stdout, re.M)


def test_doctor_agrees_with_record_without_root(nobody):
    sources = states(nobody.kymo("doctor", "--json"))
    for name in ("procs", "spans", "sched", "stacks", "waits", "system"):
        problem = sources[name].get("problem")
        result = nobody.kymo("record", "-o", "t", "--sources", name, "--", "true",
                             status=125 if problem else 0)
        assert not problem or problem in result.stderr
    assert "sudo" in " ".join(sources["procs"]["notes"])
    assert "run as root" in sources["events"]["problem"]


def test_doctor_lists_tracepoints():
    need_root()
    assert "@syscalls" in kymo("doctor", "--events").stdout
    assert "next_pid" in kymo("doctor", "--events", "sched/sched_switch").stdout
