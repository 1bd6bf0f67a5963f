"""The build under test: $KYMO_BUILD_DIR, by default build/."""

import os
import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
TOOLS = ROOT / "tests/tools"
BUILD = Path(os.environ.get("KYMO_BUILD_DIR", ROOT / "build")).resolve()
BIN = BUILD / "bin"
os.environ["KYMO_BUILD_DIR"] = str(BUILD)  # for tools that start in a test's own folder

_cache = (BUILD / "CMakeCache.txt").read_text()
SANITIZERS = frozenset(re.findall(r"\w+", re.search(r"^KYMO_SANITIZE:\w+=(.*)", _cache, re.M)[1]))


def program(name):
    """The path of one of the build's programs."""
    path = BIN / name
    assert path.exists(), f"{path} is not built"
    return path
