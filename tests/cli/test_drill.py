import asyncio
import json
import os
from contextlib import ExitStack, asynccontextmanager

import pytest
from typer.testing import CliRunner

from moorline._cli import make_app
from moorline._cli.drill.checker import check
from moorline._cli.drill.history import Crash, Fault, History, Sample, Seen, Sent, Tick
from moorline._cli.drill.report import Report
from moorline._cli.drill.simulation import _Simulation, simulate
from tests.support.broken import BUILDS, no_asking_again
from tests.support.matrix import sized
from tests.support.processes import ROOT, Processes


def violated(history):
    return {each.guarantee: each.examples for each in check(history) if each.violations}


@pytest.fixture(autouse=True)
def _quiet(caplog):
    caplog.set_level("ERROR", "moorline")


@pytest.mark.timeout(3600)
@sized("seeds", 15, 200, 5000)
def test_seeded_fault_schedules_violate_nothing(seeds):
    for seed in range(seeds):
        assert not violated(simulate(seed)), f"moorline drill --simulate 1 --seed {seed}"


@pytest.mark.timeout(600)
@sized("seeds", 5, 200)
def test_restarting_every_worker_just_after_a_freeze_violates_nothing(seeds, monkeypatch):
    freeze = _Simulation.freeze

    @asynccontextmanager
    async def freeze_and_restart(self):
        async with freeze(self) as target:
            await asyncio.sleep(self.chance.uniform(0, 10))
            async with self.rolling_restart():
                yield target

    monkeypatch.setattr(_Simulation, "freeze", freeze_and_restart)
    for seed in range(seeds):
        assert not violated(simulate(seed, ["freeze"])), seed


@pytest.mark.parametrize("seed", [7, 10])
def test_a_seed_replays_exactly(seed):
    first, second = simulate(seed), simulate(seed)
    assert (first.sent, first.seen, first.faults) == (second.sent, second.seen, second.faults)
    assert first.sent != simulate(seed + 1).sent


@pytest.mark.parametrize(
    ("build", "fault", "guarantee"), [*BUILDS, (no_asking_again, "freeze,full-queue", "idempotent")]
)
def test_a_broken_build_is_caught_and_its_seed_printed(build, fault, guarantee):
    with ExitStack() as stack:
        for patch in build():
            stack.enter_context(patch)
        done = CliRunner().invoke(make_app(), f"drill --simulate 10 --seed 1 --faults {fault}")
    assert (done.exit_code, guarantee in done.stdout) == (1, True), done.stdout
    assert "replay: moorline drill --simulate 1 --seed " in done.stdout


FAULT = Fault("cut", "x", 0, 0, 1, True)


@pytest.mark.parametrize(
    ("entries", "word"),
    [
        ([Sent("event", 1, 0, 1, "ok")], "never arrived"),
        ([Sent("link", 1, 0, 1, "ok")], "never arrived"),
        ([Sent("cast", 1, 0, 1, "ok"), Fault("deleted-queue", "near", 9, 9, 9, True)], "never"),
        ([Seen("once", 1, 0), Seen("once", 1, 1)], "ran 2 times"),
        ([Sent("once", 1, 0, 1, "not sent"), Seen("once", 1, 0)], "yet raised"),
        ([Sent("once", 1, 0, 1, "ok")], "without running"),
        ([Sent("once", 1, 0, 40, "unknown")], "took 40"),
        ([Sent("again", 1, 0, 1, "unknown")], "failed after 1"),
        ([Sent("again", 1, 0, 30, "unknown")], "failed after 30"),
        ([Sent("outbox", 1, 0, 1, "rolled back"), Seen("outbox", 1, 2)], "rolled back"),
        ([Seen("outbox", 9, 1), Seen("outbox", 1, 2)], "same key"),
        (
            [Sent("ordered", n, 0, 1, "ok") for n in (1, 9)]
            + [Seen("ordered", n, 2) for n in (9, 1)],
            "same key",
        ),
        ([Sent("ordered", 1, 0, 1, "ok")], "never arrived"),
        ([Sent("delayed", 1, 0, 1, "ok"), Seen("delayed", 1, 1)], "early"),
        ([Sent("delayed", 1, 0, 1, "ok")], "never arrived"),
        ([Tick(5, 0), Tick(5, 1)], "ran 2 times"),
        ([Tick(5, 0), Tick(10, 5)], "4 ticks were missed"),
        ([Crash("relay", "its process ended")], "ended"),
        ([Sample("r", 1, at, at * 10**5, 9, 2, 0) for at in range(600)], "memory of r grew"),
        ([Sample("r", 1, at, 1, at // 50, 2, 0) for at in range(600)], "descriptors of r grew"),
        ([Sample("r", 1, 0, 1, 9, 5, 0)], "5 connections"),
    ],
)
def test_each_kind_of_violation_is_found(entries, word):
    history = History(30)
    for entry in (FAULT, *entries):
        history.note(entry)
    [[example]] = violated(history).values()
    assert word in example


def test_the_report_puts_a_violation_first_and_as_text(tmp_path):
    history = simulate(1)
    history.note(Crash("worker", "<script>boom</script>"))
    Report.of(history, "memory", 1).write(tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert page.index("&lt;script&gt;boom") < page.index("Held") < page.index("<svg")
    assert not any(outside in page for outside in ("<script", "src=", "href=", "http"))
    assert json.loads((tmp_path / "report.json").read_bytes())["passed"] is False


async def drill(tmp_path, *options, **env):
    with Processes("amqp://the-drill-never-dials-this.invalid/", tmp_path) as processes:
        running = processes.start(
            "-m", "moorline", "drill", "--out", tmp_path / "out", *options, **env
        )
        code = await running.exit_code(600)
    return code, json.loads((tmp_path / "out/report.json").read_bytes())


@pytest.mark.broker
@pytest.mark.own_cluster
@pytest.mark.slow
@pytest.mark.timeout(600)  # a drill that misses a message waits four minutes before it says which
async def test_a_drill_on_a_real_cluster_passes(tmp_path):
    code, report = await drill(
        tmp_path, "--minutes=0.2", "--faults=deleted-exchange,cut", "--rate=10"
    )
    assert (code, report["passed"], len(report["verdicts"])) == (0, True, 10)
    assert {each["kind"] for each in report["faults"]} <= {"deleted-exchange", "cut"}


@pytest.mark.drill
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("build", "fault", "guarantee"), BUILDS)
async def test_a_broken_build_is_caught_on_a_real_cluster(tmp_path, build, fault, guarantee):
    (tmp_path / "sitecustomize.py").write_text(
        f"from tests.support.broken import {build.__name__} as build\n"
        "for patch in build(): patch.start()\n"
        "from moorline._cli.drill import injector as i; i._DRAIN = i._RECOVERY = 20\n"
    )
    path = os.pathsep.join(map(str, (tmp_path, ROOT)))
    options = "--minutes=0.7", f"--faults={fault}", "--rate=200"
    code, report = await drill(tmp_path, *options, PYTHONPATH=path)
    assert code == 1
    assert any(guarantee in each["guarantee"] for each in report["verdicts"] if each["violations"])


@pytest.mark.drill
async def test_a_broker_that_cannot_be_mended_ends_the_drill_with_a_report(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "from moorline.testing import ClusterError, Node\n"
        "def fail(node): raise ClusterError('its replicas stay behind')\n"
        "Node.wait_caught_up = fail\n"
    )
    code, report = await drill(tmp_path, "--faults=kill", "--rate=10", PYTHONPATH=str(tmp_path))
    assert (code, report["passed"], len(report["faults"])) == (1, True, 1)


def test_a_mistaken_option_starts_nothing(tmp_path):
    (tmp_path / "kept").touch()
    for options, reason in (("--faults freze", "freeze"), (f"--out {tmp_path}", "not empty")):
        assert reason in str(CliRunner().invoke(make_app(), f"drill {options}").exception)
