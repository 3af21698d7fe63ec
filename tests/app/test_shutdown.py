"""Stopping: in order, on time, and with nothing lost."""

import asyncio
import logging
import signal
import threading

import pytest

import moorline
from moorline._broker.declaring import has_exchange
from moorline.testing import eventually
from tests.support.matrix import both_apis, sized
from tests.support.tools import Gate, ends_by, in_batches, logged


def our_threads():
    return {each for each in threading.enumerate() if each.name.startswith("moorline")}


@pytest.mark.each_broker
async def test_sigterm_finishes_what_runs_and_hands_back_the_rest(bus, processes, raw):
    worker = await processes.worker("slow")
    calls = asyncio.gather(*(bus.client("slow", timeout=60).call("hold", n=n) for n in range(12)))
    await in_batches(12, 1, lambda n: bus.publish("held", n))
    await eventually(
        lambda: len(processes.noted("call started") + processes.noted("event started")) == 4
    )
    worker.terminate()
    await eventually(lambda: raw.holds("slow", ready=10))
    await eventually(lambda: raw.holds("moorline.events.slow.held", ready=10))
    (processes.folder / "release").touch()
    assert await worker.exit_code() == 0
    assert len(processes.noted("call finished") + processes.noted("event finished")) == 4
    await processes.worker("slow")
    assert await calls == list(range(12))
    await eventually(lambda: len(processes.noted("event finished")) >= 12)
    for kind in ("call started", "event started"):
        assert sorted(processes.noted(kind)) == list(range(12))


@pytest.mark.parametrize(("event", "exit_code"), [("held", 0), ("frozen", 1)])
async def test_a_stuck_handler_does_not_outlast_the_grace_period(bus, processes, event, exit_code):
    worker = await processes.worker("slow", "--grace", "1")
    await bus.publish(event, 1)
    await eventually(lambda: processes.noted("event started"))
    worker.terminate()
    with ends_by(1 + 3):
        assert await worker.exit_code() == exit_code
    (processes.folder / "release").touch()
    await processes.worker("slow")
    await eventually(lambda: processes.noted("event finished") == [1])


@pytest.mark.parametrize("fault", ["refuse", "stall"])
async def test_an_unreachable_broker_does_not_outlast_the_grace_period(
    bus, processes, proxy, proxy_url, fault
):
    worker = await processes.worker("slow", "--grace", "1", "--url", proxy_url)
    await bus.client("slow").cast("hold", n=1)
    await eventually(lambda: processes.noted("call started"))
    getattr(proxy, fault)()
    worker.terminate()
    with ends_by(1 + 3):
        await worker.exit_code()
    assert "Traceback" not in worker.output


async def test_a_worker_waits_for_its_broker_and_can_be_stopped_meanwhile(
    processes, proxy, proxy_url
):
    proxy.refuse()
    stopped, patient = (processes.launch("shop", "--url", proxy_url) for _ in range(2))
    await asyncio.gather(stopped.says("still trying"), patient.says("still trying"))
    stopped.send_signal(signal.SIGINT)
    assert await stopped.exit_code() == 0
    proxy.resume()
    await patient.says("serving")


@both_apis
async def test_closing_cleans_up_while_connected_and_leaves_no_task(
    connect, proxy, proxy_url, raw, caplog
):
    tasks, gate, service = asyncio.all_tasks(), Gate(), moorline.Service("s")
    threads = our_threads()
    service.method(gate.wait)
    bus, caller = await connect(proxy_url), await connect()
    await bus.serve(service).__aenter__()
    await bus.watch().__aenter__()
    with pytest.raises(moorline.NoSuchMethod):
        await bus.client("s").call("for its reply queue")
    call = asyncio.create_task(caller.client("s").call("wait"))
    await gate.reached()
    private = set(bus.health().subscriptions) - {"s"}
    closing = asyncio.create_task(bus.close())
    await eventually(lambda: proxy.sent["Basic.Cancel"] == 3)
    gate.open()
    await closing
    assert await call is None
    await caller.close()
    async with raw.connection() as connection:
        assert [await has_exchange(connection, lease) for lease in private] == [False] * 3
    assert proxy.sent["Connection.Close"] == 2
    assert [
        r for r in caplog.records if r.levelno >= logging.WARNING and "NOT_FOUND" not in r.message
    ] == []
    assert asyncio.all_tasks() == tasks
    await eventually(lambda: our_threads() <= threads)


async def test_a_start_that_is_cancelled_at_any_moment_leaves_nothing(proxy, proxy_url, caplog):
    tasks, service = asyncio.all_tasks(), moorline.Service("s")
    service.method(lambda: None, name="m")

    async def run():
        async with moorline.connect(proxy_url) as bus, bus.serve(service):
            await bus.client("s").call("m")
            done.append(True)
            await asyncio.Event().wait()

    for frames in range(0, 44, 3):
        done = []
        goal, task = proxy.sent.total() + frames, asyncio.create_task(run())
        await eventually(lambda: proxy.sent.total() >= goal or done)  # noqa: B023
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()
        assert asyncio.all_tasks() == tasks
        await eventually(lambda: not proxy.open)
    assert not logged(caplog, "")


@sized("stops", 25, 300)
async def test_a_worker_that_stops_under_load_makes_no_request_look_redelivered(
    bus, connect, stops
):
    service, running = moorline.Service("s", concurrency=32), True

    @service.method
    async def nothing(): ...

    async def call(_):
        while running:
            await bus.client("s", timeout=20).call(nothing)

    staying, leaving = await connect(), await connect()
    async with staying.serve(service):
        calls = asyncio.create_task(in_batches(48, 48, call))
        for _ in range(stops):
            async with leaving.serve(service):
                handled = leaving.health().counters.handled
                await eventually(lambda: leaving.health().counters.handled > handled + 20)  # noqa: B023
        running = False
        assert staying.health().counters.unvouched + leaving.health().counters.unvouched == 0
        await calls


async def test_closing_twice_at_once_drains_every_service_together(moorline_broker, moorline_bus):
    bus, gate = await moorline.connect(moorline_broker.url), Gate()
    for name in "ab":
        service = moorline.Service(name)
        service.method(gate.wait)
        await bus.serve(service).__aenter__()
    calls = asyncio.gather(*(moorline_bus.client(name).call("wait") for name in "ab"))
    await gate.reached(2)
    closing = asyncio.gather(bus.close(), bus.close())
    await eventually(lambda: not any(bus.health().subscriptions.values()))
    gate.open()
    assert (await calls, await closing) == ([None, None], [None, None])


async def test_a_bus_that_is_closing_starts_no_worker(moorline_bus):
    bus, service, gate = moorline_bus, moorline.Service("s"), Gate()
    service.method(gate.wait)
    worker = await bus.serve(service).__aenter__()
    await bus.client("s").cast("wait")
    await gate.reached()
    closing = asyncio.create_task(bus.close())
    await eventually(lambda: worker.trouble)
    with pytest.raises(moorline.BusClosed):
        await bus.serve(service).__aenter__()
    gate.open()
    await closing


async def test_a_first_call_that_the_bus_closes_under_was_not_sent(proxy, proxy_url):
    async with moorline.connect(proxy_url) as bus:
        proxy.stall()
        call = asyncio.create_task(bus.client("s").call("m"))
        await eventually(lambda: bus.health().subscriptions)
    with pytest.raises(moorline.NotSent, match="the bus is closed"):
        await call
