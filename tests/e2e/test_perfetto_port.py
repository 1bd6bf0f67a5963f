"""The bare producer port: concurrent recordings, buffers, filters, and stock traced_probes."""

import mmap
import os
import re
from pathlib import Path
from subprocess import PIPE

import perfetto_mock as mock
import pytest
from harness import Trace, peer, program, run, start
from locked_file import locked
from perfetto_mock import Producer, Writer, pb, plain_instant

SESSION_ID = 4  # traced_probes insists on one


def serve(*recordings, configs=None):
    for name in re.findall(r"(?:^|,)([^,=]+)", ",".join(recordings)):
        config = pb((1, name), (SESSION_ID, 1), *(configs or {}).get(name, ()))
        Path(f"{name}.config").write_bytes(config)
    port = start(program("perfetto-port"), "socket", *recordings, stdin=PIPE)
    port.wait_for("ready")
    return port


def finish(port):
    """By buffer: its packets, losses, patches and faults."""
    port.send("\n")
    lines = (line.split(": ") for line in port.wait().stdout.splitlines())
    return {name: tuple(map(int, re.findall(r"\d+", counts))) for name, counts in lines}


def packets(path):
    return [dict(mock.fields(packet)) for _, packet in mock.fields(Path(path).read_bytes())]


def test_each_packet_reaches_only_its_own_buffer():
    port = serve("a,b=sec.*", "a=first", configs={"a": [(2, 99), (1000, "as it is")]})
    first, second = Producer("socket", "first"), Producer("socket", "second")
    stranger = Producer("socket", "first or second")
    buffers = []
    offers = (first, "a", 2), (first, "b", 0), (second, "b", 1), (stranger, "b", 0)
    for producer, name, count in offers:
        producer.register(name)
        producer.sync()
        assert [kind for kind, _ in producer.commands].count(mock.START) == count
        for _ in range(count):
            buffers.append((producer, producer.started().buffer))
    assert first.config[1000] == b"as it is"
    assert stranger.memory is None

    for count, (producer, buffer) in enumerate(buffers, 1):
        for writer in Writer(first, buffer), Writer(second, buffer):
            for _ in range(count):
                writer.write(plain_instant("own" if writer.producer is producer else "foreign"))
            writer.commit()
    for producer in first, second:
        producer.close()
    assert finish(port) == {"0.a": (1, 0, 0, 0), "1.a": (2, 0, 0, 0), "0.b": (3, 0, 0, 0)}
    for packet in packets("0.a") + packets("1.a") + packets("0.b"):
        assert b"own" in packet[11] and (packet[3], packet[79]) == (os.getuid(), os.getpid())


def offer_own_memory():
    fd = mock.sealed_memory(32 << 20)
    producer = Producer("socket", memory_fd=fd)
    producer.register("a")
    return producer.started(), fd


def test_holes_in_a_producers_memory_stay_holes():
    port = serve("a")
    producer, fd = offer_own_memory()
    pages = len(producer.memory) // producer.page_size
    producer.next_page = pages - 1  # so that a scrape has to pass all others
    Writer(producer).write(plain_instant("scraped"))
    before = os.fstat(fd).st_blocks
    for page in range(0, pages - 1, 64):
        producer.tell("CommitData", (1, pb((1, page), (2, 0), (3, producer.buffer))))
    producer.sync()
    producer.close()
    assert finish(port) == {"0.a": (1, 0, 0, pages // 64)}
    assert os.fstat(fd).st_blocks == before


@pytest.mark.skipif(mmap.PAGESIZE != 4096, reason="the mock's pages must be the system's")
def test_a_producer_that_punches_a_hole_is_cut_off():
    port = serve("a")
    producer, fd = offer_own_memory()
    other = Producer("socket", "other")
    other.register("a")
    other.started()
    for writer in Writer(producer), Writer(other):
        writer.write(plain_instant("before"))
        writer.commit()
    producer.sync()

    producer.memory.madvise(mmap.MADV_REMOVE)
    with pytest.raises(ConnectionError):
        producer.tell("CommitData", (1, pb((1, 0), (2, 0), (3, producer.buffer))))
        producer.command(mock.STOP)
    assert os.fstat(fd).st_blocks == 0
    writer.write(plain_instant("after"))
    other.close()
    assert finish(port) == {"0.a": (3, 1, 0, 1)}


def test_a_producer_that_holds_its_memorys_lock_stalls_no_other():
    port = serve("a")
    producer, fd = offer_own_memory()
    Writer(producer).write(plain_instant("scraped"))
    with locked(fd, len(producer.memory) - 1):
        producer.close()
        assert finish(port) == {"0.a": (1, 0, 0, 0)}


def test_a_served_socket_is_refused_and_a_dead_one_replaced():
    port = serve("a")
    assert "in use" in run(program("perfetto-port"), "socket", "a", status=1).stderr
    finish(port)
    finish(serve("a"))


def test_stock_traced_probes():
    # Long command lines make a packet that spans chunks, so it needs patches.
    words = [f"{i:02}" + "x" * 300 for i in range(12)]
    sleepers = [start("sh", "-c", "read -r line", *words, stdin=PIPE) for _ in range(100)]
    configs = {
        "linux.sys_stats": [(104, pb((1, 10)))],
        "linux.process_stats": [(103, pb((2, 1)))],
    }
    port = serve("linux.sys_stats,linux.process_stats", "linux.system_info", configs=configs)
    env = {"PERFETTO_PRODUCER_SOCK_NAME": "socket"}
    probes = start(peer("perfetto") / "traced_probes", env=env)
    port.wait_for("all served")
    counts = finish(port)
    for count, lost, _, faults in counts.values():
        assert count and not lost and not faults, (counts, probes.stderr)
    assert counts["0.linux.process_stats"][2] > 0

    trace = Trace("0.linux.process_stats").assert_healthy()
    lines = dict(trace.rows("select pid, cmdline from process"))
    assert all(words[0] in lines[sleeper.pid] for sleeper in sleepers)
    assert Trace("0.linux.sys_stats").value("select count(*) from counter") > 0
    assert probes.alive()
