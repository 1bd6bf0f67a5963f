"""The limits on importing, passed under a memory cap."""

import struct
from pathlib import Path

import pytest

from harness import Trace, need_program, program, run
from limits_support import cap
from perf_support import samples
from report_support import MS

IP_TID_TIME_AND_CHAIN, RAW = 0x27, 0x400
KERNEL_PART, USER_PART, ADDRESS = 2**64 - 128, 2**64 - 512, 0x1000
SAMPLE, ATTRIBUTE, END_OF_ROUND, COMPRESSED = 9, 64, 68, 81


def framed(kind, body):
    return struct.pack("<IHH", kind, 2, 8 + len(body)) + body


def sample(chain, time_ns=MS, raw=b""):
    return framed(SAMPLE, struct.pack(f"<Q2I{len(chain) + 2}Q", ADDRESS, 7, 7, time_ns, len(chain),
                                      *chain) + raw)


def perf_data(records, more_fields=0):
    attribute = struct.pack("<II3Q", 1, 128, 0, 1000, IP_TID_TIME_AND_CHAIN | more_fields)
    Path("perf.data").write_bytes(b"PERFILE2" + struct.pack("<Q", 16)
                                  + framed(ATTRIBUTE, attribute.ljust(128, b"\0")) + records)
    return "perf.data"


def imported(records, more_fields=0, mib=1024):
    run(*cap(mib), program("kymo"), "import", "-o", "trace", perf_data(records, more_fields))
    return Trace("trace")


@pytest.mark.parametrize("depth, root", [(1023, ";"), (1024, ";[cut];"), (8000, ";[cut];")])
def test_a_chain_of_frame_pointers(depth, root):
    trace = imported(sample([USER_PART, *[ADDRESS] * depth]))
    assert [found.stack for found in samples(trace)] == [root + "?;" * 1023]


@pytest.mark.parametrize("depth", [512, 513])
def test_a_chain_in_the_kernel(depth):
    found, = samples(imported(sample([KERNEL_PART, *[2**63] * depth, USER_PART, ADDRESS])))
    assert found.stack == ";" + "?;" * (1 + 512)


def compressed(records):
    Path("records").write_bytes(records)
    run(need_program("zstd"), "-qf", "records")
    frame = Path("records.zst").read_bytes()
    return b"".join(framed(COMPRESSED, frame[at:at + 60_000])
                    for at in range(0, len(frame), 60_000))


@pytest.mark.plain
def test_more_unpacked_records_than_can_be_sorted():
    """No round ends, so all 1.4 GiB would wait."""
    raw = struct.pack("<I", 65_404) + bytes(65_404)
    sixteen_mib = compressed(sample([USER_PART, ADDRESS], raw=raw) * 256)
    trace = imported(sixteen_mib * 90, more_fields=RAW, mib=1280)
    assert trace.value("select count(*) from perf_sample") == 90 * 256


@pytest.mark.plain
def test_more_stacks_than_a_table_holds():
    """They would take 240 MiB of one."""
    count, deep = 30_000, sample([USER_PART, *[ADDRESS] * 1000])[:-16]
    stacks = b"".join(deep + struct.pack("<2Q", 1 + number % 200, 1 + number // 200)
                      + framed(END_OF_ROUND, b"") for number in range(count))
    result = run(*cap(200), program("kymo"), "import", perf_data(compressed(stacks)))
    assert f": {count} samples, 0 context switches, 0 lost" in result.stderr
