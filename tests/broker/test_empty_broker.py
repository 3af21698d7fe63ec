"""After the broker has come back empty, events wait until workers have subscribed again."""

import asyncio
import itertools
import random
from contextlib import AsyncExitStack, closing

import pytest

import moorline
from moorline import links
from moorline.outbox import Outbox
from moorline.testing import MemoryBroker, _virtual, eventually
from tests.support.virtual import URL, in_virtual_time

amqp10 = pytest.param("amqp10", marks=pytest.mark.amqp10)


def subscriber(name, heard):
    service = moorline.Service(name)

    @service.on("e")
    async def note(n: int):
        heard.append(n)

    @service.method
    async def ping(): ...

    return service


def now():
    return asyncio.get_running_loop().time()


def markers(broker):
    return sorted(name for name in broker._state.exchanges if name.startswith("moorline.marker."))


@pytest.mark.parametrize("age", [2, 100])
@pytest.mark.parametrize("seed", range(8))
def test_no_order_of_return_loses_an_event(moorline_broker, seed, age):
    """``age`` is for how long the broker had been in use."""
    chance, url = random.Random(seed), moorline_broker.url
    heard, numbers, confirmed = {"a": [], "b": []}, itertools.count(), []

    async def publish(bus):
        for _ in range(3):
            await bus.publish("e", n := next(numbers))
            confirmed.append(n)

    async def play(net):
        async with AsyncExitStack() as stack:
            buses = {}
            for name in ("a", "b", "p", "q"):
                buses[name] = await stack.enter_async_context(moorline.connect(url, name=name))
                if name in heard:
                    await stack.enter_async_context(
                        buses[name].serve(subscriber(name, heard[name]))
                    )
            await asyncio.sleep(age)
            net.dead.update(buses)
            moorline_broker.wipe()
            order = chance.sample([*buses, "new"], 5)
            async with asyncio.TaskGroup() as tasks:
                for name in order:
                    net.dead.discard(name)
                    if name == "new":
                        buses[name] = await stack.enter_async_context(moorline.connect(url))
                    if name == "new" == order[0]:  # to which this is a new broker
                        await buses[name].publish("other")
                    elif name not in heard:
                        tasks.create_task(publish(buses[name]))
                    await asyncio.sleep(5)
            await eventually(lambda: all(len(each) == len(confirmed) for each in heard.values()))
            assert sorted(heard["a"]) == sorted(heard["b"]) == sorted(confirmed)

    _virtual.run(play, seed)


@in_virtual_time
async def test_held_events_say_why_and_keep_their_order_while_calls_go_on(net, broker):
    heard = []
    async with (
        moorline.connect(URL) as bus,
        moorline.connect(URL) as worker,
        worker.serve(subscriber("s", heard)),
    ):
        broker.wipe()
        wiped = now()
        await eventually(lambda: bus.health().counters.reconnects)
        held = asyncio.gather(*(bus.publish("e", n) for n in range(20)))
        with pytest.raises(moorline.NotSentTimeout, match="came back empty"):
            await bus.publish("e", -1, timeout=5)
        assert "came back empty" in bus.health().problems[0]
        assert worker.health()
        await bus.client("s", timeout=5).call("ping")
        await held
        assert 30 <= now() - wiped < 35
        assert bus.health()
        await eventually(lambda: heard == list(range(20)))


@in_virtual_time
async def test_a_publish_that_begins_as_the_broker_returns_succeeds(net, broker):
    async with moorline.connect(URL) as bus:
        await asyncio.sleep(1)
        broker.stop()
        broker.wipe()
        await asyncio.sleep(60)
        broker.start()
        returned = now()
        await bus.publish("e")
        assert now() - returned >= 30


def test_a_blocking_publish_outlasts_the_wait_too(moorline_broker, monkeypatch):
    monkeypatch.setattr("moorline._threads.loop_thread._LATE", 0.001)
    with moorline.blocking.connect(moorline_broker.url, timeout=1, resubscribe_wait=1) as bus:
        bus.publish("e")
        moorline_broker.wipe()
        assert bus.publish("e")


@in_virtual_time
async def test_a_second_wipe_starts_the_wait_again(net, broker):
    async with moorline.connect(URL, timeout=100) as bus:
        await asyncio.sleep(1)
        broker.wipe()
        await asyncio.sleep(20)
        broker.wipe()
        wiped = now()
        await bus.publish("e")
        assert 30 <= now() - wiped < 35


@in_virtual_time
async def test_a_late_process_waits_only_for_the_rest_of_the_time(net, broker):
    async with moorline.connect(URL):
        await asyncio.sleep(1)
        broker.wipe()
        wiped = now()
        await asyncio.sleep(25)
        async with moorline.connect(URL) as late:
            await late.publish("e")
        assert 30 <= now() - wiped < 37


@in_virtual_time
async def test_first_starts_and_reconnects_hold_nothing_back(net, broker):
    async with moorline.connect(URL) as bus:
        for _ in range(12):  # before and after the broker is marked as settled
            async with moorline.connect(URL) as new:
                await asyncio.gather(bus.publish("e", timeout=3), new.publish("e", timeout=3))
            broker.disconnect()
            await asyncio.sleep(2)


@in_virtual_time
async def test_a_wait_of_zero_holds_and_marks_nothing(net, broker):
    async with moorline.connect(URL, resubscribe_wait=0) as bus:
        await bus.publish("e")
        broker.wipe()
        await bus.publish("e", timeout=3)
        assert markers(broker) == []


@in_virtual_time
async def test_markers_do_not_pile_up_and_a_settled_bus_declares_nothing(net, broker):
    for n in range(20):
        async with moorline.connect(URL):
            await asyncio.sleep(n / 10)
    assert len(markers(broker)) == 1
    async with moorline.connect(URL, name="killed"):
        await asyncio.sleep(2)
        net.dead.add("killed")
        broker.disconnect()
    async with moorline.connect(URL) as bus:
        await bus.publish("e")
        await asyncio.sleep(35)
        assert markers(broker) == ["moorline.marker.settled"]
        declared = []
        broker._state.declare = lambda *arguments: declared.append(arguments)
        await asyncio.sleep(3600)
        await bus.publish("e")
        assert declared == []


@in_virtual_time
async def test_a_link_waits_for_its_downstreams_workers(net, broker):
    far, heard = MemoryBroker("far"), []
    ends = {"upstream": URL, "downstream": far.url, "exchange": "moorline.events"}
    link = links.Link(name="l", bindings=["e"], unroutable="drop", **ends)
    try:
        async with moorline.connect(URL) as bus, links.Runner([link]) as runner:
            await eventually(lambda: runner.states == {"l": "running"})
            await asyncio.sleep(1)
            far.wipe()
            await bus.publish("e", 1)
            await asyncio.sleep(25)
            assert runner.states == {"l": "flow-stopped"}
            async with moorline.connect(far.url) as worker, worker.serve(subscriber("s", heard)):
                await eventually(lambda: heard == [1])
    finally:
        far.discard()


async def test_a_first_start_logs_no_warning(bus, caplog):
    await bus.publish("e")
    records = caplog.get_records("setup") + caplog.records
    assert [each.getMessage() for each in records if each.levelname != "INFO"] == []


def empty(cluster, vhost, user="guest", pattern=".*"):
    """To its clients, a virtual host that is made anew is a broker that has come back empty."""
    cluster.api("DELETE", f"vhosts/{vhost}")
    cluster.api("PUT", f"vhosts/{vhost}", {})
    for name, allowed in {"guest": ".*", user: pattern}.items():
        rights = dict.fromkeys(("configure", "write", "read"), allowed)
        cluster.api("PUT", f"permissions/{vhost}/{name}", rights)


@pytest.mark.parametrize("protocol", ["amqp", amqp10])
async def test_a_publisher_and_a_relay_that_return_before_the_worker_lose_nothing(
    cluster, moorline_vhost, url, connect, tmp_path, protocol
):
    url, heard = url.replace("amqp", protocol, 1), []
    bus, relaying = [await connect(url, resubscribe_wait=4) for _ in range(2)]

    def marked():
        names = (each["name"] for each in cluster.api("GET", f"exchanges/{moorline_vhost}"))
        return [name for name in names if name.startswith("moorline.marker.")]

    with closing(Outbox(f"sqlite:///{tmp_path}/outbox.db")) as outbox:
        async with relaying.relay(outbox) as relay:
            await bus.publish("before")
            # Until the broker has confirmed its marker, a bus knows no more than a new one would.
            await eventually(lambda: all(each._opened[0].hold._marker for each in (bus, relaying)))
            await asyncio.to_thread(empty, cluster, moorline_vhost)
            for n in range(10):
                outbox.add("e", n)
            held = asyncio.gather(*(bus.publish("e", n) for n in range(10, 20)))
            await eventually(lambda: held.done() or "came back empty" in str(relay.trouble))
            async with (await connect(url, resubscribe_wait=4)).serve(subscriber("s", heard)):
                await held
                await eventually(lambda: sorted(heard) == list(range(20)), 15)
    await eventually(lambda: marked() == ["moorline.marker.settled"])


@pytest.mark.parametrize("protocol", ["amqp", amqp10])
async def test_a_login_that_may_not_use_markers_goes_by_the_events_exchange(
    cluster, moorline_vhost, url, connect, protocol
):
    cluster.api("PUT", f"users/{moorline_vhost}", {"password": "pw", "tags": ""})
    await asyncio.to_thread(empty, cluster, moorline_vhost, moorline_vhost, r"^moorline\.events$")
    bus = await connect(url.replace("amqp", protocol, 1), credentials=(moorline_vhost, "pw"))
    await bus.publish("e")
    await asyncio.to_thread(empty, cluster, moorline_vhost, moorline_vhost, r"^moorline\.events$")
    await eventually(lambda: "came back empty" in str(bus.health().blocked), 15)
