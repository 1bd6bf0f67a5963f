"""Has spin search every interleaving of tests/shm/pages.pml, with and without each atomic move."""

import re

import pytest

from harness import ROOT, need_program, run

pytestmark = pytest.mark.plain


def search(pages, records, plain=0, optimize="-O0"):
    """The property that fails, or None if the whole search found nothing."""
    run(need_program("spin"), f"-DPAGES={pages}", f"-DRECORDS_0={records[0]}",
        f"-DRECORDS_1={records[1]}", f"-DPLAIN={plain}", "-a", ROOT / "tests/shm/pages.pml")
    run("cc", optimize, "-w", "-DSAFETY", "-DCOLLAPSE", "-DMEMLIM=1024", "pan.c", "-o", "pan")
    output = run("./pan", "-m100000", "-w22", "-n", timeout=300).stdout
    if failed := re.search(r"assertion violated \((\w+)", output):
        return failed[1]
    assert "errors: 0" in output and not re.search("not completed|too small", output), output
    assert int(re.search(r"(\d+) states, stored", output)[1]) > 100_000
    return None


@pytest.mark.parametrize("pages, records", [(1, (3, 3)), (2, (1, 1))])
def test_the_protocol_holds(pages, records):
    assert search(pages, records, optimize="-O1") is None


@pytest.mark.parametrize("move, pages, broken", [
    ("BEGIN_WRITE", 1, "one_owner"),
    ("END_WRITE", 1, "no_damage"),
    ("BEGIN_READ", 1, "one_owner"),
    ("END_READ", 1, "one_owner"),
    ("DISCARD", 1, "one_owner"),
    ("MARK_TOUCHED", 2, "none_lost"),
    ("TAKE_TOUCHED", 2, "none_lost"),
    # No honest writer can move on a page that is being discarded. This swap is against the others.
    ("PAGE_END_READ", 1, None),
])
def test_a_plain_store_breaks_it(move, pages, broken):
    assert search(pages, (1, 1), plain=move) == broken
