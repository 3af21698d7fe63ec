"""Virtual time: one thread, a clock that jumps to the next timer, and seeded chance.

While it runs, it replaces the process's clocks, its threads for handlers and its dialling. Run
nothing else in that process meanwhile.
"""

import asyncio
import random
import selectors
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar
from unittest.mock import patch

from moorline._threads.pool import Result, ThreadPool
from moorline.testing._network import Network

T = TypeVar("T")

_EPOCH = 1_800_000_000


def run(play: Callable[[Network], Awaitable[T]], seed: int = 0) -> T:
    async def patched() -> T:
        network, now = Network(), asyncio.get_running_loop().time
        with (
            patch("time.time", lambda: _EPOCH + now()),
            patch("time.time_ns", lambda: round((_EPOCH + now()) * 1e9)),
            patch("moorline._broker.connector.dialler", lambda _: network.dial),
            patch.object(ThreadPool, "run", _run_at_once),
        ):
            return await play(network)

    state = random.getstate()
    random.seed(seed)
    try:
        with asyncio.Runner(loop_factory=_VirtualLoop) as runner:
            return runner.run(patched())
    finally:
        random.setstate(state)


class _Clock(selectors.SelectSelector):
    """Where the loop would wait, the time passes at once."""

    time = 0.0

    def select(self, timeout: float | None = None) -> list[Any]:
        if timeout is None:
            raise RuntimeError("the simulation waits for something that will never happen")
        self.time += timeout
        return []


class _VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self._clock = _Clock()
        super().__init__(self._clock)

    def time(self) -> float:
        return self._clock.time

    def _write_to_self(self) -> None:
        """No other thread has to wake it."""


def _run_at_once(
    threads: ThreadPool, function: Callable[[], Any], future: asyncio.Future[Result] | None = None
) -> asyncio.Future[Result]:
    threads._do(function, future := future or asyncio.get_running_loop().create_future())
    return future
