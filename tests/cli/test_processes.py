import asyncio
import json
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import aiohttp
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from moorline._cli.command_line import CommandLine
from moorline._cli.processes.supervisor import pause
from moorline.testing import eventually
from tests.support.processes import ROOT, Processes
from tests.support.tools import waiting_dead

RUN = "-m", "moorline", "run", "tests.support.supervised:service"
SERVICE = """
import moorline
from tests.support.processes import note

service = moorline.Service("app")
service.method(lambda: None, name="m")
"""


@pytest.fixture
def project(tmp_path):
    """Runs ``app.py`` of a folder of its own, on no broker."""
    with Processes("memory://", tmp_path) as processes:
        processes.cwd = tmp_path / "project"
        processes.cwd.mkdir()
        processes.write = lambda code: (processes.cwd / "app.py").write_text(SERVICE + code)
        processes.run = lambda *options, before=("-m", "moorline"): processes.start(
            *before, "run", "app:service", *options, PYTHONPATH=str(ROOT)
        )
        yield processes


async def serving(process, times):
    await eventually(
        lambda: process.output.count("serving app") >= times or process.poll() is not None, 60
    )
    assert process.poll() is None, process.output


def is_gone(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


async def get(process, path):
    port = re.search(r"127\.0\.0\.1:(\d+)/status", process.output)[1]
    async with aiohttp.request("GET", f"http://127.0.0.1:{port}/{path}") as response:
        return response.status, await response.text()


async def answers(process, path, expected):
    async def check():
        return await get(process, path) == expected

    await eventually(check)


async def metric(process, name):
    families = text_string_to_metric_families((await get(process, "metrics"))[1])
    samples = [each for family in families for each in family.samples if each.name == name]
    return {tuple(each.labels.values()): each.value for each in samples}


async def call_in_progress(bus, processes):
    gate = processes.folder / "gate"
    call = asyncio.ensure_future(bus.client("app").call("wait_for", path=str(gate)))
    await eventually(lambda: processes.noted("waiting"))
    return call, gate


def test_the_pause_before_a_replacement_doubles_up_to_half_a_minute():
    assert [pause(n, 1) for n in (0, 1, 2, 8, 10_000)] == [0.2, 0.4, 0.8, 30, 30]


@pytest.mark.oldest_broker  # which drops a worker that consumes a queue still being declared
async def test_one_port_tells_of_every_process_and_a_dead_one_is_replaced(bus, processes):
    run = processes.start(*RUN, "--processes=2", "--status-port=0")
    await serving(run, 2)
    assert run.output.index("serving app") < run.output.index("process 2 has started")
    await answers(run, "ready", (200, "ready\n"))
    first, second = processes.noted("imported")
    pids = [await bus.client("app").call("pid") for _ in range(10)]
    handled = {("1",): pids.count(first), ("2",): pids.count(second)}
    assert (await metric(run, "moorline_handled_total"), set(pids)) == (handled, {first, second})
    assert (await metric(run, "moorline_queue_consumers"))[("app",)] == 2

    os.kill(second, signal.SIGKILL)
    await run.says("process 2 was ended by signal 9")
    code, why = await get(run, "ready")
    assert (code, why[:9], await get(run, "live")) == (503, "process 2", (200, "live\n"))
    await answers(run, "ready", (200, "ready\n"))
    status = json.loads((await get(run, "status"))[1])
    third = processes.noted("imported")[2]
    assert [(p["pid"], p["restarts"]) for p in status["processes"]] == [(first, 0), (third, 1)]
    assert await metric(run, "moorline_handled_total") == handled | {("2",): 0}
    assert await metric(run, "moorline_process_restarts_total") == {("1",): 0, ("2",): 1}

    call, gate = await call_in_progress(bus, processes)
    os.killpg(run.pid, signal.SIGINT)  # as Ctrl-C does, so each worker gets two signals
    await eventually(lambda: run.output.count(": stopping\n") == 2)
    os.kill(processes.noted("waiting")[0], signal.SIGTERM)
    gate.touch()
    assert (await call, await run.exit_code()) == ("finished", 0)
    assert (set(processes.noted("exited")), "Traceback" in run.output) == ({first, third}, False)


async def test_workers_drain_and_end_when_their_supervisor_is_killed(bus, processes):
    run = processes.start(*RUN, "--processes=2")
    await serving(run, 2)
    call, gate = await call_in_progress(bus, processes)
    run.kill()
    await eventually(lambda: run.output.count(": stopping") == 2, 10)
    gate.touch()
    assert await call == "finished"
    await eventually(lambda: all(map(is_gone, processes.noted("imported"))))


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
async def test_a_blocked_worker_fails_liveness_and_is_not_left_behind(bus, processes, ending):
    run = processes.start(*RUN, "--processes=1", "--status-port=0", "--grace=0")
    await serving(run, 1)
    await bus.client("app").cast("block_the_loop")
    (pid,) = await eventually(lambda: processes.noted("blocking"))
    live, up = await asyncio.gather(get(run, "live"), metric(run, "moorline_process_up"))
    assert (live, up) == ((503, "process 1 does not answer\n"), {("1",): 0})
    run.send_signal(ending)
    await eventually(lambda: is_gone(pid), 10)
    assert await run.exit_code() == (1 if ending == signal.SIGTERM else -ending)


@pytest.mark.slow
@pytest.mark.parametrize(("options", "code"), [(["--grace=0"], 1), ([], 130)])
async def test_a_frozen_worker_is_killed_after_the_grace_or_a_second_signal(project, options, code):
    project.write("import os; note('pid', os.getpid())")
    run = project.run("--processes=1", *options)
    await serving(run, 1)
    os.kill(pid := project.noted("pid")[0], signal.SIGSTOP)
    run.terminate()
    if not options:
        await run.says("stopping the")
        run.send_signal(signal.SIGINT)
    assert (await run.exit_code(10), is_gone(pid)) == (code, True)


@pytest.mark.parametrize(
    ("code", "options", "exit_code", "cause"),
    [
        ("del service", [], 2, "no moorline.Service named"),
        pytest.param("1 / 0", [], 1, "ZeroDivisionError", marks=pytest.mark.slow),
        pytest.param("", ["--url=localhost"], 2, "starts with", marks=pytest.mark.slow),
        pytest.param("", ["--url=x", "--reload"], 2, "starts with", marks=pytest.mark.slow),
        pytest.param(
            "", ["--processes=0"], 2, "Invalid value for '--processes'", marks=pytest.mark.slow
        ),
    ],
)
async def test_a_mistake_at_the_first_start_ends_the_whole_and_shows_once(
    project, code, options, exit_code, cause
):
    project.write(code)
    run = project.run("--processes=3", *options)
    assert (await run.exit_code(20), run.output.count(cause)) == (exit_code, 1)


@pytest.mark.slow
async def test_a_status_port_that_is_taken_starts_no_worker(project):
    project.write("note('imported', 1)")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        run = project.run("--processes=2", f"--status-port={taken.getsockname()[1]}")
        assert await run.exit_code() == 2
    assert ("cannot serve status" in run.output, project.noted("imported")) == (True, [])


@pytest.mark.slow
async def test_a_replacement_that_cannot_start_is_tried_ever_more_slowly(project):
    project.write("import os; note('pid', os.getpid())")
    run = project.run("--processes=1")
    await serving(run, 1)
    project.write("del service")
    os.kill(project.noted("pid")[0], signal.SIGKILL)
    await eventually(lambda: run.output.count("exited with code 2") >= 3)
    pauses = [float(each) for each in re.findall(r"replacing it in (\S+) s", run.output)]
    assert (sorted(pauses), pauses[3] >= 0.8) == (pauses, True)
    project.write("")
    await serving(run, 2)
    await run.drain()


@pytest.mark.slow
async def test_what_a_worker_forked_does_not_hide_its_death(project):
    project.write("import os, signal\nnote('pid', os.getpid())\nif not os.fork(): signal.pause()")
    run = project.run("--processes=1")
    await serving(run, 1)
    os.kill(project.noted("pid")[0], signal.SIGKILL)
    await serving(run, 2)


@pytest.mark.slow
async def test_a_script_that_forwards_to_the_command_prepares_every_worker(project):
    (project.cwd / "manage.py").write_text(
        "import builtins, sys\nfrom moorline._cli import main\n"
        "builtins.PREPARED = sys.argv.pop(1)\nmain()"
    )
    project.write("note('prepared', PREPARED)")
    run = project.run("--processes=2", before=("manage.py", "moorline"))
    await serving(run, 2)
    await run.drain()
    assert project.noted("prepared") == ["moorline"] * 2


@pytest.mark.slow
async def test_workers_are_traced_under_opentelemetry_instrument(bus, processes):
    run = processes.start(
        str(Path(sys.executable).with_name("opentelemetry-instrument")),
        *("--traces_exporter=console", "--metrics_exporter=none", "--logs_exporter=none"),
        *(sys.executable, *RUN, "--processes=2", "--log-format=json"),
    )
    await serving(run, 2)
    await bus.publish("plain")
    await run.says("in a thread")
    await run.drain()
    line = json.loads(next(each for each in run.output.splitlines() if "in a thread" in each))
    assert f'"span_id": "0x{line["span_id"]}"' in run.output


@pytest.mark.slow
async def test_an_applications_metrics_are_labelled_with_their_process(project):
    project.write(
        "import prometheus_client as p\np.Histogram('h', '', ['process']).labels('x').observe(1)"
    )
    run = project.run("--processes=2", "--status-port=0")
    await serving(run, 2)
    assert await metric(run, "h_count") == {("x", "1"): 1, ("x", "2"): 1}
    assert (await get(run, "metrics"))[1].count("# TYPE h histogram") == 1


@pytest.mark.parametrize("options", [[], pytest.param(["--processes=1"], marks=pytest.mark.slow)])
async def test_a_stuck_process_drains_what_it_can_and_is_replaced(bus, processes, options):
    run = processes.start(*RUN, "--grace=60", "--status-port=0", *options)
    await serving(run, 1)
    call, gate = await call_in_progress(bus, processes)
    await asyncio.gather(bus.publish("hang"), bus.publish("hang"))
    await run.says("app is stuck")
    gate.touch()
    assert await call == "finished"
    await eventually(lambda: run.output.count("serving app") == 2, 30)
    old, new = processes.noted("imported")
    assert (await bus.client("app").call("pid"), processes.noted("exited")) == (new, [old])
    assert (old == new) == (not options)
    await waiting_dead(bus, "app", 2)
    await run.drain()


@pytest.mark.slow
async def test_a_signal_while_a_stuck_process_drains_ends_it_for_good(bus, processes):
    run = processes.start(*RUN, "--grace=60")
    await serving(run, 1)
    call, gate = await call_in_progress(bus, processes)
    await asyncio.gather(bus.publish("hang"), bus.publish("hang"))
    await run.says("app is stuck")
    run.terminate()
    gate.touch()
    assert (await call, await run.exit_code(20)) == ("finished", 0)
    assert len(processes.noted("imported")) == 1


async def test_reload_follows_the_code_through_a_syntax_error(project):
    project.write("note('version', 1)")
    run = project.run("--reload")
    await serving(run, 1)
    project.write("def broken(:")
    await run.says("waiting for a change")
    project.write("note('version', 'two')")
    await serving(run, 2)
    await run.drain()
    assert (project.noted("version"), run.output.count("SyntaxError")) == ([1, "two"], 1)


@pytest.mark.slow
async def test_reload_waits_out_a_first_start_that_fails_and_stops_at_a_signal(project):
    project.write("def broken(:")
    run = project.run("--reload", "--processes=2")
    await run.says("waiting for a change")
    project.write("")
    await serving(run, 2)
    project.write("del service")
    await eventually(lambda: run.output.count("waiting for a change") == 2)
    await run.drain()


@pytest.mark.slow
async def test_reload_without_its_extra_says_what_to_install(project):
    script = "import sys; sys.modules['watchfiles'] = None; import moorline.__main__"
    run = project.run("--reload", before=("-c", script))
    assert (await run.exit_code(), "[reload] extra" in run.output) == (2, True), run.output


def test_opentelemetrys_hook_is_put_back_on_the_path_of_workers(monkeypatch):
    hook = "/lib/opentelemetry/instrumentation/auto_instrumentation"
    module = SimpleNamespace(__file__=f"{hook}/sitecustomize.py")
    monkeypatch.setitem(sys.modules, "sitecustomize", module)
    for path in ("/app", f"{hook}:/app"):
        monkeypatch.setenv("PYTHONPATH", path)
        assert CommandLine.of_this_process().environment["PYTHONPATH"] == f"{hook}:/app"


def test_a_worker_does_not_load_the_other_commands():
    script = (
        "import atexit, sys; atexit.register(lambda: print(*sys.modules)); import moorline.__main__"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script, "run", "--help"], text=True)
    assert "moorline._cli.commands.run" in loaded
    assert not {"moorline.links", "moorline.testing", "http.client"} & {*loaded.split()}
