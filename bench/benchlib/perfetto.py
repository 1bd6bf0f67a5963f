"""Records with Perfetto's own daemons and client, on private sockets."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from .process import WITH_TRACEFS, Process, Unavailable, peer, run, wait_until

TRACEFS = "/sys/kernel/tracing"


@dataclass
class Perfetto:
    """A recording. Its figures are set when its `with` block ends."""

    file: Path
    env: dict[str, str] = field(default_factory=dict)  # leads a producer to the daemon
    cpu_s: float = 0  # of both daemons, from the start of tracing until the file is complete
    peak_bytes: int = 0  # the sum of both daemons' peaks


@contextlib.contextmanager
def private_tracefs() -> Iterator[tuple[str, ...]]:
    """A command prefix under which a new ftrace instance, switched off, stands in for tracefs.

    traced_probes would otherwise reconfigure and clear the machine's main instance.
    """
    instance = f"{TRACEFS}/instances/perfetto-bench-{os.getpid()}"
    run(*WITH_TRACEFS, "mkdir", instance)
    try:
        script = f'echo 0 >"$0/tracing_on" && mount --bind "$0" {TRACEFS} && exec "$@"'
        yield (*WITH_TRACEFS, "sh", "-c", script, instance)
    finally:
        run(*WITH_TRACEFS, "rmdir", instance)


@contextlib.contextmanager
def perfetto(config: str, file: Path | str = "perfetto.pftrace") -> Iterator[Perfetto]:
    """Records a TraceConfig, given as text and with no duration, while the block runs."""
    if os.geteuid() != 0:
        raise Unavailable("Perfetto's daemons need root")
    programs = peer("perfetto")
    recording = Perfetto(Path(file).resolve())
    recording.file.unlink(missing_ok=True)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        with_instance = stack.enter_context(private_tracefs())
        env = {f"PERFETTO_{side}_SOCK_NAME": str(folder / side)
               for side in ("PRODUCER", "CONSUMER")}
        recording.env = env
        (folder / "config").write_text(config)

        def start(*command: object) -> Process:
            return stack.enter_context(Process(*command, env=env))

        def state() -> str:
            return run(programs / "perfetto", "--query", env=env).stdout

        def tracing() -> bool:
            if client.popen.poll() is not None:
                raise RuntimeError(f"perfetto ended early:\n{client.output()[1]}")
            return bool(re.search(r"^\d+ +\d+ +STARTED", state(), re.M))

        daemons = [start(programs / "traced")]
        wait_until(lambda: all(map(os.path.exists, env.values())))
        daemons.append(start(*with_instance, programs / "traced_probes"))
        wait_until(lambda: "linux.ftrace" in state())
        client = start(programs / "perfetto", "--txt", "-c", folder / "config",
                       "-o", recording.file)
        wait_until(tracing)
        if "linux.ftrace" in config:
            switch = Path(f"/proc/{daemons[1].pid}/root{TRACEFS}/tracing_on")
            wait_until(lambda: switch.read_text() == "1\n")

        before_s = sum(daemon.cpu_s() for daemon in daemons)
        yield recording
        client.popen.terminate()
        client.wait()
        recording.cpu_s = sum(daemon.cpu_s() for daemon in daemons) - before_s
        recording.peak_bytes = sum(daemon.peak_bytes() for daemon in daemons)
