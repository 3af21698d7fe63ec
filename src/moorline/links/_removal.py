"""Deletes a link's queues, once it is certain that nobody uses them and that they hold nothing.

Asking a queue settles neither (see ``QueueState.is_blank``), so the remover joins its consumers.
"""

import asyncio
from contextlib import nullcontext, suppress

from moorline._broker.backlog import backlog, joined, unbind_if_empty
from moorline._broker.session import Session
from moorline._core.waiting import OPERATION_TIMEOUT
from moorline._errors import Undeliverable
from moorline._transport.interface import Connection, NotFound, Queue, Receiver
from moorline.links._upstream import Queues, look

ANOTHER_RUNNER = "its queues, because another runner is on them"

_POLL, _POLLS = 0.02, 25  # a queue takes a moment to forget a consumer that has just left


async def delete(up: Session, connection: Connection, queues: Queues, force: bool) -> str | None:
    """Delete those that hold nothing, or with ``force`` all. Returns what was left, and why."""
    # To take the lead is to publish, and force has to work during an alarm.
    async with nullcontext() if force else joined(connection, queues.lead.name) as lead:
        if lead is None:
            alone = await _unused(connection, queues.lead)
        else:
            alone = await _is_chosen(up, connection, queues, lead)
        if not alone or not await _unused(connection, queues.buffer):
            return ANOTHER_RUNNER
        if not force and (held := await _close_buffer(up, connection, queues)):
            return f"{queues.buffer.name!r} with a backlog of {held}"
        # The parked queue can look empty while somebody is reading it.
        for queue in (queues.buffer, queues.record, *([queues.parked] if force else [])):
            await connection.delete(queue.name)
    if await _unused(connection, queues.lead):
        await connection.delete(queues.lead.name)
    parked = await queues.count_parked(up, connection)
    return f"{queues.parked.name!r} with {parked} parked" if parked else None


async def _is_chosen(up: Session, connection: Connection, queues: Queues, lead: Receiver) -> bool:
    """Not after another remover: RabbitMQ 3.10 drops one of two that delete the same queue."""
    had_record = await _exists(connection, queues.record)
    with suppress(Undeliverable):
        for _ in range(_POLLS):
            await queues.tick(up, OPERATION_TIMEOUT / 2)
            await asyncio.sleep(_POLL)
            if lead.received:
                return not had_record or await _exists(connection, queues.record)
    return False


async def _exists(connection: Connection, queue: Queue) -> bool:
    with suppress(NotFound):
        await connection.inspect(queue.name)
        return True
    return False


async def _unused(connection: Connection, queue: Queue) -> bool:
    for _ in range(_POLLS):
        if not (await look(connection, queue.name)).consumers:
            return True
        await asyncio.sleep(_POLL)
    return False


async def _close_buffer(up: Session, connection: Connection, queues: Queues) -> int:
    """Stop an empty buffer from taking more. One with a backlog is left as it was."""
    if found := await backlog(connection, queues.buffer.name):
        return found
    bindings = list(map(queues.binding, (await queues.read_record(up, connection)).bindings))
    return await unbind_if_empty(connection, queues.buffer.name, bindings)
