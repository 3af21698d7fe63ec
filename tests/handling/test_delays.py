"""The durable delay, by the countdowns of Celery's tasks."""

import asyncio
import math
import random
import re
import time
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

import moorline
from moorline._broker import delays
from moorline._broker.lock import locked
from moorline._transport.interface import Message, Queue, Topology
from moorline._transport.memory_broker import Broker
from moorline.testing import eventually
from tests.support.logins import operator_fixture  # noqa: F401
from tests.support.matrix import AMQP10, any_url  # noqa: F401
from tests.support.tools import waiting_dead
from tests.support.virtual import URL, in_virtual_time

YEAR = 366 * 24 * 3600


@given(st.lists(st.floats(0, YEAR) | st.floats(0, 100), min_size=1, max_size=8))
def test_any_delay_up_to_a_year_is_never_early_nor_behind_another(lengths):
    broker, arrived = Broker(), {}
    broker.declare(Topology(queues=(Queue("q"),)), 0)
    broker.declare(delays.topology(delays.LEVELS, "q"), 0)
    for place, seconds in enumerate(lengths):
        exchange, headers = delays.route(seconds, "q")
        broker.publish(Message(exchange, "key", b"", str(place), headers), True, 0)
    while (now := broker.next_expiry()) < math.inf:
        broker.expire(now)
        arrived = {int(each.message.message_id): now for each in broker.queue("q").ready} | arrived
    assert all(0 <= arrived[place] - seconds <= 0.125 for place, seconds in enumerate(lengths))
    assert len(broker.queues) == 30


def tasks(ran):
    service = moorline.Service("s")

    @service.consume("q", "t", codec="celery")
    async def task(due: float):
        ran.append(time.time() - due)

    return service


async def send(bus, seconds):
    due = time.time() + seconds
    eta = datetime.fromtimestamp(due + 1e-6, UTC).isoformat()
    await bus.send([due], queue="q", codec="celery", name="t", headers={"eta": eta})


@in_virtual_time
async def test_a_deleted_level_comes_back_and_makes_nothing_early(net, broker):
    broker._state.declare(Topology(queues=(Queue("q"),)), 0)
    async with moorline.connect(URL) as bus, bus.serve(tasks(ran := [])):
        await send(bus, 128 + 7)
        await asyncio.sleep(127)
        broker._state.delete("moorline.delay.4000")
        await eventually(lambda: ran, 180)
    assert 5 < ran[0] < 180


@in_virtual_time
async def test_what_has_lost_its_queue_is_kept_and_holds_up_no_level(net, broker):
    broker._state.declare(Topology(queues=(Queue("q"),)), 0)
    async with moorline.connect(URL) as bus:
        async with bus.serve(tasks([])):
            await send(bus, 100)
            await asyncio.sleep(1)
        broker._state.delete(next(each for each in broker._state.queues if "requeued" in each))
        await asyncio.sleep(100)
        [letter] = await bus.dead_letters("moorline.delay").list()
        assert await bus.dead_letters("moorline.delay").replay() == (letter.id,)
    assert len(broker._state.queue("q").ready) == 1


@pytest.mark.each_broker
@pytest.mark.parametrize("transport", [pytest.param("rabbitmq", marks=pytest.mark.broker), AMQP10])
async def test_on_rabbitmq_workers_that_start_together_delay_in_any_order(connect, raw):
    await raw.declare(Queue("q"))
    buses, ran, rng = [await connect() for _ in range(2)], [], random.Random(1)
    # RabbitMQ 3.10 disconnects a consumer of the lock's queue while another is still creating it.
    async with buses[1]._link()[0].borrow() as connection, locked(connection, "delay", 10):
        pass
    async with buses[0].serve(tasks(ran)), buses[1].serve(tasks(ran)):
        await asyncio.gather(*(send(buses[0], rng.uniform(0.5, 2)) for _ in range(100)))
        await eventually(lambda: len(ran) == 100)
    assert min(ran) >= 0
    assert buses[0].health().counters.reconnects == 0


@pytest.mark.slow
@pytest.mark.each_broker
@pytest.mark.parametrize("transport", [pytest.param("rabbitmq", marks=pytest.mark.broker)])
async def test_rabbitmq_takes_the_delay_of_a_year(bus, raw):
    await raw.declare(Queue("q"))
    async with bus.serve(tasks(ran := [])):
        await send(bus, YEAR)
        await eventually(lambda: raw.holds(f"moorline.delay.{125 << 27}", ready=1), 60)
        await send(bus, 0.5)
        await eventually(lambda: ran)
    assert await raw.holds(f"moorline.delay.{125 << 27}", ready=1)


@pytest.mark.parametrize("transport", [pytest.param("rabbitmq", marks=pytest.mark.broker)])
async def test_a_login_that_may_not_delay_keeps_the_task_and_says_why(connect, raw, operator):
    await raw.declare(Queue("q"))
    bus = await connect(operator.login(*[r"^(?!moorline\.delay)"] * 3))
    async with bus.serve(tasks([])):
        await send(bus, 100)
        [letter] = await waiting_dead(bus, "s", 1)
    assert re.match(r"it cannot be delayed: .*'moorline\.delay\.", letter.error)
