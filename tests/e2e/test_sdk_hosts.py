"""libkymo in the programs that host it: their languages, modules and limits."""
from pathlib import Path

import pytest

from harness import BUILD, ROOT, need_program, run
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
            KYMO_COUNTER("comma", (int[]){ 1, 2 }[1]);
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
