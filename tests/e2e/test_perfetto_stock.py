"""Real producers under kymo, beside the same under Perfetto's own daemon."""

import os
from pathlib import Path
from signal import SIGINT

import pytest
from harness import Trace, chromium, need_root, peer, program, run, start, wait_until

TICKS = 150
PAGE = f"""data:text/html,<script>
let n = 0, timer = setInterval(() => {{
    performance.mark('tick ' + ++n);
    if (n == {TICKS}) {{ clearInterval(timer); console.log('finis' + 'hed'); }}
}}, 20)</script>"""


def browser(profile):
    return (*chromium(profile), "--enable-features=EnablePerfettoSystemTracing",
            "--enable-logging=stderr", "--remote-debugging-port=0", PAGE)


def await_page(process):
    wait_until(lambda: '"finished"' in process.stderr, "the page to finish")


def under_traced(folder):
    programs = peer("perfetto")
    env = {f"PERFETTO_{side}_SOCK_NAME": folder / side for side in ("PRODUCER", "CONSUMER")}
    start(programs / "traced", env=env)
    wait_until(lambda: all(map(os.path.exists, env.values())), "traced's sockets")
    Path("config").write_text('buffers { size_kb: 65536 } '
                              'data_sources { config { name: "track_event" } }')
    client = start(programs / "perfetto", "--txt", "-c", "config", "-o", "stock", env=env)
    wait_until(lambda: "STARTED" in run(programs / "perfetto", "--query", env=env).stdout,
               "the recording to start")
    process = start("unshare", "-n", *browser("stock-profile"), env=env)
    await_page(process)
    client.stop()
    process.stop()
    return Trace("stock")


def under_kymo():
    process = start("unshare", "-n", program("kymo"), "record", "-o", "ours",
                    "--sources", "procs,spans,sched", "--", *browser("profile"))
    await_page(process)
    return Trace("ours", process.stop(SIGINT))


def facts(trace):
    ticks = trace.column("select cast(substr(name, 6) as int) from slice "
                         "where name like 'tick %' order by ts")
    assert ticks == list(range(ticks[0], TICKS + 1))
    common = trace.column("select name from slice where category != 'kymo' "
                          "group by name having count(*) >= 500")
    processes = trace.value("select count(distinct upid) from slice join thread_track t "
                            "on t.id = track_id join thread using (utid)")
    return set(common), set(trace.column("select distinct name from slice")), processes


@pytest.mark.plain
def test_chromium_records_as_under_traced(tmp_path_factory):
    need_root()
    stock = under_traced(tmp_path_factory.mktemp("s"))
    common, _, stock_processes = facts(stock)
    stock_problems = stock.problems()

    ours = under_kymo()
    _, every_name, processes = facts(ours)
    assert common and common <= every_name
    assert min(processes, stock_processes) >= 4
    ours.assert_healthy(allow=list(stock_problems))
    assert ours.rows("select tid from thread where tid group by tid having count(*) > 1 "
                     "and tid in (select tid from thread join thread_track t using (utid) "
                     "join slice on t.id = track_id)") == []
    assert ours.value("select count(*) from sched where utid = (select utid from slice s join "
                      "thread_track t on t.id = track_id where s.name = ?)", f"tick {TICKS}") > 0
