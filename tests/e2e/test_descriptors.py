"""No descriptor that a client sends, to any socket, can hold kymo up when it is closed."""

import array
import contextlib
import os
import socket
import struct
import sys
from pathlib import Path
from signal import SIGCONT, SIGSTOP
from subprocess import PIPE

import pytest
from harness import ROOT, kymo, program, run, start, wait_until
from perfetto_mock import Producer
from serve_support import Daemon


@pytest.fixture
def lingering():
    """Makes sockets whose last close waits an hour for a peer that never reads."""
    with socket.socket() as server:
        server.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
        server.bind(("127.0.0.1", 0))
        server.listen(256)

        def make():
            made = socket.create_connection(server.getsockname())
            made.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
            made.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 3600))
            made.setblocking(False)
            with contextlib.suppress(BlockingIOError):
                while made.send(bytes(65536)):
                    pass
            return made.detach()

        yield make


def abstract_sockets(pid):
    """The type and address of each that this process listens or waits for datagrams on."""
    links = set()
    for fd in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            links.add(os.readlink(fd))
    rows = [line.split() for line in Path("/proc/net/unix").read_text().splitlines()]
    return [(int(row[4]), "\0" + row[7][1:]) for row in rows
            if len(row) == 8 and f"socket:[{row[6]}]" in links and row[7][0] == "@"
            and row[5] == "01"]


def pester(process, sockets, lingering):
    """While kymo is stopped, so that it holds the last reference to each descriptor."""
    process.signal(SIGSTOP)
    wait_until(lambda: all(") T " in (task / "stat").read_text()
                           for task in Path(f"/proc/{process.pid}/task").iterdir()), "the stop")
    for kind, address in sockets:
        ways = [[(b"\0", 1, 0), (b"\0", 6, 0)], [(b"\xff" * 8, 1, 0), (b"unread", 1, 0)]]
        ways += [[(b"\0", 1, socket.MSG_OOB), (b"\0", 1, 0)]] * (kind == socket.SOCK_STREAM)
        for messages in ways:
            with socket.socket(socket.AF_UNIX, kind) as connection:
                connection.connect(address)
                for data, count, flags in messages:
                    fds = array.array("i", (lingering() for _ in range(count)))
                    with contextlib.suppress(*[OSError] * bool(flags)):  # not every kernel's
                        connection.sendmsg([data], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, fds)],
                                           flags)
                        for fd in fds:
                            os.close(fd)
    process.signal(SIGCONT)


def test_serve(lingering):
    daemon = Daemon()
    pester(daemon.process, [(socket.SOCK_STREAM, daemon.producers),
                            (socket.SOCK_STREAM, daemon.consumers)], lingering)
    for _ in range(3):
        Producer(daemon.producers).sync()
        assert daemon.sessions() == []
    daemon.close()


def test_watch(lingering):
    watch = start(program("kymo"), "watch", "--dir", "dumps", "--after", 0, "--sources", "spans",
                  "--", "sh", "-c", 'echo "at $PERFETTO_PRODUCER_SOCK_NAME"; read -r line',
                  stdin=PIPE)
    port = watch.wait_for(r"at (\S+)\n")[1]
    kymo("status", "--dir", "dumps")
    sockets = abstract_sockets(watch.pid)
    assert {kind for kind, _ in sockets} == {socket.SOCK_DGRAM, socket.SOCK_SEQPACKET}
    pester(watch, [*sockets, (socket.SOCK_STREAM, port)], lingering)
    kymo("snap", "--dir", "dumps")
    watch.send("\n")
    watch.wait()
    assert list(Path("dumps").glob("*.pftrace"))


def test_file_system_that_never_answers(guest):
    script = Path(__file__).with_name("silent_fuse.py")
    kernel = run(ROOT / "tests/tools/get-peer", "kernel").stdout.strip()
    result = guest.run(f"""
        /sbin/modprobe -d {kernel} fuse
        export PERFETTO_PRODUCER_SOCK_NAME=/run/producer PERFETTO_CONSUMER_SOCK_NAME=/run/consumer
        kymo serve & until test -S /run/consumer; do sleep 0.1; done
        {sys.executable} -B {script} $!
        kill $!; wait""", timeout=120)
    assert 64 <= int(result.stdout.split()[-1]) < 100
