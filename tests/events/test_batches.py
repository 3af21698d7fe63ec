"""Handlers that take many events at once."""

import asyncio
import threading
from dataclasses import dataclass

import pytest

import moorline
from moorline._cli.asyncapi.document import document
from moorline._transport.interface import Queue
from moorline.testing import eventually
from tests.support.matrix import any_url, everywhere  # noqa: F401
from tests.support.simulated import process
from tests.support.tools import Gate, waiting_dead
from tests.support.virtual import URL, in_virtual_time

ONCE = moorline.Retry(attempts=1)


@dataclass
class Click:
    n: int


@pytest.fixture
def transport():
    return "memory"


@pytest.fixture
def service():
    return moorline.Service("s")


async def publish(bus, payloads):
    for each in payloads:
        await bus.publish("e", each, id=str(each))


@everywhere
async def test_only_events_that_fail_alone_are_retried_and_dead_lettered(bus, service):
    sizes, done = [], []

    @service.on("e", batch=8, batch_wait=60, retry=ONCE)
    def store(clicks: list[Click], context: moorline.Context):
        sizes.append(len(clicks))
        assert [each.id for each in context.batch] == [str(each) for each in clicks]
        if Click(5) in clicks:
            raise ValueError("five")
        done.extend(each.n for each in clicks)

    async with bus.serve(service):
        await publish(bus, [*map(Click, range(4)), "unfit", *map(Click, range(4, 8))])
        dead = await waiting_dead(bus, "s", 2)
        await eventually(lambda: len(done) == 7)
    assert sorted(done) == [0, 1, 2, 3, 4, 6, 7]
    assert sorted(sizes) == [1, 1, 2, 2, 4, 4, 8]
    assert sorted(each.error.split(":")[0] for each in dead) == ["ValueError", "malformed"]


async def test_a_batch_that_is_not_full_starts_after_batch_wait(bus, service, moorline_broker):
    got = []
    service.on("e", name="h", batch=10, batch_wait=60)(lambda numbers: got.append(numbers))
    async with bus.serve(service):
        await publish(bus, [1, 2])
        await moorline_broker.advance(50)
        await publish(bus, [3])
        assert not got
        await moorline_broker.advance(10)
        assert got == [[1, 2, 3]]


async def test_retry_later_puts_off_the_whole_batch_and_give_up_splits_it(
    bus, service, moorline_broker
):
    runs = []

    @service.on("e", batch=2, batch_wait=1, concurrency=1)
    async def store(numbers: list[int], context: moorline.Context):
        runs.append((numbers, context.attempt))
        if len(runs) == 1:
            raise moorline.RetryLater(30)
        if 1 in numbers:
            raise moorline.GiveUp("one")

    async with bus.serve(service):
        await publish(bus, [1, 2])
        await moorline_broker.advance(40)
    assert runs == [([1, 2], 1), ([1, 2], 1), ([1], 1), ([2], 1)]
    assert await bus.dead_letters("s").count() == 1


async def test_middleware_dependencies_and_the_time_limit_are_for_each_batch(bus, service):
    seen, done = [], []

    @service.middleware
    async def note(context, call_next):
        seen.append(len(context.batch))
        return await call_next()

    @service.on("e", batch=2, batch_wait=60, timeout=0.1, retry=ONCE)
    async def store(numbers: list[int], made: list = moorline.Depends(list)):
        made += numbers
        if 1 in numbers:
            await asyncio.Event().wait()
        done.append(made)

    async with bus.serve(service):
        await publish(bus, [1, 2])
        [dead] = await waiting_dead(bus, "s", 1)
    assert (seen, done) == ([2, 1, 1], [[2]])
    assert "past its timeout" in dead.error


async def test_health_is_false_while_every_batch_is_stuck(bus, service, moorline_broker):
    release = threading.Event()

    @service.on("e", batch=2, batch_wait=60, concurrency=1, timeout=0.01, retry=ONCE)
    def store(numbers: list[int]):
        release.wait(30)

    async with bus.serve(service):
        await publish(bus, [1, 2])
        await eventually(lambda: not bus.health())
        release.set()
        await moorline_broker.wait_idle()
        assert bus.health()
    assert await bus.dead_letters("s").count() == 0


@everywhere
async def test_a_stop_finishes_running_batches_and_hands_back_the_rest(bus, service):
    gate, later, got = Gate(), moorline.Service("s"), []
    later.on("e", name="h")(lambda n: got.append(n))

    @service.on("e", name="h", batch=3, batch_wait=600)
    async def store(numbers: list[int]):
        await gate.wait(numbers)

    async with bus.serve(service):
        await publish(bus, range(5))
        await gate.reached()
        gate.open()
    async with bus.serve(later):
        await eventually(lambda: len(got) == 2)
    assert (gate.arrived, sorted(got)) == ([[0, 1, 2]], [3, 4])


@pytest.mark.parametrize("transport", [pytest.param("rabbitmq", marks=pytest.mark.broker)])
async def test_a_batch_that_outlives_its_connection_is_not_run_again(
    connect, bus, proxy, proxy_url, service
):
    gate, worker = Gate(), await connect(proxy_url)

    @service.on("e", batch=3, batch_wait=600)
    async def store(numbers: list[int]):
        await gate.wait(sorted(numbers))

    async with worker.serve(service):
        await publish(bus, range(4))
        await gate.reached()
        proxy.cut()
        await eventually(lambda: worker.health().counters.duplicates == 3)
        gate.open()
        await publish(bus, [4, 5])
        await gate.reached(2)
    assert gate.arrived == [[0, 1, 2], [3, 4, 5]]


async def test_a_key_has_one_event_in_a_batch_and_keeps_its_order(bus, service, moorline_broker):
    running, done, sizes = set(), [], []

    @service.on("e", batch=10, batch_wait=1, ordered=lambda click: click.n % 4)
    async def store(clicks: list[Click]):
        keys = {each.n % 4 for each in clicks}
        sizes.append((len(clicks), len(keys - running)))
        running.update(keys)
        await asyncio.sleep(0)
        running.difference_update(keys)
        if Click(6) in clicks and len(clicks) > 1:
            raise ValueError
        done.extend(each.n for each in clicks)

    async with bus.serve(service):
        await publish(bus, map(Click, range(40)))
        await moorline_broker.advance(1.1)  # a backlog does not wait again for each batch
    assert sorted(done, key=lambda n: n % 4) == sorted(range(40), key=lambda n: n % 4)
    assert all(events == keys for events, keys in sizes)
    assert max(sizes) == (4, 4)


@everywhere
@pytest.mark.parametrize("options", [{"batch": 5}, {"batch": 5, "partitions": 2}, {"rate": 500}])
async def test_a_key_waits_for_its_retry(bus, service, options):
    done, failures = [], [ValueError] * 2

    @service.on("e", ordered=True, retry=moorline.Retry(delay=0.1, factor=1), **options)
    async def store(payload, context: moorline.Context):
        numbers = payload if context.batch else [payload]
        if 4 in numbers and (len(numbers) > 1 or (failures and failures.pop())):
            raise ValueError
        done.extend(numbers)

    async with bus.serve(service):
        await asyncio.gather(*(bus.publish("e", n, key=str(n % 4)) for n in range(20)))
        await eventually(lambda: len(done) == 20)
    assert sorted(done, key=lambda n: n % 4) == sorted(range(20), key=lambda n: n % 4)
    assert bus.health().counters.retried == 2


async def test_each_handler_of_a_foreign_queue_gets_its_own_batches(bus, service, raw):
    got = []
    service.consume("q", "a", batch=4)(lambda each: got.append(("a", each)))
    service.consume("q", "b", batch=4)(lambda each: got.append(("b", each)))
    await raw.declare(Queue("q"))
    async with bus.serve(service):
        await asyncio.gather(*(bus.send(n, queue="q", name="ab"[n % 2]) for n in range(4)))
        await eventually(lambda: len(got) == 2)
    assert sorted(got) == [("a", [0, 2]), ("b", [1, 3])]


@pytest.mark.parametrize("ordered", [False, True])
def test_an_event_that_kills_workers_takes_none_of_its_batch_along(ordered):
    done = set()

    def make(process):
        service = moorline.Service("s")

        @service.on("e", batch=10, ordered=ordered)
        async def store(numbers: list[int]):
            if 3 in numbers:
                await process.die()
            done.update(numbers)

        return service

    @in_virtual_time
    async def run(net, broker):
        async with process(net, make), moorline.connect(URL) as bus:
            await publish(bus, range(8))
            await asyncio.sleep(300)
            assert {each.body for each in await bus.dead_letters("s").list()} == {b"3"}

    run()
    assert done == set(range(8)) - {3}


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"batch": 0}, "batch must be"),
        ({"batch": True}, "batch must be"),
        ({"batch_wait": 1}, "needs batch="),
        ({"batch": 2, "batch_wait": -1}, "batch_wait must be"),
        ({"batch": 10, "prefetch": 5}, "never fill"),
        ({"batch": 2, "codec": "celery"}, "Celery"),
        *(({"rate": bad}, "rate must be") for bad in (0, -1, True, "10/s", float("nan"))),
    ],
)
def test_bad_options_are_refused_at_definition(service, options, complaint):
    with pytest.raises(moorline.ConfigError, match=complaint):
        service.on("e", **options)


async def test_a_handler_that_takes_no_list_is_refused(bus):
    def single(click: Click): ...
    def nothing(): ...

    for handler in single, nothing:
        (service := moorline.Service("s")).on("e", batch=2)(handler)
        with pytest.raises(moorline.ConfigError, match="has batch="):
            await bus.serve(service).__aenter__()


def test_the_asyncapi_document_describes_one_event(service):
    @service.on("e", batch=2)
    def store(numbers: list[int]): ...

    message = document(service)["channels"]["events.e"]["messages"]["store"]
    assert message["payload"] == {"type": "integer"}
