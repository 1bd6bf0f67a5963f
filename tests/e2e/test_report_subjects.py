"""`kymo report --why` picks the right thing to explain, however its thread or process ends."""

from pathlib import Path

import pytest
from harness import kymo, need_root
from report_support import DEAD, END, MS, PREEMPTED, START, MadeTrace, explain, report
from test_record import puppet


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


@pytest.mark.parametrize("name", ["slow", "blocked", "runnable", "busy"])
def test_the_time_that_fired_is_explained_beside_longer_ones(name):
    made = app()
    made.switch(0, 0, 10)
    for begin, end in [(10, 510), (600, 1100), (1200, 1700), (2000, 2200)]:
        if name == "slow":
            made.span(10, "request", begin * MS, end * MS)
        elif name == "busy":
            made.switch(begin * MS - 1, 0, 0)
            made.switch(begin * MS, 0, 10)
            made.switch(end * MS, 0, 0)
            made.switch(end * MS + 1, 0, 10)
        else:
            made.switch(begin * MS, 0, 0, *[PREEMPTED] * (name == "runnable"))
            made.switch(end * MS, 0, 10)
    if name != "slow":
        made.span(10, "request", 0, 3000 * MS)  # the name of the rule's thread, as it happens
    made.note(2100 * MS, "trigger", name=name, subject="request", pid=10, tid=10)
    account, _ = explain(made.save())
    assert (account["begin_ns"], account["duration_ns"]) == (START + 2000 * MS, 200 * MS)


def test_a_recording_tells_of_a_crash_and_explains_its_thread():
    made = app("worker")
    made.span(10, "serve", 0, None)
    made.span(11, "request", 100 * MS, None)
    made.span(11, "decode", 110 * MS, 120 * MS)
    made.span(11, "parse", 300 * MS, None)
    live(made, 350 * MS, signal=11, signal_tid=11)
    assert "At 0.350s: crash: app (pid 10) died of SIGSEGV" in kymo("report", made.save()).stdout
    answer = report(made.save(), "--why")
    account, = answer["explained"]
    assert (account["name"], account["duration_ns"]) == ("worker", 50 * MS)
    assert answer["open_spans"] == ["parse", "request"]
    assert "Open spans: parse < request" in why(made)


def test_a_real_crash():
    need_root()
    result = kymo("record", "-o", "trace", "--", puppet(), "begin=outer",
                  "begin=inner", "crash", status=139)
    assert "died of signal 11" in result.stderr
    answer = report("trace", "--why")
    assert [trigger["name"] for trigger in answer["triggers"]] == ["crash"]
    assert answer["open_spans"] == ["inner", "outer"]


def test_a_trifle_is_no_outlier():
    made = app()
    for i, ns in enumerate([20, 20, 20, 40]):
        made.span(10, "tiny", 100 * i, 100 * i + ns)
    made.span(10, "load", MS, 30 * MS)
    assert explain(made.save())[0]["name"] == "load"


def test_a_life_outlasts_its_main_thread():
    made = app("worker")
    made.switch(0, 0, 10)
    made.switch(MS, 1, 11)
    made.switch(50 * MS, 0, 0, DEAD)
    made.switch(800 * MS, 1, 0, DEAD)
    live(made, 801 * MS, exit_code=0)
    assert "app (pid 10) took 801 ms. This follows its longest thread, worker" in why(made)
    assert explain(made.save())[1]["ns"] == 799 * MS


def test_time_that_was_not_recorded_hides_no_deadlock():
    made = app("right")
    made.span(10, "request", 0, None)
    made.wait(10, 500 * MS, None, stack="pthread_mutex_lock\ntake_a")
    made.wait(11, 500 * MS, None, stack="pthread_mutex_lock\ntake_b")
    made.note(800 * MS, "source")
    assert "right (tid 11) of app still in pthread_mutex_lock < take_b" in why(made)


def test_a_cgroups_kill_is_not_put_down_to_a_larger_neighbour():
    made = app()
    made.thread(20, "neighbour")
    for time, ours, theirs in [(0, 1, 1), (MS, 38, 90)]:
        made.memory(time, 10, ours << 10)
        made.memory(time, 20, theirs << 10)
    for path, used, limit in [("/db", 39, 40), ("/other", 90, 500)]:
        for name, mib in [("current", used), ("max", limit)]:
            made.count(MS, made.track(f"cgroup.memory.{name}", made.track(path), counter=True),
                       mib << 20)
    made.note(2 * MS, "trigger", name="oom", pid=10)
    assert [line for line in why(made).splitlines() if "grew" in line or "limit" in line] == [
        "app (pid 10), which was killed, grew: from 1.00 MiB to 38.0 MiB.",
        "Cgroup /db used up to 39.0 MiB of its limit of 40.0 MiB."]
    assert [row["cgroup"] for row in report("made.pftrace")["full_cgroups"]] == ["/db"]


def test_several_dumps_are_explained_in_turn():
    for name in "abc":
        made = app()
        made.span(10, name, 0, MS)
        made.save(f"{name}.pftrace")
    Path("empty.pftrace").touch()
    text = kymo("report", "--why", "a.pftrace", "empty.pftrace", "b.pftrace", "c.pftrace",
                status=125).stdout
    assert [line[1] for line in text.splitlines() if " took " in line] == ["a", "b", "c"]
