"""What a bus has declared comes back by itself, at little cost to the broker."""

import asyncio
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import moorline
from moorline._broker.queue_spec import QueueSpec
from moorline._broker.schedule import Schedule
from moorline._broker.timings import DEFAULTS
from moorline._transport.interface import Binding, Exchange, Fault, Queue, Topology
from moorline._transport.memory import MemoryConnection
from moorline.testing import eventually
from tests.support.raw import Raw
from tests.support.tools import in_batches, logged
from tests.support.virtual import URL, in_virtual_time

EVENTS = "moorline.events.s.h"


def listening(heard):
    service = moorline.Service("s")
    service.on("a", "b", name="h")(lambda n: heard.append(n))
    service.method(lambda: "pong", name="ping")
    return service


def entities(broker):
    state = broker._state
    exchanges = {name for name in state.exchanges if ".marker." not in name}
    return exchanges, set(state.queues), set(state.bindings)


async def keep_publishing(bus, pause=0.2):
    while True:
        await bus.publish("a", 0)
        await asyncio.sleep(pause)


@pytest.mark.parametrize("busy", [False, True])
def test_whatever_is_deleted_is_back_within_a_minute(busy):
    @in_virtual_time
    async def play(net, broker):
        state = broker._state
        async with moorline.connect(URL) as bus, bus.serve(listening([])):
            traffic = asyncio.create_task(keep_publishing(bus, 0.2 if busy else 10**6))
            exchanges, queues, bindings = before = entities(broker)
            deletions = [
                *((state.delete_exchange, each) for each in sorted(exchanges)),
                *((state.delete, each) for each in sorted(queues)),
                *((state.unbind, each.__eq__) for each in sorted(bindings, key=repr)),
            ]
            assert len(deletions) == 16
            for delete, what in deletions:
                with state.lock:
                    delete(what)
                assert entities(broker) != before
                await eventually(lambda: entities(broker) == before, 60)
            traffic.cancel()

    play()


@in_virtual_time
async def test_a_binding_is_back_in_seconds_when_its_loss_ends_a_burst(net, broker):
    async with moorline.connect(URL) as bus, bus.serve(listening([])):
        await in_batches(30, 1, lambda n: bus.publish("a", n))
        broker._state.delete_exchange("moorline.events")
        await eventually(lambda: any(each.queue == EVENTS for each in broker._state.bindings), 15)


@in_virtual_time
async def test_a_retry_outlasts_the_deletion_of_the_queue_that_it_goes_back_to(net, broker):
    service, attempts, queues = moorline.Service("s"), [], broker._state.queues

    @service.on("a", name="h", retry=moorline.Retry(delay=1))
    async def handler(context: moorline.Context):
        attempts.append(context.attempt)
        assert context.attempt > 1

    async with moorline.connect(URL) as bus, bus.serve(service):
        await bus.publish("a")
        await eventually(lambda: any(".retry." in n and q.ready for n, q in queues.items()))
        broker._state.delete(EVENTS)
        broker._state.expire(asyncio.get_running_loop().time() + 1)
        await eventually(lambda: attempts == [1, 2])


@given(st.lists(st.tuples(st.integers(1, 150), st.sampled_from([0, 1, 30])), max_size=60))
def test_any_traffic_gets_a_check_each_minute_for_three_operations_a_minute(stretches):
    schedule, now, checked_at, operations = Schedule(DEFAULTS, 0), 0.0, 0.0, 0
    for ticks, deliveries in stretches:
        for _ in range(ticks):
            now += DEFAULTS.tick
            if schedule.due(now, deliveries):
                checked_at, operations = now, operations + 1 + schedule.is_quiet
                schedule.succeeded(now)
            assert now - checked_at <= 55
            assert operations <= 2 + 3 * now / 60


@in_virtual_time
async def test_an_idle_worker_checks_each_queue_once_in_a_period_and_publishes_nothing(net, broker):
    counts, state = Counter(), broker._state
    declare = state.declare

    def counting(topology, now):
        counts.update((*topology.exchanges, *topology.queues, *topology.bindings))
        declare(topology, now)

    async with moorline.connect(URL, resubscribe_wait=0) as bus, bus.serve(listening([])):
        state.declare = counting
        await asyncio.sleep(3600)
        assert bus.health().counters.confirmed == 0
        state.declare = declare
    assert len(counts) == 6  # five bindings, and the dead letters
    assert all(60 <= each <= 73 for each in counts.values())


def test_a_repair_that_keeps_failing_backs_off_shows_in_health_and_holds_up_no_other(
    monkeypatch, caplog
):
    tries, declare = [], MemoryConnection.declare

    async def failing(self, topology):
        if any(each.queue == EVENTS for each in topology.bindings):
            tries.append(topology)
            raise Fault("no binding today")
        await declare(self, topology)

    @in_virtual_time
    async def play(net, broker):
        async with moorline.connect(URL) as bus, bus.serve(listening([])):
            with monkeypatch.context() as patch:
                patch.setattr(MemoryConnection, "declare", failing)
                broker._state.delete_exchange("moorline.rpc")
                await asyncio.sleep(60)
                assert "moorline.rpc" in broker._state.exchanges
                await asyncio.sleep(540)
                [problem] = bus.health().problems
            assert problem == f"queue {EVENTS!r}: its topology is not verified: no binding today"
            assert len(tries) <= 35
            await eventually(bus.health, 25)

    play()
    assert [len(logged(caplog, each)) for each in ("not verified", "restored")] == [1, 1]


@in_virtual_time
async def test_a_dead_letter_queue_that_conflicts_holds_up_neither_bindings_nor_probes(net, broker):
    binding, service = Binding("moorline.events", EVENTS, "b"), listening([])
    service.methods.clear()
    async with moorline.connect(URL) as bus, bus.serve(service):
        broker._state.delete("moorline.dead.s")
        await Raw(URL).declare(Queue("moorline.dead.s"))
        broker._state.unbind(binding.__eq__)
        await eventually(lambda: binding in broker._state.bindings, 60)
        broker.disconnect()
        await asyncio.sleep(30)
        assert "moorline.dead.s" in str(bus.health().problems)
        before = bus.health().counters.reconnects
        for connection in net.connections:
            connection.go_silent(3600, heartbeats=True)
        await eventually(lambda: bus.health().counters.reconnects > before, 30)


@in_virtual_time
async def test_a_busy_event_loop_does_not_put_checks_off(net, broker):
    binding, loop = Binding("moorline.events", EVENTS, "b"), asyncio.get_running_loop()
    async with moorline.connect(URL) as bus, bus.serve(listening([])):
        broker._state.unbind(binding.__eq__)
        deadline = loop.time() + 62  # each turn of the loop takes a quarter of a second
        while binding not in broker._state.bindings:
            assert loop.time() < deadline
            loop._clock.time += 0.25
            await asyncio.sleep(0)


@pytest.mark.parametrize("closed", ["watch", "bus"])
def test_no_check_brings_back_what_a_closing_watcher_has_unbound(closed, set_timings):
    set_timings(check_period=0.5)

    @in_virtual_time
    async def play(net, broker):
        for n in range(30):
            async with moorline.connect(URL) as bus, bus.watch("a"):
                await asyncio.sleep(1 + n / 30)
                if closed == "bus":
                    await bus.close()
        await asyncio.sleep(1)
        names = broker._state.exchanges
        assert [each for each in names if ".watch." in each] == ["moorline.watch.copies"]

    play()


@in_virtual_time
async def test_after_a_reconnect_a_transient_queue_is_bound_anew_with_no_gap(net, broker):
    state, binding, left = broker._state, Binding("x", "q", "k"), []
    topology = Topology(
        (Exchange("x", "topic", False, True),), (Queue("q", {}, False),), (binding,)
    )
    unbind = state.unbind

    def watching(unwanted):
        unbind(unwanted)
        left.append([each for each in state.bindings if each.queue == "q"])

    async with moorline.connect(URL, resubscribe_wait=0) as bus:
        await bus._opened[0].consume(QueueSpec("q", topology), print, 1).wait_started()
        state.unbind = watching
        net.connections[-1].abort(Fault("cut"))
        await asyncio.sleep(30)
        assert [len(each) for each in left] == [1] * 6
        assert [each == [binding] for each in left] == [False, True] * 3


@pytest.mark.each_broker
@pytest.mark.usefixtures("frequent_checks")
async def test_a_deleted_binding_comes_back_while_another_keeps_its_queue_busy(bus, url):
    heard = []

    async def gets_b():
        await bus.publish("b", 1)
        return 1 in heard

    async with bus.serve(listening(heard)), Raw(url).connection() as connection:
        traffic = asyncio.create_task(keep_publishing(bus, 0.05))
        await connection.unbind(Binding("moorline.events", EVENTS, "b"))
        await eventually(gets_b)
        traffic.cancel()
