"""The owner of long-lived tasks."""

import asyncio
import contextvars
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any

from moorline._broker.backoff import LONGEST, Backoff
from moorline._core import fork

log = logging.getLogger("moorline")

_CRASH_LOOP = 3  # so many crashes in a row,
_SOON = 1.0  # each so soon after its start


class Supervisor:
    """Restarts a task that crashes. One that returns, or is stopped, stays ended."""

    def __init__(self) -> None:
        fork.check()  # a session starts here, and goes on to draw random numbers
        self._tasks: dict[asyncio.Task[None], None] = {}
        self._crashing: dict[str, float] = {}  # by name, until when it counts

    @property
    def problems(self) -> list[str]:
        crashing = (name for name, until in self._crashing.items() if time.monotonic() < until)
        return [f"{name} keeps crashing: see the log" for name in crashing]

    def start(self, name: str, work: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
        # Tasks start on first use, and must not hold on to the context of that one request.
        task = asyncio.get_running_loop().create_task(
            self._keep(name, work), name=f"moorline {name}", context=contextvars.Context()
        )
        self._tasks[task] = None
        task.add_done_callback(self._tasks.pop)
        return task

    async def stop(self) -> None:
        """End the tasks in reverse order of their start, each before the next."""
        while running := [task for task in self._tasks if not task.done()]:
            await stop(running[-1])

    async def _keep(self, name: str, work: Callable[[], Awaitable[None]]) -> None:
        backoff, now = Backoff(), asyncio.get_running_loop().time
        crashes = 0
        while True:
            started = now()
            try:
                await work()
                return
            except (Exception, asyncio.CancelledError) as error:
                task = asyncio.current_task()
                # A cancellation that nobody asked of this task came from something that it awaited.
                if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
                    raise
                log.exception("%s crashed, and is being restarted", name)
            crashes = crashes + 1 if now() - started <= _SOON else 1
            if crashes >= _CRASH_LOOP:
                self._crashing[name] = time.monotonic() + LONGEST + _SOON  # the next is due by then
            await backoff.wait(now() - started)


async def stop(task: asyncio.Task[Any]) -> None:
    task.cancel()
    await asyncio.wait([task])


async def join(task: asyncio.Task[Any]) -> None:
    """Wait for a task's end. Cancelling this cancels the task, and still waits."""
    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:
        await stop(task)
        raise
