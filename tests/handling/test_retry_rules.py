"""Which failures are retried, and when."""

import asyncio
import logging
import time
from itertools import pairwise

import pytest

import moorline
from moorline import GiveUp, Retry, RetryLater
from moorline.testing import eventually
from tests.support.matrix import AMQP10, any_url  # noqa: F401
from tests.support.tools import waiting_dead
from tests.support.virtual import URL, in_virtual_time


def failing(errors, runs, retry, kind="event"):
    service, errors = moorline.Service("s"), iter(errors)

    async def h(context: moorline.Context):
        runs.append((context.attempt, time.time()))
        if error := next(errors, None):
            raise error

    if kind == "event":
        service.on("e", retry=retry)(h)
    else:
        service.method(h, idempotent=True, retry=retry)
    return service


async def send(bus, kind):
    await (bus.publish("e") if kind == "event" else bus.client("s").cast("h"))


def attempts(runs):
    return [attempt for attempt, _ in runs]


@pytest.mark.parametrize("kind", ["event", "cast"])
@pytest.mark.parametrize(
    ("rules", "errors", "reason"),
    [
        ({"never": [LookupError]}, [OSError(), KeyError("k")], "KeyError"),
        ({"on": [OSError]}, [TimeoutError(), ValueError()], "ValueError"),
        ({"on": [OSError], "never": [PermissionError]}, [OSError(), PermissionError()], "Perm"),
        ({}, [OSError(), GiveUp("the card was stolen")], "the card was stolen"),
        ({}, [OSError(), ExceptionGroup("of tasks", [GiveUp()])], "of tasks"),
        ({"attempts": 2}, [OSError(), OSError("again")], "again"),
    ],
)
def test_the_rules_say_which_failure_is_the_last(kind, rules, errors, reason):
    @in_virtual_time
    async def run(net, broker):
        service = failing(errors, runs := [], Retry(**rules), kind)
        async with moorline.connect(URL) as bus, bus.serve(service):
            await send(bus, kind)
            [letter] = await waiting_dead(bus, "s", 1)
        assert attempts(runs) == [1, 2]
        assert reason in letter.error

    run()


@pytest.mark.parametrize("kind", ["event", "cast"])
def test_retry_later_waits_as_told_uses_no_attempt_and_logs_nothing(kind, caplog):
    @in_virtual_time
    async def run(net, broker):
        service = failing(map(RetryLater, (600, 7.5)), runs := [], Retry(attempts=1), kind)
        async with moorline.connect(URL) as bus, bus.serve(service):
            await send(bus, kind)
            await asyncio.sleep(700)
        assert attempts(runs) == [1, 1, 1]
        waits = [later - earlier for (_, earlier), (_, later) in pairwise(runs)]
        assert 600 <= waits[0] < 601
        assert 7.5 <= waits[1] < 8.5

    run()
    assert not [each for each in caplog.records if each.levelno >= logging.WARNING]


@in_virtual_time
async def test_jitter_spreads_retries_on_a_bounded_number_of_queues(net, broker):
    service = failing([OSError()] * 200, runs := [], Retry(delay=100, jitter=0.5))
    async with moorline.connect(URL) as bus, bus.serve(service):
        await asyncio.gather(*(bus.publish("e") for _ in range(200)))
        await asyncio.sleep(102)
    waits = sorted(at - runs[0][1] for attempt, at in runs if attempt == 2)
    assert len(waits) == 200
    assert 50 <= waits[0] < 55 < 95 < waits[-1] < 102
    assert len(broker._state.queues) < 20


@in_virtual_time
async def test_a_call_is_never_retried_nor_a_cast_that_must_not_run_twice(net, broker):
    service = failing([OSError()], runs := [], Retry(), "cast")

    @service.method
    async def once():
        runs.append("once")
        raise RetryLater(1)

    async with moorline.connect(URL) as bus, bus.serve(service):
        with pytest.raises(moorline.RemoteError):
            await bus.client("s").call("h")
        await bus.client("s").cast(once)
        await waiting_dead(bus, "s", 1)
        await asyncio.sleep(100)
    assert len(runs) == 2


@pytest.mark.each_broker
@pytest.mark.parametrize("transport", [pytest.param("rabbitmq", marks=pytest.mark.broker), AMQP10])
@pytest.mark.parametrize("kind", ["event", "cast"])
async def test_on_rabbitmq_a_message_comes_back_for_each_rule(bus, kind, caplog):
    retry = Retry(attempts=3, delay=0.1, factor=1, jitter=1)
    errors = [RetryLater(0.1), OSError(), OSError(), OSError()]
    async with bus.serve(failing(errors, runs := [], retry, kind)):
        await send(bus, kind)
        await waiting_dead(bus, "s", 1)
        await bus.dead_letters("s").replay()
        await eventually(lambda: len(runs) == 5)
    assert attempts(runs) == [1, 1, 2, 3, 1]
    levels = [each.levelname for each in caplog.records if " failed on " in each.getMessage()]
    assert levels == ["WARNING", "WARNING", "ERROR"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: Retry(on=["OSError"]),
        lambda: Retry(never=[OSError()]),
        lambda: Retry(jitter=2),
        lambda: RetryLater(-1),
        lambda: RetryLater("5"),
        lambda: moorline.Service("s").method(retry=Retry()),
        lambda: moorline.Service("s").method(timeout=0),
    ],
)
def test_a_rule_that_makes_no_sense_is_refused(make):
    with pytest.raises(moorline.ConfigError):
        make()
