"""A service whose lifespan fails while it is served."""

import asyncio
from contextlib import asynccontextmanager

import pytest

import moorline
from moorline.testing import eventually
from tests.support.processes import Processes

APP = """
import asyncio, contextlib, moorline

busy, ended = asyncio.Event(), asyncio.Event()

async def fail(bus):
    while bus.health().subscriptions.get("steady") is not True:
        await asyncio.sleep(0.01)
    await bus.client("steady").cast("work")
    await busy.wait()
    raise KeyError("the cause")

@contextlib.asynccontextmanager
async def lifespan(bus):
    try:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(fail(bus))
            yield
    finally:
        ended.set()

fragile, steady = moorline.Service("fragile", lifespan=lifespan), moorline.Service("steady")
fragile.method(lambda: None, name="idle")

@steady.method
async def work():
    busy.set()
    await ended.wait()
    await asyncio.sleep(0.2)
    print("drained")
"""


async def test_run_drains_the_other_services_and_exits_with_an_error(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    with Processes("memory://", tmp_path) as processes:
        processes.cwd = tmp_path
        process = processes.start("-m", "moorline", "run", "app:fragile", "app:steady")
        assert await process.exit_code(20) == 1
    assert "the cause" in process.output
    assert "drained" in process.output
    assert process.output.endswith("moorline: fragile has stopped, because its lifespan failed\n")


async def test_health_recovers_when_the_service_is_served_again(moorline_bus, caplog):
    orders = asyncio.Queue()

    async def obey():
        if await orders.get() == "fail":
            raise KeyError

    @asynccontextmanager
    async def lifespan(_):
        async with asyncio.TaskGroup() as tasks:
            task = tasks.create_task(obey())
            yield
            task.cancel()

    service = moorline.Service("s", lifespan=lifespan)
    service.method(lambda: None, name="idle")
    worker = await moorline_bus.serve(service).__aenter__()
    orders.put_nowait("fail")
    await eventually(lambda: worker.stopped)
    assert "its lifespan failed" in str(moorline_bus.health().problems)
    with pytest.raises(ExceptionGroup):
        await worker.stop()
    caplog.clear()
    async with moorline_bus.serve(service):
        assert moorline_bus.health()
