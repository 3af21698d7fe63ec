"""A worker holds no more than it can start."""

import asyncio
import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import moorline
from moorline.testing import MemoryBroker, _virtual, eventually
from tests.support.matrix import AMQP10, any_url  # noqa: F401
from tests.support.tools import Gate, in_batches, receivers, waiting_dead
from tests.support.virtual import URL

on_brokers = pytest.mark.parametrize(
    "transport", ["memory", pytest.param("rabbitmq", marks=pytest.mark.broker), AMQP10]
)


def gated(gate, ran=None, **options):
    service = moorline.Service("s", **options)

    @service.on("work")
    @service.method
    async def work(n: int):
        if n >= 0:
            await gate.wait(n)
        elif ran is not None:
            ran.append(n)

    return service


def held(bus):
    return sum(each.unsettled for each in receivers(bus))


def sender(bus, kind, **options):
    if kind == "event":
        return lambda n: bus.publish("work", n)
    return lambda n: bus.client("s", **options).cast("work", n=n)


@pytest.mark.parametrize("transport", [pytest.param("rabbitmq", marks=pytest.mark.broker)])
async def test_a_crash_costs_only_the_casts_that_were_running(bus, processes):
    await (await processes.worker("shop")).drain()
    await in_batches(16, 1, lambda n: bus.client("shop").cast("once", n=n, seconds=99 * (n < 8)))
    first = await processes.worker("shop")
    await eventually(lambda: len(processes.noted("once")) == 8)
    first.kill()
    await processes.worker("shop")
    await eventually(lambda: len(processes.noted("once")) == 16, 10)
    assert len(await waiting_dead(bus, "shop", 8)) == 8


async def after_quick_work(send, ran):
    """Eight slow jobs, which follow many quick ones."""
    await in_batches(200, 50, lambda n: send(-1 - n))
    await eventually(lambda: len(ran) == 200)
    await in_batches(8, 8, send)


@on_brokers
@pytest.mark.parametrize("kind", ["cast", "event"])
async def test_no_job_waits_in_a_busy_worker_beside_an_idle_one(bus, connect, raw, kind):
    gates, ran = (Gate(), Gate()), []
    queue = "s" if kind == "cast" else "moorline.events.s.work"
    first, second = await connect(), await connect()
    async with first.serve(gated(gates[0], ran, concurrency=4), grace=0):
        await after_quick_work(sender(bus, kind), ran)
        await eventually(lambda: held(first) == 4 and raw.holds(queue, ready=4), 10)
        async with second.serve(gated(gates[1], concurrency=4), grace=0):
            await gates[1].reached(4)
            assert sorted(gates[0].arrived + gates[1].arrived) == list(range(8))
            for gate in gates:
                gate.open()
            await eventually(lambda: not held(first) and not held(second))
    assert await bus.dead_letters("s").count() == 0


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.sampled_from([2, 5, 20]))
def test_any_mix_of_quick_and_slow_casts_runs_once_within_the_concurrency(seed, concurrency):
    async def play(_):
        runs, running, loop = Counter(), set(), asyncio.get_running_loop()
        service = moorline.Service("s", concurrency=concurrency)

        @service.method
        async def work(n: int, seconds: float):
            runs[n] += 1
            running.add(n)
            assert len(running) <= concurrency
            await asyncio.sleep(seconds)
            running.remove(n)

        async with moorline.connect(URL) as bus, moorline.connect(URL) as worker:
            async with worker.serve(service, server="one"):
                casts = []
                for _ in range(4):
                    client = bus.client("s", server=random.choice([None, "one"]))
                    seconds = random.choice([0, 0, 0.2, 10])
                    for _ in range(random.randrange(3 * concurrency + 20 * (not seconds))):
                        cast = client.cast("work", n=len(casts), seconds=seconds)
                        casts.append(asyncio.create_task(cast))
                    await asyncio.sleep(random.uniform(0, 2))
                await asyncio.gather(*casts)
                while len(runs) < len(casts) or running:
                    assert held(worker) <= 2 * concurrency
                    assert loop.time() < 600
                    await asyncio.sleep(0.25)
            assert set(runs.values()) <= {1}
            assert await bus.dead_letters("s").count() == 0

    broker = MemoryBroker("virtual")
    try:
        _virtual.run(play, seed)
    finally:
        broker.discard()


@pytest.mark.parametrize("transport", ["memory"])
async def test_with_one_slot_the_casts_of_each_queue_keep_their_order(bus):
    service, seen = moorline.Service("s", concurrency=1), []

    @service.method
    async def work(n: int):
        seen.append(n)
        await asyncio.sleep(0.3 * (n < 0))

    async with bus.serve(service, server="one"):
        await sender(bus, "cast")(-1)
        await in_batches(4, 1, sender(bus, "cast", server="one"))
        await eventually(lambda: len(seen) == 5)
    assert seen == [-1, 0, 1, 2, 3]
