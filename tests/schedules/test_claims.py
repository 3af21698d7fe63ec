"""Of all claims of one tick, one at most is won."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from moorline._schedules import wire
from moorline._schedules.claims import Claims
from moorline.testing import eventually
from tests.support.ticking import CLAIMS

pytestmark = pytest.mark.each_broker

QUEUES = wire.Queues("s", "job")


def record(second):
    return wire.Record(rule={}, through=datetime(2030, 1, 1, tzinfo=UTC) + timedelta(0, second))


async def leading(bus):
    claims = Claims(bus._opened[0], QUEUES)
    while not await claims.lead():
        pass
    return claims


async def add(raw, second):
    await raw.publish("", CLAIMS, wire.record_for(CLAIMS, record(second)).body, type=wire.RECORD)


async def test_a_claim_loses_to_an_earlier_one_also_under_the_next_leader(bus, raw):
    first = await leading(bus)
    assert await first.write(record(1))
    await add(raw, 2)  # as from a leader that was cut off
    assert not await first.write(record(2))
    await add(raw, 1)  # and a copy that was long on its way
    await first.consumer.close()
    second = await leading(bus)
    assert [await second.write(record(n)) for n in (2, 3)] == [False, True]


async def test_a_new_leader_waits_for_the_record_that_the_last_still_holds(bus, raw):
    await raw.declare(QUEUES.claims)
    await add(raw, 5)
    async with raw.connection() as connection:
        last, held = await connection.receiver(CLAIMS), []
        await last.consume(held.append, 10)
        await eventually(lambda: held)
        await last.cancel()
        claims = Claims(bus._opened[0], QUEUES)
        asking = asyncio.create_task(claims.lead())
        assert not (await asyncio.wait([asking], timeout=0.3))[0]
    await asking
    assert claims.record == record(5)
