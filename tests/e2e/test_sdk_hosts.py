"""libkymo in the programs that host it: their languages, modules and limits."""
import shutil
from pathlib import Path

import pytest

from harness import BUILD, ROOT, Trace, need_program, program, run
from test_spans import OURS, argument, counts, spans

# These link the library by hand, without a sanitizer's runtime.
pytestmark = pytest.mark.plain

C = ["gcc -std=c11 -xc", "clang -std=c11 -xc"]
CXX = ["g++ -std=c++11 -xc++ -Wold-style-cast", "clang++ -std=c++20 -xc++ -Wold-style-cast"]
STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Wconversion", "-Wshadow", "-Werror"]
LIBRARY = BUILD / "lib/libkymo.a"


def build(compiler, output, source, *options, **more):
    """Compiles and links `source`, with a static libkymo of its own."""
    name, *flags = compiler.split()
    Path(f"{output}.src").write_text(f"#include <kymo.h>\n{source}\n")
    return run(need_program(name), *flags, *STRICT, f"-I{ROOT}/include", f"{output}.src", "-xnone",
               *options, LIBRARY, "-pthread", "-o", output, **more)


@pytest.mark.parametrize("compiler", CXX)
def test_text_of_a_temporary(compiler):
    build(compiler, "host", """
        struct Text {
            volatile char bytes[2];
            Text(char letter) : bytes{letter, 0} {}
            ~Text() { bytes[0] = '!'; }
            const char *c_str() const { return const_cast<const char *>(bytes); }
        };
        int main() {
            KYMO_SCOPE("scope", KYMO_STR("a", Text('a').c_str()),
                       KYMO_STRN("b", Text('b').c_str(), 1));
            KYMO_INSTANT("unnamed", KYMO_NAME(Text('c').c_str()));
        }""")
    trace = spans("./host")
    assert counts(trace) == {"scope": 1, "c": 1}
    assert [argument(trace, "scope", key) for key in "ab"] == ["a", "b"]


@pytest.mark.parametrize("level", ["-O0", "-O2"])
@pytest.mark.parametrize("compiler", CXX)
def test_modules_with_a_copy_each_share_inline_functions(compiler, level):
    shared = """
        inline __attribute__((always_inline)) void inlined() { KYMO_SCOPE_IN("on", "inlined"); }
        inline __attribute__((noinline)) void merged() { KYMO_SCOPE("merged"); }
        template <class T> void both(T value) {
            inlined();
            merged();
            KYMO_INSTANT("both", KYMO_INT("value", value));
            KYMO_INSTANT_IN("off", "left out");
        }
        void library();
        """
    build(compiler, "library.so", shared + """
        void library() { KYMO_SCOPE("a library's longer name"); inlined(); both(1); }
        """, level, "-shared", "-fPIC")
    build(compiler, "host", shared + """
        int main() { KYMO_SCOPE("main"); library(); inlined(); both(2); KYMO_INSTANT("last"); }
        """, level, "./library.so")
    assert counts(spans("./host", options=["--categories", "on"])) == {
        "main": 1, "a library's longer name": 1, "inlined": 4, "merged": 2, "both": 2, "last": 1}


def counters(trace):
    return dict(trace.rows(
        "select name, value from counter_track k join counter on k.id = track_id"))


@pytest.mark.parametrize("compiler", CXX)
def test_values_and_ids_of_cxx(compiler):
    source = """
        #include <atomic>
        template <int a, int b> int sum() { return a + b; }
        template <int a, int b> const char *word() { return "word"; }
        template <class T> void count(T value) { KYMO_COUNTER(sizeof(T) == 4 ? "4" : "8", value); }
        enum class State { busy = 5 };
        struct Fields { unsigned bits : 3; static const int limit = 7; };
        int main() {
            std::atomic<double> real(0.75);
            std::atomic<float> single(0.5f);
            std::atomic<long> whole(-3);
            Fields fields = {6};
            KYMO_COUNTER("real", real);
            KYMO_COUNTER("single", single);
            KYMO_COUNTER("whole", whole++);
            KYMO_COUNTER("once", whole);
            KYMO_COUNTER("state", State::busy);
            KYMO_COUNTER("bits", fields.bits);
            KYMO_COUNTER("limit", Fields::limit);
            KYMO_COUNTER("comma", sum<1, 2>());
            KYMO_COUNTER("lambda", [] { return 0.25; }());
            count(4);
            count(8.5);
            KYMO_ASYNC_BEGIN(&real, "async", KYMO_INT("int", sum<1, 2>()),
                             KYMO_UINT("uint", sum<2, 2>()), KYMO_DOUBLE("real", sum<3, 2>()),
                             KYMO_STR("text", word<1, 2>()), KYMO_STRN("part", word<1, 2>(), 2));
            KYMO_INSTANT("from", KYMO_FLOW(&whole), KYMO_FLOW(sum<1, 2>()));
            KYMO_INSTANT("to", KYMO_NAME(word<1, 2>()), KYMO_FLOW_END(&whole));
            KYMO_ASYNC_END(&real, "async");
        }"""
    build(compiler, "off", source, "-DKYMO_DISABLE")
    build(compiler, "host", source)
    trace = spans("./host")
    assert counters(trace) == {"real": 0.75, "single": 0.5, "whole": -3, "once": -2, "state": 5,
                               "bits": 6, "limit": 7, "comma": 3, "lambda": 0.25, "4": 4, "8": 8.5}
    assert [argument(trace, "async", key) for key in "int uint real text part".split()] == [
        3, 4, 5, "word", "wo"]
    assert trace.value("select dur from slice where name = 'async'") > 0
    assert trace.column("select name from flow join slice s on s.id = slice_in") == ["word"]


@pytest.mark.parametrize("compiler", C)
def test_values_of_c(compiler):
    build(compiler, "host", """
        int main(void) {
            _Atomic double real = 0.75;
            int calls = 0;
            KYMO_COUNTER("real", real);
            KYMO_COUNTER("first", ++calls);
            KYMO_COUNTER("once", calls);
            KYMO_COUNTER("comma", ((int[]){ 1, 2 }[1]));
        }""")
    assert counters(spans("./host")) == {"real": 0.75, "first": 1, "once": 1, "comma": 2}


@pytest.mark.parametrize("level", ["-O0", "-O2"])
@pytest.mark.parametrize("compiler", C + CXX)
def test_names_are_constants(compiler, level):
    build(compiler, "host", """
        static const char array[] = "array";
        int main(void) {
            KYMO_INSTANT("literal");
            KYMO_INSTANT_IN(array, array);
            KYMO_INSTANT(__func__);
            KYMO_INSTANT(&"a part"[2]);
            KYMO_INSTANT(sizeof(array) > 1 ? "chosen" : "other");
        }""", level)
    assert spans("./host").column(f"select name from ({OURS}) order by ts") == [
        "literal", "array", "main", "part", "chosen"]
    for use in ["KYMO_SCOPE(buffer)", "KYMO_COUNTER(buffer + 1, 1)", 'KYMO_BEGIN_IN(buffer, "x")']:
        source = f'static char buffer[8] = "first"; int main(void) {{ {use}; }}'
        assert "use KYMO_NAME()" in build(compiler, "host", source, level, status=1).stderr


STATUS = """
    #include <stdio.h>
    #include <stdlib.h>
    #include <string.h>
    static long kib(const char *key) {
        char text[4096] = "";
        FILE *file = fopen("/proc/self/status", "r");
        if (!fread(text, 1, sizeof(text) - 1, file) || fclose(file))
            abort();
        return atol(strstr(text, key) + strlen(key));
    }
    """


@pytest.mark.parametrize("compiler, event", [
    (CXX[0], 'KYMO_INSTANT("e", KYMO_INT("n", *words))'), (C[0], 'KYMO_COUNTER("db", n++, n)')])
def test_a_slip_in_a_value_does_not_compile(compiler, event):
    source = f"int main(int n, char **words) {{ (void)n, (void)words; {event}; }}"
    assert "error: " in build(compiler, "host", source, "-w", status=1).stderr


@pytest.mark.parametrize("flags", ["MCL_CURRENT", "MCL_CURRENT | MCL_FUTURE"])
def test_a_host_that_locks_its_memory_and_closes_its_descriptors(flags):
    build(C[0], "host", STATUS + """
        #include <sys/mman.h>
        #include <unistd.h>
        int main(void) {
            if (mlockall(FLAGS))
                return 1;
            closefrom(3);
            KYMO_INSTANT("locked");
            printf("%ld", kib("VmLck:"));
        }""", f"-DFLAGS={flags}", "-D_GNU_SOURCE")
    command = ["prlimit", f"--memlock={8 << 20}", "./host"]
    assert 0 < int(run(*command).stdout) < 8 << 10
    trace = spans(*command)
    assert 0 < int(trace.result.stdout) < 8 << 10
    assert counts(trace) == {"locked": 1}


def test_a_sandbox_that_forbids_locking_memory():
    build(C[0], "host", """
        #include <linux/filter.h>
        #include <linux/seccomp.h>
        #include <sys/prctl.h>
        #include <sys/syscall.h>
        int main(void) {
            struct sock_filter code[] = {
                BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
                BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_munlock, 0, 1),
                BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
                BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
            };
            if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
                prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){ 4, code }))
                return 1;
            KYMO_INSTANT("confined");
        }""")
    assert counts(spans("./host")) == {"confined": 1}


def test_threads_race_for_the_first_event():
    build(C[0], "host", """
        #include <pthread.h>
        enum { THREADS = 200 };
        static pthread_barrier_t barrier;
        static void *work(void *nothing) {
            pthread_barrier_wait(&barrier);
            KYMO_SCOPE("work");
            pthread_barrier_wait(&barrier);
            return nothing;
        }
        int main(void) {
            pthread_t threads[THREADS];
            pthread_barrier_init(&barrier, NULL, THREADS);
            for (int i = 0; i < 2 * THREADS; i++)
                if (i < THREADS ? pthread_create(&threads[i], NULL, work, NULL)
                                : pthread_join(threads[i - THREADS], NULL))
                    return 1;
        }""", "-D_GNU_SOURCE")
    assert spans("./host").rows(
        f"select count(*) as n, count(distinct tid) as t from ({OURS}) where dur > 0"
    ) == [(200, 200)]


def build_loader():
    """Runs the plugins that it is given, and prints how much its address space grew."""
    build(C[0], "loader", STATUS + """
        #include <dlfcn.h>
        int main(int count, char **words) {
            long before = kib("VmSize:");
            for (int i = 2; i < count; i++) {
                void *plugin = dlopen(words[i], RTLD_NOW);
                if (!plugin)
                    return fputs(dlerror(), stderr), 1;
                (__extension__(void (*)(void))dlsym(plugin, "plugin_run"))();
                if (strcmp(words[1], "unload") == 0)
                    dlclose(plugin);
            }
            printf("%ld", kib("VmSize:") - before);
        }""", "-ldl")


def test_an_unloaded_plugin_gives_back_its_address_space():
    build_loader()
    command = ["./loader", "unload", *[program("spans-plugin.so")] * 50]
    assert int(run(*command).stdout) < 50 * 8 + 256
    trace = spans(*command)
    assert int(trace.result.stdout) < 50 * 20 + 256
    assert counts(trace) == {"plugin": 50, "unloading": 50}


def test_an_unload_beside_another_thread_locks_nothing_and_a_child_gets_its_room_back():
    build(C[0], "plugin.so", 'void work(void) { KYMO_INSTANT("work"); }', "-shared", "-fPIC")
    build(C[0], "host", STATUS + """
        #include <dlfcn.h>
        #include <pthread.h>
        #include <sys/mman.h>
        #include <sys/wait.h>
        #include <unistd.h>
        static pthread_barrier_t barrier;
        static void (*work)(void);
        static void *work_and_stay(void *nothing) {
            work();
            pthread_barrier_wait(&barrier);
            pause();
            return nothing;
        }
        int main(void) {
            void *plugin = dlopen("./plugin.so", RTLD_NOW);
            *(void **)&work = dlsym(plugin, "work");
            pthread_barrier_init(&barrier, NULL, 2);
            pthread_create(&(pthread_t){ 0 }, NULL, work_and_stay, NULL);
            pthread_barrier_wait(&barrier);
            long before = kib("VmSize:");
            if (!fork())
                return dlclose(plugin), printf("%ld ", (before - kib("VmSize:")) >> 10) < 0;
            wait(NULL);
            if (mlockall(MCL_FUTURE) || dlclose(plugin))
                return 1;
            printf("%ld", kib("VmLck:") >> 10);
        }""", "-D_GNU_SOURCE", "-ldl")
    assert spans("./host").result.stdout == "100 0"


def test_thirty_plugins_with_a_copy_each():
    build_loader()
    plugins = [shutil.copy(program("spans-plugin.so"), f"./{i}.so") for i in range(30)]
    assert counts(spans("./loader", "keep", *plugins))["plugin"] == 30


def test_a_trigger_before_a_machine_wide_recorder_answers(guest):
    build(C[0], guest.folder / "brief", """
        int main(int count, char **words) { kymo_trigger(words[count - 1]); }""")
    guest.run("""
        kymo watch --dir dumps --sources spans --on app --after 0 --cooldown 0 2>log &
        recorder=$!
        await() { until grep -q "$1" log; do kill -0 $recorder; sleep 0.1; done; }
        await 'keeping the last'
        kill -STOP $recorder
        ./brief too-soon
        kill -CONT $recorder
        await 'kymo: saved'
        kill $recorder
        wait $recorder""")
    dump, = guest.folder.glob("dumps/*.pftrace")
    assert Trace(dump).assert_healthy().value(
        "select count(*) as n from args where string_value like '% (pid %): too-soon'") == 1


def test_exit_unloads_a_library_in_the_middle_of_an_event():
    build(C[0], "library.so", """
        #include <pthread.h>
        #include <stdio.h>
        #include <stdlib.h>
        static pthread_t thread;
        static pthread_barrier_t barrier;
        /* libkymo asks for the thread's name as it writes its first event. */
        int prctl(int option, ...) {
            pthread_barrier_wait(&barrier);
            pthread_barrier_wait(&barrier);
            return option;
        }
        static void *work(void *nothing) { KYMO_INSTANT("held up"); return nothing; }
        /* Registered before main(), this runs after every destructor. */
        static void finish(int status, void *word) {
            pthread_barrier_wait(&barrier);
            pthread_join(thread, NULL);
            printf("%s %d %d", (char *)word, status, kymo_enabled(NULL));
        }
        __attribute__((constructor)) static void begin(void) {
            on_exit(finish, "finished");
            pthread_barrier_init(&barrier, NULL, 2);
            pthread_create(&thread, NULL, work, NULL);
            pthread_barrier_wait(&barrier);
        }""", "-shared", "-fPIC", "-D_GNU_SOURCE")
    build(C[0], "host", "int main(void) {}", "-Wl,--no-as-needed", "./library.so")
    assert spans("./host").result.stdout == "finished 0 0"
