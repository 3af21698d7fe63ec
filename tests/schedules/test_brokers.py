"""What schedules need of a real broker."""

import asyncio
import json
import time

import pytest

from moorline.testing import eventually
from tests.support.logins import operator_fixture  # noqa: F401
from tests.support.matrix import any_url, everywhere  # noqa: F401
from tests.support.ticking import STATUS, WrongClock, gaps, ticking

pytestmark = pytest.mark.each_broker


@everywhere
async def test_each_tick_runs_once_while_workers_leave_whatever_their_clocks_say(connect, raw, api):
    async def note_time():
        late.append(time.time() - ticks[-1].timestamp())

    ticks, late = [], []
    buses = [await connect() for _ in range(3)]
    if api == "asyncio":
        WrongClock(buses[1], 300)
    workers = [await bus.serve(ticking(ticks, 0.1, note_time)).__aenter__() for bus in buses]
    for worker in workers:
        await eventually(lambda enough=len(ticks) + 2: len(ticks) >= enough)  # noqa: B008
        assert all(bus.health() for bus in buses)
        await worker.stop()
    assert set(gaps(ticks)) == {0.1}
    assert min(late) > -2
    assert json.loads((await raw.take(STATUS)).body)["rule"] == {"every": 0.1}


@pytest.mark.parametrize("transport", [pytest.param("rabbitmq", marks=pytest.mark.broker)])
async def test_it_runs_with_what_export_prints_and_is_pruned_once_removed(
    cluster, operator, processes, tmp_path
):
    user, target = operator.add_user(), "tests.support.services:clockwork"
    export = "topology", "export", target, "--user", user, "--vhost", operator.vhost
    printed = (await processes.command(*export))[1]
    await asyncio.to_thread(cluster.api, "POST", "definitions", json.loads(printed))
    worker = await processes.worker("clockwork", "--url", f"{operator.url_of(user)}?declare=false")
    await eventually(lambda: processes.noted("second"))
    await worker.drain()
    (tmp_path / "app.py").write_text(
        "import moorline\ns = moorline.Service('clockwork')\ns.every(5, name='other')(lambda: 0)"
    )
    prune = "topology", "prune", "app:s", "--yes", "--management", operator.management
    code, said, _ = await processes.command(*prune, cwd=tmp_path)
    assert (code, operator.names("queues")) == (0, {"moorline.workers.clockwork"}), said


@pytest.mark.slow
@pytest.mark.own_node
@pytest.mark.parametrize("transport", [pytest.param("rabbitmq", marks=pytest.mark.broker)])
async def test_it_goes_on_when_the_broker_comes_back_empty(cluster, connect):
    ticks = []
    a, b = [(await connect(cluster.url)).serve(ticking(ticks, 0.5)) for _ in range(2)]
    async with a, b:
        await eventually(lambda: ticks)
        await asyncio.to_thread(cluster.wipe)
        await eventually(lambda enough=len(ticks) + 3: len(ticks) >= enough, 30)  # noqa: B008
    assert min(gaps(ticks)) == 0.5
