"""A short run of tests/tools/soak: its checks of descriptors, dumps and counts."""

import re

import pytest

from harness import TOOLS, need_root, peer, run


@pytest.mark.plain
def test_a_short_soak():
    need_root()
    peer("ui")
    # With this much history, every round is in the dumps.
    said = run(TOOLS / "soak", "--duration=3", "--period=1", "--rate=10", "--memory=64M",
               timeout=180).stdout
    dumps, whole = re.search(r"(\d+) dumps opened, with (\d+) rounds whole", said).groups()
    assert int(dumps) >= 2 and int(whole) >= 10
