"""Reading a schedule's record from outside, by the copy that no worker reads."""

from contextlib import suppress

from moorline._schedules import wire
from moorline._transport.interface import Connection, NotFound, receiving


async def read_record(connection: Connection, service: str, schedule: str) -> wire.Record | None:
    """None if there is none, or while another reader holds it. It counts as a delivery."""
    with suppress(NotFound):
        async with receiving(connection, wire.Queues(service, schedule).status.name) as receiver:
            copy = await receiver.get()
            await receiver.close()
            return wire.record_in(copy.message) if copy else None
    return None
