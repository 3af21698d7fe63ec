"""Old and new code of one service, side by side."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

import moorline
from moorline._work import handoff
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
        await eventually(lambda: len(seen) == 20, 10)
        assert (sorted(map(int, seen)), await bus.dead_letters("s").count()) == ([*range(20)], 0)


@on_brokers
async def test_it_waits_for_a_new_worker_that_is_busy(bus, connect, raw):
    seen, gate, client = [], Gate(), bus.client("s")
    async with (await connect()).serve(new_code(seen, gate, concurrency=1)):
        await client.cast("added", n=0)
        await gate.reached()
        async with (await connect()).serve(old_code()):
            await client.cast("added", n=1)
            await eventually(lambda: raw.holds("moorline.declined.s", ready=1), 10)
            gate.open()
            await eventually(lambda: seen == [0, 1])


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


@given(st.integers(1, 8), st.booleans(), st.randoms())
def test_a_message_is_offered_until_every_worker_has_declined_it(workers, is_call, chance):
    declined = []
    while True:
        worker = str(chance.randrange(workers))
        step = handoff.next_step(declined, worker, workers, is_call=is_call)
        if step is handoff.Step.REFUSE:
            break
        assert step is handoff.Step.OFFER or not is_call
        if step is handoff.Step.OFFER_LATER:  # by then the others have had their turn
            worker = min(set(map(str, range(workers))) - set(declined))
        declined.append(worker)
    assert len({*declined, worker}) == workers or (is_call and len(declined) == 4 * workers)
