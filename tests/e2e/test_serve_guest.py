"""kymo serve for a whole machine, on the default sockets, beside Perfetto's own daemons."""

import pytest
from harness import Trace, peer
from serve_support import BUFFER, EVENTS, source

PROBES = (
    BUFFER + source("linux.system_info")
    + source("linux.ftrace", 'ftrace_config { ftrace_events: "sched/sched_switch" ftrace_events: '
             '"sched/sched_waking" ftrace_events: "task/task_rename" }')
    + source("linux.process_stats", "process_stats_config { scan_all_processes_on_start: true "
             "proc_stats_poll_ms: 250 }")
    + source("linux.sys_stats", "sys_stats_config { meminfo_period_ms: 250 vmstat_period_ms: 250 "
             "stat_period_ms: 250 stat_counters: STAT_CPU_TIMES stat_counters: STAT_FORK_COUNT }"))
OWN = BUFFER + EVENTS + source("linux.perf", "perf_event_config { timebase { frequency: 100 } }")
RECLAIM = (BUFFER + "trigger_config { trigger_mode: STOP_TRACING trigger_timeout_ms: 60000 "
           'triggers { name: "kmem_activity" } }')

PRELUDE = """
    PATH={peers}:$PATH
    mkdir -p /run/perfetto
    trap 'kill $(jobs -p); wait' EXIT
    await() {{ until perfetto --query 2>&1 | grep -q "$1"; do sleep 0.1; done; }}
    record() {{
        client=$(perfetto --txt -c $1.txt -o $2 --background-wait)
        "${{@:3}}"
        kill -INT $client 2>/dev/null || true
        while grep -qs '^State:.[^Z]' /proc/$client/status; do sleep 0.1; done
    }}
    workload() {{ ftrace-load pingpong 200; sleep 0.5; }}
"""


@pytest.fixture(scope="module")
def ran(guest):
    for name, config in (("probes", PROBES), ("own", OWN), ("reclaim", RECLAIM)):
        (guest.folder / f"{name}.txt").write_text(config)
    scripts = {
        "stock": "traced & traced_probes & await linux.ftrace; record probes stock workload",
        "mixed": """kymo serve & traced_probes & await 'linux.sys_stats.*traced_probes'
            record probes mixed workload""",
        "kymo": """kymo serve & await linux.ftrace
            test -S /run/perfetto/traced-producer.sock
            record probes kymo workload
            ftrace-load nap 1000000 &
            record own own sleep 2
            kill $!
            squeeze() {
                echo +memory >/sys/fs/cgroup/cgroup.subtree_control
                mkdir /sys/fs/cgroup/small
                echo 16M >/sys/fs/cgroup/small/memory.max
                sh -c 'echo $$ >/sys/fs/cgroup/small/cgroup.procs; exec tail /dev/zero' || true
                while perfetto --query | grep -q ' STARTED *('; do sleep 0.1; done
            }
            record reclaim reclaim squeeze""",
    }
    prelude = PRELUDE.format(peers=peer("perfetto"))
    results = guest.run_all({name: prelude + script for name, script in scripts.items()})
    for result in results.values():
        result.expect(0)


def tables(path):
    trace = Trace(path)
    for table in ("sched", "thread_state", "counter", "process_counter_track"):
        assert trace.value(f"select count(*) from {table}") > 0, (path, table)
    assert trace.value("select count(*) from sched join thread using (utid) "
                       "where thread.name = 'ping'") >= 200
    # The engine makes a nameless row of the flags of a waking that is written in full.
    assert trace.value("select count(*) from ftrace_event where name is null and ts not in "
                       "(select ts from ftrace_event where name = 'sched_waking')") == 0
    return (set(trace.column("select name from counter_track where type = 'counter_track' "
                             "or name like 'cpu.times.%'")),
            set(trace.column("select name from ftrace_event where name not null")),
            trace.value("select count(*) from cpu where processor != ''"))


@pytest.mark.parametrize("name", ["mixed", "kymo"])
def test_same_tables_as_under_the_stock_daemons(guest, ran, name):
    stock = tables(guest.folder / "stock")
    assert tables(guest.folder / name) == stock
    trace = Trace(guest.folder / name)
    # traced_probes starts each CPU with a compact event that cannot be read.
    trace.assert_healthy(allow=[f"compact_sched_{kind}_skipped" for kind in ("switch", "waking")
                                if name == "mixed"])
    sources = trace.column("select extract_arg(arg_set_id, 'debug.source') from slice "
                           "where name = 'source'")
    assert (sources == ["perfetto"]) == (name == "mixed")


def test_samples_and_libkymo_programs(guest, ran):
    trace = Trace(guest.folder / "own")
    assert trace.value("select count(*) from perf_sample where callsite_id is not null") > 0
    assert trace.value("select count(*) from slice where name = 'nap'") > 0


def test_reclaim_fires_kmem_activity(guest, ran):
    assert Trace(guest.folder / "reclaim").value(
        "select count(*) from slice where name = 'kmem_activity'") == 1
