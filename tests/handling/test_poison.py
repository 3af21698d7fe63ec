"""A message that kills its workers is refused, and no other is."""

import asyncio
from types import SimpleNamespace
from typing import Annotated

import pydantic
import pytest

import moorline
from moorline._handling.acknowledger import Acknowledger
from moorline._handling.own_copies import OwnCopies
from moorline._transport.interface import Delivery, Message
from moorline.testing import eventually
from tests.support import hazards
from tests.support.simulated import process
from tests.support.virtual import URL, in_virtual_time


async def test_an_idempotent_call_that_kills_workers_fails_and_the_others_are_answered(
    bus, processes, cluster, moorline_vhost
):
    first = hazards.start(processes, "deadly")
    await first.says("serving")
    await first.drain()
    client = bus.client("deadly", timeout=90)
    calls = [asyncio.create_task(client.call("risk", n=n)) for n in range(10, 21)]
    await hazards.supervise(
        processes,
        "deadly",
        lambda: all(call.done() for call in calls) or len(processes.noted("died")) > 8,
    )
    assert 6 <= len(processes.noted("died")) <= 8
    with pytest.raises(moorline.OutcomeUnknown, match="each time its worker died"):
        await calls.pop(3)
    assert await asyncio.gather(*calls) == [n for n in range(10, 21) if n != 13]
    queues = cluster.api("GET", f"queues/{moorline_vhost}")
    assert not [each["name"] for each in queues if "tally" in each["name"]]


def with_ordered_poison(handled):
    def make(process):
        service = moorline.Service("s")

        @service.on("bad", ordered=True)
        async def culprit():
            await asyncio.sleep(0.5)
            await process.die()

        @service.on("good")
        async def bystander(n: int):
            await asyncio.sleep(2)
            if process.bus.health():
                handled.add(n)

        return service

    return make


async def only_the_culprit_is_dead_lettered(handled):
    async with moorline.connect(URL) as bus:
        await asyncio.gather(bus.publish("bad"), *(bus.publish("good", n) for n in range(6)))
        await asyncio.sleep(300)
        assert [each.name for each in await bus.dead_letters("s").list()] == ["bad"]
    assert handled == set(range(6))


@in_virtual_time
async def test_an_ordered_event_that_kills_its_worker_takes_no_other_along(net, broker):
    async with process(net, with_ordered_poison(handled := set())):
        await only_the_culprit_is_dead_lettered(handled)


@in_virtual_time
async def test_nor_does_it_among_several_workers(net, broker):
    make = with_ordered_poison(handled := set())
    async with process(net, make), process(net, make), process(net, make):
        await only_the_culprit_is_dead_lettered(handled)


@in_virtual_time
async def test_a_call_that_kills_workers_is_not_multiplied_by_its_caller(net, broker):
    def make(process):
        service = moorline.Service("s")
        service.method(process.die, idempotent=True)
        return service

    async with process(net, make) as a, process(net, make) as b, moorline.connect(URL) as bus:
        with pytest.raises(moorline.OutcomeUnknown, match="each time its worker died"):
            await bus.client("s", timeout=300).call("die")
        await asyncio.sleep(300)
        assert a.deaths + b.deaths == 6


@in_virtual_time
async def test_an_event_whose_copy_overtakes_its_confirm_is_not_multiplied(net, broker):
    """The network's delays are random, so that about half of the copies do."""

    def make(process):
        service = moorline.Service("s")

        @service.on("e")
        async def deadly(n: int):
            await process.die()

        return service

    async with process(net, make) as worker, moorline.connect(URL) as bus:
        for n in range(12):
            await bus.publish("e", n)
            await asyncio.sleep(60)
        assert (worker.deaths, len(await bus.dead_letters("s").list())) == (12 * 5, 12)


def own_copies(bus, passed):
    acknowledger = Acknowledger(session := bus._link()[0], "s")
    return OwnCopies(session, acknowledger, "q", passed.append), acknowledger


def delivery(body):
    return Delivery(Message("", "q", body), SimpleNamespace(closed=asyncio.Future()), 1, 0)


@in_virtual_time
async def test_copies_that_look_alike_are_held_until_the_last_of_their_moves_has_ended(net, broker):
    async with moorline.connect(URL) as bus:
        (copies, _), suspect = own_copies(bus, passed := []), delivery(b"1")
        end_first, end_second = copies.begin_move(suspect), copies.begin_move(suspect)
        copies.deliver(suspect)
        end_first(True)
        await asyncio.sleep(2)
        assert not passed
        end_second(True)
        await asyncio.sleep(2)
        assert passed == [suspect]


@in_virtual_time
async def test_a_copy_is_held_while_the_acknowledgement_of_its_original_is_withheld(net, broker):
    async with moorline.connect(URL) as bus:
        (copies, acknowledger), suspect = own_copies(bus, passed := []), delivery(b"1")
        with acknowledger.withholding():
            copies.begin_move(suspect)(True)
            copies.deliver(suspect)
            await asyncio.sleep(2)
            assert not passed
        await asyncio.sleep(2)
        assert passed == [suspect]


@in_virtual_time
async def test_a_move_that_never_ends_holds_only_its_own_copy_and_only_for_a_while(net, broker):
    async with moorline.connect(URL) as bus:
        copies, _ = own_copies(bus, passed := [])
        suspect, other = delivery(b"1"), delivery(b"2")
        copies.begin_move(suspect)
        copies.deliver(suspect)
        copies.deliver(other)
        assert passed == [other]
        await asyncio.sleep(15)
        assert passed == [other, suspect]


@in_virtual_time
async def test_a_message_that_kills_workers_as_it_is_validated_is_refused_too(net, broker):
    def make(process):
        service = moorline.Service("s")

        def validate(_):
            process.kill()

        def work(n: Annotated[int, pydantic.AfterValidator(validate)]): ...

        service.on("e")(service.method(work, idempotent=True))
        return service

    async with process(net, make), moorline.connect(URL) as bus:
        await bus.publish("e", 1)
        await asyncio.sleep(100)
        await bus.client("s").cast("work", n=1)
        await asyncio.sleep(100)
        letters = await bus.dead_letters("s").list()
        assert {each.name for each in letters if "its worker died" in each.error} == {"e", "s"}


@in_virtual_time
async def test_casts_that_kill_workers_do_not_get_a_slow_event_refused(net, broker):
    handled = []

    def make(process):
        service = moorline.Service("s")
        service.method(process.die)

        @service.on("e")
        async def slow():
            await asyncio.sleep(10)
            handled.append(True)

        return service

    async with process(net, make), moorline.connect(URL) as bus:
        await bus.publish("e")
        for _ in range(6):
            await asyncio.sleep(6)
            await bus.client("s").cast("die")
        await asyncio.sleep(60)
        assert handled
        assert "e" not in [each.name for each in await bus.dead_letters("s").list()]


@in_virtual_time
async def test_a_handler_in_isolation_can_call_its_own_service(net, broker):
    started, answers = asyncio.Event(), []

    def make(process):
        service = moorline.Service("s", concurrency=4)
        service.method(lambda: 1, name="ask")
        service.method(lambda: answers.append("cast"), name="touch", idempotent=True)

        @service.on("e")
        async def suspect(context: moorline.Context):
            if process.deaths < 3:
                await process.die()
            started.set()
            await asyncio.sleep(3)
            answers.append(await context.bus.client("s", timeout=5).call("ask"))

        return service

    async with process(net, make), moorline.connect(URL) as bus:
        await bus.publish("e")
        await started.wait()
        for _ in range(4):
            await bus.client("s").cast("touch")
        await asyncio.sleep(20)
        assert answers == [1, *["cast"] * 4]


@in_virtual_time
async def test_callers_hear_within_half_a_minute_that_a_killed_worker_had_their_calls(net, broker):
    started, now = [], asyncio.get_running_loop().time

    def make(_):
        service = moorline.Service("s")

        @service.method
        async def work():
            started.append(now())
            await asyncio.sleep(100)

        return service

    async with process(net, make, restart=False) as first, moorline.connect(URL) as bus:
        calls = [bus.client("s", timeout=120).call("work") for _ in range(64)]
        outcomes = asyncio.gather(*calls, return_exceptions=True)
        await eventually(lambda: len(started) == 64)
        async with process(net, make):
            first.kill()
            killed = now()
            assert {type(each) for each in await outcomes} == {moorline.OutcomeUnknown}
            assert (now() - killed < 30, len(started)) == (True, 64)


async def test_a_handler_that_holds_the_gil_past_the_heartbeat_runs_once(bus, processes, url, raw):
    worker = hazards.start(processes, "stalling", "--url", f"{url}?heartbeat=1")
    await worker.says("serving")
    await bus.publish("compute", 4)
    await worker.says("consuming connection restored")
    await eventually(lambda: raw.holds("moorline.events.stalling.compute", ready=0, consumers=1))
    await bus.publish("compute", 0)
    await eventually(lambda: 0 in processes.noted("computed"))
    assert processes.noted("computed") == [4, 0]
