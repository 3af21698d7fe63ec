"""A timeout that does not blame the other side for a pause of this process."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

_STEP = 0.1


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
