"""Sends a message into the delay's levels, for a sender that may exit once it is confirmed."""

import asyncio
from functools import cache

from msgspec.structs import replace

from moorline._broker import delays
from moorline._broker.delays import Target
from moorline._broker.outgoing import Destination
from moorline._broker.session import Session
from moorline._core import header
from moorline._errors import ConfigError, MoorlineError, Undeliverable
from moorline._transport.interface import Exchange, Message, Topology


def enter(
    message: Message, target: Target, delay: float, left: float, held: bool = False
) -> tuple[Destination, Message]:
    """Its copy for the first level, with ``left`` of its ``delay`` to go. Send it as mandatory."""
    level, steps = delays.route(left, target)
    # Telemetry and tests tell by these how it was sent, and an orphan is replayed by its queue.
    record = {delays.ASKED: round(delay * 1000), header.EXCHANGE: message.exchange}
    if isinstance(target, str):
        record[header.QUEUE] = target
    headers = (message.headers or {}) | record | steps
    return _destination(level, held), replace(message, exchange=level, headers=headers)


async def send(
    session: Session,
    message: Message,
    target: Target,
    delay: float,
    timeout: float,
    *,
    held: bool = False,
) -> None:
    """As ``Session.send``. The time that declaring takes is part of the delay."""
    now = session.loop.time
    due, deadline = now() + delay, now() + timeout

    async def attempt() -> None:
        await session.send(*enter(message, target, delay, due - now(), held), deadline - now())

    if session.delay_routes.reserve(target, delay):
        try:
            return await attempt()
        except (ConfigError, Undeliverable):  # its level may have been deleted
            session.delay_routes.doubt()
    await _prepare(session, target, delay, deadline - now())
    return await attempt()


async def _prepare(session: Session, target: Target, delay: float, timeout: float) -> None:
    outcome: asyncio.Future[MoorlineError | None] = session.loop.create_future()

    def ready(error: MoorlineError | None) -> None:
        if not outcome.done():
            outcome.set_result(error)

    session.delay_routes.prepare(target, delay, ready, timeout)
    try:
        error = await outcome
    finally:
        session.delay_routes.withdraw(ready)
    if error is not None:
        raise error


@cache
def _destination(level: str, held: bool) -> Destination:
    topology = Topology((Exchange(level, "headers", passive=True),))
    return Destination(f"{level} for events" if held else level, topology, held=held)
