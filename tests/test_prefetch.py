"""A worker holds no more than it can soon start."""

import asyncio
import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import moorline
from moorline._drill import virtual
from moorline.testing import MemoryBroker, eventually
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


@on_brokers
@pytest.mark.parametrize("kind", ["cast", "event"])
async def test_a_worker_that_was_quick_hands_back_what_waits_to_an_idle_one(
    bus, connect, raw, kind, monkeypatch
):
    monkeypatch.setattr("moorline._work.scheduler.QUICK", 60)
    gates, ran, send = (Gate(), Gate()), [], sender(bus, kind)
    queue = "s" if kind == "cast" else "moorline.events.s.work"
    first, second = await connect(), await connect()
    async with first.serve(gated(gates[0], ran, concurrency=4), grace=0):
        await in_batches(200, 50, lambda n: send(-1 - n))
        await eventually(lambda: len(ran) == 200)
        await in_batches(8, 8, send)
        await eventually(lambda: held(first) == 4 and raw.holds(queue, ready=4), 10)
        async with second.serve(gated(gates[1], concurrency=4), grace=0):
            await gates[1].reached(4)
            assert sorted(gates[0].arrived + gates[1].arrived) == list(range(8))
            for gate in gates:
                gate.open()
            await eventually(lambda: not held(first) and not held(second))
        await send(8)
        await gates[0].reached(5)
    assert await bus.dead_letters("s").count() == 0


@on_brokers
async def test_quick_methods_get_twice_as_many_as_can_run(bus, connect, monkeypatch):
    monkeypatch.setattr("moorline._work.scheduler.QUICK", 60)  # also on a busy machine
    most, service, worker = [0], moorline.Service("s", concurrency=4), await connect()

    @service.method
    async def work():
        most[0] = max(most[0], held(worker))

    async with worker.serve(service):
        await in_batches(400, 40, lambda _: bus.client("s").call(work))
    assert 4 < most[0] <= 12
    assert worker.health().counters.unvouched == 0


@on_brokers
async def test_requests_for_a_busy_server_wait_in_its_queue_and_get_their_turn(bus, connect, raw):
    gate, worker = Gate(), await connect()
    async with worker.serve(gated(gate, concurrency=2), server="one", grace=0):
        await in_batches(40, 1, sender(bus, "cast"))
        await in_batches(2, 1, lambda n: sender(bus, "cast", server="one")(100 + n))
        await eventually(lambda: held(worker) == 2 and raw.holds("s.one", ready=2), 10)
        gate.open()
        await gate.reached(42)
    assert sorted(gate.arrived) == [*range(40), 100, 101]


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.sampled_from([2, 5, 20]))
def test_any_mix_of_quick_and_slow_casts_runs_once_and_none_is_held_for_long(seed, concurrency):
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
            async with worker.serve(service, server="one") as serving:
                scheduler, casts = serving._parts[0].scheduler, []
                for _ in range(4):
                    client = bus.client("s", server=random.choice([None, "one"]))
                    seconds = random.choice([0, 0, 0.2, 10])
                    for _ in range(random.randrange(3 * concurrency + 20 * (not seconds))):
                        cast = client.cast("work", n=len(casts), seconds=seconds)
                        casts.append(asyncio.create_task(cast))
                    await asyncio.sleep(random.uniform(0, 2))
                await asyncio.gather(*casts)
                while len(runs) < len(casts) or running:
                    oldest = scheduler.oldest(lambda _: True)
                    assert oldest is None or loop.time() - oldest.arrived < 4  # with round trips
                    assert loop.time() < 600
                    await asyncio.sleep(0.25)
            assert set(runs.values()) <= {1}
            assert await bus.dead_letters("s").count() == 0

    broker = MemoryBroker("virtual")
    try:
        virtual.run(play, seed)
    finally:
        broker.discard()


@pytest.mark.parametrize("transport", ["memory"])
async def test_a_worker_goes_on_while_what_it_hands_back_cannot_be_published(bus, moorline_broker):
    service, done = moorline.Service("s"), []

    @service.on("work", concurrency=4)
    async def work(n: int):
        if n >= 100:
            moorline_broker.block()
            await asyncio.sleep(0.2)
        done.append(n)

    async with bus.serve(service):
        pass
    await in_batches(124, 1, sender(bus, "event"))
    async with bus.serve(service):
        await eventually(lambda: len(done) >= 124 - 8, 10)
        moorline_broker.block = lambda: None
        moorline_broker.unblock()
        await eventually(lambda: sorted(done) == list(range(124)))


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
