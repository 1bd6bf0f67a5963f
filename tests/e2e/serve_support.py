"""kymo serve on private sockets, with Perfetto's client and a consumer of our own."""

import os
import re
import tempfile
from pathlib import Path

from harness import peer, program, run, start, wait_until
from perfetto_mock import FLUSH, STOP, Producer, connect, fields, pb, varint

BUFFER = "buffers { size_kb: 8192 } "
EVENTS = 'data_sources { config { name: "track_event" } } '


def source(name, more=""):
    return f'data_sources {{ config {{ name: "{name}" {more} }} }} '


def bytecode(*messages):
    """A trace_filter. A message lists what it allows: numbers, ranges, and (number, message)."""
    words = []
    for message in messages:
        for rule in message:
            words += ([rule << 3 | 1] if isinstance(rule, int)
                      else [rule.start << 3 | 2, len(rule)] if isinstance(rule, range)
                      else [rule[0] << 3 | 3, rule[1]])
        words.append(0)
    checksum = 0xcbf29ce484222325
    for byte in b"".join(word.to_bytes(4, "little") for word in words):
        checksum = (checksum ^ byte) * 0x100000001b3 % 2**32
    return b"".join(map(varint, [*words, checksum]))


def escaped(data):
    return "".join(f"\\{byte:03o}" for byte in data)


class Daemon:
    """Its own sources see only this test's processes."""

    def __init__(self, *options, abstract=False):
        self.folder = tempfile.TemporaryDirectory()
        os.chmod(self.folder.name, 0o755)
        prefix = "@" * abstract + self.folder.name
        self.producers, self.consumers = f"{prefix}/producer", f"{prefix}/consumer"
        self.env = {"PERFETTO_PRODUCER_SOCK_NAME": self.producers,
                    "PERFETTO_CONSUMER_SOCK_NAME": self.consumers}
        self.process = start(program("kymo"), "serve", "-p", os.getpid(), *options, env=self.env)
        wait_until(lambda: "serving" in self.process.stderr, "kymo serve to listen")

    def client(self, *arguments, **options):
        return run(peer("perfetto") / "perfetto", *arguments, env=self.env, **options)

    def state(self):
        return self.client("--query").stdout

    def sessions(self):
        """The state of each."""
        return re.findall(r"^\d+ +\d+ +([A-Z_]+) *\(", self.state(), re.M)

    def begin(self, config, output="trace", state="STARTED"):
        """Starts the stock client, and returns it once its session is there."""
        Path(f"{output}.txt").write_text(config)
        before = self.sessions().count(state)
        client = start(peer("perfetto") / "perfetto", "--txt", "-c", f"{output}.txt", "-o", output,
                       env=self.env)
        wait_until(lambda: self.sessions().count(state) > before, "the session")
        return client

    def fire(self, *names, producer="mock"):
        Producer(self.producers, producer).call("ActivateTriggers", *((1, name) for name in names))

    def close(self):
        self.process.stop()
        self.folder.cleanup()


def answer_flush(producer):
    producer.call("CommitData", (3, producer.command(FLUSH)[2]))


def end(client, producer):
    """Ctrl-C, with a producer that answers."""
    client.signal(2)
    answer_flush(producer)
    producer.call("NotifyDataSourceStopped", (1, producer.command(STOP)[1]))
    return client.wait()


class Consumer(Producer):
    """For the methods that the stock client has no option for."""

    def __init__(self, socket_name):
        self.socket = connect(socket_name)
        self.received, self.last_id, self.stream_id, self.fds = b"", 0, None, []
        bound = fields(self._await(self._send(3, pb((1, "ConsumerPort"))))[4])
        self.service = dict(bound)[2]
        self.methods = {dict(fields(m))[2].decode(): dict(fields(m))[1]
                        for number, m in bound if number == 3}

    def enable(self, *pairs, fds=()):
        self.ending = self._invoke("EnableTracing", pb((1, pb(*pairs))), False, fds)

    def ended(self):
        """The session's error, or "" for none."""
        return dict(fields(dict(fields(self._await(self.ending)[6]))[3])).get(3, b"").decode()

    def read(self, meanwhile=lambda: None):
        """One ReadBuffers, as a trace."""
        call, trace, packet, more = self._invoke("ReadBuffers", b"", False), [], b"", True
        meanwhile()
        while more:
            reply = dict(fields(self._await(call)[6]))
            more = reply.get(2)
            for _, piece in fields(reply[3]):
                piece = dict(fields(piece))
                packet += piece[1]
                if piece.get(2):
                    trace.append(pb((1, packet)))
                    packet = b""
        return b"".join(trace)
