"""Handlers that call further."""

import asyncio
import time
from contextlib import suppress

import pytest

import moorline
from moorline.blocking import bus_of
from moorline.testing import eventually
from tests.support.matrix import any_url, everywhere  # noqa: F401
from tests.support.tools import Gate

pytestmark = [everywhere, pytest.mark.oldest_broker]


@pytest.fixture
def service():
    return moorline.Service("s")


@pytest.fixture
async def seen(bus):
    """By a service further down."""
    down, seen = moorline.Service("down"), {}

    @down.method
    @down.on("e")
    async def note(context: moorline.Context) -> None:
        seen[context.kind] = context.request_context, context.time_left

    async with bus.serve(down):
        yield seen


async def test_calls_take_on_the_context_and_deadline_casts_the_context_and_events_neither(
    bus, service, seen
):
    @service.method
    async def on_loop(context: moorline.Context):
        await context.bus.client("down").call("note")
        await context.bus.client("down").cast("note")
        await context.bus.publish("e")

    @service.method
    def plain(context: moorline.Context):
        bus_of(context).client("down").call("note")
        bus_of(context).client("down").cast("note")
        bus_of(context).publish("e")

    async with bus.serve(service):
        for method in (on_loop, plain):
            await bus.client("s", context={"token": "t"}, timeout=10).call(method)
            await eventually(lambda: len(seen) == 3)
            assert seen.pop("cast") == ({"token": "t"}, None)
            assert seen.pop("event") == ({}, None)
            context, left = seen.pop("call")
            assert context == {"token": "t"}
            assert 0 < left <= 10


async def test_a_clients_own_context_replaces_it_and_work_that_outlives_the_call_has_none(
    bus, service, seen
):
    later, gate = [], Gate()

    @service.method
    async def m(context: moorline.Context):
        async def afterwards():
            await gate.wait()
            await context.bus.client("down").call("note")

        later.append(asyncio.create_task(afterwards()))
        await context.bus.client("down", context={"own": 1}).cast("note")

    async with bus.serve(service):
        await bus.client("s", context={"token": "t"}, timeout=10).call(m)
        gate.open()
        await eventually(lambda: len(seen) == 2)
    assert (seen["cast"][0], seen["call"][0]) == ({"own": 1}, {})
    assert seen["call"][1] > 10


async def test_an_unknown_outcome_further_down_is_unknown_for_the_first_caller(bus, service):
    gate = Gate()

    @service.method
    async def slow():
        await gate.wait()

    @service.method
    async def m(context: moorline.Context, to: str):
        async with asyncio.TaskGroup() as group:
            group.create_task(context.bus.client(to, timeout=0.3).call("slow"))

    async with bus.serve(service):
        with pytest.raises(moorline.OutcomeUnknown, match="in m: "):
            await bus.client("s").call(m, "s")
        gate.open()


async def test_no_call_is_made_once_the_callers_time_is_up(bus, service, seen):
    errors = []

    @service.method
    async def m(context: moorline.Context):
        await eventually(lambda: time.monotonic() > context.deadline + 0.01)
        try:
            await context.bus.client("down").call("note")
        except moorline.NotSent as error:
            errors.append(error)

    async with bus.serve(service):
        with pytest.raises(TimeoutError):
            await bus.client("s", timeout=0.5).call(m)
        await eventually(lambda: errors)
    assert not seen


@pytest.mark.parametrize(("concurrency", "callers"), [(64, 64), (1, 3)])
async def test_a_service_that_calls_itself_does_not_deadlock(bus, concurrency, callers):
    service, gate = moorline.Service("s", concurrency=concurrency), Gate()

    @service.method
    def down(context: moorline.Context, n: int) -> int:
        return n and 1 + bus_of(context).client("s").call(down, n - 1)

    @service.method
    async def m(context: moorline.Context) -> list[int]:
        await gate.wait()
        return await asyncio.gather(*(context.bus.client("s").call(down, n) for n in (0, 2)))

    async with bus.serve(service):
        calls = asyncio.gather(*(bus.client("s").call(m) for _ in range(callers)))
        await gate.reached(concurrency)
        gate.open()
        assert await calls == [[0, 2]] * callers


async def test_a_method_that_calls_itself_for_ever_is_stopped(bus):
    service = moorline.Service("s", concurrency=1)

    @service.method
    async def m(context: moorline.Context):
        await context.bus.client("s").call(m)

    async with bus.serve(service):
        with pytest.raises(moorline.RemoteError, match="has called itself 32 deep"):
            await bus.client("s").call(m)


async def test_changes_to_the_request_context_are_passed_on(bus, service, seen):
    @service.method
    async def m(context: moorline.Context):
        context.request_context["user"] = context.request_context.pop("token").upper()
        await context.bus.client("down").call("note")

    async with bus.serve(service):
        await bus.client("s", context={"token": "t"}).call(m)
    assert seen["call"][0] == {"user": "T"}


async def test_a_worker_that_is_stopping_still_answers_its_own_calls(bus, service):
    gate, results = Gate(), []
    service.method(lambda: 1, name="one")

    @service.method
    @service.on("e")
    async def outer(context: moorline.Context):
        await gate.wait()
        results.append(await context.bus.client("s").call("one"))

    async with bus.serve(service) as worker:
        await asyncio.gather(bus.publish("e"), bus.client("s").cast("outer"))
        await gate.reached(2)
        stopping = asyncio.ensure_future(worker.stop())
        await eventually(lambda: "stopping" in str(bus.health()))
        gate.open()
        await stopping
    assert results == [1, 1]


async def test_calls_that_it_gives_up_on_do_not_pile_up_in_its_slot(bus):
    service, gate = moorline.Service("s", concurrency=1), Gate()
    service.method(gate.wait)

    @service.method
    async def m(context: moorline.Context):
        for _ in range(3):
            with suppress(TimeoutError):
                await context.bus.client("s", timeout=0.2).call("wait")
        gate.open()

    async with bus.serve(service):
        await bus.client("s").call(m)
    assert len(gate.arrived) == 1
