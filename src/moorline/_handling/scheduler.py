"""Starts jobs in order of arrival, so many at a time, and one at a time for each key."""

import asyncio
import contextvars
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

from moorline._core.keyed import KeyQueues
from moorline._transport.interface import Delivery

log = logging.getLogger("moorline")


class Job:
    """A message in hand. If its channel is lost, a redelivered copy can take its place."""

    __slots__ = ("arrived", "delivery", "key", "suspect")

    def __init__(self, delivery: Delivery, key: Hashable = None) -> None:
        self.delivery = delivery
        self.key = key
        self.arrived = 0.0  # at the scheduler, on the loop's clock
        self.suspect = False  # it is to run in isolation

    def __str__(self) -> str:
        return f"message {self.delivery.message.message_id!r}"


J = TypeVar("J", bound=Job)


class Scheduler(Generic[J]):
    def __init__(self, name: str, concurrency: int, run: Callable[[J], Awaitable[None]]) -> None:
        self.running: dict[J, asyncio.Task[None]] = {}
        self._name = f"moorline job of {name}"
        self._concurrency = concurrency
        self._work = run
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.copy_context()
        self._ready: deque[J] = deque()
        self._behind: KeyQueues[J] = KeyQueues()

    def submit(self, job: J) -> None:
        job.arrived = self._loop.time()
        if job.key is not None and not self._behind.enter(job.key, job):
            return
        if len(self.running) < self._concurrency:
            self._launch(job)
        else:
            self._ready.append(job)

    def start_now(self, job: J) -> None:
        """In the slot of another, which waits for it."""
        job.arrived = self._loop.time()
        self._launch(job)

    def is_full_of(self, chosen: Callable[[J], bool]) -> bool:
        return 0 < self._concurrency <= sum(map(chosen, self.running))

    def jobs(self) -> list[J]:
        return [*self.running, *self._waiting()]

    def pause(self) -> None:
        """Start nothing more."""
        self._concurrency = 0

    def take_waiting(self, chosen: Callable[[J], bool] = lambda _: True) -> list[J]:
        """Remove the chosen jobs that have not started. Those of one key stay in order."""
        waiting = self._waiting()
        self._ready.clear()
        self._behind = KeyQueues({j.key: deque() for j in self.running if j.key is not None})
        taken = []
        for job in waiting:
            if chosen(job):
                taken.append(job)
            else:
                self.submit(job)
        return taken

    def _waiting(self) -> list[J]:
        return [*self._ready, *(job for jobs in self._behind.values() for job in jobs)]

    def _start(self) -> None:
        while self._ready and len(self.running) < self._concurrency:
            self._launch(self._ready.popleft())

    def _launch(self, job: J) -> None:
        self.running[job] = self._loop.create_task(
            self._run(job), name=self._name, context=self._context.copy()
        )

    async def _run(self, job: J) -> None:
        try:
            await self._work(job)
        except asyncio.CancelledError:
            job.delivery.receiver.requeue(job.delivery.tag)
            raise
        except Exception:  # not a handler's: those are caught where the handler is run
            log.exception("%s crashed, so its message goes back to the queue", self._name)
            job.delivery.receiver.requeue(job.delivery.tag)
        finally:
            del self.running[job]
            if job.key is not None and (following := self._behind.leave(job.key)):
                self._ready.append(following)
            if self._ready:
                self._start()
