"""Processes take turns: whoever is the only consumer of a lock's queue holds the lock.

Quorum queues ignore a request to be their exclusive consumer, and choosing a single active one
needs a publish, which an alarm would stop. The lock ends with its holder's connection.
"""

import asyncio
import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from moorline._broker import declarations
from moorline._core.waiting import OPERATION_TIMEOUT
from moorline._errors import NotSentTimeout
from moorline._transport.interface import (
    Connection,
    Fault,
    NotFound,
    Queue,
    Receiver,
    Refused,
    Topology,
)

_IDLE_EXPIRY = 600.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5


@asynccontextmanager
async def locked(connection: Connection, queue: str, timeout: float) -> AsyncIterator[None]:
    """A login that may not use the lock queue goes without."""
    name = f"moorline.lock.{queue.removeprefix('moorline.')}"
    lock = declarations.quorum(name, declarations.expiring(_IDLE_EXPIRY))
    now = asyncio.get_running_loop().time
    deadline, pause, holder = now() + timeout, _FIRST_PAUSE, None
    with suppress(Refused):
        while connection.manages and (holder := await _try_lock(connection, lock)) is None:
            if now() > deadline:
                raise NotSentTimeout(f"somebody else has been using {queue!r} for {timeout:g} s")
            await asyncio.sleep(random.uniform(0, pause))
            pause = min(2 * pause, _LONGEST_PAUSE)
    try:
        yield
    finally:
        if holder is not None:
            holder.abandon()


async def _try_lock(connection: Connection, lock: Queue) -> Receiver | None:
    """Of two that join at once, at least one counts both."""
    async with asyncio.timeout(OPERATION_TIMEOUT):
        try:
            if (await connection.inspect(lock.name)).consumers:
                return None
        except NotFound:
            await connection.declare(Topology(queues=(lock,)))
        receiver, alone = await connection.receiver(lock.name), False
        try:
            await receiver.consume(lambda _: None, 1)
            await receiver.get()  # RabbitMQ answers a consumer before the queue knows of it
            alone = (await connection.inspect(lock.name)).consumers == 1
        except Fault as fault:  # it has just expired, or another reader is still creating it
            if isinstance(fault, Refused) or connection.closed.done():
                raise
        finally:
            if not alone:
                receiver.abandon()
    return receiver if alone else None
