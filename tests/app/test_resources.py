"""Nothing grows, whatever fails."""

import asyncio
import gc
import os
import threading

import moorline
from moorline._broker import declarations
from moorline._handling import dedup
from moorline._transport.interface import Binding, Exchange
from moorline.testing import eventually
from tests.support.matrix import sized
from tests.support.tools import in_batches, recovered


@sized("scale", 1, 25)
async def test_calls_subscriptions_and_reconnects_leave_everything_level(
    connect, proxy, proxy_url, raw, scale, monkeypatch
):
    monkeypatch.setattr("moorline._broker.backoff._PROVEN", 0)
    monkeypatch.setattr(dedup.DedupCache.__init__, "__defaults__", (100, 10**6))
    monkeypatch.setattr("logging.Logger.isEnabledFor", lambda *_: False)  # pytest keeps records
    service, passing = moorline.Service("s", concurrency=4), moorline.Service("passing")
    service.method(lambda: None, name="m")
    passing.on("e", name="h")(lambda: None)
    bus = await connect(proxy_url)

    async def churn(scale):
        await in_batches(4000 * scale, 32, lambda _: bus.client("s").call("m"))
        for _ in range(40 * scale):
            async with bus.serve(passing):
                pass
        for _ in range(4 * scale):
            reconnects = bus.health().counters.reconnects
            proxy.cut()
            await recovered(bus, reconnects + 2)
        await bus.client("s").call("m")
        await eventually(lambda: proxy.open == 2)
        gc.collect()
        session, _ = bus._link()
        streams = (each.connection._stream for each in (session.publishing, session.consuming))
        await eventually(lambda: raw.holds("moorline.events.passing.h", consumers=0))
        return len(gc.get_objects()), {
            "tasks": len(asyncio.all_tasks()),
            "threads": threading.active_count(),
            "descriptors": len(os.listdir("/proc/self/fd")),
            "channels": sum(
                not channel.closed.done() for each in streams for channel in each.channels
            ),
        }

    async with bus.serve(service):
        warm_objects, warm = await churn(1)
        objects, later = await churn(scale)
    assert all(later[kind] <= warm[kind] for kind in warm), (warm, later)
    assert objects - warm_objects < 300


async def test_retrying_against_a_full_queue_or_a_dead_broker_hoards_no_connections(
    connect, proxy, proxy_url, raw
):
    full = declarations.quorum("full", {"x-max-length": 1, "x-overflow": "reject-publish"})
    events = Exchange("moorline.events", "topic")
    await raw.declare(full, exchanges=(events,), bindings=(Binding(events.name, "full", "#"),))
    bus = await connect(proxy_url, connect_timeout=0.5, resubscribe_wait=0)

    async def attempt(**options):
        return (await asyncio.gather(bus.publish("e", **options), return_exceptions=True))[0]

    outcomes = [await attempt() for _ in range(210)]
    assert sum(isinstance(each, moorline.Rejected) for each in outcomes) >= 200
    assert proxy.accepted == 1
    assert proxy.sent["Channel.Open"] - proxy.sent["Channel.Close"] <= 1
    assert proxy.sent["Channel.Open"] < 30

    proxy.stall()
    proxy.cut()
    while proxy.accepted < 5:
        assert isinstance(await attempt(timeout=0.02), TimeoutError)
    await raw.delete("full")
    proxy.resume()
    assert isinstance(await attempt(), str)
    assert proxy.peak == 1


@sized("count", 3, 50)
async def test_the_queues_of_killed_processes_disappear(
    bus, cluster, moorline_vhost, processes, raw, count
):
    source = """
        import time, moorline
        from tests.support.services import note, shop

        with moorline.blocking.connect(idle_queue_expiry=2, timeout=120) as bus, bus.serve(shop):
            for n in range(3):
                bus.client("shop").call("again", n=n)
            note("queues", [q for q in bus.health().subscriptions if "fanout" in q or "reply" in q])
            time.sleep(999)
    """
    children = []
    for _ in range(count):
        children.append(processes.script(source))
        await eventually(lambda: len(processes.noted("queues")) == len(children))
    for child in children:
        child.kill()
    queues = [queue for pair in processes.noted("queues") for queue in pair]
    assert len(queues) == 2 * count
    unused = declarations.quorum("never consumed", declarations.expiring(2))
    await raw.declare(unused)

    async def gone():
        await bus.client("shop").broadcast("echo")
        listed = cluster.api("GET", f"queues/{moorline_vhost}")  # over AMQP, asking counts as use
        return {each["name"] for each in listed}.isdisjoint([*queues, unused.name])

    await eventually(gone, 90)
