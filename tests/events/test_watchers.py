"""A watcher is no subscriber, and fails no publisher."""

import asyncio
from contextlib import AsyncExitStack, closing

import pytest

import moorline
from moorline import links
from moorline._broker import declarations
from moorline._events.topology import EXCHANGE
from moorline._transport.interface import Binding
from moorline.outbox import Outbox
from moorline.testing import MemoryBroker, eventually
from tests.support.raw import Raw, over_amqp10
from tests.support.virtual import URL, in_virtual_time

COPIES = "moorline.watch.copies"

amqp10 = pytest.param("amqp10", marks=[pytest.mark.broker, pytest.mark.amqp10])


@pytest.fixture(params=["memory", pytest.param("amqp", marks=pytest.mark.broker), amqp10])
def anywhere(request, moorline_broker):
    if request.param == "memory":
        return moorline_broker.url
    url = request.getfixturevalue("url")
    return over_amqp10(url) if request.param == "amqp10" else url


def subscriber(heard):
    service = moorline.Service("s")
    service.on("order.*", name="h")(lambda n: heard.append(n))
    return service


async def payloads(events, count):
    async with asyncio.timeout(30):
        return [(await anext(events)).payload for _ in range(count)]


@pytest.mark.each_broker
async def test_required_events_wait_for_a_subscriber_and_are_then_watched(anywhere, tmp_path):
    heard = []
    with closing(Outbox(f"sqlite:///{tmp_path}/outbox.db")) as outbox:
        for n in range(5):
            outbox.add("order.placed", n, key="k", require_subscriber=True)
        async with (
            moorline.connect(anywhere) as bus,
            bus.watch("#") as events,
            bus.relay(outbox, max_pause=0.2) as relay,
        ):
            await eventually(lambda: relay.state == "unroutable" or not outbox.status().backlog)
            assert outbox.status().backlog == 5
            await Raw(anywhere).publish(EXCHANGE.name, "from.elsewhere", b'"foreign"')
            assert await payloads(events, 1) == ["foreign"]
            async with bus.serve(subscriber(heard)):
                assert await payloads(events, 5) == [0, 1, 2, 3, 4]
                await eventually(lambda: len(heard) == 5)
            async with moorline.connect(anywhere) as brief:
                await brief.publish("order.paid", 5, headers={"a": 1}, require_subscriber=True)
            event = await anext(events)
            assert (event.name, event.payload, event.headers) == ("order.paid", 5, {"a": 1})


@in_virtual_time
async def test_publish_tells_that_only_a_watcher_wants_an_event(net, broker):
    async with moorline.connect(URL) as bus, bus.watch("order.*") as events:
        with pytest.raises(moorline.Undeliverable):
            await bus.publish("order.placed", 1, require_subscriber=True)
        await bus.publish("order.placed", 2)
        assert await payloads(events, 1) == [2]


@in_virtual_time
async def test_no_event_is_sent_twice_while_nobody_watches(net, broker):
    sent, publish = [], broker._state.publish
    broker._state.publish = lambda message, *rest: sent.append(message) or publish(message, *rest)
    async with moorline.connect(URL) as bus, bus.serve(subscriber([])):
        publishes = (bus.publish("order.placed", n, require_subscriber=True) for n in range(500))
        await asyncio.gather(*publishes)
    assert len([each for each in sent if each.body]) == 500
    assert len(sent) < 520


@in_virtual_time
async def test_a_link_parks_what_only_a_watcher_wants(net, broker):
    far, heard = MemoryBroker("far"), []
    link = links.Link(
        name="l", upstream=URL, downstream=far.url, exchange=EXCHANGE.name, bindings=["#"]
    )
    async with AsyncExitStack() as stack:
        stack.callback(far.discard)
        here, there = [await stack.enter_async_context(moorline.connect(u)) for u in (URL, far.url)]
        events = await stack.enter_async_context(there.watch())
        await stack.enter_async_context(there.serve(subscriber(heard)))
        runner = await stack.enter_async_context(links.Runner([link]))
        await eventually(lambda: runner.states == {"l": "running"})
        await here.publish("unwanted", 1)
        await here.publish("order.placed", 2, require_subscriber=True)
        assert await payloads(events, 2) == [1, 2]
        await eventually(here.dead_letters("link.l").count)
    assert heard == [2]


async def test_a_link_that_follows_takes_no_watcher_for_demand(cluster, moorline_vhost, url, bus):
    near = cluster.add_vhost()
    link = links.Link(
        name="l",
        upstream=cluster.url_for(vhost=near),
        downstream=url,
        exchange=EXCHANGE.name,
        follow=f"http://127.0.0.1:{cluster.nodes[0].management_port}",
    )

    def bound():
        found = cluster.api("GET", f"bindings/{near}")
        return {each["routing_key"] for each in found if each["source"] == EXCHANGE.name}

    try:
        async with bus.watch("#"), bus.serve(subscriber([])), links.Runner([link]):
            await eventually(lambda: "order.*" in bound())
        assert bound() == {"order.*"}
    finally:
        cluster.api("DELETE", f"vhosts/{near}")


@pytest.mark.each_broker
async def test_watchers_that_come_and_go_disturb_no_publisher_and_leave_nothing(
    cluster, moorline_vhost, connect
):
    """RabbitMQ 3.10 drops a connection that publishes to a half-deleted queue, and 4 rejects."""
    bus, watching, stop = await connect(), await connect(), asyncio.Event()

    async def publish():
        while not stop.is_set():
            await bus.publish("e")

    async with asyncio.TaskGroup() as tasks:
        for _ in range(8):
            tasks.create_task(publish())
        for _ in range(8):
            async with watching.watch() as events:
                await anext(events)
        stop.set()
    assert bus.health().counters.reconnects == 0
    names = [each["name"] for each in cluster.api("GET", f"exchanges/{moorline_vhost}")]
    assert [name for name in names if name.startswith("moorline.watch.")] == [COPIES]


@in_virtual_time
async def test_a_dead_watchers_queue_gets_no_events_when_it_expires(net, broker):
    async with moorline.connect(URL) as bus, moorline.connect(URL, name="w") as watching:
        await watching.watch().__aenter__()
        [queue] = watching.health().subscriptions
        await asyncio.sleep(1000)
        net.dead.add("w")
        broker.disconnect()
        published = []
        while queue in broker._state.queues:
            published.append(len(broker._state.queues[queue].ready))
            await bus.publish("e")
            await asyncio.sleep(1)
    assert 0 < published[-10] == published[-1]
    assert not broker._state.queues
    assert [name for name in broker._state.exchanges if "watch" in name] == [COPIES]


async def test_a_watcher_that_is_not_read_keeps_nothing_on_the_broker(moorline_bus, monkeypatch):
    monkeypatch.setattr("moorline._events.topology.WATCH_BACKLOG_BYTES", 1000)
    async with moorline_bus.watch() as events:
        for n in range(1000, 1300):
            await moorline_bus.publish("e", n)
        await eventually(lambda: events._consumer.received == 300, 5)
        assert await payloads(events, 250) == list(range(1050, 1300))


@pytest.mark.parametrize("protocol", ["amqp", amqp10])
async def test_a_login_for_the_events_exchange_alone_can_publish(
    cluster, moorline_vhost, url, raw, connect, protocol
):
    only = dict.fromkeys(("configure", "write", "read"), r"^moorline\.events$")
    cluster.api("PUT", f"users/{moorline_vhost}", {"password": "pw", "tags": ""})
    cluster.api("PUT", f"permissions/{moorline_vhost}/{moorline_vhost}", only)
    wanted = (Binding(EXCHANGE.name, "q", "#"),)
    await raw.declare(declarations.quorum("q"), exchanges=(EXCHANGE,), bindings=wanted)
    bus = await connect(url.replace("amqp", protocol, 1), credentials=(moorline_vhost, "pw"))
    for n in range(50):
        await bus.publish("e", n, require_subscriber=True)
    assert (bus.health().problems, bus.health().counters.reconnects) == ((), 0)
