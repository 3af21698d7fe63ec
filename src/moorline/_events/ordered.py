"""A subscription whose events run one at a time for each key, in order, across its workers.

One worker at a time has a turn on its queue, or on each of its partitions. An event keeps its
place until it is done with: it waits in that worker for its key, for a retry, and as a suspect. So
the worker reads far ahead, for other keys to pass.
"""

import asyncio
import math
from collections.abc import Callable, Coroutine, Hashable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from moorline import _json
from moorline._broker.queue_spec import QueueSpec
from moorline._core import failures, header
from moorline._core.clock import Timer
from moorline._core.waiting import CLOSE_TIMEOUT
from moorline._errors import NotSent
from moorline._events.partitions import partition_of
from moorline._events.processor import EventJob, EventProcessor, identity
from moorline._events.router import Router, Routing
from moorline._events.subscription import Subscription
from moorline._handling.acknowledger import attempt_of
from moorline._handling.consumer_group import ConsumerGroup
from moorline._handling.lead import Lead
from moorline._handling.pipeline import WorkerContext
from moorline._handling.quarantine import Quarantine
from moorline._handling.retry import Retry
from moorline._handling.scheduler import Job
from moorline._handling.sharing import Sharing
from moorline._handling.spool import Spool
from moorline._handling.turn import Turn
from moorline._handling.turns import Turns
from moorline._transport.interface import Connection, Delivery, Forbidden

#: From each queue. It is the same in every turn, so that each takes all that the last gave back.
READ_AHEAD = 2048
_RATE_AHEAD = 600  # seconds of a rate's worth, which is well within the broker's consumer timeout


class OrderedProcessor(EventProcessor):
    def __init__(
        self, subscription: Subscription, worker: WorkerContext, quarantine: Quarantine
    ) -> None:
        super().__init__(subscription, worker, quarantine)
        self.scheduler.give_back = lambda job: job.delivery.receiver.abandon()
        limits = self._options.limits
        within_rate = (limits.rate or math.inf) * _RATE_AHEAD * (limits.batch or 1)
        self._prefetch = limits.prefetch or max(self._prefetch, int(min(READ_AHEAD, within_rate)))
        self._schedule, self._spool = self._line_up, Spool()
        self._turns: list[Turns] = []
        self._router: Router | None = None
        self._timers: dict[EventJob, Timer] = {}
        self._retries: dict[object, tuple[int, float]] = {}  # attempt and time, for a redelivery
        self._repeating: set[Hashable] = set()  # keys
        self._session.clock.wait_for(self._unfinished)

    @property
    def trouble(self) -> str | None:
        return super().trouble or next(filter(None, (each.trouble for each in self._turns)), None)

    def consume(self, group: ConsumerGroup) -> None:
        subscription, session = self._subscription, self._session
        if sources := subscription.partitions.sources:
            self._router = Router(session, self._acknowledger, self._spool, self._queue, sources)
            self._turns.append(Sharing(session, self, sources, subscription.partitions.members))
        self._turns += (Lead(session, self, *queues) for queues in subscription.led)
        group.starts += (each.wait_started for each in self._turns)

    async def prepare(self, connection: Connection) -> None:
        partitions = self._subscription.partitions
        if not connection.manages or self._subscription.foreign is not None:
            return
        if self._session.tuning.declare:
            await partitions.replace_others(connection)
        elif not partitions.count:
            with suppress(Forbidden):
                await partitions.check_unused(connection)

    def begin(self, source: QueueSpec) -> Turn:
        limits, routes = self._options.limits, self._router and source.queue == self._queue
        turn = Turn(
            self._session,
            source,
            self._prefetch,
            limits.consumer_timeout,
            0 if routes else limits.concurrency * (limits.batch or 1),
            self._spool,
            self._route if routes else self._receive,
        )
        turn.on_closed = self.drop_lost
        return turn

    def hand_back_all(self) -> None:
        for turns in self._turns:
            turns.leave()
        super().hand_back_all()

    def drop_lost(self) -> None:
        for job in self.scheduler.take_waiting(_is_lost):
            self._spool.discard(job.delivery)
            if timer := self._timers.pop(job, None):
                timer.cancel()
        if self._router is not None:
            self._router.drop_closed()

    async def stop(self) -> None:
        await asyncio.gather(super().stop(), *(each.stop() for each in self._turns))
        self._spool.close()

    def busy_since(self, turn: Turn) -> float:
        running = (job.arrived for job in self.scheduler.running if job.turn is turn)
        return min(running, default=math.inf)

    async def wait_settled(self, turn: Turn) -> None:
        routing = self._router.scheduler.running if self._router else {}
        running: dict[Any, asyncio.Task[None]] = {**self.scheduler.running, **routing}
        if tasks := [task for job, task in running.items() if job.turn is turn]:
            await asyncio.wait(tasks)
        await self._acknowledger.wait_idle(CLOSE_TIMEOUT)
        await self._acknowledger.wait_released()

    def _unfinished(self) -> Iterator[str]:
        """The broker cannot tell it from what waits for a retry."""
        routing = self._router.scheduler.running if self._router else ()
        for job in (*self.scheduler.running, *routing):
            yield f"queue {self._queue!r} is handling {job}"
        turns = [turn for each in self._turns for turn in each.held.copy().values()]
        if any(turn.is_waiting or not turn.is_open for turn in turns):
            yield f"queue {self._queue!r} is being handed over"

    def _receive(self, turn: Turn, delivery: Delivery) -> None:
        if (job := self._job_for(delivery, turn)) is not None:
            self._submit(job)

    def _route(self, turn: Turn, delivery: Delivery) -> None:
        assert self._router is not None
        key: Hashable = header.key(delivery.message.headers)
        if self._options.ordered is not True:
            if (job := self._job_for(delivery, turn)) is None or not self._bind(job):
                return
            key = job.key
        try:
            partition = partition_of(key, self._options.partitions)
        except NotSent as error:
            self._dead_letter(Job(delivery), f"malformed: its key has no partition: {error}")
        else:
            self._router.submit(Routing(delivery, key, turn, partition))

    def _bind(self, job: EventJob) -> bool:
        ordered = self._options.ordered
        job.key = header.key(job.delivery.message.headers) if ordered is True else None
        try:
            payload = self._binders[job.handler](job)
            if callable(ordered):
                job.key = _key_from(ordered, payload)
        except _json.Malformed as error:
            self._decline(job, partial(self._malformed, job, error))
            return False
        return True

    def _line_up(self, job: EventJob) -> None:
        if job.key is None and job.delivery.redeliveries and self._adopt(job.delivery):
            return
        if not self.scheduler.submit(job):
            encoded = job.delivery.message.content_encoding  # so it may be far larger in memory
            if self._spool.put(job.delivery) or encoded:
                job.forget_contents()

    def _decline(self, job: EventJob, refuse: Callable[[], None]) -> None:
        """No other worker can be offered it, but one with newer code may get the next turn."""
        if self._options.ordered is True:
            job.key = header.key(job.delivery.message.headers)
        job.refuse = refuse
        self._line_up(job)

    def _start(self, job: EventJob) -> Coroutine[Any, Any, None]:
        return self._divert(job) or super()._start(job)

    def _divert(self, job: EventJob) -> Coroutine[Any, Any, None] | None:
        delivery = job.delivery
        self._spool.take(delivery)
        if delivery.redeliveries:
            if self._retries and (retry := self._retries.pop(identity(delivery.message), None)):
                return self._resume_waiting(job, *retry)
            job.suspect = job.suspect or (job.turn is not None and job.turn.note_start())
        return None if job.refuse is None else self._outlast_deploy(job, job.refuse)

    async def _resume_waiting(self, job: EventJob, attempt: int, due: float) -> None:
        self._postpone(job, attempt, due - self._session.clock.time())

    async def _outlast_deploy(self, job: EventJob, refuse: Callable[[], None]) -> None:
        again = job.subscriber.retry.verdict(None, attempt_of(job))
        if again is not None and await self._worker.presence.count() != 1:
            self._postpone(job, again.attempt, again.delay)
        elif not _is_lost(job):
            refuse()

    def _run_suspect(self, job: EventJob) -> Coroutine[Any, Any, None]:
        return self._run(job)  # it is bound already, for its key

    async def _run(self, job: EventJob) -> None:
        if await self._make_ready(job):
            await super()._run(job)

    async def _make_ready(self, job: EventJob) -> bool:
        if (turn := job.turn) is not None and not (turn.is_certain() or await turn.wait_certain()):
            return False
        if job.is_forgotten:
            try:
                job.event = self._read(job.delivery)
                self._binders[job.handler](job)
            except _json.Malformed as error:
                self._malformed(job, error)
                return False
        return True

    def _is_copy(self, job: EventJob) -> bool:
        """Once a key has gone back to an earlier event, those after it must follow again."""
        delivery = job.delivery
        is_repeat = delivery.redeliveries or delivery.message.header(header.REROUTED)
        if not is_repeat:
            self._repeating.discard(job.key)
        elif job.key in self._repeating:
            return False
        if super()._is_copy(job) or (delivery.redeliveries and self._was_finished(delivery)):
            return True
        if is_repeat and job.key is not None:
            if len(self._repeating) > READ_AHEAD * (self._options.partitions + 1):
                self._repeating.clear()
            self._repeating.add(job.key)
        return False

    def _failed(
        self, job: Job, retry: Retry, error: BaseException | None, reason: str, traceback: str = ""
    ) -> None:
        if not isinstance(job, EventJob) or job.key is None or job.refuse or not job.turn:
            super()._failed(job, retry, error, reason, traceback)
            return
        # One that outlasts its worker takes the count of its attempts along.
        attempt = attempt_of(job) + (job.delivery.redeliveries if job.is_settled else 0)
        if (again := retry.verdict(error, attempt)) is not None:
            self._session.counters.retried += 1
            self._postpone(job, again.attempt, again.delay)
        elif job.delivery.live:
            self.scheduler.hold(job)
            self._dead_letter(job, reason, traceback)

    def _postpone(self, job: EventJob, attempt: int, delay: float) -> None:
        """It keeps its key, and gives up its slot."""
        message, clock = job.delivery.message, self._session.clock
        self._retries[known_as := identity(message)] = attempt, clock.time() + delay
        if len(self._retries) > READ_AHEAD * (self._options.partitions + 1):
            del self._retries[next(iter(self._retries))]
        if _is_lost(job):
            return

        def resume() -> None:
            del self._timers[job]
            self._retries.pop(known_as, None)
            self.scheduler.release(job, again=True)

        message.headers = (message.headers or {}) | {header.ATTEMPT: attempt}
        job.reset()
        self._spool.put(job.delivery)
        self.scheduler.hold(job)
        self._timers[job] = clock.call_later(max(0, delay), resume)

    def _dead_letter(self, job: Job, reason: str, traceback: str = "") -> None:
        """Its key goes on once the broker has the letter, before which a crash brings it back."""
        self.scheduler.hold(job)
        then = partial(_released, partial(self.scheduler.release, job))
        self._acknowledger.dead_letter(job, self._queue, reason, traceback, then)


def _released(release: Callable[[], None], was_moved: bool) -> None:
    if was_moved:
        release()


def _is_lost(job: EventJob) -> bool:
    return not job.delivery.live or (job.turn is not None and not job.turn.is_open)


def _key_from(function: Callable[[Any], Hashable], payload: Any) -> Hashable:
    try:
        hash(key := function(payload))
    except Exception as error:
        raise _json.Malformed(f"it has no usable key: {failures.summary_of(error)}") from None
    return key
