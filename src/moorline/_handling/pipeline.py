"""The one path that runs calls, casts and events, once they are decoded and known to be new::

    bind, schedule, wait for suspects, trace, inbox claim, time limit, chain, settle

The chain is middleware, dependencies and the handler. It is within the claim, so that a copy is
given the outcome that the middleware made, and within the inbox's transaction, so that a dependency
can use that. A subclass says how its kind of message is bound and settled.
"""

import logging
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from msgspec.structs import force_setattr

from moorline._broker import hooks
from moorline._broker.session import Session
from moorline._handling import current
from moorline._handling.acknowledger import Acknowledger
from moorline._handling.chain import Chain, Recovered
from moorline._handling.context import Context
from moorline._handling.invocation import Invocation
from moorline._handling.isolation import Isolation
from moorline._handling.once import ClaimSpec, InboxProtocol, NotRun, Work
from moorline._handling.presence import Presence
from moorline._handling.runner import HandlerRunner, NotStarted
from moorline._handling.scheduler import Scheduler
from moorline._handling.self_calls import Local, SelfCalls
from moorline._handling.signature import Signature
from moorline._threads.pool import Result
from moorline._transport.interface import Trace

log = logging.getLogger("moorline")


@dataclass(frozen=True, slots=True)
class WorkerContext:
    """What a worker's pipelines share."""

    session: Session
    runner: HandlerRunner
    acknowledger: Acknowledger
    isolation: Isolation
    presence: Presence
    inbox: InboxProtocol | None
    make_context: Callable[..., Context]  # from all fields but the bus
    chains: Mapping[Signature, Chain]
    on_stuck: Callable[[], None]
    self_calls: SelfCalls


J = TypeVar("J", bound=Invocation)

#: What a copy of the message is given, or why it did not run. With None, a copy may run.
Outcome = bytes | NotRun | None

#: For a cancelled handler to clean up, before its slot counts as stuck.
_CLEAN_UP = 1.0


class TimeLimit(TimeoutError):
    """How a handler fails when it is cancelled at its time limit."""


class Pipeline(ABC, Generic[J]):
    """``handlers`` has the name by which each is known in traces."""

    serves_calls = False

    def __init__(
        self, worker: WorkerContext, queue: str, concurrency: int, handlers: Mapping[Signature, str]
    ) -> None:
        self.scheduler: Scheduler[J] = Scheduler(queue, concurrency, self._start)
        self._schedule: Callable[[J], object] = self.scheduler.submit
        self._worker, self._queue = worker, queue
        self._names, self._loop = handlers, worker.session.loop
        self._invoker: Pipeline[Any] | None = None  # another that runs its handlers, in batches
        worker.isolation.schedulers.add(self.scheduler)
        worker.session.clock.on_skip(self._shorten_all)

    @property
    def session(self) -> Session:
        return self._worker.session

    @property
    def trouble(self) -> str | None:
        if self._invoker is not None:
            return self._invoker.trouble
        now = self._loop.time()
        if stuck := next((job for job in self.scheduler.running if job.is_stuck), None):
            return f"{stuck.overdue}, and holds up other work of {self._queue!r}"
        if self.scheduler.is_full_of(lambda job: self.deadline_of(job) + _CLEAN_UP <= now):
            return f"every slot of {self._queue!r} has a handler that is past its deadline"
        return None

    def deadline_of(self, job: J) -> float:
        """On the loop's clock."""
        return job.limit

    def request_context_of(self, job: J) -> dict[str, Any]:
        """As its middleware and its handler have left it."""
        return (getattr(job, "context", None) or self._context(job)).request_context

    def route(self, job: J, service: str, queue: str) -> AbstractAsyncContextManager[Local | None]:
        """For a call that its handler makes."""
        return self._worker.self_calls.route(job, service, queue, self.serves_calls)

    @abstractmethod
    def drop_lost(self) -> None:
        """Forget waiting messages that the broker has taken back."""

    @abstractmethod
    def hand_back_all(self) -> None:
        """Give the waiting messages to other workers."""

    def fail_overdue(self) -> None:
        """Before a stop, or one that always hangs would come back for ever with no attempt used."""
        invoker = self._invoker or self
        for job in invoker.scheduler.running:
            invoker._give_up_on(job, is_leaving=True)

    async def stop(self) -> None:
        """End its own tasks, once the worker has been drained."""

    @abstractmethod
    def _bind(self, job: J) -> bool:
        """Set its arguments, or else settle it and return False."""

    @abstractmethod
    def _begin(self, job: J) -> bool:
        """Whether it is still to run, now that it has a slot. If not, it has been settled."""

    @abstractmethod
    def _context(self, job: J) -> Context: ...

    @abstractmethod
    def _claim_spec(self, job: J) -> ClaimSpec: ...

    @abstractmethod
    def _conclude(self, job: J, result: object, error: BaseException | None) -> bytes | None:
        """The outcome of a run. In the inbox's transaction, this is called in its thread."""

    @abstractmethod
    def _settle(self, job: J, outcome: Outcome) -> None:
        """Reply, acknowledge, retry or dead-letter."""

    @abstractmethod
    def _must_outlast(self, job: J) -> bool:
        """Whether its message stays in hand for as long as an overdue handler runs."""

    def _divert(self, job: J) -> Coroutine[Any, Any, None] | None:
        """What to do in its slot, if not to run it. A batch asks this of each of its jobs."""
        return None

    async def _make_ready(self, job: J) -> bool:
        """The last step before a batch begins: False if this job is not to be in it."""
        return hasattr(job, "arguments") or self._bind(job)  # a suspect is not bound yet

    def _is_held_up(self) -> bool:
        """Whether ``_wait`` has more to wait for than suspects."""
        return False

    async def _wait(self, job: J) -> bool:
        """False if it has been settled meanwhile."""
        if not job.suspect:
            await self._worker.isolation.wait()
        return True

    def _interrupted(self, job: J) -> None:
        """It has no outcome, and goes back to its queue."""

    def _shorten_all(self, seconds: float) -> None:
        for job in self.scheduler.jobs():
            self._shorten(job, seconds)

    def _shorten(self, job: J, seconds: float) -> None:
        """A test has skipped so much of its time."""
        job.limit -= seconds
        if (context := getattr(job, "context", None)) and context.deadline is not None:
            force_setattr(context, "deadline", context.deadline - seconds)

    def _submit(self, job: J) -> None:
        if job.suspect or self._bind(job):
            self._schedule(job)

    def _start(self, job: J) -> Coroutine[Any, Any, None]:
        waits = job.suspect or self._worker.isolation.suspects or self._is_held_up()
        return self._run_after_waiting(job) if waits else self._run(job)

    async def _run_after_waiting(self, job: J) -> None:
        worker, run_alone = self._worker, partial(self._run_suspect, job)
        if not await self._wait(job):
            return
        if not job.suspect:
            await self._run(job)
        elif not await worker.isolation.run(worker.session, job.delivery, run_alone):
            self._settle(job, NotRun.POISON)

    async def _run_suspect(self, job: J) -> None:
        if self._bind(job):  # only now, since a type's validator can kill a worker too
            await self._run(job)

    async def _run(self, job: J) -> None:
        if not self._begin(job):
            return
        job.pipeline = self
        current.handled.set(job)
        try:
            if (trace := job.delivery.trace) is None:
                outcome = await self._claim(job)
            else:
                with self._traced(job, trace):
                    outcome = await self._claim(job)
            if not job.is_settled:
                self._settle(job, outcome)
        except BaseException:
            self._interrupted(job)
            raise
        finally:
            job.pipeline = None

    def _traced(self, job: J, trace: Trace) -> AbstractContextManager[object]:
        return trace.processing(self._queue, self._names[job.handler])

    async def _claim(self, job: J) -> Outcome:
        chain = self._worker.chains[job.handler]
        if (inbox := self._worker.inbox) is None:
            result, error = await self._execute(chain, job, None)
            return None if job.is_settled else self._conclude(job, result, error)
        return await inbox.once(
            Work(
                self._claim_spec(job),
                job.handler.name,
                chain.transaction,
                partial(chain.in_transaction, job),
                partial(self._execute, chain, job),
                partial(self._concluded, job),
            )
        )

    def _concluded(self, job: J, result: object, error: BaseException | None) -> bytes | None:
        if isinstance(error, Recovered):
            result, error = error.result, None
        return self._conclude(job, result, error)

    def _execute(
        self, chain: Chain, job: J, transaction: Callable[[], Any] | None
    ) -> Awaitable[Result]:
        handler, runner, timeout = job.handler, self._worker.runner, chain.timeout
        if chain.is_bare:
            call = partial(handler.function, **job.arguments)
            return runner.run(handler.name, call, handler.runs_on_loop)
        step, job.bridge, job.provided = chain.step(), runner.bridge(), {}
        job.limit = math.inf if timeout is None else self._loop.time() + timeout
        if chain.wants_context:
            job.context = self._context(job)
        if transaction is None:
            running = runner.run(handler.name, partial(step.run, job), step.is_async, job.bridge)
        else:
            running = runner.run(handler.name, transaction, handler.runs_on_loop, job.bridge)
        return running if timeout is None else self._within(timeout, job, running)

    async def _within(self, timeout: float, job: J, running: Awaitable[Result]) -> Result:
        exceeded = TimeLimit(f"{job.handler.name} ran past its timeout of {timeout:g} s")

        def interrupt() -> None:
            timers.append(self._loop.call_later(_CLEAN_UP, self._note_stuck, job))
            if self._must_outlast(job) or self._worker.chains[job.handler].transaction:
                timers.append(self._loop.call_later(_CLEAN_UP + timeout, self._note_blocking, job))
            job.overdue = job.bridge.refusal = exceeded
            self._interrupt(job)

        timers = [self.session.clock.call_later(timeout, interrupt)]
        try:
            result, error = await running
        except NotStarted:  # the time was the inbox's
            job.limit, job.overdue = math.inf, None
            raise
        finally:
            for timer in timers:
                timer.cancel()
        if job.overdue and not isinstance(error, TimeLimit | Recovered | None):
            exceeded.__cause__, error = error, exceeded  # whose traceback shows where it was
        if (error is exceeded or job.is_settled) and hooks.tracer is not None:
            hooks.tracer.failed(exceeded)
        return result, error

    def _interrupt(self, job: J) -> None:
        if job.bridge.is_in_thread:
            self._give_up_on(job)
        else:
            self.scheduler.running[job].cancel()

    def _note_stuck(self, job: J) -> None:
        log.error("%s, and keeps its slot until it ends", job.overdue)
        self._give_up_on(job)
        now = self._loop.time()
        if self.scheduler.is_full_of(lambda each: each is job or each.limit + _CLEAN_UP <= now):
            self._worker.on_stuck()

    def _note_blocking(self, job: J) -> None:
        """What waits for its key, its claim or its transaction would wait for ever."""
        job.is_stuck = True
        self._worker.on_stuck()

    def _give_up_on(self, job: J, is_leaving: bool = False) -> None:
        if job.overdue and not job.is_settled and (is_leaving or not self._must_outlast(job)):
            job.is_settled = True
            self._settle(job, self._conclude(job, None, job.overdue))

    def _monotonic_deadline(self, job: J) -> float | None:
        left = self.deadline_of(job) - self._loop.time()
        return time.monotonic() + left if left < math.inf else None
