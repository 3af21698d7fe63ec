import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

import moorline
from moorline.testing import MemoryBroker, eventually

styles = pytest.mark.parametrize("style", ["plain", "async"])


def styled(style, function):
    async def on_the_loop(payload: int):
        await asyncio.sleep(0)
        function(payload)

    return function if style == "plain" else on_the_loop


def failing(broker, style, **retry):
    """A service whose handler always fails, and the payload and the time of each of its runs."""
    service, runs, start = moorline.Service("s"), [], broker.now()

    def fail(payload: int):
        runs.append((payload, int((broker.now() - start).total_seconds() // 10 * 10)))
        raise ValueError

    service.on("e", name="h", retry=moorline.Retry(**retry))(styled(style, fail))
    return service, runs


@styles
async def test_an_hour_of_retries_runs_in_order_and_in_no_time(
    moorline_bus, moorline_broker, style
):
    service, runs = failing(moorline_broker, style, attempts=4, delay=600, factor=2)
    async with moorline_bus.serve(service):
        await moorline_bus.publish("e", 1)
        await moorline_broker.advance(100)
        await moorline_bus.publish("e", 2)
        await moorline_broker.advance(3500)
        assert runs == [(1, 0), (2, 100), (1, 600), (2, 700), (1, 1800), (2, 1900)]
        assert await moorline_bus.dead_letters("s").count() == 0
        await moorline_broker.advance(700)
        assert await moorline_bus.dead_letters("s").count() == 2
        assert moorline_bus.health().ok
    assert abs(datetime.now(UTC) + timedelta(seconds=4300) - moorline_broker.now()).seconds < 10


@styles
def test_a_blocking_test_advances_to_the_very_last_retry(
    moorline_blocking_bus, moorline_broker, style
):
    service, runs = failing(moorline_broker, style, attempts=99, delay=60.1, factor=1)
    with moorline_blocking_bus.serve(service):
        moorline_blocking_bus.publish("e", 1)
        moorline_broker.blocking.advance(60.1 * 20)
        assert len(runs) == 21


async def test_the_clock_runs_on_by_itself_and_is_one_brokers_alone(moorline_bus, moorline_broker):
    service, again, other = moorline.Service("s"), asyncio.Event(), MemoryBroker("other-clock")

    @service.on("e", retry=moorline.Retry(delay=600))
    async def handle(context: moorline.Context):
        assert context.attempt > 1
        again.set()

    async with moorline_bus.serve(service):
        await moorline_bus.publish("e")
        await moorline_broker.advance(599.9)
        await asyncio.wait_for(again.wait(), 10)
    assert other.now().timestamp() == pytest.approx(time.time(), abs=5)
    other.discard()


async def test_celerys_countdown_and_expiry_follow_the_clock(moorline_bus, moorline_broker):
    service, ran = moorline.Service("s"), []
    moorline_broker.add_queue("celery")

    @service.consume("celery", "note", codec="celery")
    def note(text: str):
        ran.append(text)

    async def send(text, **times):
        headers = {
            k: (moorline_broker.now() + timedelta(hours=v)).isoformat() for k, v in times.items()
        }
        await moorline_bus.send(
            [text], queue="celery", codec="celery", name="note", headers=headers
        )

    await send("stale", expires=1)
    await moorline_broker.advance(7200)
    async with moorline_bus.serve(service):
        await send("later", eta=24)
        await send("sooner", eta=1)
        await moorline_broker.advance(3590)
        assert ran == []
        await moorline_broker.advance(10)
        assert ran == ["sooner"]
        await moorline_broker.advance(23 * 3600)
        assert ran == ["sooner", "later"]


@pytest.mark.parametrize("seconds", [-1, float("inf"), float("nan"), "1"])
def test_the_clock_moves_only_forward(moorline_broker, seconds):
    with pytest.raises(moorline.ConfigError, match="0 or more seconds"):
        moorline_broker.jump(seconds)


@styles
async def test_idle_comes_after_a_chain_across_buses_and_a_lost_connection(
    moorline_bus, moorline_blocking_bus, moorline_broker, style
):
    service, seen = moorline.Service("s"), []
    relay = moorline.Service("relay")

    @relay.on("ping")
    def pass_on(n: int):
        moorline_blocking_bus.publish("ping" if n else "done", max(0, n - 1))

    def note(payload: int):
        seen.append(payload)

    service.on("done", name="h")(styled(style, note))
    async with moorline_bus.serve(service), moorline_bus.serve(relay):
        await moorline_bus.publish("ping", 20)
        await moorline_broker.wait_idle()
        assert seen == [0]
        moorline_broker.disconnect()
        sending = asyncio.create_task(moorline_bus.publish("done", 7))
        await moorline_broker.wait_idle()
        assert (seen, sending.done()) == ([0, 7], True)


async def test_a_timeout_names_what_is_busy_and_lets_the_clock_go(moorline_bus, moorline_broker):
    service, release = moorline.Service("s"), threading.Event()
    service.on("e", name="slow", concurrency=1, prefetch=1)(lambda: release.wait(30))
    async with moorline_bus.serve(service):
        for id in "ab":
            await moorline_bus.publish("e", id=id)
        moorline_broker.block()
        sending = asyncio.create_task(moorline_bus.publish("other"))
        with pytest.raises(AssertionError) as raised:
            await moorline_broker.advance(60, timeout=0.05)
        with pytest.raises(moorline.ConfigError, match="would block"):
            moorline_broker.blocking.wait_idle()
        release.set()
        moorline_broker.unblock()
        await sending
    assert "queue 'moorline.events.s.slow' is handling 'e' (id a)" in str(raised.value)
    assert "has yet to deliver 'e' (id b)" in str(raised.value)
    assert "1 unconfirmed for 'moorline.events'" in str(raised.value)
    assert moorline_broker.now().timestamp() == pytest.approx(time.time(), abs=5)


async def test_retry_later_and_jitter_follow_the_clock(moorline_bus, moorline_broker):
    service, runs = moorline.Service("s"), []

    @service.on("e", retry=moorline.Retry(attempts=2, delay=600, jitter=0.5))
    def handle():
        runs.append(moorline_broker.now().timestamp())
        raise moorline.RetryLater(1800) if len(runs) == 1 else ValueError

    async with moorline_bus.serve(service):
        await moorline_bus.publish("e")
        await moorline_broker.advance(3600)
    first, second, third = runs
    assert second - first == pytest.approx(1800, abs=2)
    assert 298 < third - second < 902


@styles
async def test_a_jump_ends_a_handler_at_its_time_limit(moorline_bus, moorline_broker, style):
    service, contexts, release = moorline.Service("s"), [], threading.Event()

    def plain(context: moorline.Context):
        contexts.append(context)
        release.wait(30)

    async def on_the_loop(context: moorline.Context):
        contexts.append(context)
        await asyncio.Event().wait()

    subscribe = service.on("e", timeout=600, retry=moorline.Retry(attempts=1))
    subscribe(plain if style == "plain" else on_the_loop)
    async with moorline_bus.serve(service):
        await moorline_bus.publish("e")
        await eventually(lambda: contexts)
        moorline_broker.jump(500)
        assert 90 < contexts[0].time_left <= 100
        assert await moorline_bus.dead_letters("s").count() == 0
        moorline_broker.jump(100)
        await moorline_broker.wait_idle()
        assert await moorline_bus.dead_letters("s").count() == 1
        release.set()


async def test_a_call_times_out_by_the_clock_and_then_does_not_start(moorline_bus, moorline_broker):
    service, started, release = (
        moorline.Service("s", concurrency=1, prefetch=2),
        [],
        asyncio.Event(),
    )

    @service.method
    async def work(n: int):
        started.append(n)
        await release.wait()

    client = moorline_bus.client("s", timeout=600)
    async with moorline_bus.serve(service):
        calls = [asyncio.create_task(client.call(work, n)) for n in (1, 2)]
        await eventually(lambda: started and not moorline_bus.health().unconfirmed)
        moorline_broker.jump(600)
        for call in calls:
            with pytest.raises(moorline.OutcomeUnknownTimeout, match="by its deadline"):
                await call
        release.set()
        moorline_broker.jump(600)
        await client.call(work, 3)
    assert started[1:] == [3]


def test_a_blocking_call_to_a_stopped_service_times_out_by_the_clock(
    moorline_blocking_bus, moorline_broker
):
    moorline_broker.add_queue("s")
    with ThreadPoolExecutor() as threads:
        call = threads.submit(moorline_blocking_bus.client("s", timeout=20).call, "m")
        asyncio.run(eventually(moorline_broker.calls))
        moorline_broker.blocking.advance(20)
        assert isinstance(call.exception(5), moorline.OutcomeUnknownTimeout)
