"""Whether a queue holds anything, which asking it does not settle: see ``QueueState.is_blank``."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

from moorline._transport.interface import (
    Binding,
    Connection,
    NotFound,
    Receiver,
    Topology,
    receiving,
)

_POLL = 0.02
_LAST_ARRIVALS = 0.2  # for messages that were routed just before a binding went


@asynccontextmanager
async def joined(connection: Connection, queue: str) -> AsyncIterator[Receiver | None]:
    """A consumer that holds one message at most, and gives it back. None if there is no queue."""
    async with receiving(connection, queue) as receiver:
        try:
            await receiver.consume(lambda _: None, 1)
        except NotFound:
            yield None
        else:
            yield receiver
            await receiver.close()


async def backlog(connection: Connection, queue: str) -> int:
    """Of a queue that has no consumer.

    A true answer counts our own. What was on its way to that shows once it has gone.
    """
    with suppress(NotFound):
        if ready := (await connection.inspect(queue)).ready:
            return ready
    async with joined(connection, queue) as receiver:
        if receiver is None:
            return 0
        while (during := await connection.inspect(queue)).is_blank:
            await asyncio.sleep(_POLL)
    while (after := await connection.inspect(queue)).consumers:
        await asyncio.sleep(_POLL)
    return max(during.ready, receiver.received, after.ready)


async def unbind_if_empty(connection: Connection, queue: str, bindings: Sequence[Binding]) -> int:
    """Stop a queue that was found empty from taking more. If it has a backlog now, undo that."""
    for binding in bindings:
        with suppress(NotFound):
            await connection.unbind(binding)
    await asyncio.sleep(_LAST_ARRIVALS if bindings else 0)
    if found := await backlog(connection, queue):
        await connection.declare(Topology(bindings=tuple(bindings)))
    return found
