"""What the end-to-end tests share. docs/testing.md shows how to use it."""

from .build import BIN, BUILD, ROOT, SANITIZERS, TOOLS, program
from .needs import chromium, need, need_program, need_root, peer
from .process import WITH_TRACEFS, Process, Result, kymo, run, start, wait_until
from .trace import Trace, TraceError, record

__all__ = [
    "BIN", "BUILD", "ROOT", "SANITIZERS", "TOOLS", "program",
    "chromium", "need", "need_program", "need_root", "peer",
    "WITH_TRACEFS", "Process", "Result", "kymo", "run", "start", "wait_until",
    "Trace", "TraceError", "record",
]
