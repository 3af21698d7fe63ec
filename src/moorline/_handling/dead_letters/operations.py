"""What can be done with a service's dead letters."""

import builtins
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress

from moorline._broker import declarations
from moorline._broker.outgoing import Destination
from moorline._broker.session import Session
from moorline._errors import (
    ConfigError,
    InvalidMessage,
    MoorlineError,
    Rejected,
    TooLarge,
    Undeliverable,
)
from moorline._handling.dead_letters.letter import DeadLetter, read, revived
from moorline._handling.dead_letters.order import Entry
from moorline._handling.dead_letters.reader import Reader, count_letters, reading
from moorline._transport.interface import Connection, Message, NotFound

_REPLAYS = Destination("replays")


class DeadLetters:
    """Readers take turns, and each sees every letter, in the order in which they came."""

    def __init__(self, session: Session, service: str) -> None:
        self._session = session
        self._service = service
        self._queue = declarations.dead_letters(service).name

    async def list(self, limit: int = 100) -> builtins.list[DeadLetter]:
        """Up to ``limit`` of them, the oldest first."""
        async with self._reading() as reader:
            return [read(reader.message(entry)) for entry in reader.entries[: max(0, limit)]]

    async def get(self, id: str) -> DeadLetter | None:
        async with self._reading() as reader:
            return next((read(reader.message(entry)) for entry in _chosen(reader, id)), None)

    async def replay(self, ids: Iterable[str] | None = None) -> tuple[str, ...]:
        """Send them, by default all, back to the queue that each failed in. Returns their ids.

        Each is removed only once the broker has confirmed its copy. One whose queue is gone is
        left where it is. One that cannot be sent is left too, and raises after the rest have gone.
        """
        return (await self._replay(ids))[0]

    async def purge(self, ids: Iterable[str] | None = None) -> tuple[str, ...]:
        """Delete them, by default all, for good. Returns their ids."""
        async with self._reading() as reader:
            chosen = _chosen(reader, ids)
            await reader.remove(held for entry in chosen for held in entry.messages)
        return tuple(entry.id for entry in chosen)

    async def count(self) -> int:
        async with self._connection() as connection:
            return await count_letters(self._session, connection, self._queue)

    async def _replay(self, ids: Iterable[str] | None) -> tuple[tuple[str, ...], int]:
        """The ids of those that went, and how many stay for want of a queue."""
        replayed: set[Entry] = set()
        errors: list[MoorlineError] = []

        async def replay(entry: Entry, message: Message) -> None:
            try:
                with suppress(Undeliverable):
                    copy = revived(message)
                    if copy is not None and not await self._is_abandoned(copy.routing_key):
                        await self._session.send(_REPLAYS, copy, self._session.tuning.timeout)
                        await reader.remove(entry.messages)
                        replayed.add(entry)
            except (ConfigError, InvalidMessage, Rejected, TooLarge) as error:
                errors.append(error)

        async with self._reading() as reader:
            await reader.each(chosen := _chosen(reader, ids), replay)
        if errors:
            raise errors[0]
        return tuple(each.id for each in chosen if each in replayed), len(chosen) - len(replayed)

    async def _is_abandoned(self, queue: str) -> bool:
        """A queue of broadcasts outlives its worker, and the next one empties it."""
        if not queue.startswith(f"{self._service}_fanout_"):
            return False
        async with self._session.borrow() as connection:
            with suppress(NotFound):
                return not (await connection.inspect(queue)).consumers
        return True

    @asynccontextmanager
    async def _reading(self) -> AsyncIterator[Reader]:
        async with (
            self._connection() as connection,
            reading(self._session, connection, self._queue) as reader,
        ):
            yield reader

    @asynccontextmanager
    async def _connection(self) -> AsyncIterator[Connection]:
        async with self._session.borrow() as connection:
            try:
                yield connection
            except NotFound:
                raise ConfigError(
                    f"there is no queue {self._queue!r}: no service named {self._service!r} has "
                    "run against this broker or, in an OpenStack fleet, has had a dead letter"
                ) from None


def _chosen(reader: Reader, ids: Iterable[str] | None) -> list[Entry]:
    wanted = None if ids is None else {ids} if isinstance(ids, str) else set(ids)
    return [entry for entry in reader.entries if wanted is None or entry.id in wanted]
