"""Threads for blocking work."""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from moorline._threads.mailbox import Mailbox

T = TypeVar("T")

Result = tuple[Any, BaseException | None]


class ThreadPool:
    """Grows to the number of functions that run at once.

    The standard pool joins its threads at exit, so one stuck handler would keep the process alive.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._loop = asyncio.get_running_loop()
        self._mailbox = Mailbox(self._loop)
        self._jobs: SimpleQueue[tuple[Callable[[], Any], asyncio.Future[Result]] | None]
        self._jobs = SimpleQueue()
        self._started = 0
        self._idle = 0

    def run(
        self, function: Callable[[], Any], future: asyncio.Future[Result] | None = None
    ) -> asyncio.Future[Result]:
        if self._idle:
            self._idle -= 1
        else:
            name = f"moorline {self._name} {self._started + 1}"
            threading.Thread(target=self._serve, name=name, daemon=True).start()
            self._started += 1
        if future is None:
            future = self._loop.create_future()
        self._jobs.put((partial(contextvars.copy_context().run, function), future))
        return future

    def job_for(
        self, function: Callable[[], Any], future: asyncio.Future[Result]
    ) -> Callable[[], None]:
        """For one of its threads that is busy to run meanwhile."""
        return partial(self._do, partial(contextvars.copy_context().run, function), future, 0)

    async def call(self, function: Callable[..., T], *arguments: Any) -> T:
        result: T
        result, error = await self.run(partial(function, *arguments))
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        for _ in range(self._started):
            self._jobs.put(None)

    def _serve(self) -> None:
        while (job := self._jobs.get()) is not None:
            self._do(*job)
            del job

    def _do(
        self, function: Callable[[], Any], future: asyncio.Future[Result], frees: int = 1
    ) -> None:
        result: Result
        try:
            result = function(), None
        except BaseException as error:
            result = None, error
        self._mailbox.post(self._finished, future, result, frees)

    def _finished(self, future: asyncio.Future[Result], result: Result, frees: int) -> None:
        self._idle += frees
        if not future.done():
            future.set_result(result)
