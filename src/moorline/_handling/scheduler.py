"""Starts jobs in order of arrival, so many at a time, and one at a time for each key."""

import asyncio
import contextvars
import heapq
import itertools
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Hashable
from functools import partial
from typing import Any, Generic, TypeVar

from moorline._core.keyed import KeyQueues
from moorline._transport.interface import Delivery

log = logging.getLogger("moorline")

_BEHIND_ALL = 2**60  # no count of arrivals gets so far


class Job:
    """A message in hand. If its channel is lost, a redelivered copy can take its place."""

    __slots__ = ("arrived", "delivery", "key", "place", "suspect")

    def __init__(self, delivery: Delivery, key: Hashable = None) -> None:
        self.delivery = delivery
        self.key = key
        self.arrived = 0.0  # at the scheduler, on the loop's clock
        self.place = 0  # in the order of arrival there
        self.suspect = False  # it is to run in isolation

    def __str__(self) -> str:
        return f"message {self.delivery.message.message_id!r}"


J = TypeVar("J", bound=Job)


class Scheduler(Generic[J]):
    def __init__(self, name: str, concurrency: int, run: Callable[[J], Awaitable[None]]) -> None:
        self.running: dict[J, asyncio.Task[None]] = {}
        #: For a job that has been interrupted.
        self.give_back: Callable[[J], None] = _requeue
        self._name = f"moorline job of {name}"
        self._concurrency = concurrency
        self._work = run
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.copy_context()
        self._places = itertools.count()
        self._ready: list[tuple[int, J]] = []  # a heap, by place
        self._behind: KeyQueues[J] = KeyQueues()
        self._held: dict[Any, None] = {}

    def submit(self, job: J, *, yields: bool = False) -> bool:
        """Whether it has a slot at once. If it ``yields``, the other kind goes before it."""
        job.arrived, job.place = self._loop.time(), next(self._places)
        if job.key is not None and not self._behind.enter(job.key, job):
            return False
        if len(self.running) < self._concurrency:
            self._launch(job)
            return True
        heapq.heappush(self._ready, (job.place + _BEHIND_ALL if yields else job.place, job))
        return False

    def start_now(self, job: J) -> None:
        """In the slot of another, which waits for it."""
        job.arrived = self._loop.time()
        self._launch(job)

    def hold(self, job: Job) -> None:
        """If it is running, it keeps its key after its slot, until it is released."""
        if job in self.running:
            self._held[job] = None

    def release(self, job: Any, *, again: bool = False) -> None:
        """With ``again`` it runs once more, before the rest of its key."""
        if job not in self._held:
            return
        if again and job in self.running:  # it is just ending
            self._loop.call_soon(partial(self.release, job, again=True))
            return
        del self._held[job]
        if again:
            heapq.heappush(self._ready, (job.place, job))
        elif job not in self.running:
            self._leave(job)
        self._start()

    def is_full_of(self, chosen: Callable[[J], bool]) -> bool:
        return 0 < self._concurrency <= sum(map(chosen, self.running))

    def stalled_for(self) -> float:
        """With every slot taken, how long ago the job that started last arrived."""
        if not 0 < self._concurrency <= len(self.running):
            return 0
        return self._loop.time() - next(reversed(self.running)).arrived

    def jobs(self) -> list[J]:
        behind = (job for jobs in self._behind.values() for job in jobs)
        return [*self.running, *(job for _, job in self._ready), *behind]

    def pause(self) -> None:
        """Start nothing more."""
        self._concurrency = 0

    def take_waiting(self, chosen: Callable[[J], bool] = lambda _: True) -> list[J]:
        """Remove the chosen jobs that wait for a slot, a key or a release."""
        taken = [job for jobs in self._behind.values() for job in jobs if chosen(job)]
        for key, jobs in self._behind.items() if taken else ():
            self._behind[key] = deque(job for job in jobs if not chosen(job))
        first = [job for _, job in self._ready if chosen(job)]
        self._ready = sorted(each for each in self._ready if not chosen(each[1]))
        for job in list(filter(chosen, self._held)):
            del self._held[job]
            first += [] if job in self.running else [job]
        for job in first:
            self._leave(job)
        self._start()
        return sorted(first + taken, key=lambda job: job.place)

    def _start(self) -> None:
        while self._ready and len(self.running) < self._concurrency:
            self._launch(heapq.heappop(self._ready)[1])

    def _launch(self, job: J) -> None:
        self.running[job] = self._loop.create_task(
            self._run(job), name=self._name, context=self._context.copy()
        )

    def _leave(self, job: J) -> None:
        if job.key is not None and (following := self._behind.leave(job.key)):
            heapq.heappush(self._ready, (following.place, following))

    async def _run(self, job: J) -> None:
        try:
            await self._work(job)
        except asyncio.CancelledError:
            self.give_back(job)
            raise
        except Exception:  # not a handler's: those are caught where the handler is run
            log.exception("%s crashed, so its message goes back to the queue", self._name)
            self.give_back(job)
        finally:
            self._finish(job)

    def _finish(self, job: J) -> None:
        del self.running[job]
        if job.key is not None and job not in self._held:
            self._leave(job)
        if self._ready:
            self._start()


def _requeue(job: Job) -> None:
    job.delivery.receiver.requeue(job.delivery.tag)
