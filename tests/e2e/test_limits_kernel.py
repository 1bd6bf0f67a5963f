"""The limits on scheduling, kernel events, samples and waits, passed under a memory cap."""

import mmap
import os
import re
import sys
from pathlib import Path

import pytest

from bpf_support import PRELUDE, need_bpf
from harness import WITH_TRACEFS, need_program, need_root, program, record, run, start, wait_until
from limits_support import cap, cap_running, loop_held, numbered, recorded, wait_until_idle
from perf_support import WORKLOAD, Recording, Workload, frozen, samples
from test_stacks import EACH_CALL, ONE_CPU
from test_waits import waits_of


def test_a_long_cpp_name_is_demangled():
    names = numbered("Argument{:03}", 200)
    Path("long.cc").write_text(
        "".join(f"struct {name};" for name in names) + "template <class...> void spin() {"
        "for (volatile int i = 0; i < 100000000;) i = i + 1; }"
        f"int main() {{ spin<{', '.join(names)}>(); }}")
    run(need_program("c++"), "long.cc", "-o", "long")
    assert any(sample.stack.endswith(f";main;spin<{', '.join(names)}>;")
               for sample in samples(record("--sources=stacks", "--", "./long")))


def test_a_stack_of_many_frames():
    Path("deep.c").write_text("""int left = 1500;
        void descend(void) { if (left--) descend(); for (int i = 0; i < 1e8 * (left == -1); i++);
                             left--; }
        int main(void) { descend(); }""")
    run(need_program("cc"), "deep.c", "-o", "deep")
    found = samples(recorded("--sources=stacks", "--stack-size=64K", "-F", 99, "--", "./deep"))
    assert ";[cut];" + "descend;" * 1023 in {sample.stack for sample in found}


def perf_rings(process):
    found = re.findall(r"^(\w+)-(\w+) .*perf_event", Path(f"/proc/{process.pid}/maps").read_text(),
                       re.M)
    return [int(end, 16) - int(begin, 16) - mmap.PAGESIZE for begin, end in found]


@pytest.mark.parametrize("source, options, limit", [
    ("procs", ["--procs-feed=perf"], 2 << 20),
    ("stacks", ["-F", 1, "--stack-size=1K"], 4 << 20),
    ("sched", ["--sched-backend=perf"], 8 << 20)], ids=["processes", "mappings", "switches"])
def test_a_perf_ring_grows_as_far_as_its_limit(source, options, limit):
    need_root()
    recording = Recording(*options, "--", *ONE_CPU, WORKLOAD, sources=source)
    cap_running(recording.process)

    def overflow():
        with frozen(recording.process):
            recording.do(f"rename={max(perf_rings(recording.process)) // 32}")
        recording.do("rename=1")  # brings word of the loss
        wait_until_idle(recording.process)
        return max(perf_rings(recording.process))

    wait_until(lambda: overflow() >= limit, "the ring to grow")
    assert [overflow(), overflow()] == [limit, limit]
    recording.finish()


@pytest.mark.parametrize("command, limit", [
    (["record", "-o", "trace"], 64 << 20),
    (["watch", "--dir=dumps"], min(64, 4 * os.cpu_count()) << 20)], ids=["record", "watch"])
def test_samples_that_wait_to_be_unwound(command, limit):
    need_root()
    # Right above the stack, the environment makes every sample the largest that there is.
    workload = Workload(*WITH_TRACEFS, *cap(1024), program("kymo"), *command, "--sources=stacks",
                        *EACH_CALL, "--stack-size=64K", "--", "env", f"FILL={'n' * 70_000}",
                        "setarch", "-R", *ONE_CPU, WORKLOAD)
    fits, burst = limit // 65528 + 1, max(perf_rings(workload.process)) // 65536 // 2
    bursts = fits // burst + 8
    with loop_held(workload.process):
        for _ in range(bursts):
            workload.do(f"call={burst}")
            wait_until_idle(workload.process)
    events, lost = workload.finish().summary["stacks"]
    assert events + lost == bursts * burst and fits <= events < fits + burst


@pytest.mark.plain
def test_bpf_events_that_wait_to_be_packed():
    """Other programs' events count too, and can only add to the loss."""
    need_root()
    need_bpf()
    workload = Workload(*cap(1024), program("kymo"), "watch", "--dir=dumps", "--sources=sched",
                        "--sched-backend=bpf", "--", *ONE_CPU, WORKLOAD)
    fits, ring = (24 << 20) // 32, (2 << 20) // 32
    with loop_held(workload.process):
        for _ in range(100):
            workload.do("rally=5000")  # a round has two events or more
            wait_until_idle(workload.process)
    events, lost = workload.finish().summary["sched"]
    assert events > fits / 2 and lost >= 2 * 100 * 5000 - fits - ring


@pytest.mark.plain
def test_ftrace_pages_that_wait_to_be_reduced():
    need_root()
    # From another CPU, kymo would also take pages that are still being written.
    workload = Workload(*WITH_TRACEFS, *cap(1024), *ONE_CPU, program("kymo"), "watch",
                        "--dir=dumps", "--sources=procs", "-e", "sys_enter_getppid", "--", WORKLOAD)
    fits, in_kernel = (64 << 20) // 20, (8 << 20) // 20  # an event of this kind takes 20 bytes
    with loop_held(workload.process):
        for _ in range(45):
            workload.do("call=100000")
            wait_until_idle(workload.process)
    events, lost = workload.finish().summary["events"]
    assert events + lost == 45 * 100_000 and 0.9 * fits < events < fits + in_kernel


@pytest.mark.parametrize("more, is_noted", [(0, False), (2, True)])
def test_descriptors_for_the_threads_of_a_process(more, is_noted):
    need_root()
    threads = 64
    process = start(sys.executable, "-c", f"""if 1:
        import threading
        for _ in range({threads + more - 1}):
            threading.Thread(target=threading.Event().wait).start()
        print("ready", flush=True)""")
    process.wait_for("ready")
    said = run(*cap(1024), "prlimit", f"--nofile={4 * threads * os.cpu_count()}", program("kymo"),
               "record", "--sources=stacks", "-d", "0.01", "-p", process.pid).stderr
    assert ("leave out some threads, for want of descriptors" in said) == is_noted


def napping():
    need_root()
    need_bpf()
    recording = Recording("--min-wait=0", "--", *ONE_CPU, program("limits-naps"), sources="waits")
    cap_running(recording.process)
    return recording


def naps(recording):
    recording.finish()
    return [wait for wait in waits_of("trace")[1] if "nanosleep" in str(wait.stack.kernel)]


@pytest.mark.parametrize("kib, root", [(30, "_start"), (32, "[cut]")])
def test_a_deep_wait(kib, root):
    recording = napping()
    recording.do(f"20 {kib}")
    assert {wait.stack.user[-1] for wait in naps(recording) if wait.stack.user} == {root}


def assert_stacks_end_at(size, recording):
    """Each copy takes a little over 32 KiB. The waits that follow those that fit are kept."""
    has_stack = ["nap_below" in wait.stack.user for wait in naps(recording)]
    assert size / (36 << 10) < sum(has_stack) <= size / (32 << 10) + 2
    assert len(has_stack) > 500 and not any(has_stack[-100:])


def test_waits_in_the_kernels_buffer():
    recording = napping()
    with frozen(recording.process):
        recording.do("600 32")
    assert_stacks_end_at(3 << 20, recording)


def test_waits_that_wait_to_be_unwound():
    recording = napping()
    with loop_held(recording.process):
        for _ in range(30):
            recording.do("20 32")
            wait_until_idle(recording.process)
    assert_stacks_end_at((8 + 3) << 20, recording)


def test_waits_far_below_a_cgroup(guest):
    need_bpf()
    guest.run(PRELUDE + """
        echo +pids >/sys/fs/cgroup/cgroup.subtree_control
        last=/sys/fs/cgroup/chosen$(printf '/a%.0s' $(seq 31))
        mkdir -p $last/a
        kymo record --sources waits -o trace --cgroup /sys/fs/cgroup/chosen &
        until_recording
        sh -c "echo 0 >$last/cgroup.procs; exec waits-scenes sleep" >within
        sh -c "echo 0 >$last/a/cgroup.procs; exec waits-scenes sleep" >beyond
        kill -INT $!; wait $!""")
    within = int((guest.folder / "within").read_text().split()[1])
    assert {wait.pid for wait in waits_of(guest.folder / "trace")[1]} == {within}
