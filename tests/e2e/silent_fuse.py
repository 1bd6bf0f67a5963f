"""Sends kymo serve 100 descriptors of a FUSE file whose server never answers kymo.

Run it as root with the daemon's pid. It prints how many of the daemon's threads are left waiting.
"""

import ctypes
import os
import struct
import sys
import threading

from perfetto_mock import Producer

LOOKUP, GETATTR, OPEN, INIT, INTERRUPT = 1, 3, 14, 26, 36


def serve(device, daemon):
    while True:
        _, operation, unique, node, _, _, pid = struct.unpack_from(
            "<IIQQIII", os.read(device, 1 << 20))
        if operation == INTERRUPT or os.path.exists(f"/proc/{daemon}/task/{pid}"):
            continue
        is_root = operation == GETATTR and node == 1
        attributes = struct.pack("<Q52xII20x", 2 - is_root, 0o40755 if is_root else 0o100644, 1)
        body = {INIT: struct.pack("<II12xI40x", 7, 31, 4096), OPEN: bytes(16),
                LOOKUP: struct.pack("<Q32x", 2) + attributes,
                GETATTR: bytes(16) + attributes}.get(operation, b"")
        os.write(device, struct.pack("<IiQ", 16 + len(body), 0, unique) + body)


def main(daemon):
    device = os.open("/dev/fuse", os.O_RDWR)
    os.mkdir("/run/silent")
    options = f"fd={device},rootmode=40000,user_id=0,group_id=0".encode()
    assert ctypes.CDLL(None).mount(b"silent", b"/run/silent", b"fuse", 0, options) == 0
    threading.Thread(target=serve, args=(device, daemon), daemon=True).start()
    file = os.open("/run/silent/file", os.O_RDONLY)
    producer = Producer(os.environ["PERFETTO_PRODUCER_SOCK_NAME"])
    for _ in range(100):
        assert producer.call("Sync", fds=[file]) == {}
    os.close(file)
    print(len(os.listdir(f"/proc/{daemon}/task")) - 1)


if __name__ == "__main__":
    main(int(sys.argv[1]))
