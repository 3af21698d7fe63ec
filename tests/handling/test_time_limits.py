"""Handlers that run too long."""

import asyncio
import threading
from contextlib import closing

import pytest

import moorline
from moorline._handling import pipeline
from moorline.inbox import Inbox
from moorline.testing import eventually
from tests.support.matrix import both_apis, on_database
from tests.support.tools import logged, waiting_dead
from tests.support.virtual import URL, in_virtual_time

TWICE = moorline.Retry(attempts=2, delay=0.01)


@pytest.fixture
def url(moorline_broker):
    return moorline_broker.url


@pytest.fixture
def release(monkeypatch):
    monkeypatch.setattr(pipeline, "_CLEAN_UP", 0.05)
    yield (release := threading.Event())
    release.set()


@both_apis
async def test_an_async_method_is_cancelled_and_its_outcome_is_unknown(bus):
    service = moorline.Service("s", concurrency=1)

    @service.method(timeout=0.1)
    async def m(context: moorline.Context, seconds: float) -> float:
        left = context.time_left
        await asyncio.sleep(seconds)
        return left

    async with bus.serve(service):
        with pytest.raises(moorline.OutcomeUnknown, match=r"ran past its timeout of 0\.1 s"):
            await bus.client("s").call(m, 100)
        assert await bus.client("s").call(m, 0) <= 0.1


async def test_an_event_that_runs_too_long_is_retried_and_its_letter_shows_where(bus):
    service, attempts = moorline.Service("s"), []

    @service.on("e", timeout=0.05, retry=TWICE)
    async def h(context: moorline.Context):
        attempts.append(context.attempt)
        await asyncio.sleep(100)

    async with bus.serve(service):
        await bus.publish("e")
        [letter] = await waiting_dead(bus, "s", 1)
    assert attempts == [1, 2]
    assert "ran past its timeout" in letter.error
    assert "asyncio.sleep(100)" in letter.traceback


@both_apis
async def test_a_thread_keeps_its_slot_and_health_is_false_while_all_are_stuck(bus, release):
    service, running = moorline.Service("s", concurrency=2), []

    @service.method(timeout=0.05)
    def m():
        running.append(1)
        release.wait()

    async with bus.serve(service):
        for _ in range(2):
            assert bus.health()
            with pytest.raises(moorline.OutcomeUnknown):
                await bus.client("s").call(m)
        await eventually(lambda: not bus.health())
        assert "every slot of 's'" in str(bus.health())
        third = asyncio.ensure_future(bus.client("s").call(m))
        assert not (await asyncio.wait([third], timeout=0.1))[0]
        assert len(running) == 2
        release.set()
        await third
        assert bus.health()


@in_virtual_time
async def test_without_a_limit_health_is_false_once_every_caller_has_given_up(net, broker):
    service = moorline.Service("s", concurrency=2)

    @service.method
    async def hangs():
        await asyncio.sleep(120)

    async with moorline.connect(URL) as bus, bus.serve(service):
        await asyncio.gather(*(bus.client("s").call(hangs) for _ in "ab"), return_exceptions=True)
        await asyncio.sleep(2)
        assert not bus.health()
        await asyncio.sleep(100)
        assert bus.health()


@on_database("sqlite")
@pytest.mark.parametrize("guard", ["inbox", "ordered"])
async def test_a_stuck_thread_is_not_overlapped_where_that_was_promised(
    bus, release, db_url, guard, caplog
):
    service, ran = moorline.Service("s"), []

    @service.on("e", timeout=0.05, retry=TWICE, ordered=guard == "ordered")
    def h(n: int):
        ran.append(n)
        release.wait()

    with closing(Inbox(db_url)) as inbox:
        async with bus.serve(service, inbox=inbox if guard == "inbox" else None):
            for n in (1, 1 if guard == "inbox" else 2):
                await bus.publish("e", n, id=str(n), key="k")
            await eventually(lambda: logged(caplog, "keeps its slot until it ends"))
            await eventually(lambda: "holds up other work" in str(bus.health()))
            assert ran == [1]
            release.set()
            await eventually(lambda: len(ran) + bus.health().counters.duplicates == 2)
    assert bus.health().counters.retried == 0


async def test_a_thread_that_is_still_stuck_at_the_stop_has_used_its_attempt(bus, release, caplog):
    service = moorline.Service("s", concurrency=1)
    service.on("e", name="h", timeout=0.05, retry=moorline.Retry(attempts=1))(
        lambda: release.wait()
    )
    async with bus.serve(service):
        await bus.publish("e")
        await eventually(lambda: logged(caplog, "keeps its slot until it ends"))
    [letter] = await bus.dead_letters("s").list()
    assert "ran past its timeout" in letter.error


async def test_nothing_async_starts_after_a_limit_that_fell_in_a_thread(bus, release, caplog):
    service, started = moorline.Service("s"), []

    async def later(_: bool = moorline.Depends(lambda: release.wait())):
        started.append(1)

    @service.method(timeout=0.05)
    async def m(_: None = moorline.Depends(later)): ...

    async with bus.serve(service):
        with pytest.raises(moorline.OutcomeUnknown):
            await bus.client("s").call(m)
        release.set()
    assert (started, len(logged(caplog, "failed on request"))) == ([], 1)
