"""Holds all of a dead-letter queue for one operation, and then puts back what is left.

A queue cannot be browsed. What a reader gives back goes behind what others gave back before, so
only one that takes everything, and returns it in order, leaves the order as it was.

To give a message back also counts towards a ``delivery-limit`` policy, which AMQP does not show. So
every few readings the letters are rewritten: copied to the back of the queue, and acknowledged once
that is confirmed. A copy carries its position, so a rewrite can stop anywhere.
"""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, suppress
from itertools import starmap
from tempfile import SpooledTemporaryFile
from typing import IO

from moorline._broker.lock import locked
from moorline._broker.outgoing import Destination
from moorline._broker.session import Session
from moorline._core.waiting import CLOSE_TIMEOUT, OPERATION_TIMEOUT, at_most
from moorline._errors import InvalidMessage, MoorlineError, NotSent, TooLarge
from moorline._handling.dead_letters import letter
from moorline._handling.dead_letters.order import Entry, Held, Place, arrange, places
from moorline._handling.dead_letters.progress import Progress, Stage
from moorline._transport.interface import Connection, Delivery, Fault, Message, QueueState, Receiver
from moorline._transport.packing import pack, unpack

log = logging.getLogger("moorline")

#: A reader gives a message back so often, and then rewrites it. No lower limit is survived.
SPARE_DELIVERIES = 2

_REWRITES = Destination("rewrites")
_IN_MEMORY = 8 * 1024 * 1024  # of messages. More are kept in a temporary file.
_PAGE, _PAGES, _LARGEST_PAGE = 1000, 50, 65_535  # each page is a consumer's prefetch
_BATCH, _BATCH_BYTES = 512, 8 * 1024 * 1024
_POLL = 0.005


class Reader:
    def __init__(
        self,
        session: Session,
        connection: Connection,
        queue: str,
        file: IO[bytes],
        progress: Progress,
    ) -> None:
        self.entries: list[Entry] = []
        self._session = session
        self._connection = connection
        self._queue = queue
        self._file = file
        self._end = 0  # of the file
        self._progress = progress
        self._held: dict[Held, None] = {}  # in the queue's order
        self._receivers: dict[Receiver, bool] = {}  # and whether each has acknowledged anything

    def message(self, entry: Entry) -> Message:
        held = entry.messages[0]
        self._file.seek(held.offset)
        return unpack(self._file.read(held.size))

    async def remove(self, messages: Iterable[Held]) -> None:
        """Acknowledge them, after cancelling their consumer, which would get later letters.

        It is not cancelled sooner: if its node then died, the queue would not take its page back.
        """
        for held in messages:
            try:
                if not self._receivers[held.receiver]:
                    self._receivers[held.receiver] = True
                    async with asyncio.timeout(OPERATION_TIMEOUT):
                        await held.receiver.cancel()
            finally:
                held.receiver.ack(held.tag)
                del self._held[held]

    async def each(
        self, entries: Iterable[Entry], work: Callable[[Entry, Message], Awaitable[None]]
    ) -> None:
        """Start the work in order, in batches. An error ends it after those that have begun.

        One batch is prepared while the broker confirms the one before.
        """
        running: deque[asyncio.Future[list[BaseException | None]]] = deque()
        try:
            for batch in self._batches(entries):
                self.check_live()
                running.append(asyncio.gather(*starmap(work, batch), return_exceptions=True))
                if len(running) > 1:
                    await self._finish(running.popleft())
            while running:
                await self._finish(running.popleft())
        except Exception:
            await asyncio.gather(*running)
            raise
        finally:
            for each in running:
                each.cancel()

    async def take_all(self) -> None:
        """Those that come later are left, so a replay that fails again is not taken again."""
        probe = None
        while (state := await self._inspect()).is_blank:  # only the queue's leader can refuse a get
            async with asyncio.timeout(OPERATION_TIMEOUT):
                probe = probe or await self._open()
                if (delivery := await probe.get()) is None:
                    break
            self._hold(delivery)
        self._progress.begin(Stage.READING, state.ready)
        page = min(max(_PAGE, state.ready // _PAGES), _LARGEST_PAGE)
        for taken in range(0, state.ready, page):
            if not await self._take(min(page, state.ready - taken)):
                break
        self.entries = arrange(self._held)

    async def rewrite_if_due(self) -> None:
        """Also when the queue shows that a rewrite was cut short, or overtaken by a new letter."""
        left = [entry for entry in self.entries if entry.messages[0] in self._held]
        near_limit = any(
            each.redeliveries >= SPARE_DELIVERIES or not each.readable for each in self._held
        )
        if not near_limit and list(self._held) == [entry.messages[0] for entry in left]:
            return
        self._progress.begin(Stage.REWRITING, len(left))
        rewriting = asyncio.ensure_future(self._rewrite_all(left))
        try:
            while not (await asyncio.wait([rewriting], timeout=_POLL * 10))[0]:
                if blocked := self._session.blocked:
                    raise NotSent(f"the broker has stopped the flow: {blocked}")
            rewriting.result()
        except MoorlineError as error:
            log.warning(
                "cannot rewrite the letters in %r, so this reading counts towards a delivery-limit "
                "policy, if the broker has one: %s",
                *(self._queue, error),
            )
        finally:
            rewriting.cancel()
            await asyncio.gather(rewriting, return_exceptions=True)

    def check_live(self) -> None:
        """If a receiver has ended, its last acknowledgements may be lost."""
        for receiver in self._receivers:
            if receiver.closed.done():
                raise receiver.closed.result()

    async def give_back(self) -> None:
        """Ending a receiver returns its messages in order, which requeueing many does not.

        A queue takes a moment to show them again, and what comes next must come behind them.
        """
        self._progress.begin(Stage.RETURNING, len(self._held))
        try:
            for receiver, has_acknowledged in self._receivers.items():
                self._progress.done += receiver.unsettled
                async with at_most(CLOSE_TIMEOUT * (1 + receiver.received / _PAGE), Fault):
                    expected = (await self._inspect()).ready + receiver.unsettled
                    if has_acknowledged:
                        await receiver.close()
                    receiver.abandon()
                    while (await self._inspect()).ready < expected:
                        await asyncio.sleep(_POLL)
                receiver.abandon()
        finally:
            for receiver in self._receivers:
                receiver.abandon()

    async def _take(self, count: int) -> bool:
        """False if the queue had fewer, since some have expired or gone to another consumer."""
        loop = self._session.loop
        full: asyncio.Future[None] = loop.create_future()

        def arrive(delivery: Delivery) -> None:
            if not full.done():
                try:
                    self._hold(delivery)
                except OSError as error:
                    full.set_exception(NotSent(f"cannot write a temporary file: {error}"))
                else:
                    if len(self._held) == expected:
                        full.set_result(None)

        expected, before = len(self._held) + count, None
        async with asyncio.timeout(OPERATION_TIMEOUT):
            receiver = await self._open()
            await receiver.consume(arrive, count)
        while not full.done() and before != len(self._held):
            before = len(self._held)
            await asyncio.wait(
                (full, receiver.closed), timeout=OPERATION_TIMEOUT, return_when="FIRST_COMPLETED"
            )
            self.check_live()
        if not full.done() and ((state := await self._inspect()).ready or state.is_blank):
            raise TimeoutError
        async with asyncio.timeout(OPERATION_TIMEOUT):
            await receiver.pause()
        if full.cancel():
            return False
        full.result()
        return True

    def _hold(self, delivery: Delivery) -> None:
        message, readable = delivery.message, delivery.defect is None
        offset, size = self._end, self._file.write(pack(message))
        self._end += size
        id, place = letter.id_of(message), letter.place_of(message)
        where = delivery.receiver, delivery.tag, offset, size, letter.time_of(message)
        self._held[Held(id, place, delivery.redeliveries, readable, *where)] = None
        self._progress.done += 1

    async def _rewrite_all(self, entries: list[Entry]) -> None:
        """The first goes alone: what is written during an alarm arrives when that is over."""
        place = places(entries)
        for some in (entries[:1], entries[1:]):
            await self.each(
                some, lambda entry, message: self._rewrite(entry, message, place[entry])
            )

    async def _rewrite(self, entry: Entry, message: Message, place: Place) -> None:
        """One that cannot be copied whole stays, and its copy is there should a policy drop it."""
        copy, whole = letter.rewritten(message, self._queue, place), False
        timeout = self._session.tuning.timeout
        with suppress(InvalidMessage, TooLarge):
            await self._session.send(_REWRITES, copy, timeout)
            whole = True
        if not whole:
            try:
                await self._session.send(_REWRITES, letter.stripped(copy), timeout)
            except (InvalidMessage, TooLarge) as error:
                log.warning("cannot rewrite dead letter %r: %s", entry.id, error)
                return
        copied = whole and entry.messages[0].readable
        await self.remove(entry.messages if copied else entry.messages[1:])

    def _batches(self, entries: Iterable[Entry]) -> Iterator[list[tuple[Entry, Message]]]:
        batch: list[tuple[Entry, Message]] = []
        size = 0
        for entry in entries:
            batch.append((entry, message := self.message(entry)))
            size += len(message.body)
            if len(batch) == _BATCH or size >= _BATCH_BYTES:
                yield batch
                batch, size = [], 0
        yield batch

    async def _finish(self, batch: Awaitable[list[BaseException | None]]) -> None:
        for outcome in await batch:
            if outcome is not None:
                raise outcome
            self._progress.done += 1

    async def _open(self) -> Receiver:
        self._receivers[receiver := await self._connection.receiver(self._queue)] = False
        return receiver

    async def _inspect(self) -> QueueState:
        return await _inspect(self._connection, self._queue)


@asynccontextmanager
async def reading(
    session: Session, connection: Connection, queue: str, progress: Progress
) -> AsyncIterator[Reader]:
    """Raises ``NotFound`` if there is no such queue.

    Once it has taken a letter it runs to its end, even if cancelled: each reading that is cut short
    would bring the letters closer to a delivery limit, and never rewrite them.
    """
    await _inspect(connection, queue)
    taken: asyncio.Future[Reader] = session.loop.create_future()
    begun, released = asyncio.Event(), asyncio.Event()

    async def hold() -> None:
        async with _turn(session, connection, queue):
            begun.set()
            async with _holding(session, connection, queue, progress) as reader:
                taken.set_result(reader)
                await released.wait()

    holding = session.finish_before_close(f"reading of {queue}", hold())
    try:
        await asyncio.wait((taken, holding), return_when=asyncio.FIRST_COMPLETED)
        if not taken.done():
            holding.result()
        yield taken.result()
    finally:
        released.set()
        if not begun.is_set():
            holding.cancel()
    await asyncio.shield(holding)


async def count_letters(session: Session, connection: Connection, queue: str) -> int:
    """Takes none, unless the queue wrongly seems empty. Raises ``NotFound``."""
    state = await _inspect(connection, queue)
    if state.ready and not state.consumers:
        return state.ready
    async with _turn(session, connection, queue):
        if not (state := await _inspect(connection, queue)).is_blank:
            return state.ready
        async with _holding(session, connection, queue, Progress()) as reader:
            return len(reader.entries)


@asynccontextmanager
async def _turn(session: Session, connection: Connection, queue: str) -> AsyncIterator[None]:
    async with locked(connection, queue, session.tuning.timeout):
        # For a reader that has just died, or has no lock. Another kind of consumer may never leave.
        async with at_most(2 * CLOSE_TIMEOUT):
            while (await connection.inspect(queue)).consumers:
                await asyncio.sleep(_POLL)
        yield


@asynccontextmanager
async def _holding(
    session: Session, connection: Connection, queue: str, progress: Progress
) -> AsyncIterator[Reader]:
    with SpooledTemporaryFile(_IN_MEMORY) as file:
        reader = Reader(session, connection, queue, file, progress)
        try:
            await reader.take_all()
            yield reader
            await reader.rewrite_if_due()
            reader.check_live()
        finally:
            await reader.give_back()


async def _inspect(connection: Connection, queue: str) -> QueueState:
    async with asyncio.timeout(OPERATION_TIMEOUT):
        return await connection.inspect(queue)
