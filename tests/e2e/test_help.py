"""The man pages and the shells' completion, against --help and in real shells."""

import os
import pty
import re
import tty
from pathlib import Path

import pytest

from harness import BIN, BUILD, ROOT, kymo, need_program, need_root, run, start, wait_until


@pytest.fixture(scope="module")
def helps():
    """Each subcommand's --help, by name."""
    names = re.findall(r"^  (\w+) +\w", kymo("--help").stdout.split("Examples:")[0], re.M)
    assert {"record", "watch", "report"} < set(names)
    return {name: kymo(name, "--help").stdout for name in names}


def rendered(page):
    lint = run(need_program("mandoc"), "-Tlint", "-Wwarning", page, status=None)
    # A date ahead of this machine's clock says nothing about the page.
    assert not [line for line in lint.stdout.splitlines() if "in the future" not in line]
    shown = run(need_program("man"), "--warnings=w", "-E", "UTF-8", "-l", page,
                env={"MANWIDTH": 100, "LC_ALL": "C.UTF-8"})
    assert shown.stderr == ""
    return " ".join(shown.stdout.split())


@pytest.mark.plain
def test_man_pages_say_all_that_help_does(helps):
    overview = rendered(BUILD / "man/man1/kymo.1")
    for name, text in helps.items():
        assert f"kymo-{name}(1)" in overview
        page = rendered(BUILD / f"man/man1/kymo-{name}.1")
        for part in re.split(r"^(?:Usage|Sources|Options|Examples):|\n\n", text, flags=re.M):
            assert " ".join(part.split()) in page


@pytest.mark.plain
def test_the_headers_page_names_all_that_is_public():
    public = (ROOT / "include/kymo.h").read_text().split("Everything below is private")[0]
    names = {*re.findall(r"^#define (KYMO_\w+)[( ]", public, re.M),
             *re.findall(r"^KYMO_FUNCTION_\(\w+ (\w+)", public, re.M)}
    names = {name for name in names if not name.endswith(("_", "_IN"))}
    assert {"KYMO_SCOPE", "kymo_trigger"} < names
    assert not names - set(re.findall(r"\w+", rendered(ROOT / "packaging/kymo.h.3")))


def offered(*words):
    kind, *lines = kymo("--complete", *words).stdout.splitlines()
    assert kind.startswith("words ")
    return [line.split("\t")[0] for line in lines]


def test_every_command_and_option_is_offered(helps):
    assert offered("") == list(helps)
    for name, text in helps.items():
        assert offered(name, "-") == re.findall(r"^  (?:-\w,|   ) (--[\w-]+)", text, re.M)


def test_every_source_and_trigger_is_offered(helps):
    sources = helps["record"].split("Sources:")[1].split("Options:")[0]
    assert offered("record", "--sources", "") == re.findall(r"^  (\w+)", sources, re.M)
    triggers = helps["watch"].split("Sources:")[0]
    assert sorted(offered("watch", "--on", "")) == sorted(re.findall(r"^  (\w+=?)", triggers, re.M))


def test_tracepoints_are_offered():
    need_root()
    assert offered("record", "-e", "@io,sched/sched_swi") == ["sched/sched_switch"]
    assert offered("watch", "--on", "event=sched/sched_swi") == ["sched/sched_switch"]


# What is typed, and what one Tab adds.
COMPLETIONS = [
    ("kymo rec", "ord "),
    ("kymo help wa", "tch "),
    ("kymo --ver", "sion "),
    ("kymo record --sched-b", "ackend "),
    ("kymo record --sources wa", "its "),
    ("kymo record --sources spans,sc", "hed "),
    ("kymo record --sources=spans,sc", "hed "),
    ("kymo record --sou sy", "stem "),
    ("kymo record --compress z", "std "),
    ("kymo record -ae @sysc", "alls "),
    ("kymo record --user nobo", "dy "),
    ("kymo record -d tr", ""),
    ("kymo record -o tr", "ace.pftrace "),
    ("kymo record --output=tr", "ace.pftrace "),
    ("kymo watch --on cr", "ash "),
    ("kymo watch --on sl", "ow="),
    ("kymo watch --dir du", "mps/"),
    ("kymo watch --on-dump some-uniq", "ue-program "),
    ("kymo export -f fol", "ded "),
    ("kymo report tr", "ace.pftrace "),
    ("kymo report two", "\\ words.pftrace "),
    ("kymo report trace.pftrace --base", "line "),
    ("kymo import -o x tr", "ace.pftrace "),
    ("kymo serve --group nogr", "oup "),
    ("kymo record -- some-uniq", "ue-program "),
    ("kymo record -a some-uniq", "ue-program "),
    ("kymo watch --on slow=a:1s --label=a=b -- some-uniq", "ue-program "),
    ("kymo record -- cat tr", "ace.pftrace "),
    ("kymo record --sources=spans -- kymo repo", "rt "),
    ("kymo stat kymo report --base", "line "),
]

# Each makes Ctrl-T write the line being edited to a file, and clear it.
SETUPS = {
    "bash": """
        . /usr/share/bash-completion/bash_completion
        . "$PACKAGING/kymo.bash"
        show() { printf '%s\\n' "$READLINE_LINE" >>lines; READLINE_LINE=; }
        bind -x '"\\C-t": show'
    """,
    "zsh": """
        ln -s $PACKAGING/kymo.zsh _kymo
        fpath=($PWD $fpath)
        autoload compinit && compinit -uD
        show() { print -r -- $BUFFER >>lines; BUFFER=; }
        zle -N show
        bindkey -e '^T' show
    """,
}


@pytest.mark.plain
@pytest.mark.parametrize("shell", SETUPS)
def test_tab_completes(shell):
    for name in "trace.pftrace", "two words.pftrace", "dummy", "lines":
        Path(name).touch()
    Path("dumps").mkdir()
    Path("some-unique-program").touch(0o755)
    Path(f".{shell}rc").write_text(SETUPS[shell] + "echo ready >lines")

    keyboard, terminal = pty.openpty()
    tty.setraw(terminal)
    os.set_blocking(keyboard, False)
    here = Path.cwd()
    start("setsid", "-cw", need_program(shell), "-i", stdin=terminal, stdout=terminal,
          stderr=terminal, start_new_session=False,
          env={"HOME": here, "ZDOTDIR": here, "PACKAGING": ROOT / "packaging", "TERM": "vt100",
               "INPUTRC": os.devnull, "PATH": f"{BIN}:{here}:/usr/bin:/bin"})

    def line(number):
        try:
            os.read(keyboard, 1 << 16)
        except BlockingIOError:
            pass
        return Path("lines").read_text().split("\n")[number:-1]

    with open(keyboard), open(terminal):
        wait_until(lambda: line(0), "the shell")
        completed = []
        for number, (typed, _) in enumerate(COMPLETIONS, 1):
            os.write(keyboard, f"{typed}\t\x14".encode())
            completed += wait_until(lambda: line(number), typed)
    assert completed == [typed + added for typed, added in COMPLETIONS]
