"""A scheduler whose jobs wait for a time as well as for a slot.

Until then they have not started, so a stop hands them back and a lost channel drops them.
"""

import asyncio
import heapq
import math
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from typing import TypeVar

from moorline._core.clock import Clock, Timer
from moorline._handling.invocation import Invocation
from moorline._handling.rate import RateLimit
from moorline._handling.scheduler import Scheduler

J = TypeVar("J", bound=Invocation)


class PacedScheduler(Scheduler[J]):
    _size = 1  # how many jobs start together

    def __init__(
        self,
        name: str,
        concurrency: int,
        run: Callable[[J], Awaitable[None]],
        clock: Clock,
        rate: float | None,
    ) -> None:
        super().__init__(name, concurrency, run)
        self._clock = clock
        self._limit = None if rate is None else RateLimit(rate)
        self._skipped = 0.0  # by a test
        self._timer: Timer | None = None
        self._will_dispatch = False
        clock.on_skip(self._skip)
        clock.wait_for(self._unfinished)
        clock.do_not_wait_for(self._timed_queues)

    def submit(self, job: J, *, yields: bool = False) -> bool:
        return super().submit(job, yields=yields) and len(self._ready) <= self._size

    def pause(self) -> None:
        super().pause()
        self._start()  # which ends the timer

    def _launch(self, job: J) -> None:
        self._push(job)
        self._start()

    def _push(self, job: J) -> None:
        heapq.heappush(self._ready, (job.place, job))

    def _pop(self) -> J:
        return heapq.heappop(self._ready)[1]

    def _start(self) -> None:
        """Once for a turn of the loop, so that jobs which become ready together are seen so."""
        if not self._will_dispatch:
            self._will_dispatch = True
            self._loop.call_soon(self._dispatch)

    def _dispatch(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._will_dispatch = None, False
        while self._ready and self._has_room():
            limited = self._limit.delay(self._now()) if self._limit else 0
            if (delay := max(limited, self._delay())) > 0:
                if delay < math.inf:
                    self._timer = self._clock.call_later(delay, self._start)
                return
            started, task = self._launch_next()
            if self._limit is not None:
                self._permit(self._limit, started, task)

    def _has_room(self) -> bool:
        return len(self.running) < self._concurrency

    def _delay(self) -> float:
        """Until the first ready job is due, whatever the rate."""
        return 0

    def _launch_next(self) -> tuple[Invocation, asyncio.Task[None]]:
        super()._launch(job := self._pop())
        return job, self.running[job]

    def _permit(self, limit: RateLimit, job: Invocation, task: asyncio.Task[None]) -> None:
        is_held = True

        def release(used: bool) -> None:
            nonlocal is_held
            if is_held:
                is_held = False
                limit.release(self._now(), used=used)
                self._start()

        def on_start() -> None:
            with suppress(RuntimeError):  # the loop has been closed
                self._loop.call_soon_threadsafe(release, True)

        limit.acquire(self._now())
        job.on_start = on_start
        task.add_done_callback(lambda _: release(False))

    def _now(self) -> float:
        return self._loop.time() + self._skipped

    def _skip(self, seconds: float) -> None:
        self._skipped += seconds
        for job in self.jobs():
            job.arrived -= seconds

    def _unfinished(self) -> Iterator[str]:
        if self._will_dispatch:
            yield f"a {self._name} is about to start"

    def _timed_queues(self) -> set[str]:
        if self._timer is None or self._will_dispatch or self.running:
            return set()
        return {job.delivery.receiver.address for _, job in self._ready.copy()}
