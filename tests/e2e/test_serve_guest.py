"""kymo serve for a whole machine, on the default sockets, beside Perfetto's own daemons."""

import sys
from pathlib import Path

import pytest
from harness import Trace, peer
from serve_support import BUFFER, EVENTS, bytecode, escaped, source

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

# Into a file, since the client gives up on a read-out while an emulator loads the kernel's symbols.
GRAPH = BUFFER + "write_into_file: true " + source("linux.ftrace", """ftrace_config {
    symbolize_ksyms: true
    enable_function_graph: true function_graph_roots: "do_mkdirat" function_graph_max_depth: 2 }""")
# Allows only the full form of sched_switch, with its first seven fields.
SWITCHES = bytecode([(1, 1)], [(1, 2), 8, 10], [1, (2, 3)], [1, 2, (4, 4)], [range(1, 8)])
FILTERED = PROBES + f'trace_filter {{ bytecode: "{escaped(SWITCHES)}" }}'

STEPPED = f"""
import sys
sys.path.insert(0, {str(Path(__file__).parent)!r})
from perfetto_mock import *

writer = Writer(Producer(os.environ["PERFETTO_PRODUCER_SOCK_NAME"]).offer())
for name in "before", "after":
    earliest_ns, wall_ns, latest_ns = now(), time.time_ns(), now()
    writer.write(pb((8, wall_ns), (58, 1), (11, pb((9, INSTANT), (23, name)))))
    print(earliest_ns, latest_ns, file=open(name + ".ns", "w"), flush=True)
    time.clock_settime(time.CLOCK_REALTIME, time.time() + 3600)
    writer.producer.sync()
    writer.producer.sync()
"""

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
    settings() {{
        (cd /sys/kernel/tracing; grep . current_tracer set_graph_function max_graph_depth \\
            trace_clock tracing_on buffer_percent trace_options)
    }}
"""


@pytest.fixture(scope="module")
def ran(guest):
    for name, config in (("probes", PROBES), ("own", OWN), ("reclaim", RECLAIM),
                         ("graph", GRAPH), ("filtered", FILTERED), ("ring", BUFFER + EVENTS),
                         ("stepper", STEPPED)):
        (guest.folder / f"{name}.txt").write_text(config)
    scripts = {
        "stock": "traced & traced_probes & await linux.ftrace; record probes stock workload;"
                 "record graph stock-graph mkdir /run/s{1..5}",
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
        "graph": """settings >before
            kymo serve & await linux.ftrace
            record filtered filtered workload
            second() {
                mkdir /run/k{1..5}
                kymo record -c graph.txt -o second -- true 2>second.err
            }
            record graph graph second
            # The daemon puts them back once the client has gone.
            for _ in {1..300}; do settings >after; cmp -s before after && break; sleep 0.1; done
            perfetto --txt -c graph.txt -o killed --background-wait
            grep function_graph /sys/kernel/tracing/current_tracer
            kill -KILL %1
            until settings 2>&1 | cmp -s before; do sleep 0.1; done
            sleep 1000 &""",
        "stepped": f"""sleep 1000 &
            kymo record -c ring.txt -o stepped -- {sys.executable} -B stepper.txt""",
    }
    prelude = PRELUDE.format(peers=peer("perfetto"))
    results = guest.run_all({name: prelude + script for name, script in scripts.items()},
                            timeout=600)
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
            set(trace.column("select name from process_counter_track")),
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


def test_function_graph_as_under_the_stock_daemons(guest, ran):
    def calls(name):
        return Trace(guest.folder / name).rows(
            "select name, depth, count(*) as times from slice where dur > 0 and name in "
            "('do_mkdirat', 'filename_create', 'vfs_mkdir', 'shmem_mkdir') group by 1, 2")

    assert calls("graph") == calls("stock-graph")
    assert {("do_mkdirat", 0), ("vfs_mkdir", 1)} <= {row[:2] for row in calls("graph")}
    Trace(guest.folder / "graph").assert_healthy()
    assert "main instance, which is in use" in (guest.folder / "second.err").read_text()
    assert (guest.folder / "before").read_text() == (guest.folder / "after").read_text()


def test_filter_that_allows_only_switches(guest, ran):
    trace = Trace(guest.folder / "filtered")
    assert trace.value("select count(*) from sched join thread using (utid) "
                       "where thread.name = 'ping'") >= 200
    assert trace.column("select distinct name from ftrace_event where name not null") == [
        "sched_switch"]
    assert trace.value("select count(*) from counter") == 0


def test_wall_clock_times_across_a_step(guest, ran):
    """The trace is written after the step, and holds an event from each side of it."""
    trace = Trace(guest.folder / "stepped")
    trace.assert_healthy()
    for name in "before", "after":
        earliest_ns, latest_ns = map(int, (guest.folder / f"{name}.ns").read_text().split())
        assert earliest_ns - 10**7 < trace.value(
            "select ts from slice where name = ?", name) < latest_ns + 10**7
