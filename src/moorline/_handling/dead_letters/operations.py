"""What can be done with a service's dead letters."""

import asyncio
import builtins
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Literal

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
from moorline._handling.dead_letters.progress import Progress, Stage
from moorline._handling.dead_letters.reader import Reader, count_letters, reading
from moorline._handling.dead_letters.selection import Filter, Key, Result, Selection, keys_of
from moorline._transport.interface import Connection, Message, NotFound

if TYPE_CHECKING:
    from moorline._handling.dead_letters.scan import Scan

Action = Literal["replay", "purge"]

_REPLAYS = Destination("replays")
_LONGEST_STEP = 0.02  # seconds of grouping, before others get the loop


class DeadLetters:
    """Readers take turns, and each sees every letter, in the order in which they came."""

    def __init__(self, session: Session, service: str) -> None:
        self._session = session
        self._service = service
        self._queue = declarations.dead_letters(service).name

    async def list(self, limit: int = 100) -> builtins.list[DeadLetter]:
        """Up to ``limit`` of them, the oldest first."""
        return (await self._oldest(limit, Progress()))[1]

    async def get(self, id: str) -> DeadLetter | None:
        async with self._reading(Progress()) as reader:
            found = _chosen(reader, id).values()
            return next((read(reader.message(entry), self._service) for entry in found), None)

    async def replay(self, ids: Iterable[str] | None = None) -> tuple[str, ...]:
        """Send them, by default all, back to the queue that each failed in. Returns their ids.

        Each is removed only once the broker has confirmed its copy. One whose queue is gone is
        left where it is. One that cannot be sent is left too, and raises after the rest have gone.
        """
        result = await self._apply("replay", ids, Progress())
        result.check()
        return result.ids

    async def purge(self, ids: Iterable[str] | None = None) -> tuple[str, ...]:
        """Delete them, by default all, for good. Returns their ids."""
        return (await self._apply("purge", ids, Progress())).ids

    async def count(self) -> int:
        async with self._connection() as connection:
            return await count_letters(self._session, connection, self._queue)

    async def _waiting(self) -> int | None:
        """How many messages the queue says that it has. None while somebody reads them."""
        async with self._connection() as connection:
            state = await connection.inspect(self._queue)
        return None if state.consumers else state.ready

    async def _oldest(
        self, limit: int, progress: Progress
    ) -> tuple[int, builtins.list[DeadLetter]]:
        """With the number of all."""
        async with self._reading(progress) as reader:
            messages = map(reader.message, reader.entries[: max(0, limit)])
            return len(reader.entries), [read(each, self._service) for each in messages]

    async def _scan(self, progress: Progress) -> "Scan":
        async with self._reading(progress) as reader:
            return await self._index(reader, reader.entries, progress)

    async def _apply(
        self, action: Action, which: Selection | Iterable[str] | None, progress: Progress
    ) -> Result:
        async with self._reading(progress) as reader:
            return await self._act(action, reader, which, progress)

    async def _apply_if(
        self,
        action: Action,
        filter: Filter,
        approve: Callable[[Selection], bool],
        progress: Progress,
    ) -> Result | Selection:
        """Select and act in one reading. What is not approved is returned, to be asked about."""
        async with self._reading(progress) as reader:
            scan = await self._index(reader, _chosen(reader, filter.ids).values(), progress)
            if not approve(selection := await asyncio.to_thread(scan.select, filter)):
                return selection
            return await self._act(action, reader, selection, progress)

    async def _index(
        self, reader: Reader, entries: Collection[Entry], progress: Progress
    ) -> "Scan":
        from moorline._handling.dead_letters.scan import Scan  # no worker needs SQLite for this

        scan, now = Scan(self._service), self._session.loop.time
        progress.begin(Stage.GROUPING, len(entries))
        pause_at = now() + _LONGEST_STEP
        for progress.done, entry in enumerate(entries, 1):
            scan.add(reader.message(entry))
            if now() > pause_at:
                await asyncio.sleep(0.001)
                pause_at = now() + _LONGEST_STEP
        return scan

    async def _act(
        self,
        action: Action,
        reader: Reader,
        which: Selection | Iterable[str] | None,
        progress: Progress,
    ) -> Result:
        chosen = _chosen(reader, which)
        if action == "replay":
            progress.begin(Stage.REPLAYING, len(chosen))
            result = await self._replay(reader, chosen)
        else:
            progress.begin(Stage.PURGING, len(chosen))
            for progress.done, entry in enumerate(chosen.values(), 1):
                await reader.remove(entry.messages)
            result = Result([*chosen])
        if isinstance(which, Selection):
            result.missing = len(which.keys) - len(chosen)
        return result

    async def _replay(self, reader: Reader, chosen: dict[Key, Entry]) -> Result:
        replayed: set[Entry] = set()
        errors: builtins.list[MoorlineError] = []

        async def replay(entry: Entry, message: Message) -> None:
            try:
                with suppress(Undeliverable):
                    copy = revived(message)
                    if copy is not None and not await self._is_abandoned(copy.routing_key):
                        await self._session.send(_REPLAYS, copy, self._session.tuning.timeout)
                        await reader.remove(entry.messages)
                        replayed.add(entry)
            except (ConfigError, InvalidMessage, Rejected, TooLarge) as error:
                errors.append(error.with_traceback(None))  # whose frames hold the message

        await reader.each(chosen.values(), replay)
        done = [key for key, entry in chosen.items() if entry in replayed]
        return Result(done, no_queue=len(chosen) - len(done) - len(errors), errors=errors)

    async def _is_abandoned(self, queue: str) -> bool:
        """A queue of broadcasts outlives its worker, and the next one empties it."""
        if not queue.startswith(f"{self._service}_fanout_"):
            return False
        async with self._session.borrow() as connection:
            with suppress(NotFound):
                return not (await connection.inspect(queue)).consumers
        return True

    @asynccontextmanager
    async def _reading(self, progress: Progress) -> AsyncIterator[Reader]:
        async with (
            self._connection() as connection,
            reading(self._session, connection, self._queue, progress) as reader,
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


def _chosen(reader: Reader, which: Selection | Iterable[str] | None) -> dict[Key, Entry]:
    if isinstance(which, Selection):
        return {key: entry for key, entry in _keyed(reader.entries) if key in which.keys}
    if which is None:
        return dict(_keyed(reader.entries))
    ids = [which] if isinstance(which, str) else [*which]
    if odd := [each for each in ids if not isinstance(each, str)]:
        raise ConfigError(f"give the letters' ids, not a {type(odd[0]).__name__}")
    wanted = set(ids)
    return dict(_keyed(each for each in reader.entries if each.id in wanted))


def _keyed(entries: Iterable[Entry]) -> Iterator[tuple[Key, Entry]]:
    rows = ((entry.id, entry.messages[0].time, entry) for entry in entries)
    return ((key, row[2]) for key, row in keys_of(rows))
