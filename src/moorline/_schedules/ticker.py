"""One schedule of a worker: wait for each tick, claim it, and run it through the pipeline."""

import asyncio
import logging
import os
import socket
from collections.abc import Awaitable, Callable, Iterator
from datetime import datetime, timedelta
from functools import partial

from moorline._broker import hooks, supervisor
from moorline._core.waiting import CLOSE_TIMEOUT, at_most
from moorline._errors import ConfigError, MoorlineError
from moorline._handling.context import Context
from moorline._handling.invocation import Invocation
from moorline._handling.once import ClaimSpec
from moorline._handling.pipeline import Outcome, Pipeline, WorkerContext
from moorline._handling.timetable import Schedule
from moorline._schedules.claims import RENEWAL, Claims
from moorline._schedules.due import CATCH_UP, due
from moorline._schedules.wire import Queues, Record
from moorline._transport.interface import Delivery, Message

log = logging.getLogger("moorline")

_TICKS_SHOWN = 5
_POLL = 0.01


class TickJob(Invocation):
    __slots__ = ("tick",)

    def __init__(self, delivery: Delivery, schedule: Schedule, tick: datetime) -> None:
        super().__init__(delivery)
        self.handler, self.tick = schedule.signature, tick


class Ticker(Pipeline[TickJob]):
    def __init__(self, service: str, schedule: Schedule, worker: WorkerContext) -> None:
        signature = schedule.signature
        if signature.required:
            raise ConfigError(
                f"{signature.name} takes {', '.join(sorted(signature.required))}, but a tick has "
                "no payload. Its time is the tick of a moorline.Context"
            )
        self._queues = Queues(service, schedule.name)
        super().__init__(worker, self._queues.claims.name, 1, {signature: schedule.name})
        self.scheduler.give_back = lambda _: None
        self._definition, self._timetable = schedule, schedule.timetable
        self._label = f"{service}.{schedule.name}"
        self._tasks: list[asyncio.Task[None]] = []
        self._claiming = asyncio.Lock()
        self._running: asyncio.Task[None] | None = None
        self._overran_in: int | None = None  # the term, if the last run outlasted its interval
        self._is_stopping = False

    @property
    def trouble(self) -> str | None:
        return super().trouble or (self._claims.trouble if self._tasks else None)

    def start(self) -> None:
        self._claims = Claims(self.session, self._queues)
        self._started = self._loop.time()
        self._spawn(self._keep_ticking)
        self.session.clock.wait_for(self._unfinished_work)

    async def wait_started(self) -> None:
        """Until the schedule has a record, from which its ticks are counted."""
        session, claims = self.session, self._claims
        await session.wait_started(claims.consumer, session.start_timeout)
        async with at_most(2 * CLOSE_TIMEOUT, MoorlineError), session.borrow() as connection:
            while not (claims.record or (await connection.inspect(self._queues.status.name)).ready):
                await asyncio.sleep(_POLL)

    async def stop_claiming(self, timeout: float) -> None:
        """A tick that it has claimed is started. It leads until that ends, so none overlaps it."""
        self._is_stopping = True
        if self._tasks:
            async with at_most(max(timeout, 0)), self._claiming:
                pass
            self._spawn(self._leave)

    async def stop(self) -> None:
        if self._tasks:
            await asyncio.gather(*map(supervisor.stop, self._tasks))
            await self._claims.consumer.close()

    def drop_lost(self) -> None:
        """No tick waits here."""

    hand_back_all = drop_lost

    def _spawn(self, work: Callable[[], Awaitable[None]]) -> None:
        self._tasks.append(self.session.supervisor.start(f"schedule {self._label}", work))

    async def _leave(self) -> None:
        if self._running is not None:
            await asyncio.wait([self._running])
        await supervisor.stop(self._tasks[0])
        await self._claims.consumer.close()

    async def _keep_ticking(self) -> None:
        claims = self._claims
        try:
            await claims.consumer.wait_started()
        except ConfigError:  # which the worker's start raises
            return
        while True:
            claims.yield_if_stalled(must_lead=self._running is not None)
            if await claims.lead():
                term = claims.terms
                async with self._claiming:
                    through = await self._write_record()
                if claims.terms == term:
                    await self._wait_for_tick(self._timetable.after(through))

    async def _write_record(self) -> datetime:
        """It claims the tick that is due, if one may start. Returns how far it reaches."""
        claims, timetable, tick = self._claims, self._timetable, None
        through = self._through(now := claims.now())
        if through > now + CATCH_UP:
            log.warning("%s has run up to %s, by a clock that was ahead", self._label, through)
        if self._running is None and not self._is_stopping:
            tick = due(timetable, through, now, self._overran_in == claims.terms)
        upcoming = [tick or through]
        while len(upcoming) <= _TICKS_SHOWN:
            upcoming.append(timetable.after(upcoming[-1]))
        record = Record(
            rule=timetable.rule,
            through=tick or through,
            last=tick or (claims.record.last if claims.record else None),
            next=upcoming[1:],
            worker=f"{socket.gethostname()}:{os.getpid()}",
            written=now,
        )
        if not await claims.write(record) or tick is None:
            return through
        if tick > (first := timetable.after(through)):
            log.warning("%s skips its ticks from %s, and runs that of %s", self._label, first, tick)
        self._start_run(tick)
        return tick

    def _through(self, now: datetime) -> datetime:
        """Up to when no tick is to run."""
        record = self._claims.record
        if record is None or not self._claims.is_continued:
            return max(now, record.through) if record else now
        if record.rule == self._timetable.rule:
            return record.through
        served = timedelta(seconds=self._loop.time() - self._started)
        return max(record.through, now - served)  # a new rule has missed nothing before that

    async def _wait_for_tick(self, tick: datetime) -> None:
        """And for the end of a run. It returns early when the record is to be renewed."""
        claims, delay = self._claims, (tick - self._claims.now()).total_seconds()
        is_due = delay <= 0

        def fall_due() -> None:
            nonlocal is_due
            is_due = True
            claims.wake()

        timer = self.session.clock.call_later(max(delay, 0), fall_due)
        try:
            await claims.wait(
                lambda: is_due and self._running is None and not self._is_stopping, RENEWAL
            )
        finally:
            timer.cancel()

    def _start_run(self, tick: datetime) -> None:
        """Its delivery stands for no message in hand: nothing may bring a claimed tick back."""
        id, receiver = f"{self._label}@{tick.isoformat()}", self._claims.consumer.receiver
        assert receiver is not None
        delivery = Delivery(Message("", self._queue, b"", id), receiver, 0, 0)
        if hooks.tracer is not None:
            hooks.tracer.received(delivery, self._queues.source, None)
        job = TickJob(delivery, self._definition, tick)
        if self._bind(job):
            self.scheduler.start_now(job)  # also if the worker has begun to stop since the claim
            self._running = self.scheduler.running[job]
            self._running.add_done_callback(partial(self._ended, tick, self._claims.now()))

    def _ended(self, tick: datetime, started: datetime, _: object) -> None:
        overran = self._claims.now() - started > self._timetable.after(tick) - tick
        self._overran_in = self._claims.terms if overran else None
        self._running = None
        self._claims.wake()

    def _unfinished_work(self) -> Iterator[str]:
        if self._loop.is_running() and not self._tasks[0].done():
            if self._running is not None:
                yield f"the schedule {self._label} is running a tick"
            elif not self._claims.is_waiting:
                yield f"the schedule {self._label} is looking for its next tick"

    def _bind(self, job: TickJob) -> bool:
        job.arguments = {}
        job.handler.add_defaults(job.arguments)
        return True

    def _begin(self, job: TickJob) -> bool:
        return True

    def _context(self, job: TickJob) -> Context:
        return self._worker.make_context(
            id=job.message_id,
            kind="tick",
            name=self._definition.name,
            tick=job.tick.astimezone(self._timetable.zone),
            deadline=self._monotonic_deadline(job),
        )

    def _claim_spec(self, job: TickJob) -> ClaimSpec:
        return ClaimSpec(repr((self._queue, job.message_id)), True, lambda: True)

    def _conclude(self, job: TickJob, result: object, error: BaseException | None) -> bytes | None:
        if error is not None:
            log.error("%s failed on tick %s", job.handler.name, job.tick, exc_info=error)
            return None
        return b""

    def _settle(self, job: TickJob, outcome: Outcome) -> None:
        """Its claim has settled it."""

    def _interrupted(self, job: TickJob) -> None:
        log.error("tick %s of %s was cut short, and is not run again", job.tick, self._label)
        self.session.counters.failed += 1

    def _must_outlast(self, job: TickJob) -> bool:
        return False
