"""Keeps a service that calls itself from deadlock.

Such a call needs a slot, and its caller holds one. So at most half of a worker's slots wait for
calls that go through the broker. Any other call stays in the worker, and runs in its caller's slot.
"""

import asyncio
import weakref
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from moorline._errors import NotSent
from moorline._transport.interface import Deliver, Delivery, Fault, Message

MAX_DEPTH = 32

Local = Callable[[Message], None]


class LocalReceiver:
    """Stands for the queue that a call has not been through, so there is nothing to settle."""

    def __init__(self, address: str, depth: int) -> None:
        self.address, self.depth = address, depth
        self.closed: asyncio.Future[Fault] = asyncio.get_running_loop().create_future()

    def ack(self, tag: int) -> None:
        pass

    requeue = reject = ack


class SelfCalls:
    def __init__(self, slots: int) -> None:
        self.deliver_to: dict[str, Deliver] = {}  # by the queues that the worker consumes
        self._room = slots // 2
        self._waiting: dict[object, int] = {}  # jobs, with their calls through the broker
        self._lent: weakref.WeakKeyDictionary[Any, asyncio.Lock] = weakref.WeakKeyDictionary()

    @asynccontextmanager
    async def route(self, job: Any, queue: str) -> AsyncIterator[Local | None]:
        """For the time of one call. Gives what takes its request, or None if the broker does."""
        origin = job.delivery.receiver
        depth = origin.depth if isinstance(origin, LocalReceiver) else 0
        if queue not in self.deliver_to or job in self._waiting or len(self._waiting) < self._room:
            self._waiting[job] = self._waiting.get(job, 0) + 1
            try:
                yield None
            finally:
                if left := self._waiting.pop(job) - 1:
                    self._waiting[job] = left
            return
        if depth >= MAX_DEPTH:
            raise NotSent(f"{queue} has called itself {MAX_DEPTH} deep, and has no slot for more")
        receiver: Any = LocalReceiver(queue, depth + 1)
        async with self._lent.setdefault(job, asyncio.Lock()):
            yield lambda message: self.deliver_to[queue](Delivery(message, receiver, 0, 0))
