"""A service's dead letters: read, replay and purge them.

A queue cannot be browsed, so each operation takes messages without acknowledging them and gives
back those that it leaves. While one runs, another sees only the rest, and one that stops early
can change their order.
"""

import asyncio
import hashlib
from collections import deque
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from moorline import _headers, _queues
from moorline._errors import ConfigError, Undeliverable
from moorline._session.connector import CLOSE_TIMEOUT, OPERATION_TIMEOUT
from moorline._session.outgoing import Route
from moorline._session.session import Session
from moorline._transport.interface import Connection, Delivery, Fault, Message, NotFound, Receiver
from moorline._work.settler import copy_for, routing_key_of

_REPLAYS = Route("replays")
_FORGOTTEN_ON_REPLAY = (
    *(_headers.DEAD_ID, _headers.DEAD_AT, _headers.ERROR, _headers.TRACEBACK, _headers.WORKER),
    *(_headers.ATTEMPT, _headers.RESENT),
)


@dataclass(frozen=True, slots=True)
class DeadLetter:
    id: str  # of the dead letter: one event can fail in several subscriptions
    message_id: str | None
    name: str  # the routing key that it was published with
    queue: str | None  # where it failed, and where a replay sends it
    error: str
    traceback: str
    attempts: int
    worker: str | None
    time: datetime | None
    headers: dict[str, Any] = field(repr=False)
    body: bytes = field(repr=False)


class DeadLetters:
    def __init__(self, session: Session, service: str) -> None:
        self._session = session
        self._service = service
        self._queue = _queues.dead_letters(service).name

    async def list(self, limit: int = 100) -> list[DeadLetter]:
        """Up to ``limit`` of them, from the front of the queue."""
        letters: list[DeadLetter] = []
        async with aclosing(self._take(None)) as taken:
            while len(letters) < limit and (found := await anext(taken, None)):
                letters.append(found[0])
        return letters

    async def get(self, id: str) -> DeadLetter | None:
        async with aclosing(self._take([id])) as taken:
            found = await anext(taken, None)
        return found and found[0]

    async def replay(self, ids: Iterable[str] | None = None) -> tuple[str, ...]:
        """Send them, by default all, back to the queue that each failed in. Returns their ids.

        Each is removed only once the broker has confirmed its copy. One whose queue is gone is
        left where it is.
        """
        replayed = []
        async with aclosing(self._take(ids)) as taken:
            async for letter, delivery in taken:
                if letter.queue is not None:
                    with suppress(Undeliverable):
                        copy = _revive(letter, letter.queue, delivery.message)
                        await self._session.send(_REPLAYS, copy, self._session.tuning.timeout)
                        delivery.receiver.ack(delivery.tag)
                        replayed.append(letter.id)
        return tuple(replayed)

    async def purge(self, ids: Iterable[str] | None = None) -> tuple[str, ...]:
        """Delete them, by default all, for good. Returns their ids."""
        purged = []
        async with aclosing(self._take(ids)) as taken:
            async for letter, delivery in taken:
                delivery.receiver.ack(delivery.tag)
                purged.append(letter.id)
        return tuple(purged)

    async def count(self) -> int:
        async with self._session.borrow() as connection, asyncio.timeout(OPERATION_TIMEOUT):
            try:
                return await count_waiting(connection, self._queue)
            except NotFound:
                raise ConfigError(
                    f"there is no queue {self._queue!r}: no service named {self._service!r} has "
                    "run against this broker"
                ) from None

    async def _take(
        self, ids: Iterable[str] | None
    ) -> AsyncGenerator[tuple[DeadLetter, Delivery], None]:
        wanted = None if ids is None else {ids} if isinstance(ids, str) else set(ids)
        present = await self.count()  # a replay that fails again must not be taken again
        async with self._session.borrow() as connection:
            async with asyncio.timeout(OPERATION_TIMEOUT):
                receiver = await connection.receiver(self._queue)
            tags: deque[int] = deque()
            try:
                while len(tags) < present and (wanted is None or wanted):
                    async with asyncio.timeout(OPERATION_TIMEOUT):
                        delivery = await receiver.get()
                    if delivery is None:
                        break
                    tags.append(delivery.tag)
                    letter = _read(delivery.message)
                    if wanted is None or letter.id in wanted:
                        yield letter, delivery
                        wanted = wanted and wanted - {letter.id}
                if receiver.closed.done():  # so the last acknowledgement may be lost
                    raise receiver.closed.result()
            finally:
                await _give_back(connection, receiver, tags, present - len(tags))


async def count_waiting(connection: Connection, queue: str) -> int:
    """A queue that seems empty is asked for a message, which only its leader can refuse."""
    while (state := await connection.inspect(queue)).is_blank:
        receiver = await connection.receiver(queue)
        try:
            if (delivery := await receiver.get()) is None:
                return 0
            untaken = (await connection.inspect(queue)).ready
            await _give_back(connection, receiver, [delivery.tag], untaken)
        finally:
            receiver.abandon()
    return state.ready


async def _give_back(
    connection: Connection, receiver: Receiver, tags: Iterable[int], untaken: int
) -> None:
    """A queue takes a moment to show them again, and the next operation must find them."""
    expected = untaken + receiver.unsettled
    for tag in tags:
        receiver.requeue(tag)
    try:
        with suppress(Fault, TimeoutError):
            async with asyncio.timeout(CLOSE_TIMEOUT):
                while (await connection.inspect(receiver.address)).ready < expected:
                    await asyncio.sleep(0.005)
                await receiver.close()
    finally:
        receiver.abandon()


def _read(message: Message) -> DeadLetter:
    headers = message.headers
    queue, name = _headers.text(headers, _headers.QUEUE), routing_key_of(message)
    match message.header("x-death"):  # the broker moved it here, not a worker
        case [{"queue": str(origin), "routing-keys": [str(key), *_]}, *_]:
            queue = queue or origin
            name = _headers.text(headers, _headers.ROUTING_KEY) or key
    digest = hashlib.sha256(f"{queue} {message.message_id} ".encode() + message.body)
    died = _headers.number(headers, _headers.DEAD_AT)
    return DeadLetter(
        _headers.text(headers, _headers.DEAD_ID) or digest.hexdigest()[:16],
        message.message_id,
        name,
        queue,
        _headers.text(headers, _headers.ERROR) or "dead-lettered by the broker",
        _headers.text(headers, _headers.TRACEBACK) or "",
        _headers.number(headers, _headers.ATTEMPT) or 1,
        _headers.text(headers, _headers.WORKER),
        datetime.fromtimestamp(died, UTC) if died and died < 2**35 else None,
        _headers.users(headers),
        message.body,
    )


def _revive(letter: DeadLetter, queue: str, message: Message) -> Message:
    version = _headers.number(message.headers, _headers.FORMAT) or _headers.CURRENT_FORMAT
    if version > _headers.CURRENT_FORMAT:
        raise ConfigError(
            f"dead letter {letter.id} has format {version}, from a newer moorline: upgrade to "
            "replay it"
        )
    headers = {_headers.REPLAY: letter.id, _headers.ROUTING_KEY: letter.name}
    return copy_for(queue, message, dict.fromkeys(_FORGOTTEN_ON_REPLAY) | headers)
