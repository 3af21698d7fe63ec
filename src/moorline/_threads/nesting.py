"""Plain and async functions that call each other, each where it belongs.

All the plain ones of one chain of calls run in one thread: while that waits for an async function,
it runs what this calls in turn. So a connection that one opens can be used by those within it.
"""

import asyncio
import contextvars
import operator
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any, Generic, Protocol, TypeVar

from moorline._threads.pool import Result, ThreadPool


class Bridge:
    """Between the loop and the thread of one chain."""

    __slots__ = (
        "_inner",
        "_is_forced",
        "_jobs",
        "_loop",
        "_pool",
        "_wrap",
        "is_in_thread",
        "refusal",
    )

    def __init__(
        self,
        pool: ThreadPool,
        is_forced: Callable[[], bool],
        wrap: Callable[[Callable[[], Any]], Any] = operator.call,
    ) -> None:
        """Unless ``is_forced``, a cancellation waits for the thread, which nothing can stop.

        ``wrap`` calls the outermost plain function.
        """
        self.is_in_thread = False
        self.refusal: BaseException | None = None  # raised in place of any further async function
        self._pool, self._is_forced, self._wrap = pool, is_forced, wrap
        self._loop = asyncio.get_running_loop()
        self._jobs: SimpleQueue[Callable[[], None] | Result] | None = None  # while its thread waits
        self._inner: asyncio.Task[Any] | None = None

    async def in_thread(self, function: Callable[[], Any]) -> Any:
        future = _Patient()
        future.may_cancel = partial(self._may_cancel, self._inner)
        self.is_in_thread = True
        if self._jobs is None:
            self._pool.run(partial(self._wrap, function), future)
        else:
            self._jobs.put(self._pool.job_for(function, future))
        try:
            return _returned(await future)
        finally:
            self.is_in_thread = False

    def on_loop(self, function: Callable[[], Awaitable[Any]]) -> Any:
        """From its thread."""
        if self.refusal is not None:
            raise self.refusal
        outer, jobs = self._jobs, SimpleQueue[Callable[[], None] | Result]()
        self._jobs = jobs
        self._loop.call_soon_threadsafe(self._start, function, jobs)  # in this thread's context
        while callable(item := jobs.get()):
            item()
        self._jobs = outer
        return _returned(item)

    def _start(
        self, function: Callable[[], Awaitable[Any]], jobs: SimpleQueue[Callable[[], None] | Result]
    ) -> None:
        async def run() -> Result:
            try:
                return await function(), None
            except BaseException as error:  # the thread raises it again, a cancellation too
                return None, error

        def finished(task: asyncio.Task[Result]) -> None:
            self._inner, self.is_in_thread = outer, True
            jobs.put((None, asyncio.CancelledError()) if task.cancelled() else task.result())

        outer, self.is_in_thread = self._inner, False
        self._inner = self._loop.create_task(run(), context=contextvars.copy_context())
        self._inner.add_done_callback(finished)

    def _may_cancel(self, outer: asyncio.Task[Any] | None) -> bool:
        """A task that awaits the thread is being cancelled. One that the thread awaits can be."""
        if self._inner is not None and self._inner is not outer:
            self._inner.cancel()
        return self._is_forced()


class _Patient(asyncio.Future[Result]):
    """If it declines a cancellation, the task that awaits it is cancelled once it is done."""

    may_cancel: Callable[[], bool]

    def cancel(self, msg: Any = None) -> bool:
        return self.may_cancel() and super().cancel(msg)


def _returned(outcome: Result) -> Any:
    result, error = outcome
    if error is not None:
        raise error
    return result


class Bridged(Protocol):
    @property
    def bridge(self) -> Bridge: ...


C = TypeVar("C", bound=Bridged)


@dataclass(frozen=True, slots=True)
class Step(Generic[C]):
    """The rest of a chain. ``run`` takes one call's state."""

    run: Callable[[C], Any]
    is_async: bool

    def called_from(self, is_async: bool) -> Callable[[C], Any]:
        """As a function of that kind."""
        if is_async == self.is_async:
            return self.run
        run = self.run
        if is_async:
            return lambda call: call.bridge.in_thread(partial(run, call))
        return lambda call: call.bridge.on_loop(partial(run, call))

    def within(self, stage: Callable[[Callable[[C], Any], C], Any], is_async: bool) -> "Step[C]":
        """``stage`` takes the rest, and the call."""
        return Step(partial(stage, self.called_from(is_async)), is_async)
