"""Messages that a process holds unacknowledged go back to their queue when its node dies.

A quorum queue leaves them with a consumer that has been cancelled, even after the node is back.
"""

import asyncio

import pytest

import moorline
from moorline import links
from moorline._broker import declarations
from moorline._handling.dead_letters.progress import Progress
from moorline.testing import eventually
from tests.conftest import rabbitmq_version
from tests.support.sites import Sink, between, numbered
from tests.support.tools import Gate, in_batches

pytestmark = pytest.mark.own_cluster


@pytest.fixture
def victim(cluster):
    yield (node := cluster.nodes[1])
    cluster.start()
    node.wait_caught_up()


@pytest.fixture
def victim_url(cluster, victim, moorline_vhost):
    return cluster.url_for(victim.address, vhost=moorline_vhost)


@pytest.fixture
def url(cluster, moorline_vhost):
    """A queue's leader is on the node where it was declared. A new leader would free them too."""
    return cluster.url_for(cluster.nodes[0].address, vhost=moorline_vhost)


async def test_a_busy_worker_that_has_changed_its_priority(bus, connect, raw, victim, victim_url):
    gate, service = Gate(), moorline.Service("s", concurrency=4)

    @service.on("work")
    async def work(n: int):
        if n >= 0:
            await gate.wait()

    async with bus.serve(service):
        pass
    busy = await connect(victim_url)
    async with busy.serve(service, grace=0):
        await in_batches(200, 50, lambda _: bus.publish("work", -1))
        await in_batches(8, 8, lambda n: bus.publish("work", n))
        await gate.reached(4)
        [full] = (each for each in busy._opened[0]._consumers if not each.receiver.room)
        await full._consume_again(full.receiver, 0)
        await asyncio.to_thread(victim.kill)
        await eventually(lambda: raw.holds("moorline.events.s.work", ready=8), 20)


async def test_a_queue_link_with_a_batch_in_flight(
    connect, raw, victim, victim_url, moorline_broker
):
    await raw.declare(declarations.quorum("jobs"))
    await raw.publish("", "jobs", *numbered(8))
    await Sink.on(await connect(moorline_broker.url), queue="jobs")
    moorline_broker.block()
    async with links.Runner([between(victim_url, moorline_broker.url, queue="jobs")], grace=1):
        await eventually(lambda: raw.holds("jobs", ready=7))
        await asyncio.to_thread(victim.kill)
        await eventually(lambda: raw.holds("jobs", ready=8), 20)


async def test_a_reader_of_dead_letters(connect, raw, victim, victim_url):
    await raw.declare(queue := declarations.dead_letters("s"))
    await raw.publish("", queue.name, *numbered(8))
    dead = (await connect(victim_url)).dead_letters("s")

    async def read_through_the_kill():
        async with dead._reading(Progress()):
            await asyncio.to_thread(victim.kill)
            patience = 20 if rabbitmq_version() < (4, 3) else 80  # see docs/policies.md
            await eventually(lambda: raw.holds(queue.name, ready=8), patience)

    with pytest.raises(moorline.OutcomeUnknown):
        await read_through_the_kill()
