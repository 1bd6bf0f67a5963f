"""Root's kymo among what another user left: links and files where it writes, FIFOs and devices
where it reads, and sockets named like a recorder's."""

import os
import platform
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from export_support import hostile_trace, private_network
from harness import Trace, kymo, need, need_root, program, record, run, start
from perf_support import MAIN_TO_SPIN, WORKLOAD, samples
from test_import import DWARF, imported, perf_record
from test_record import SPANS, count, puppet
from test_watch import Watch

WRITERS = {
    "record": ("record", *SPANS, "-o", "{}", "true"),
    "record a config": ("record", "-c", "config", "-o", "{}", "true"),
    "import": ("import", "config", "-o", "{}"),
    "page": ("report", "hostile.pftrace", "--html", "{}"),
    **{format: ("export", "hostile.pftrace", "-f", format, "-o", "{}")
       for format in ("pprof", "folded", "json", "sqlite", "perfetto")},
}


@pytest.fixture(autouse=True)
def _as_root():
    need_root()


def write(writer, path, status=125):
    hostile_trace()
    Path("config").write_text("buffers { size_kb: 1024 }")
    return kymo(*(word.format(path) for word in WRITERS[writer]), status=status, timeout=20).stderr


@pytest.fixture
def victim():
    """A folder of root's with an empty file, which must stay as they are."""
    folder = Path("victim").resolve()
    folder.mkdir()
    (folder / "file").touch()
    before = (folder / "file").stat()
    yield folder
    assert os.listdir(folder) == ["file"] and (folder / "file").stat() == before


@pytest.mark.parametrize("writer", WRITERS)
def test_no_output_follows_a_link(nobody, victim, writer):
    for name, target in ("file", "file"), ("dangling", "new"), ("folder", "."):
        nobody.run("ln", "-s", victim / target, name)
    os.symlink(nobody.folder / "file", "own link to theirs")
    os.symlink(nobody.folder / "folder/new", "own link through theirs")
    for path in (nobody.folder / "file", nobody.folder / "dangling", nobody.folder / "folder/new",
                 "own link to theirs", "own link through theirs"):
        assert "another user's symbolic link" in write(writer, path)


def test_the_links_of_root_are_followed():
    Path("real/deep").mkdir(parents=True)
    os.symlink("real/deep", "relative")
    os.symlink(Path("relative/..").absolute(), "absolute")
    os.symlink("loop", "loop")
    write("record", "absolute/trace", status=0)
    assert Path("real/trace").stat().st_size
    assert "Too many levels" in write("record", "loop/trace")


@pytest.mark.parametrize("writer", WRITERS)
def test_no_output_goes_to_a_fifo_or_file_of_another_user(nobody, writer):
    nobody.run("mkfifo", "fifo")
    nobody.run("touch", "file")
    said = write(writer, nobody.folder / "fifo")
    assert "another user's" in said or "needs a regular file" in said
    with open(nobody.folder / "file", "rb") as held_open:
        write(writer, nobody.folder / "file", status=None)
        assert not held_open.read()


@pytest.mark.parametrize("plant", [("mkfifo",), ("touch",), ("ln", "-s", "/dev/null")])
def test_a_database_takes_no_journal_of_another_user(nobody, plant):
    write("sqlite", nobody.folder / "db", status=0)
    nobody.run(*plant, "db-journal")
    assert "db-journal exists and is another user's" in write("sqlite", nobody.folder / "db")


def test_default_names_and_parts_pass_over_links(nobody, victim):
    for name in "trace.pftrace", "trace.0002.pftrace", "named.0002.pftrace":
        nobody.run("ln", "-s", victim / "new", name)
    parts = ("record", *SPANS, "--rotate=250ms")
    kymo("record", *SPANS, "true", cwd=nobody.folder)
    kymo(*parts, "true", cwd=nobody.folder)
    assert {"trace-2.pftrace", "trace-2.0001.pftrace"} <= set(os.listdir(nobody.folder))
    recorder = start(program("kymo"), *parts, "-o", nobody.folder / "named.pftrace", "sleep", 600)
    recorder.wait_for("another user's symbolic link")


def test_a_folder_of_dumps_may_hold_anything(nobody, victim):
    nobody.run("mkdir", "dumps")
    watch = Watch("--dir", nobody.folder / "dumps", "--max-disk=1")
    planted = {".kymo.partial": ("ln", "-s", victim / "file"),
               "kymo-20200101T000000.000Z-app.pftrace": ("ln", "-s", victim / "file"),
               "kymo-20200101T000000.001Z-app.pftrace": ("mkfifo",)}
    for name, plant in planted.items():
        nobody.run(*plant, f"dumps/{name}")
    watch.order("spans=5")
    assert count(watch.snap()) == 5 and len(os.listdir(nobody.folder / "dumps")) == 3

    nobody.run("mv", "dumps", "moved")
    nobody.run("ln", "-s", victim, "dumps")
    assert "another user's symbolic link" in watch.ask("snap", status=125).stderr
    os.symlink(nobody.folder / "dumps", "own")
    assert "another user's symbolic link" in kymo("watch", "--dir=own", "true", status=125).stderr


def fifo(path):
    os.mkfifo(path)


def endless_device(path):
    os.mknod(path, stat.S_IFCHR | 0o666, os.stat("/dev/zero").st_rdev)


def link_to_a_device(path):
    os.symlink("/dev/zero", path)


def replace(path, kind):
    Path(path).unlink(missing_ok=True)
    kind(path)


odd_files = pytest.mark.parametrize("kind", [fifo, endless_device, link_to_a_device])


def has_names(trace):
    found = samples(trace)
    assert found
    return any(MAIN_TO_SPIN in sample.stack for sample in found)


@odd_files
def test_in_place_of_a_running_program(kind):
    workload = start(shutil.copy(WORKLOAD, "./copy"), stdin=subprocess.PIPE)
    workload.send("spin=1\nspin=60000\n")
    workload.wait_for("done 1")
    replace("copy", kind)
    assert has_names(record("--sources=stacks", "-d", "500ms", "-p", workload.pid))


@odd_files
def test_in_place_of_a_debug_file(kind):
    run("objcopy", "--only-keep-debug", WORKLOAD, "copy.debug")
    run("objcopy", "--strip-all", "--add-gnu-debuglink=copy.debug", WORKLOAD, "copy")
    command = ("--sources=stacks", "--", "./copy", "spin=50")
    assert has_names(record(*command))
    replace("copy.debug", kind)
    assert not has_names(record(*command))


@odd_files
def test_in_place_of_an_imported_program(kind):
    perf_record(*DWARF, "--", shutil.copy(WORKLOAD, "./copy"), "spin=50")
    replace("copy", kind)
    inside = Path("root", *Path("copy").absolute().parts[1:])
    inside.parent.mkdir(parents=True)
    kind(inside)
    assert not has_names(imported()) and not has_names(imported("--symfs=root"))


JIT = r"""
import ctypes, mmap, os, sys
code = mmap.mmap(-1, 4096, flags=mmap.MAP_PRIVATE, prot=7)
code.write(bytes.fromhex("b900000020 ffc9 75fc c3"))  # counts down from 2^29
address = ctypes.addressof(ctypes.c_char.from_buffer(code))
if os.path.isfile("map"):
    open("map", "w").write(f"{address:x} 10 generated\n")
os.system(f"cp -a map /tmp/perf-{os.getpid()}.map")
print(os.getpid(), flush=True)
ctypes.CFUNCTYPE(None)(address)()
"""


@pytest.mark.parametrize("kind", [Path.touch, fifo, endless_device, link_to_a_device])
def test_in_place_of_a_perf_map(kind):
    need(platform.machine() == "x86_64", "the generated code is for x86-64")
    kind(Path("map"))
    trace = record("--sources=stacks", "--", sys.executable, "-c", JIT)
    os.remove(f"/tmp/perf-{int(trace.result.stdout)}.map")
    assert any("generated" in sample.stack for sample in samples(trace)) == (kind is Path.touch)


HELLO = """
import os, socket, struct, sys
version, _, token = (int(part, 16) for part in os.environ["KYMO_RECORDING"].split(":")[:3])
with socket.socket(fileno=os.dup(1023)) as door:
    for flags in os.O_RDONLY | os.O_NONBLOCK, os.O_PATH:
        socket.send_fds(door, [struct.pack("<QQ", version, token)], [os.open("memory", flags)])
os.execv(sys.argv[1], sys.argv[1:])
"""


@pytest.mark.parametrize("kind", [fifo, link_to_a_device])
def test_in_place_of_shared_memory(kind):
    kind("memory")
    assert count(record(*SPANS, "--", sys.executable, "-c", HELLO, puppet(), "spans=7")) == 7


@pytest.mark.parametrize("kind", [fifo, link_to_a_device])
def test_in_place_of_a_trace(kind):
    kind("trace")
    for command in ("report",), ("export", "-f", "json"), ("open", "-n"):
        assert "regular file" in kymo(*command, "trace", status=125, timeout=20).stderr


SQUATTER = """
import socket, sys, time
held = []
for number in range(40):
    held.append(listener := socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
    listener.bind(f"\\0{sys.argv[1]}{number:x}")
    listener.listen(0)
    if number % 2:  # its queue is full, so that a connection would wait
        held.append(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        held[-1].connect(listener.getsockname())
print("ready", flush=True)
time.sleep(600)
"""


def test_sockets_named_like_a_recorders_do_not_hold_up_snap(nobody):
    """Each of these cost 5 s, so the time limit is far from both outcomes."""
    with private_network():
        watch = Watch()
        name, = {line.split("@")[1].strip() for line in open("/proc/thread-self/net/unix")
                 if "@kymo/watch/" in line}
        nobody.start(sys.executable, "-c", SQUATTER, name).wait_for("ready")
        for choice in (), ("--dir=dumps",), ("--pid", watch.process.pid):
            assert Trace(kymo("snap", *choice, timeout=40).stdout.strip())
        watch.finish()
        assert "no such flight recorder" in kymo("snap", "--dir=dumps", status=125,
                                                 timeout=40).stderr
