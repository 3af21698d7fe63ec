"""One subscription of a worker: run the handler, then acknowledge, retry or dead-letter."""

import asyncio
import logging
import math
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

from moorline import _json
from moorline._broker.consumer import Consumer
from moorline._broker.outgoing import Destination
from moorline._codecs import Contents
from moorline._core import failures, header
from moorline._core.topics import matches
from moorline._core.waiting import at_most
from moorline._errors import ConfigError
from moorline._events.subscription import Subscription
from moorline._handling.acknowledger import (
    attempt_of,
    next_attempt,
    queue_destination,
    routing_key_of,
)
from moorline._handling.consumer_group import ConsumerGroup
from moorline._handling.context import Context
from moorline._handling.dedup import DedupCache
from moorline._handling.delayer import Delayer
from moorline._handling.handoff import Handoff
from moorline._handling.invocation import Invocation
from moorline._handling.isolation import REFUSAL
from moorline._handling.once import ClaimSpec, NotRun
from moorline._handling.own_copies import OwnCopies
from moorline._handling.pipeline import Outcome, Pipeline, WorkerContext
from moorline._handling.quarantine import (
    SUSPECT,
    SUSPECT_IN_ORDER,
    Quarantine,
    returns_in_quarantine,
)
from moorline._handling.retry import GiveUp, Retry, RetryLater
from moorline._handling.scheduler import Job
from moorline._handling.service import EventHandler
from moorline._handling.turn import Turn
from moorline._transport.interface import Deliver, Delivery, Message, Receiver

log = logging.getLogger("moorline")

_COPIES_REMEMBERED = 1024
#: The acknowledgement of an event that took so long may go to a broker that has given up on us.
_SLOW = 1.0
_PROPERTIES = (
    "content_type",
    "type",
    "priority",
    "correlation_id",
    "reply_to",
    "app_id",
    "timestamp",
)
_IN_TRANSIT, _POLL = 0.5, 0.005


class EventJob(Invocation):
    __slots__ = ("copy_key", "error", "event", "name", "refuse", "subscriber", "turn")

    def __init__(
        self, delivery: Delivery, event: Contents, name: str, by: EventHandler, turn: Turn | None
    ) -> None:
        super().__init__(delivery)
        self.event, self.name, self.turn = event, name, turn
        self.subscriber, self.handler = by, by.signature
        self.copy_key: str | None = None  # if its publisher has sent it more than once
        self.error: BaseException | None = None
        self.refuse: Callable[[], None] | None = None  # if this worker's code cannot run it

    @property
    def is_forgotten(self) -> bool:
        return not hasattr(self, "arguments")

    def forget_contents(self) -> None:
        """They are read again when it runs."""
        self.event.payload = self.event.reread = None
        with suppress(AttributeError):
            del self.arguments

    def reset(self) -> None:
        """For another attempt, which must not see what the last did to its payload."""
        self.forget_contents()
        self.error = self.overdue = None
        self.limit, self.suspect = math.inf, False

    @property
    def message_id(self) -> str | None:
        return self.event.id

    def __str__(self) -> str:
        return f"event {self.event.id!r:.300} named {self.name!r:.300}"


class EventProcessor(Pipeline[EventJob]):
    def __init__(
        self, subscription: Subscription, worker: WorkerContext, quarantine: Quarantine
    ) -> None:
        handlers, own = subscription.handlers, subscription.own.queue
        self._binders = {each.signature: self._binder(each) for each in handlers}
        self._options = first = handlers[0]
        names = {
            h.signature: h.signature.name if subscription.foreign else h.name for h in handlers
        }
        super().__init__(worker, subscription.queue, first.limits.concurrency, names)
        if first.limits.batch or first.limits.rate:
            from moorline._handling.batches import pace  # only for those who use it

            pace(self, first.limits)
        self._subscription = subscription
        self._handler_for = lru_cache(1024)(self._find_handler)
        self._in_order = bool(first.ordered) or first.limits.concurrency == 1
        # Other keys need room to pass a busy one, and no idle worker could take what waits here.
        self._prefetch = first.limits.prefetch_for(
            reads_ahead=self._in_order or first.single_active
        )
        self._suspect = SUSPECT_IN_ORDER if self._in_order else SUSPECT
        self._event_format = subscription.event_format
        limit = worker.session.tuning.max_message_size
        self._read = partial(self._event_format.read, max_size=limit, codec=first.codec)
        self._session = worker.session
        self._acknowledger = worker.acknowledger
        self._copies_handled = DedupCache(_COPIES_REMEMBERED)
        self._finished_late: deque[tuple[Receiver, object]] = deque(maxlen=4 * self._prefetch)
        self._quarantine = quarantine
        self._own_copies = OwnCopies(worker.session, worker.acknowledger, own, self.deliver)
        self._handoff = Handoff(worker.session, worker.acknowledger, worker.presence, own)
        self._delayer = Delayer(worker.session, worker.acknowledger, own, subscription.queue)
        self._retry_destinations: dict[str, Destination] = {}
        if subscription.foreign is None:  # where a rejected message may just be dropped
            worker.acknowledger.dead_lettering.add(own)
        quarantine.deliver_to[own] = lambda each: self.deliver(each, quarantined=True)

    def consume(self, group: ConsumerGroup) -> None:
        timeout = self._options.limits.consumer_timeout
        fill = _wait_full if self._in_order else None
        deliver: Deliver = self.deliver
        if (foreign := self._subscription.foreign) is not None:
            group.add(foreign, partial(self.deliver, foreign=True), self._prefetch, timeout, fill)
            deliver = self._own_copies.deliver
        group.add(self._subscription.own, deliver, self._prefetch, timeout, fill)

    def deliver(self, delivery: Delivery, quarantined: bool = False, foreign: bool = False) -> None:
        if delivery.redeliveries and (self._adopt(delivery) or self._was_finished(delivery)):
            return
        message, own = delivery.message, self._subscription.own.queue
        marked = quarantined or message.headers
        returns = returns_in_quarantine(delivery, quarantined) if marked else None
        # A classic queue does not count deliveries, and leaves a count that its publisher copied.
        uncounted = foreign and delivery.redeliveries > 0
        if uncounted and not self._in_order:
            then = self._own_copies.begin_move(delivery)
            self._acknowledger.put_back(Job(delivery), own, then=then)
            return
        if returns is None and not uncounted and delivery.redeliveries >= self._suspect:
            self._quarantine.admit(Job(delivery), own)
            return
        if (job := self._job_for(delivery, None)) is not None:
            job.suspect, job.quarantined = bool(returns) or uncounted, returns is not None
            self._submit(job)

    async def stop(self) -> None:
        await self._delayer.stop()

    def drop_lost(self) -> None:
        self.scheduler.take_waiting(lambda job: not job.delivery.live)

    def hand_back_all(self) -> None:
        for job in sorted(self.scheduler.take_waiting(), key=lambda job: job.delivery.tag):
            job.delivery.receiver.requeue(job.delivery.tag)

    def _job_for(self, delivery: Delivery, turn: Turn | None) -> EventJob | None:
        """None if it is not to run here, and has been dealt with."""
        try:
            event = self._read(delivery)
        except _json.Malformed as error:
            self._malformed(Job(delivery), error)
            return None
        name = self._event_format.name_of(delivery.message, event)
        if (handler := self._handler_for(name)) is None:
            self._pass_over(EventJob(delivery, event, name, self._options, turn))
            return None
        return EventJob(delivery, event, name, handler, turn)

    def _find_handler(self, name: str) -> EventHandler | None:
        handlers = self._subscription.handlers
        return next((h for h in handlers if any(matches(p, name) for p in h.patterns)), None)

    def _binder(self, handler: EventHandler) -> Callable[[EventJob], Any]:
        """What sets a job's arguments, and returns the value that its key is made from."""
        signature = handler.signature
        takes = signature.converters
        parameter = next(iter(takes), None)
        if signature.required - {parameter}:
            raise ConfigError(
                f"{signature.name} takes {', '.join(takes)}, but an event handler gets only the "
                "payload and, if it annotates one, a moorline.Context"
            )
        convert = takes[parameter] if parameter else handler.codec.converter(Any, signature.name)

        def bind(job: EventJob) -> Any:
            payload = convert(job.event.payload, job.event.reread)
            job.event.payload, job.arguments = None, {parameter: payload} if parameter else {}
            if signature.defaults:
                signature.add_defaults(job.arguments)
            return payload

        return bind

    def _bind(self, job: EventJob) -> bool:
        try:
            self._binders[job.handler](job)
        except _json.Malformed as error:  # it may fit in another version of the service
            self._decline(job, partial(self._malformed, job, error))
            return False
        return True

    def _decline(self, job: EventJob, refuse: Callable[[], None]) -> None:
        if self._options.single_active:  # no other worker would get it
            refuse()
        else:
            self._handoff.decline(job, refuse)

    def _malformed(self, job: Job, error: _json.Malformed) -> None:
        self._dead_letter(job, f"malformed: {error}")

    def _dead_letter(self, job: Job, reason: str, traceback: str = "") -> None:
        self._acknowledger.dead_letter(job, self._subscription.queue, reason, traceback)

    def _pass_over(self, job: EventJob) -> None:
        """Another version of the service may want it. Its workers may be running, or come soon."""
        if not self._event_format.routes_by_name:
            self._acknowledger.ack(job.delivery)
        elif self._subscription.foreign is not None:
            taken = ", ".join(p for each in self._subscription.handlers for p in each.patterns)
            reason = f"no handler takes {job.name!r}. Those of this queue take {taken}"
            self._decline(job, partial(self._dead_letter, job, reason))
        else:
            reason = (
                f"{job.name!r} matches no pattern of {self._options.signature.name}. If no worker "
                "wants it any more, remove the old binding, as moorline topology prune does"
            )
            self._decline(job, partial(self._failed, job, self._options.retry, None, reason))

    def _adopt(self, copy: Delivery) -> bool:
        """A handler that outlived its channel settles the redelivered copy, which need not run."""
        lost = [job for job in self.scheduler.running if not job.delivery.live]
        for job in (each for each in lost if each.delivery.message.body == copy.message.body):
            if identity(job.delivery.message) == identity(copy.message):
                job.delivery = copy
                self._session.counters.duplicates += 1
                return True
        return False

    def _was_finished(self, copy: Delivery) -> bool:
        """A handler that holds the GIL stops heartbeats, and ends before the loss is noticed."""
        known_as = identity(copy.message) if self._finished_late else None
        for entry in self._finished_late:
            if entry[1] == known_as and entry[0].closed.done():
                self._finished_late.remove(entry)
                self._acknowledger.drop_duplicate(copy)
                return True
        return False

    def _begin(self, job: EventJob) -> bool:
        return job.delivery.live and not self._is_copy(job)

    def _is_copy(self, job: EventJob) -> bool:
        """An outbox sends one event over and over while another subscriber's queue is full."""
        message, event = job.delivery.message, job.event
        if message.headers and event.id is not None and header.may_be_copy(message.headers):
            job.copy_key = f"{job.name} {event.source} {event.id} {hash(message.body)}"
            if self._copies_handled.get(job.copy_key) is not None:
                self._acknowledger.drop_duplicate(job.delivery)
                return True
        return False

    def _context(self, job: EventJob) -> Context:
        message = job.delivery.message
        return self._worker.make_context(
            id=job.event.id,
            name=job.name,
            headers=job.event.headers(message),
            request_context=job.event.request_context,
            properties=_properties(message) if self._subscription.foreign else {},
            key=header.key(message.headers),
            attempt=attempt_of(job),
            redelivered=bool(job.delivery.redeliveries or header.may_be_copy(message.headers)),
            deadline=self._monotonic_deadline(job),
        )

    def _claim_spec(self, job: EventJob) -> ClaimSpec:
        id, scope = job.event.id, () if job.event.source is None else (job.event.source,)
        known_as = (
            None if id is None else repr((self._subscription.own.queue, job.name, id, *scope))
        )
        return ClaimSpec(known_as, True, lambda: job.delivery.live, success=b"")

    def _conclude(self, job: EventJob, result: object, error: BaseException | None) -> bytes | None:
        if error is None:
            return b""
        job.error, retry, attempt = error, job.subscriber.retry, attempt_of(job)
        if not isinstance(error, RetryLater | GiveUp):
            log.log(
                logging.WARNING if retry.verdict(error, attempt) else logging.ERROR,
                "%s failed on event %r, id %r, in attempt %d of %d",
                *(job.handler.name, job.name, job.event.id, attempt, retry.attempts),
                exc_info=error,
            )
        return None

    def _must_outlast(self, job: EventJob) -> bool:
        """A retry would overtake it, or wait in another slot for its claim."""
        return self._in_order or self._worker.inbox is not None

    def _settle(self, job: EventJob, outcome: Outcome) -> None:
        delivery = job.delivery
        if job.error is not None:
            why = failures.summary_of(job.error), failures.traceback_of(job.error)
            self._failed(job, job.subscriber.retry, job.error, *why)
        elif outcome is NotRun.POISON:
            self._dead_letter(job, REFUSAL)
        elif outcome is not NotRun.UNWANTED:
            if job.copy_key is not None:
                self._copies_handled.record(job.copy_key, b"")
            # Without an id, an event that was acknowledged could be taken for another like it.
            slow = self._session.loop.time() > job.arrived + _SLOW and job.event.id is not None
            if slow or not delivery.live:
                self._finished_late.append((delivery.receiver, identity(delivery.message)))
            self._acknowledger.ack(delivery)

    def _failed(
        self, job: Job, retry: Retry, error: BaseException | None, reason: str, traceback: str = ""
    ) -> None:
        if not job.delivery.live:
            return  # the broker has given it to somebody else
        if (again := retry.verdict(error, attempt_of(job))) is None:
            self._dead_letter(job, reason, traceback)
            return
        if not again.is_regular:
            self._delayer.retry(job, again, lambda why: self._dead_letter(job, f"{reason}; {why}"))
            return
        queue = self._subscription.retry_queue(again.delay)
        if (destination := self._retry_destinations.get(queue.name)) is None:
            destination = self._retry_destinations[queue.name] = queue_destination(queue)
        self._session.counters.retried += 1
        headers = next_attempt(again.attempt)
        # On RabbitMQ 3.10 a new queue takes messages before it knows its TTL. Without an expiry of
        # its own, such a message would stay at the head for good, and hold up all that follow.
        origin, ttl = self._subscription.queue, queue.arguments["x-message-ttl"]
        self._acknowledger.set_aside(job, origin, destination, headers, expiration=ttl)


async def _wait_full(consumer: Consumer) -> None:
    """An event that crosses a cancel would go back to the queue ahead of those in hand."""
    async with at_most(_IN_TRANSIT):
        while consumer.receiver and consumer.receiver.unsettled and consumer.receiver.room:
            await asyncio.sleep(_POLL)


def identity(message: Message) -> object:
    """Others' messages may have no id, or have it in a header, and differ in one property alone."""
    rest = repr(([getattr(message, name) for name in _PROPERTIES], header.users(message.headers)))
    return message.message_id, message.exchange, message.routing_key, hash(message.body), hash(rest)


def _properties(message: Message) -> dict[str, Any]:
    return {
        "exchange": header.text(message.headers, header.EXCHANGE) or message.exchange,
        "routing_key": routing_key_of(message),
        **{name: getattr(message, name) for name in _PROPERTIES},
    }
