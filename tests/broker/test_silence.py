"""Nodes that hang or are cut off, and pauses that must not be taken for that."""

import asyncio
import signal
import time
from collections import Counter
from contextlib import AsyncExitStack, ExitStack, nullcontext, suppress
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

import moorline
from moorline._broker.queue_spec import QueueSpec
from moorline._broker.timings import DEFAULTS
from moorline._rpc.resend import CallResend
from moorline._transport.interface import Exchange, Fault, Message, Outcome, Queue, Topology
from moorline.testing import Proxy, _network, eventually
from tests.support.raw import Raw, dial, send
from tests.support.tools import in_batches
from tests.support.traffic import Traffic
from tests.support.virtual import URL, in_virtual_time


def connections_of(net, name):
    return [each for each in net.connections if each.process == name and not each.closed.done()]


def counting(ran, worker, seconds=0.0, **options):
    service = moorline.Service("s")

    @service.method(**options)
    async def work(n: int):
        ran.append((worker, n))
        await asyncio.sleep(seconds)

    return service


@in_virtual_time
async def test_a_worker_outranks_its_stale_consumer_and_then_shares_again_with_no_call_failing(
    net, broker
):
    ran = []
    async with (
        moorline.connect(URL, name="a") as a,
        moorline.connect(URL, name="b") as b,
        moorline.connect(URL) as caller,
        a.serve(counting(ran, "a")),
        b.serve(counting(ran, "b")),
    ):
        for connection in connections_of(net, "a"):
            connection.go_silent(60, heartbeats=False)
        await eventually(lambda: a.health().counters.reconnects == 2 and a.health())
        until = asyncio.get_running_loop().time() + DEFAULTS.recovery + 30
        while asyncio.get_running_loop().time() < until:
            await in_batches(8, 8, lambda n: caller.client("s", timeout=5).call("work", n=n))
    workers = [worker for worker, _ in ran]
    assert set(workers[:100]) == {"a"}
    assert 45 <= Counter(workers[-100:])["b"] <= 55


@in_virtual_time
async def test_a_call_that_a_stale_consumer_holds_is_sent_again(net, broker):
    ran = []
    async with (
        moorline.connect(URL, name="worker") as worker,
        moorline.connect(URL) as caller,
        worker.serve(counting(ran, "worker", idempotent=True)),
    ):
        for connection in connections_of(net, "worker"):
            connection.go_silent(60, heartbeats=False)
        await caller.client("s").call("work", n=1)
        assert ran == [("worker", 1)]


@in_virtual_time
async def test_a_slow_call_and_a_long_queue_cause_no_copy(net, broker):
    ran = []
    service = counting(ran, "worker", 20, idempotent=True)
    service.limits = type(service.limits)(1, 2, None)
    async with moorline.connect(URL, timeout=600) as bus, bus.serve(service):
        await in_batches(6, 6, lambda n: bus.client("s").call("work", n=n))
        counters = bus.health().counters
    assert (len(ran), counters.resent, counters.reconnects) == (6, 0, 0)


@in_virtual_time
async def test_a_restart_under_a_backlog_starts_no_storm_of_copies(net, broker):
    ran = []
    service = counting(ran, "worker", 2, idempotent=True)
    service.limits = type(service.limits)(1, 2, None)
    async with moorline.connect(URL, timeout=600) as bus, bus.serve(service), bus.serve(service):
        calls = asyncio.create_task(
            in_batches(300, 60, lambda n: bus.client("s").call("work", n=n))
        )
        async with bus.serve(service):
            await asyncio.sleep(20)
        await calls
        assert bus.health().counters.resent <= 2


@in_virtual_time
async def test_a_probe_takes_nothing_from_a_queue_in_quarantine(net, broker):
    service, ran = moorline.Service("s"), []

    @service.on("e")
    async def slow(n):
        await asyncio.sleep(300)
        ran.append(n)

    headers = {"x-moorline-queue": "moorline.events.s.slow", "x-moorline-routing-key": "e"}
    async with moorline.connect(URL) as bus, bus.serve(service):
        await Raw(URL).publish("", "moorline.quarantine.s", b"1", b"2", b"3", headers=headers)
        await asyncio.sleep(1000)
    assert ran == [1, 2, 3]


@in_virtual_time
async def test_a_silent_channel_is_replaced_on_the_same_connection(net, broker):
    async with moorline.connect(URL) as bus:
        await bus.publish("e")
        [sender] = net.connections[0].ends
        sender.send = lambda *_: True
        await bus.publish("e")
        assert (bus.health().counters.resent, bus.health().counters.reconnects) == (1, 0)


@in_virtual_time
async def test_few_calls_are_written_to_a_silent_node_so_the_rest_can_still_run(net, broker):
    ran, calls = [], []
    async with (
        moorline.connect(URL, name="caller") as caller,
        moorline.connect(URL) as worker,
        worker.serve(counting(ran, "worker")),
    ):
        await caller.client("s").call("work", n=-1)
        for connection in connections_of(net, "caller"):
            connection.go_silent(0, heartbeats=False)
        for n in range(200):
            calls.append(asyncio.create_task(caller.client("s").call("work", n=n)))
            await asyncio.sleep(0.03)
        errors = [each for each in await asyncio.gather(*calls, return_exceptions=True) if each]
    assert 0 < len(errors) < 50
    assert len(ran) == 201 - len(errors)


@in_virtual_time
async def test_a_worker_with_nothing_to_send_leaves_a_node_that_is_cut_off(net, broker):
    service, heard = moorline.Service("s"), []
    service.on("e", name="h")(lambda n: heard.append(n))
    async with moorline.connect(URL, name="worker") as worker, worker.serve(service):
        await in_batches(30, 1, lambda _: worker.publish("e", 0))
        await eventually(lambda: len(heard) == 30)
        for connection in connections_of(net, "worker"):
            connection.go_silent(3600, heartbeats=True)
        await eventually(lambda: worker.health().counters.reconnects and worker.health(), 15)
        await worker.publish("e", 1)
        await eventually(lambda: 1 in heard, 2)


@in_virtual_time
async def test_an_idle_publisher_on_another_node_that_is_cut_off_leaves_it_too(net, broker):
    async with moorline.connect(URL) as bus, bus.serve(counting([], "worker")):
        await in_batches(30, 1, lambda n: bus.client("s").call("work", n=n))
        bus._opened[0].publishing.address = "another node"
        net.connections[0].go_silent(3600, heartbeats=True)
        await eventually(lambda: bus.health().counters.reconnects and bus.health(), 15)
        await bus.client("s", timeout=2).call("work", n=0)
        assert bus.health().counters.reconnects == 1


@in_virtual_time
async def test_a_probe_that_waits_behind_a_large_message_causes_no_failover(net, broker):
    async with moorline.connect(URL) as bus, bus.serve(counting([], "worker")):
        await in_batches(30, 1, lambda n: bus.client("s").call("work", n=n))
        await bus.publish("e")
        bus._opened[0].publishing.address = "another node"
        net.connections[0].go_silent(3600, heartbeats=True)  # as a slow line would look
        await asyncio.sleep(4)  # so that the probe is under way
        with pytest.raises(moorline.OutcomeUnknownTimeout):
            await bus.publish("e", "x" * 10_000_000, timeout=60)
        assert bus.health().counters.reconnects == 0


@pytest.mark.parametrize(("timeout", "pause"), [(0.4, 0), (2, 15), (2, 200)])
def test_a_node_that_confirms_nothing_is_left_however_short_the_timeout(timeout, pause):
    @in_virtual_time
    async def play(net, broker):
        async with moorline.connect(URL, timeout=timeout) as bus:
            await bus.publish("e", timeout=5)
            net.connections[0].go_silent(3600, heartbeats=True)
            until = asyncio.get_running_loop().time() + 16 + pause
            while asyncio.get_running_loop().time() < until:
                with suppress(TimeoutError):
                    await bus.publish("e")
                await asyncio.sleep(pause)
            assert bus.health().counters.reconnects == 1
            await bus.publish("e", timeout=5)

    play()


@in_virtual_time
async def test_workers_that_start_after_a_freeze_learn_of_stale_consumers_from_callers(net, broker):
    ran = []
    async with AsyncExitStack() as stack:

        async def start(name):
            bus = await stack.enter_async_context(moorline.connect(URL, name=name))
            await stack.enter_async_context(bus.serve(counting(ran, name, idempotent=True)))

        for _ in range(12):
            await start("old")
        net.dead.add("old")
        for connection in connections_of(net, "old"):
            connection.go_silent(60, heartbeats=False)
        await start("new")
        caller = await stack.enter_async_context(moorline.connect(URL))
        await in_batches(20, 20, lambda n: caller.client("s").call("work", n=n))
    assert set(ran) == {("new", n) for n in range(20)}


@in_virtual_time
async def test_a_broker_that_keeps_refusing_causes_no_failover(net, broker):
    await Raw(URL).declare(exchanges=(Exchange("moorline.events", "fanout"),))
    async with moorline.connect(URL) as bus:
        for _ in range(600):
            with pytest.raises(moorline.ConfigError):
                await bus.publish("e")
        assert bus.health().counters.reconnects == 0


@in_virtual_time
async def test_a_broker_that_is_slow_causes_no_failover(net, broker):
    ran = []
    async with moorline.connect(URL) as bus, bus.serve(counting(ran, "worker")):
        await bus.client("s").call("work", n=0)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_network, "_LATENCY", 3)
            await in_batches(200, 4, lambda n: bus.client("s").call("work", n=n))
            await asyncio.sleep(600)  # and with nothing to do
        counters = bus.health().counters
    assert (len(ran), counters.resent, counters.reconnects) == (201, 0, 0)


@given(st.lists(st.booleans(), max_size=60))
def test_a_call_is_asked_for_again_only_well_after_it_was_seen_to_be_taken(steps):
    resend_state, looks = CallResend(), None
    for taken in steps:
        if taken:
            resend_state.saw_taken()
            looks = 0
        elif resend_state.tick():
            assert looks is not None
            assert looks + 1 >= 4
            looks = None
        elif looks is not None:
            looks += 1


async def test_a_pause_of_this_process_causes_no_failover(url, processes):
    worker = await processes.worker("shop")
    async with Traffic(url, processes) as traffic:
        worker.send_signal(signal.SIGSTOP)
        await asyncio.sleep(4)  # which is the fault, and no wait for a condition
        worker.send_signal(signal.SIGCONT)
        await traffic.flowing()
    await traffic.check_guarantees()
    # A pause that begins inside a handler looks like that handler blocking, and is logged as such.
    warnings = [line for line in worker.output.splitlines() if "WARNING" in line]
    assert [line for line in warnings if "blocked the event loop" not in line] == []
    assert not any(traffic.errors.values())


async def first_round_trip(url, since):
    """What the broker allows: new clients keep trying until one gets a message through."""

    async def attempt():
        with suppress(Fault, TimeoutError):
            async with asyncio.timeout(3):
                connection = await dial(url)
                try:
                    if (
                        await send(
                            await connection.sender(),
                            Message("", "shop", b"", type="moorline.ballast"),
                        )
                        is Outcome.ACCEPTED
                    ):
                        done.append(time.monotonic() - since)
                finally:
                    connection.abort(Fault("done"))

    done = []
    async with asyncio.TaskGroup() as group:
        while not done:
            group.create_task(attempt())
            await asyncio.sleep(0.5)
    return done[0]


@pytest.mark.timeout(400)
@pytest.mark.parametrize("fault", ["freeze", "partition"])
@pytest.mark.parametrize(
    "broker",
    [pytest.param("4", marks=pytest.mark.rabbitmq4), pytest.param("any", marks=pytest.mark.drill)],
)
@pytest.mark.own_cluster
async def test_traffic_is_back_while_the_node_with_every_connection_and_leader_is_silent(
    cluster, moorline_vhost, processes, fault, broker
):
    node, splits = cluster.nodes[0], cluster.version < (4, 0)
    with ExitStack() as stack:
        proxies = [stack.enter_context(Proxy(each.address)) for each in cluster.nodes]
        url = cluster.url_for(*(each.address for each in proxies), vhost=moorline_vhost)
        for proxy in proxies[1:]:
            proxy.refuse()
        workers = await asyncio.gather(*(processes.worker("shop", "--url", url) for _ in "ab"))
        async with Traffic(url, processes) as traffic:
            for proxy in proxies:
                proxy.resume()
            await asyncio.to_thread(
                node.freeze if fault == "freeze" else lambda: cluster.partition(node)
            )
            struck, survivor = (
                time.monotonic(),
                cluster.url_for(cluster.nodes[1].address, vhost=moorline_vhost),
            )
            await asyncio.sleep(1)  # for what was under way
            allowed, _ = await asyncio.gather(
                first_round_trip(survivor, struck), traffic.flowing(200)
            )
            back = traffic.longest_gap(struck, time.monotonic())
            print(f"{fault}: back after {back:.1f} s, and a new client after {allowed:.1f} s")
            assert back < allowed + 30  # the cluster itself would take a minute
            if splits:
                node.kill()  # RabbitMQ 3 has given it up by now, and would stay split
            await asyncio.to_thread(cluster.start)
            await traffic.flowing()
        await traffic.check_guarantees()
        assert [worker.poll() for worker in workers] == [None, None]
        await asyncio.gather(*(worker.drain() for worker in workers))


@pytest.mark.drill
@pytest.mark.own_cluster
async def test_a_worker_whose_publisher_alone_is_cut_off_moves_it_before_it_has_to_reply(
    cluster, moorline_vhost
):
    url = cluster.url_for(*(each.address for each in cluster.nodes), vhost=moorline_vhost)
    async with moorline.connect(url) as bus:
        bus._opened[0].consuming._hosts.reverse()
        async with bus.serve(counting([], "worker")):
            await in_batches(30, 1, lambda n: bus.client("s").call("work", n=n))
            at = bus.health().connections
            assert at["publishing"] != at["consuming"]
            [node] = (n for n in cluster.nodes if at["publishing"].endswith(f":{n.address[1]}"))
            await asyncio.to_thread(cluster.partition, node)
            await eventually(lambda: bus.health().connections["publishing"] != at["publishing"], 35)
            await asyncio.to_thread(cluster.start)
            await bus.client("s").call("work", n=0)


@in_virtual_time
async def test_the_only_consumer_of_an_auto_delete_queue_does_not_step_down(net, broker):
    """It would have to cancel, and the queue would go with its messages."""
    source = QueueSpec("q", Topology(queues=(Queue("q", auto_delete=True),)))
    async with moorline.connect(URL) as bus:
        consumer = bus._opened[0].consume(source, lambda _: None, 1)
        consumer.quiesce = cancelled = Mock(side_effect=nullcontext)
        await consumer.wait_started()
        net.connections[-1].go_silent(60, heartbeats=False)
        await asyncio.sleep(300)
        assert cancelled.call_count == 0
        bus._opened[0].consume(source, lambda _: None, 1)
        await asyncio.sleep(300)
        assert cancelled.call_count == 1
