"""Runs a handler once for many events.

Each event stays a job of its own pipeline, which binds and settles it. A batch is one invocation of
a second pipeline, and so has one claim, one time limit and one chain. When it fails, its halves go
back to the head of the scheduler's queue, until an event fails alone. Only that is a failure.
"""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from moorline._core import failures
from moorline._handling.chain import Recovered
from moorline._handling.context import Context
from moorline._handling.invocation import Invocation
from moorline._handling.limits import ConsumerLimits
from moorline._handling.once import BatchSpec, ClaimSpec, NotRun
from moorline._handling.pacing import PacedScheduler
from moorline._handling.pipeline import Outcome, Pipeline
from moorline._handling.retry import RetryLater
from moorline._transport.interface import Trace

log = logging.getLogger("moorline")


def pace(events: Pipeline[Any], limits: ConsumerLimits) -> None:
    """Give a new pipeline the scheduler for its batches or its rate."""
    if limits.batch is None:
        run, clock = events._start, events.session.clock
        events.scheduler = PacedScheduler(
            events._queue, limits.concurrency, run, clock, limits.rate
        )
        events._worker.isolation.schedulers.add(events.scheduler)
    else:
        events._invoker = batches = BatchPipeline(events, limits)
        events.scheduler = batches.intake
    events._schedule = events.scheduler.submit


class Batch(Invocation):
    __slots__ = ("again", "error", "found", "jobs", "members")

    def __init__(self, jobs: list[Invocation]) -> None:
        super().__init__(jobs[0].delivery)
        self.handler = jobs[0].handler
        self.jobs = jobs
        self.has_failed = False
        self.members = jobs  # those that the handler is given
        self.found: Sequence[Outcome] = ()  # by the inbox, for each job
        self.again: list[list[Invocation]] = []  # the batches to run in its place
        self.error: BaseException | None = None

    @property
    def message_id(self) -> str | None:
        return self.members[0].message_id if len(self.members) == 1 else None


class BatchScheduler(PacedScheduler[Any]):
    """It has one job of a key at a time, like any other, so a split cannot reorder a key."""

    def __init__(self, pipeline: "BatchPipeline", name: str, limits: ConsumerLimits) -> None:
        self._size, self._wait = limits.batch or 1, limits.batch_wait
        self._slots = limits.concurrency
        self._batches = pipeline.scheduler.running
        clock = pipeline.session.clock
        super().__init__(name, self._slots * self._size, pipeline.run, clock, limits.rate)

    def leave_out(self, job: Invocation) -> None:
        job.group = job.overdue = None
        self._finish(job)

    def _has_room(self) -> bool:
        return self._concurrency > 0 and len(self._batches) < self._slots

    def _delay(self) -> float:
        """Time spent behind its key counts, or a backlog of one key would wait for each event."""
        (_, oldest), (_, last) = self._ready[0], self._ready[-1]
        if len(self._ready) >= self._size or _group_of(oldest) or _group_of(last):
            return 0
        return float(oldest.arrived + self._wait - self._loop.time())

    def _launch_next(self) -> tuple[Invocation, asyncio.Task[None]]:
        batch = Batch(self._take())
        self._batches[batch] = task = self._loop.create_task(
            self._run_batch(batch), name=self._name, context=self._context.copy()
        )
        self.running.update(dict.fromkeys(batch.jobs, task))
        return batch, task

    def _take(self) -> list[Invocation]:
        """A foreign queue may have several handlers. With one slot, none passes another."""
        ready, jobs, passed = self._ready, list[Invocation](), list[Invocation]()
        group, handler = _group_of(ready[0][1]), ready[0][1].handler
        while ready and len(jobs) < self._size and _group_of(ready[0][1]) is group:
            if ready[0][1].handler is handler:
                jobs.append(self._pop())
            elif self._slots > 1:
                passed.append(self._pop())
            else:
                break
        for job in passed:
            self._push(job)
        return jobs

    async def _run_batch(self, batch: Batch) -> None:
        try:
            await self._work(batch)
        except (asyncio.CancelledError, Exception) as error:
            for job in () if batch.is_settled else batch.jobs:
                self.give_back(job)
            if isinstance(error, asyncio.CancelledError):
                raise
            log.exception("%s crashed, so its messages go back to the queue", self._name)
        finally:
            del self._batches[batch]
            for jobs in batch.again:
                self._put_back(jobs)
            for job in batch.jobs:
                if job in self.running:
                    self.leave_out(job)
            self._start()

    def _put_back(self, jobs: list[Invocation]) -> None:
        """They keep their keys and their places."""
        group = object()
        for job in jobs:
            del self.running[job]
            job.group, job.overdue = group, None
            self._push(job)


def _group_of(job: Invocation) -> object:
    """A suspect, or an event in quarantine, may kill the worker, and must take no other along."""
    return job if job.suspect or job.quarantined else job.group


class BatchPipeline(Pipeline[Batch]):
    """Its own scheduler only lists the batches that run. ``intake`` starts them."""

    def __init__(self, events: Pipeline[Any], limits: ConsumerLimits) -> None:
        super().__init__(events._worker, events._queue, limits.concurrency, events._names)
        self._events = events
        self.intake = BatchScheduler(self, events._queue, limits)

    async def run(self, batch: Batch) -> None:
        for job in batch.jobs.copy():
            if job.group is None and (instead := self._events._divert(job)) is not None:
                await instead
                self._leave_out(batch, job)
        if suspects := [job for job in batch.jobs if job.suspect]:
            if len(batch.jobs) > 1:  # it became one only as it started
                others = [job for job in batch.jobs if not job.suspect]
                batch.again += *([job] for job in suspects), others
                return
            batch.suspect, batch.delivery = True, suspects[0].delivery
        await self._start(batch)

    def _leave_out(self, batch: Batch, job: Invocation) -> None:
        batch.jobs.remove(job)
        self.intake.leave_out(job)

    def drop_lost(self) -> None:
        """No batch waits: its events do."""

    def hand_back_all(self) -> None:
        """No batch waits: its events do."""

    def _bind(self, job: Batch) -> bool:
        return True

    async def _run(self, job: Batch) -> None:
        for each in job.jobs.copy():
            if not await self._events._make_ready(each):
                self._leave_out(job, each)
        await super()._run(job)

    def _begin(self, job: Batch) -> bool:
        for each in job.jobs.copy():
            if not self._events._begin(each):
                self._leave_out(job, each)
        self._give(job, job.jobs)
        return bool(job.jobs)

    def _give(self, batch: Batch, members: list[Invocation]) -> None:
        parameter = next(iter(batch.handler.converters))
        batch.members = members
        batch.arguments = {parameter: [each.arguments[parameter] for each in members]}

    def _traced(self, job: Batch, trace: Trace) -> AbstractContextManager[object]:
        traces = [each.delivery.trace for each in job.jobs if each.delivery.trace]
        return trace.processing_batch(traces, self._queue, self._names[job.handler])

    def _context(self, job: Batch) -> Context:
        for each in job.members:
            each.limit = job.limit
        events = tuple(map(self._events._context, job.members))
        return self._worker.make_context(
            id=None,
            name=events[0].name,
            attempt=max(each.attempt for each in events),
            redelivered=any(each.redelivered for each in events),
            deadline=self._monotonic_deadline(job),
            batch=events,
        )

    def _claim_spec(self, job: Batch) -> ClaimSpec:
        specs = [self._events._claim_spec(each) for each in job.jobs]
        batch = BatchSpec([each.id for each in specs], partial(self._claimed, job))
        return ClaimSpec(None, True, lambda: all(each.wanted() for each in specs), batch=batch)

    def _claimed(self, batch: Batch, found: Sequence[Outcome]) -> None:
        """In the inbox's transaction this is called after the context was made, in its thread."""
        batch.found = found
        members = [each for each, other in zip(batch.jobs, found, strict=True) if other is None]
        if members and members != batch.members:
            self._give(batch, members)
            if hasattr(batch, "context"):
                batch.context = self._context(batch)

    def _conclude(self, job: Batch, result: object, error: BaseException | None) -> bytes | None:
        """A middleware that swallows one event's failure must not drop the others with it."""
        job.error = None if isinstance(error, Recovered) and len(job.members) == 1 else error
        return b"" if job.error is None else None

    _concluded = _conclude

    def _must_outlast(self, job: Batch) -> bool:
        """Its halves would get stuck beside it, and leave no slot."""
        return len(job.jobs) > 1 or self._events._must_outlast(job.jobs[0])

    def _interrupt(self, job: Batch) -> None:
        for each in job.jobs:
            each.overdue = job.overdue  # so that a stop does not wait for it
        super()._interrupt(job)

    def _settle(self, job: Batch, outcome: Outcome) -> None:
        events, error = self._events, job.error
        if outcome is NotRun.POISON:
            events._settle(job.jobs[0], outcome)
            return
        if outcome is NotRun.UNWANTED:  # the next run leaves out those that are lost
            job.again.append(job.jobs)
            return
        ran, busy = [], []
        for each, found in zip(job.jobs, job.found or [None] * len(job.jobs), strict=True):
            if found is None:
                ran.append(each)
            elif found is NotRun.BUSY:
                busy.append(each)
            else:
                self.session.counters.duplicates += 1
                events._settle(each, found)
        if error is not None and len(ran) > 1 and not isinstance(error, RetryLater):
            log.log(
                logging.DEBUG if ran[0].group else logging.WARNING,
                "%s failed on a batch of %d, which is split: %s",
                *(job.handler.name, len(ran), failures.summary_of(error)),
            )
            job.again += ran[: len(ran) // 2], ran[len(ran) // 2 :]
        else:
            for each in ran:
                each.is_settled = job.is_settled
                events._settle(each, events._conclude(each, None, error))
        job.again.append(busy)
