"""Counts the deaths of workers on the broker: a mark is added before a risk, and deleted after."""

import asyncio
import hashlib
from contextlib import suppress

from moorline._broker import declarations
from moorline._broker.outgoing import Destination
from moorline._broker.session import Session
from moorline._core.waiting import CLOSE_TIMEOUT, OPERATION_TIMEOUT, at_most
from moorline._errors import ConfigError, MoorlineError
from moorline._transport.interface import Message, Queue, Topology

_MARKS = Destination("tallies")
_EXPIRY = 7 * 24 * 3600.0


class Tally:
    """A queue with one message for each mark. Where none can be had, the count is ``guess``."""

    def __init__(self, session: Session, subject: bytes, guess: int) -> None:
        name = f"moorline.tally.{hashlib.sha256(subject).hexdigest()[:32]}"
        # A quorum queue's name would cost an atom for good. A lost count only puts off the verdict.
        self._queue = Queue(name, {"x-queue-type": "classic"} | declarations.expiring(_EXPIRY))
        self._session, self._guess = session, guess
        self._declared = False

    async def count(self) -> int:
        try:
            async with self._session.borrow() as connection, asyncio.timeout(OPERATION_TIMEOUT):
                if connection.manages:
                    await connection.declare(Topology(queues=(self._queue,)))
                    self._declared = True
                    return (await connection.inspect(self._queue.name)).ready
        except ConfigError:
            pass
        except MoorlineError:
            return 0
        return self._guess

    async def add(self) -> None:
        if self._declared:
            with suppress(MoorlineError):
                mark = Message("", self._queue.name, b"")
                await self._session.send(_MARKS, mark, OPERATION_TIMEOUT, resend=False)

    async def delete(self) -> None:
        if self._declared:
            async with at_most(CLOSE_TIMEOUT, MoorlineError), self._session.borrow() as connection:
                await connection.delete(self._queue.name)
