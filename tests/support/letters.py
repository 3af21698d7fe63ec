"""Dead letters as workers leave them, put straight in their queue."""

import asyncio

from moorline._broker import declarations
from moorline._transport.interface import Message
from tests.support.raw import envelope, send

DEAD = "moorline.dead.s"


def letter(id, error, body=b"{}", *, handler="h", headers=None, message_id=None, **record):
    """``record`` is of moorline's headers, without their prefix. None leaves one out."""
    record = {"dead_id": id, "error": error, "queue": f"moorline.events.s.{handler}"} | record
    ours = {f"x-moorline-{k.replace('_', '-')}": v for k, v in record.items() if v is not None}
    return Message("", DEAD, body, message_id, ours | (headers or {}))


def cast(id, error, method="charge", **record):
    return letter(id, error, envelope(method=method, args={"cents": 5}), queue="s", **record)


async def bury(raw, *letters):
    queues = map(declarations.quorum, ("moorline.events.s.h", "s"))
    await raw.declare(declarations.dead_letters("s"), *queues)
    async with raw.connection() as connection:
        sender = await connection.sender()
        await asyncio.gather(*(send(sender, each) for each in letters))
