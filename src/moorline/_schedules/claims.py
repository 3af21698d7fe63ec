"""One worker's view of a schedule's queue of claims, whose order decides who runs each tick.

Every worker consumes the queue, and the broker feeds one: the *leader*. That holds the furthest
record unacknowledged, and lets it go only when it has received one that reaches as far. So a
successor gets that record before anything new.

To claim a tick is to publish a record that reaches to it. The claim is won if it comes back on its
first delivery, and nothing before it reached as far. No two claims of a tick can both do that, even
if two workers believe that they lead, or a message is sent twice, or an acknowledgement is lost.

A probe that comes back shows a worker that it leads. Rejected, it comes back once more with the
broker's time, which the schedule goes by: a change of leader is then no change of clock.
"""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime

from moorline._broker.outgoing import Destination, Outgoing
from moorline._broker.session import Session
from moorline._core.waiting import at_most
from moorline._errors import ConfigError, MoorlineError
from moorline._schedules import wire
from moorline._schedules.due import clock_offset
from moorline._schedules.wire import Record
from moorline._transport.interface import Delivery, Fault, Message

log = logging.getLogger("moorline")

#: A leader replaces its record so often, and the others see whether they have become the leader.
RENEWAL = 15.0
_ROUND_TRIP = 3.0  # after so long, a message or its delivery may have been lost with a node
_WRITES = 3
# In round trips. That outlasts an election, and not the shortest consumer timeout of a minute.
_PATIENCE = 5
_IN_TRANSIT = 2.0  # for a record on its way from the last leader, and for two clocks to differ by
_PREFETCH, _POLL = 100, 0.05

_CLAIMS, _COPIES = Destination("claims of ticks"), Destination("records of schedules")


@dataclass(slots=True)
class _Awaited:
    id: str | None
    is_rejected: bool = False
    answer: Delivery | None = None
    is_won: bool = False


class Claims:
    def __init__(self, session: Session, queues: wire.Queues) -> None:
        self.record: Record | None = None  # the furthest that this worker has ever seen
        self.trouble: str | None = None
        self.terms = 0  # rises whenever this worker may have gained or lost the lead
        self._session, self._queues = session, queues
        self._held: Delivery | None = None
        self._held_record: Record | None = None
        self._unanswered = 0  # round trips of this leader, since it last received a record
        self._is_leading = self._is_informed = self._has_been_lost = False
        self._awaited: _Awaited | None = None
        self._offset = 0.0
        self._woken = asyncio.Event()
        self.wake = self._woken.set
        self.wake()
        self.consumer = session.consume(queues.source, self._deliver, _PREFETCH)
        self.consumer.on_lost = self._on_lost

    @property
    def is_waiting(self) -> bool:
        """For the broker or for a timer, with nothing to do meanwhile."""
        return not self._woken.is_set()

    @property
    def is_continued(self) -> bool:
        """Whether the queue has a record. If not, others may have run ticks that none tells of."""
        return self._held is not None

    def now(self) -> datetime:
        """By the broker's clock, to about a second."""
        return datetime.fromtimestamp(self._session.clock.time() + self._offset, UTC)

    async def wait(self, until: Callable[[], object], timeout: float) -> None:
        """No longer than the present term lasts. ``until`` is asked after each ``wake``."""
        term = self.terms
        try:
            async with at_most(timeout):
                while self.terms == term and not until():
                    self._woken.clear()
                    await self._woken.wait()
        finally:
            self.wake()

    async def lead(self) -> bool:
        """True if this worker leads, and has the record and the time. If not, it has waited."""
        while not self._is_attached:
            await asyncio.sleep(_POLL)
        term, before = self.terms, self._session.clock.time()
        probe = wire.probe_for(self._queues.claims.name)
        if (answer := (await self._send_round(probe)).answer) is None:
            if self.terms == term and not self._is_leading and not self.trouble:
                await self.wait(lambda: self._is_leading, RENEWAL)
            return False
        if (stamp := wire.stamp_of(answer.message)) is not None:
            self._correct_clock(before, stamp)
        return self._is_informed or await self._wait_informed()

    async def write(self, record: Record) -> bool:
        """True if this is the first record to reach so far, and no other worker can think so."""
        term, message = self.terms, wire.record_for(self._queues.claims.name, record)
        for _ in range(_WRITES):
            awaited = await self._send_round(message)
            if awaited.answer is not None:
                if self.record == record:
                    copy = wire.record_for(self._queues.status.name, record)
                    self._send(_COPIES, copy, lambda _: None)  # the next replaces one that fails
                return awaited.is_won
            if self.terms != term:
                break
        return False

    def yield_if_stalled(self, must_lead: bool) -> None:
        """A leader whose messages do not come back gives up the lead: another may do better.

        If it ``must_lead``, it gives back only the record, which then returns to it.
        """
        if self._unanswered < _PATIENCE:
            return
        self._unanswered, held = 0, self._held
        if not must_lead and self.consumer.receiver is not None:
            self.consumer.receiver.abandon(Fault("what this worker writes does not come back"))
        elif held is not None:
            self._held = self._held_record = None
            held.receiver.requeue(held.tag)

    @property
    def _is_attached(self) -> bool:
        receiver = self.consumer.receiver
        return self.consumer.started and receiver is not None and not receiver.closed.done()

    async def _wait_informed(self) -> bool:
        """No record has come from an earlier leader: the schedule is new, or its queue was lost.

        Or else that leader is just leaving. The broker chooses the next before it takes the record
        back, and counts the last as a consumer until then.
        """
        term = self.terms
        state = None if self._has_been_lost else await self.consumer.inspect()
        if state is None or state.consumers != 1:
            await asyncio.sleep(_IN_TRANSIT)
        self._is_informed |= self.terms == term
        return self._is_informed

    def _correct_clock(self, before: float, stamp: float) -> None:
        offset = clock_offset(self._offset, before, stamp, self._session.clock.time())
        if abs(offset - self._offset) > _ROUND_TRIP:
            log.warning(
                "this host's clock differs from the broker's by %.0f s; %s goes by the broker's",
                *(-offset, self._queues.claims.name),
            )
        self._offset = offset

    async def _send_round(self, message: Message) -> _Awaited:
        awaited = self._awaited = _Awaited(message.message_id)
        withdraw = self._send(_CLAIMS, message, self._note_outcome)
        try:
            await self.wait(lambda: awaited.answer, _ROUND_TRIP)
        finally:
            self._awaited = None
            if awaited.answer is None:
                self._unanswered += self._is_leading
                withdraw()
        return awaited

    def _note_outcome(self, error: MoorlineError | None) -> None:
        if isinstance(error, ConfigError) and not self.trouble:
            log.error("a schedule cannot run: %s", error)
        self.trouble = f"queue {self._queues.claims.name!r}: {error}" if error else None

    def _send(
        self, to: Destination, message: Message, done: Callable[[MoorlineError | None], None]
    ) -> Callable[[], object]:
        # It ends before the wait for it does, so that its failure is heard of.
        outgoing = Outgoing(message, self._session.loop.time() + 0.9 * _ROUND_TRIP, done)
        publisher = self._session.publisher(to)
        publisher.submit(outgoing)
        return lambda: publisher.withdraw(outgoing)

    def _deliver(self, delivery: Delivery) -> None:
        message, awaited = delivery.message, self._awaited
        if awaited is not None and (awaited.id != message.message_id or awaited.answer):
            awaited = None
        self._is_leading = True
        self.wake()
        if (record := wire.record_in(message)) is not None:
            is_first = self.record is None or record.through > self.record.through
            self._keep(delivery, record)
            if awaited is not None:
                awaited.answer, awaited.is_won = delivery, is_first and not delivery.redeliveries
        elif awaited is not None and not awaited.is_rejected:
            awaited.is_rejected = True
            delivery.receiver.reject(delivery.tag)
        else:
            delivery.receiver.ack(delivery.tag)
            if awaited is not None:
                awaited.answer = delivery

    def _keep(self, delivery: Delivery, record: Record) -> None:
        if delivery.redeliveries:
            self._is_informed = True
            self.terms += 1
        if self.record is None or record.through >= self.record.through:
            self.record = record
        spare: Delivery | None = delivery
        if self._held_record is None or record.through >= self._held_record.through:
            spare, self._held, self._held_record = self._held, delivery, record
            self._unanswered = 0
        if spare is not None:
            spare.receiver.ack(spare.tag)

    def _on_lost(self) -> None:
        self._held = self._held_record = None
        self._is_leading = self._is_informed = False
        self._has_been_lost, self._unanswered = True, 0
        self.terms += 1
        self.wake()
