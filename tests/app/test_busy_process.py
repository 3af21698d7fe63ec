"""The application holds up the loop, has many files open, or hangs in a callback."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import oslo_messaging
import pytest

import moorline
from moorline._broker.supervisor import Supervisor
from moorline._threads import hub
from moorline.testing import eventually
from tests.support.fleet import fleet_fixture  # noqa: F401


async def test_a_loop_that_is_held_up_while_dialling_does_not_blame_the_broker(proxy, proxy_url):
    bus = moorline.connect(proxy_url, connect_timeout=1, wait=0.5)
    proxy.stall()
    entering = asyncio.ensure_future(bus.__aenter__())
    while not proxy.accepted:
        await asyncio.sleep(0.001)
    proxy.resume()
    time.sleep(1.1)
    await (await entering).close()
    assert proxy.accepted == 1


@pytest.mark.parametrize("patch", ["eventlet.monkey_patch", "gevent.monkey.patch_all"])
async def test_green_threads_work_with_over_a_thousand_open_files(processes, url, patch):
    process = processes.script(f"""
        import {patch.rpartition(".")[0]}
        {patch}()
        import os, resource, moorline
        resource.setrlimit(resource.RLIMIT_NOFILE, (2000, 2000))
        files = [os.open(os.devnull, os.O_RDONLY) for _ in range(1100)]
        with moorline.blocking.connect({url.replace("127.0.0.1", "localhost")!r}) as bus:
            bus.publish("e")
    """)
    assert await process.exit_code(30) == 0


@pytest.mark.parametrize("how", ["blocks", "waits", "is cancelled"])
async def test_a_credentials_callback_that_does_not_return_is_tried_again(
    moorline_broker, monkeypatch, how
):
    cured, released = [], threading.Event()

    def blocks():
        if not cured:
            released.wait(5)
        return "guest", "guest"

    async def waits():
        future = asyncio.get_running_loop().create_future()
        if how == "is cancelled":
            future.cancel()
        return ("guest", "guest") if cured else await future

    credentials = blocks if how == "blocks" else waits
    options = {"credentials": credentials, "connect_timeout": 0.1, "wait": 0}
    monkeypatch.setattr("moorline._broker.connector._REFUSED_PAUSE", 0.01, raising=False)
    async with moorline.connect(moorline_broker.url, **options) as bus:
        await eventually(lambda: "credentials" in str(bus.health().problems), 4)
        cured.append(True)
        await eventually(bus.health, 10)
    released.set()


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("moorline._threads.loop_thread._LATE", 0.05)
    monkeypatch.setattr("moorline._threads.loop_thread._STUCK", 0.2, raising=False)
    monkeypatch.setattr("moorline.blocking._HEALTH_TIMEOUT", 0.05, raising=False)


def test_no_blocking_call_waits_for_ever_on_a_stuck_loop(moorline_broker, request):
    bus, released = moorline.blocking.connect(moorline_broker.url), threading.Event()
    bus.publish("e")
    request.getfixturevalue("impatient")
    bus._loop_thread.loop.call_soon_threadsafe(released.wait, 10)
    try:
        assert "held up" in str(bus.health().problems)
        for call in (bus.dead_letters("s").count, bus.close):
            with pytest.raises(moorline.OutcomeUnknownTimeout, match="held up"):
                call()
    finally:
        released.set()
    bus._loop_thread._thread.join()


def test_slow_work_on_a_loop_that_turns_is_waited_for(moorline_blocking_bus, monkeypatch):
    monkeypatch.setattr("moorline._threads.loop_thread._LATE", 0.001)
    monkeypatch.setattr("moorline._threads.loop_thread._STUCK", 0.3, raising=False)
    assert moorline_blocking_bus._run(lambda _: asyncio.sleep(0.6, "done")) == "done"


def test_a_call_through_the_oslo_driver_keeps_its_timeout_on_a_stuck_loop(fleet, monkeypatch):
    monkeypatch.setattr("moorline._threads.loop_thread._LATE", 0.05)
    client, released = fleet.client("plugin", "t", timeout=0.1), threading.Event()
    hub.loop_thread().loop.call_soon_threadsafe(released.wait, 10)
    with ThreadPoolExecutor(1) as pool:
        try:
            error = pool.submit(client.call, {}, "m").exception(5)
        finally:
            released.set()
    assert isinstance(error, oslo_messaging.MessagingTimeout)


async def test_a_crash_while_dialling_still_ends_the_wait(monkeypatch, caplog):
    monkeypatch.setattr("moorline._broker.connector.dialler", lambda _: 1 / 0)
    async with asyncio.timeout(5):
        with pytest.raises(moorline.NotSentTimeout, match="ZeroDivisionError"):
            await moorline.connect("memory://", wait=0.01)
    caplog.clear()


async def test_a_task_that_awaits_something_cancelled_is_restarted():
    (cancelled := asyncio.get_running_loop().create_future()).cancel()
    waits = [asyncio.sleep(0), cancelled]
    await Supervisor().start("a task that fails on purpose", waits.pop)
    assert not waits


async def test_health_is_false_while_a_task_keeps_crashing(moorline_bus, monkeypatch):
    monkeypatch.setattr("moorline._broker.supervisor.LONGEST", 0)
    cured = []

    async def work():
        assert cured
        await asyncio.Event().wait()

    moorline_bus._link()[0].supervisor.start("a task that fails on purpose", work)
    await eventually(lambda: "keeps crashing" in str(moorline_bus.health().problems), 5)
    cured.append(True)
    await eventually(moorline_bus.health)


async def test_closing_flushes_although_the_loop_is_held_up(bus):
    sending = asyncio.ensure_future(bus.publish("e"))
    await asyncio.sleep(0)
    closing = asyncio.ensure_future(bus.close())
    for _ in range(3):
        await asyncio.sleep(0)
    time.sleep(1.1)
    await closing
    assert await sending
