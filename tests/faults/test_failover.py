"""Nodes that die, under traffic."""

import asyncio
import time
from contextlib import AsyncExitStack

import pytest

import moorline
from moorline._broker.outgoing import Destination
from moorline._broker.queue_spec import QueueSpec
from moorline._transport.interface import Binding, Exchange, Message, Queue, Topology
from moorline._transport.memory_broker import Broker
from moorline.testing import eventually
from tests.support.matrix import sized
from tests.support.tools import ends_by, logged, recovered
from tests.support.traffic import Traffic


@sized("kills", 1, 3, 15)
@pytest.mark.own_cluster
@pytest.mark.oldest_broker
async def test_killing_each_node_in_turn_loses_nothing_and_repeats_no_method(
    cluster, url, processes, kills
):
    workers = await asyncio.gather(processes.worker("shop"), processes.worker("shop"))
    gaps = []
    async with Traffic(url, processes) as traffic:
        for node in (cluster.nodes * 5)[:kills]:
            killed = time.monotonic()
            node.kill()
            await traffic.flowing(100)
            gaps.append(round(traffic.longest_gap(killed, time.monotonic()), 2))
            await asyncio.to_thread(node.start)
            await asyncio.to_thread(node.wait_caught_up)
            await traffic.flowing()
    await traffic.check_guarantees()
    done = {kind: len(numbers) for kind, numbers in traffic.succeeded.items()}
    unknown = len(traffic.errors["once"])
    print(f"pause after each kill: {gaps} s; succeeded: {done}; outcome unknown: {unknown}")
    assert traffic.errors["again"] == traffic.errors["tick"] == []
    assert all(isinstance(error, moorline.OutcomeUnknown) for _, error in traffic.errors["once"])
    assert [worker.poll() for worker in workers] == [None, None]


@sized("restarts", 2, 40)
async def test_a_rolling_restart_of_the_workers_gives_no_error(url, bus, processes, restarts):
    # RabbitMQ 3.10 disconnects a worker that consumes a queue which another is still creating.
    workers = [await processes.worker("shop") for _ in range(2)]
    async with Traffic(url, processes) as traffic:
        for _ in range(restarts):
            old = workers.pop(0)
            await old.drain()
            assert "ERROR" not in old.output
            assert "WARNING" not in old.output
            workers.append(await processes.worker("shop"))
            await traffic.flowing()
    await traffic.check_guarantees()
    assert not any(traffic.errors.values())
    assert len(processes.noted("tick")) == len(traffic.succeeded["tick"])
    assert await bus.dead_letters("shop").count() == 0


@pytest.mark.oldest_broker
@pytest.mark.parametrize(
    "nodes",
    [
        pytest.param(1, marks=pytest.mark.own_node),
        pytest.param(3, marks=[pytest.mark.own_cluster, pytest.mark.slow]),
    ],
)
async def test_the_same_processes_carry_on_after_every_node_is_wiped(
    cluster, processes, connect, nodes
):
    assert len(cluster.nodes) == nodes
    url = f"{cluster.url}?resubscribe_wait=2"  # a wiped cluster has only the default virtual host
    worker = await processes.worker("shop", "--url", url)
    bus = await connect(url)
    async with Traffic(url, processes) as traffic:
        await asyncio.to_thread(cluster.kill)
        await eventually(lambda: not bus.health())
        for send in (bus.publish("e", timeout=2), bus.client("shop", timeout=2).call("echo")):
            with ends_by(2), pytest.raises(moorline.NotSentTimeout, match="not connected"):
                await send
        await asyncio.to_thread(cluster.wipe)
        await traffic.flowing()
        ticks = len(processes.noted("tick"))
        await eventually(lambda: len(processes.noted("tick")) > ticks + 20)
        await bus.client("shop").broadcast("once", n=-1)
        await eventually(lambda: -1 in processes.noted("once"))
    assert len(set(processes.noted("once"))) == len(processes.noted("once"))
    await worker.drain()


@sized("agents", 20, 50)
@pytest.mark.own_cluster
@pytest.mark.oldest_broker
async def test_agents_that_lose_one_node_together_all_come_back(
    cluster, url, moorline_vhost, agents, caplog
):
    """Each also consumes an auto-delete queue on that node, bound to an auto-delete exchange."""
    node, others = cluster.nodes[0], cluster.nodes[1:]
    service, heard = moorline.Service("s"), set()
    service.method(lambda: "pong", name="ping")
    fanout = Exchange("updates", "fanout", durable=False, auto_delete=True)
    # On 4.x a classic queue's name is stuck while its node is down, so only 3.x has the race.
    kind = {"durable": False, "auto_delete": True} if cluster.version < (4, 0) else {}
    arguments = {} if kind else {"x-queue-type": "quorum"}

    async with AsyncExitStack() as stack:
        buses = []
        for number in range(agents):
            bus = moorline.connect(url, timeout=60)
            session, _ = bus._link()
            session.publishing._hosts.sort(key=lambda host: host.port != node.port)
            await stack.enter_async_context(bus)
            await bus.serve(service, server=f"agent{number}" if number < 3 else None).__aenter__()
            queue = Queue(f"updates.{number}", arguments, **kind)
            topology = Topology((fanout,), (queue,), (Binding(fanout.name, queue.name, ""),))
            hear = lambda _, number=number: heard.add(number)  # noqa: E731
            await session.consume(QueueSpec(queue.name, topology), hear, 100).wait_started()
            buses.append(bus)
        stack.push_async_callback(lambda: asyncio.gather(*(bus.close() for bus in buses)))

        node.kill()
        for bus in buses:
            await recovered(bus, 2)
        destination = Destination("updates", Topology((fanout,)))
        await session.send(destination, Message("updates", "", b""), 30)
        await eventually(lambda: len(heard) == agents)
        assert (
            await asyncio.gather(*(bus.client("s").call("ping") for bus in buses[:5]))
            == ["pong"] * 5
        )
        assert await buses[0].client("s", server="agent2").call("ping") == "pong"
        in_use = {bus.health().connections["consuming"] for bus in buses}
        assert in_use == {f"127.0.0.1:{other.port}" for other in others}
        assert len(logged(caplog, "connection lost")) == 2 * agents
        assert len(logged(caplog, "connection restored")) == 2 * agents

        async with moorline.connect(url) as late:  # the first listed node is down at its start
            assert await late.client("s").call("ping") == "pong"


async def test_a_binding_that_finds_its_exchange_gone_is_retried_with_it(moorline_bus, monkeypatch):
    """The same race, with the broker's clean-up landing at the worst moment every time."""
    declare, races, got = Broker.declare, [1, 2, 3], []

    def racing(broker, topology, now):
        if topology.bindings and races and races.pop():
            declare(broker, Topology(topology.exchanges, topology.queues), now)
            del broker.exchanges[topology.exchanges[0].name]
            topology = Topology(bindings=topology.bindings)
        declare(broker, topology, now)

    monkeypatch.setattr(Broker, "declare", racing)
    service = moorline.Service("s")
    service.on("e", name="h")(lambda: got.append(1))
    async with moorline_bus.serve(service):
        assert not races
        await moorline_bus.publish("e", require_subscriber=True)
        await eventually(lambda: got)
