"""RabbitMQ calls a quorum queue empty and unused if its leader does not answer within 250 ms."""

import asyncio

import pytest

import moorline
from moorline import links
from moorline._broker import declarations
from moorline._transport.interface import QueueState
from moorline._transport.memory import MemoryConnection
from moorline.testing import MemoryBroker
from tests.support.sites import between, numbered, running
from tests.support.tools import Gate, in_batches, receivers
from tests.support.virtual import URL, in_virtual_time

BLANK = QueueState(ready=0, consumers=0)


@pytest.fixture
def hold_up(cluster, moorline_vhost, raw):
    """Keeps the leaders of all the test's queues from answering, until three seconds from now."""

    async def to_each(action):
        leaders = f'[amqqueue:get_pid(Q) || Q <- rabbit_amqqueue:list(<<"{moorline_vhost}">>)]'
        await asyncio.to_thread(cluster.nodes[0].ctl, "eval", f"[{action} || L <- {leaders}].")

    async def hold_up(queue):
        await to_each("sys:suspend(L)")
        state = await raw.state(queue)
        await to_each("timer:apply_after(3000, sys, resume, [L])")
        assert state == BLANK

    return hold_up


@pytest.fixture
def link(url):
    downstream = MemoryBroker("behind-slow-leaders")
    yield between(url, downstream.url)
    downstream.discard()


async def test_a_removal_keeps_a_backlog(link, raw, hold_up):
    async with running(link):
        pass
    await raw.publish("x", "k", b"1")
    await raw.delete("moorline.link.l.lead")  # so that the removal has only the buffer to wait for
    await raw.delete("moorline.link.l.record")
    await hold_up("moorline.link.l")
    assert await links.remove(link) == "'moorline.link.l' with a backlog of 1"


async def test_a_removal_leaves_a_running_link_alone(link, hold_up):
    async with running(link):
        await hold_up("moorline.link.l.lead")
        assert await links.remove(link) == "its queues, because another runner is on them"


@pytest.mark.each_broker
async def test_dead_letters_are_all_listed(bus, raw, hold_up):
    queue = declarations.dead_letters("s")
    await raw.declare(queue)
    await raw.publish("", queue.name, *numbered(3))
    await hold_up(queue.name)
    assert [letter.body for letter in await bus.dead_letters("s").list()] == numbered(3)


@in_virtual_time
async def test_no_waiting_call_is_repeated_and_no_consumer_leaves(net, broker):
    async def blank(connection, queue):
        return BLANK

    service, gate = moorline.Service("s", concurrency=1, prefetch=1), Gate()
    service.method(gate.wait)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(MemoryConnection, "inspect", blank)
        async with moorline.connect(URL, timeout=600) as bus, bus.serve(service):
            before = receivers(bus)
            asyncio.get_running_loop().call_later(150, gate.open)
            await in_batches(3, 3, lambda n: bus.client("s").call("wait", who=n))
            assert (bus.health().counters.resent, receivers(bus)[: len(before)]) == (0, before)
