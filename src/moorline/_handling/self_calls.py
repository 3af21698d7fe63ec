"""Keeps a service that calls itself from deadlock.

Such a call needs a slot, and its caller holds one. So at most half of a worker's slots wait for
calls that go through the broker. Any other call stays in the worker, and runs in its caller's slot.
"""

import asyncio
import weakref
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import Any

from moorline._errors import NotSent
from moorline._handling.service import Service
from moorline._transport.interface import Deliver, Delivery, Fault, Message

MAX_DEPTH = 32

Local = Callable[[Message], None]


class LocalReceiver:
    """Stands for the queue that a call has not been through."""

    def __init__(self, address: str, depth: int, on_settled: Callable[[], None]) -> None:
        self.address, self.depth, self._on_settled = address, depth, on_settled
        self.closed: asyncio.Future[Fault] = asyncio.get_running_loop().create_future()

    def ack(self, tag: int) -> None:
        settled, self._on_settled = self._on_settled, lambda: None
        settled()

    requeue = reject = ack


class SelfCalls:
    def __init__(self, service: Service) -> None:
        self.deliver_to: dict[str, Deliver] = {}  # by the queues that the worker consumes
        self.is_draining = False  # so that it may be the last, and takes nothing from the broker
        self._service, limits = service.name, service.limits
        self._room = min(limits.concurrency, limits.prefetch_for(reads_ahead=False)) // 2
        self._waiting: dict[object, int] = {}  # jobs, with their calls through the broker
        self._lent: weakref.WeakKeyDictionary[Any, asyncio.Lock] = weakref.WeakKeyDictionary()

    def route(
        self, job: Any, service: str, queue: str, has_slot: bool
    ) -> AbstractAsyncContextManager[Local | None]:
        """For the time of one call. Gives what takes its request, or None if the broker does."""
        is_full = has_slot and job not in self._waiting and len(self._waiting) >= self._room
        if queue in self.deliver_to and (is_full or self.is_draining):
            return self._in_its_slot(job, queue)
        return self._counted(job) if has_slot and service == self._service else nullcontext()

    @asynccontextmanager
    async def _counted(self, job: Any) -> AsyncIterator[None]:
        self._waiting[job] = self._waiting.get(job, 0) + 1
        try:
            yield None
        finally:
            if left := self._waiting.pop(job) - 1:
                self._waiting[job] = left

    @asynccontextmanager
    async def _in_its_slot(self, job: Any, queue: str) -> AsyncIterator[Local]:
        """The slot is lent until the method has ended, which can be after its caller gave up."""
        origin, is_sent = job.delivery.receiver, False
        if (depth := origin.depth if isinstance(origin, LocalReceiver) else 0) >= MAX_DEPTH:
            raise NotSent(f"{queue} has called itself {MAX_DEPTH} deep, and has no slot for more")
        await (slot := self._lent.setdefault(job, asyncio.Lock())).acquire()
        receiver: Any = LocalReceiver(queue, depth + 1, slot.release)

        def send(message: Message) -> None:
            nonlocal is_sent
            is_sent = True
            self.deliver_to[queue](Delivery(message, receiver, 0, 0))

        try:
            yield send
        finally:
            if not is_sent:
                slot.release()
