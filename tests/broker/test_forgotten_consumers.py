"""Consumers that the broker has lost without telling them, and quiet ones that it has not."""

import asyncio

import pytest

import moorline
from moorline.testing import eventually
from tests.support.tools import Gate, in_batches, logged, receivers
from tests.support.virtual import URL, in_virtual_time

EVENTS = "moorline.events.s.wait"


def waiting_at(gate, **options):
    service = moorline.Service("s", concurrency=1, prefetch=1)
    service.on("e", **options)(gate.wait)
    return service


@pytest.mark.usefixtures("frequent_checks")
@pytest.mark.each_broker
async def test_queues_that_are_deleted_without_a_word_are_rebuilt(bus, raw, monkeypatch, caplog):
    monkeypatch.setattr(
        "moorline._transport.amqp091.receiver.Receiver._on_cancelled", lambda *_: None
    )
    service = waiting_at(gate := Gate())
    service.method(lambda: "pong", name="ping")
    gate.open()
    async with bus.serve(service):
        await bus.client("s").call("ping")
        for queue in (queues := list(bus.health().subscriptions)):
            await raw.delete(queue)
        await eventually(lambda: len(logged(caplog, "restored")) == len(queues))
        assert len(logged(caplog, "without telling its consumer")) == len(queues) == 5
        assert await bus.client("s").call("ping") == "pong"
        await bus.publish("e")
        await gate.reached()


@in_virtual_time
async def test_a_forgotten_worker_rejoins_when_the_others_have_a_backlog(net, broker):
    forgotten, other = Gate(), Gate()
    async with moorline.connect(URL) as bus, bus.serve(waiting_at(forgotten)):
        broker._state.queue(EVENTS).consumers.clear()
        async with moorline.connect(URL) as second, second.serve(waiting_at(other)):
            await in_batches(3, 1, lambda n: bus.publish("e", n))
            await eventually(lambda: forgotten.arrived, 130)
            forgotten.open()
            other.open()


@in_virtual_time
async def test_a_forgotten_consumer_rejoins_a_queue_that_has_no_other(net, broker):
    gate = Gate()
    async with moorline.connect(URL) as bus, bus.serve(waiting_at(gate, single_active=True)):
        (consumers := broker._state.queue(EVENTS).consumers).clear()
        await bus.publish("e")
        await eventually(lambda: consumers, 130)
        gate.open()


@in_virtual_time
async def test_a_backlog_disturbs_neither_a_busy_worker_nor_its_stand_by(net, broker):
    gate = Gate()
    async with (
        moorline.connect(URL) as a,
        moorline.connect(URL) as b,
        a.serve(waiting_at(gate, single_active=True)),
        b.serve(waiting_at(gate, single_active=True)),
    ):
        before = receivers(a) + receivers(b)
        await in_batches(3, 1, lambda n: b.publish("e", n))
        await asyncio.sleep(150)
        assert (receivers(a) + receivers(b), gate.arrived) == (before, [0])
        gate.open()


# Stops every node's quorum queues from committing for seven seconds, as a stalled disk does.
STALL = (
    "[rpc:call(Node, sys, suspend, [ra_log_wal]) || Node <- [node() | nodes()]], "
    "[timer:apply_after(7000, rpc, call, [Node, sys, resume, [ra_log_wal]]) "
    "|| Node <- [node() | nodes()]], ok."
)


@pytest.mark.usefixtures("frequent_checks")
async def test_a_stalled_queue_is_not_taken_for_one_that_has_lost_its_consumer(
    cluster, bus, caplog
):
    """It shows a backlog to a worker that has acknowledged all that it had."""
    service, gate = moorline.Service("s", concurrency=4, prefetch=4), Gate()
    service.method(gate.wait)
    async with bus.serve(service):
        await in_batches(16, 16, lambda n: bus.client("s").cast("wait", who=n))
        await gate.reached(4)
        await asyncio.to_thread(cluster.nodes[0].ctl, "eval", STALL)
        gate.open()
        await gate.reached(16)
    assert not logged(caplog, "subscription to")
