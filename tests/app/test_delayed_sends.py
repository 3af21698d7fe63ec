"""``delay=`` and ``at=`` on what a bus sends."""

import asyncio
import math
import random
import time
from datetime import UTC, datetime, timedelta

import pytest

import moorline
from moorline._transport.interface import Binding, Exchange, Queue
from moorline.testing import eventually
from tests.support.matrix import any_url, everywhere, sized  # noqa: F401
from tests.support.virtual import URL, in_virtual_time

DAY = 24 * 3600

in_memory = pytest.mark.parametrize("transport", ["memory"])
RABBITMQ = pytest.param("rabbitmq", marks=pytest.mark.broker)


def shop(got, clock=time.time):
    """It notes each one's name, and how late it is."""
    service = moorline.Service("shop")

    @service.on("cart.*")
    async def hear(due: float, context: moorline.Context):
        got.append((context.name, clock() - due))

    @service.method
    async def remind(due: float):
        got.append(("remind", clock() - due))

    return service


@everywhere
@pytest.mark.each_broker
async def test_events_and_casts_arrive_in_time_though_their_sender_has_gone(connect):
    bus, sender = await connect(), await connect()
    async with bus.serve(shop(got := [])):
        at = datetime.now(UTC) + timedelta(seconds=0.6)
        await sender.publish("cart.later", 0, delay=3)
        await sender.publish("cart.abandoned", time.time() + 0.3, delay=0.3)
        await sender.publish("cart.expired", at.timestamp(), at=at)
        await sender.client("shop", delay=0.2).cast("remind", due=time.time() + 0.2)
        await sender.client("shop", at=at).cast("remind", due=at.timestamp())
        await sender.close()
        await eventually(lambda: len([each for each in got if each[0] != "cart.later"]) == 4)
    assert sorted(name for name, _ in got[:4]) == [
        "cart.abandoned",
        "cart.expired",
        *["remind"] * 2,
    ]
    assert min(late for _, late in got) >= 0
    assert await bus.dead_letters("shop").count() == 0


@pytest.mark.each_broker
@pytest.mark.parametrize("transport", ["memory", RABBITMQ])
async def test_events_that_nobody_takes_are_dropped_and_hold_up_no_other(bus, raw):
    async with bus.serve(shop(got := [])):
        await asyncio.gather(*(bus.publish("unheard", delay=0.1) for _ in range(100)))
        await bus.publish("cart.abandoned", 0, delay=0.1)
        await eventually(lambda: got)
    assert await bus.dead_letters("moorline.delay").count() == 0
    await eventually(lambda: raw.holds("moorline.delay.sink", ready=0))


@pytest.mark.parametrize("transport", ["memory", RABBITMQ])
async def test_send_delays_to_a_queue_or_an_exchange_that_exists(bus, raw):
    await raw.declare(
        Queue("q"), exchanges=[Exchange("x", "direct")], bindings=[Binding("x", "q", "k")]
    )
    await bus.send(1, queue="q", delay=0.1)
    await bus.send(2, exchange="x", routing_key="k", delay=0.3, require_subscriber=False)
    with pytest.raises(moorline.Undeliverable, match="no queue 'typo'"):
        await bus.client("typo", delay=1).cast("remind")
    with pytest.raises(moorline.ConfigError, match="no exchange 'typo'"):
        await bus.send(3, exchange="typo", delay=1, require_subscriber=False)
    await eventually(lambda: raw.holds("q", ready=2))
    assert sorted([(await raw.take("q")).body for _ in range(2)]) == [b"1", b"2"]


@pytest.mark.parametrize("transport", ["memory", RABBITMQ])
async def test_a_level_that_was_deleted_is_declared_again_by_the_next_send(bus, raw):
    async with bus.serve(shop(got := [])):
        await bus.publish("cart.first", 0, delay=0.1)
        await eventually(lambda: got)
        async with raw.connection() as connection:
            await connection.delete_exchange("moorline.delay.125")
        await bus.publish("cart.second", 0, delay=0.1)
        await eventually(lambda: len(got) == 2)


@in_memory
async def test_the_test_clock_brings_each_at_its_time(bus, moorline_broker):
    broker = moorline_broker
    await broker.advance(400 * DAY)
    await bus.publish("cart.year", 0, delay=366 * DAY)
    await bus.publish("cart.hour", 0, at=broker.now() + timedelta(hours=1))
    async with bus.serve(shop(got := [])), bus.watch() as events:  # they come after the publish
        await bus.client("shop", at=broker.now() + timedelta(days=1)).cast("remind", due=0)
        await bus.publish("cart.past", 0, at=broker.now() - timedelta(days=1))
        for seconds, count in (
            (3590, 1),
            (11, 2),
            (DAY - 3610, 2),
            (10, 3),
            (364 * DAY, 3),
            (DAY, 4),
        ):
            await broker.advance(seconds)
            assert len(got) == count
        names = [(await anext(events)).name for _ in range(3)]
    assert names == ["cart.past", "cart.hour", "cart.year"]
    broker.assert_published("cart.hour", 0, times=1)
    broker.assert_cast("shop.remind", {"due": 0}, times=1)
    assert [each.delay for each in broker.published()][::2] == [366 * DAY, 0]


@in_memory
@pytest.mark.parametrize("partitions", [None, 4])
async def test_an_event_joins_its_keys_order_when_it_is_due(bus, moorline_broker, partitions):
    service, got = moorline.Service("shop"), []

    @service.on("e", ordered=True, partitions=partitions)
    async def hear(delay: int):
        got.append(delay)

    async with bus.serve(service):
        for delay in 60, 0, 30:
            await bus.publish("e", delay, key="k", delay=delay)
        await moorline_broker.advance(61)
        await eventually(lambda: len(got) == 3)
    assert got == [0, 30, 60]


@in_memory
async def test_middleware_sees_a_delayed_send(bus, moorline_broker):
    @bus.middleware
    async def stamp(send, call_next):
        send.headers["by"] = send.kind
        return await call_next()

    async with bus.serve(shop([])):
        await bus.publish("cart.abandoned", 0, delay=5)
        await bus.send(0, queue="shop", delay=6)
    records = moorline_broker.published() + moorline_broker.sent()
    assert [(r.headers, r.delay) for r in records] == [({"by": "publish"}, 5), ({"by": "send"}, 6)]


@in_memory
@pytest.mark.parametrize(
    ("options", "text"),
    [
        *(({"delay": bad}, "from 0 to 366 days") for bad in (-1, 367 * DAY, math.nan, "1", True)),
        ({"at": datetime.fromisoformat("2030-01-01")}, "with a time zone"),
        ({"at": 5}, "with a time zone"),
        ({"at": datetime.max.replace(tzinfo=UTC)}, "no more than 366 days"),
        ({"at": datetime(2000, 1, 1, tzinfo=UTC), "delay": 1}, "not both"),
    ],
)
async def test_a_bad_time_is_refused(bus, options, text):
    with pytest.raises(moorline.ConfigError, match=text):
        await bus.publish("e", **options)
    with pytest.raises(moorline.ConfigError, match=text):
        await bus.send(1, queue="q", **options)
    with pytest.raises(moorline.ConfigError, match=text):
        bus.client("shop", **options)


@in_memory
async def test_what_cannot_be_delayed_is_refused(bus):
    client = bus.client("shop", delay=1)
    for sending, text in (
        (client.call("remind"), "a call cannot be delayed"),
        (client.broadcast("remind"), "a broadcast cannot be delayed"),
        (bus.publish("e", delay=1, require_subscriber=True), "require_subscriber=False"),
        (bus.send(1, exchange="x", delay=1), "require_subscriber=False"),
    ):
        with pytest.raises(moorline.ConfigError, match=text):
            await sending


@in_virtual_time
async def test_a_sender_that_stays_repairs_the_route_of_what_waits(net, broker):
    async with moorline.connect(URL) as bus, bus.serve(shop(got := [])):
        await bus.publish("cart.abandoned", 0, delay=512)
        broker._state.delete_exchange("moorline.events")
        await asyncio.sleep(511)
        assert not got
        await eventually(lambda: got)


@sized("count", 300, 100_000)
@pytest.mark.own_cluster
@pytest.mark.oldest_broker
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("transport", [RABBITMQ])
async def test_pending_delays_of_mixed_lengths_survive_a_node_kill(
    cluster, connect, moorline_vhost, count
):
    """The node that dies leads the levels. At full size they are moving messages on as it does.

    A move that meets an election is tried again after three minutes, on 3.10 once the node is back.
    """
    service, ran, early = moorline.Service("shop"), {}, []

    @service.on("tick")
    async def tick(payload: tuple[int, float]):
        await once(*payload)

    @service.method
    async def once(n: int, due: float):
        ran[n] = ran.get(n, 0) + 1
        early.extend([n] if time.time() < due else [])

    async def send():
        for n in numbers:
            due = max(time.time(), first_due) + rng.uniform(0.1, spread)
            if is_small:  # so that none leaves its first level during an election
                due = time.time() + 4.1 + rng.uniform(0, 1)
            at = datetime.fromtimestamp(due + 1e-6, UTC)
            if n % 10:
                await sender.publish("tick", (n, due), at=at)
            else:
                await sender.client("shop", at=at).cast("once", n=n, due=due)

    async def accounted_for():
        return len(ran) >= count - await workers[0].dead_letters("shop").count()

    victim, *others = cluster.nodes
    sender = await connect(cluster.url_for(victim.address, vhost=moorline_vhost))
    workers = [
        await connect(cluster.url_for(each.address, vhost=moorline_vhost)) for each in others
    ]
    numbers, rng, spread = iter(range(count)), random.Random(1), 2 + count / 2000
    is_small = count < 1000
    async with workers[0].serve(service), workers[1].serve(service):
        await sender.publish("unheard", delay=4 + count / 500)
        first_due = time.time() + count / 1200
        await asyncio.gather(*(send() for _ in range(500)))
        await sender.close()
        pending, killed = count - len(ran), time.time()
        victim.kill()
        if not is_small:
            await asyncio.to_thread(victim.start)
        await eventually(lambda: len(ran) > count * 0.95, 900)
        await eventually(lambda: all(n in ran for n in range(count) if n % 10), 400)
        await eventually(accounted_for, 400)
    repeats = [n for n, times in ran.items() if times > 1]
    refused = await workers[0].dead_letters("shop").count()
    print(f"the last ran {time.time() - killed:.0f} s after the kill")
    print(f"{pending} pending; {len(ran)} ran; {len(repeats)} repeated; {refused} dead letters")
    assert not early
    assert all(n % 10 for n in repeats)
