"""Blocking calls that may never return, such as to a resolver."""

import _thread
import asyncio
import math
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_MANY = 8
_RARELY = 30.0  # how often to try while so many hang: they may do so for ever


class Detached:
    """Runs each call in a daemon thread, and starts few more once many of them hang.

    The loop's default executor will not do: the application can fill it or shut it down, and
    ``asyncio.run`` and the interpreter's exit both wait for its threads.
    """

    def __init__(self) -> None:
        self._running: set[Future[Any]] = set()
        self._started_at = -math.inf

    async def call(self, function: Callable[[], T]) -> T:
        """Cancelling leaves the thread to itself."""
        now = asyncio.get_running_loop().time
        while len(self._running) >= _MANY and now() < self._started_at + _RARELY:
            await asyncio.sleep(0.1)
        self._started_at = now()
        outcome: Future[T] = Future()
        outcome.set_running_or_notify_cancel()

        def run() -> None:
            try:
                outcome.set_result(function())
            except BaseException as error:
                outcome.set_exception(error)

        _thread.start_new_thread(run, ())  # Thread.start() would wait, and so block eventlet's hub
        self._running.add(outcome)
        outcome.add_done_callback(self._running.discard)
        return await asyncio.wrap_future(outcome)
