"""Configs in text and in binary that use every form and every kind of field."""

import re
from pathlib import Path

from perfetto_mock import pb
from serve_support import BUFFER, EVENTS, bytecode, escaped, source

RUNS = 10000
MAX_LENGTH = 2048
SCHEMA = (Path(__file__).parents[3] / "src/serve/config.proto").read_text()
WORDS = sorted({*re.findall(r"(\w+) = \d", SCHEMA), "\\u", "\\U0001", "\\ud83d", "\\x", "0x",
                "1e-3f", "(a*)*", "{99}", "(?R)", "\\1"})
FILTER = bytecode([(1, 1)], [1, (2, 1), range(4, 9), (100, 2)], [1])


def seeds():
    texts = (
        EVENTS + "duration_ms: 0x10; trace_uuid_msb: -5, write_into_file: t",
        source("a", "target_buffer_name: 'b'") + 'buffers: [<name: "b" size_kb: 010>] # c\r\n',
        source("a", r'legacy_config: "\u00e9\ud83d\ude00" "\x41\101\n" '
               "for_testing { a: [1, -b, {}] }"),
        source("a", "sys_stats_config { meminfo_counters: [MEMINFO_CACHED, 1] "
               "cpufreq_period_ms: 1 }"),
        r'data_sources { config { name: "a" } producer_name_filter: "p" '
        r'producer_name_regex_filter: "(a+)+\\.[b-d]-\\d" }',
        "trigger_config { trigger_mode: STOP_TRACING trigger_timeout_ms: 1 "
        'triggers { name: "t" producer_name_regex: "p" skip_probability: -1.5e-2f } }',
        f'trace_filter {{ bytecode: "{escaped(FILTER)}" }}' + EVENTS)
    for text in texts:
        yield ("\ufeff" + BUFFER + text).encode()
    buffer = (1, pb((1, 64), (4, 2), (7, "b")))
    section = (100, pb((1, "a/b"), (10, 5), (12, pb((1, 1)))))
    yield pb(buffer, (2, pb((1, pb((1, "a"), (11, "b"), section, section)), (2, "p"), (3, "a*.*"))),
             (33, pb((2, FILTER))), (47, pb((2, pb((1, 3))))), (99, 1))
    yield pb(buffer, (17, pb((1, 2), (3, 9), (2, pb((1, "t"), (2, "p"))))), (17, pb((5, 1))))
