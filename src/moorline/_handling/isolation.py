"""Runs a message that may have killed workers on its own, and counts how often that was tried.

A count of deliveries proves nothing: it also rises when a worker dies of something else while it
holds the message. So a counter on the broker is raised just before each run on its own, and deleted
if the process survives that run.

Other work is held up meanwhile. New calls go on, since the suspect's handler may depend on them.
"""

import asyncio
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

from moorline._broker.session import Session
from moorline._core import header
from moorline._handling.scheduler import Scheduler
from moorline._handling.tally import Tally
from moorline._transport.interface import Delivery

#: A message whose worker died in so many runs on its own is refused.
FATAL_RUNS = 2
REFUSAL = f"it was handled on its own {FATAL_RUNS} times, and each time its worker died"

_DRAIN = 30.0  # handlers that have lasted so long beside it are not waited for


class Isolation:
    """One for each bus, since any of its services' handlers can kill the process."""

    def __init__(self) -> None:
        self.schedulers: weakref.WeakSet[Scheduler[Any]] = weakref.WeakSet()
        self.suspects = 0  # running, or waiting to
        self._lock = asyncio.Lock()
        self._waiting: set[asyncio.Task[Any] | None] = set()

    async def wait(self) -> None:
        """Until the suspects that came earlier have run."""
        async with self._turn():
            pass

    async def run(
        self, session: Session, delivery: Delivery, work: Callable[[], Awaitable[None]]
    ) -> bool:
        """False, without running it, if it has killed enough workers."""
        self.suspects += 1
        crashes = _tally_of(session, delivery)
        try:
            async with self._turn():
                if may_run := await crashes.count() < FATAL_RUNS:
                    await self._drain()
                    await crashes.add()
                    await work()
                await crashes.delete()
        except asyncio.CancelledError:  # a stop. Any other exception is the message's doing.
            await crashes.delete()
            raise
        finally:
            self.suspects -= 1
        return may_run

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        self._waiting.add(task := asyncio.current_task())
        try:
            async with self._lock:
                yield
        finally:
            self._waiting.remove(task)

    async def _drain(self) -> None:
        await asyncio.sleep(0)  # jobs that were about to start are waiting by then
        running = {task for each in self.schedulers for task in each.running.values()}
        if others := running - self._waiting:
            await asyncio.wait(others, timeout=_DRAIN)


def _tally_of(session: Session, delivery: Delivery) -> Tally:
    message = delivery.message
    origin, replay = message.header(header.QUEUE), message.header(header.REPLAY)
    subject = repr((origin, replay, message.message_id or message.correlation_id)).encode()
    return Tally(session, subject + message.body, delivery.redeliveries - 1)
