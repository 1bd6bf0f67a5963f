"""Each request, and a status."""

import json

from export_support import HOSTILE_TEXT

RUNS = 5000
MAX_LENGTH = 1024
WORDS = ["null", "true", "[]", "{}", "-1", "1e999", "NaN", "\\u0000", "\\ud800", "\\u001b"]
STATUS = {"pid": 7, "target": HOSTILE_TEXT, "uptime_seconds": 1.5, "dumps": 1, "dir": "/d",
          "failed_dumps": 0, "cpu_percent": 0.1, "resident_bytes": 4096, "notes": ["note"],
          "sources": [{"name": "sched", "history_seconds": 3, "history_bytes": 1, "events": 2,
                       "lost": 0}], "triggers": [{"rule": "oom", "fired": 1, "suppressed": 2}]}


def seeds():
    for message in {"request": "status"}, {"request": "snap", "reason": HOSTILE_TEXT}, STATUS:
        yield json.dumps(message).encode()
