"""The limits on Perfetto's producers and consumers, passed under a memory cap."""

import json
import os
import resource
import struct

import pytest

from harness import kymo, need_root, wait_until
from limits_support import cap_running, capped, capped_daemon, loop_held, numbered, recorded
from perf_support import WORKLOAD
from perfetto_mock import (CLEAR, FLUSH, MEMORY, Producer, Writer, fields, now, pb, plain_instant,
                           sealed_memory)
from report_support import BEGIN, INSTANT, MS
from serve_support import Consumer, bytecode
from test_perfetto_programs import Session
from test_record import own_events
from test_serve import is_started


@pytest.fixture
def daemon():
    served = capped_daemon()
    yield served
    served.close()


def session(daemon, *more):
    consumer = Consumer(daemon.consumers)
    consumer.enable((1, pb((1, 1024))), (2, pb((1, pb((1, "track_event"))))), *more)
    assert consumer.call("GetTraceStats")
    return consumer


def test_a_producers_memory(daemon):
    assert [Producer(daemon.producers, memory_fd=sealed_memory(size)).adopted
            for size in (32 << 20, (32 << 20) + 4096, 1 << 40)] == [True, False, False]
    consumer = session(daemon, (6, pb((1, "greedy"), (2, 1 << 20))))
    producer = Producer(daemon.producers, "greedy").offer()
    assert producer.command(MEMORY) and len(producer.memory) == 32 << 20
    consumer.close()


def test_a_producers_descriptors(daemon):
    producer = Producer(daemon.producers)
    descriptor = pb((1, "a"), (99, bytes((64 << 10) - 8)))
    assert len(descriptor) == 64 << 10
    assert [producer.call("RegisterDataSource", (1, descriptor)) == {} for _ in range(17)] == [
        True] * 16 + [False]


def test_a_producers_name(daemon):
    consumer = Consumer(daemon.consumers)
    consumer.enable((1, pb((1, 64))), (2, pb((1, pb((1, "track_event"))), (2, "n" * 1024))))
    assert consumer.call("GetTraceStats")
    assert [is_started(Producer(daemon.producers, "n" * size))
            for size in (1023, 1024, 100_000)] == [False, True, True]
    consumer.close()


def test_a_producer_that_reads_no_replies(daemon):
    producer = Producer(daemon.producers)
    frame = pb((2, 9), (3, pb((1, "ProducerPort"))))  # its reply lists every method
    with pytest.raises(ConnectionError):
        for _ in range(1000):
            producer.socket.sendall((struct.pack("<I", len(frame)) + frame) * 1000)
    assert Producer(daemon.producers).register() == {}


def test_unanswered_flushes(daemon):
    consumer, silent = session(daemon), Producer(daemon.producers).offer()
    calls = [consumer._invoke("Flush", pb((1, 600_000)), False) for _ in range(65)]
    reply = consumer._receive()
    assert reply[2] == calls[64] and not dict(fields(reply[6])).get(1)
    silent.close()
    assert [consumer._receive()[2] for _ in range(64)] == calls[:64]


def test_triggers_in_a_request_and_in_a_trace(daemon):
    rule = pb((1, 2), (2, pb((1, "stop"), (3, 600_000))), (3, 600_000))
    consumer = session(daemon, (17, rule))
    producer = Producer(daemon.producers)
    for others, requests, listed in (64, 1, 0), (63, 1, 1), (0, 20, 1023):
        for _ in range(requests):
            producer.call("ActivateTriggers", *[(1, "other")] * others, *[(1, "stop")] * 100)
        packets = [dict(fields(packet)) for _, packet in fields(consumer.read())]
        assert sum(46 in packet for packet in packets) == listed


def test_polls_that_are_asked_for_too_often():
    trace = recorded("-c", "-", "sleep", "0.3", input="""buffers { size_kb: 1024 } data_sources {
        config { name: "linux.sys_stats" sys_stats_config { meminfo_period_ms: 1 } } }""")
    polls, span_ns = trace.row("""select count(*), max(ts) - min(ts) from counter
                                  join counter_track t on t.id = track_id where name = 'MemFree'""")
    assert 1 <= polls <= span_ns / (10 * MS) + 4


def test_warnings():
    config = "buffers { size_kb: 4 }" + "".join(
        numbered('data_sources {{ config {{ name: "absent{}" }} }}', 100))
    said = capped("record", "-c", "-", "true", input=config).stderr
    assert said.count("kymo has no data source") == 64 and "there is more to warn of" in said


@pytest.mark.parametrize("depth, is_kept", [(100, True), (101, False)])
def test_nesting_under_a_filter(daemon, depth, is_kept):
    code = bytecode([(1, 1)], [(900, 1), 901])
    consumer, producer = session(daemon, (33, pb((2, code)))), Producer(daemon.producers).offer()
    nested = pb((901, "innermost"))
    for _ in range(depth - 1):
        nested = pb((900, nested))
    writer = Writer(producer)
    writer.write(plain_instant("outermost") + nested)
    writer.close()
    producer.sync()
    assert (b"innermost" in consumer.read()) == is_kept


def test_connections_of_many_users():
    need_root()
    files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (files[1], files[1]))
    daemon = capped_daemon()

    def connect_as(user):
        os.seteuid(user)
        try:
            return Producer(daemon.producers)
        finally:
            os.seteuid(0)

    producers = [connect_as(60_000 + number % 5) for number in range(1024)]
    with pytest.raises(ConnectionError):
        connect_as(60_005)
    producers.pop().close()
    producers[0].sync()
    assert connect_as(60_005).register() == {}
    for producer in producers:
        producer.close()
    daemon.close()
    resource.setrlimit(resource.RLIMIT_NOFILE, files)


def test_a_frame(daemon):
    def bind(size):
        producer = Producer(daemon.producers)
        head = pb((2, 99), (3, pb((1, "ProducerPort"))))
        frame = head + pb((1000, bytes(size - 4 - len(head) - 5)))
        producer.socket.sendall(struct.pack("<I", len(frame)) + frame)
        return producer._await(99)

    assert 4 in bind(128 << 10)
    with pytest.raises(ConnectionError):
        bind((128 << 10) + 1)


@pytest.mark.parametrize("setting, command", [((13, 1), FLUSH), ((21, pb((1, 1))), CLEAR)],
                         ids=["flushes", "clearing"])
def test_commands_that_are_asked_for_too_often(daemon, setting, command):
    producer = Producer(daemon.producers)
    producer.register()
    began_ns = now()
    consumer = session(daemon, setting)
    writer = Writer(producer.started())
    for _ in range(4):
        writer.write(plain_instant("worth a clear"))
        writer.commit()
        producer.call("CommitData", (3, producer.command(command).get(2, 0)))
    assert now() - began_ns > 3 * 100 * MS
    consumer.close()


def test_a_small_buffer_for_samples():
    need_root()
    trace = recorded("-c", "-", WORKLOAD, "spin=1000", input="""buffers { size_kb: 1 }
        data_sources { config { name: "linux.perf" perf_event_config {
            timebase { frequency: 1000 } callstack_sampling {} } } }""")
    assert trace.value("select count(*) from perf_sample") > 700


def capped_session(*arguments):
    made = Session(*arguments)
    cap_running(made.process)
    return made, made.connect().offer()


@pytest.mark.parametrize("tracks, is_joined", [(65536, True), (65537, False)])
def test_tracks_of_processes(tracks, is_joined):
    recording, producer = capped_session()
    writer, process = Writer(producer), pb((1, os.getpid()))
    for uuid in range(1, tracks + 1):
        writer.write(pb((60, pb((1, uuid), (3, process)))))
    for name in "before", "after":
        writer.write(pb((8, now()), (11, pb((9, INSTANT), (23, name), (11, 1)))))
        writer.commit()
        producer.sync()
        writer.write(pb((60, pb((1, 1), (3, process)))))
    assert recording.trace().column("""select s.name from slice s join process_track t
        on t.id = track_id order by ts""") == ["before"] * is_joined + ["after"]


def test_packets_that_wait_for_the_recorder():
    recording, producer = capped_session()
    writer, filler = Writer(producer), (1000, bytes(1 << 20))
    with loop_held(recording.process):
        for _ in range(80):
            writer.write(plain_instant("large", filler))
            writer.commit()
            producer.sync()
    events, lost = recording.end().summary["perfetto"]
    assert (events, lost) == (64, 16)


def watching(*options):
    return capped_session("watch", "--dir=dumps", "--after=0", *options)


@pytest.mark.parametrize("count", [16, 17, 40])
def test_triggers_that_wait_for_the_recorder(count):
    watch, producer = watching("--on=app")
    with loop_held(watch.process):
        producer.call("ActivateTriggers", *((1, name) for name in numbered("t{}", count)))
    assert [(mark["detail"].split()[-1], mark["suppressed"])
            for mark in own_events(watch.dump(), "trigger")] == [
        (f"t{number}", (count - 16) * (number == 15)) for number in range(16)]


def on_tracks(writer, count, time_ns):
    for uuid in range(1, count + 1):
        writer.write(pb((8, time_ns), (11, pb((9, BEGIN), (23, "request"), (11, uuid)))))


def on_one_track(writer, count, time_ns):
    for _ in range(count):
        on_tracks(writer, 1, time_ns)


def under_interned_names(writer, count, time_ns):
    for iid in range(1, count + 1):
        writer.write(pb((8, time_ns), (12, pb((2, pb((1, iid), (2, "request"))))),
                        (11, pb((9, BEGIN), (10, iid), (11, iid)))))


@pytest.mark.parametrize("begin, limit", [
    (on_tracks, 65536), (on_one_track, 512), (under_interned_names, 512)])
def test_spans_that_slow_watches(begin, limit):
    watch, producer = watching("--on=slow=request:1s", "--cooldown=0")
    writer = Writer(producer)
    begin(writer, limit + 1, now() - 2000 * MS)
    writer.commit()
    producer.sync()

    def hits():
        rules = json.loads(kymo("status", "--json", "--dir=dumps").stdout)["triggers"]
        return sum(rule["fired"] + rule["suppressed"] for rule in rules)

    wait_until(lambda: hits() >= limit, "the spans to be found slow")
    assert hits() == limit
    assert watch.end().summary["perfetto"] == (limit + 1, 0)


def test_the_detail_of_a_producers_trigger():
    watch, _ = watching("--on=app")
    watch.connect(name="p" * 101).call("ActivateTriggers", (1, "t" * 200))
    mark, = own_events(watch.dump(), "trigger")
    assert mark["detail"] == f"{'p' * 100} (pid {os.getpid()}): {'t' * 200}"[:255]
