"""Asks Perfetto's own trace processor about traces. One engine serves the whole session."""

import collections
import itertools
import json
import os
import subprocess
from pathlib import Path

from .build import TOOLS
from .needs import need_program, peer
from .process import kymo

# Perfetto rates these as mere information, but each counts data that it dropped or misread.
HIDDEN_LOSSES = (
    "ftrace_packet_before_tracing_start",
    "compact_sched_switch_skipped",
    "compact_sched_waking_skipped",
    "tokenizer_skipped_packets",
    "track_event_parser_errors",
    "track_event_tokenizer_errors",
    "interned_data_tokenizer_errors",
    "ftrace_missing_event_id",
    "flow_step_without_start",
    "flow_end_without_start",
    "rss_stat_negative_size",
)


class TraceError(Exception):
    """The engine refused a trace or a query."""


class _Engine:
    def __init__(self):
        self.process = None
        self.loaded = None

    def ask(self, **request):
        if not self.process:
            peer("ui")
            self.process = subprocess.Popen(
                [need_program("node"), TOOLS / "trace-sql", "--serve"],
                stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8")
        print(json.dumps(request), file=self.process.stdin, flush=True)
        reply = json.loads(self.process.stdout.readline() or '{"error": "the engine died"}')
        if "error" in reply:
            # The error may have been an abort, which leaves the engine unusable.
            self.close()
            raise TraceError(f"{reply['error']}\nin: {request}")
        return reply

    def load(self, trace):
        if self.loaded is not trace:
            self.ask(load=str(trace.path))
            self.loaded = trace

    def close(self):
        if self.process:
            self.process.communicate()
        self.process = self.loaded = None


engine = _Engine()


def _literal(value):
    return "'" + value.replace("'", "''") + "'" if isinstance(value, str) else str(value)


class Trace:
    """A trace file. It is loaded again after a query on another one, so it must stay in place."""

    def __init__(self, path, result=None):
        self.path = Path(path).resolve()
        self.result = result
        engine.load(self)

    def rows(self, sql, *values):
        """Named tuples of int, float, str and None. Each ? in `sql` takes one of `values`."""
        if values:
            parts = zip(sql.split("?"), [*map(_literal, values), ""], strict=True)
            sql = "".join(itertools.chain(*parts))
        engine.load(self)
        reply = engine.ask(sql=sql)
        row = collections.namedtuple("Row", reply["columns"], rename=True)
        return [row(*cells) for cells in reply["rows"]]

    def row(self, sql, *values):
        rows = self.rows(sql, *values)
        assert len(rows) == 1, f"expected one row, got {len(rows)}: {rows[:10]}\nfrom: {sql}"
        return rows[0]

    def column(self, sql, *values):
        return [cell for cell, in self.rows(sql, *values)]

    def value(self, sql, *values):
        cell, = self.row(sql, *values)
        return cell

    def problems(self):
        """The sum of each statistic that tells of an error or a loss, by name, if not zero."""
        return dict(self.rows(
            "select name, sum(value) from stats where value > 0"
            f" and (severity != 'info' or name in {HIDDEN_LOSSES}) group by name"))

    def assert_healthy(self, allow=()):
        """Checks that the engine dropped nothing and saw no loss, but for the statistics named."""
        __tracebackhide__ = True
        problems = self.problems()
        # A compact switch does not name the thread that left, so each CPU's first one only primes
        # the engine.
        if problems.get("compact_sched_switch_skipped", 0) <= self._cpus():
            problems.pop("compact_sched_switch_skipped", None)
        problems = {name: count for name, count in problems.items() if name not in allow}
        assert not problems, f"{self.path} is not healthy: {problems}"
        return self

    def _cpus(self):
        return max(self.value("select count(*) from cpu"), os.cpu_count())


def record(*arguments, output="trace.pftrace", allow=(), **options):
    """Runs `kymo record -o OUTPUT ARGUMENTS...`, and returns the Trace, which must be healthy."""
    __tracebackhide__ = True
    output = Path(options.get("cwd", "."), output).resolve()
    return Trace(output, kymo("record", "-o", output, *arguments, **options)).assert_healthy(allow)
