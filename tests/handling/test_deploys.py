"""Old and new code of one service, side by side."""

import asyncio
import random
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import moorline
from moorline._handling import handoff
from moorline.testing import eventually
from tests.support.matrix import AMQP10, any_url  # noqa: F401
from tests.support.tools import Gate, in_batches, waiting_dead

on_brokers = pytest.mark.parametrize(
    "transport", ["memory", pytest.param("rabbitmq", marks=pytest.mark.broker), AMQP10]
)

NEVER = moorline.Retry(attempts=1)


def old_code():
    service = moorline.Service("s")

    @service.on("a", retry=NEVER)
    @service.method
    async def work(n: int): ...

    return service


def new_code(seen, gate=None, **options):
    service = moorline.Service("s", **options)

    @service.on("a", "b", retry=NEVER)
    @service.on("fresh", name="fresh")
    @service.method
    @service.method(name="added")
    async def work(n: int | str, more: int = 0):
        seen.append(n)
        if gate is not None:
            await gate.wait()
        return n

    return service


@on_brokers
async def test_what_only_the_new_code_knows_reaches_it(bus, connect):
    seen, client = [], bus.client("s")
    async with (await connect()).serve(old_code()), (await connect()).serve(new_code(seen)):
        for n in range(0, 20, 5):
            await client.cast("added", n=n)
            await client.cast("work", n=n + 1, more=1)
            await bus.publish("b", n + 2)
            await bus.publish("a", str(n + 3))
            assert await client.call("added", n=n + 4) == n + 4
            assert await client.call("work", n=n + 4, more=1) == seen.pop(seen.index(n + 4))
        await eventually(lambda: len(seen) == 20, 10)
        assert (sorted(map(int, seen)), await bus.dead_letters("s").count()) == ([*range(20)], 0)


async def offered(bus, times):
    goal = bus.health().counters.confirmed + times
    await eventually(lambda: bus.health().counters.confirmed >= goal, 10)


@on_brokers
async def test_it_waits_for_a_new_worker_that_is_too_busy_to_take_it(bus, connect):
    seen, gate, client = [], Gate(), bus.client("s")
    async with (await connect()).serve(new_code(seen, gate, concurrency=2)):
        await in_batches(2, 2, lambda n: client.cast("work", n=n))
        await gate.reached(2)
        async with (old := await connect()).serve(old_code()):
            await client.cast("added", n="new")
            await offered(old, 15)
            gate.open()
            await eventually(lambda: "new" in seen)


@pytest.mark.parametrize("transport", ["memory"])
async def test_a_worker_that_has_stopped_no_longer_counts_as_having_declined(bus, connect):
    seen, gate, staying, leaving = [], Gate(), await connect(), await connect()
    async with bus.serve(new_code(seen, gate, concurrency=1)):
        await bus.client("s").cast("added", n=0)
        await gate.reached()
        async with staying.serve(old_code()):
            async with leaving.serve(old_code()):
                await bus.client("s").cast("added", n=1)
                await offered(leaving, 2)
            await offered(staying, 25)
            gate.open()
            await eventually(lambda: seen == [0, 1])


@pytest.mark.parametrize("transport", ["memory"])
async def test_it_waits_while_the_only_new_worker_restarts(bus, connect, monkeypatch):
    monkeypatch.setattr("moorline._handling.presence._COUNT_LASTS", 0)
    seen, old = [], await connect()
    async with old.serve(old_code()):
        async with bus.serve(new_code(seen)):
            await in_batches(2, 1, lambda n: bus.client("s").cast("added", n=n))
            await eventually(lambda: len(seen) == 2)
        await bus.client("s").cast("added", n=2)
        await offered(old, 15)
        async with bus.serve(new_code(seen)):
            await eventually(lambda: len(seen) == 3)


@pytest.mark.parametrize("transport", ["memory"])
async def test_nothing_is_offered_to_a_standby(bus, connect):
    service = moorline.Service("s")

    @service.on("a", single_active=True)
    async def work(n: int): ...

    async with bus.serve(service), (await connect()).serve(service):
        await bus.publish("a", "text")
        await waiting_dead(bus, "s", 1)


@on_brokers
async def test_what_no_worker_knows_is_refused(bus, connect):
    async with (await connect()).serve(old_code()), (await connect()).serve(old_code()):
        with pytest.raises(moorline.NoSuchMethod):
            await bus.client("s").call("added")
        await bus.client("s").cast("added")
        await bus.publish("a", "text")
        errors = sorted(each.error[:9] for each in await waiting_dead(bus, "s", 2))
        assert errors == ["NoSuchMet", "malformed"]


@on_brokers
async def test_an_event_in_quarantine_waits_for_the_code_that_has_its_subscription(
    bus, connect, raw
):
    seen, queue = [], "moorline.events.s.fresh"
    async with bus.serve(new_code(seen)):
        pass
    headers = {"x-moorline-queue": queue, "x-moorline-routing-key": "fresh"}
    async with (await connect()).serve(old_code()):
        await raw.publish("", "moorline.quarantine.s", b"1", b"2", headers=headers)
        await eventually(lambda: raw.holds(queue, ready=2), 10)
        async with bus.serve(new_code(seen)):
            await eventually(lambda: sorted(seen) == [1, 2])
        gone = headers | {"x-moorline-queue": "gone"}
        await raw.publish("", "moorline.quarantine.s", b"3", headers=gone)
        [letter] = await waiting_dead(bus, "s", 1)
        assert (letter.body, letter.queue) == (b"3", "gone")


@pytest.mark.parametrize("transport", [pytest.param("rabbitmq", marks=pytest.mark.broker)])
async def test_stopping_workers_that_have_never_published_dead_letters_no_cast(bus, url):
    service, ran, running = moorline.Service("s"), [], True

    @service.method
    async def work(n: int):
        ran.append(n)

    async def cast(_):
        while running:
            await bus.client("s").cast("work", n=0)

    async with bus.serve(service):
        casts = asyncio.create_task(in_batches(48, 48, cast))
        for _ in range(15):
            leaving = moorline.connect(url)  # which is never entered
            async with leaving.serve(service):
                await eventually(lambda: leaving.health().counters.handled > 20)  # noqa: B023
            await leaving.close()
        running = False
        await casts
    assert await bus.dead_letters("s").count() == 0


@given(st.integers(1, 8), st.booleans(), st.integers(0, 10**6))
def test_a_message_is_offered_until_every_worker_has_declined_it(workers, is_call, seed):
    offers, declined, chance = handoff.Offers(), [], random.Random(seed)
    while offers is not None:
        assert handoff.Offers.parse(str(offers)) == offers
        declined.append(worker := f"w{chance.randrange(workers)}")
        offers = offers.after(worker, workers, is_call=is_call)
    assert len(set(declined)) == workers or (is_call and len(declined) == 1 + 4 * workers)


@given(st.text() | st.from_regex(r"[0-9 ]{0,40}"), st.integers(0, 2), st.booleans())
def test_whatever_the_header_says_the_offers_end(header, consumers, is_call):
    offers = replace(handoff.Offers.parse(header), count=handoff.MAX_OFFERS - 20)
    for _ in range(21):
        offers = offers and offers.after("alone", consumers, is_call=is_call)
    assert offers is None
