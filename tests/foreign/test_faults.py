"""Crashes of workers and of nodes, on queues that moorline has not declared."""

import asyncio
import json

import msgspec
import pytest

import moorline
from moorline._transport.interface import Queue
from moorline.testing import eventually
from tests.support.logins import operator_fixture  # noqa: F401
from tests.support.raw import Raw
from tests.support.tools import Gate, waiting_dead

CLASSIC = {"x-queue-type": "classic", "x-max-priority": 5}


@pytest.mark.each_broker
@pytest.mark.parametrize(
    "service", ["legacy", pytest.param("legacy_in_order", marks=pytest.mark.slow)]
)
async def test_a_classic_queues_poison_is_found_though_it_counts_no_deliveries(
    bus, raw, processes, service
):
    await raw.declare(Queue("legacy", CLASSIC))
    await raw.publish("", "legacy", b"-1", headers={"x-delivery-count": 1})  # as a shovel leaves it
    for n in range(10):
        await bus.send(n, queue="legacy")
    for crashes in range(12):  # noqa: B007
        worker = processes.launch(service)

        async def ended(worker=worker):
            return worker.poll() is not None or await raw.holds("moorline.dead.s", ready=1)

        await eventually(ended)
        if worker.poll() is None:
            break
    [letter] = await waiting_dead(bus, "s", 1)
    assert (letter.body, letter.queue) == (b"-1", "legacy")
    assert "each time its worker died" in letter.error
    await eventually(lambda: set(processes.noted("handled")) == set(range(10)))
    if service == "legacy_in_order":
        assert processes.noted("handled") == list(range(10))
    else:
        assert crashes == 6


async def test_redelivered_messages_all_pass_through_a_requeued_queue_that_is_too_short(
    bus, raw, operator
):
    """There are several prefetches of them, since a quorum queue lets the first overshoot."""
    operator.set_policy({"max-length": 10, "overflow": "reject-publish"}, pattern="requeued")
    await raw.declare(Queue("legacy", CLASSIC))
    await raw.publish("", "legacy", *(b"%d" % n for n in range(100)))
    async with raw.connection() as crashing:
        receiver = await crashing.receiver("legacy")
        for _ in range(100):
            await eventually(receiver.get)
    service, handled = moorline.Service("s"), []

    @service.consume("legacy", concurrency=40)
    async def handle(n: int):
        handled.append(n)

    async with bus.serve(service):
        await eventually(lambda: sorted(handled) == list(range(100)))


@pytest.mark.own_cluster
@pytest.mark.each_broker
@pytest.mark.slow
async def test_nothing_is_lost_through_a_kill_of_a_classic_queues_own_node(
    cluster, operator, connect
):
    """The service may not configure either queue. Each tenth message fails once."""
    home = cluster.nodes[1]
    owner = Raw(cluster.url_for(home.address, vhost=operator.vhost))
    await owner.declare(Queue("in", CLASSIC), Queue("out", CLASSIC))
    numbers = range(3000)
    for priority in range(3):
        bodies = (msgspec.msgpack.encode({"n": n}) for n in numbers[priority::3])
        await owner.publish(
            "", "in", *bodies, priority=priority, content_type="application/msgpack"
        )
    service = moorline.Service("s")

    @service.consume("in", codec="msgpack", retry=moorline.Retry(attempts=100, delay=0.5, factor=1))
    async def forward(order: dict[str, int], context: moorline.Context):
        assert order["n"] % 10 or context.attempt > 1, "on purpose"
        await context.bus.send(order, queue="out")
        await asyncio.sleep(0.1)

    ours = r"moorline\..*"
    bus = await connect(operator.login(ours, rf"^({ours}|amq\.default)$", rf"^({ours}|in)$"))
    arrived = []

    async def all_arrived():
        async with owner.connection() as connection:
            receiver = await connection.receiver("out")
            while delivery := await receiver.get():
                arrived.append(json.loads(delivery.message.body)["n"])
                receiver.ack(delivery.tag)
            await receiver.close()
        return set(arrived) == set(numbers)

    async with bus.serve(service):
        await eventually(lambda: bus.health().counters.handled > 500)
        home.kill()
        await eventually(lambda: not bus.health())
        await asyncio.to_thread(home.start)
        await eventually(all_arrived, 120)
        await eventually(bus.health)
        assert await bus.dead_letters("s").count() == 0
    print(f"{len(arrived) - len(numbers)} copies;", bus.health().counters)


async def test_a_running_handler_settles_no_other_message_with_the_same_body(
    moorline_broker, moorline_bus
):
    moorline_broker.add_queue("q")
    raw, service, gate = Raw(moorline_broker.url), moorline.Service("s"), Gate()

    @service.consume("q", concurrency=2)
    async def handle(context: moorline.Context):
        await gate.wait(context.name)

    async with moorline_bus.serve(service):
        await raw.publish("", "q", b"1", type="paid")
        await gate.reached()
        moorline_broker.disconnect()
        state = moorline_broker._state
        state.queue("q").ready[0].message.type = "shipped"  # and another consumer has the first
        await gate.reached(2)
        gate.open()
    assert gate.arrived == ["paid", "shipped"]


async def test_sending_to_many_queues_at_once_takes_few_channels(moorline_broker, moorline_bus):
    for n in range(300):
        moorline_broker.add_queue(f"q{n}")
    await asyncio.gather(*(moorline_bus.send(n, queue=f"q{n}") for n in range(300)))
    assert sum(len(each.ends) for each in moorline_broker._connections) <= 16
