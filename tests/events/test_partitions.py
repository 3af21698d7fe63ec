"""An ordered subscription that is shared among its workers."""

import asyncio
import subprocess
import sys
from contextlib import AsyncExitStack
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from uuid import UUID

import pytest
from hypothesis import given
from hypothesis import strategies as st

import moorline
from moorline._events.partitions import partition_of
from moorline._handling.shares import Share
from moorline._transport.interface import Message
from moorline.testing import eventually
from tests.support.matrix import any_url  # noqa: F401
from tests.support.ordering import Runs, publish_in_order
from tests.support.tools import Gate
from tests.support.virtual import URL, in_virtual_time


def partitioned(handler, partitions, ordered=True):
    service = moorline.Service("s")
    service.on("e", name="h", ordered=ordered, partitions=partitions)(handler)
    return service


def shares(buses):
    held = (bus.health().subscriptions for bus in buses)
    return sorted(sum(".partition." in queue for queue in queues) for queues in held)


@in_virtual_time
async def test_partitions_are_shared_out_again_as_workers_come_and_go(net, broker):
    service, buses = partitioned(Runs().handler(0), 7), []
    async with AsyncExitStack() as stack:
        for expected in ([7], [3, 4], [2, 2, 3], [1, 2, 2, 2], [1, 1, 1, 2, 2], [1] * 5 + [2]):
            buses.append(bus := await stack.enter_async_context(moorline.connect(URL)))
            await bus.serve(service).__aenter__()
            await asyncio.sleep(15)
            assert shares(buses) == expected
        for _ in range(4):
            await buses.pop(0).close()
        await asyncio.sleep(10)
        assert shares(buses) == [3, 4]


@given(st.integers(1, 40), st.integers(1, 20), st.randoms())
def test_from_any_start_the_shares_become_even_and_stay_so(queues, workers, chance):
    held = [0] * workers
    for _ in range(chance.randint(0, queues)):
        held[chance.choice([0, chance.randrange(workers)])] += 1
    for _ in range(5):
        before = held.copy()
        for n in chance.sample(range(workers), workers):
            short = any(
                Share(queues, workers, each, False).is_short for each in held[:n] + held[n + 1 :]
            )
            held[n] += min(Share(queues, workers, held[n], short).room, queues - sum(held))
    assert (sum(held), held) == (queues, before)
    assert max(held) - min(held) <= 1


NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)


@pytest.mark.parametrize(
    "equal",
    [
        (42, "42", 42.0, Decimal("42.00")),
        (UUID(int=5), str(UUID(int=5))),
        (NOON, NOON.astimezone(timezone(timedelta(hours=2)))),
        (("a", 1), ("a", 1.0)),
    ],
)
def test_equal_keys_have_one_partition(equal):
    assert len({partition_of(key, 2**31) for key in equal}) == 1


def test_a_keys_partition_is_the_same_in_every_process_and_release():
    code = "from moorline._events.partitions import *; print(partition_of(frozenset('abcd'), 999))"
    other = subprocess.check_output([sys.executable, "-c", code], env={"PYTHONHASHSEED": "1"})
    assert int(other) == partition_of(frozenset("dcba"), 999)
    assert partition_of("123456789", 2**32) == 0xCBF43926  # the check value of CRC-32


@in_virtual_time
async def test_a_key_from_the_payload_partitions_too(net, broker):
    runs = Runs()
    service = partitioned(runs.handler(0.1, 5), 4, ordered=lambda n: n % 5)
    async with moorline.connect(URL) as one, moorline.connect(URL) as two:
        async with one.serve(service), two.serve(service):
            await asyncio.sleep(10)
            await asyncio.gather(*(one.publish("e", n) for n in range(100)))
            await eventually(lambda: len(runs) == 100)
        assert one.health().counters.handled * two.health().counters.handled
    assert runs.faults(100, 5) == []


@in_virtual_time
async def test_a_worker_without_partitions_does_not_go_past_those_of_a_newer_one(net, broker):
    runs, gate = Runs(), Gate()
    async with moorline.connect(URL) as old, moorline.connect(URL) as new:
        first, standby = (old.serve(partitioned(runs.handler(0), None)) for _ in "ab")
        async with first, standby, new.serve(partitioned(gate.wait, 2), grace=0):
            await first.stop()
            await asyncio.sleep(10)
            await publish_in_order(old, 5, 1)
            await gate.reached()
            await asyncio.sleep(2)
            await new.close()
            await old.publish("e", 5, key="0")
            await asyncio.sleep(30)
            assert (len(runs), "another number of partitions" in str(old.health())) == (0, True)


@in_virtual_time
async def test_a_worker_that_joins_is_not_given_the_partition_of_a_slow_handler(net, broker):
    service = partitioned((gate := Gate()).wait, 4)
    async with moorline.connect(URL) as one, moorline.connect(URL) as two, one.serve(service):
        for key in "ab":
            await one.publish("e", key=key)
        await gate.reached(2)
        async with two.serve(service):
            await asyncio.sleep(15)
            assert shares([one, two]) == [2, 2]
            gate.open()


@in_virtual_time
async def test_when_a_key_goes_back_in_a_partition_its_later_events_follow_again(net, broker):
    ran = []

    async def handler(n: int):
        ran.append(n)

    def arrives(n, **marks):
        headers = {"x-moorline-routing-key": "e", "x-moorline-key": "k"}
        headers |= {f"x-moorline-{name}": value for name, value in marks.items()}
        broker._state.publish(
            Message("", "moorline.partition.s.h.0", b"%d" % n, str(n), headers), True, 0
        )

    async with moorline.connect(URL) as bus, bus.serve(partitioned(handler, 1)):
        arrives(0)
        arrives(1, resent=True)
        for n in (0, 1):
            arrives(n, resent=True, rerouted=True)
        await asyncio.sleep(5)
    assert ran == [0, 1, 0, 1]


@pytest.mark.each_broker
@pytest.mark.parametrize("transport", [pytest.param("rabbitmq", marks=pytest.mark.broker)])
async def test_another_number_is_refused_until_the_partitions_are_empty(set_timings, connect):
    set_timings(lease=0.3)
    bus, runs, gate = await connect(), Runs(), Gate()

    async def is_refused(partitions, ordered=True):
        with pytest.raises(moorline.ConfigError, match="let the old workers empty the partitions"):
            await bus.serve(partitioned(runs.handler(0), partitions, ordered)).__aenter__()

    async with bus.serve(partitioned(gate.wait, 2), grace=0):
        await is_refused(3)
        await publish_in_order(bus, 20, 4)
        await gate.reached(4)
    await is_refused(None)
    await is_refused(None, ordered=False)
    async with bus.serve(partitioned(runs.handler(0), 2)):
        await eventually(lambda: len(runs) == 20)
    for n, partitions in enumerate((3, None, 1), 20):
        await bus.publish("e", n, key=str(n % 4))
        async with bus.serve(partitioned(runs.handler(0), partitions)):
            await eventually(lambda n=n: runs.has(n))
    assert runs.faults(23, 4) == []


@pytest.mark.parametrize(
    ("partitions", "ordered"), [(2, False), (0, True), (257, True), (1.5, True)]
)
def test_partitions_that_make_no_sense_are_refused(partitions, ordered):
    with pytest.raises(moorline.ConfigError, match="partitions"):
        partitioned(print, partitions, ordered)
