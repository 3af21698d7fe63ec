"""An in-memory broker's clock: it runs with real time, and a test can hold it or move it on.

Its readings are a loop's own plus an offset, so it needs no particular loop. Any thread may use it.
"""

import asyncio
import contextvars
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from weakref import WeakMethod

from moorline._core.clock import Clock, Timer

_Shorten = Callable[[float], None]
_Post = Callable[[asyncio.AbstractEventLoop, Callable[[], None]], None]


class MemoryClock(Clock):
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._offset = 0.0
        self._held: float | None = None
        self._holders = 0
        self._timers: dict[_Timer, float] = {}
        self._followers: list[tuple[asyncio.AbstractEventLoop, WeakMethod[_Shorten]]] = []
        self._waited_for: list[WeakMethod[Callable[[], Iterable[str]]]] = []
        self._stood_by: list[WeakMethod[Callable[[], Iterable[str]]]] = []
        self._timed: list[WeakMethod[Callable[[], Iterable[str]]]] = []

    def monotonic(self, real: float | None = None) -> float:
        """``real`` is the time by the caller's loop."""
        with self._lock:
            if self._held is not None:
                return self._held
            return (time.monotonic() if real is None else real) + self._offset

    def time(self) -> float:
        real = time.monotonic()
        return time.time() + (self.monotonic(real) - real)

    def call_later(self, delay: float, callback: Callable[[], object]) -> Timer:
        """It is due by this clock or in real time, whichever comes first."""
        with self._lock:
            timer = _Timer(self._forget, delay, callback)
            self._timers[timer] = self.monotonic() + delay
        return timer

    def on_skip(self, shorten: _Shorten) -> None:
        with self._lock:
            alive = (each for each in self._followers if each[1]())
            self._followers = [*alive, (asyncio.get_running_loop(), WeakMethod(shorten))]

    def wait_for(self, unfinished: Callable[[], Iterable[str]]) -> None:
        with self._lock:
            self._waited_for = [
                *filter(lambda ref: ref(), self._waited_for),
                WeakMethod(unfinished),
            ]

    def unfinished(self) -> list[str]:
        timed = self.timed_queues() if self._held is None else ()
        return [
            *(work for ref in self._waited_for if (method := ref()) for work in method()),
            *(f"queue {queue!r} waits for its batch_wait or its rate" for queue in timed),
        ]

    def do_not_wait_for(self, queues: Callable[[], Iterable[str]]) -> None:
        with self._lock:
            self._timed = [*filter(lambda ref: ref(), self._timed), WeakMethod(queues)]

    def stand_by_for(self, queues: Callable[[], Iterable[str]]) -> None:
        with self._lock:
            self._stood_by = [*filter(lambda ref: ref(), self._stood_by), WeakMethod(queues)]

    def stood_by(self) -> set[str]:
        return {queue for ref in self._stood_by if (method := ref()) for queue in method()}

    def timed_queues(self) -> Counter[str]:
        """How many consumers of each queue wait only for it to move."""
        return Counter(queue for ref in self._timed if (method := ref()) for queue in method())

    def next_due(self) -> float:
        with self._lock:
            return min(self._timers.values(), default=math.inf)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Meanwhile only ``move_to`` moves it, so the time that handlers take does not add up."""
        with self._lock:
            self._held, self._holders = self.monotonic(), self._holders + 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    self._offset, self._held = self.monotonic() - time.monotonic(), None

    def move_to(self, when: float, post: _Post) -> None:
        """While it is held. ``post`` has a loop run a callback."""
        with self._lock:
            before = self.monotonic()
            self._held = now = max(when, before)
            due = [timer for timer, at in self._timers.items() if at <= now]
            due.sort(key=self._timers.pop)
        for loop, follower in self._followers:
            if (shorten := follower()) is None:
                continue
            if loop is asyncio._get_running_loop():  # or the test's next call would be shortened
                shorten(now - before)
            else:
                post(loop, partial(shorten, now - before))
        for timer in due:
            post(timer.loop, timer.fire)

    def _forget(self, timer: "_Timer") -> None:
        with self._lock, suppress(KeyError):
            del self._timers[timer]


class _Timer:
    def __init__(
        self, forget: Callable[["_Timer"], None], delay: float, callback: Callable[[], object]
    ) -> None:
        self.loop = asyncio.get_running_loop()
        self._forget, self._callback = forget, callback
        self._context = contextvars.copy_context()
        self._real = self.loop.call_later(delay, self.fire)

    def cancel(self) -> None:
        self._real.cancel()
        self._forget(self)

    def fire(self) -> None:
        if not self._real.cancelled():
            self.cancel()
            self._context.run(self._callback)
