"""kymo record -c."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import perfetto_mock
import pytest
from harness import (ROOT, Trace, kymo, need_program, need_root, program, record, run, start,
                     wait_until)
from serve_support import BUFFER, EVENTS, source

COUNT = "select count(*) from slice where name = ?"
MEMINFO = source("linux.sys_stats", """sys_stats_config {
    meminfo_period_ms: 20 meminfo_counters: [MEMINFO_ACTIVE_ANON, MEMINFO_COMMITED_AS]
    vmstat_period_ms: 20 vmstat_counters: VMSTAT_NR_FREE_PAGES }""")


def record_config(config, *arguments):
    Path("config").write_bytes(config if isinstance(config, bytes) else config.encode())
    return record("-c", "config", *arguments, output="trace")


def test_text_binary_and_standard_input_agree():
    text = BUFFER + MEMINFO
    Path("text").write_text(text)
    run("sh", "-c", '"$0" --encode=kymo.tc.TraceConfig -I "$1" config.proto <text >binary',
        need_program("protoc"), ROOT / "src/serve")
    stored = set()
    windows = "\ufeff# note\r\n" + text.replace("\n", "\r\n")
    for form in (text, windows, Path("binary").read_bytes()):
        trace = record_config(form, "--", "true")
        assert sorted(trace.column("select name from counter_track")) == [
            "Active(anon)", "Committed_AS", "nr_free_pages"]
        stored.add(trace.value("select substr(str_value, 1, instr(str_value, 'trace_uuid')) "
                               "from metadata where name = 'trace_config_pbtxt'"))
    assert len(stored) == 1 and "vmstat_period_ms: 20" in stored.pop()
    assert "sys_stats" in kymo("record", "-c", "-", "--", "true", input=text).summary


def test_standard_input_may_be_a_socket():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.sendall((BUFFER + MEMINFO).encode())
        ours.shutdown(socket.SHUT_WR)
        assert "sys_stats" in kymo("record", "-c", "-", "--", "true", stdin=theirs).summary


def test_sdk_program_of_a_command():
    trace = record_config(BUFFER + EVENTS, "--", sys.executable, perfetto_mock.__file__, 2)
    assert trace.value(COUNT, "work") == 3


DAEMON = """
import os, time
from perfetto_mock import Producer, Thread
producer = Producer(os.environ["PERFETTO_PRODUCER_SOCK_NAME"]).offer()
if os.fork() == 0:
    while not os.path.exists("go"):
        time.sleep(0.01)
    Thread(producer).spans("late", 10)
"""


def test_program_that_outlives_the_command():
    Path("config").write_text(BUFFER + EVENTS)
    recorder = start(program("kymo"), "record", "-c", "config", "-o", "trace", "--", sys.executable,
                     "-Bc", DAEMON, env={"PYTHONPATH": str(Path(perfetto_mock.__file__).parent)})
    wait_until(lambda: "left running" in recorder.stderr, "kymo to wait for the daemon")
    Path("go").touch()
    recorder.wait()
    assert Trace("trace").value(COUNT, "late") == 10


def test_duration_ends_the_command_and_status_passes():
    trace = record_config(BUFFER + MEMINFO + "duration_ms: 100", "--", "sleep", 600)
    assert trace.value("select count(*) from counter") >= 3
    kymo("record", "-c", "config", "--", "sh", "-c", "exit 3", status=3, input="")


def test_the_duration_option_replaces_the_configs():
    trace = record_config(BUFFER + MEMINFO + "duration_ms: 10", "-d", "300ms", "--", "sleep", 600)
    assert trace.value("select end_ts - start_ts from trace_bounds") >= 300e6


@pytest.mark.parametrize("more, status", [("", 4), ("duration_ms: 3000", 0)])
def test_a_full_file_is_told_and_the_command_runs_on(more, status):
    Path("config").write_text(BUFFER + MEMINFO + more + " write_into_file: true "
                              "file_write_period_ms: 100 max_file_size_bytes: 1000")
    recorder = start(program("kymo"), "record", "-c", "config", "--", "sh", "-c", "read x; exit 4",
                     stdin=subprocess.PIPE)
    recorder.wait_for("reached max_file_size_bytes")
    if not more:
        recorder.send("\n")
    wait_until(lambda: not recorder.alive(), "the command to end")
    recorder.wait(status)


def test_kernel_sources_of_a_command():
    need_root()
    trace = record_config(
        BUFFER + source("linux.ftrace", 'ftrace_config { ftrace_events: ["sched/sched_switch", '
                        '"task/task_rename", "no/such_event"] }')
        + source("linux.perf", "perf_event_config { timebase { frequency: 500 } }")
        + source("linux.process_stats", "process_stats_config { proc_stats_poll_ms: 10 }")
        + source("linux.system_info"),
        "--", sys.executable, "-c", "import time\nwhile time.thread_time() < 0.3: pass")
    assert "no tracepoint matches 'no/such_event'" in trace.result.stderr
    for query in ("sched", "perf_sample", "ftrace_event where name = 'task_rename'",
                  "process_counter_track where name = 'mem.rss'"):
        assert trace.value(f"select count(*) from {query}") > 0, query
    assert trace.value("select count(*) from cpu where processor != ''") == os.cpu_count()


def test_what_kymo_lacks_is_named():
    trace = record_config(
        BUFFER + "notify_traceur: true "
        + source("android.log", "android_log_config { min_prio: X }")
        + source("linux.sys_stats", "sys_stats_config { thermal_period_ms: 5 }"), "--", "true")
    stored = " ".join(trace.column("select extract_arg(arg_set_id, 'debug.text') from slice "
                                   "where name = 'warning'"))
    for name in ("notify_traceur", "android.log", "sys_stats_config.thermal_period_ms"):
        assert name in trace.result.stderr and name in stored


@pytest.mark.parametrize("config, complaint", [
    ("buffers {\n sizekb: 1 }", "config:2:2: buffers has no field 'sizekb'; did you mean size_kb?"),
    ("", "has no buffer"),
    ("buffers { size_kb: 4000000000 }", "half of this machine's memory"),
    ("#" * 2_000_000, "config"),
    (BUFFER + "trigger_config { trigger_mode: STOP_TRACING }", "needs a trigger_timeout_ms"),
], ids=["typo", "empty", "huge buffer", "huge file", "endless trigger"])
def test_mistakes_run_nothing(config, complaint):
    Path("config").write_text(config)
    assert complaint in kymo("record", "-c", "config", "--", "touch", "ran", status=125).stderr
    assert os.listdir() == ["config"]


def test_options_that_the_config_overrides_are_refused():
    result = kymo("record", "-c", "-", "-F", 10, "--", "true", input=BUFFER, status=125)
    assert "--frequency does not go with --config" in result.stderr


def test_process_target_with_a_trigger():
    sleeper = start("sleep", 600)
    Path("config").write_text(
        BUFFER + MEMINFO + "trigger_config { trigger_mode: START_TRACING trigger_timeout_ms: 60000 "
        'triggers { name: "go" stop_delay_ms: 50 } }')
    name = f"@kymo-test-{os.getpid()}"
    recorder = start(program("kymo"), "record", "-c", "config", "-o", "trace", "-p", sleeper.pid,
                     env={"PERFETTO_PRODUCER_SOCK_NAME": name})
    wait_until(lambda: name in Path("/proc/net/unix").read_text(), "the producer socket")
    producer = perfetto_mock.Producer(name)
    producer.call("ActivateTriggers", (1, "go"))
    recorder.wait()
    assert Trace("trace").value(COUNT, "go") == 1 and sleeper.alive()


@pytest.mark.parametrize("scope, kept", [('target_cmdline: "spin-*" exclude_cmdline: "*b"', "a"),
                                         ('exclude_cmdline: "/*/spin-a"', "b")])
def test_scope_of_samples(scope, kept):
    need_root()
    for name in ("spin-a", "spin-b"):
        shutil.copy("/bin/sh", name)
    spin = "-c 'i=0; while [ $i -lt 200000 ]; do i=$((i+1)); done'"
    trace = record_config(
        BUFFER + source("linux.perf", "perf_event_config { timebase { frequency: 500 } "
                        f"callstack_sampling {{ scope {{ {scope} }} }} }}"),
        "--", "sh", "-c", f'"$PWD/spin-a" {spin}; "$PWD/spin-b" {spin}; true')
    # The samples from between fork and exec are the shell's.
    assert trace.column("select name from perf_sample join thread using (utid) where name like "
                        "'spin-%' group by name having count(*) > 10") == [f"spin-{kept}"]
