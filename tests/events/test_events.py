import asyncio
import json
import random
import threading
import time
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import pairwise

import pytest

import moorline
from moorline._broker import declarations
from moorline._handling.acknowledger import queue_destination
from moorline._transport.interface import Binding, Exchange
from moorline.testing import eventually
from tests.support.matrix import any_url, everywhere, sized  # noqa: F401
from tests.support.tools import Gate, ends_by, in_batches, waiting_dead

pytestmark = [everywhere, pytest.mark.each_broker]

EVENTS = Exchange("moorline.events", "topic")


@dataclass
class Order:
    id: int


@pytest.fixture
def service():
    return moorline.Service("s")


async def test_each_matching_subscription_gets_the_typed_event_and_its_context(bus, service):
    got = []

    @service.on("order.*", "refund")
    async def typed(order: Order, context: moorline.Context):
        got.append((order, context.id, context.name, context.key, context.headers, context.attempt))

    @service.on("#")
    def everything(context: moorline.Context):
        got.append(context.name)

    async with bus.serve(service):
        await bus.publish("order.eu.created", Order(1))
        id = await bus.publish("order.created", Order(2), key="k", headers={"tenant": 7})
        await eventually(lambda: len(got) == 3)
    assert (Order(2), id, "order.created", "k", {"tenant": 7}, 1) in got
    assert {"order.created", "order.eu.created"} < {
        each if isinstance(each, str) else "" for each in got
    }


async def test_workers_share_a_subscription_which_keeps_events_while_they_are_away(
    bus, connect, service
):
    got = []
    service.on("n", name="count")(lambda n, context=None: got.append(n))
    async with bus.serve(service):
        pass
    await bus.publish("n", -1)
    other = await connect()
    async with bus.serve(service), other.serve(service):
        await in_batches(40, 4, lambda n: bus.publish("n", n))
        await eventually(lambda: len(got) == 41)
    assert sorted(got) == list(range(-1, 40))
    assert bus.health().counters.handled * other.health().counters.handled > 0


async def test_an_event_is_plain_json_with_standard_properties(connect, raw):
    bindings = (Binding(EVENTS.name, "q", "#"),)
    await raw.declare(declarations.quorum("q"), exchanges=(EVENTS,), bindings=bindings)
    await (await connect(name="app")).publish("order.created", Order(1), id="e1")
    message = await raw.take("q")
    assert (json.loads(message.body), message.content_type) == ({"id": 1}, "application/json")
    assert (message.routing_key, message.type) == ("order.created", "order.created")
    assert (message.message_id, message.app_id) == ("e1", "app")


async def test_no_subscriber_is_an_error_only_on_request(bus):
    await bus.publish("lonely")
    with ends_by(1), pytest.raises(moorline.Undeliverable):
        await bus.publish("lonely", require_subscriber=True)


async def test_a_full_queue_is_a_prompt_rejection_and_floods_no_other(bus, raw):
    small = declarations.quorum("small", {"x-max-length": 1, "x-overflow": "reject-publish"})
    bindings = tuple(Binding(EVENTS.name, queue, "#") for queue in ("small", "roomy"))
    await raw.declare(small, declarations.quorum("roomy"), exchanges=(EVENTS,), bindings=bindings)
    with ends_by(1):
        outcomes = [
            (await asyncio.gather(bus.publish("e"), return_exceptions=True))[0] for _ in range(6)
        ]
    assert isinstance(outcomes[-1], moorline.Rejected)
    await eventually(lambda: raw.holds("roomy", ready=6))


async def test_what_cannot_be_published_is_refused_with_the_cause(bus):
    for name, options, cause in [
        ("order.*", {}, "cannot be an event name"),
        ("e", {"payload": {1j}}, "complex has no JSON form"),
        ("e", {"id": 7}, "an id is a string"),
        ("e", {"headers": {"CC": "other"}}, "belongs to"),
        ("e", {"headers": {"x-moorline-attempt": 9}}, "belongs to"),
        ("e", {"headers": {"n": 2**64}}, "64-bit"),
    ]:
        with pytest.raises(moorline.InvalidMessage, match=cause):
            await bus.publish(name, **options)


async def test_a_retry_waits_in_the_broker_and_reaches_only_the_failed_subscription(
    bus, service, raw
):
    attempts, bystander = [], []

    @service.on("e", retry=moorline.Retry(attempts=3, delay=1, factor=1))
    async def picky(context: moorline.Context):
        attempts.append((time.monotonic(), context.attempt, context.name, context.headers))
        if context.attempt < 3:
            raise OSError

    service.on("e", name="bystander")(lambda: bystander.append(1))
    async with bus.serve(service):
        await bus.publish("e", headers={"h": "v"})
        await eventually(lambda: raw.holds("moorline.retry.s.picky.1000", ready=1))
        await eventually(lambda: len(attempts) == 3)
    assert [each[1:] for each in attempts] == [(n, "e", {"h": "v"}) for n in (1, 2, 3)]
    assert all(later[0] - earlier[0] > 0.95 for earlier, later in pairwise(attempts))
    assert (bystander, await bus.dead_letters("s").count()) == ([1], 0)


async def test_a_retry_leaves_a_queue_that_lacks_its_ttl_and_then_no_longer_expires(
    bus, service, monkeypatch
):
    """A new queue is like that for a moment on RabbitMQ 3.10."""

    def without_ttl(queue):
        arguments = {k: v for k, v in queue.arguments.items() if k != "x-message-ttl"}
        return queue_destination(replace(queue, arguments=arguments))

    monkeypatch.setattr("moorline._events.processor.queue_destination", without_ttl)
    runs = []

    @service.on("e", concurrency=1, prefetch=1, retry=moorline.Retry(delay=0.3))
    async def handle(what: str, context: moorline.Context):
        runs.append((what, context.attempt))
        if runs == [("fails", 1)]:
            await bus.publish("e", "keeps the retry waiting")
            raise OSError
        await asyncio.sleep(0 if what == "fails" else 1)

    async with bus.serve(service):
        await bus.publish("e", "fails")
        await eventually(lambda: ("fails", 2) in runs)
    assert (len(runs), await bus.dead_letters("s").count()) == (3, 0)


async def test_more_attempts_than_the_brokers_default_delivery_limit_are_honoured(bus, service):
    attempts = []

    @service.on("e", retry=moorline.Retry(attempts=30, delay=0.001, factor=1))
    async def stubborn(context: moorline.Context):
        attempts.append(context.attempt)
        if context.attempt <= 25:
            raise OSError

    async with bus.serve(service):
        await bus.publish("e")
        await eventually(lambda: len(attempts) == 26)
    assert (attempts, await bus.dead_letters("s").count()) == (list(range(1, 27)), 0)


async def test_a_malformed_or_oversized_event_is_dead_lettered_intact(connect, service, raw):
    bus, got = await connect(max_message_size=2000), []

    @service.on("e")
    async def handle(order: Order):
        got.append(order.id)

    causes = {
        b"": "not valid",
        b'"\xff"': "not valid",
        b"{oops": "not valid",
        b"cos\nsystem\n(S'true'\ntR.": "not valid",
        b'{"id": "x"}': "Expected `int`",
        b"[" * 900 + b"]" * 900: "64 levels",
        b" " * 2001: "max_message_size",
    }
    async with bus.serve(service):
        nonsense = {"x-moorline-attempt": "many", "x-moorline-key": 5}
        await raw.publish(EVENTS.name, "e", b'{"id": 1}', *causes, b'{"id": 2}', headers=nonsense)
        letters = await waiting_dead(bus, "s", len(causes))
        await eventually(lambda: sorted(got) == [1, 2])
    assert {each.body for each in letters} == set(causes)
    assert all(causes[each.body] in each.error and each.attempts == 1 for each in letters)


async def test_concurrency_and_prefetch_are_bounded(bus, service, raw):
    gate = Gate()
    service.on("e", concurrency=3, prefetch=6)(gate.wait)
    async with bus.serve(service):
        await in_batches(20, 4, lambda n: bus.publish("e", n))
        await eventually(lambda: raw.holds("moorline.events.s.wait", ready=20 - 6))
        await gate.reached(3)
        assert len(gate.arrived) == 3
        gate.open()
        await gate.reached(20)


@sized("count", 400, 10_000)
async def test_order_is_kept_by_concurrency_one_and_within_a_key(bus, service, raw, count):
    serial, keyed, running, overlaps = [], defaultdict(list), set(), []
    chance = random.Random(1)

    @service.on("n", concurrency=1, prefetch=20)
    async def one_by_one(n: int):
        await asyncio.sleep(chance.choice((0, 0, 0.001)))
        serial.append(n)

    @service.on("n", concurrency=10, ordered=lambda n: n * n % 41 % 20)
    async def by_key(n: int):
        running.add(n)
        overlaps.append(len(running))
        await asyncio.sleep(chance.random() / 200)
        keyed[n * n % 41 % 20].append(n)
        running.remove(n)

    async with bus.serve(service):
        pass
    await raw.publish(EVENTS.name, "n", *(b"%d" % n for n in range(count)))
    async with bus.serve(service):
        await eventually(lambda: len(serial) == sum(map(len, keyed.values())) == count, 120)
    assert serial == list(range(count))
    assert all(numbers == sorted(numbers) for numbers in keyed.values())
    assert 1 < max(overlaps) <= 10


async def test_the_publishers_key_orders_events_on_the_single_active_worker(bus, connect, service):
    gate = Gate()
    service.on("e", ordered=True, single_active=True)(gate.wait)
    standby = await connect()
    async with bus.serve(service), standby.serve(service):
        for payload in ("a1", "a2", "b1"):
            await bus.publish("e", payload, key=payload[0])
        await gate.reached(2)
        assert gate.arrived == ["a1", "b1"]
        gate.open()
        await gate.reached(3)
    assert standby.health().counters.handled == 0


async def test_an_event_from_an_old_binding_is_kept_from_the_handler(bus):
    got = []
    for pattern in ("old", "new"):
        service = moorline.Service("s")
        service.on(pattern, name="h", retry=moorline.Retry(attempts=1))(lambda p: got.append(p))
        async with bus.serve(service):
            if pattern == "new":
                await bus.publish("old")
                [letter] = await waiting_dead(bus, "s", 1)
    assert ("remove the old binding" in letter.error, got) == (True, [])


async def test_a_watch_sees_events_until_it_is_left(bus, raw):
    async with bus.watch("order.*") as events:
        [queue] = bus.health().subscriptions
        await bus.publish("other")
        await raw.publish(EVENTS.name, "order.bad", b"{")
        id = await bus.publish("order.created", Order(1))
        assert "not valid" in (await anext(events)).error
        assert await anext(events) == moorline.Event("order.created", {"id": 1}, id, None, {})
    await bus.publish("order.late")
    assert await raw.holds(queue, ready=0, consumers=0)


async def test_clean_restarts_keep_the_order(bus, service):
    seen = []

    @service.on("n", concurrency=1, prefetch=10)
    async def slowly(n: int):
        seen.append(n)
        await asyncio.sleep(0.03)

    async with bus.serve(service):
        await in_batches(15, 1, lambda n: bus.publish("n", n))
    for _ in range(4):
        before = len(seen)
        async with bus.serve(service):
            await eventually(lambda: len(seen) >= min(15, before + 1))  # noqa: B023
    async with bus.serve(service):
        await eventually(lambda: len(seen) >= 15)
    assert seen == list(range(15))


async def test_a_stop_just_after_an_acknowledgement_keeps_the_order(bus, service):
    """That has made room for one more event, which is on its way as the worker stops."""
    seen, published, second = [], Gate(), threading.Event()

    @service.on("n", concurrency=1, prefetch=10)
    async def handle(n: int):
        seen.append(n)
        await published.wait()
        if n == 1:
            second.set()
            await asyncio.sleep(0.01)

    async with bus.serve(service):
        await in_batches(15, 1, lambda n: bus.publish("n", n))
        published.open()
        assert await asyncio.to_thread(second.wait, 30)
    async with bus.serve(service):
        await eventually(lambda: len(seen) >= 15)
    assert seen == list(range(15))


async def test_a_handler_that_cancels_its_own_task_has_failed(bus, service):
    @service.on("e", concurrency=1, retry=moorline.Retry(attempts=1))
    async def impatient():
        asyncio.current_task().cancel()
        await asyncio.sleep(99)

    async with bus.serve(service):
        await in_batches(5, 1, lambda _: bus.publish("e"))
        assert "CancelledError" in (await waiting_dead(bus, "s", 5))[0].error
