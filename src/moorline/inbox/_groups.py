"""Group commit: one statement for the claims, or the records, of all messages that are ready.

Nothing waits for company. A group is those that arrive in one turn of the loop, or while no
connection is free. It only ever saves work: whatever it has not done, its member does alone, and so
meets its own conflict or error.
"""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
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
            task.add_done_callback(self._tasks.remove)
        self._open[answer := self._loop.create_future()] = member
        return answer

    async def stop(self) -> None:
        for task in list(self._tasks):
            await supervisor.stop(task)

    async def _run(self, group: dict[asyncio.Future[bool], T]) -> None:
        done: dict[asyncio.Future[bool], bool] = {}
        try:
            async with self._connections:
                if self._open is group:
                    self._open = None
                if waiting := [answer for answer in group if not answer.cancelled()]:
                    with suppress(MoorlineError):
                        results = await self._commit([group[answer] for answer in waiting])
                        done = dict(zip(waiting, results, strict=True))
        finally:
            for answer in group:
                if not answer.cancelled():
                    answer.set_result(done.get(answer, False))
