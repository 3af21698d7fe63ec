"""One worker's time as the only consumer of a queue.

It never cancels, and gives nothing back singly. Its channel just ends, at which the queue takes
back all that it held at once, in order and ahead of the rest.

The broker may have done that already, unknown to a worker that is cut off. So a turn is a lease:
the worker starts work only within ``lease`` seconds of asking the broker, and a successor that gets
messages which somebody has held waits that long before it starts. After a short split between
nodes the broker answers again, and tells nobody. So a worker that finds a consumer more than it
knows of, or is no longer the one that gets deliveries, gives up its turn.

Every hand-over raises the delivery count of all that was held, so that cannot show what kills
workers. But such a message is soon among the first to start. So a tally counts the turns in a row
that did not outlive their first jobs, and after two of those the first jobs are suspects.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from moorline._broker import hooks
from moorline._broker.outgoing import Destination
from moorline._broker.queue_spec import QueueSpec
from moorline._broker.session import Session
from moorline._core.waiting import CLOSE_TIMEOUT, Condition, at_most
from moorline._errors import ConfigError, NotSent, OutcomeUnknown
from moorline._handling.spool import Spool
from moorline._handling.tally import Tally
from moorline._transport.interface import FILLER, Delivery, Message, QueueState, Receiver

_FILLERS = Destination("fillers of ordered queues", retry_returned=None, retry_rejected=None)
_PAUSE = 0.05  # between questions that the queue does not answer
_DEATHS = 2
_HAND_OVERS = 10  # which count as that many deaths, where there can be no tally


class Turn:
    def __init__(
        self,
        session: Session,
        source: QueueSpec,
        prefetch: int,
        consumer_timeout: float | None,
        slots: int,
        spool: Spool,
        deliver: Callable[["Turn", Delivery], None],
    ) -> None:
        self.is_open = True  # it takes and starts work
        self.has_ended = False
        self.others = 0  # the consumers that the queue counts beside it
        self.on_replaced: Callable[[], None] = self.abandon
        self.on_closed: Callable[[], None] = lambda: None  # also told when it ends
        self.on_ended: Callable[[], None] = lambda: None
        self._session, self._spool, self._deliver = session, spool, deliver
        self._now, self._lease = session.loop.time, session.consuming.liveness.timings.lease
        self._asked_at = -math.inf  # for the last answer that counted a consumer
        self._asking: asyncio.Task[None] | None = None
        self._changed = Condition()
        self._slots = slots
        self._first: list[asyncio.Task[Any]] = []  # of its first jobs
        self._awaited = 0  # how many of those
        self._is_suspect = False
        self._taking_over: asyncio.Task[None] | None = None
        self._has_received = False  # other than fillers
        self._received_at = -math.inf
        self._inherited: list[Delivery] | None = None  # until its predecessor's lease is over
        self.consumer = session.consume(source, self._receive, prefetch, consumer_timeout)
        self.consumer.on_lost = self._let_go

    @property
    def receiver(self) -> Receiver | None:
        return self.consumer.receiver

    @property
    def is_waiting(self) -> bool:
        """For its predecessor's lease."""
        return self._inherited is not None

    def is_certain(self) -> bool:
        """Whether work may start now. Half way through the lease, this renews it."""
        age = self._now() - self._asked_at
        if age > self._lease / 2 and self._asking is None and self.is_open:
            self._asking = self._session.supervisor.start("lease of a queue", self._renew)
        return age < self._lease and self.is_open

    async def wait_certain(self) -> bool:
        """False if it has closed meanwhile."""
        await self._changed.wait_for(lambda: self.is_certain() or not self.is_open)
        return self.is_open

    def note_start(self) -> bool:
        """From a job's task. Whether that job is a suspect."""
        if len(self._first) >= self._awaited or (task := asyncio.current_task()) is None:
            return False
        self._first.append(task)
        self._changed.notify()
        return self._is_suspect

    def close(self) -> None:
        """Start nothing more. What is running can still be settled."""
        self.is_open = False
        self._changed.notify()
        inherited, self._inherited = self._inherited, None
        for delivery in inherited or ():
            self._spool.discard(delivery)
        self.on_closed()

    async def end(self, settled: Callable[[], Awaitable[None]]) -> None:
        try:
            await settled()
            await self.consumer.close()
            self._let_go()
            if self._taking_over is not None:
                await asyncio.wait([self._taking_over], timeout=CLOSE_TIMEOUT)
        finally:
            self._let_go()
            await self.consumer.close()

    def abandon(self) -> None:
        """At once, with what is running left unsettled."""
        if self.is_open:
            self._session.supervisor.start("end of a turn", self.consumer.close)
        self._let_go()

    def _let_go(self) -> None:
        if not self.has_ended:
            if self.receiver is not None:
                self.receiver.abandon()
            if self._asking is not None:
                self._asking.cancel()
            self.has_ended = True
            self.on_ended()
            self.close()

    def _receive(self, delivery: Delivery) -> None:
        self._received_at = self._now()
        if self._asking is not None:
            self._changed.notify()
        if delivery.message.type == FILLER:
            delivery.receiver.ack(delivery.tag)
            return
        if not self.is_open:
            return
        if hooks.tracer is not None:
            hooks.tracer.received(delivery, self.consumer.source, self._session.consuming)
        if delivery.redeliveries and not self._has_received:
            self._inherited = []
            work = partial(self._take_over, self._now() + self._lease, delivery.redeliveries)
            self._taking_over = self._session.supervisor.start("take-over of a queue", work)
        self._has_received = True
        if self._inherited is None:
            self._deliver(self, delivery)
        else:
            self._inherited.append(delivery)
            self._spool.put(delivery)

    async def _take_over(self, at: float, deliveries: int) -> None:
        source = self.consumer.source
        tally = Tally(self._session, source.queue.encode(), _DEATHS * deliveries // _HAND_OVERS)
        if self._slots and (deliveries > 1 or source.is_foreign):  # a classic one does not count
            self._is_suspect = await tally.count() >= _DEATHS
            await tally.add()
        async with at_most(at - self._now()):
            await self._changed.wait_for(lambda: not self.is_open)
        self._awaited = min(
            self._slots, sum(bool(each.redeliveries) for each in self._inherited or ())
        )
        try:
            self._deliver_inherited()
        except BaseException:  # none may be skipped
            self.abandon()
            raise
        await self._changed.wait_for(lambda: len(self._first) >= self._awaited or self.has_ended)
        for task in self._first:
            task.add_done_callback(lambda _: self._changed.notify())
        await self._changed.wait_for(lambda: all(t.done() for t in self._first) or self.has_ended)
        await tally.delete()

    def _deliver_inherited(self) -> None:
        """A queue keeps what comes back in the order of its return, which after a consumer that
        took only a part is not the first order. But the older a message, the more have had it.
        """
        inherited, self._inherited = self._inherited, None
        for delivery in sorted(inherited or (), key=lambda each: -each.redeliveries):
            self._spool.take(delivery)
            self._deliver(self, delivery)

    async def _renew(self) -> None:
        while self.is_open:
            asked_at, state = self._now(), await self.consumer.inspect()
            if state is not None and state.consumers:
                if (active_at := await self._last_active(state, asked_at)) is not None:
                    self._asked_at = active_at
                    break
                self.on_replaced()
            elif state is not None and state.ready and self._asked_at > -math.inf:
                self.abandon()  # the queue has forgotten it
            await asyncio.sleep(_PAUSE)
        self._asking = None
        self._changed.notify()

    async def _last_active(self, state: QueueState, asked_at: float) -> float | None:
        """When it was still the queue's consumer, or None if it has been replaced.

        A queue counts only its single active consumer, so there it takes a delivery to tell.
        """
        source, receiver, before = self.consumer.source, self.receiver, self._received_at
        if state.consumers > self.others + 1:
            return None
        self.others = state.consumers - 1
        if not (source.is_single_active and receiver and receiver.room):
            return asked_at
        if before > asked_at - self._lease / 4:
            return min(before, asked_at)
        with suppress(ConfigError):
            if state.ready or await send_filler(self._session, source.queue):
                async with at_most(self._lease):
                    await self._changed.wait_for(lambda: self._received_at > before)
                return asked_at if self._received_at > before else None
        return asked_at  # as in an alarm, which is not to stop the work


async def send_filler(session: Session, queue: str, **properties: Any) -> bool:
    """Whether it was confirmed. Raises ``ConfigError`` if the login may not."""
    with suppress(NotSent, OutcomeUnknown):
        filler = Message("", queue, b"", type=FILLER, **properties)
        await session.send(_FILLERS, filler, CLOSE_TIMEOUT)
        return True
    return False
