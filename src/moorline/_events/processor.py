"""One subscription of a worker: run the handler, then acknowledge, retry or dead-letter."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from typing import Any

from moorline import _json
from moorline._broker.consumer import Consumer
from moorline._broker.outgoing import Destination
from moorline._core import failures, header
from moorline._core.topics import matches
from moorline._core.waiting import at_most
from moorline._errors import ConfigError
from moorline._events import topology
from moorline._events.format import Contents, EventFormat
from moorline._handling.acknowledger import OF_ONE_ATTEMPT, queue_destination
from moorline._handling.consumer_group import ConsumerGroup
from moorline._handling.context import Context
from moorline._handling.dedup import DedupCache
from moorline._handling.handoff import Handoff
from moorline._handling.isolation import REFUSAL
from moorline._handling.once import ClaimSpec, NotRun
from moorline._handling.pipeline import Invocation, Outcome, Pipeline, WorkerContext
from moorline._handling.quarantine import (
    SUSPECT,
    SUSPECT_IN_ORDER,
    Quarantine,
    returns_in_quarantine,
)
from moorline._handling.scheduler import Job
from moorline._handling.service import EventHandler
from moorline._transport.interface import Delivery, Message, Receiver

log = logging.getLogger("moorline")

_COPIES_REMEMBERED = 1024
#: The acknowledgement of an event that took so long may go to a broker that has given up on us.
_SLOW = 1.0
_IN_TRANSIT, _POLL = 0.5, 0.005


class EventJob(Invocation):
    __slots__ = ("copy_key", "error", "event")

    def __init__(self, delivery: Delivery, event: Contents) -> None:
        super().__init__(delivery)
        self.event = event
        self.copy_key: str | None = None  # if its publisher has sent it more than once
        self.error: BaseException | None = None

    def __str__(self) -> str:
        return f"event {self.event.id!r:.300} named {self.event.name!r:.300}"


class EventProcessor(Pipeline[EventJob]):
    def __init__(
        self,
        service: str,
        handler: EventHandler,
        worker: WorkerContext,
        event_format: EventFormat,
        quarantine: Quarantine,
    ) -> None:
        takes = handler.signature.converters
        self._parameter = next(iter(takes), None)
        if handler.signature.required - {self._parameter}:
            raise ConfigError(
                f"{handler.signature.name} takes {', '.join(takes)}, but an event handler gets "
                "only the payload and, if it annotates one, a moorline.Context"
            )
        self._convert = next(iter(takes.values()), _json.unchecked)
        self.source = topology.subscription(service, handler, event_format.bind)
        super().__init__(
            worker, self.source.queue, handler.limits.concurrency, {handler.signature: handler.name}
        )
        self._service = service
        self._handler = handler
        self._wants = lru_cache(1024)(lambda name: any(matches(p, name) for p in handler.patterns))
        self._in_order = bool(handler.ordered) or handler.limits.concurrency == 1
        # Other keys need room to pass a busy one, and no idle worker could take what waits here.
        self._prefetch = handler.limits.prefetch_for(
            reads_ahead=self._in_order or handler.single_active
        )
        self._suspect = SUSPECT_IN_ORDER if self._in_order else SUSPECT
        self._event_format = event_format
        self._session = worker.session
        self._acknowledger = worker.acknowledger
        self._copies_handled = DedupCache(_COPIES_REMEMBERED)
        self._finished_late: deque[tuple[Receiver, object]] = deque(maxlen=2 * self._prefetch)
        self._quarantine = quarantine
        self._handoff = Handoff(
            worker.session, worker.acknowledger, worker.presence, self.source.queue
        )
        self._retry_destinations: dict[int, Destination] = {}
        worker.acknowledger.dead_lettering.add(self.source.queue)
        quarantine.deliver_to[self.source.queue] = lambda each: self.deliver(each, quarantined=True)

    def consume(self, group: ConsumerGroup) -> None:
        timeout = self._handler.limits.consumer_timeout
        fill = _wait_full if self._in_order else None
        group.add(self.source, self.deliver, self._prefetch, timeout, fill)

    def deliver(self, delivery: Delivery, quarantined: bool = False) -> None:
        if delivery.redeliveries and (self._adopt(delivery) or self._was_finished(delivery)):
            self._session.counters.duplicates += 1
            return
        marked = quarantined or delivery.message.headers
        returns = returns_in_quarantine(delivery, quarantined) if marked else None
        if returns is None and delivery.redeliveries >= self._suspect:
            self._quarantine.admit(Job(delivery), self.source.queue)
            return
        try:
            event = self._event_format.read(delivery, self._session.tuning.max_message_size)
        except _json.Malformed as error:
            self._malformed(Job(delivery), error)
            return
        if not self._wants(event.name):
            self._pass_over(Job(delivery), event.name)
            return
        job = EventJob(delivery, event)
        job.handler, job.suspect = self._handler.signature, bool(returns)
        self._submit(job)

    def drop_lost(self) -> None:
        self.scheduler.take_waiting(lambda job: not job.delivery.live)

    def hand_back_all(self) -> None:
        for job in sorted(self.scheduler.take_waiting(), key=lambda job: job.delivery.tag):
            job.delivery.receiver.requeue(job.delivery.tag)

    def _bind(self, job: EventJob) -> bool:
        try:
            job.event.payload = self._convert(job.event.payload, job.event.reread)
            job.arguments = {} if self._parameter is None else {self._parameter: job.event.payload}
            if self._handler.signature.defaults:
                self._handler.signature.add_defaults(job.arguments)
            key = self._key(job.delivery, job.event.payload) if self._handler.ordered else None
        except _json.Malformed as error:  # it may fit in another version of the service
            self._decline(job, partial(self._malformed, job, error))
            return False
        job.key = None if job.suspect else key  # a suspect holds up every key
        return True

    def _decline(self, job: Job, refuse: Callable[[], None]) -> None:
        if self._handler.single_active:  # no other worker would get it
            refuse()
        else:
            self._handoff.decline(job, refuse)

    def _malformed(self, job: Job, error: _json.Malformed) -> None:
        self._acknowledger.dead_letter(job, self.source.queue, f"malformed: {error}")

    def _pass_over(self, job: Job, name: str) -> None:
        if not self._event_format.routes_by_name:
            self._acknowledger.ack(job.delivery)
            return
        # Another version of the service bound it. Its workers may be running, or come soon.
        reason = (
            f"{name!r} matches no pattern of {self._handler.signature.name}. If no worker wants it "
            "any more, remove the old binding from the queue"
        )
        self._decline(job, partial(self._failed, job, reason))

    def _adopt(self, copy: Delivery) -> bool:
        """A handler that outlived its channel settles the redelivered copy, which need not run."""
        lost = [job for job in self.scheduler.running if not job.delivery.live]
        for job in lost:
            if _identity(job.delivery.message) == _identity(copy.message):
                job.delivery = copy
                return True
        return False

    def _was_finished(self, copy: Delivery) -> bool:
        """A handler that holds the GIL stops heartbeats, and ends before the loss is noticed."""
        identity = _identity(copy.message) if self._finished_late else None
        for entry in self._finished_late:
            if entry[1] == identity and entry[0].closed.done():
                self._finished_late.remove(entry)
                self._acknowledger.ack(copy)
                return True
        return False

    def _key(self, delivery: Delivery, payload: Any) -> Hashable:
        ordered = self._handler.ordered
        if isinstance(ordered, bool):
            return header.text(delivery.message.headers, header.KEY) if ordered else None
        try:
            hash(key := ordered(payload))
        except Exception as error:
            raise _json.Malformed(f"it has no usable key: {failures.summary_of(error)}") from None
        return key

    def _begin(self, job: EventJob) -> bool:
        message, event = job.delivery.message, job.event
        if not job.delivery.live:
            return False
        # An outbox sends one event over and over for as long as another subscriber's queue is full.
        if message.headers and event.id is not None and header.may_be_copy(message.headers):
            job.copy_key = f"{event.name} {event.id} {hash(message.body)}"
            if self._copies_handled.get(job.copy_key) is not None:
                self._acknowledger.drop_duplicate(job.delivery)
                return False
        return True

    def _context(self, job: EventJob) -> Context:
        message = job.delivery.message
        return self._worker.make_context(
            id=job.event.id,
            name=job.event.name,
            headers=job.event.headers(message),
            request_context=job.event.request_context,
            key=header.text(message.headers, header.KEY),
            attempt=_attempt(job),
            redelivered=bool(job.delivery.redeliveries or header.may_be_copy(message.headers)),
        )

    def _claim_spec(self, job: EventJob) -> ClaimSpec:
        name, id = job.event.name, job.event.id
        identity = None if id is None else repr((self.source.queue, name, id))
        return ClaimSpec(identity, True, lambda: job.delivery.live)

    def _conclude(self, job: EventJob, result: object, error: BaseException | None) -> bytes | None:
        if error is None:
            return b""
        job.error, event = error, job.event
        log.warning(
            "%s failed on event %r, id %r, in attempt %d of %d",
            *(job.handler.name, event.name, event.id, _attempt(job), self._handler.retry.attempts),
            exc_info=error,
        )
        return None

    def _settle(self, job: EventJob, outcome: Outcome) -> None:
        delivery = job.delivery
        if job.error is not None:
            self._failed(job, failures.summary_of(job.error), failures.traceback_of(job.error))
        elif outcome is NotRun.POISON:
            self._acknowledger.dead_letter(job, self.source.queue, REFUSAL)
        elif outcome is not NotRun.UNWANTED:
            if job.copy_key is not None:
                self._copies_handled.record(job.copy_key, b"")
            # Without an id, an event that was acknowledged could be taken for another like it.
            slow = self._session.loop.time() > job.arrived + _SLOW and job.event.id is not None
            if slow or not delivery.live:
                self._finished_late.append((delivery.receiver, _identity(delivery.message)))
            self._acknowledger.ack(delivery)

    def _failed(self, job: Job, reason: str, traceback: str = "") -> None:
        if not job.delivery.live:
            return  # the broker has given it to somebody else
        attempt = _attempt(job)
        delay = self._handler.retry.delay_after(attempt)
        if delay is None:
            self._acknowledger.dead_letter(job, self.source.queue, reason, traceback)
            return
        milliseconds = max(1, round(delay * 1000))
        if (destination := self._retry_destinations.get(milliseconds)) is None:
            queue = topology.retry_queue(self._service, self._handler, milliseconds)
            destination = self._retry_destinations[milliseconds] = queue_destination(queue)
        self._session.counters.retried += 1
        headers = OF_ONE_ATTEMPT | {header.ATTEMPT: attempt + 1, header.RESENT: None}
        # On RabbitMQ 3.10 a new queue takes messages before it knows its TTL. Without an expiry of
        # its own, such a message would stay at the head for good, and hold up all that follow.
        self._acknowledger.set_aside(
            job, self.source.queue, destination, headers, expiration=milliseconds
        )


async def _wait_full(consumer: Consumer) -> None:
    """An event that crosses a cancel would go back to the queue ahead of those in hand."""
    async with at_most(_IN_TRANSIT):
        while consumer.receiver and consumer.receiver.unsettled and consumer.receiver.room:
            await asyncio.sleep(_POLL)


def _identity(message: Message) -> object:
    return message.message_id, message.routing_key, hash(message.body)


def _attempt(job: Job) -> int:
    return header.number(job.delivery.message.headers, header.ATTEMPT) or 1
