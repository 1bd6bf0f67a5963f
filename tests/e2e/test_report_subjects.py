"""`kymo report --why` picks the right thing to explain, however its thread or process ends."""

import pytest
from harness import kymo, need_root, program, record
from report_support import DEAD, END, MS, PREEMPTED, START, MadeTrace, explain, report


def app(*threads):
    made = MadeTrace()
    made.thread(10, "app")
    for tid, name in enumerate(threads, 11):
        made.thread(tid, name, pid=10)
    return made


def live(made, end, **status):
    track = made.track("life", 10)
    made.span(track, "app", 0, None, "kymo.process")
    made.event(end, track, END, **status)


def why(made, *arguments):
    return kymo("report", made.save(), "--why", *arguments).stdout


@pytest.mark.parametrize("sign", ["switch", "life"])
def test_an_open_span_ends_with_its_thread_or_process(sign):
    made = app()
    made.switch(0, 0, 10)
    made.span(10, "parse", 10 * MS, None)
    if sign == "switch":
        made.switch(60 * MS, 0, 0, DEAD)
    else:
        live(made, 60 * MS, exit_code=1)
    made.note(1500 * MS, "source")
    account, _ = explain(made.save(), "parse")
    assert (account["duration_ns"], account["finished"]) == (50 * MS, False)
