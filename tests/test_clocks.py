"""Calls between hosts whose clocks differ."""

import asyncio
import signal
import time
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import moorline
from moorline._rpc import clocks
from moorline._transport.interface import Message
from moorline.testing import eventually
from tests.support.tools import Gate, in_batches


@pytest.fixture(params=[60, -300])
def wrong_clock(request, monkeypatch):
    """The worker's."""
    clock = SimpleNamespace(time=lambda: time.time() + request.param)
    monkeypatch.setattr("moorline._rpc.reception.time", clock)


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
        await asyncio.sleep(0.3)  # the first was given its time from its arrival
        gate.open()
        await bus.client("s").call(look)
    assert len(left) == 21


async def test_a_request_that_expires_while_its_worker_is_paused_does_not_start(bus, processes):
    worker = await processes.worker("shop")
    worker.send_signal(signal.SIGSTOP)
    for n in range(2):
        with pytest.raises(moorline.OutcomeUnknownTimeout):
            await bus.client("shop", timeout=0.6).call("once", n=n)
    await asyncio.sleep(0.2)
    worker.send_signal(signal.SIGCONT)
    await bus.client("shop").call("once", n=2)
    await eventually(lambda: processes.noted("once") == [2])


def request(sent, timeout):
    headers = {"x-moorline-deadline": round((sent + timeout) * 1000)}
    return Message("", "s", b"", headers=headers, expiration=timeout * 1000, reply_to="caller")


@given(
    st.integers(-3600, 3600),
    st.lists(st.tuples(st.sampled_from([1, 10, 60, 300]), st.floats(0, 0.99)), max_size=10),
)
def test_no_request_that_the_broker_delivers_in_time_is_dropped_or_given_more(skew, calls):
    now, offsets = 0.0, clocks.ClockOffsets(0.0)
    for timeout, _ in calls:
        now += clocks.TICK
        offsets.tick(now)
        left = offsets.time_left(request(1e9 + now, timeout), now, 1e9 + now + 0.002 + skew)
        assert 0 < left <= timeout


@given(st.integers(120, 3600) | st.integers(-3600, 0), st.floats(0, 15))
def test_once_the_offset_is_known_time_on_the_way_counts(skew, age):
    offsets = clocks.ClockOffsets(0.0)
    for _ in range(2):
        offsets.time_left(request(1e9, 10), 0.0, 1e9 + skew)
    left = offsets.time_left(request(1e9, 10), 0.0, 1e9 + age + skew)
    assert left == pytest.approx(10 - age, abs=0.01)
