"""Runs the examples of the README and docs/, and checks the options and links that they name."""

import ast
import os
import re
import shutil
import sqlite3
import sys
from pathlib import Path

import pytest

from harness import (BUILD, ROOT, TOOLS, WITH_TRACEFS, Trace, kymo, need_program, need_root, peer,
                     record, run)
from manual_support import FENCE, PAGES, examples

pytestmark = pytest.mark.plain

# The only commands that do not run here.
NOT_RUN = {
    r"(sudo )?(scripts|bench|tests)/": "the project's own scripts, which must at least exist",
    r"sudo (apt|tar|ln|cmake|ldconfig)\b": "test_package.py runs them, on a copy of the machine",
    r"sudo systemctl ": "needs systemd as init; test_watch_machine.py runs the unit",
    r"perf record -e intel_pt": "needs a CPU with Intel PT",
    r"ssh ": "needs a second machine",
}
NEEDS_THE_MACHINE = re.compile(r"kymo (serve|snap|status|watch (?!.*(-- |-p ))|.* (-a|--cgroup)\b)")

# Programs of others that the examples name. Each checks what kymo gave it, or is a workload.
STAND_INS = {
    "sudo": 'exec "$@"',
    "go": 'for last; do :; done; gzip -t "$last"',
    "flamegraph.pl": r"grep ';.* [0-9][0-9]*$'",
    "chromium": "exec ./server",
}

SERVER = r"""
#include <kymo.h>
#include <time.h>
#include <unistd.h>

int main(void)
{
    KYMO_SCOPE("DrawFrame");
    for (int i = 0; i < 20; i++) {
        KYMO_SCOPE("request", KYMO_INT("number", i));
        for (clock_t start = clock(); clock() - start < 2000;)
            continue;
        usleep(i == 10 ? 60000 : 3000);
    }
    kymo_trigger("done");
    return 0;
}
"""

# What the C examples leave to the reader, and a call of each.
C_CONTEXT = """
struct request { const char *path; };
#define queue_depth() 3
#define cached(table) 0
"""
C_CALLS = {"void query(": 'query("orders", 5)', "void handle(": 'handle(&(struct request){ "/" })'}


def each(found):
    return pytest.mark.parametrize("example", found, ids=lambda example: example.name)


def shell_examples(in_guest):
    """Each example, cut down to the commands for one place. The guest is slow, so it gets few."""
    for example in examples("sh"):
        lines = [line for line in example.commands
                 if not any(re.match(start, line) for start in NOT_RUN)
                 and bool(NEEDS_THE_MACHINE.search(line)) == in_guest]
        if lines:
            yield example._replace(text="\n".join(lines))


ON_HOST, IN_GUEST = list(shell_examples(False)), list(shell_examples(True))


@pytest.fixture(scope="module")
def env(module_path):
    """The environment of a user who has installed kymo."""
    prefix = module_path / "prefix"
    run("cmake", "--install", BUILD, "--prefix", prefix)
    for name, script in STAND_INS.items():
        (prefix / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (prefix / "bin" / name).chmod(0o755)
    library = next(prefix.rglob("libkymo.so")).parent
    return {"PATH": f"{prefix}/bin:{os.environ['PATH']}", "LD_LIBRARY_PATH": library,
            "PKG_CONFIG_PATH": library / "pkgconfig", "DISPLAY": "", "WAYLAND_DISPLAY": "",
            "BROWSER": ""}


def compile_c(source, name, env):
    Path(f"{name}.c").write_text(source)
    run("sh", "-c", f"cc -Wall -Werror {name}.c $(pkg-config --cflags --libs kymo) -o {name}",
        env=env)


@pytest.fixture(scope="module")
def files(module_path, env):
    """A folder with the programs and traces that the examples name."""
    need_root()
    folder = module_path / "files"
    folder.mkdir()
    compile_c(SERVER, "files/server", env)
    for name in "job", "game", "redis-server":
        shutil.copy(folder / "server", folder / name)
    (folder / "Makefile").write_text("all:\n\t./redis-server\n")
    trace = record("--", need_program("make"), cwd=folder, env=env)
    for name in "kymo", "kymo-1", "build", "dump", "old", "new":
        shutil.copy(trace.path, folder / f"{name}.pftrace")
    run(need_program("perf"), "record", "-N", "-e", "cpu-clock", "--", "./server", cwd=folder,
        env=env)
    return folder


def prepare(example, files, env, folder):
    shutil.copytree(files, folder)
    for source in examples("c", example.page):
        if "main(" in source.text:
            compile_c(source.text, folder / "server", env)
    if "dumps/" in example.text and "--dir dumps" not in example.text:
        shutil.copytree(files, folder / "dumps")
    (folder / "commands").write_text(example.text)


# An example runs as root, so it may write only to its folder. With a network of its own, it meets
# no other recorder.
CONFINE = """
    mount --bind . . && cd "$PWD" && mount -o remount,bind,ro /
    export TMPDIR=$PWD
    busybox ip link set lo up
"""

# The process that an example attaches to is one of ours.
TYPE = f"""
    mount -t tmpfs lib /var/lib
    sleep 900 &
    export PID=$!
    trap 'kill $PID' EXIT
    sed -E "s/-p (1234|PID)/-p $PID/" commands | {TOOLS}/type-commands
"""


@each(ON_HOST)
def test_shell_example(example, files, env):
    prepare(example, files, env, Path("here"))
    run(*WITH_TRACEFS, "unshare", "--net", "bash", "-euc", CONFINE + TYPE, cwd="here", env=env,
        timeout=120)


@pytest.fixture(scope="module")
def ran(guest, files, env):
    exports = "".join(f"export {name}='{value}'\n" for name, value in env.items())
    groups = {str(Path("/sys/fs/cgroup", group)) for example in IN_GUEST
              for group in re.findall(r"--cgroup ([a-z/]\S+)", example.text)}
    scripts = {"setup": f"mkdir -p {' '.join(groups)}; /sbin/modprobe -d {peer('kernel')} ext4"}
    for example in IN_GUEST:
        prepare(example, files, env, guest.folder / example.name)
        scripts[example.name] = f"{exports}cd {example.name}{TYPE}"
    results = guest.run_all(scripts, memory_mib=1024, cpus=1, timeout=900)
    results["setup"].expect(0)
    return results


@each(IN_GUEST)
def test_shell_example_in_the_guest(example, ran):
    ran[example.name].expect(0)


def test_the_projects_scripts_exist():
    named = {name for page in PAGES for name in
             re.findall(r"(?<![\w/.-])(?:scripts|tests/tools)/[a-z-]+\b(?![./])", page.read_text())}
    assert "scripts/demo" in named
    assert not {name for name in named if not (ROOT / name).exists()}


def names(trace):
    return set(trace.column("""select s.name from slice s join thread_track t on t.id = s.track_id
                               union select name from counter_track"""))


@each(examples("c"))
def test_c_example(example, env):
    source = example.text
    if "main(" not in source:
        call, = (call for start, call in C_CALLS.items() if start in source)
        source = f"{C_CONTEXT}{source}int main(void) {{ {call}; }}"
    compile_c(source, "example", env)
    trace = record("--sources", "spans", "--", "./example", env=env)
    assert names(trace) == set(
        re.findall(r'KYMO_(?:SCOPE|BEGIN|INSTANT|COUNTER)\("(.*?)"', example.text))


def test_the_quick_start_finds_what_it_promises(env):
    need_root()
    compile_c(examples("c", "quick-start")[0].text, "server", env)
    record("--", "./server", env=env)
    why = kymo("report", "trace.pftrace", "--why", "request", "--top", "100").stdout
    assert "id=70" in why and "usleep" in why


@each(examples("python"))
def test_python_example(example, env):
    ast.parse(example.text)
    if "libkymo" in example.text:
        trace = record("--sources", "spans", "--", sys.executable, "-c",
                       f"import ctypes\n{example.text}", env=env)
        assert names(trace) == set(re.findall(r'b"(.*?)"', example.text))


@each(examples("sql"))
def test_sql_example(example, files):
    if example.page == "export":
        kymo("export", "-o", "trace.db", files / "trace.pftrace")
        assert sqlite3.connect("trace.db").execute(example.text).fetchall()
    else:
        assert Trace(files / "trace.pftrace").rows(example.text)


@each(examples("console"))
def test_console_example(example, env):
    Path("config.txtpb").write_text("buffers {\n  size_mb: 64\n}\n")
    for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", example.text, re.M):
        assert run("sh", "-c", f"{command} 2>&1", env=env, status=None).stdout == shown


# Options of other programs, which the pages name without their program.
FOREIGN = set("""--attach --background-wait --clone --clone-by-name --detach --is_detached --query
                 --sample-cpu --switch-events --perf-basic-prof --component --list
                 --seconds""".split())


def test_every_option_exists():
    commands = re.findall(r"^  (\w+) +\w", kymo("--help").stdout.split("Examples:")[0], re.M)
    options = {name: set(re.findall(r"(?:^  |^      |, )(--?\w[\w-]*)",
                                    kymo(name, "--help").stdout, re.M)) for name in commands}
    anywhere = set().union(*options.values(), FOREIGN)
    unknown, checked = set(), 0
    for page in PAGES:
        for span in re.findall(r"`([^`]+)`", FENCE.sub("", page.read_text())):
            command = re.match(r"(?:sudo )?(?:kymo )?(\w*)", span)[1]
            if span.startswith("--") or command in options:
                named = re.findall(r"(?<!\S)--?[a-zA-Z][\w-]*", span.split(" -- ")[0])
                checked += len(named)
                unknown |= {(page.name, span) for name in named
                            if name not in options.get(command, anywhere)}
            elif re.match(r"(sudo )?kymo [a-z]+($| -)", span) and command != "help":
                unknown.add((page.name, span))
    assert checked > 100 and not unknown, "\n".join(map(str, sorted(unknown)))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_resolves():
    links = [(page, link) for page in PAGES
             for link in re.findall(r"\]\(([^):]+)\)", FENCE.sub("", page.read_text()))]

    def resolves(page, link):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        return target.exists() and (not anchor or anchor in anchors(target))

    assert links and not [(page.name, link) for page, link in links if not resolves(page, link)]
