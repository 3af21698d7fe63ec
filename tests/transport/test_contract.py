"""What the recovery layer may assume of every transport."""

import asyncio
from itertools import product

import pytest

from moorline._broker import declarations
from moorline._core.topics import matches
from moorline._transport.interface import (
    Binding,
    Exchange,
    Fault,
    Message,
    NotFound,
    Outcome,
    Queue,
    QueueState,
    Refused,
    Topology,
)
from moorline.testing import eventually
from tests.conftest import rabbitmq_version
from tests.support.matrix import AMQP10, any_url  # noqa: F401
from tests.support.raw import dial, send

RABBITMQ = pytest.param("rabbitmq", marks=[pytest.mark.broker, pytest.mark.each_broker])
pytestmark = pytest.mark.parametrize("transport", ["memory", RABBITMQ, AMQP10])

X = Exchange("x", "topic")


@pytest.fixture
async def connection(url):
    connection = await dial(url)
    await connection.declare(
        Topology((X,), (declarations.quorum("q"),), (Binding("x", "q", "a.*"),))
    )
    yield connection
    await connection.close()


async def fill(connection, count, queue="q", **properties):
    sender = await connection.sender()
    messages = [Message("", queue, b"%d" % n, **properties) for n in range(count)]
    return await asyncio.gather(*(send(sender, message) for message in messages))


async def consume(connection, prefetch=100, queue="q", **options):
    receiver, got = await connection.receiver(queue), []
    await receiver.consume(got.append, prefetch, **options)
    return receiver, got


async def test_body_and_properties_arrive_unchanged(connection):
    headers = {"text": "é", "number": -(2**40), "yes": True, "list": [1, {"a": None}]}
    message = Message("x", "a.b", bytes(range(256)) * 2000, "id", headers, "a/b", "c")
    message.timestamp, message.type, message.app_id = 1_700_000_000, "t", "app"
    message.correlation_id, message.reply_to = "corr", "back"
    assert await send(await connection.sender(), message) is Outcome.ACCEPTED
    _, got = await consume(connection)
    await eventually(lambda: got)
    assert (got[0].message, got[0].redeliveries) == (message, 0)


async def test_each_of_many_pipelined_messages_gets_its_own_outcome(connection):
    sender = await connection.sender()
    cases = list(product(("a.b", "b"), (True, False))) * 50
    sent = [send(sender, Message("x", key, b"same"), mandatory) for key, mandatory in cases]
    assert await asyncio.gather(*sent) == [
        Outcome.UNROUTABLE if case == ("b", True) else Outcome.ACCEPTED for case in cases
    ]


async def test_topics_route_as_moorline_matches_them(connection):
    patterns = ["#", "*", "a.#", "#.b", "*.*", "a.#.b", "#.*.#", "a.*.b"]
    names = ["a", "b", "a.b", "a.a.b", "a..b", "a.", "b.a.a.b"]
    sender = await connection.sender()
    for number, pattern in enumerate(patterns):
        exchange = Exchange(f"x{number}", "topic")
        await connection.declare(Topology((exchange,), (), (Binding(exchange.name, "q", pattern),)))
        for name in names:
            outcome = await send(sender, Message(exchange.name, name, b""))
            assert (outcome is Outcome.ACCEPTED) == matches(pattern, name), (pattern, name)


async def test_a_full_queue_rejects(connection):
    limit = {"x-max-length": 1, "x-overflow": "reject-publish"}
    await connection.declare(Topology(queues=(declarations.quorum("small", limit),)))
    outcomes = [(await fill(connection, 1, "small"))[0] for _ in range(5)]
    assert (outcomes[0], outcomes[-1]) == (Outcome.ACCEPTED, Outcome.REJECTED)


async def test_a_missing_exchange_ends_the_sender_and_not_the_connection(connection):
    assert isinstance(await send(await connection.sender(), Message("no", "", b"")), NotFound)
    assert await fill(connection, 1) == [Outcome.ACCEPTED]


async def test_declaring_again_is_harmless_unless_attributes_differ(connection):
    await connection.declare(Topology((X,), (declarations.quorum("q"),)))
    with pytest.raises(Refused, match="other attributes"):
        await connection.declare(Topology(queues=(declarations.quorum("q", {"x-max-length": 1}),)))
    with pytest.raises(Refused, match="other attributes"):
        await connection.declare(Topology((Exchange("x", "fanout"),)))
    with pytest.raises(NotFound):
        await connection.declare(Topology(bindings=(Binding("no", "q", ""),)))
    with pytest.raises(NotFound):
        await consume(connection, queue="no")
    assert await connection.inspect("q") == QueueState(0, 0)


async def test_prefetch_bounds_what_is_unsettled(connection, raw):
    await fill(connection, 5)
    receiver, got = await consume(connection, prefetch=2)
    await eventually(lambda: len(got) == 2)
    await eventually(lambda: raw.holds("q", ready=3, consumers=1))
    receiver.ack(got[1].tag)
    await eventually(lambda: len(got) == 3)
    assert ([each.message.body for each in got], receiver.unsettled) == ([b"0", b"1", b"2"], 2)


async def test_only_the_unacknowledged_come_back_and_are_counted(connection, url):
    await fill(connection, 4)
    receiver, got = await consume(connection)
    await eventually(lambda: len(got) == 4)
    for delivery in (got[3], got[0]):
        receiver.ack(delivery.tag)
    await receiver.close()
    assert not got[1].live
    receiver.ack(got[1].tag)  # too late, and harmless

    other = await dial(url)
    _, second = await consume(other)
    await eventually(lambda: len(second) == 2)
    other.abort(Fault("on purpose"))
    assert "on purpose" in str(await other.closed)
    _, third = await consume(connection)
    await eventually(lambda: len(third) == 2)
    assert {(each.message.body, each.redeliveries) for each in third} == {(b"1", 2), (b"2", 2)}


async def test_a_message_outlasts_many_requeues(connection):
    await fill(connection, 1)
    receiver = await connection.receiver("q")
    for _ in range(25):
        receiver.requeue((await eventually(receiver.get)).tag)
    delivery = await eventually(receiver.get)
    assert (delivery.redeliveries, await receiver.get()) == (25, None)


async def test_rejected_and_expired_messages_are_forwarded(connection, raw):
    await connection.declare(
        Topology(queues=(declarations.quorum("in", declarations.forwarding_to("q")),))
    )
    await fill(connection, 1, "in")
    receiver = await connection.receiver("in")
    receiver.reject((await receiver.get()).tag)
    await fill(connection, 1, "in", expiration=10)
    await eventually(lambda: raw.holds("q", ready=2))


async def test_a_cancelled_consumer_can_still_settle(connection, raw):
    await fill(connection, 2)
    receiver, got = await consume(connection, prefetch=1)
    await eventually(lambda: got)
    await receiver.cancel()
    receiver.ack(got[0].tag)
    await receiver.close()
    assert ((await raw.take("q")).body, await raw.take("q"), len(got)) == (b"1", None, 1)


async def test_a_paused_consumer_gets_no_more(connection):
    await fill(connection, 2)
    receiver, got = await consume(connection)
    await eventually(lambda: len(got) == 2)
    await receiver.pause()
    await fill(connection, 3)
    _, later = await consume(connection)
    await eventually(lambda: len(got) + len(later) == 5)
    assert (len(got), receiver.room) == (2, 0)


async def test_the_consumer_of_higher_priority_goes_first(connection):
    (_, low), (_, high) = await consume(connection), await consume(connection, priority=1)
    await fill(connection, 6)
    await eventually(lambda: len(low) + len(high) == 6)
    assert not low


async def test_deleting_a_queue_ends_its_receiver(connection):
    """RabbitMQ 3.10 does not always tell a quorum queue's consumer: the reconciler finds out."""
    await connection.declare(Topology(queues=(Queue("classic"),)))
    for queue in ("classic", "q") if rabbitmq_version() >= (4, 0) else ("classic",):
        receiver, _ = await consume(connection, queue=queue)
        await connection.delete(queue)
        assert "cancelled" in str(await asyncio.wait_for(receiver.closed, 30))


async def test_closing_ends_senders_and_receivers(connection):
    sender, (receiver, _) = await connection.sender(), await consume(connection)
    await connection.close()
    await asyncio.gather(sender.closed, receiver.closed)
    with pytest.raises(Fault):
        sender.send(Message("", "q", b""), True, print)
    with pytest.raises(Fault):
        await connection.sender()
