"""What the benchmarks share. docs/testing.md shows how to use it."""

from .perfetto import Perfetto, perfetto
from .process import (
    BUILD, ROOT, WITH_TRACEFS, Process, Unavailable, Usage, need_program, peer, program, run,
    trace_sql, wait_until,
)
from .results import Row, interleave, lower_quartile, median

__all__ = [
    "Perfetto", "perfetto",
    "BUILD", "ROOT", "WITH_TRACEFS", "Process", "Unavailable", "Usage", "need_program", "peer",
    "program", "run", "trace_sql", "wait_until",
    "Row", "interleave", "lower_quartile", "median",
]
