"""The processes of a real drill: ``python -m moorline._cli.drill.roles ROLE FOLDER``."""

import asyncio
import logging
import math
import os
import signal
import sys
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

import msgspec
import psutil
import sqlalchemy as sa

import moorline
from moorline import links
from moorline._cli.drill import workload
from moorline._cli.drill.history import Crash, Journal, Note, Sample
from moorline.outbox import Outbox

_WORK = 0.005
_SAMPLING = 2.0


class Script(msgspec.Struct):
    """What every role is told, in the drill's folder."""

    near: str
    far: str
    rate: float
    full_load: bool


class Crashes(logging.Handler):
    """A task that crashes is restarted, which must not hide it from the drill."""

    def __init__(self, role: str, note: Note) -> None:
        super().__init__(logging.ERROR)
        self._role, self._note = role, note

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info:
            self._note(Crash(self._role, f"{record.getMessage()}: {record.exc_info[1]!r}"))


def outbox_url(folder: Path) -> sa.URL:
    return sa.URL.create("sqlite", database=str(folder / "outbox.db"))


async def play(role: str, folder: Path) -> None:
    script = msgspec.json.decode((folder / "script.json").read_bytes(), type=Script)
    note, stop = Journal(folder / "journal").note, asyncio.Event()
    logging.getLogger().addHandler(Crashes(role, note))
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    buses: list[moorline.Bus] = []
    async with AsyncExitStack() as stack:

        async def connect(url: str) -> moorline.Bus:
            buses.append(bus := moorline.connect(url, name=role, wait=math.inf))
            return await stack.enter_async_context(bus)

        work: Callable[[], Awaitable[object]] = stop.wait
        if role == "link":
            await stack.enter_async_context(links.Runner([workload.link(script.near, script.far)]))
        elif role.startswith("worker"):
            services = workload.services(note, 0 if script.full_load else _WORK)
            for url, of_site in zip((script.near, script.far), services, strict=True):
                for worker in map((await connect(url)).serve, of_site):
                    await stack.enter_async_context(worker)
        else:
            bus, outbox = await connect(script.near), Outbox(outbox_url(folder))
            if role == "relay":
                await stack.enter_async_context(bus.relay(outbox))
            else:
                load = workload.Load(bus, outbox, note, script.rate, script.full_load)
                work = partial(load.run, stop)
        sampling = asyncio.create_task(_sample(role, buses, note))
        await work()
        sampling.cancel()


async def _sample(role: str, buses: list[moorline.Bus], note: Note) -> None:
    process, now = psutil.Process(), asyncio.get_running_loop().time
    while True:
        counters = [bus.health().counters for bus in buses]
        again = sum(each.reconnects for each in counters), sum(each.resent for each in counters)
        sizes = process.memory_info().rss, process.num_fds(), len(process.net_connections("tcp"))
        note(Sample(role, os.getpid(), now(), *sizes, *again))
        await asyncio.sleep(_SAMPLING)


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    asyncio.run(play(sys.argv[1], Path(sys.argv[2])))
