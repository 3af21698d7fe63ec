"""What any AMQP 1.0 broker must do, on the one that MOORLINE_TEST_AMQP10_URL names.

Where moorline cannot declare, first create what docs/amqp10.md lists for the service ``outside``
with the subscription ``hear`` to ``outside.#``.
"""

import asyncio

import pytest

import moorline
from moorline._core.ids import new_id
from moorline.testing import eventually
from tests.support import outside

pytestmark = pytest.mark.outside


@pytest.fixture
def url():
    return outside.URL


@pytest.fixture
async def heard(connect):
    service, heard = moorline.Service("outside"), []

    @service.on("outside.#", retry=moorline.Retry(attempts=1))
    async def hear(value):
        heard.append(value)

    @service.method(idempotent=True)
    async def echo(value):
        heard.append(value)
        return value

    async with (await connect()).serve(service):
        yield heard


async def test_calls_casts_and_broadcasts_arrive(bus, heard):
    client, values = bus.client("outside"), [new_id() for _ in range(500)]
    assert await asyncio.gather(*(client.call("echo", value=each) for each in values)) == values
    await client.cast("echo", value=(cast := new_id()))
    await client.broadcast("echo", value=(broadcast := new_id()))
    await eventually(lambda: cast in heard and broadcast in heard)


async def test_events_reach_a_subscriber_and_a_watcher(bus, heard):
    values = [new_id() for _ in range(500)]
    async with bus.watch("outside.*") as events:
        await asyncio.gather(*(bus.publish("outside.e", each) for each in values))
        assert [(await anext(events)).payload for _ in values] == values
    await eventually(lambda: set(values) <= set(heard))


async def test_a_large_body_and_its_headers_cross(bus):
    payload, headers = "é" * 500_000, {"text": "v", "number": 2**40, "flag": True}
    async with bus.watch("large") as events:
        await bus.publish("large", payload, headers=headers, key="k")
        event = await anext(events)
    assert (event.payload, event.headers, event.key) == (payload, headers, "k")
