"""Copies of a request, wherever they come from, and workers that die holding one."""

import asyncio

import pytest

import moorline
from moorline._transport.interface import Binding, Queue
from moorline.testing import eventually
from tests.support.raw import envelope
from tests.support.tools import Gate, recovered, waiting_dead


@pytest.fixture
def gate():
    return Gate()


@pytest.fixture
def service(gate):
    service = moorline.Service("s")
    service.method(gate.wait)
    return service


@pytest.mark.parametrize("workers", [1, 2])
async def test_a_call_sent_again_after_a_lost_confirm_runs_once_and_is_answered(
    connect, proxy, proxy_url, service, gate, workers
):
    buses = [await connect() for _ in range(workers)]
    for each in buses:
        await each.serve(service).__aenter__()
    client = (await connect(proxy_url)).client("s")
    with pytest.raises(moorline.NoSuchMethod):
        await client.call("warm_up")
    proxy.stall(to_broker=False)
    call = asyncio.create_task(client.call("wait"))
    await gate.reached()
    proxy.cut()
    proxy.resume()
    counters = lambda: [each.health().counters for each in buses]  # noqa: E731
    await eventually(lambda: sum(each.duplicates + each.unvouched for each in counters()))
    gate.open()
    assert (await call, len(gate.arrived)) == (None, 1)


async def test_a_worker_that_is_cut_off_answers_what_it_had_and_no_other_runs_it(
    connect, bus, proxy, proxy_url, gate
):
    service = moorline.Service("s", concurrency=1, prefetch=2)
    service.method(gate.wait)
    first, second = await connect(proxy_url), await connect()
    async with first.serve(service):
        calls = asyncio.gather(*(bus.client("s").call("wait", who=n) for n in range(2)))
        await gate.reached()
        async with second.serve(service):
            proxy.refuse()
            await eventually(lambda: second.health().counters.unvouched == 2)
            gate.open()
            proxy.resume()
            assert await calls == [None, None]
    assert gate.arrived == [0, 1]


async def test_a_broadcast_redelivered_to_its_only_worker_runs_once(
    connect, bus, proxy, proxy_url, service, gate
):
    worker = await connect(proxy_url)
    async with worker.serve(service):
        await bus.client("s").broadcast("wait", who="seen")
        await gate.reached()
        proxy.stall()
        await bus.client("s").broadcast("wait", who="on its way")
        proxy.cut()
        proxy.resume()
        await recovered(worker, 2)
        await gate.reached(2)
        gate.open()
    assert gate.arrived == ["seen", "on its way"]


async def test_a_stranger_sending_one_id_twice_gets_one_run(bus, service, gate, raw):
    gate.open()
    async with bus.serve(service):
        for _ in range(2):
            await raw.publish("moorline.rpc", "s", envelope(method="wait", _unique_id="same"))
        await eventually(lambda: bus.health().counters.duplicates)
    assert len(gate.arrived) == 1


async def test_after_a_worker_crash_only_idempotent_work_runs_again(bus, processes):
    first = await processes.worker("shop")
    await bus.client("shop").cast("once", n=1, seconds=99)
    patient, hasty = bus.client("shop", timeout=60), bus.client("shop", timeout=5)
    second = processes.launch("shop", "--server", "second")
    repeatable = asyncio.create_task(patient.call("again", n=2, seconds=1))
    unrepeatable = asyncio.create_task(hasty.call("once", n=3, seconds=99))
    await eventually(lambda: (len(processes.noted("once")), processes.noted("again")) == (2, [2]))
    first.kill()
    await second.says("serving")
    assert await repeatable == 2
    with pytest.raises(moorline.OutcomeUnknown, match="may have run it already"):
        await unrepeatable
    [letter] = await waiting_dead(bus, "shop", 1)
    assert "may have run it already" in letter.error
    assert (processes.noted("once"), processes.noted("again")) == ([1, 3], [2, 2])


@pytest.mark.parametrize("kind", ["event", "cast"])
async def test_a_message_that_kills_its_worker_harms_only_itself(bus, processes, kind):
    await (await processes.worker("fragile")).drain()
    for n in range(10, 17):
        await (
            bus.publish("meal", n) if kind == "event" else bus.client("fragile").cast("feed", n=n)
        )
    workers = [processes.launch("fragile")]

    async def settled():
        if workers[-1].poll() is not None:
            workers.append(processes.launch("fragile"))
        return (
            len(set(processes.noted("digested"))) == 6 and await bus.dead_letters("fragile").list()
        )

    [letter] = await eventually(settled, 100)
    assert (b"13" in letter.body, "its worker died" in letter.error) == (True, True)
    assert set(processes.noted("digested")) == {10, 11, 12, 14, 15, 16}
    assert len(workers) == 6


async def test_attempts_are_counted_across_workers_and_restarts_without_an_id(bus, processes, raw):
    workers = await asyncio.gather(processes.worker("flaky"), processes.worker("flaky"))
    await raw.publish("moorline.events", "job", b'"it"')
    await eventually(lambda: processes.noted("attempt"))
    await workers[0].drain()
    workers[0] = await processes.worker("flaky")
    [letter] = await waiting_dead(bus, "flaky", 1)
    assert (letter.error, letter.attempts, letter.name) == ("RuntimeError: cannot do it", 3, "job")
    await asyncio.gather(*(worker.drain() for worker in workers))
    await processes.worker("flaky", FIXED="1")
    assert await processes.command("dead", "replay", "flaky", letter.id) == (0, "replayed 1\n", "")
    await eventually(lambda: processes.noted("attempt") == [1, 2, 3, 1])


async def test_a_full_queue_that_taps_requests_makes_none_run_twice(
    connect, bus, service, gate, raw
):
    gate.open()
    tap = Queue("tap", {"x-max-length": 0, "x-overflow": "reject-publish"})
    for _ in range(2):
        await (await connect()).serve(service).__aenter__()
    await raw.declare(tap, bindings=(Binding("moorline.rpc", "tap", "#"),))
    assert (await bus.client("s").call("wait"), len(gate.arrived)) == (None, 1)
