"""Calls between hosts whose clocks differ."""

import asyncio
import signal
import time
from types import SimpleNamespace

import pytest

import moorline
from moorline.testing import eventually
from tests.support.raw import envelope
from tests.support.tools import Gate, in_batches


@pytest.fixture(params=[60, -300])
def wrong_clock(request, monkeypatch):
    """The worker's."""
    clock = SimpleNamespace(time=lambda: time.time() + request.param)
    monkeypatch.setattr("moorline._rpc.clocks.time", clock)


@pytest.mark.usefixtures("wrong_clock")
async def test_a_worker_with_a_wrong_clock_answers_and_starts_nothing_that_has_expired(bus):
    service, gate, left = moorline.Service("s", concurrency=1, prefetch=2), Gate(), []
    service.method(gate.wait)

    @service.method
    async def look(context: moorline.Context):
        left.append(context.time_left)

    async with bus.serve(service):
        await in_batches(20, 1, lambda _: bus.client("s", timeout=10).call(look))
        assert all(5 < each <= 10 for each in left)
        await bus.client("s").cast("wait")
        hasty = [bus.client("s", timeout=0.5).call(look) for _ in range(3)]
        await asyncio.gather(*hasty, return_exceptions=True)
        await asyncio.sleep(0.3)  # the two clocks are compared to within a round trip
        gate.open()
        await bus.client("s").call(look)
    assert len(left) == 21


async def test_a_request_that_expires_while_its_worker_is_paused_does_not_start(bus, processes):
    worker = await processes.worker("shop")
    worker.send_signal(signal.SIGSTOP)
    for n in range(2):
        with pytest.raises(moorline.OutcomeUnknownTimeout):
            await bus.client("shop", timeout=0.6).call("once", n=n)
    worker.send_signal(signal.SIGCONT)
    await bus.client("shop").call("once", n=2)
    await eventually(lambda: processes.noted("once") == [2])


async def test_a_request_that_outlives_its_caller_in_an_alarm_does_not_start(
    moorline_broker, moorline_bus
):
    service, ran = moorline.Service("s"), []
    service.method(lambda n: ran.append(n), name="pay")
    async with moorline.connect(moorline_broker.url) as worker, worker.serve(service):
        await moorline_bus.client("s").cast("pay", n=0)
        moorline_broker.block()
        with pytest.raises(moorline.OutcomeUnknownTimeout):
            await moorline_bus.client("s", timeout=0.2).call("pay", n=1)
        moorline_broker.unblock()  # the broker counts its time from now
        await eventually(lambda: worker.health().counters.expired or len(ran) > 1)
    assert ran == [0]


@pytest.mark.usefixtures("wrong_clock")
async def test_a_caller_that_does_not_tell_its_time_holds_up_no_other(bus, raw, monkeypatch):
    monkeypatch.setattr("moorline._rpc.clocks._ANSWER_TIMEOUT", 0.3)
    service = moorline.Service("s", concurrency=2)
    service.method(lambda: "answered", name="m")
    body = envelope(method="m", _msg_id="old", _reply_q="gone")
    async with bus.serve(service):
        await raw.publish("", "s", *[body] * 50, headers={"x-moorline-deadline": 1})
        assert await bus.client("s", timeout=5).call("m") == "answered"
        assert (bus.health().counters.expired, bus.health().counters.handled) == (50, 1)


@pytest.mark.usefixtures("wrong_clock")
async def test_the_time_that_a_first_call_spent_in_its_queue_counts(bus, raw):
    service = moorline.Service("s")

    @service.method
    async def look(context: moorline.Context):
        return context.time_left

    async with bus.serve(service):
        pass
    call = asyncio.create_task(bus.client("s", timeout=30).call(look))
    await eventually(lambda: raw.holds("s", ready=1))
    await asyncio.sleep(1)
    async with bus.serve(service):
        assert 15 < await call < 29.1
