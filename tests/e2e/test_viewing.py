"""`kymo open` and `kymo report --html`, in a network of their own, and in real Chromium."""

import http.client
import os
import re
import signal
import socket
from pathlib import Path

import pytest

from export_support import HOSTILE_TEXT, Browser, hostile_trace, private_network
from harness import kymo, peer, program, run, start, wait_until
from report_support import MS, MadeTrace, random_trace

HOSTED = "https://ui.perfetto.dev"
OWN = "http://127.0.0.1:9001"
NO_DESKTOP = {"BROWSER": None, "DISPLAY": None, "WAYLAND_DISPLAY": None}


@pytest.fixture(scope="module")
def ui_folder():
    """Fetched before the test leaves the network."""
    return peer("ui").parent


@pytest.fixture
def network():
    with private_network():
        yield


@pytest.fixture(scope="module")
def browser():
    with private_network():
        tab = Browser()
    yield tab
    tab.close()


def serve(*arguments, **env):
    """The server, the URL that it printed, and the path of the trace in that."""
    server = start(program("kymo"), "open", *arguments, env={**NO_DESKTOP, **env})
    server.wait_for("Ctrl-C")
    return server, server.stdout.strip(), server.stdout.strip().split(f"url={OWN}")[1]


def ask(path, method="GET", **headers):
    connection = http.client.HTTPConnection("127.0.0.1", 9001, timeout=30)
    connection.request(method, path, headers=headers)
    response = connection.getresponse()
    response.body = response.read()
    connection.close()
    return response


def test_the_hosted_ui_gets_the_trace_and_the_port_is_freed(network):
    trace = random_trace(1).save("my #1 trace?.pftrace")
    Path(trace).write_bytes(Path(trace).read_bytes() * 100)
    server, url, path = serve(trace)
    assert re.fullmatch(rf"{HOSTED}/#!/\?url={OWN}/[0-9a-f]{{32}}/my__1_trace_.pftrace", url)
    assert "ssh -N -L 9001:127.0.0.1:9001" in server.stderr
    listening = [line.split()[1] for line in open(f"/proc/{server.pid}/net/tcp")][1:]
    assert listening == ["0100007F:2329"]

    assert ask("/status", "POST", Origin=HOSTED).status >= 400
    preflight = ask(path, "OPTIONS", Origin=HOSTED)
    assert preflight.getheader("Access-Control-Allow-Private-Network") == "true"
    assert (preflight.status, preflight.getheader("Access-Control-Allow-Origin")) == (204, HOSTED)
    response = ask(path, Origin=HOSTED)
    assert response.getheader("Access-Control-Allow-Origin") == HOSTED
    assert response.getheader("Cache-Control") == "no-store"
    assert response.body == Path(trace).read_bytes()
    server.wait()
    assert serve(trace)[2] != path


def test_other_requests_get_nothing(network):
    server, _, path = serve(hostile_trace())
    Path("other").write_text("secret")
    root = path.rsplit("/", 1)[0]
    for status, wanted, headers in [
        (403, path, {}),
        (403, path, {"Origin": "https://ui.perfetto.dev.example"}),
        (403, path, {"Origin": "null"}),
        (403, path, {"Origin": HOSTED, "Host": "rebound.example:9001"}),
        (404, f"/{'0' * 32}/hostile.pftrace", {"Origin": HOSTED}),
        (404, "/hostile.pftrace", {"Origin": HOSTED}),
        (404, "/", {"Origin": HOSTED}),
        (404, f"{root}/other", {"Origin": HOSTED}),
        (404, f"{root}/ui/other", {"Origin": HOSTED}),
    ]:
        response = ask(wanted, **headers)
        assert response.status == status and not response.getheader("Access-Control-Allow-Origin")
    assert "its Host is not" in server.stderr and "its Origin is not" in server.stderr
    assert ask(path, Origin=HOSTED).status == 200


@pytest.mark.parametrize("under_sudo", [False, True])
def test_only_the_invoking_user_is_served(network, nobody, under_sudo):
    server, _, path = serve(hostile_trace(), SUDO_UID=nobody.uid if under_sudo else None)
    status = nobody.run("/usr/bin/python3", "-c", f"""
import http.client
connection = http.client.HTTPConnection("127.0.0.1", 9001)
connection.request("GET", {path!r}, headers={{"Origin": {HOSTED!r}}})
print(connection.getresponse().status)""").stdout
    assert int(status) == (200 if under_sudo else 403)
    assert under_sudo or f"another user, uid {nobody.uid}" in server.stderr


def test_a_busy_port_is_a_clear_error(network):
    with socket.create_server(("127.0.0.1", 9001)):
        assert "127.0.0.1:9001 is in use" in kymo("open", hostile_trace(), status=125).stderr


def test_the_browser_is_started_or_else_the_way_is_printed(network):
    Path("browser").write_text('#!/bin/sh\necho "$1" >url.new; mv url.new url\n')
    os.chmod("browser", 0o700)
    server, url, _ = serve(hostile_trace(), BROWSER="./browser")
    assert wait_until(lambda: Path("url").exists() and Path("url").read_text()) == url + "\n"
    assert "ssh" not in server.stop(signal.SIGINT, status=0).stderr
    serve(hostile_trace(), BROWSER="false")[0].wait_for("ssh -N -L")


def test_bad_files_are_explained_before_anything_is_served(network):
    for content, why in [(b"", "is empty"), (b"hello, world\n" * 9, "not a Perfetto trace")]:
        Path("input").write_bytes(content)
        assert why in kymo("open", "input", status=125).stderr
        assert why in kymo("report", "--html", "page.html", "input", status=125).stderr
        assert os.listdir() == ["input"]
    assert "has no index.html" in kymo("open", "--ui", ".", hostile_trace(), status=125).stderr

    whole = Path(hostile_trace()).read_bytes()
    Path("input").write_bytes(whole + b"\n\x40cut")
    server, _, path = serve("input")
    assert "cut short" in server.stderr
    assert ask(path, Origin=HOSTED).body == whole


def test_a_local_ui_is_served_from_its_folder_alone(network):
    os.mkdir("ui")
    for name, text in {"ui/index.html": "front", "ui/a b.wasm": "", "ui/.env": "", "x": ""}.items():
        Path(name).write_text(text)
    server, _, path = serve("--ui", "ui", hostile_trace())
    root = path.rsplit("/", 1)[0] + "/ui/"
    assert ask(root).body == b"front"
    assert ask(root + "a%20b.wasm").getheader("Content-Type") == "application/wasm"
    for outside in ["../x", "%2e%2e/x", "a/..%2f..%2fx", ".env", str(Path("x").absolute())]:
        assert ask(root + outside).status == 404
    assert ask(path, Origin=HOSTED).status == 403
    for _ in range(2):
        assert ask(path).getheader("Access-Control-Allow-Origin") is None
    server.stop(signal.SIGINT, status=0)


def test_perfettos_ui_shows_the_trace(ui_folder, network):
    _, url, _ = serve("--ui", ui_folder, random_trace(1).save())
    tab = Browser()
    tab.visit(url)
    wait_until(lambda: "task102 102" in tab.value("document.body.innerText"), "the UI's tracks")
    assert "made.pftrace" in tab.value("document.title")
    tab.close()


def show(browser, trace, *options):
    kymo("report", "--html", "page.html", trace, *options)
    browser.visit(Path("page.html").absolute().as_uri())
    assert browser.errors() == []
    assert [url for url in browser.requests() if not url.startswith("data:")] == [
        Path("page.html").absolute().as_uri()]


def planted_trace():
    made = MadeTrace()
    made.thread(7, "app")
    made.thread(8, "neighbour")
    made.switch(0, 0, 7)
    made.switch(0, 1, 8)
    made.memory(0, 7, 1024)
    for i in range(100):
        made.span(7, "request", i * MS, i * MS + (900_000 if i == 50 else 10_000))
        made.span(7, f"rare{i % 10}", i * MS + 950_000, i * MS + 950_001 + i)
        made.sample(i * MS, 7, "main", *(["parse", "parse", "scan"] if i < 75 else ["print"]))
    made.memory(100 * MS, 7, 5 * 1024)
    made.switch(100 * MS, 0, 0)
    made.wait(7, 100 * MS, 130 * MS, stack="futex [k]\nlock\nmain")
    made.wait(7, 130 * MS, 140 * MS, stack="read\nmain")
    return made.save()


def widths(browser, section):
    return browser.value(f"""[...document.querySelectorAll('#{section} .frame')]
        .map((frame) => [frame.textContent, parseFloat(frame.style.width)])""")


def test_the_page_gives_the_figures(browser):
    show(browser, planted_trace())
    assert browser.texts(".tile > :not(h3)") == [
        "900 µs", "request", "75.0%", "scan", "100 ms", "app (pid 7)", "30.0 ms", "app (tid 7)",
        "4.00 MiB", "app (pid 7)"]
    assert browser.texts("#spans tbody tr:first-child td") == [
        "request", "100", "1.89 ms", "1.89 ms", "10.0 µs", "10.0 µs", "900 µs"]
    browser.point("#spans .column", click=False)
    assert browser.texts("#tip") == ["8.19 µs to 16.4 µs\n99 (99.0%)"]
    assert widths(browser, "waits") == [
        ["all", 100], ["app", 100], ["main", 100], ["lock", 75], ["read", 25], ["futex", 75]]
    assert len(browser.value("document.querySelector('#memory polyline').getAttribute('points')")
               .split()) == 2
    assert str(Path.cwd()) not in Path("page.html").read_text()


def test_flame_graphs_zoom_and_search(browser):
    show(browser, planted_trace())
    whole = widths(browser, "stacks")
    assert whole[3:] == [["parse", 75], ["print", 25], ["parse", 75], ["scan", 75]]
    browser.point("#stacks .frame", "print")
    assert dict(widths(browser, "stacks")) == dict.fromkeys(["all", "app", "main", "print"], 100)
    browser.point("#stacks button", "Reset zoom")
    assert widths(browser, "stacks") == whole

    browser.point("#stacks input")
    browser.call("Input.insertText", text="PARS")
    assert browser.texts("#stacks .searching .match") == ["parse", "parse"]
    assert browser.texts("#stacks .leads") == ["all", "app", "main"]
    assert browser.texts("#stacks [role=status]") == ["75.0% matches: 75 samples"]


def test_tables_sort_grow_and_choose_the_histogram(browser):
    show(browser, planted_trace())
    assert len(browser.texts("#spans tbody tr")) == 8
    browser.point("#spans button", "Show 3 more")
    browser.point("#spans th", "Name")
    assert browser.texts("#spans td:first-child") == [*(f"rare{i}" for i in range(10)), "request"]
    browser.point("#spans td", "rare3")
    assert browser.texts("#spans h3") == ["Durations of rare3"]


def test_hostile_names_stay_text_in_the_page(browser):
    show(browser, hostile_trace())
    shown = HOSTILE_TEXT.translate({0x202e: r"\u202e",
                                    **{code: rf"\x{code:02x}" for code in b"\n\x1b\x7f\x9b"}})
    for place in "h1", ".trigger", "#spans td", "#stacks .frame", "#cpu td", ".legend", "footer":
        assert any(shown in text for text in browser.texts(place)), place
    browser.point("#stacks .frame", "</script>", click=False)
    assert browser.texts("#tip")[0].startswith(shown)
    assert browser.value("[document.scripts.length, document.images.length]") == [2, 0]
    assert not browser.value("'hacked' in window")
    assert browser.value("document.documentElement.scrollWidth <= innerWidth")


def test_sparse_truncated_and_deep_traces_make_a_page(browser):
    made = MadeTrace()
    made.thread(7, "app")
    made.span(7, "open", 0, None)
    show(browser, made.save())
    assert browser.texts("#spans td")[:3] == ["open (+1 unfinished)", "0", "–"]
    assert not re.search("NaN|undefined", browser.value("document.body.innerText"))

    made.sample(MS, 7, *["recurse"] * 5000)
    made.packets.append(b"\n\x40cut")
    show(browser, made.save())
    assert "cut short" in browser.texts(".banner")[0]
    assert len(widths(browser, "stacks")) == 20
    browser.point("#stacks button", "Show 4982 more levels")
    assert len(widths(browser, "stacks")) == 5002


def test_html_is_not_mixed_with_other_reports():
    assert "does not go with" in run(program("kymo"), "report", "--html", "x", "--why", "t",
                                     status=125).stderr
