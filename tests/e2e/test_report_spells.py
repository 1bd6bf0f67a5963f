"""A server with no spans is explained by its longest spell between two sleeps."""

from harness import kymo
from report_support import MS, PREEMPTED, START, UNINTERRUPTIBLE, MadeTrace, explain, report


def serve(turns=30, slow_ms=40):
    """Turns of 1 ms, and one that runs, is preempted, waits for the disk and runs again."""
    made = MadeTrace()
    made.thread(100, "server")
    made.thread(200, "other")
    for turn in range(turns):
        time = (turn + 1) * 100 * MS
        made.wake(time, 0, 100)
        made.switch(time, 0, 100)
        if turn != 10:
            made.sample(time + 1, 100, "main", "get")
            made.switch(time + MS, 0, 0)
            continue
        made.switch(time + MS // 4, 0, 200, PREEMPTED)
        made.switch(time + 2 * MS // 4, 0, 100)
        made.switch(time + 3 * MS // 4, 0, 0, UNINTERRUPTIBLE)
        made.wake(time + MS, 0, 100)
        made.switch(time + MS, 0, 100)
        for ms in range(1, slow_ms):
            made.sample(time + ms * MS + 1, 100, "main", "keys")
        made.switch(time + slow_ms * MS, 0, 0)
    return made


def test_the_longest_spell_is_named_and_explained():
    path = serve().save()
    held_up = report(path)["held_up"]
    assert (held_up["tid"], held_up["spells"]) == (
        100, {"count": 30, "total_ns": 69 * MS, "max_ns": 40 * MS, "max_at_ns": START + 1100 * MS})
    assert "without a sleep: server (pid 100), 40.0 ms from " in kymo("report", path).stdout
    account, cause = explain(path)
    assert (account["kind"], account["duration_ns"]) == ("thread", 40 * MS)
    assert (cause["part"], cause["stack"]) == ("running", ["keys", "main"])


def test_a_spell_must_stand_out_among_many():
    assert "held_up" not in report(serve(turns=19).save())
    assert "held_up" not in report(serve(slow_ms=9).save())


def test_a_longer_wait_for_a_lock_comes_first():
    made = serve()
    made.wait(100, 3001 * MS, 3100 * MS, stack="pthread_mutex_lock\nmain")
    assert explain(made.save())[0]["kind"] == "process"


def test_a_process_is_shown_with_its_first_file():
    made = serve()
    made.add(0, (2, [(1, [(1, 100), (2, 1), (3, "server"), (3, "-Iv1.x"), (3, "12.2"),
                          (3, "/a.b/c"), (3, "../src/table.cc"), (3, "table.o")])]))
    assert "server (pid 100): table.cc\n" in kymo("report", made.save()).stdout


def test_inherited_pages_are_not_growth():
    made = serve()
    file, anonymous, rss_stat = 0, 1, 313
    made.switch(3002 * MS, 0, 100)
    for time, member, size in (1, file, 1), (2, anonymous, 146), (3, anonymous, 150):
        made.kernel(3002 * MS + time, 0, rss_stat, [(1, member), (2, size << 20), (3, 1)])
    grower, = report(made.save())["memory_growth"]
    assert (grower["first_bytes"], grower["peak_bytes"]) == (147 << 20, 151 << 20)
