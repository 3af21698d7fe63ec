"""The one path that runs calls, casts and events, once they are decoded and known to be new::

    bind, schedule, wait for suspects, [ trace, context, inbox claim, handler ], settle

The stages in brackets are composed for each handler at ``serve()``, leaving out those that it does
not need. A subclass says how its kind of message is bound and settled.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from moorline._broker import hooks
from moorline._broker.session import Session
from moorline._handling.acknowledger import Acknowledger
from moorline._handling.context import Context
from moorline._handling.isolation import Isolation
from moorline._handling.once import ClaimSpec, InboxProtocol, NotRun, Work
from moorline._handling.presence import Presence
from moorline._handling.runner import HandlerRunner
from moorline._handling.scheduler import Job, Scheduler
from moorline._handling.signature import Signature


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


class Invocation(Job):
    __slots__ = ("arguments", "handler")

    arguments: dict[str, Any]
    handler: Signature


J = TypeVar("J", bound=Invocation)

#: What a copy of the message is given, or why it did not run. With None, a copy may run.
Outcome = bytes | NotRun | None
#: The rest of the stages. A stage takes that and the invocation, and calls it at most once.
Next = Callable[[J], Awaitable[Outcome]]


class Pipeline(ABC, Generic[J]):
    """``handlers`` has the name by which each is known in traces."""

    def __init__(
        self, worker: WorkerContext, queue: str, concurrency: int, handlers: Mapping[Signature, str]
    ) -> None:
        self.scheduler: Scheduler[J] = Scheduler(queue, concurrency, self._start)
        self._worker, self._queue = worker, queue
        self._chains = {each: self._compose(each, name) for each, name in handlers.items()}
        worker.isolation.schedulers.add(self.scheduler)

    @abstractmethod
    def drop_lost(self) -> None:
        """Forget waiting messages that the broker has taken back."""

    @abstractmethod
    def hand_back_all(self) -> None:
        """Give the waiting messages to other workers."""

    async def stop(self) -> None:
        """End its own tasks, just before the worker is drained."""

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

    def _submit(self, job: J) -> None:
        if job.suspect or self._bind(job):
            self.scheduler.submit(job)

    def _start(self, job: J) -> Awaitable[None]:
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
        if self._begin(job):
            try:
                self._settle(job, await self._chains[job.handler](job))
            except BaseException:
                self._interrupted(job)
                raise

    def _compose(self, handler: Signature, name: str) -> Next[J]:
        chain: Next[J] = self._call_handler
        if self._worker.inbox is not None:
            chain = partial(self._claim, self._worker.inbox, chain)
        if handler.context_parameter is not None:
            chain = partial(self._provide_context, handler.context_parameter, chain)
        return partial(self._trace, name, chain)

    def _trace(self, name: str, next: Next[J], job: J) -> Awaitable[Outcome]:
        """Tracing can be switched on at any time."""
        return next(job) if hooks.tracer is None else self._in_span(hooks.tracer, name, next, job)

    async def _in_span(self, tracer: hooks.Tracer, name: str, next: Next[J], job: J) -> Outcome:
        with tracer.processing(job.delivery.message, self._queue, name):
            return await next(job)

    def _provide_context(self, parameter: str, next: Next[J], job: J) -> Awaitable[Outcome]:
        job.arguments[parameter] = self._context(job)
        return next(job)

    def _claim(self, inbox: InboxProtocol, next: Next[J], job: J) -> Awaitable[Outcome]:
        run, conclude = partial(next, job), partial(self._conclude, job)
        return inbox.once(Work(self._claim_spec(job), job.handler, job.arguments, run, conclude))

    async def _call_handler(self, job: J) -> Outcome:
        call = partial(job.handler.function, **job.arguments)
        result, error = await self._worker.runner.run(job.handler, call)
        return self._conclude(job, result, error)
