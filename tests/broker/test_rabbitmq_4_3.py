"""What RabbitMQ 4.3 does otherwise. Most of these hold on any version."""

import asyncio

import pytest

import moorline
from moorline._broker import declarations
from moorline._transport import rabbitmq
from moorline.testing import eventually
from tests.support.matrix import AMQP10, any_url  # noqa: F401
from tests.support.tools import Gate, logged

pytestmark = pytest.mark.parametrize(
    "transport", [pytest.param("rabbitmq", marks=pytest.mark.broker), AMQP10]
)


def hearing(handler, *patterns, **options):
    service = moorline.Service("s")
    service.on(*patterns, name="h", **options)(handler)
    return service


async def test_a_consumer_timeout_can_be_changed_and_quarantine_still_works(bus, raw):
    got = []
    for timeout in (600, None, 900):
        async with bus.serve(hearing(lambda: got.append(1), "e", consumer_timeout=timeout)):
            pass
    await bus.publish("e")
    for _ in range(2):
        async with raw.connection() as connection:
            await eventually((await connection.receiver("moorline.events.s.h")).get)
    async with bus.serve(hearing(lambda: got.append(1), "e", consumer_timeout=300)):
        assert await eventually(lambda: got) == [1]


async def test_every_return_of_a_message_is_counted(bus, raw):
    async with bus.serve(hearing(lambda: 0, "e")):
        pass
    await bus.publish("e")
    async with raw.connection() as connection:
        receiver, counts = await connection.receiver("moorline.events.s.h"), []
        for _ in range(4):
            counts.append((delivery := await eventually(receiver.get)).redeliveries)
            receiver.requeue(delivery.tag)
    assert counts == [0, 1, 2, 3]


@pytest.mark.rabbitmq43
async def test_a_subscription_goes_on_after_a_consumer_timeout(bus, caplog):
    gate, got = Gate(), []

    async def handle(n: int):
        got.append(n)
        if n == 0:
            await gate.wait()

    async with bus.serve(hearing(handle, "e", consumer_timeout=1)):
        await bus.publish("e", 0)
        await eventually(lambda: logged(caplog, "consumer_timeout"), 60)
        await bus.publish("e", 1)
        await eventually(lambda: 1 in got)
        gate.open()


@pytest.mark.rabbitmq43
async def test_a_pattern_with_too_many_wildcards_is_refused_with_the_limit(bus):
    with pytest.raises(moorline.ConfigError, match="two # at most"):
        await bus.serve(hearing(lambda: 0, "#.a.#.b.#")).__aenter__()


@pytest.mark.rabbitmq43
async def test_a_queue_without_the_lost_consumers_timeout_is_shared_and_stays_so(
    bus, raw, cluster, moorline_vhost, monkeypatch
):
    def arguments(queue):
        return cluster.api("GET", f"queues/{moorline_vhost}/{queue}")["arguments"]

    monkeypatch.setattr(rabbitmq, "_found_without", set())
    old = declarations.unconsumed("s").arguments  # as moorline 0.1.0 declares it
    cluster.api("PUT", f"queues/{moorline_vhost}/s", {"durable": True, "arguments": old})
    (service := hearing(lambda: 0, "e")).method(lambda: "pong", name="ping")
    async with bus.serve(service):
        assert rabbitmq.DISCONNECTED_TIMEOUT in arguments("moorline.events.s.h")
        await raw.delete("s")
        await eventually(lambda: raw.holds("s", consumers=1))
        assert (arguments("s"), await bus.client("s").call("ping")) == (old, "pong")


@pytest.mark.rabbitmq43
async def test_buses_that_settle_together_lose_no_connection(cluster, url, moorline_vhost):
    def markers():
        found = cluster.api("GET", f"exchanges/{moorline_vhost}")
        return [each["name"] for each in found if ".marker." in each["name"]]

    for _ in range(5):
        buses = await asyncio.gather(
            *(moorline.connect(url, resubscribe_wait=0.5) for _ in range(9))
        )
        await eventually(lambda: markers() == ["moorline.marker.settled"])
        await asyncio.gather(*(each.close() for each in buses))
        assert [each.health().counters.reconnects for each in buses] == [0] * 9
        cluster.api("DELETE", f"exchanges/{moorline_vhost}/moorline.marker.settled")
