"""Schedules as a user sees them."""

import itertools

import moorline
from moorline.testing import eventually
from tests.support.matrix import any_url, everywhere  # noqa: F401


def ticking(ticks, seconds=60, **options):
    service = moorline.Service("s")

    @service.every(seconds, **options)
    async def job(context: moorline.Context):
        ticks.append(context.tick)

    return service


def gaps(ticks):
    return [(b - a).total_seconds() for a, b in itertools.pairwise(ticks)]


@everywhere
async def test_each_tick_runs_once_while_workers_come_and_go(connect):
    ticks = []
    buses = [await connect() for _ in range(3)]
    workers = [await bus.serve(ticking(ticks, 0.1)).__aenter__() for bus in buses]
    for worker in workers:
        enough = len(ticks) + 2
        await eventually(lambda: len(ticks) >= enough)  # noqa: B023
        assert all(bus.health() for bus in buses)
        await worker.stop()
    assert set(gaps(ticks)) == {0.1}
