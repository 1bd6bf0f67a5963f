"""Stacks of programs that were not written for these tests."""

import platform
from pathlib import Path

import pytest

from harness import (ROOT, Trace, need, need_program, need_root, program, record, run, start,
                     wait_until)
from perf_support import assert_share, attach, count, samples

pytestmark = pytest.mark.plain

FIBONACCI = """
function fibonacci(n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }
while (process.cpuUsage().user < 600000) fibonacci(25);
console.log(process.pid);
"""

# Each goroutine outgrows its first stack, which the runtime then copies while on its own.
GOROUTINES = """
package main

func descend(depth int) int {
    var room [64]int
    room[depth] = depth
    if depth == 0 {
        return 0
    }
    return descend(depth-1) + room[3]
}

func main() {
    done := make(chan int)
    for i := 0; i < 80000; i++ {
        go func() { done <- descend(40) }()
        <-done
    }
}
"""


# As Go's own hashes and ciphers do, this takes rbp for a register like any other.
GO_ASSEMBLY = """
TEXT ·count(SB), 0, $64-0
    MOVQ $100000, BP
again:
    DECQ BP
    JNE again
    RET
"""


def sample(*command):
    return record("--sources", "stacks", "--", *command)


def test_gcc():
    Path("maps.cc").write_text("#include <map>\n#include <string>\n"
                               "int f(std::map<std::string, int> &m) { return m[\"a\"]; }\n")
    trace = sample(need_program("g++"), "-O2", "-c", "maps.cc")
    found = [sample for sample in samples(trace) if sample.thread == "cc1plus"]
    assert_share(found, ";main;toplev::main", 0.9)
    assert count(found, ";c_parse_file") > 0


@pytest.mark.parametrize("options, root", [
    (None, ";start_thread;"),
    (["-static"], ";__clone;start;"),
    ([], ";?;?;"),
    (["-fno-omit-frame-pointer"], ";?;?;"),
], ids=["glibc", "static musl", "stripped musl", "stripped musl under frame pointers"])
def test_a_thread_is_unwound_through_the_c_library(options, root):
    built = program("perf-library-calls")
    if options is not None:
        need(platform.machine() == "x86_64", "musl is unwound on x86-64 only")
        built = "./musl"
        run(need_program("musl-gcc"), "-O2", *options, "-o", built,
            ROOT / "tests/programs/perf/library_calls.c")
    found = [sample for sample in samples(sample(built)) if sample.tid != sample.pid]
    whole = [sample for sample in found if not sample.stack.startswith(";[")]
    assert_share(whole, f"{root}work;sort_and_print;", 0.85, at_least=0.85 * len(found))
    assert len(found) > 200


@pytest.mark.parametrize("options", ["", "-w"], ids=["with DWARF", "without"])
def test_go_is_followed_from_the_runtimes_stack_to_the_goroutines(options):
    need(platform.machine() == "x86_64", "Go's changes of stack are followed on x86-64 only")
    Path("main.go").write_text(GOROUTINES)
    run(need_program("go"), "build", f"-ldflags={options}", "main.go", env={"HOME": Path.cwd()})
    found = samples(sample("./main"))
    assert count(found, ";[unwind failed];") + count(found, ";[cut];") < 0.05 * len(found)
    assert_share([sample for sample in found if ";runtime.copystack;" in sample.stack],
                 ";runtime.goexit.abi0;main.main.func1;", 0.9)


def test_go_is_followed_out_of_assembly_that_takes_the_frame_pointer():
    need(platform.machine() == "x86_64", "the assembly is x86-64's")
    Path("go.mod").write_text("module main\n")
    Path("count.s").write_text(GO_ASSEMBLY)
    Path("main.go").write_text(
        "package main\nfunc count()\nfunc main() { for i := 0; i < 10000; i++ { count() } }\n")
    run(need_program("go"), "build", env={"HOME": Path.cwd()})
    assert_share([sample for sample in samples(sample("./main")) if ";main.count" in sample.stack],
                 ";runtime.goexit.abi0;runtime.main;main.main;main.count", 0.99)


def test_python_says_which_option_it_lacks():
    trace = sample("/usr/bin/python3", "-c",
                   "import time\nwhile time.process_time() < 0.3: sum(range(10000))")
    assert_share(samples(trace), ";Py_BytesMain;", 0.9)
    assert count(samples(trace), ";_PyEval_EvalFrameDefault;") > 100
    assert "-X perf" in trace.result.stderr


def test_node_names_javascript_or_says_which_option_it_lacks():
    node = need_program("node")
    assert "--perf-basic-prof" in sample(node, "-e", FIBONACCI).result.stderr

    trace = sample(node, "--perf-basic-prof", "-e", FIBONACCI)
    Path(f"/tmp/perf-{int(trace.result.stdout)}.map").unlink()
    found = [sample for sample in samples(trace) if "fibonacci" in sample.stack]
    assert_share(found, ";node::Start", 0.95, at_least=100)
    assert "--perf-basic-prof" not in trace.result.stderr


def test_node_in_a_container_with_its_own_pids_and_tmp():
    need_root()
    trace = sample("unshare", "--pid", "--fork", "--mount-proc", "sh", "-c",
                   'mount -t tmpfs none /tmp && cd /tmp && exec "$@"', "-", need_program("node"),
                   "--perf-basic-prof", "-e", FIBONACCI)
    assert trace.result.stdout == "1\n"
    assert count(samples(trace), "fibonacci") > 100


def test_a_running_redis():
    socket = Path("redis.sock")
    server = start(need_program("redis-server"), "--port", 0, "--unixsocket", socket, "--save", "")
    wait_until(socket.exists, "redis to listen")
    recorder = attach(program("kymo"), "record", "--sources", "stacks", "-o", "trace", "-p",
                      server.pid)
    run(need_program("redis-benchmark"), "-s", socket, "-t", "set", "-n", 200000, "-P", 16, "-q")
    found = samples(Trace("trace", recorder.stop(status=0)).assert_healthy())
    assert_share([sample for sample in found if sample.tid == server.pid], ";main;aeMain;", 0.97)
    assert count(found, ";processCommand;") > 0
