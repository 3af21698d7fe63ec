"""The time as a bus's features see it. Only an in-memory broker has a clock that is not real."""

import asyncio
import time
from collections.abc import Callable, Iterable
from typing import Protocol


class Timer(Protocol):
    def cancel(self) -> None: ...


class Clock:
    def time(self) -> float:
        """Seconds since 1970."""
        return time.time()

    def call_later(self, delay: float, callback: Callable[[], object]) -> Timer:
        """On the running loop."""
        return asyncio.get_running_loop().call_later(delay, callback)

    def on_skip(self, shorten: Callable[[float], None]) -> None:
        """This method, which is held weakly, is told on the running loop of seconds that a test
        has skipped. So deadlines stay on the loop's clock, and cost nothing more to read.
        """

    def wait_for(self, unfinished: Callable[[], Iterable[str]]) -> None:
        """A test's clock does not advance while this method, which is held weakly, names work."""

    def do_not_wait_for(self, queues: Callable[[], Iterable[str]]) -> None:
        """This method, held weakly, names queues whose messages wait for a timer. A test's clock
        advances all the same.
        """

    def stand_by_for(self, queues: Callable[[], Iterable[str]]) -> None:
        """This method, held weakly, names queues that will get a consumer if they have none."""
