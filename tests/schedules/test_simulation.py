"""Schedules under faults, in virtual time."""

import asyncio
import random
import time
from contextlib import AsyncExitStack

import pytest

import moorline
from moorline._transport.interface import Fault
from moorline.testing import MemoryBroker, _virtual
from tests.support.matrix import sized
from tests.support.simulated import process
from tests.support.ticking import CLAIMS, WrongClock, gaps, ticking
from tests.support.virtual import URL, in_virtual_time

#: The most ticks that each may cost.
COSTS = {"restart": 0, "kill": 1, "cut": 1, "silence": 2, "node": 1, "alarm": 1, "wipe": 10}


async def play(net, broker, fault_count):
    ticks, early = [], []

    async def work():
        early.append(ticks[-1].timestamp() - time.time())
        await asyncio.sleep(random.uniform(0, 0.3))

    def make_service(worker):
        WrongClock(worker.bus, random.choice([0, 0.4, 300, -300]))
        return ticking(ticks, 1, work)

    async def inject(fault):
        leader = broker._state.queues[CLAIMS].consumers[0].push.__self__._connection
        name = next(each.process for each in net.connections if each._inner is leader)
        victim = random.choice([w for w in workers if w._name == name] * 6 + workers)
        link = random.choice([each for each in net.connections if each.process == name])
        if fault == "restart":
            await victim.stop()
        elif fault == "kill":
            victim.kill()
        elif fault == "cut":
            link.abort(Fault("cut"))
        elif fault == "silence":
            link.go_silent(random.uniform(0, 20), heartbeats=random.random() < 0.5)
        elif fault == "node":
            broker.disconnect()
        elif fault == "wipe":
            broker.wipe()
        else:
            broker.block()
            await asyncio.sleep(random.uniform(0, 20))
            broker.unblock()

    async with AsyncExitStack() as stack:
        workers = [
            await stack.enter_async_context(process(net, make_service, grace=5)) for _ in range(3)
        ]
        await asyncio.sleep(5)
        for fault in random.choices(list(COSTS), k=fault_count):
            await asyncio.sleep(random.random())
            before, started = len(ticks), time.time()
            await inject(fault)
            while ticks[-1].timestamp() < max(started + 25, time.time() - 2):
                assert time.time() < started + 80, f"no ticks after a {fault}"
                await asyncio.sleep(1)
            steps = gaps(sorted(ticks[before - 1 :]))
            assert sum(steps) - len(steps) <= COSTS[fault], fault
    assert len(set(ticks)) == len(ticks)
    assert max(early) < 1.5


@sized("seeds", 8, 100, 2000)
@pytest.mark.timeout(1800)
def test_no_tick_runs_twice_and_few_are_lost(seeds):
    for seed in range(seeds):
        broker = MemoryBroker("virtual")
        try:
            _virtual.run(lambda net, broker=broker: play(net, broker, 4), seed)
        except AssertionError as error:
            error.add_note(f"with seed {seed}")
            raise
        finally:
            broker.discard()


@in_virtual_time
async def test_a_restart_at_any_moment_of_a_claim_loses_no_tick(net, broker):
    ticks = []
    async with process(net, lambda _: ticking(ticks, 1), grace=5) as worker:
        for step in range(50):
            await asyncio.sleep(8 - time.time() % 1 + step / 50)
            await worker.stop()
    assert set(gaps(ticks)) == {1}


async def longest_hold(broker, seconds):
    """Of one delivery, sampled each second."""
    held = []
    for _ in range(seconds):
        await asyncio.sleep(1)
        consumers = broker._state.queues[CLAIMS].consumers
        held += [(each, tag) for each in consumers for tag in each.held]
    return max(map(held.count, held))


@in_virtual_time
async def test_no_message_is_held_for_a_minute_between_ticks(net, broker):
    async with moorline.connect(URL) as bus, bus.serve(ticking([], 86400)):
        assert await longest_hold(broker, 200) < 60
        broker.block()
        assert await longest_hold(broker, 200) < 60
        assert not bus.health()
        broker.unblock()
        await asyncio.sleep(10)
        assert bus.health()


@in_virtual_time
async def test_nor_during_a_long_run_which_no_other_overlaps(net, broker):
    ticks, end = [], asyncio.Event()
    a, b = [process(net, lambda _: ticking(ticks, 5, end.wait)) for _ in range(2)]
    async with a, b:
        assert await longest_hold(broker, 200) < 60
        broker.block()
        assert await longest_hold(broker, 200) < 60
        broker.unblock()
        await asyncio.sleep(30)
        assert len(ticks) == 1
        end.set()
        await asyncio.sleep(20)
    assert gaps(ticks)[0] > 400
    assert set(gaps(ticks)[1:]) == {5}


@in_virtual_time
async def test_a_deleted_queue_comes_back_and_repeats_no_tick(net, broker):
    ticks = []
    async with process(net, lambda _: ticking(ticks, 1)), process(net, lambda _: ticking(ticks, 1)):
        await asyncio.sleep(10)
        broker._state.delete(CLAIMS)
        await asyncio.sleep(20)
        assert time.time() - ticks[-1].timestamp() < 2
    assert min(gaps(ticks)) == 1
