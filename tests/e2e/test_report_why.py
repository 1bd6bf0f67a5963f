"""`kymo report --why` names planted causes first, and its parts add up exactly."""

from pathlib import Path

import pytest
from harness import Trace, kymo, need, need_program, need_root, program, record, run
from report_support import (MS, PREEMPTED, START, UNINTERRUPTIBLE, MadeTrace, assert_adds_up,
                            explain, random_trace, report, states_by_sql)


def planted(cause):
    need_root()
    trace = record("--", program("report-causes"), cause)
    account, first = explain(trace.path)
    assert (account["name"], account["arguments"]) == ("request", "id=10")
    return account, first


def test_a_lock_holder():
    _, cause = planted("lock")
    assert (cause["part"], cause["waker"]["name"]) == ("blocked", "holder")
    assert "update_table" in cause["stack"] and "hold_lock" in cause["waker_stack"]
    assert cause["meanwhile"]["inner_span"] == "rebuild"
    running = [c for c in cause["meanwhile"]["causes"] if c["part"] == "running"]
    assert running[0]["stack"][0] == "rebuild_index"


def test_a_cpu_hog():
    _, cause = planted("hog")
    assert (cause["part"], cause["behind"]["name"]) == ("runnable", "hog")


def test_a_hot_function():
    _, cause = planted("hot")
    assert (cause["part"], cause["stack"][0]) == ("running", "hot_function")
    assert "Main cause: for" in (text := kymo("report", "trace.pftrace", "--why").stdout)
    assert "running hot_function < " in text


def test_a_disk_sync():
    need(run("stat", "-f", "-c", "%T", ".").stdout.strip() != "tmpfs", "a folder on a disk")
    _, cause = planted("sync")
    assert cause["part"] == "io" and "sync_journal" in cause["stack"]


@pytest.fixture(scope="module")
def ran(guest, tmp_path_factory):
    cached = tmp_path_factory.mktemp("cached") / "file"
    cached.write_bytes(bytes(32 << 20))
    return guest.run_all({
        # The workload is born in the cgroup, so that no poll of it can come before its move.
        "quota": """
            echo +cpu +memory >/sys/fs/cgroup/cgroup.subtree_control
            mkdir /sys/fs/cgroup/capped
            echo "10000 100000" >/sys/fs/cgroup/capped/cpu.max
            kymo record -F 99 -o quota.pftrace -- \
                sh -c 'echo $$ >/sys/fs/cgroup/capped/cgroup.procs; report-causes quota; true'""",
        "oom": """
            mkdir /sys/fs/cgroup/small
            echo 32M >/sys/fs/cgroup/small/memory.max
            kymo watch --dir dumps --memory 8M --after 0 --on oom -F 19 -- \
                sh -c 'echo $$ >/sys/fs/cgroup/small/cgroup.procs; exec tail /dev/zero'""",
        # At real-time priority on kswapd's CPU, the workload has to reclaim for itself.
        "reclaim": f"""
            echo -1 >/proc/sys/kernel/sched_rt_runtime_us
            taskset -p 2 $(grep -l ^kswapd0 /proc/*/comm | cut -d/ -f3)
            taskset 1 kymo record -F 19 -o reclaim.pftrace -- \
                taskset 2 report-causes memory {cached}""",
    }, memory_mib=256)


def test_a_cpu_quota(guest, ran):
    ran["quota"].expect(0)
    account, cause = explain(guest.folder / "quota.pftrace", "request")
    assert account["arguments"] == "id=10"
    assert (cause["part"], cause["cgroup"]) == ("runnable", "/capped")


def test_direct_reclaim(guest, ran):
    ran["reclaim"].expect(0)
    _, cause = explain(guest.folder / "reclaim.pftrace", "request")
    assert (cause["part"], cause["kind"]) == ("reclaim", "direct reclaim")


def test_a_real_oom_dump(guest, ran):
    ran["oom"].expect(137)
    dump, = (guest.folder / "dumps").glob("*.pftrace")
    answer = report(dump, "--why")
    grower = answer["memory_growth"][0]
    assert grower["process"] == "tail" and grower["peak_bytes"] > 24 << 20
    assert answer["reclaim_stalls"][0]["process"] == "tail"
    assert answer["explained"][0]["parts_ns"]["reclaim"] > 0


def test_the_slow_step_of_a_build():
    need_root()
    Path("Makefile").write_text(f"all:\n\tsleep 0.01\n\t{program('report-causes')} hot\n\ttrue\n")
    trace = record("--", need_program("make"), "-s")
    account, cause = explain(trace.path, "make")
    assert (account["kind"], cause["waker"]["process"]) == ("process", "report-causes")
    assert f"which is: {program('report-causes')} hot" in kymo(
        "report", "--why", "make", trace.path).stdout


@pytest.mark.parametrize("seed", range(3))
def test_parts_equal_the_engines_thread_states(seed):
    trace = Trace(random_trace(seed).save())
    for arguments in (["plan"], ["--thread", "103", "--from", "0.5s", "--to", "1.5s"]):
        answer = report(trace.path, "--why", *arguments)
        assert answer["explained"]
        for account in answer["explained"]:
            assert_adds_up(account)
            begin, parts = account["begin_ns"], account["parts_ns"]
            states = states_by_sql(trace, begin, begin + account["duration_ns"], by="tid")
            ns = {state: states.get((account["thread"]["tid"], state), [0])[0]
                  for state in ("Running", "R", "S", "D")}
            assert (parts["running"], parts["runnable"], parts["blocked"] + parts["io"]) == (
                ns["Running"], ns["R"], ns["S"] + ns["D"])


def chain_of_three():
    """One span waits 50 ms for `middle`, which waits for `disk`, which waits for an interrupt."""
    made = MadeTrace()
    for tid, name in [(10, "front"), (11, "middle"), (12, "disk")]:
        made.thread(tid, name)
    made.switch(0, 0, 10)
    for i in range(5):
        made.span(10, "request", i * MS, (i + 1) * MS)
    made.event(10 * MS, 10, 1, "request")
    made.switch(11 * MS, 0, 11)
    made.switch(12 * MS, 0, 12)
    made.switch(13 * MS, 0, 0, UNINTERRUPTIBLE)
    made.wake(53 * MS, 0, 12)
    made.switch(54 * MS, 0, 12)
    made.wake(58 * MS, 0, 11)
    made.switch(59 * MS, 0, 11)
    made.wake(61 * MS, 0, 10)
    made.switch(63 * MS, 0, 10, PREEMPTED)
    made.event(64 * MS, 10, 2)
    return made


def test_the_chain_of_wakers_beside_a_typical_instance():
    made = chain_of_three()
    made.wait(10, 11 * MS, 61 * MS, stack="__x64_sys_read [k]\n__libc_read\nask\nmain")
    answer = report(made.save(), "--why")
    account = answer["explained"][0]
    assert account["parts_ns"] == {"running": 2 * MS, "runnable": 2 * MS, "blocked": 50 * MS,
                                   "io": 0, "reclaim": 0, "unknown": 0}
    assert answer["typical"]["parts_ns"]["running"] == answer["typical"]["duration_ns"] == MS
    lines = kymo("report", "made.pftrace", "--why").stdout.splitlines()
    assert lines[4:7] == [
        "Main cause: for 50.0 ms (93%) it was blocked in read < ask < main, "
        "until woken by middle (pid 11).",
        "  For 46.0 ms of that, middle (pid 11) was blocked, until woken by disk (pid 12).",
        "  For 40.0 ms of that, disk (pid 12) was waiting for I/O."]


def test_a_wakers_flat_profile_still_shows_as_running():
    made = MadeTrace()
    made.thread(10, "make")
    made.thread(11, "compiler")
    made.switch(0, 0, 10)
    made.switch(MS, 0, 11)
    for i in range(100):
        made.sample((2 + i) * MS - 1, 11, f"pass{i}")
    made.wake(101 * MS, 0, 10)
    made.switch(101 * MS, 0, 10)
    made.span(10, "build", 0, 102 * MS)
    lines = kymo("report", made.save(), "--why").stdout.splitlines()
    assert "100 ms running, in smaller pieces" in [" ".join(line.split()) for line in lines]


@pytest.mark.parametrize("kernel, part", [
    ("io_schedule", "io"), ("__x64_sys_fdatasync", "io"), ("rwsem_down_write_slowpath", "blocked"),
    ("try_to_free_pages", "reclaim")])
def test_the_kernels_frames_tell_what_a_wait_is_for(kernel, part):
    made = MadeTrace()
    made.thread(10, "app")
    made.span(10, "request", 0, 9 * MS)
    for begin, inner in [(0, "one_way"), (4 * MS, "another")]:
        made.wait(10, begin, begin + 4 * MS, stack=f"{inner} [k]\n{kernel} [k]\ncommit")
    _, cause = explain(made.save())
    assert (cause["part"], cause["ns"], cause["count"]) == (part, 8 * MS, 2)
    assert len(report("made.pftrace")["waits"]) == 1


def test_a_stop_is_not_followed_like_a_wait():
    made = chain_of_three()
    made.event(70 * MS, 11, 1, "job")
    made.switch(70 * MS, 0, 11)
    made.switch(71 * MS, 0, 10, 0x04)
    made.wake(99 * MS, 0, 11)
    answer = report(made.save(), "--why", "job")
    cause = answer["explained"][0]["causes"][0]
    assert cause["text"] == "stopped by a signal or a debugger, until continued by front (pid 10)"
    assert "meanwhile" not in cause and not answer["lacks"]


@pytest.mark.parametrize("samples, causes", [
    (26, [("running unsampled", 474 * MS), ("running compute", 26 * MS)]),
    (400, [("running compute", 500 * MS)])])
def test_a_few_samples_do_not_stand_for_much_time(samples, causes):
    made = MadeTrace()
    made.thread(10, "app")
    made.switch(0, 0, 10)
    made.span(10, "request", 0, 500 * MS)
    for i in range(samples):
        made.sample(i * MS, 10, "compute")
    account, _ = explain(made.save())
    assert [(cause["text"].split(",")[0], cause["ns"]) for cause in account["causes"]] == causes
    assert ("Samples stand for 26.0 ms of the target's 500 ms on a CPU."
            in report("made.pftrace")["notices"]) == (samples == 26)


@pytest.mark.parametrize("trigger, part", [("memory", "reclaim"), ("snap", "io")])
def test_a_wait_after_reclaim(trigger, part):
    made = chain_of_three()
    made.span(made.track("Memory stalls", 12), "cgroup reclaim", 12 * MS, 13 * MS - 9,
              "kymo.reclaim")
    made.note(60 * MS, "trigger", name=trigger)
    account, _ = explain(made.save(), "--thread", "disk", "--from", "12ms", "--to", "53ms")
    assert (account["causes"][0]["part"], account["causes"][0]["ns"]) == (part, 40 * MS)


def test_what_is_usual_is_not_the_cause():
    made = MadeTrace()
    made.thread(10, "app")
    made.switch(0, 0, 10)
    for i in range(4):
        made.span(10, "request", 100 * i * MS, (100 * i + 60) * MS)
    made.span(10, "request", 400 * MS, 480 * MS)
    made.switch(410 * MS, 0, 0, UNINTERRUPTIBLE)
    made.switch(430 * MS, 0, 10)
    assert explain(made.save())[1]["part"] == "io"


@pytest.mark.parametrize("trigger, expected", [
    ({"name": "slow", "subject": "request", "tid": 10}, ("span", "request", 54 * MS)),
    ({"name": "blocked", "tid": 11}, ("thread", "middle", 46 * MS)),
    ({"name": "crash", "pid": 12}, ("thread", "disk", 40 * MS)),
], ids=["slow", "blocked", "crash"])
def test_with_no_name_it_explains_the_trigger(trigger, expected):
    made = chain_of_three()
    made.note(40 * MS, "trigger", **trigger)
    account, _ = explain(made.save())
    assert (account["kind"], account["name"], account["duration_ns"]) == expected


def test_a_process_with_no_spans_over_a_range_of_time():
    account, cause = explain(chain_of_three().save(), "--process", "disk", "--from", "20ms",
                             "--to", "55ms")
    assert (account["duration_ns"], cause["part"], cause["ns"]) == (35 * MS, "io", 33 * MS)


def test_a_quota_takes_only_the_time_that_it_throttled():
    made = MadeTrace()
    made.thread(10, "app")
    made.thread(11, "other")
    made.note(0, "cgroup", track=10, path="/capped")
    throttled = made.track("cgroup.cpu.throttled_ns", made.track("/capped"), counter=True)
    made.count(0, throttled, 7)
    made.count(100 * MS, throttled, 7 + 60 * MS)
    for time, tid in [(0, 10), (5, 11), (9, 10), (20, 0), (80, 10)]:
        made.switch(time * MS, 0, tid, PREEMPTED)
    made.span(10, "request", MS, 90 * MS)
    account, _ = explain(made.save())
    assert [(cause["text"], cause["ns"]) for cause in account["causes"][:2]] == [
        ("held back by the CPU quota of cgroup /capped", 60 * MS),
        ("queued for a CPU behind other (pid 11)", 4 * MS)]


def test_a_memory_dump_says_who_grew_and_who_stalled():
    made = chain_of_three()
    for i in range(2000):
        made.memory(i * 1000, 11, 1024 + i * 100 + 10**6 * (i == 1234))
        made.memory(i * 1000, 12, 500_000)
    made.span(made.track("Memory stalls", 12), "direct reclaim", 12 * MS, 55 * MS, "kymo.reclaim")
    made.note(60 * MS, "trigger", name="memory")
    made.note(0, "30 min 0 s ago", age_s=1800)
    for time, mib in [(0, 100), (60 * MS, 488)]:
        made.count(time, made.track("last hour: RSS of disk (pid 12)", counter=True), mib << 20)
    answer = report(made.save(), "--why")
    assert [(row["process"], row["first_bytes"], row["peak_bytes"])
            for row in answer["memory_growth"]] == [("middle", 1 << 20, 1_124_424 * 1024)]
    assert answer["reclaim_stalls"][0]["process"] == "disk"
    assert answer["explained"][0]["causes"][0]["kind"] == "direct reclaim"
    text = kymo("report", "made.pftrace", "--why").stdout
    assert "middle (pid 11) grew most" in text
    assert "In the last 30.0 minutes, disk (pid 12) grew from 100 MiB to 488 MiB" in text


def test_a_hang_shows_the_other_blocked_threads():
    made = MadeTrace()
    made.thread(10, "app")
    made.thread(11, "right", pid=10)
    made.span(10, "request", 0, None, **{"kymo.began_ns": START - 5000 * MS})
    made.wait(10, MS, None, stack="pthread_mutex_lock\ntake_a")
    made.wait(11, MS, None, stack="pthread_mutex_lock\ntake_b")
    made.note(90 * MS, "trigger", name="snap")
    text = kymo("report", made.save(), "--why").stdout
    assert "still open after 90.0 ms" in text and "5.00 s before the trace" in text
    assert "take_a, with no wake-up in the trace" in text
    assert "right (tid 11) of app still in pthread_mutex_lock < take_b" in text


def test_it_says_what_the_trace_lacks():
    made = MadeTrace()
    made.thread(10, "app")
    made.note(0, "recording")
    assert "no trigger, spans or target" in kymo("report", made.save(), "--why").stdout
    made.span(made.track("async"), "job", 0, MS)
    assert "no one thread" in kymo("report", made.save(), "--why", "job").stdout
    made.span(10, "request", 0, MS)
    assert "no scheduling" in kymo("report", made.save(), "--why").stdout
    assert "no stacks of waits" in kymo("report", chain_of_three().save(), "--why").stdout
    assert "no stack samples" in kymo("report", "made.pftrace", "--why", "--to", "4ms").stdout
