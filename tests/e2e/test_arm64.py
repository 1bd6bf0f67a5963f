"""The whole project, built for arm64 and run by qemu-user."""

import re

import pytest

from harness import ROOT, WITH_TRACEFS, Trace, kymo, need_program, need_root, peer, program, run

pytestmark = [pytest.mark.package, pytest.mark.plain]

# The other tests use ptrace, /proc/self, the vDSO or memory limits, which qemu-user only imitates.
PORTABLE = """base_cpus base_page_pool_threads base_proc base_tables base_text base_units
    bpf_pairing bpf_text cli_stat_report ftrace_format ftrace_page perf_events perf_family
    perf_records perfetto_assembler procfs_stats recorder_dump_folder recorder_history
    recorder_pipeline_threads recorder_triggers sched_blocks serve_config shm_pages_threads
    spans_ticks trace_queue""".split()
# qemu-user ignores MADV_REMOVE.
BEYOND_THE_EMULATOR = {"a_discarded_page_goes_back_to_the_kernel"}


@pytest.fixture(scope="module")
def emulated(module_path):
    """Gives the command that runs one of the arm64 programs."""
    need_program("aarch64-linux-gnu-gcc")
    need_program("qemu-aarch64")
    sysroot = peer("arm64")
    # Only libkymo is optimised, which halves the time.
    run("cmake", "-S", ROOT, "-B", ".", "-GNinja", "--toolchain", ROOT / "cmake/arm64.cmake",
        f"-DCMAKE_SYSROOT={sysroot}", "-DKYMO_TESTS=ON", "-DKYMO_WERROR=ON",
        "-DCMAKE_BUILD_TYPE=None")
    run("ninja", "kymo_command", *(f"test_{name}" for name in PORTABLE), timeout=900)
    run("aarch64-linux-gnu-gcc", f"--sysroot={sysroot}", "-O2", "-Wall", "-Wextra", "-Werror",
        "-D_GNU_SOURCE", f"-I{ROOT}/include", f"-I{ROOT}/src", *ROOT.glob("src/sdk/*.c"),
        *ROOT.glob("src/shm/*.c"), ROOT / "examples/example.c", "-o", "bin/example")
    emulator = re.search("EMULATOR:STRING=(.*)", (module_path / "CMakeCache.txt").read_text())[1]
    return lambda name: [*emulator.split(";"), module_path / "bin" / name]


@pytest.mark.parametrize("name", PORTABLE)
def test_unit(emulated, name):
    need_root()
    result = run(*WITH_TRACEFS, *emulated(f"test_{name}"), status=None)
    outcomes = re.findall(r"^\[ +(OK|FAILED|SKIPPED) +\] (\w+)$",
                          result.stdout + result.stderr, re.M)
    bad = {test for outcome, test in outcomes if outcome != "OK"}
    assert outcomes and bad <= BEYOND_THE_EMULATOR and result.status == len(bad), result


def span_counts(path):
    return Trace(path).assert_healthy().rows(
        "select name, count(*) as n from slice where dur > 0 group by name order by name")


def test_recording_and_reporting(emulated):
    record = ["record", "--sources", "spans", "-o"]
    kymo(*record, "native", "--", program("kymo-example"))
    run(*emulated("kymo"), *record, "arm64", "--", *emulated("example"))
    assert span_counts("arm64") == span_counts("native") != []
    assert run(*emulated("kymo"), "report", "arm64").stdout == kymo("report", "arm64").stdout
