"""What RabbitMQ 4.3 does otherwise. Most of these hold on any version."""

import pytest

import moorline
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
