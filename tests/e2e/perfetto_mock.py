"""A producer that speaks Perfetto's protocol as its SDK does, and misbehaves on request.

It shares no code with kymo. Run as a program, it traces some threads of its own.
"""

import fcntl
import mmap
import os
import socket
import struct
import sys
import threading
import time

WRITING, COMPLETE, ONE_CHUNK = 1, 3, 1 << 28
CONTINUES_PREVIOUS, CONTINUES_IN_NEXT, NEEDS_PATCHES = 1, 2, 4
DROP_MARKER = b"\xff\xff\xff\x7f"
START, STOP, MEMORY, FLUSH, CLEAR = 1, 2, 3, 5, 7
BEGIN, END, INSTANT = 1, 2, 3


def varint(value):
    out = bytearray()
    while value > 127:
        out.append(value & 127 | 128)
        value >>= 7
    return bytes(out + bytes([value]))


def padded(value):
    return bytes([value & 127 | 128, value >> 7 & 127 | 128, value >> 14 & 127 | 128, value >> 21])


def pb(*pairs):
    """A message of (number, value) pairs."""
    out = b""
    for number, value in pairs:
        if isinstance(value, int):
            out += varint(number << 3) + varint(value)
        else:
            data = value.encode() if isinstance(value, str) else value
            out += varint(number << 3 | 2) + varint(len(data)) + data
    return out


def fields(data):
    """The (number, value) pairs of a message of varints and byte strings."""
    at, pairs = 0, []

    def take():
        nonlocal at
        value = shift = 0
        while True:
            at += 1
            value |= (data[at - 1] & 127) << shift
            shift += 7
            if data[at - 1] < 128:
                return value

    while at < len(data):
        tag, value = take(), take()
        if tag & 7 == 2:
            value, at = data[at:at + value], at + value
        pairs.append((tag >> 3, value))
    return pairs


def now():
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME)


def connect(name):
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(60)
    connection.connect(name.replace("@", "\0", 1) if name.startswith("@") else name)
    return connection


def sealed_memory(size, seals=fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL):
    fd = os.memfd_create("mock", os.MFD_ALLOW_SEALING)
    os.ftruncate(fd, size)
    fcntl.fcntl(fd, fcntl.F_ADD_SEALS, seals)
    return fd


class Producer:
    def __init__(self, socket_name, name="mock", memory_fd=None):
        self.socket = connect(socket_name)
        self.received, self.last_id, self.stream_id = b"", 0, None
        self.commands, self.clears, self.next_page, self.last_writer = [], 0, 0, 0
        self.memory, self.page_size, self.fds = None, 4096, []
        bound = fields(self._await(self._send(3, pb((1, "ProducerPort"))))[4])
        self.service = dict(bound)[2]
        self.methods = {dict(fields(m))[2].decode(): dict(fields(m))[1]
                        for number, m in bound if number == 3}
        supplies = memory_fd is not None
        welcome = self.call("InitializeConnection", (1, 4096), (3, name), (4, 1), (6, supplies),
                            fds=[memory_fd] * supplies)
        self.adopted = bool(welcome.get(1))
        if self.adopted:
            self.memory = mmap.mmap(memory_fd, 0)
        self.stream_id = self._invoke("GetAsyncCommand", b"", False)

    def _send(self, kind, body, fds=()):
        self.last_id += 1
        frame = pb((2, self.last_id), (kind, body))
        frame = struct.pack("<I", len(frame)) + frame
        if fds:
            socket.send_fds(self.socket, [frame], fds)
        else:
            self.socket.sendall(frame)
        return self.last_id

    def _invoke(self, method, request, drop_reply, fds=()):
        return self._send(
            5, pb((1, self.service), (2, self.methods[method]), (3, request), (4, drop_reply)), fds)

    def _receive(self):
        while len(self.received) < 4 + int.from_bytes(self.received[:4], "little"):
            data, fds, _, _ = socket.recv_fds(self.socket, 65536, 1)
            if not data:
                raise ConnectionResetError("the service hung up")
            self.received += data
            self.fds += fds
        end = 4 + int.from_bytes(self.received[:4], "little")
        frame, self.received = dict(fields(self.received[4:end])), self.received[end:]
        if frame[2] == self.stream_id:
            (kind, body), = fields(dict(fields(frame[6]))[3])
            self._obey(kind, dict(fields(body)))
        return frame

    def _obey(self, kind, body):
        self.commands.append((kind, body))
        self.clears += kind == CLEAR
        if kind == MEMORY and not self.adopted:
            self.page_size = body[1] * 1024
            self.memory = mmap.mmap(self.fds[0], 0)
            os.close(self.fds.pop())

    def _await(self, request_id):
        while (frame := self._receive())[2] != request_id:
            pass
        return frame

    def call(self, method, *pairs, fds=()):
        """Returns the reply's fields, or None if the call failed."""
        reply = dict(fields(self._await(self._invoke(method, pb(*pairs), False, fds))[6]))
        return dict(fields(reply.get(3, b""))) if reply.get(1) else None

    def tell(self, method, *pairs):
        self._invoke(method, pb(*pairs), True)

    def sync(self):
        self.call("Sync")

    def command(self, kind):
        """Takes the oldest command of a kind, waiting for one if need be."""
        while not (found := [c for c in self.commands if c[0] == kind]):
            self._receive()
        self.commands.remove(found[0])
        return found[0][1]

    def register(self, name="track_event"):
        return self.call("RegisterDataSource", (1, pb((1, name), (2, 1), (3, 1), (4, 1))))

    def started(self):
        """Waits for the next instance to start, and makes its buffer the default."""
        start = self.command(START)
        self.config = dict(fields(start[2]))
        self.buffer = self.config[2]
        self.tell("NotifyDataSourceStarted", (1, start[1]))
        return self

    def offer(self):
        self.register()
        return self.started()

    def take_page(self):
        """Starts writing to a free page, waiting for the service if there is none."""
        count = len(self.memory) // self.page_size
        for _ in range(2):
            for _ in range(count):
                page, self.next_page = self.next_page, (self.next_page + 1) % count
                if not struct.unpack_from("<I", self.memory, page * self.page_size)[0]:
                    self.set_state(page, WRITING)
                    return page
            self.sync()
        raise MemoryError("every page is held")

    def set_state(self, page, state):
        memoryview(self.memory).cast("I")[page * self.page_size // 4] = ONE_CHUNK | state

    def close(self):
        self.socket.close()


class Writer:
    """Cuts packets into chunks."""

    def __init__(self, producer, buffer=None):
        self.producer, self.buffer = producer, buffer or producer.buffer
        self.id = producer.last_writer = producer.last_writer + 1
        self.chunk_id, self.page = -1, None
        producer.tell("RegisterTraceWriter", (1, self.id), (2, self.buffer))

    def open_chunk(self, flags=0):
        self.page = self.producer.take_page()
        self.start = self.at = self.page * self.producer.page_size + 16
        self.end = (self.page + 1) * self.producer.page_size
        self.chunk_id += 1
        self.count, self.flags = 0, flags
        struct.pack_into("<IH", self.producer.memory, self.start - 8, self.chunk_id, self.id)

    def _show(self, ahead=0):
        word = self.count + ahead | self.flags << 10
        memoryview(self.producer.memory).cast("H")[self.start // 2 - 1] = word

    def fragment(self, data, ahead=0, count=1):
        """Adds a fragment that has its length already. Between packets the count is one ahead."""
        if self.page is None:
            self.open_chunk()
        self.producer.memory[self.at:self.at + len(data)] = data
        self.at += len(data)
        self.count += count
        self._show(ahead)

    def commit(self, flags=0):
        if self.page is None:
            return
        self.flags |= flags
        self.fragment(b"\0" if not flags and self.at < self.end else b"", count=0)
        self._show(ahead=not flags and self.is_ahead)
        self.producer.set_state(self.page, COMPLETE)
        self.producer.tell("CommitData", (1, pb((1, self.page), (2, 0), (3, self.buffer))))
        self.page, self.is_ahead = None, False

    is_ahead = False

    def write(self, packet, patched=False):
        """With `patched`, the first four bytes of a long packet come late: returns that patch."""
        if self.page is not None and (self.end - self.at < 16 or self.count > 1020):
            self.commit()
        if self.page is None:
            self.open_chunk()
        patch = None
        while len(packet) + 5 > self.end - self.at:
            size = min(self.end - self.at - 4, len(packet) - 1)
            piece, packet, flags = packet[:size], packet[size:], CONTINUES_IN_NEXT
            if patched and not patch:
                patch = (self.chunk_id, self.at - self.start + 4, piece[:4])
                piece, flags = b"\0\0\0\0" + piece[4:], flags | NEEDS_PATCHES
            self.fragment(padded(size) + piece)
            self.commit(flags)
            self.open_chunk(CONTINUES_PREVIOUS)
        length = varint(len(packet)) if len(packet) < 128 else padded(len(packet))
        self.fragment(length + packet, ahead=1)
        self.is_ahead = True
        return patch

    def patch(self, chunk_id, offset, data):
        self.producer.tell("CommitData", (2, pb((1, self.buffer), (2, self.id), (3, chunk_id),
                                                (4, pb((1, offset), (2, data))))))

    def close(self):
        self.commit()
        self.producer.tell("UnregisterTraceWriter", (1, self.id))


def plain_instant(name, *more):
    """A packet that needs no state."""
    return pb((8, now()), (11, pb((9, INSTANT), (23, name))), *more)


class Thread(Writer):
    """Track events with interned names and an incremental clock."""

    def __init__(self, producer, tid=None, pid=None, **options):
        super().__init__(producer, **options)
        self.pid, self.tid = pid or os.getpid(), tid or threading.get_native_id()
        self.process_uuid = 0x7654321000000000 ^ self.pid << 24
        self.uuid, self.clears = self.process_uuid ^ self.tid, None

    def reset(self, time_ns, between=lambda: None):
        self.clears, self.names, self.last_ns = self.producer.clears, {}, time_ns
        clocks = pb((1, pb((1, 6), (2, time_ns))), (1, pb((1, 64), (2, time_ns), (3, 1))))
        self.write(pb((13, 1), (59, pb((58, 64), (11, pb((11, self.uuid))))), (6, clocks)))
        between()
        for track in (pb((1, self.uuid), (5, self.process_uuid),
                         (4, pb((1, self.pid), (2, self.tid)))),
                      pb((1, self.process_uuid), (3, pb((1, self.pid))))):
            self.write(pb((8, 0), (13, 2), (60, track)))

    def event(self, kind, name=None, time_ns=None, *more):
        time_ns = time_ns or now()
        if self.clears != self.producer.clears:
            self.reset(time_ns)
        event, packet = [(9, kind), *more], [(8, time_ns - self.last_ns), (13, 2)]
        self.last_ns = time_ns
        if name and name not in self.names:
            self.names[name] = len(self.names) + 1
            packet.append((12, pb((2, pb((1, self.names[name]), (2, name))))))
        if name:
            event.append((10, self.names[name]))
        self.write(pb(*packet, (11, pb(*event))))

    def spans(self, name, count):
        for _ in range(count):
            self.event(BEGIN, name)
            self.event(END)


def main(thread_count):
    """Each thread in turn computes for 50 ms, sleeps for 100 ms, and exits."""
    producer = Producer(os.environ["PERFETTO_PRODUCER_SOCK_NAME"]).offer()

    def work(compute_ns, sleep_s):
        thread = Thread(producer)
        thread.event(BEGIN, "work")
        until_ns = time.thread_time_ns() + compute_ns
        while time.thread_time_ns() < until_ns:
            pass
        time.sleep(sleep_s)
        thread.event(END)
        thread.close()

    for _ in range(thread_count):
        worker = threading.Thread(target=work, args=(50_000_000, 0.1))
        worker.start()
        worker.join()
    work(50_000_000, 0.1)


if __name__ == "__main__":
    main(int(sys.argv[1]))
