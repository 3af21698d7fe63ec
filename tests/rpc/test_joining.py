"""Calls and replies that share a message are still each their own."""

import asyncio
import random
from collections import Counter
from contextlib import AsyncExitStack
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

import moorline
from moorline._broker import declarations, joining, outgoing
from moorline._broker.session import Session
from moorline._core import header
from moorline._rpc import inviter
from moorline._rpc.invitations import Invitations
from moorline._transport.interface import Fault, Message
from moorline.testing import MemoryBroker, _virtual, eventually
from tests.conftest import BROKER_MESSAGE_LIMIT
from tests.support.joining import joined_fixture  # noqa: F401
from tests.support.logins import operator_fixture  # noqa: F401
from tests.support.matrix import any_url, everywhere, sized  # noqa: F401
from tests.support.simulated import process
from tests.support.tools import Gate, waiting_dead
from tests.support.virtual import URL

QUEUE = "moorline.joined.s"
real = pytest.mark.parametrize("transport", [pytest.param("rabbitmq", marks=pytest.mark.broker)])

pytestmark = pytest.mark.usefixtures("joined")


@pytest.fixture
def transport():
    return "memory"


def serving(handler=None, **options):
    """Its method ``m`` gives back its number. A negative one is only to warm up."""
    service = moorline.Service("s", **options)

    @service.method
    async def m(n: int) -> int:
        if handler and n >= 0:
            await handler(n)
        return n

    return service


def caller(bus, **options):
    return lambda n: bus.client("s", **options).call("m", n=n)


def outcomes(call, numbers):
    return asyncio.gather(*map(call, numbers), return_exceptions=True)


def virtually(play, seed=0):
    broker = MemoryBroker("virtual")
    try:
        return _virtual.run(lambda net: play(net, broker), seed)
    finally:
        broker.discard()


@everywhere
@pytest.mark.each_broker
async def test_each_call_has_its_own_result_error_and_context(bus, joined):
    service = moorline.Service("s")

    @service.method
    async def m(n: int, context: moorline.Context) -> list[int]:
        if n == 3:
            raise KeyError("on purpose")
        return [n, context.request_context["n"], round(context.time_left / 1000) * 1000]

    def call(n):
        timeout = 2000 if n == 1 else 1000
        return bus.client("s", context={"n": n}, timeout=timeout).call("m", n=n)

    async with bus.serve(service):
        await joined.start(call)
        *results, failure, unfit = await outcomes(call, [0, 1, 2, 3, "four"])
    assert results == [[0, 0, 1000], [1, 1, 2000], [2, 2, 1000]]
    assert (failure.exc_type, type(unfit)) == ("KeyError", moorline.InvalidArguments)
    assert joined.replies


async def test_lone_hasty_large_and_addressed_calls_and_all_casts_go_singly(bus, joined):
    async with bus.serve(serving(), server="a"):
        await joined.start(caller(bus))
        before = joined.calls, joined.replies
        assert [await caller(bus)(n) for n in range(3)] == [0, 1, 2]
        assert (joined.calls, joined.replies) == before
        for options in ({"timeout": 4}, {"server": "a"}, {"context": {"x": "x" * 40_000}}):
            assert await outcomes(caller(bus, **options), range(4)) == [0, 1, 2, 3]
        await asyncio.gather(*(bus.client("s").cast("m", n=n) for n in range(4)))
    assert joined.calls == before[0]


async def test_a_slow_call_delays_none_that_came_with_it_or_after(bus, joined):
    gate = Gate()
    async with bus.serve(serving(lambda n: gate.wait() if n == 1 else asyncio.sleep(0))):
        await joined.start(call := caller(bus))
        calls = [asyncio.ensure_future(call(n)) for n in range(6)]
        assert await asyncio.gather(*calls[2:]) == [2, 3, 4, 5]
        assert await outcomes(call, range(10, 20)) == list(range(10, 20))
        gate.open()
        assert await calls[1] == 1


@real
async def test_calls_that_get_no_slot_go_to_an_idle_worker(bus, connect, joined):
    gate = Gate()
    service = serving(gate.wait, concurrency=4)
    async with bus.serve(service, grace=0), (await connect()).serve(service, grace=0):
        await joined.start(call := caller(bus))
        calls = outcomes(call, range(8))
        await gate.reached(8)
        gate.open()
        assert await calls == sorted(gate.arrived) == list(range(8))


@pytest.mark.each_broker
@pytest.mark.parametrize(
    "transport", ["memory", pytest.param("rabbitmq", marks=pytest.mark.broker)]
)
async def test_requests_whose_slots_joined_calls_have_taken_go_to_an_idle_worker(
    bus, connect, joined
):
    first, second = Gate(), Gate()
    service = serving(lambda n: (first if n < 50 else second).wait(n), concurrency=8)
    async with bus.serve(service, grace=0):
        await joined.start(call := caller(bus))
        calls = outcomes(call, range(7))
        await first.reached(7)
        await asyncio.gather(*(bus.client("s").cast("m", n=n) for n in range(50, 58)))
        async with (await connect()).serve(service, grace=0):
            await second.reached(8)
            first.open(), second.open()
            assert await calls == list(range(7))
    assert sorted(second.arrived) == list(range(50, 58))


async def test_a_single_request_has_the_next_slot_before_joined_calls(bus, joined, monkeypatch):
    monkeypatch.setattr(inviter, "LONGEST_WAIT", 600)
    gate = Gate()
    async with bus.serve(serving(gate.wait, concurrency=4)) as worker:
        await joined.start(call := caller(bus))
        calls = outcomes(call, range(9))
        await gate.reached(4)
        await bus.client("s").cast("m", n=50)
        await eventually(lambda: len(worker._pipelines[0].scheduler.jobs()) == 10)
        gate.open()
        await calls
    assert gate.arrived[4] == 50


def test_a_worker_that_is_full_of_slow_work_keeps_no_joined_call_waiting(joined, monkeypatch):
    monkeypatch.setattr("moorline.testing._network._LATENCY", 0.001)

    async def play(net, broker):
        gate, now = Gate(), asyncio.get_running_loop().time
        service = serving(lambda n: gate.wait() if n >= 50 else asyncio.sleep(0), concurrency=8)
        async with (
            moorline.connect(URL) as bus,
            moorline.connect(URL) as busy,
            busy.serve(service, grace=0),
        ):
            await asyncio.gather(*(bus.client("s").cast("m", n=n) for n in range(50, 58)))
            await gate.reached(8)
            await asyncio.sleep(1)
            async with bus.serve(service):
                longest = 0
                await joined.start(call := caller(bus))
                for _ in range(4):
                    started = now()
                    assert await outcomes(call, range(6)) == list(range(6))
                    longest = max(longest, now() - started)
                return longest

    assert virtually(play) < inviter.LONGEST_WAIT


def test_a_call_that_was_handed_back_outlives_its_worker_behind_any_backlog(joined):
    async def play(net, broker):
        async def slow(n):
            await asyncio.sleep(100)

        async with (
            process(net, lambda _: serving(slow, concurrency=4), restart=False) as worker,
            moorline.connect(URL, timeout=2000) as bus,
        ):
            await joined.start(call := caller(bus))
            calls = outcomes(call, range(16))
            await asyncio.sleep(0.5)
            async with bus.serve(serving(slow, concurrency=2)):
                await asyncio.sleep(0.5)
                worker.kill()
                return await calls

    # Those that it ran, and those that it had been given again.
    assert sum(not isinstance(each, int) for each in virtually(play)) <= 8


def test_calls_that_cannot_be_moved_yet_are_not_taken_for_lost(joined, monkeypatch):
    async def play(net, broker):
        async with moorline.connect(URL, timeout=200) as bus:
            async with bus.serve(serving()):
                await joined.start(call := caller(bus))
            async with bus.serve(serving(concurrency=1)):
                with monkeypatch.context() as patch:
                    patch.setattr(Session, "blocked", "low on memory")
                    calls = outcomes(call, range(5))
                    await asyncio.sleep(60)
                return await calls

    assert virtually(play) == list(range(5))


def test_a_caller_that_closes_while_it_moves_calls_leaves_them_fit_to_run(joined, monkeypatch):
    async def play(net, broker):
        moving, move = asyncio.Event(), Invitations._move

        async def slowly(*arguments):
            moving.set()
            await asyncio.sleep(0.1)
            await move(*arguments)

        monkeypatch.setattr(Invitations, "_move", slowly)
        async with moorline.connect(URL) as bus, moorline.connect(URL) as leaving:
            async with bus.serve(serving()):
                await joined.start(caller(leaving))
                await joined.start(caller(bus))
            async with bus.serve(serving(concurrency=1)):
                abandoned = outcomes(caller(leaving), range(3))
                calls = outcomes(caller(bus), range(5))
                await moving.wait()
                await leaving.close()
                await abandoned
                return await calls

    assert virtually(play) == list(range(5))


@real
@pytest.mark.each_broker
async def test_calls_that_are_too_large_for_the_broker_together_are_joined_in_fewer(
    bus, joined, monkeypatch
):
    monkeypatch.setattr(joining, "LARGEST_PART", BROKER_MESSAGE_LIMIT)
    monkeypatch.setattr(outgoing, "LARGEST_PART", BROKER_MESSAGE_LIMIT)
    monkeypatch.setattr(joining, "MOST_BYTES", 2 * BROKER_MESSAGE_LIMIT)
    large = caller(bus, context={"x": "x" * (BROKER_MESSAGE_LIMIT // 5)})
    async with bus.serve(serving()):
        await joined.start(caller(bus))
        before = joined.calls
        assert await outcomes(large, range(8)) == list(range(8))
    assert joined.calls >= before + 7


async def test_the_records_of_a_test_show_each_joined_call(moorline_broker, joined):
    async with moorline.connect(moorline_broker.url) as bus, bus.serve(serving()):
        await joined.start(call := caller(bus))
        await outcomes(call, range(4))
    for n in range(4):
        moorline_broker.assert_called("s.m", {"n": n}, times=1)


@real
@pytest.mark.each_broker
async def test_calls_whose_last_reader_has_left_go_to_the_other_workers(bus, connect, joined):
    ran = []

    async def note(n):
        ran.append(n)

    async with bus.serve(serving()):
        await joined.start(call := caller(bus))
    before = joined.calls
    async with (await connect()).serve(serving(note, concurrency=1)):  # which takes none joined
        assert await outcomes(call, range(9)) == sorted(ran) == list(range(9))
        assert joined.calls > before
        before = joined.calls
        await outcomes(call, range(9))
        assert joined.calls == before


def test_calls_that_a_killed_worker_had_are_not_run_by_whoever_they_are_moved_to(joined):
    async def play(net, broker):
        ran = []

        async def note(n):
            ran.append(n)
            await asyncio.sleep(1)

        async with (
            process(net, lambda _: serving(note), restart=False) as worker,
            moorline.connect(URL) as bus,
        ):
            await joined.start(call := caller(bus))
            calls = outcomes(call, range(4))
            await eventually(lambda: len(ran) == 4)
            worker.kill()
            async with bus.serve(serving(note, concurrency=1)):
                return {type(each) for each in await calls}, sorted(ran)

    assert virtually(play) == ({moorline.OutcomeUnknown}, [0, 1, 2, 3])


def test_a_call_that_kills_workers_is_refused_and_those_joined_with_it_are_answered(joined):
    def make(worker):
        service = moorline.Service("s")

        @service.method(idempotent=True)
        async def m(n: int) -> int:
            await (worker.die() if n == 2 else asyncio.sleep(0.01))
            return n

        return service

    async def play(net, broker):
        async with process(net, make), moorline.connect(URL, timeout=600) as bus:
            await joined.start(call := caller(bus))
            return await outcomes(call, range(5))

    assert [n if isinstance(n, int) else type(n) for n in virtually(play)] == [
        *(0, 1, moorline.OutcomeUnknown, 3, 4)
    ]


@real
@pytest.mark.parametrize("who", ["caller", "worker"])
async def test_a_login_that_may_not_read_the_queue_has_calls_go_singly(
    connect, operator, joined, who
):
    limited = await connect(operator.login(".*", ".*", r"^(?!moorline\.joined\.)"))
    calling, working = (limited, await connect())[:: 1 if who == "caller" else -1]
    async with working.serve(serving()):
        for _ in range(20):
            assert await outcomes(caller(calling), range(8)) == list(range(8))
            await asyncio.sleep(0.01)
        assert (joined.calls, bool(joined.replies), bool(limited.health())) == (0, True, True)


@real
async def test_without_declaring_a_missing_queue_costs_no_call_and_no_health(
    bus, connect, raw, joined
):
    async with bus.serve(service := serving()):
        pass
    working = await connect(declare=False)
    async with working.serve(service):
        await joined.start(call := caller(bus))
        await raw.delete(QUEUE)
        assert await outcomes(call, range(8)) == list(range(8))
        assert working.health()
    async with working.serve(service):
        assert await outcomes(call, range(8)) == list(range(8))


@real
async def test_calls_go_singly_once_the_queue_has_turned_them_away(bus, raw, joined):
    full = declarations.quorum(QUEUE, {"x-max-length": 0, "x-overflow": "reject-publish"})
    async with bus.serve(serving()):
        await joined.start(call := caller(bus))
    await raw.delete(QUEUE)
    await raw.declare(full)
    await raw.publish("", QUEUE, b"")
    async with bus.serve(serving()):
        assert await outcomes(call, range(8)) == list(range(8))
        before = joined.calls
        assert await outcomes(call, range(8)) == list(range(8))
        assert joined.calls == before


async def test_a_damaged_joined_message_is_a_dead_letter(bus, raw):
    async with bus.serve(serving()):
        await raw.publish("", QUEUE, b"\x93\x01", type=joining.JOINED)
        [letter] = await waiting_dead(bus, "s", 1)
    with pytest.raises(moorline.ConfigError, match="ids, not a DeadLetter"):
        await bus.dead_letters("s").purge([letter])
    assert (letter.body, letter.error[:10]) == (b"\x93\x01", "malformed:")


texts = st.none() | st.text(max_size=9)
parts = st.builds(
    lambda body, id, headers, reply_to, expiration: Message(
        *("", "q", body, id, headers, "application/json", "utf-8", expiration), reply_to=reply_to
    ),
    *(
        st.binary(),
        texts,
        st.none() | st.fixed_dictionaries({header.JOIN: st.integers(1, 99)}),
        texts,
    ),
    st.none() | st.integers(1, 2**40),
)


@given(st.lists(parts, min_size=1, max_size=5), st.binary())
def test_parts_come_back_as_they_were_and_any_other_body_stays_whole(messages, junk):
    whole = joining.join("j", messages)
    assert joining.split(whole, "q") == messages
    assert all((whole.expiration or 2**60) >= (each.expiration or 2**60) for each in messages)
    whole.body = junk
    assert joining.split(whole, "q")


@sized("seeds", 3, 40, 400)
def test_no_schedule_of_faults_runs_a_joined_call_twice_or_fails_an_idempotent_one(joined, seeds):
    for seed in range(seeds):
        ran, ended = virtually(partial(storm, joined), seed)
        assert [n for (name, n), times in ran.items() if name == "once" and times > 1] == [], seed
        for (name, n), outcome in ended.items():
            is_unknown = name == "once" and isinstance(outcome, moorline.OutcomeUnknown)
            assert is_unknown or (outcome == n and ran[name, n]), (seed, name, n, outcome)
    assert joined.calls > 30 * seeds


async def storm(joined, net, broker):
    ran, ended = Counter(), {}

    def make(worker):
        service, is_alive = moorline.Service("s", concurrency=8), worker.is_alive()

        @service.method(name="once")
        @service.method(name="again", idempotent=True)
        async def method(n: int, context: moorline.Context) -> int:
            ran[context.name, n] += is_alive()
            await asyncio.sleep(2 if random.random() < 0.02 else random.uniform(0, 0.02))
            return n

        return service

    async def call(name, n):
        [ended[name, n]] = await outcomes(lambda n: bus.client("s").call(name, n=n), [n])

    async with AsyncExitStack() as stack:
        workers = [await stack.enter_async_context(process(net, make, grace=5)) for _ in range(2)]
        bus = await stack.enter_async_context(moorline.connect(URL, name="load", timeout=200))
        await joined.start(partial(call, "once"))
        before = joined.calls
        tasks = await stack.enter_async_context(asyncio.TaskGroup())
        for burst in range(40):
            for n in range(6 * burst, 6 * burst + 6):
                tasks.create_task(call(random.choice(["once", "again"]), n))
            await asyncio.sleep(random.uniform(0, 0.02))
            connection = random.choice([each for each in net.connections if not each.closed.done()])
            match random.randrange(4) if burst % 10 == 9 else None:
                case 0:
                    connection.abort(Fault("cut"))
                case 1:
                    connection.go_silent(random.choice([0, 60]), heartbeats=False)
                case 2:
                    random.choice(workers).kill()
                case 3:
                    await random.choice(workers).stop()
            await asyncio.sleep(random.uniform(0, 0.3))
    assert joined.calls > before
    return ran, ended
