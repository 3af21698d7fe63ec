"""Subscriptions with a limit on their starts."""

import asyncio
import math
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

import moorline
from moorline._handling.rate import RateLimit
from moorline.testing import eventually
from tests.support.matrix import any_url, everywhere  # noqa: F401
from tests.support.tools import ends_by
from tests.support.virtual import URL, in_virtual_time


def busiest_second(starts):
    return max(sum(first <= each < first + 1 - 1e-9 for each in starts) for first in starts)


@given(
    st.sampled_from([0.5, 1, 2.5, 3, 10]),
    st.lists(st.tuples(st.floats(0, 1), st.sampled_from(["ask", "ask", "start", "skip"]))),
)
def test_no_second_has_more_starts_however_late_each_is(rate, steps):
    limit, now, permits, starts = RateLimit(rate), 0.0, 0, [-10.0]
    for pause, step in steps:
        now += pause
        if step == "ask" and not limit.delay(now):
            limit.acquire(now)
            permits += 1
        while step != "ask" and permits:
            limit.release(now, used=step == "start")
            starts += [now] * (step == "start")
            permits -= 1
    assert busiest_second(starts) <= math.ceil(rate)


@pytest.mark.parametrize(("rate", "batch"), [(0.5, None), (2.5, None), (20, None), (2, 3)])
def test_a_backlog_starts_at_the_rate(rate, batch):
    service, starts = moorline.Service("s"), []

    @service.on("e", rate=rate, batch=batch, retry=moorline.Retry(attempts=1))
    async def handle(payload):
        starts.append(asyncio.get_running_loop().time())
        if batch and len(payload) > 1:  # the parts of a split batch count too
            raise ValueError

    @in_virtual_time
    async def run(net, broker):
        async with moorline.connect(URL) as bus, bus.serve(service):
            await asyncio.gather(*(bus.publish("e", n) for n in range(41)))
            await asyncio.sleep(100)

    run()
    assert len(starts) >= 41
    assert busiest_second(starts) == math.ceil(rate)
    assert starts[40] - starts[0] == pytest.approx(40 / rate, rel=0.03)


@in_virtual_time
async def test_starts_that_were_held_up_do_not_come_in_a_burst(net, broker):
    service, starts, opened = moorline.Service("s"), [], asyncio.Event()

    async def connection():
        await opened.wait()

    @service.on("e", rate=3, prefetch=50)
    async def handle(_=moorline.Depends(connection)):
        starts.append(asyncio.get_running_loop().time())

    async with moorline.connect(URL) as bus, bus.serve(service):
        await asyncio.gather(*(bus.publish("e") for _ in range(20)))
        await asyncio.sleep(10)
        opened.set()
        await asyncio.sleep(10)
    assert (len(starts), busiest_second(starts)) == (20, 3)


@everywhere
async def test_other_workers_get_what_one_cannot_start_and_its_stop_does_not_wait(connect):
    slow, fast, first, rest = moorline.Service("s", prefetch=64), moorline.Service("s"), [], []
    slow.on("e", name="h", rate=0.01)(lambda n: first.append(n))
    fast.on("e", name="h")(lambda n: rest.append(n))
    one, two = await connect(), await connect()
    async with one.serve(slow) as worker:
        for n in range(20):
            await one.publish("e", n)
        async with two.serve(fast):
            await eventually(lambda: first and len(rest) >= 17)
            with ends_by(1):
                await worker.stop()
            await eventually(lambda: len(rest) == 19)
    assert first == [0]


async def test_a_test_can_advance_through_a_rate(moorline_bus, moorline_broker):
    service, starts = moorline.Service("s"), []
    service.on("e", name="h", rate=1 / 60)(lambda: starts.append(time.monotonic()))
    async with moorline_bus.serve(service):
        for _ in range(10):
            await moorline_bus.publish("e")
        await moorline_broker.advance(310)
        assert len(starts) == 6
