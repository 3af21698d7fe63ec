"""Small things that many tests need."""

import asyncio
import logging
import time
from contextlib import asynccontextmanager, contextmanager

from moorline.testing import eventually


class Gate:
    """Handlers wait here until the test opens it. They may be on another loop than the test."""

    def __init__(self):
        self.arrived = []
        self.is_open = False

    async def wait(self, who=None):
        self.arrived.append(who)
        await eventually(lambda: self.is_open, 200)

    async def reached(self, times=1):
        await eventually(lambda: len(self.arrived) >= times)

    def open(self):
        self.is_open = True


def logged(caplog, text, level=logging.WARNING):
    ours = (r for r in caplog.records if r.name == "moorline" and r.levelno >= level)
    return [line for record in ours if text in (line := record.getMessage())]


@contextmanager
def ends_by(deadline):
    """The slack is for a busy machine: this tells a kept deadline from a hang, and no more."""
    started = time.monotonic()
    yield
    assert time.monotonic() - started < deadline + 3


async def in_batches(count, width, work):
    numbers = iter(range(count))

    async def lane():
        for n in numbers:
            await work(n)

    await asyncio.gather(*(lane() for _ in range(width)))


async def recovered(bus, reconnects):
    await eventually(lambda: bus.health().counters.reconnects >= reconnects and bus.health(), 60)


async def waiting_dead(bus, service, count):
    dead = bus.dead_letters(service)

    async def enough():
        return await dead.count() >= count

    await eventually(enough)
    return await dead.list()


@asynccontextmanager
async def memory_alarm(node):
    """On the loop, a slow rabbitmqctl would cost the test's connections their heartbeats."""
    await asyncio.to_thread(node.raise_alarm)
    try:
        yield
    finally:
        await asyncio.to_thread(node.clear_alarm)


def receivers(bus):
    return [each.receiver for each in bus._opened[0]._consumers]
