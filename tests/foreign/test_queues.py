"""Consuming and sending to queues and exchanges that belong to others."""

import asyncio
from dataclasses import dataclass

import pytest

import moorline
from moorline._transport.interface import Binding, Exchange, Queue
from moorline.testing import eventually
from tests.support.matrix import any_url, everywhere  # noqa: F401
from tests.support.tools import waiting_dead

pytestmark = everywhere

PRIORITY = Queue("legacy.orders", {"x-queue-type": "classic", "x-max-priority": 5})
QUORUM = Queue("legacy.orders", {"x-queue-type": "quorum", "x-single-active-consumer": True})
SOON = moorline.Retry(attempts=3, delay=0.05, factor=1)


@dataclass
class Order:
    id: int


@pytest.fixture
def service():
    return moorline.Service("s")


@pytest.mark.each_broker
@pytest.mark.parametrize("queue", [PRIORITY, QUORUM], ids=["classic", "quorum"])
async def test_a_message_is_retried_dead_lettered_and_replayed(bus, raw, service, queue):
    await raw.declare(queue)
    seen = []

    @service.consume(queue.name, retry=SOON)
    async def legacy(order: Order, context: moorline.Context):
        seen.append((order, context.attempt, context.name, context.headers, context.properties))
        assert len(seen) > 3, "on purpose"

    properties = {"type": "placed", "priority": 3, "correlation_id": "c", "reply_to": "r"}
    await raw.publish("", queue.name, b'{"id": 1, "x": 2}', headers={"h": 1}, **properties)
    async with bus.serve(service):
        [letter] = await waiting_dead(bus, "s", 1)
        assert (letter.queue, letter.body) == (queue.name, b'{"id": 1, "x": 2}')
        await bus.dead_letters("s").replay()
        await eventually(lambda: len(seen) == 4)
    assert [each[:4] for each in seen] == [(Order(1), n, "placed", {"h": 1}) for n in (1, 2, 3, 1)]
    assert all(each[4].items() >= properties.items() for each in seen)
    assert await raw.holds(queue.name, ready=0)


async def test_a_retry_never_reaches_the_queues_other_consumers(bus, raw, service):
    await raw.declare(PRIORITY)
    service.consume(PRIORITY.name, retry=moorline.Retry(delay=0.3))(fail)
    async with bus.serve(service):
        await bus.send(1, queue=PRIORITY.name)
        await eventually(lambda: bus.health().counters.retried)
    await eventually(lambda: raw.holds("moorline.requeued.s.legacy_orders-efd4c5b4", ready=1))
    assert await raw.holds(PRIORITY.name, ready=0)


def fail():
    raise ValueError("on purpose")


async def test_functions_share_a_queue_by_the_names_of_its_messages(bus, raw, service):
    exchange = Exchange("legacy", "topic")
    await raw.declare(
        PRIORITY, exchanges=[exchange], bindings=[Binding("legacy", PRIORITY.name, "#")]
    )
    got = []

    @service.consume(PRIORITY.name, "order.*")
    def order(order: Order):
        got.append(order)

    @service.consume(PRIORITY.name, "refund", retry=SOON)
    def refund(cents: int):
        got.append(cents)

    async with bus.serve(service):
        await bus.send(Order(1), exchange="legacy", routing_key="order.placed")
        await bus.send(7, queue=PRIORITY.name, name="refund")
        await bus.send(8, queue=PRIORITY.name, name="other")
        [letter] = await waiting_dead(bus, "s", 1)
        await eventually(lambda: len(got) == 2)
    assert sorted(got, key=str) == [7, Order(1)]
    assert letter.error == "no handler takes 'other'. Those of this queue take order.*, refund"


async def test_a_message_is_sent_as_it_was_described(bus, raw):
    await raw.declare(PRIORITY)
    options = {"priority": 4, "correlation_id": "c", "reply_to": "r"}
    id = await bus.send(Order(1), queue=PRIORITY.name, name="n", headers={"h": 1}, **options)
    sent = await raw.take(PRIORITY.name)
    assert (sent.body, sent.message_id, sent.type, sent.header("h")) == (b'{"id":1}', id, "n", 1)
    assert {name: getattr(sent, name) for name in options} == options
    assert (sent.content_type, sent.delivery_mode) == ("application/json", 2)


@pytest.mark.each_broker
async def test_what_is_missing_is_named_and_not_created(bus, raw, service):
    service.consume("nowhere")(fail)
    with pytest.raises(moorline.ConfigError, match="there is no queue 'nowhere'"):
        await bus.serve(service).__aenter__()
    with pytest.raises(moorline.ConfigError, match="there is no exchange 'nothing'"):
        await bus.send(1, exchange="nothing", routing_key="k")
    await raw.declare(exchanges=[Exchange("unbound", "fanout")])
    await bus.send(1, exchange="unbound", require_subscriber=False)
    sends = bus.send(1, queue="nowhere"), bus.send(1, exchange="unbound")
    to_queue, to_exchange = await asyncio.gather(*sends, return_exceptions=True)
    assert (type(to_queue), type(to_exchange)) == (moorline.Undeliverable,) * 2
    assert "'nowhere'" in str(to_queue)
    assert "'unbound'" in str(to_exchange)
    assert await raw.lacks("nowhere")


async def test_a_queue_that_its_owner_makes_again_is_consumed_again(bus, raw, service):
    await raw.declare(PRIORITY)
    got = []

    @service.consume(PRIORITY.name)
    def legacy(n: int):
        got.append(n)

    async with bus.serve(service):
        await raw.delete(PRIORITY.name)
        await eventually(lambda: "there is no queue" in str(bus.health().problems))
        await raw.declare(QUORUM)
        await bus.send(1, queue=QUORUM.name)
        await eventually(lambda: got == [1] and bus.health())


async def test_an_inbox_runs_a_repeated_message_once(bus, raw, service, tmp_path):
    await raw.declare(PRIORITY)
    got = []

    @service.consume(PRIORITY.name, concurrency=1)
    def legacy(n: int):
        got.append(n)

    async with bus.serve(service, inbox=f"sqlite:///{tmp_path}/inbox.db"):
        for n, id in enumerate("aab"):
            await bus.send(n, queue=PRIORITY.name, id=id)
        await eventually(lambda: 2 in got)
    assert got == [0, 2]
