"""Leaving a request queue without making any request look redelivered.

When a consumer of a quorum queue is cancelled, messages already on their way to it are put back
and flagged as redelivered, and a flagged request is one that no worker may run. Nothing is on its
way to a consumer whose prefetch is full. So a stopping worker withholds its acknowledgements, and
fills what room is left with fillers, which every worker ignores, before it cancels.
"""

import asyncio

from moorline._broker.consumer import Consumer
from moorline._broker.outgoing import Destination
from moorline._broker.session import Session
from moorline._core import header
from moorline._core.waiting import at_most
from moorline._errors import MoorlineError
from moorline._rpc import wire
from moorline._transport.interface import FILLER, Message

#: oslo.messaging's servers log nothing about a missing method with this suffix.
QUIET_METHOD = "moorline_ballast_ignore_errors"

_DESTINATION = Destination("fillers", retry_returned=None, retry_rejected=None)
_TIMEOUT = 3.0
_MAX_BATCH = 1024
_MAX_PRIORITY = 100


def quiet_request(like: wire.Request) -> bytes:
    fields = {"version": like.version, "namespace": like.namespace}
    return wire.request_body(fields, QUIET_METHOD, {})


def priority_notice(exchange: str, priority: int) -> Message:
    """Tells a service's workers to consume above stale consumers. 0.1.0 takes it for a filler."""
    return Message(exchange, "", b"", headers={header.PRIORITY: priority}, type=FILLER)


def priority_in(filler: Message) -> int:
    return min(header.number(filler.headers, header.PRIORITY) or 0, _MAX_PRIORITY)


async def fill(session: Session, consumer: Consumer, body: bytes) -> None:
    receiver, queue = consumer.receiver, consumer.source.queue
    share = 1  # other workers take their turn, so it takes more than the room that is left
    async with at_most(_TIMEOUT):
        while receiver and not receiver.closed.done() and not _is_blocked(session):
            if not (room := receiver.room):
                return
            batch = (_send(session, queue, body) for _ in range(min(room * share, _MAX_BATCH)))
            if not all(await asyncio.gather(*batch)):
                return
            share += 1


def _is_blocked(session: Session) -> bool:
    """A publishing connection that has not been opened yet is no obstacle."""
    connection = session.publishing.connection
    return connection is not None and connection.blocked is not None


async def _send(session: Session, queue: str, body: bytes) -> bool:
    message = Message("", queue, body, type=FILLER, expiration=int(_TIMEOUT * 1000))
    try:
        await session.send(_DESTINATION, message, _TIMEOUT)
    except MoorlineError:
        return False
    return True
