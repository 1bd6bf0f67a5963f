"""Each way to get kymo, used away from the checkout: instrument a program, and record it."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from harness import BUILD, ROOT, TOOLS, Trace, kymo, need_program, need_root, peer, run
from manual_support import examples

pytestmark = [pytest.mark.package, pytest.mark.plain]

SLOW_S = 600

# C and C++ at once. It needs threads, fork and thread-local storage from its C library.
USER = r"""
#include <kymo.h>
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

static void *work(void *result)
{
    for (int i = 0; i < 1000; i++) {
        KYMO_SCOPE("step");
    }
    return result;
}

int main(int argc, char **argv)
{
    KYMO_SCOPE("main", KYMO_INT("words", argc), KYMO_STR("last", argv[argc - 1]));
    pthread_t thread;
    if (pthread_create(&thread, NULL, work, NULL) || pthread_join(thread, NULL))
        return 1;
    if (fork() == 0) {
        KYMO_INSTANT("child");
        _exit(0);
    }
    return wait(NULL) < 0;
}
"""
STRICT = ["-O2", "-Wall", "-Wextra", "-Wpedantic", "-Werror"]
FIND_KYMO = "find_package(kymo 0.1 REQUIRED)\ntarget_link_libraries(server kymo::kymo)"


def write_project(link_kymo=FIND_KYMO, language="C", source="user.c"):
    Path(source).write_text(USER)
    Path("CMakeLists.txt").write_text(f"""cmake_minimum_required(VERSION 3.18)
        project(user {language})
        add_executable(server {source})
        {link_kymo}""")


def build_project(*options):
    run("cmake", "-S", ".", "-B", "made", "-GNinja", *options)
    run("cmake", "--build", "made")
    return Path("made/server")


def pkg_config(prefix):
    return shlex.split(run("pkg-config", "--cflags", "--libs", "kymo",
                           env={"PKG_CONFIG_LIBDIR": prefix / "lib/pkgconfig"}).stdout)


def assert_recorded(path, runs=1):
    trace = Trace(path).assert_healthy()
    assert dict(trace.rows("""select name, count(*) as n from slice
                              where name in ('main', 'step', 'child') group by name""")) == {
        "main": runs, "step": 1000 * runs, "child": runs}
    return trace


def assert_records(*command, options=()):
    kymo("record", "--sources", "spans", "-o", "user.pftrace", *options, "--", *command)
    assert_recorded("user.pftrace")


def assert_has_the_extras(share, zsh_folder):
    pages = {page.name.split(".1")[0] for page in share.glob("man/man1/*")}
    assert pages >= {page.stem for page in BUILD.glob("man/man1/*")} > {"kymo", "kymo-record"}
    assert (share / "bash-completion/completions/kymo").is_file()
    assert (share / "zsh" / zsh_folder / "_kymo").is_file()
    assert (share / "doc/kymo/docs/installing.md").is_file()


def assert_hardened(path, fortified=True):
    shown = run("readelf", "--wide", "--program-headers", "--dynamic", "--dyn-syms", path).stdout
    wanted = [r"GNU_RELRO", r"GNU_STACK .* RW ", r"Flags: NOW PIE"]
    if fortified:
        wanted += [r"__stack_chk_fail", r"__snprintf_chk"]
    assert [pattern for pattern in wanted if not re.search(pattern, shown)] == []


def package(kind):
    run(ROOT / "scripts/package", kind, kind, env={"KYMO_BUILD_DIR": BUILD}, timeout=SLOW_S)
    return sorted(Path(kind).resolve().iterdir())


USE_WHAT_IS_INSTALLED = """
    cc user.c $(pkg-config --cflags --libs kymo) -o shared
    cmake -S . -B made -GNinja && cmake --build made
    kymo record --sources spans -- sh -c './shared && made/server'
    test "$(systemctl is-enabled kymo)" = disabled
"""


def as_the_manual_says(words):
    """What root does in the example of docs/installing.md that has these words."""
    example, = (example for example in examples("sh", "installing") if words in example.text)
    return "\n".join(line[5:] for line in example.commands if line.startswith("sudo "))


def on_a_copy(script):
    """Runs a script on this machine's files. Only changes to the current folder are kept."""
    need_root()
    Path("layers").mkdir()
    run("unshare", "--mount", "--propagation=private", "bash", "-euc", """
        mount -t tmpfs layers layers && mkdir layers/{upper,work,root}
        mount -t overlay -o lowerdir=/,upperdir=layers/upper,workdir=layers/work copy layers/root
        # The checkout may be on a file system of its own.
        mkdir -p "layers/root$2" && mount --bind "$2" "layers/root$2"
        mount --bind . layers/root/mnt
        exec "$0" layers/root env -C /mnt PATH=/usr/local/bin:/usr/sbin:/usr/bin bash -euxc "$1"
        """, TOOLS / "in-root", script, ROOT, input="y\n", timeout=SLOW_S)


def test_cmake_install():
    Path("build").symlink_to(BUILD)
    write_project()
    on_a_copy(f"""{as_the_manual_says("cmake --install")}
        {USE_WHAT_IS_INSTALLED}
        mkdir share && cp -r /usr/local/share/{{man,bash-completion,zsh,doc}} share""")
    assert_recorded("trace.pftrace", runs=2)
    assert_has_the_extras(Path("share"), "site-functions")


def test_fetch_content_builds_the_library_alone():
    git = ["git", "--git-dir=kymo.git", f"--work-tree={ROOT}", "-c", "user.name=test",
           "-c", "user.email=test@test.invalid", "-c", "commit.gpgsign=false"]
    run("git", "init", "--bare", "-b", "main", "kymo.git")
    run(*git, "add", "--all")
    run(*git, "commit", "-m", "Hold the files under test")
    write_project(examples("cmake", "installing")[0].text, "CXX", "user.cc")
    user = build_project("-DCMAKE_BUILD_TYPE=Release", "-DKYMO_WERROR=ON",
                         f"-DKYMO_URL={Path('kymo.git').resolve().as_uri()}")
    assert not re.search("PKG_CONFIG|IBERTY|PROTOC|BPF", Path("made/CMakeCache.txt").read_text())
    assert {path.name for path in Path("made").rglob("*.a")} == {"libkymo.a"}
    assert_records(user)


@pytest.mark.parametrize("compiler, compilers_of_users", [
    ("gcc", ["gcc -std=c11", "g++ -std=c++11 -xc++"]),
    ("clang", ["clang -std=c11", "clang++ -std=c++20 -xc++"]),
    ("musl-gcc", ["musl-gcc", "musl-gcc -static"]),
], ids=["gcc", "clang", "musl"])
def test_the_library_with_each_compiler(compiler, compilers_of_users):
    run(ROOT / "scripts/build", "made", "-DKYMO_RECORDER=OFF", "-DKYMO_WERROR=ON",
        env={"CC": need_program(compiler)}, timeout=SLOW_S)
    Path("user.c").write_text(USER)
    for command in compilers_of_users:
        run(*command.split(), *STRICT, f"-I{ROOT}/include", "user.c", "-Lmade/lib", "-lkymo",
            "-pthread", "-Wl,-rpath,made/lib")
        assert_records("./a.out")


@pytest.fixture(scope="module")
def debs():
    return package("deb")


def test_lintian_has_no_complaint(debs):
    assert [deb.name.split("_")[0] for deb in debs] == ["kymo", "libkymo-dev", "libkymo0"]
    assert run(need_program("lintian"), *debs, timeout=SLOW_S).stdout == ""


def test_the_deb_depends_on_each_library_that_kymo_needs(debs):
    run("dpkg", "-x", debs[0], "files")
    assert_has_the_extras(Path("files/usr/share"), "vendor-completions")
    depends = re.findall(r"(?:^|, )([^ ,\n]+)", run("dpkg", "-f", debs[0], "Depends").stdout)
    files = {Path(file).name for file in run("dpkg", "-L", *depends).stdout.split()}
    needed = set(re.findall(r"NEEDED +(\S+)", run("objdump", "-p", "files/usr/bin/kymo").stdout))
    assert "libc.so.6" in needed and needed <= files


def test_the_debs_command_is_hardened(debs):
    run("dpkg", "-x", debs[0], "files")
    assert_hardened("files/usr/bin/kymo")


def test_the_debs_install_work_and_purge(debs):
    shutil.copytree(debs[0].parent, "dist")
    write_project()
    on_a_copy(f"""{as_the_manual_says("apt install")}
        {USE_WHAT_IS_INSTALLED}
        dpkg --purge --no-triggers kymo libkymo-dev libkymo0
        test ! -e /usr/bin/kymo""")
    assert_recorded("trace.pftrace", runs=2)


@pytest.fixture(scope="module")
def tarball():
    peer("glibc")
    file, = package("tarball")
    return file


@pytest.fixture
def unpacked(tarball):
    """The tarball as "/some where" of a folder named root."""
    prefix = Path("root/some where").resolve()
    prefix.mkdir(parents=True)
    run("tar", "-xf", tarball, "-C", prefix, "--strip-components=1")
    write_project()
    return prefix


def in_root(*words, **options):
    need_root()
    return run(TOOLS / "in-root", "root", *words, **options)


def test_the_tarball_in_a_root_with_nothing_else(unpacked):
    run("cc", "-static", "user.c", *pkg_config(unpacked), "-o", "root/user")
    Path("root/kymo").symlink_to("some where/bin/kymo")
    summary = in_root("/kymo", "record", "--", "/user", "two words").summary
    assert {"spans", "sched", "stacks", "waits", "procs", "system"} <= summary.keys()
    trace = assert_recorded("root/trace.pftrace")
    assert trace.value("""select extract_arg(arg_set_id, 'debug.last') from slice
                          where name = 'main'""") == "two words"
    assert re.search(r"\b1,000\b.*\bstep\b|\bstep\b.*\b1,000\b",
                     in_root("/kymo", "report", "trace.pftrace").stdout)
    in_root("/kymo", "export", "-o", "trace.db", "trace.pftrace")
    assert run(need_program("sqlite3"), "root/trace.db",
               "select count(*) from slice where name = 'step'").stdout == "1000\n"


@pytest.mark.parametrize("linked", ["shared", "static"])
def test_the_tarball_on_an_older_glibc(unpacked, linked):
    sysroot = peer("glibc")
    shutil.copytree(sysroot / "lib64", "root/lib64", symlinks=True)
    Path("root/etc").mkdir()
    Path("root/etc/passwd").write_text("tester:x:1234:4321::/:/bin/sh\n")
    old = [f"--sysroot={sysroot}", f"-B{sysroot}/usr/lib64"]
    if linked == "shared":
        run("cc", *old, "user.c", *pkg_config(unpacked), "-pthread", "-o", "root/user",
            "-Wl,-rpath,/some where/lib")
    else:
        user = build_project(f"-DCMAKE_PREFIX_PATH={unpacked}", f"-DCMAKE_C_FLAGS={' '.join(old)}")
        shutil.copy(user, "root/user")
    Path("root/out").mkdir()
    shutil.chown("root/out", 1234)
    in_root("/some where/bin/kymo", "record", "--sources", "spans", "--user", "tester",
            "-o", "out/trace", "--", "/user")
    assert_recorded("root/out/trace")
    assert Path("root/out/trace").stat()[4:6] == (1234, 4321)


def test_the_tarball_installs_as_the_manual_says(tarball):
    shutil.copytree(tarball.parent, "dist")
    write_project()
    on_a_copy(f"""{as_the_manual_says("tar -C")}
        prefix=$(echo /opt/kymo-*)
        export CMAKE_PREFIX_PATH=$prefix LD_RUN_PATH=$prefix/lib
        export PKG_CONFIG_PATH=$prefix/lib/pkgconfig
        cp $prefix/lib/systemd/system/kymo.service /etc/systemd/system/
        {USE_WHAT_IS_INSTALLED}""")
    assert_recorded("trace.pftrace", runs=2)


def test_the_tarballs_command_is_hardened(unpacked):
    assert_hardened(unpacked / "lib/kymo/kymo.bin")
    assert_hardened(unpacked / "bin/kymo", fortified=False)  # static, so it has no symbols to tell


def test_the_tarball_leaves_no_mark_on_a_command(unpacked):
    shown = run(unpacked / "bin/kymo", "record", "--sources", "procs", "--", "sh", "-c",
                "cat /proc/$PPID/comm /proc/$$/maps; env; exit 3", status=3).stdout
    assert shown.startswith("kymo\n") and "some where" not in shown


def test_the_tarball_has_the_terms_of_all_that_it_bundles(unpacked):
    assert_has_the_extras(unpacked / "share", "site-functions")
    bundled = unpacked / "share/doc/kymo/bundled"
    packages = re.findall(r"^(\S+) +\S+=\S+$", (bundled / "README").read_text(), re.M)
    assert all((bundled / f"{name}.copyright").stat().st_size for name in packages)
    files = {Path(file).name for file in run("dpkg", "-L", *packages).stdout.split()}
    assert {file.name for file in (unpacked / "lib/kymo").iterdir()} - files == {"kymo", "kymo.bin"}
    assert "libiberty.a" in files
