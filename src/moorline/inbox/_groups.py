"""Group commit: one statement for the claims, or the records, of all messages that are ready.

Nothing waits for company. A group is those that arrive in one turn of the loop, or while no
connection is free. It only ever saves work: whatever it has not done, its member does alone, and so
meets its own conflict or error.
"""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Generic, TypeVar

from moorline._broker import supervisor
from moorline._errors import MoorlineError

T = TypeVar("T")

_LARGEST = 256


class GroupCommit(Generic[T]):
    """``commit`` says of each member whether it is done."""

    def __init__(
        self,
        connections: asyncio.Semaphore,
        commit: Callable[[list[T]], Awaitable[Sequence[bool]]],
    ) -> None:
        self._connections = connections
        self._commit = commit
        self._loop = asyncio.get_running_loop()
        self._open: dict[asyncio.Future[bool], T] | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    def join(self, member: T) -> Awaitable[bool]:
        """True once it is committed. After False, it may or may not have been."""
        if self._open is None or len(self._open) >= _LARGEST:
            self._open = {}
            task = self._loop.create_task(
                self._run(self._open), name="moorline inbox group", context=contextvars.Context()
            )
            self._tasks.add(task)
            task.add_done_callback(partial(self._end, self._open))
        self._open[answer := self._loop.create_future()] = member
        return answer

    async def stop(self) -> None:
        for task in list(self._tasks):
            await supervisor.stop(task)

    async def _run(self, group: dict[asyncio.Future[bool], T]) -> None:
        async with self._connections:
            self._close(group)
            if waiting := [answer for answer in group if not answer.done()]:
                with suppress(MoorlineError):
                    results = await self._commit([group[answer] for answer in waiting])
                    for answer, is_done in zip(waiting, results, strict=True):
                        if not answer.done():
                            answer.set_result(is_done)

    def _end(self, group: dict[asyncio.Future[bool], T], task: asyncio.Task[None]) -> None:
        """Not a ``finally``, which a task that is cancelled before its start never reaches."""
        self._tasks.remove(task)
        self._close(group)
        for answer in group:
            if not answer.done():
                answer.set_result(False)

    def _close(self, group: dict[asyncio.Future[bool], T]) -> None:
        if self._open is group:
            self._open = None
