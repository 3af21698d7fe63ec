"""Events of one key run one at a time and in order, whatever happens to their workers."""

import asyncio
import random
import sqlite3
import time
from collections import defaultdict
from contextlib import AsyncExitStack
from operator import itemgetter

import pytest

import moorline
from moorline._events.topology import EXCHANGE
from moorline._handling import spool
from moorline._transport.interface import FILLER, Fault, Queue
from moorline.testing import _virtual, eventually
from tests.support.logins import operator_fixture  # noqa: F401
from tests.support.matrix import AMQP10, any_url, sized  # noqa: F401
from tests.support.ordering import Runs, publish_in_order
from tests.support.raw import Raw
from tests.support.simulated import process
from tests.support.tools import Gate, logged, waiting_dead
from tests.support.virtual import URL, in_virtual_time

QUEUE = "moorline.events.s.h"
on_brokers = pytest.mark.parametrize(
    "transport", ["memory", pytest.param("rabbitmq", marks=pytest.mark.broker), AMQP10]
)


@pytest.fixture
def transport():
    return "memory"


@pytest.fixture(autouse=True)
def _short_lease(set_timings, request):
    if "bus" in request.fixturenames:
        set_timings(lease=0.3)


def subscribed(handler, **options):
    service = moorline.Service("s")
    service.on("e", name="h", **{"ordered": True} | options)(handler)
    return service


async def publish(bus, *payloads):
    for payload in payloads:
        await bus.publish("e", payload, key=payload[0])


@on_brokers
@pytest.mark.each_broker
@pytest.mark.parametrize("options", [{}, {"single_active": True}, {"partitions": 3}], ids=str)
async def test_order_holds_across_workers_that_stop_and_start(bus, connect, options):
    runs = Runs()
    service = subscribed(runs.handler(0.004), concurrency=4, **options)
    workers = [await (await connect()).serve(service).__aenter__() for _ in range(3)]
    await publish_in_order(bus, 700, 7)
    for done in (100, 300, 500):
        await eventually(lambda done=done: len(runs) >= done)
        workers.append(await (await connect()).serve(service).__aenter__())
        await workers.pop(0).stop()
    await eventually(lambda: len(runs) >= 700)
    assert (runs.faults(700, 7), len(runs)) == ([], 700)


@on_brokers
async def test_a_key_waits_for_its_retry_others_do_not_and_a_dead_letter_frees_it(bus):
    ran, passed = [], Gate()

    async def handler(payload: list[str], context: moorline.Context):
        ran.append(f"{payload.pop()}.{context.attempt}")
        if ran[-1] in ("a1.1", "a2.1", "a2.2"):
            raise OSError
        if ran[-1] == "b0.1":
            passed.open()

    retry = moorline.Retry(attempts=2, delay=0.5)
    async with bus.serve(subscribed(handler, retry=retry, concurrency=1)):
        ids = (bus.publish("e", [each], key=each[0]) for each in ("a0", "a1", "a2", "a3", "b0"))
        await asyncio.gather(*ids)
        await eventually(lambda: "a3.1" in ran)
        [letter] = await waiting_dead(bus, "s", 1)
    assert ran == ["a0.1", "a1.1", "b0.1", "a1.2", "a2.1", "a2.2", "a3.1"]
    assert (letter.attempts, letter.body, letter.queue) == (2, b'["a2"]', QUEUE)


async def test_a_test_advances_the_clock_through_a_retry(bus, moorline_broker):
    ran = []

    async def handler(payload: str):
        ran.append(payload)
        if len(ran) == 1:
            raise moorline.RetryLater(3600)

    async with bus.serve(subscribed(handler)):
        await publish(bus, "a0", "a1")
        await moorline_broker.advance(3599)
        assert ran == ["a0"]
        await moorline_broker.advance(2)
    assert ran == ["a0", "a0", "a1"]


async def test_concurrency_one_keeps_the_order_of_the_queue(bus):
    ran, payloads = [], [f"{random.Random(n).choice('abc')}{n}" for n in range(60)]
    service = subscribed(lambda payload: ran.append(payload), concurrency=1, prefetch=10)
    async with bus.serve(service):
        await asyncio.gather(*(publish(bus, each) for each in payloads))
        await eventually(lambda: len(ran) == 60)
    assert ran == payloads


@pytest.mark.parametrize("options", [{}, {"partitions": 1}], ids=str)
async def test_other_keys_pass_a_slow_one_whose_backlog_is_not_kept_in_memory(
    bus, monkeypatch, options
):
    monkeypatch.setattr(spool, "IN_MEMORY", 10_000)
    gate, ran = Gate(), defaultdict(list)

    async def handler(payload: str, context: moorline.Context):
        if context.key == "a":
            await gate.wait()
        ran[context.key].append(payload)

    slow = [f"a{n:0500}" for n in range(1000)]
    async with bus.serve(subscribed(handler, **options)) as worker:
        await publish(bus, *slow, *(f"{key}0" for key in "bcdefghijklmnopqrstu"))
        await eventually(lambda: len(ran) == 20)
        jobs = worker._pipelines[0].scheduler.jobs()
        assert sum(len(job.delivery.message.body) for job in jobs) < 11_000
        assert sum(not job.is_forgotten for job in jobs) < 30
        gate.open()
        await eventually(lambda: len(ran["a"]) == 1000)
    assert ran["a"] == slow


@pytest.mark.parametrize("transport", [pytest.param("rabbitmq", marks=pytest.mark.broker)])
async def test_another_languages_key_may_be_a_number_or_bytes(bus, raw):
    gate = Gate()
    async with bus.serve(subscribed(gate.wait)):
        for n, key in enumerate((7, "7", b"7", "other")):
            await raw.publish(EXCHANGE.name, "e", b"%d" % n, headers={"x-moorline-key": key})
        await gate.reached(2)
        assert gate.arrived == [0, 3]
        gate.open()
        await gate.reached(4)


@pytest.mark.parametrize("transport", [pytest.param("rabbitmq", marks=pytest.mark.broker)])
async def test_a_foreign_queue_keeps_its_order_too(bus, connect, raw):
    await raw.declare(Queue("q"))
    service, runs = moorline.Service("s"), Runs()
    service.consume("q", ordered=lambda n: n % 3)(runs.handler(0.002, 3))
    async with bus.serve(service), (await connect()).serve(service):
        await raw.publish("", "q", *(b"%d" % n for n in range(90)))
        await eventually(lambda: len(runs) == 90)
    assert runs.faults(90, 3) == []


@in_virtual_time
async def test_a_worker_that_is_cut_off_starts_nothing_once_its_successor_may(net, broker):
    runs = Runs()
    service = subscribed(runs.handler(0.01))
    async with AsyncExitStack() as stack:
        for name in ("first", "second"):
            bus = await stack.enter_async_context(moorline.connect(URL, name=name))
            await stack.enter_async_context(bus.serve(service))
        await asyncio.gather(*(bus.publish("e", n, key="0") for n in range(1000)))
        await eventually(lambda: len(runs) > 100)
        for connection in (each for each in net.connections if each.process == "first"):
            connection.go_silent(0, heartbeats=False)
            connection._inner.abort(Fault("the broker alone knows"))
        await eventually(lambda: runs.has(999), 60)
    assert runs.faults(1000, 1) == []
    assert runs.went_back == 1


@in_virtual_time
async def test_a_worker_gives_up_its_turn_to_a_consumer_that_it_did_not_know_of(net, broker):
    """As its successor is, after a split between nodes that its connection has outlasted."""
    runs = Runs()
    async with moorline.connect(URL) as bus, bus.serve(subscribed(runs.handler(0.1))):
        await publish_in_order(bus, 100, 1)
        [holder] = broker._state.queues[QUEUE].consumers
        async with Raw(URL).connection() as connection:
            await (await connection.receiver(QUEUE)).consume(lambda _: None, 1)
            await asyncio.sleep(2)
            assert holder not in broker._state.queues[QUEUE].consumers
        await eventually(lambda: runs.has(99), 60)


@in_virtual_time
async def test_a_worker_that_is_no_longer_a_partitions_active_consumer_starts_no_more(net, broker):
    runs, partition = Runs(), "moorline.partition.s.h.0"
    service = subscribed(runs.handler(0.1), partitions=1)
    async with moorline.connect(URL) as bus, bus.serve(service), Raw(URL).connection() as other:
        await publish_in_order(bus, 100, 1)
        await (await other.receiver(partition)).consume(lambda _: None, 1000)
        broker._state.queues[partition].consumers.rotate(1)
        await asyncio.sleep(2.5)
        before = len(runs)
        await asyncio.sleep(5)
        assert len(runs) == before < 100


@pytest.mark.parametrize("transport", [pytest.param("rabbitmq", marks=pytest.mark.broker)])
async def test_a_worker_that_may_not_read_the_queue_says_so_and_lets_another_have_it(
    bus, connect, operator, caplog
):
    service = subscribed((runs := Runs()).handler(0))
    unfit = await connect(operator.login(".*", ".*", r"^(?!moorline\.events\.s\.h$)"))
    async with bus.serve(service) as first, unfit.serve(service), (await connect()).serve(service):
        await first.stop()
        await publish_in_order(bus, 3, 1)
        await eventually(lambda: len(runs) == 3 and logged(caplog, "cannot consume queue"))


@pytest.mark.parametrize("transport", [pytest.param("rabbitmq", marks=pytest.mark.broker)])
async def test_a_login_that_cannot_send_a_token_is_refused(bus, connect, operator):
    async with bus.serve(service := subscribed(lambda: None, retry=moorline.Retry(attempts=1))):
        unfit = await connect(operator.login("^$", "^$", ".*"), declare=False)
        with pytest.raises(moorline.ConfigError, match=r"amq\.default"):
            await unfit.serve(service).__aenter__()


@in_virtual_time
async def test_a_leader_that_may_not_declare_its_deleted_queue_makes_way(net, broker):
    handler = Runs().handler(0)
    old, new = subscribed(handler), subscribed(handler, partitions=2)
    async with moorline.connect(URL) as one, moorline.connect(URL) as two:
        await one.serve(old).__aenter__()
        await two.serve(new).__aenter__()
        broker._state.delete(QUEUE)
        await eventually(lambda: QUEUE in broker._state.queues, 60)


@in_virtual_time
async def test_fillers_that_stopping_workers_left_do_not_keep_the_partitions_in_use(net, broker):
    runs = Runs()
    async with moorline.connect(URL) as bus:
        async with bus.serve(subscribed(runs.handler(0), partitions=3)):
            pass
        await Raw(URL).publish("", "moorline.partition.s.h.1", b"", b"", type=FILLER)
        async with bus.serve(subscribed(runs.handler(0), partitions=2)):
            await publish_in_order(bus, 4, 2)
            await eventually(lambda: len(runs) == 4)


@in_virtual_time
async def test_without_declaring_an_old_worker_waits_for_the_partitions_of_a_new_one(net, broker):
    runs, once = Runs(), moorline.Retry(attempts=1)
    new = subscribed(Gate().wait, partitions=2, retry=once)
    async with moorline.connect(URL, declare=False) as old, moorline.connect(URL) as bus:
        async with bus.serve(new):
            pass
        async with old.serve(subscribed(runs.handler(0), retry=once)):
            async with bus.serve(new, grace=0):
                old._opened[0].consuming.connection.abort(Fault("so that the new one leads"))
                await asyncio.sleep(5)
                await publish_in_order(bus, 5, 1)
                await asyncio.sleep(5)
            await bus.publish("e", 5, key="0")
            await asyncio.sleep(30)
            assert (len(runs), "still in use" in str(old.health().problems)) == (0, True)


@in_virtual_time
async def test_a_retry_keeps_its_time_and_attempt_through_a_lost_connection(net, broker):
    ran = []

    async def handler(payload: str, context: moorline.Context):
        ran.append((payload, context.attempt, time.time()))
        if len(ran) == 1:
            raise OSError

    service = subscribed(handler, retry=moorline.Retry(delay=100))
    async with moorline.connect(URL) as bus, bus.serve(service):
        await publish(bus, "a0", "a1")
        await asyncio.sleep(10)
        broker.disconnect()
        await asyncio.sleep(100)
    assert [each[:2] for each in ran] == [("a0", 1), ("a0", 2), ("a1", 1)]
    assert 100 <= ran[1][2] - ran[0][2] < 101


@in_virtual_time
async def test_what_only_newer_code_takes_keeps_its_place_through_a_deploy(net, broker):
    ran = []

    async def old(payload: int):
        ran.append(payload)

    async def new(payload: int | str):
        ran.append(payload)

    async with moorline.connect(URL) as one, moorline.connect(URL) as two:
        async with one.serve(subscribed(old)) as leaving, two.serve(subscribed(new)):
            for payload in (1, "two", 3):
                await one.publish("e", payload, key="k")
            await asyncio.sleep(30)
            await leaving.stop()
            await asyncio.sleep(5)
        assert (ran, await one.dead_letters("s").count()) == ([1, "two", 3], 0)


@in_virtual_time
async def test_a_successor_that_took_only_a_part_and_died_changes_no_order(net, broker):
    runs, gate = Runs(), Gate()
    async with moorline.connect(URL) as bus:
        for prefetch in (100, 10):
            async with bus.serve(subscribed(gate.wait, prefetch=prefetch), grace=0):
                await publish_in_order(bus, 50 if prefetch == 100 else 0, 1)
                await asyncio.sleep(5)
        async with bus.serve(subscribed(runs.handler(0))):
            await eventually(lambda: len(runs) == 50)
    assert runs.faults(50, 1) == []


@in_virtual_time
async def test_a_deleted_queue_comes_back_and_is_consumed(net, broker):
    runs = Runs()
    async with moorline.connect(URL) as bus, bus.serve(subscribed(runs.handler(0))):
        broker._state.delete(QUEUE)
        await asyncio.sleep(5)
        await publish_in_order(bus, 3, 1)
        await eventually(lambda: len(runs) == 3)
        assert bus.health()


@in_virtual_time
async def test_clean_restarts_in_a_backlog_make_no_suspects(net, broker):
    runs = Runs()
    async with moorline.connect(URL) as bus:
        for restart in range(8):
            async with bus.serve(subscribed(runs.handler(1), concurrency=20)):
                await publish_in_order(bus, 0 if restart else 900, 20)
                before = len(runs)
                await asyncio.sleep(5)
    assert len(runs) - before > 40


async def test_waiting_until_idle_outlasts_a_hand_over(bus, connect, moorline_broker):
    service = subscribed((runs := Runs()).handler(0.002))
    async with bus.serve(service) as first, (await connect()).serve(service):
        await publish_in_order(bus, 100, 1)
        await first.stop()
        await moorline_broker.wait_idle()
        assert len(runs) == 100


async def test_a_full_disk_keeps_events_in_memory_and_loses_none(bus, monkeypatch, caplog):
    def with_little_room(*arguments, **options):
        (database := connect(*arguments, **options)).execute("PRAGMA max_page_count = 4")
        return database

    connect, gate = sqlite3.connect, Gate()
    monkeypatch.setattr(sqlite3, "connect", with_little_room)
    monkeypatch.setattr(spool, "IN_MEMORY", 0)
    async with bus.serve(subscribed(gate.wait)):
        await publish(bus, *(payloads := [f"a{n:01000}" for n in range(40)]))
        await eventually(lambda: logged(caplog, "stay in memory"))
        gate.open()
        await gate.reached(40)
    assert gate.arrived == payloads


async def async_key(payload): ...


@pytest.mark.parametrize("key", [async_key, lambda payload, context: 1, "customer"])
def test_what_cannot_make_a_key_is_refused(key):
    with pytest.raises(moorline.ConfigError, match="a plain function from the payload"):
        subscribed(print, ordered=key)
    assert subscribed(lambda: None, ordered=itemgetter("id"))


@sized("seeds", 4, 60, 600)
@pytest.mark.parametrize("options", [{}, {"partitions": 4}], ids=str)
def test_no_schedule_of_kills_cuts_and_failures_lets_an_event_overtake(seeds, options):
    for seed in range(seeds):
        broker = moorline.testing.MemoryBroker("virtual")
        try:
            assert _virtual.run(lambda net: faults_in_a_storm(net, options), seed) == [], seed
        finally:
            broker.discard()


async def faults_in_a_storm(net, options):
    runs, retry = Runs(), moorline.Retry(attempts=50, delay=0.3, factor=1)

    def make(worker):
        handler = runs.handler(0.1, failing=0.1, is_alive=worker.is_alive())
        return subscribed(handler, retry=retry, concurrency=3, **options)

    async with AsyncExitStack() as stack:
        workers = [await stack.enter_async_context(process(net, make)) for _ in range(3)]
        bus = await stack.enter_async_context(moorline.connect(URL, name="load", timeout=200))
        publishing = asyncio.create_task(publish_in_order(bus, 200, 5))
        for _ in range(6):
            await asyncio.sleep(random.uniform(0, 4))
            connection = random.choice([each for each in net.connections if not each.closed.done()])
            match random.randrange(4):
                case 0:
                    connection.abort(Fault("cut"))
                case 1:
                    connection.go_silent(random.choice([0, 60]), heartbeats=False)
                case _:
                    random.choice(workers).kill()
        await publishing
        await eventually(lambda: all(map(runs.has, range(195, 200))), 400)
    return runs.faults(200, 5, overlaps=False)
