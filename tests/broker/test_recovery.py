"""Connections that are cut or go silent, and queues that vanish, on a real broker."""

import asyncio
import gc
import logging
import socket
import time
from itertools import cycle, islice

import pytest

import moorline
from moorline._transport.interface import Queue
from moorline.testing import Proxy, eventually
from tests.support.joining import joined_fixture  # noqa: F401
from tests.support.matrix import both_apis, sized, slow
from tests.support.tools import Gate, ends_by, in_batches, logged, memory_alarm, recovered


@pytest.fixture
def gate():
    return Gate()


@pytest.fixture
def service(gate):
    service = moorline.Service("s")
    service.method(gate.wait)
    service.method(lambda: "pong", name="ping")
    return service


def reply_queue(bus):
    return next(queue for queue in bus.health().subscriptions if queue.startswith("reply_"))


def declares(proxy):
    return sum(proxy.sent[name] for name in ("Exchange.Declare", "Queue.Declare", "Queue.Bind"))


@pytest.mark.parametrize("rounds", [1_000, slow(10_000)])
async def test_steady_traffic_sends_no_declare_and_a_reconnect_one_round(
    joined, connect, proxy, proxy_url, set_timings, rounds
):
    set_timings(check_period=3600, check_after_burst=3600)  # for a machine that takes a minute
    service = moorline.Service("s")

    @service.on("e")
    @service.method
    async def nothing(): ...

    bus = await connect(proxy_url, resubscribe_wait=0)  # a new broker's markers would be counted
    client = bus.client("s")

    async def traffic(n):
        await asyncio.gather(bus.publish("e"), client.call(nothing))
        if n % 100 == 0:
            await asyncio.gather(client.cast(nothing), client.broadcast(nothing))

    async with bus.serve(service):
        await traffic(0)
        await joined.start(lambda _: client.call(nothing))
        warm, channels = declares(proxy), proxy.sent["Channel.Open"]
        await in_batches(rounds, 64, traffic)
        assert proxy.sent["Basic.Publish"] > rounds
        assert proxy.sent["Basic.Publish"] + joined.calls + joined.replies > 3 * rounds
        assert (declares(proxy), proxy.sent["Channel.Open"]) == (warm, channels)
        proxy.cut()
        await recovered(bus, 2)
        await in_batches(200, 64, traffic)
        assert warm < declares(proxy) <= 2 * warm


@pytest.mark.each_broker
async def test_a_deleted_exchange_is_declared_again_on_the_same_connection(
    connect, cluster, moorline_vhost, proxy, proxy_url
):
    bus = await connect(proxy_url, resubscribe_wait=0)
    await bus.publish("e")
    cluster.api("DELETE", f"exchanges/{moorline_vhost}/moorline.events")
    await bus.publish("e")
    assert (proxy.sent["Exchange.Declare"], proxy.accepted) == (2, 1)


@both_apis
async def test_a_silent_connection_is_left_for_another_node(
    connect, cluster, moorline_vhost, proxy, service, caplog
):
    with Proxy(cluster.nodes[0].address) as second:
        second.refuse()
        url = cluster.url_for(proxy.address, second.address, vhost=moorline_vhost)
        bus = await connect(url, heartbeat=1)
        async with bus.serve(service):
            second.resume()
            proxy.stall()
            await recovered(bus, 2)
            assert set(bus.health().connections.values()) == {f"127.0.0.1:{second.address[1]}"}
            assert len(logged(caplog, "no heartbeat")) == len(logged(caplog, "restored")) == 2
            assert await bus.client("s").call("ping") == "pong"
        await bus.close()


async def test_the_connect_timeout_covers_a_listener_that_never_speaks(
    connect, cluster, moorline_vhost
):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        for scheme in ("amqp", "amqps"):
            with ends_by(0.3), pytest.raises(moorline.NotSentTimeout, match="no answer within"):
                await connect(
                    f"{scheme}://127.0.0.1:{mute.getsockname()[1]}", connect_timeout=0.3, wait=0.1
                )
        url = cluster.url_for(
            *[mute.getsockname()] * 3, cluster.nodes[0].address, vhost=moorline_vhost
        )
        assert (await connect(url, connect_timeout=0.5)).health()


@pytest.mark.own_cluster
async def test_clients_spread_over_the_hosts(connect):
    buses = [await connect() for _ in range(40)]
    assert len({bus.health().connections["publishing"] for bus in buses}) == 3


@both_apis
async def test_a_deadline_says_whether_the_message_may_have_been_sent(
    connect, proxy, proxy_url, service
):
    bus = await connect(proxy_url)
    client = bus.client("s", timeout=1)

    async def outcomes():
        with ends_by(1):
            sends = bus.publish("e", timeout=1), client.call("ping"), client.cast("ping")
            return {type(error) for error in await asyncio.gather(*sends, return_exceptions=True)}

    async with bus.serve(service):
        await asyncio.gather(bus.publish("e"), bus.client("s").call("ping"))
    proxy.stall()
    assert await outcomes() == {moorline.OutcomeUnknownTimeout}
    proxy.refuse()
    await eventually(lambda: not any(bus.health().connections.values()))
    assert await outcomes() == {moorline.NotSentTimeout}
    assert bus.health().unconfirmed == 0


async def test_what_waits_in_memory_is_bounded(moorline_broker, moorline_bus, monkeypatch):
    monkeypatch.setattr("moorline._broker.publisher.MAX_PENDING", 5)
    moorline_broker.stop()
    waiting = asyncio.gather(*(moorline_bus.publish("e") for _ in range(5)))
    await eventually(lambda: moorline_bus.health().unconfirmed == 5)
    with pytest.raises(moorline.NotSent, match="5 messages are waiting already"):
        await moorline_bus.publish("e")
    moorline_broker.start()
    assert len(await waiting) == 5


@both_apis
async def test_an_event_whose_confirm_is_lost_is_sent_again_with_its_id(
    connect, bus, proxy, proxy_url
):
    service, seen = moorline.Service("s"), []

    @service.on("e")
    async def see(context: moorline.Context):
        seen.append((context.id, context.redelivered))

    publisher = await connect(proxy_url)
    await publisher.publish("warm.up")
    async with bus.serve(service):
        proxy.stall(to_broker=False)
        publishing = asyncio.create_task(publisher.publish("e"))
        await eventually(lambda: seen)
        proxy.cut()
        proxy.resume()
        id = await publishing
        await eventually(lambda: seen == [(id, False), (id, True)])


@pytest.mark.own_node
@sized("restarts", 2, 20)
async def test_a_forgotten_subscription_comes_back_exactly_once(
    cluster, connect, proxy, proxy_url, raw, gate, restarts
):
    """The broker restarts, and does so again in the middle of the recovery."""
    bus, queue, [node] = await connect(proxy_url), "moorline.events.s.wait", cluster.nodes

    async def subscribe():
        service = moorline.Service("s", concurrency=2, prefetch=4)
        service.on("e")(gate.wait)
        await bus.serve(service).__aenter__()

    await subscribe()
    gc.collect()
    stages = cycle(["Basic.Consume", "Queue.Bind", "Connection.StartOk", "Basic.Qos"])

    async def reach_a_stage_of_recovery(begin):
        before = proxy.sent[stage := next(stages)]
        begin()
        await eventually(lambda: proxy.sent[stage] > before, 120)

    for _ in range(4):
        await reach_a_stage_of_recovery(proxy.cut)
    for stop in islice(cycle([node.stop, node.kill, node.kill]), restarts):
        await asyncio.to_thread(stop)
        await eventually(lambda: not bus.health().subscriptions[queue])
        assert any(queue in problem for problem in bus.health().problems)
        await reach_a_stage_of_recovery(node.launch)
    await eventually(bus.health)
    await in_batches(10, 1, lambda n: bus.publish("e", n))
    await eventually(lambda: raw.holds(queue, ready=10 - 4, consumers=1))
    gate.open()
    await gate.reached(10)


@both_apis
@pytest.mark.usefixtures("frequent_checks")
@pytest.mark.each_broker
async def test_a_deleted_queue_is_rebuilt_and_nothing_else_is_touched(
    connect, proxy, proxy_url, service, raw, caplog, monkeypatch
):
    monkeypatch.setattr("moorline._broker.backoff._PROVEN", 0)  # as if it had run for long
    bus = await connect(proxy_url)
    async with bus.serve(service):
        consumes = proxy.sent["Basic.Consume"]
        await raw.delete("s")
        await eventually(lambda: logged(caplog, "subscription to 's' restored"))
        assert await bus.client("s").call("ping") == "pong"
    assert len(logged(caplog, "subscription to 's'")) == 2
    assert proxy.accepted == 2
    # One that finds nothing, one that works, and one for replies.
    assert proxy.sent["Basic.Consume"] <= consumes + 3


@pytest.mark.each_broker
async def test_a_queue_that_comes_back_different_is_reported_until_it_is_mended(
    connect, proxy, proxy_url, service, raw
):
    bus = await connect(proxy_url)
    async with bus.serve(service):
        proxy.refuse()
        await raw.delete("s")
        await raw.declare(Queue("s", {"x-queue-type": "classic"}))
        proxy.resume()
        await eventually(lambda: "inequivalent" in str(bus.health().problems))
        await raw.delete("s")
        await eventually(bus.health)
        assert await bus.client("s").call("ping") == "pong"


@both_apis
@pytest.mark.each_broker
async def test_a_reply_survives_a_cut_that_the_broker_does_not_notice(
    connect, bus, proxy, proxy_url, service, gate
):
    caller = await connect(proxy_url, heartbeat=600)
    async with bus.serve(service):
        calls = asyncio.gather(*(caller.client("s").call("wait") for _ in range(4)))
        await gate.reached(4)
        await eventually(lambda: not caller.health().unconfirmed)
        proxy.cut(tell_broker=False)
        await recovered(caller, 2)
        gate.open()
        assert await calls == [None] * 4
        assert await caller.client("s").call("ping") == "pong"
    assert len(gate.arrived) == 4


@both_apis
async def test_a_returned_reply_is_retried_holding_no_slot_and_raising_nothing(
    connect, bus, proxy, proxy_url, raw, gate, caplog
):
    service = moorline.Service("s", concurrency=1, prefetch=1)
    service.method(gate.wait)
    caller = await connect(proxy_url)
    async with bus.serve(service):
        with pytest.raises(moorline.NoSuchMethod):
            await bus.client("s").call("for a reply queue, or it would take the other's name")
        call = asyncio.create_task(caller.client("s").call("wait", who="away"))
        await gate.reached()
        await eventually(lambda: not caller.health().unconfirmed)
        proxy.refuse()
        await raw.delete(reply_queue(caller))
        gate.open()
        await bus.client("s").call("wait", who="present")
        assert bus.health().unconfirmed >= 1
    proxy.resume()  # with the worker gone, only the retried reply can answer it
    assert await call is None
    assert gate.arrived == ["away", "present"]
    assert not logged(caplog, "", logging.ERROR)


async def test_a_reply_to_a_caller_that_never_returns_is_given_up(
    connect, bus, service, gate, raw, caplog
):
    worker, caller = await connect(reply_retry=0.5), await connect()
    async with worker.serve(service):
        call = asyncio.create_task(caller.client("s").call("wait"))
        await gate.reached()
        queue = reply_queue(caller)
        await caller.close()
        await raw.delete(queue)
        gate.open()
        await eventually(lambda: worker.health().counters.abandoned_replies)
    with pytest.raises(moorline.OutcomeUnknown, match="closed"):
        await call
    assert (worker.health().unconfirmed, logged(caplog, "")) == (0, [])


@pytest.mark.each_broker
async def test_a_reply_lost_with_its_queue_is_replayed_not_rerun(
    connect, bus, proxy, proxy_url, service, gate, raw
):
    caller = await connect(proxy_url)
    async with bus.serve(service):
        call = asyncio.create_task(caller.client("s").call("wait"))
        await gate.reached()
        await eventually(lambda: not caller.health().unconfirmed)
        proxy.refuse()
        await eventually(lambda: raw.holds(reply_queue(caller), consumers=0))
        gate.open()
        await eventually(lambda: raw.holds(reply_queue(caller), ready=1))
        await raw.delete(reply_queue(caller))
        proxy.resume()
        assert await call is None
    assert (len(gate.arrived), bus.health().counters.duplicates) == (1, 1)


@sized("seconds", 4, 20)
async def test_slow_plain_handlers_keep_their_connection_and_run_once(connect, seconds):
    bus, service, runs = await connect(heartbeat=1), moorline.Service("s"), []

    @service.on("work")
    def work(how: str, context: moorline.Context):
        runs.append(how)
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            if how == "sleeping":
                time.sleep(seconds)
        moorline.blocking.bus_of(context).publish("done", how)

    async with bus.serve(service), bus.watch("done") as done:
        await asyncio.gather(bus.publish("work", "sleeping"), bus.publish("work", "spinning"))
        assert {(await anext(done)).payload for _ in range(2)} == {"sleeping", "spinning"}
    assert (len(runs), bus.health().counters.reconnects) == (2, 0)


async def test_an_async_handler_that_blocks_the_loop_is_named_and_survived(connect, caplog):
    bus, service = await connect(heartbeat=1), moorline.Service("s")

    @service.method
    async def hog(seconds: float) -> str:
        time.sleep(seconds)
        return "done"

    async with bus.serve(service):
        assert await bus.client("s").call(hog, 4.5) == "done"
        await recovered(bus, 1)
        assert await bus.client("s").call(hog, 0) == "done"
    assert len(logged(caplog, "hog blocked the event loop")) == 1
    assert bus.health().counters.handled == 2


@pytest.mark.parametrize("api", ["asyncio", slow("blocking")])
async def test_a_memory_alarm_stops_publishers_with_its_reason_and_no_consumer(
    connect, cluster, proxy_url, gate
):
    service = moorline.Service("s", concurrency=1)
    service.on("e")(gate.wait)
    bus, second = await connect(proxy_url), await connect(proxy_url)

    async def is_blocked(bus):
        await asyncio.gather(bus.publish("probe", timeout=0.2), return_exceptions=True)
        return bus.health().blocked

    async with bus.serve(service):
        await in_batches(50, 10, lambda n: bus.publish("e", n))
        async with memory_alarm(cluster.nodes[0]):
            assert "memory" in await eventually(lambda: is_blocked(bus))
            assert not bus.health()
            with ends_by(1), pytest.raises(moorline.NotSentTimeout, match="low on memory"):
                await bus.publish("e", timeout=1)
            gate.open()
            await gate.reached(50)
            await eventually(lambda: is_blocked(second))
            with ends_by(1):
                await second.close()
            held = asyncio.create_task(bus.publish("e", "after"))
            await eventually(lambda: bus.health().unconfirmed)
        await held
        await gate.reached(51)
    assert bus.health().counters.reconnects == 0


@pytest.mark.each_broker
async def test_a_handler_that_outlasts_the_consumer_timeout_runs_once(
    connect, cluster, proxy_url, gate, raw, caplog
):
    def set_broker(tick, timeout):
        settings = {"channel_tick_interval": tick, "consumer_timeout": timeout}
        calls = (f"application:set_env(rabbit, {key}, {value})" for key, value in settings.items())
        cluster.nodes[0].ctl("eval", ", ".join(calls) + ".")

    per_subscription = cluster.version >= (3, 12)
    service, attempts = moorline.Service("s"), []
    service.on("slow", consumer_timeout=1)(gate.wait)

    @service.on("later", consumer_timeout=1, retry=moorline.Retry(delay=2))
    def later(context: moorline.Context):
        attempts.append((context.attempt, context.redelivered))
        assert context.attempt > 1

    set_broker(200, 1_800_000 if per_subscription else 1000)
    try:
        bus = await connect(proxy_url)
        async with bus.serve(service):
            await asyncio.gather(bus.publish("slow"), bus.publish("later"))
            await eventually(lambda: bus.health().counters.duplicates)
            gate.open()
            await eventually(lambda: len(attempts) == 2)
    finally:
        set_broker(60_000, 1_800_000)
    assert logged(caplog, "consumer_timeout")
    assert not logged(caplog, "unknown delivery tag")
    assert (len(gate.arrived), attempts) == (1, [(1, False), (2, False)])
    assert await raw.take("moorline.events.s.wait") is None


async def test_a_reply_waits_out_an_alarm_for_as_long_as_its_caller_does(
    moorline_broker, moorline_bus, service, gate
):
    async with moorline.connect(moorline_broker.url, reply_retry=0.01) as bus, bus.serve(service):
        call = asyncio.create_task(moorline_bus.client("s").call("wait"))
        await gate.reached()
        moorline_broker.block()
        gate.open()
        await eventually(lambda: bus.health().blocked)
        with pytest.raises(moorline.NotSentTimeout):
            await bus.publish("e", timeout=0.1)
        assert bus.health().unconfirmed == 1
        moorline_broker.unblock()
        assert await call is None
