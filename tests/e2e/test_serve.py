"""kymo serve, driven by Perfetto's own client."""

import contextlib
import os
import random
import re
import stat
import zlib
from pathlib import Path
from signal import SIGINT, SIGKILL

import pytest
from harness import Trace, kymo, need_root, peer, start, wait_until
from perfetto_mock import (CONTINUES_IN_NEXT, CONTINUES_PREVIOUS, FLUSH, START, Producer, Thread,
                           Writer, fields, now, padded, pb, plain_instant)
from serve_support import (BUFFER, EVENTS, Consumer, Daemon, answer_flush, bytecode, end, escaped,
                           source)
from test_perfetto_stock import await_page, browser, facts, under_traced

COUNT = "select count(*) from slice where name = ?"
WIRE_CONFIG = ((1, pb((1, 8192))), (2, pb((1, pb((1, "track_event"))))))


@pytest.fixture
def daemon():
    served = Daemon()
    yield served
    served.close()


def healthy(path, **options):
    trace = Trace(path)
    trace.assert_healthy(**options)
    return trace


def filtered(name, pattern):
    return (f'data_sources {{ config {{ name: "{name}" }} '
            f'producer_name_regex_filter: "{escaped(pattern.encode())}" }} ')


def is_started(producer, name="track_event"):
    producer.register(name)
    producer.sync()
    return any(kind == START for kind, _ in producer.commands)


def numbers(trace):
    return trace.column("select cast(substr(name, 2) as int) from slice "
                        "where name glob 'n[0-9]*' order by ts")


@pytest.mark.parametrize("more", ["", "compression_type: COMPRESSION_TYPE_DEFLATE",
                                  "write_into_file: true file_write_period_ms: 3600000"])
def test_every_packet_arrives(daemon, more):
    client = daemon.begin(BUFFER + EVENTS + more)
    producer = Producer(daemon.producers).offer()
    thread = Thread(producer)
    thread.spans("step", 20000)
    long_name = "x" * 400_000
    thread.write(plain_instant(long_name))
    end(client, producer)
    trace = healthy("trace")
    assert (trace.value(COUNT, "step"), trace.value(COUNT, long_name)) == (20000, 1)
    assert "track_event" in trace.value(
        "select str_value from metadata where name = 'trace_config_pbtxt'")


@pytest.mark.parametrize("more, count", [
    ("", 3), ("write_into_file: true", 3),
    ("builtin_data_sources { disable_service_events: true }", 0)])
def test_service_events(daemon, more, count):
    daemon.client("--txt", "-c", "-", "-o", "trace", input=BUFFER + "duration_ms: 10 " + more)
    assert healthy("trace").column(
        "select name from metadata where name glob '*_started_ns' or name glob '*_disabled_ns' "
        "order by int_value") == ["tracing_started_ns", "all_data_source_started_ns",
                                  "tracing_disabled_ns"][:count]


@pytest.mark.parametrize("more, command", [
    ("", None), (source("linux.perf"), "sleep"), (source("linux.process_stats"), "sleep 601")])
def test_a_trace_tells_of_bystanders_only_what_the_config_asks(daemon, more, command):
    bystander = start("sleep", 601)
    daemon.client("--txt", "-c", "-", "-o", "trace",
                  input=BUFFER + EVENTS + more + "duration_ms: 300")
    assert healthy("trace").column("select cmdline from process where pid = ?", bystander.pid) == (
        [command] if command else [])


def test_ring_keeps_the_end_and_discard_the_start(daemon):
    client = daemon.begin("buffers { size_kb: 64 } "
                          "buffers { size_kb: 64 fill_policy: DISCARD name: \"b\" }"
                          + source("ring") + source("discard", 'target_buffer_name: "b"'))
    other = daemon.begin(BUFFER + source("whole"), "other")
    producer = Producer(daemon.producers)
    for name, offset in (("ring", 100_000), ("discard", 0), ("whole", 0)):
        producer.register(name)
        writer = Writer(producer.started())
        for i in range(20000):
            writer.write(plain_instant(f"n{offset + i}"))
        writer.close()
    producer.sync()
    producer.close()
    client.stop()
    other.stop()
    assert numbers(healthy("other")) == list(range(20000))
    trace = Trace("trace")
    kept = numbers(trace)
    first, last = [n for n in kept if n < 100_000], [n for n in kept if n >= 100_000]
    assert first == list(range(len(first))) and 500 < len(first) < 4000
    assert last == list(range(120_000 - len(last), 120_000)) and 500 < len(last) < 4000
    assert trace.value("select extract_arg(arg_set_id, 'debug.events') from slice "
                       "where name = 'loss'") == 20000 - len(first)


def test_a_wrapped_ring_begins_with_its_oldest_data(daemon):
    client = daemon.begin("buffers { size_kb: 64 }" + EVENTS)
    producer = Producer(daemon.producers).offer()
    writer = Writer(producer)
    for i in range(20000):
        writer.write(plain_instant(f"n{i}"))
    end(client, producer)
    trace = Trace("trace")
    assert 0 < numbers(trace)[0] and trace.value("select start_ts from trace_bounds") == (
        trace.value("select min(ts) from slice where name glob 'n[0-9]*'"))


def test_file_grows_and_stops_at_its_limit(daemon):
    client = daemon.begin(BUFFER + EVENTS + "write_into_file: true file_write_period_ms: 100 "
                          "max_file_size_bytes: 100000 flush_timeout_ms: 10")
    wait_until(lambda: os.path.getsize("trace"), "the first write")
    producer = Producer(daemon.producers).offer()
    writer = Writer(producer)
    for i in range(10000):
        writer.write(plain_instant(f"n{i}"))
    producer.close()
    client.wait()
    assert 99_000 < os.path.getsize("trace") <= 100_000
    kept = numbers(healthy("trace"))
    assert kept == list(range(len(kept))) and len(kept) > 2000


@pytest.mark.parametrize("period_ms", [100, 3_600_000])
def test_file_counts_what_a_small_buffer_lost(daemon, period_ms):
    client = daemon.begin("buffers { size_kb: 64 }" + EVENTS + "write_into_file: true "
                          f"file_write_period_ms: {period_ms} flush_timeout_ms: 600000")
    wait_until(lambda: period_ms > 100 or os.path.getsize("trace"), "the first write")
    producer = Producer(daemon.producers).offer()
    writer = Writer(producer)
    for i in range(20000):
        writer.write(plain_instant(f"n{i}"))
    writer.write(plain_instant("more than the buffer holds" * 4000))
    producer.close()
    client.stop()
    trace = Trace("trace")
    lost = trace.value("select sum(extract_arg(arg_set_id, 'debug.events')) from slice "
                       "where name = 'loss'")
    assert lost > 0 and len(numbers(trace)) + lost == 20001


@pytest.mark.parametrize("is_read", [True, False])
def test_file_may_be_a_pipe(is_read):
    daemon = Daemon()
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        client = daemon.begin(BUFFER + EVENTS + "write_into_file: true file_write_period_ms: 100",
                              "pipe")
        producer = Producer(daemon.producers).offer()
        Thread(producer).spans("step", 20000)
        producer.close()
        client.signal(SIGINT)
        os.set_blocking(pipe.fileno(), True)
        if is_read:
            Path("trace").write_bytes(pipe.read())
            assert healthy("trace").value(COUNT, "step") == 20000
        else:
            wait_until(lambda: "STARTED" not in daemon.sessions(), "the session to stop")
            daemon.process.signal(SIGINT)
        daemon.close()


def test_silent_producer_does_not_hold_up_the_file(daemon):
    client = daemon.begin(BUFFER + EVENTS + "write_into_file: true file_write_period_ms: 100 "
                          "flush_timeout_ms: 600000")
    silent = Producer(daemon.producers).offer()
    silent.command(FLUSH)
    producer = Producer(daemon.producers).offer()
    Writer(producer).write(plain_instant("written in time"))
    producer.close()
    wait_until(lambda: b"written in time" in Path("trace").read_bytes(), "the write")
    silent.close()
    client.stop()
    assert healthy("trace").value(COUNT, "written in time") == 1


def test_the_clients_notes_are_kept(daemon):
    daemon.client("--txt", "-c", "-", "-o", "trace", "--add-note", "build=17",
                  input=BUFFER + "duration_ms: 10")
    assert pb((46, pb((1, "build"), (2, "17")))) in Path("trace").read_bytes()
    assert healthy("trace").value(COUNT, "warning") == 0


def test_query_lists_producers_sources_and_sessions(daemon):
    producer = Producer(daemon.producers, "my.program")
    producer.register("my.source")
    daemon.begin(BUFFER + 'unique_session_name: "named"')
    state = daemon.state()
    assert re.search(rf"{os.getpid()} +{os.getuid()} .*my.program", state)
    assert re.search(r"my.source +my.program", state) and re.search(r"linux.ftrace +kymo", state)
    assert re.search(r"STARTED .*8192 .*named", state)


@pytest.mark.parametrize("config, complaint", [
    (BUFFER + source("a", "target_buffer: 1"), "a buffer that is not there"),
    ("buffers { size_kb: 60000 }", "raise the --memory"),
    ("buffers { size_kb: 30000 } trigger_config { trigger_mode: CLONE_SNAPSHOT "
     'trigger_timeout_ms: 9 triggers { name: "t" } }', "need 58.6 MiB and 56.0 MiB is left"),
    (BUFFER + 'unique_session_name: "taken"', "exists already"),
    (BUFFER + 'trace_filter { bytecode: "x" }', "fails its checksum"),
    ('buffers { size_kb: 4 name: "b" } ' * 2, "two buffers are named"),
    (BUFFER + "trigger_config { trigger_mode: STOP_TRACING trigger_timeout_ms: 9 "
     + 'triggers { name: "t" } ' * 2 + "}", "two triggers are named"),
    (BUFFER + "trace_filter { }", "fails its checksum"),
    (BUFFER + "trace_filter { string_filter_chain { rules { } } }", "cannot redact strings"),
    (BUFFER + filtered("a", "(" * 300), "bad pattern"),
    (BUFFER + filtered("a", "a" * 1025), "to 1024 bytes"),
    (BUFFER + filtered("a", "a") * 65, "at most 64 times"),
])
def test_refusals_reach_the_client(config, complaint):
    daemon = Daemon("--memory", "64M")
    daemon.begin(BUFFER + 'unique_session_name: "taken"')
    result = daemon.client("--txt", "-c", "-", "-o", "refused", input=config, status=None)
    assert complaint in result.stderr
    daemon.close()


def test_detach_and_attach(daemon):
    daemon.client("--txt", "-c", "-", "-o", "trace", "--detach=key",
                  input=BUFFER + EVENTS + "write_into_file: true file_write_period_ms: 3600000")
    producer = Producer(daemon.producers).offer()
    Thread(producer).spans("step", 100)
    producer.close()
    daemon.client("--is_detached=key")
    daemon.client("--is_detached=other", status=2)
    daemon.client("--attach=key", "--stop")
    assert healthy("trace").value(COUNT, "step") == 100
    daemon.client("--is_detached=key", status=2)


def test_clone_leaves_the_session_whole(daemon):
    client = daemon.begin(BUFFER + EVENTS + 'unique_session_name: "named"')
    producer = Producer(daemon.producers).offer()
    thread = Thread(producer)
    thread.spans("step", 100)
    cloner = start(peer("perfetto") / "perfetto", "--clone-by-name", "named", "-o", "clone",
                   env=daemon.env)
    answer_flush(producer)
    cloner.wait()
    thread.spans("step", 50)
    end(client, producer)
    assert [healthy(name).value(COUNT, "step") for name in ("clone", "trace")] == [100, 150]
    assert "no such session" in daemon.client("--clone", 99, "-o", "no", status=None).stderr


def triggers(mode, delay_ms=0, timeout_ms=600_000):
    return (f"{BUFFER}{EVENTS} trigger_config {{ trigger_mode: {mode} trigger_timeout_ms: "
            f'{timeout_ms} triggers {{ name: "go" producer_name_regex: "m.*k" '
            f"stop_delay_ms: {delay_ms} }} }}")


def test_start_trigger(daemon):
    client = daemon.begin(triggers("START_TRACING", 600_000), state="CONFIGURED")
    daemon.fire("other")
    daemon.fire("go", producer="stranger")
    assert daemon.sessions() == ["CONFIGURED"]
    daemon.fire("go")
    producer = Producer(daemon.producers).offer()
    Thread(producer).spans("step", 10)
    end(client, producer)
    trace = healthy("trace")
    assert (trace.value(COUNT, "step"), trace.value(COUNT, "go")) == (10, 1)


def test_a_start_trigger_finds_the_kernels_sources_ready(daemon):
    need_root()
    ftrace = source("linux.ftrace", 'ftrace_config { ftrace_events: "sched/sched_switch" '
                    "compact_sched { enabled: false } }")
    client = daemon.begin(triggers("START_TRACING", 300) + ftrace, state="CONFIGURED")
    assert any("trace_pipe_raw" in os.path.realpath(fd)
               for fd in Path(f"/proc/{daemon.process.pid}/fd").iterdir())
    fired_ns = now()
    daemon.fire("go")
    client.wait()
    assert [(row.name, row.ts > fired_ns) for row in Trace("trace").rows(
        "select name, min(ts) as ts from ftrace_event group by name")] == [("sched_switch", True)]


@pytest.mark.parametrize("mode, file", [("STOP_TRACING", "trace"), ("CLONE_SNAPSHOT", "trace.0")])
def test_stop_and_snapshot_triggers(daemon, mode, file):
    client = daemon.begin(triggers(mode))
    producer = Producer(daemon.producers).offer()
    Thread(producer).spans("step", 10)
    producer.close()
    daemon.fire("go")
    wait_until(lambda: re.search(rf"Wrote \d+ bytes into {file}", client.stderr), "the trace")
    trace = healthy(file)
    assert (trace.value(COUNT, "step"), trace.value(COUNT, "go")) == (10, 1)
    assert ("STARTED" in daemon.sessions()) == (mode == "CLONE_SNAPSHOT")


def test_a_clone_needs_room_only_for_what_it_holds():
    daemon = Daemon("--memory", "25M")
    snapping = daemon.begin(triggers("CLONE_SNAPSHOT"))
    daemon.begin(BUFFER + 'unique_session_name: "named"', "plain")
    daemon.client("--clone-by-name", "named", "-o", "clone")
    assert os.path.getsize("clone")
    producer = Producer(daemon.producers).offer()
    Thread(producer).write(plain_instant("x" * 2_000_000))
    producer.close()
    daemon.fire("go")
    wait_until(lambda: re.search(r"Wrote 2\d{6} bytes into trace.0", snapping.stderr), "the trace")
    daemon.close()


def test_no_trigger_no_trace(daemon):
    daemon.client("--txt", "-c", "-", "-o", "trace", input=triggers("STOP_TRACING", timeout_ms=50))
    assert os.path.getsize("trace") == 0


def test_deferred_start_stats_and_repeated_reads(daemon):
    consumer = Consumer(daemon.consumers)
    consumer.enable(*WIRE_CONFIG, (12, 1))
    assert consumer.read() == b"" and daemon.sessions() == ["CONFIGURED"]
    consumer.call("StartTracing")
    producer = Producer(daemon.producers).offer()
    thread, parts = Thread(producer), []
    for _ in range(3):
        thread.spans("step", 1000)
        producer.sync()
        parts.append(consumer.read())
    stats = dict(fields(consumer.call("GetTraceStats")[1]))
    assert stats[2] == 1 and dict(fields(stats[1]))[12] == 8192 * 1024
    assert consumer.call("Flush", (1, 10)) is None
    producer.close()
    consumer.tell("DisableTracing")
    assert consumer.ended() == ""
    Path("trace").write_bytes(b"".join(parts) + consumer.read())
    assert healthy("trace", allow=["traced_flushes_failed"]).value(COUNT, "step") == 3000


def test_silent_producer_and_dead_client_harm_nobody(daemon):
    doomed = daemon.begin(BUFFER + EVENTS + "data_source_stop_timeout_ms: 10", "doomed")
    silent = Producer(daemon.producers).offer()
    doomed.signal(SIGKILL)
    wait_until(lambda: "STARTED" not in daemon.sessions(), "the dead client's session to stop")
    client = daemon.begin(BUFFER + EVENTS + "flush_timeout_ms: 10 data_source_stop_timeout_ms: 10")
    Thread(silent.started()).spans("step", 10)
    client.stop()
    assert healthy("trace", allow=["traced_flushes_failed"]).value(COUNT, "step") == 10
    wait_until(lambda: not daemon.sessions(), "no sessions")


def test_consumer_that_stops_reading_holds_up_nobody_and_loses_nothing(daemon):
    consumer = Consumer(daemon.consumers)
    consumer.enable((1, pb((1, 65536))), WIRE_CONFIG[1])
    producer = Producer(daemon.producers).offer()
    writer = Writer(producer)
    for i in range(300):
        writer.write(plain_instant(f"n{i}" + " " * 50_000))
    producer.close()
    consumer.tell("DisableTracing")
    consumer.ended()
    assert daemon.sessions() == ["DISABLED"]
    Path("trace").write_bytes(consumer.read(
        meanwhile=lambda: daemon.client("--txt", "-c", "-", "-o", "other",
                                        input=BUFFER + "duration_ms: 10")))
    assert numbers(healthy("trace")) == list(range(300))


def test_calls_in_any_order_and_malformed_ones(daemon):
    chance = random.Random(1)
    config = pb(*WIRE_CONFIG, (14, 1), (22, "a"), (23, 1))
    for _ in range(20):
        consumers = [Consumer(daemon.consumers) for _ in range(3)]
        for _ in range(60):
            consumer = chance.choice(consumers)
            method = chance.choice(sorted(consumer.methods))
            usual = {"EnableTracing": (1, config), "Detach": (1, "k"), "Attach": (1, "k"),
                     "CloneSession": (4, "a"), "ObserveEvents": (1, 6)}.get(method, (1, 1))
            pair = usual if chance.random() < 0.9 else (1, chance.randbytes(8))
            with contextlib.suppress(ConnectionError):
                consumer.tell(method, pair)
        for consumer in consumers:
            consumer.close()
    daemon.client("--txt", "-c", "-", "-o", "trace", input=BUFFER + "duration_ms: 10")
    assert healthy("trace").value(COUNT, "recording") == 1


def test_session_limit(daemon):
    consumers = [Consumer(daemon.consumers) for _ in range(65)]
    for consumer in consumers[:-1]:
        consumer.enable((1, pb((1, 4))))
        assert consumer.call("GetTraceStats")
    consumers[-1].enable((1, pb((1, 4))))
    assert "64 sessions" in consumers[-1].ended()


def test_stopping_the_daemon_saves_the_trace():
    daemon = Daemon()
    client = daemon.begin(BUFFER + EVENTS)
    producer = Producer(daemon.producers).offer()
    Thread(producer).spans("step", 10)
    producer.close()
    daemon.process.stop()
    client.wait()
    assert healthy("trace").value(COUNT, "step") == 10
    assert os.listdir(daemon.folder.name) == []


def test_served_socket_is_refused_and_left_alone(daemon):
    assert "is in use" in kymo("serve", env=daemon.env, status=125).stderr
    assert "linux.ftrace" in daemon.state()


def as_user(connect, socket_name, groups=()):
    own_groups = os.getgroups()
    os.setgroups(groups)
    os.setegid(54320)
    os.seteuid(54320)
    try:
        return connect(socket_name)
    finally:
        os.seteuid(0)
        os.setegid(0)
        os.setgroups(own_groups)


@pytest.mark.parametrize("abstract", [False, True])
def test_only_owner_and_group_are_consumers(abstract):
    need_root()
    daemon = Daemon("--group", 54321, abstract=abstract)
    daemon.begin(BUFFER)
    with pytest.raises(ConnectionError if abstract else PermissionError):
        as_user(Consumer, daemon.consumers)
    member = as_user(Consumer, daemon.consumers, [54321])
    assert 6 not in dict(fields(member.call("QueryServiceState", (1, 1))[1]))
    assert 6 in dict(fields(Consumer(daemon.consumers).call("QueryServiceState", (1, 1))[1]))
    assert b"no such session" in member.call("CloneSession", (1, 1))[2]

    path = Path(daemon.folder.name, "by-path")
    member.enable((1, pb((1, 64))), (8, 1), (29, str(path)))
    assert "output_path is only" in member.ended() and not path.exists()
    config = f'{BUFFER} duration_ms: 10 write_into_file: true output_path: "{path}"'
    daemon.client("--txt", "-c", "-", input=config)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600 and path.stat().st_size
    owner = Consumer(daemon.consumers)
    owner.enable((1, pb((1, 64))), (8, 1), (29, str(path)))
    assert "File exists" in owner.ended()
    daemon.close()


@pytest.mark.parametrize("is_stranger", [False, True])
def test_only_a_trusted_producer_takes_a_source_s_place(daemon, is_stranger):
    need_root()
    producer = as_user(Producer, daemon.producers) if is_stranger else Producer(daemon.producers)
    producer.register("linux.sys_stats")
    client = daemon.begin(BUFFER + source(
        "linux.sys_stats", "sys_stats_config { meminfo_period_ms: 100 }"))
    end(client, producer.started())
    trace = healthy("trace")
    assert trace.value("select count(*) from counter_track where name = 'MemFree'") == is_stranger
    assert ("another user" in daemon.process.stderr) == is_stranger


def test_writer_limit(daemon):
    client = daemon.begin(BUFFER + EVENTS)
    producer = Producer(daemon.producers).offer()
    writers = [Writer(producer) for _ in range(8193)]
    for writer, name in ((writers[-1], "beyond"), (writers[-2], "within")):
        writer.write(plain_instant(name))
        writer.close()
    Writer(producer).write(plain_instant("after"))
    end(client, producer)
    trace = Trace("trace")
    assert [trace.value(COUNT, name) for name in ("within", "beyond", "after")] == [1, 0, 1]
    assert trace.value("select sum(extract_arg(arg_set_id, 'debug.events')) from slice "
                       "where name = 'loss'") == 2


@pytest.mark.parametrize("count, error", [(128, ""), (129, "use at most 128 buffers")])
def test_buffer_limit(daemon, count, error):
    consumer = Consumer(daemon.consumers)
    consumer.enable(*[(1, pb((1, 4)))] * count, (3, 1))
    assert consumer.ended().partition(" and ")[0] == error


@pytest.mark.plain
def test_descriptors_cost_no_more_than_their_size(daemon):
    def resident_kib():
        status = Path(f"/proc/{daemon.process.pid}/status").read_text()
        return int(re.search(r"RssAnon:\s*(\d+)", status)[1])

    producer = Producer(daemon.producers)
    descriptor = pb((1, "many.fields")) + pb((15, 0)) * 5000
    before = resident_kib()
    for _ in range(100):
        assert producer.call("RegisterDataSource", (1, descriptor)) == {}
    assert resident_kib() - before < 4096


@pytest.mark.plain
def test_chromium_records_as_under_traced(daemon, tmp_path_factory):
    need_root()
    stock = under_traced(tmp_path_factory.mktemp("s"))
    common, _, _ = facts(stock)
    stock_problems = stock.problems()

    client = daemon.begin("buffers { size_kb: 65536 }" + EVENTS)
    process = start("unshare", "-n", *browser("profile"), env=daemon.env)
    await_page(process)
    client.stop()
    process.stop()
    _, every_name, processes = facts(healthy("trace", allow=list(stock_problems)))
    assert common and common <= every_name and processes >= 4


@pytest.mark.parametrize("pattern, name, matches", [
    (r"app\.\d+", "app.12", True), (r"app\.\d+", "app.12x", False), (r"a|ab", "ab", True),
    (r"(?!no).*?", "yes", True), (r".*needle.*", "needle".center(1024), True),
    (r"(.*)(.*)(.*)(.*)(.*)(.*)\6\5\4\3\2\1[bc]", "a" * 1024, False),
    (r"(?:(?:a{1,999}){1,99})+[bc]", "a" * 1024, False)], ids=range(7))
def test_patterns_are_perfetto_s_and_cannot_stall(daemon, pattern, name, matches):
    daemon.begin(BUFFER + filtered("track_event", pattern))
    assert is_started(Producer(daemon.producers, name)) == matches


def test_changed_filter_admits_more_producers(daemon):
    def config(*names):
        return (1, pb((1, 64))), (2, pb((1, pb((1, "a"))), *((2, name) for name in names)))

    consumer = Consumer(daemon.consumers)
    consumer.enable(*config("first"))
    consumer.call("GetTraceStats")
    producers = [Producer(daemon.producers, name) for name in ("first", "second", "third")]
    assert [is_started(producer, "a") for producer in producers] == [True, False, False]
    assert consumer.call("ChangeTraceConfig", (1, pb(config()[0]))) is None
    assert consumer.call("ChangeTraceConfig", (1, pb(*config("first", "second", "late")))) == {}
    for producer in producers:
        producer.sync()
    assert [sum(kind == START for kind, _ in producer.commands)
            for producer in producers] == [1, 1, 0]
    assert is_started(Producer(daemon.producers, "late"), "a")
    Writer(producers[1].started()).write(plain_instant("joined"))
    producers[1].sync()
    Path("trace").write_bytes(consumer.read())
    assert Trace("trace").value(COUNT, "joined") == 1


@pytest.mark.parametrize("way", ["", "clone", "compression_type: COMPRESSION_TYPE_DEFLATE",
                                 "write_into_file: true"])
def test_trace_filter_leaves_only_what_it_allows(daemon, way):
    # Times, sequences, and the types and names of events; not their categories.
    code = bytecode([(1, 1)], [range(8, 11), (11, 2)], [9, 23])
    client = daemon.begin(BUFFER + EVENTS + f'trace_filter {{ bytecode_v2: "{escaped(code)}" }} '
                          + way.replace("clone", ""))
    producer = Producer(daemon.producers).offer()
    Writer(producer).write(plain_instant("shown", (11, pb((22, "secret"))), (900, "secret")))
    if way == "clone":
        clone = start(peer("perfetto") / "perfetto", "--clone", 1, "-o", "clone", env=daemon.env)
        answer_flush(producer)
        clone.wait()
    end(client, producer)
    path = Path("clone" if way == "clone" else "trace")
    packets = [packet for _, packet in fields(path.read_bytes())]
    if "DEFLATE" in way:
        packets = [packet for outer in packets
                   for _, packet in fields(zlib.decompress(dict(fields(outer))[50]))]
    assert {number for packet in packets for number, _ in fields(packet)} == {8, 10, 11}
    assert b"secret" not in b"".join(packets) and b"shown" in b"".join(packets)


def test_unfinished_packets_are_bounded_for_each_user(daemon):
    client = daemon.begin("buffers { size_kb: 131072 } " + EVENTS)
    size, hoarders = 30 << 20, []
    for _ in range(3):
        writer = Writer(Producer(daemon.producers).offer())
        head = plain_instant("hoard") + b"\xa2\x38" + padded(size)
        piece = bytes(15 << 10)
        for number in range(size // len(piece)):
            writer.open_chunk(CONTINUES_PREVIOUS * bool(number))
            data = piece if number else head + piece
            writer.fragment(padded(len(data)) + data)
            writer.commit(CONTINUES_IN_NEXT)
            if number % 64 == 0:
                writer.producer.sync()
        writer.producer.sync()
        hoarders.append(writer)
    for writer in hoarders:
        writer.open_chunk(CONTINUES_PREVIOUS)
        writer.fragment(padded(0))
        writer.commit()
        writer.producer.sync()
        writer.producer.close()
    client.stop(2)
    assert Path("trace").read_bytes().count(b"hoard") == 2


def test_no_planted_link_is_followed():
    need_root()
    Path("real").mkdir()
    Path("precious").touch(0o600)
    for link, target in ("folder", "real"), ("real/consumer", "../precious"):
        os.symlink(target, link)
        os.lchown(link, 65534, 65534)
    for consumer, complaint in ("folder/new", "another user's"), ("real/consumer", "in use"):
        result = kymo("serve", "--group", 65534, status=None, env={
            "PERFETTO_PRODUCER_SOCK_NAME": "producer", "PERFETTO_CONSUMER_SOCK_NAME": consumer})
        assert result.status and complaint in result.stderr
    assert os.listdir("real") == ["consumer"] and not os.path.exists("producer")
    assert (os.stat("precious").st_mode & 0o777, os.stat("precious").st_gid) == (0o600, 0)


def test_swapped_folder_is_not_followed_at_the_end(daemon):
    need_root()
    folder = daemon.folder.name
    Path("producer").touch()
    os.rename(folder, folder + ".moved")
    try:
        os.symlink(os.getcwd(), folder)
        os.lchown(folder, 65534, 65534)
        daemon.process.stop()
    finally:
        os.unlink(folder)
        os.rename(folder + ".moved", folder)
    assert os.path.exists("producer")
