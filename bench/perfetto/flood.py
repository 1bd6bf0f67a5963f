"""A producer that fills whole chunks with an SDK's begin and end packets, 20 MB in all."""

import os
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2] / "tests/e2e"))
mock = __import__("perfetto_mock")

TOTAL_BYTES, BYTES_A_SECOND = 20e6, 40e6


def main() -> None:
    producer = mock.Producer(os.environ["PERFETTO_PRODUCER_SOCK_NAME"]).offer()
    thread = mock.Thread(producer)
    thread.spans("step", 1)
    thread.commit()
    begin = mock.pb((8, 300), (13, 2), (11, mock.pb((3, 1), (10, 1), (9, mock.BEGIN))))
    end = mock.pb((8, 300), (13, 2), (11, mock.pb((9, mock.END))))
    pair = b"".join(mock.varint(len(packet)) + packet for packet in (begin, end))
    pairs = min((producer.page_size - 16) // len(pair), 511)

    started = time.monotonic()
    for written in range(0, int(TOTAL_BYTES), pairs * len(pair)):
        thread.fragment(pair * pairs, count=2 * pairs)
        thread.commit()
        if (ahead := started + written / BYTES_A_SECOND - time.monotonic()) > 0:
            time.sleep(ahead)
    producer.sync()


main()
