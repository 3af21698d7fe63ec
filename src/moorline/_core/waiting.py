"""Waiting for a condition, and for no longer than a limit."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

#: How long one declare, consume or channel opening may take before it is tried afresh.
OPERATION_TIMEOUT = 10.0
#: How long each step of saying goodbye may take.
CLOSE_TIMEOUT = 1.0

_STEP = 0.1


class Condition:
    """As ``asyncio.Condition``, without the lock, so that a callback can ``notify``."""

    def __init__(self) -> None:
        self._event = asyncio.Event()
        self.notify = self._event.set

    async def wait(self) -> None:
        self._event.clear()
        await self._event.wait()

    async def wait_for(self, predicate: Callable[[], object]) -> None:
        while not predicate():
            await self.wait()


@asynccontextmanager
async def at_most(seconds: float | None, *ignored: type[Exception]) -> AsyncIterator[None]:
    """For a best effort: the block ends quietly when its time is up, or at one of those errors."""
    with suppress(TimeoutError, *ignored):
        async with asyncio.timeout(seconds):
            yield


@asynccontextmanager
async def loop_timeout(
    seconds: float, on_held_up: Callable[[float], None] = lambda _: None
) -> AsyncIterator[None]:
    """As ``asyncio.timeout``, but time in which the loop was held up does not count.

    It takes many timers, so it is not for each message.
    """
    loop, steps = asyncio.get_running_loop(), math.ceil(seconds / _STEP)

    timer: asyncio.Handle

    def step(left: int, due: float) -> None:
        nonlocal timer
        if (late := loop.time() - due) > _STEP:
            on_held_up(late)
        if left:
            due = loop.time() + seconds / steps
            timer = loop.call_at(due, step, left - 1, due)
        else:
            timeout.reschedule(due)

    async with asyncio.timeout(None) as timeout:
        timer = loop.call_soon(step, steps, loop.time())
        try:
            yield
        finally:
            timer.cancel()
