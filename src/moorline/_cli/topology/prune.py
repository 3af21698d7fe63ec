"""Deletes what a service has left behind, but no message unless it is forced to."""

import asyncio

from moorline._broker import delays
from moorline._broker.backlog import backlog, unbind_if_empty
from moorline._broker.management import Inventory
from moorline._broker.policies import QueueInfo
from moorline._cli.topology.plan import Leftovers, label
from moorline._core.waiting import OPERATION_TIMEOUT
from moorline._transport.interface import Connection

_OF_SCHEDULES = "moorline.schedule.", "moorline.ticks."  # which hold a record, and no work


async def prune(
    connection: Connection, stale: Leftovers, found: Inventory, force: bool
) -> dict[str, str | None]:
    """For each, why it was kept, or None."""
    outcomes: dict[str, str | None] = {}
    fed: dict[str, str] = {}  # by a queue that is kept
    for queue in stale.queues:
        async with asyncio.timeout(OPERATION_TIMEOUT):
            why = fed.get(queue.name) or await _reason_to_keep(connection, queue, found, force)
            if why is None:
                await connection.delete(queue.name)
        if why is not None:
            fed[queue.arguments.get("x-dead-letter-routing-key", "")] = f"{queue.name} feeds it"
        outcomes[f"queue {queue.name}"] = why
    for binding in stale.bindings:
        async with asyncio.timeout(OPERATION_TIMEOUT):
            await connection.unbind(binding)
        outcomes[label(binding)] = None
    return outcomes


async def _reason_to_keep(
    connection: Connection, queue: QueueInfo, found: Inventory, force: bool
) -> str | None:
    if (await connection.inspect(queue.name)).consumers:
        return "a worker consumes it"
    if force or queue.name.startswith(_OF_SCHEDULES):
        return None
    bindings = [
        each for each in found.bindings if each.queue == queue.name and not each.to_exchange
    ]
    delayed = sum(q.messages or 0 for q in found.queues if q.name.startswith(delays.PREFIX))
    if delayed and any(each.exchange.startswith(delays.PREFIX) for each in bindings):
        return f"some of {delayed} delayed messages may be for it: --force makes them dead letters"
    # Only the management API counts the messages that it has yet to forward.
    forwarding = queue.messages if "x-message-ttl" in queue.arguments else 0
    held = (
        forwarding
        or await backlog(connection, queue.name)
        or await unbind_if_empty(connection, queue.name, bindings)
    )
    return f"it holds {held} messages: --force deletes them" if held else None
