"""For the tests of export, open and the HTML page: hostile names, a private network, a browser."""

import base64
import contextlib
import ctypes
import fcntl
import json
import os
import select
import socket
import struct
from pathlib import Path

from harness import chromium, need_root, start, wait_until
from report_support import INSTANT, MS, MadeTrace

HOSTILE = (b"</script><!--<script><img src=x onerror=window.hacked=1>\"'\\ ;"
           b"');DROP TABLE slice;--\n\x1b[2J\xff\xc0 \x7f\xc2\x9b\xc3\xa9\xe2\x80\xae%s%n")
HOSTILE_TEXT = HOSTILE.decode(errors="replace")


def hostile_trace():
    """Has HOSTILE in every place where a trace holds text."""
    made = MadeTrace()
    made.thread(7, HOSTILE)
    made.note(0, "recording", version="1", host=HOSTILE, target=HOSTILE, **{"label.k": HOSTILE})
    made.switch(1, 0, 7)
    made.memory(MS, 7, 1000)
    made.span(7, HOSTILE, MS, 2 * MS, category=HOSTILE, **{HOSTILE_TEXT: HOSTILE})
    made.event(3 * MS, 7, INSTANT, HOSTILE)
    made.count(3 * MS, made.track(HOSTILE, counter=True), 5)
    made.sample(3 * MS, 7, "main", HOSTILE)
    made.switch(4 * MS, 0, 0)
    made.wait(7, 4 * MS, 5 * MS, stack=HOSTILE.replace(b"\n", b""))
    made.memory(5 * MS, 7, 9000)
    made.note(6 * MS, "trigger", name=HOSTILE, detail=HOSTILE)
    made.note(7 * MS, "source", source=HOSTILE, events=5, lost=0)
    return made.save("hostile.pftrace")


@contextlib.contextmanager
def private_network():
    """Gives this thread, and what it starts, a loopback of their own and no other network."""
    need_root()
    clone_newnet, set_flags, up = 0x40000000, 0x8914, 1
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as original:
        assert libc.unshare(clone_newnet) == 0, os.strerror(ctypes.get_errno())
        try:
            with socket.socket() as control:
                fcntl.ioctl(control, set_flags, struct.pack("16sH22x", b"lo", up))
            yield
        finally:
            assert libc.setns(original.fileno(), clone_newnet) == 0


class Browser:
    """One tab of headless Chromium, driven through its debugging pipe."""

    def __init__(self, width=1280, height=800):
        commands, self._commands = os.pipe()
        self._replies, replies = os.pipe()
        redirect = f'exec "$@" 3</proc/self/fd/{commands} 4>/proc/self/fd/{replies}'
        start("bash", "-c", redirect, "-", *chromium(Path("profile").absolute()),
              "--remote-debugging-pipe", "--hide-scrollbars", pass_fds=[commands, replies])
        os.close(commands)
        os.close(replies)
        self._unread, self._serial, self._session, self.events = b"", 0, {}, []
        tab = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **tab)
        for domain in "Runtime", "Log", "Network":
            self.call(f"{domain}.enable")
        self.resize(width, height)

    def call(self, method, **params):
        self._serial += 1
        command = {"id": self._serial, "method": method, "params": params, **self._session}
        os.write(self._commands, json.dumps(command).encode() + b"\0")
        while (reply := self._next()).get("id") != self._serial:
            self.events.append(reply)
        assert "error" not in reply, reply
        return reply["result"]

    def _next(self):
        while b"\0" not in self._unread:
            assert select.select([self._replies], [], [], 60)[0], "Chromium does not answer"
            more = os.read(self._replies, 1 << 20)
            assert more, "Chromium has ended"
            self._unread += more
        reply, self._unread = self._unread.split(b"\0", 1)
        return json.loads(reply)

    def close(self):
        os.close(self._commands)
        os.close(self._replies)

    def resize(self, width, height):
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=height,
                  deviceScaleFactor=1, mobile=False)

    def visit(self, url):
        self.events.clear()
        self.call("Page.navigate", url=url)
        wait_until(lambda: self.value("document.readyState") == "complete", "the page")
        self.settle()

    def settle(self):
        self.value("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")

    def value(self, expression):
        result = self.call("Runtime.evaluate", expression=expression, returnByValue=True,
                           awaitPromise=True)
        assert "exceptionDetails" not in result, result
        return result["result"].get("value")

    def texts(self, selector):
        return self.value(f"[...document.querySelectorAll({selector!r})].map((e) => e.textContent)")

    def point(self, selector, text="", click=True):
        """Moves the mouse to the first such element whose text starts so."""
        x, y = self.value(f"""{{
            const node = [...document.querySelectorAll({selector!r})]
                .find((e) => e.textContent.startsWith({text!r}));
            node.scrollIntoView({{block: 'center'}});
            const box = node.getBoundingClientRect();
            [box.x + box.width / 2, box.y + box.height / 2]}}""")
        self.call("Input.dispatchMouseEvent", type="mouseMoved", x=x, y=y)
        for kind in ["mousePressed", "mouseReleased"] * click:
            self.call("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=1)
        self.settle()

    def errors(self):
        return [event["params"] for event in self.events
                if event["method"] in ("Runtime.exceptionThrown", "Log.entryAdded")]

    def requests(self):
        return [event["params"]["request"]["url"] for event in self.events
                if event["method"] == "Network.requestWillBeSent"]

    def screenshot(self, path):
        Path(path).write_bytes(base64.b64decode(self.call("Page.captureScreenshot")["data"]))
