"""Keeps a worker from holding messages that it cannot soon start.

A message that waits in a worker is kept from idle workers, and a crash marks it as if it had run.
So the consumers that feed a scheduler get one message for each free slot, and more only while
handlers prove quick. If a message waits all the same, because handlers turned slow or two queues
share the slots, they are all cancelled and what waits is handed back.

AMQP 0-9-1 can change a prefetch only by consuming anew, and what the old consumer holds does not
count against the new one. So a consumer is replaced, whenever it is full, by one that is as large
as the free slots. One that holds every slot is left alone: its acknowledgements refill it.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Generic

from moorline._session import supervisor
from moorline._session.connector import CLOSE_TIMEOUT
from moorline._session.session import Session
from moorline._session.subscription import Source, Subscription
from moorline._transport.interface import Delivery
from moorline._work.scheduler import J, Scheduler
from moorline._work.settler import Settler, Then

#: A message that has waited so many seconds for a slot is handed back.
MAX_WAIT = 0.1

_TICK = 0.02
_MIN_STREAK = 16


class AdaptivePrefetch(Generic[J]):
    def __init__(
        self,
        session: Session,
        settler: Settler,
        scheduler: Scheduler[J],
        slots: int,
        most: int,
        hand_back: Callable[[J, Then], None],
    ) -> None:
        self._session = session
        self._settler = settler
        self._scheduler = scheduler
        self._slots = slots
        self._most = most  # the prefetch while handlers are quick
        self._hand_back = hand_back
        self._subscriptions: deque[Subscription] = deque()  # the first has the next turn
        self._timer: asyncio.TimerHandle | None = None
        self._resizing: asyncio.Task[None] | None = None
        self._returning = 0  # handed back, and not confirmed. An alarm can make that last.
        self._stopped = False

    def subscribe(
        self, source: Source, deliver: Callable[[Delivery], None], consumer_timeout: float | None
    ) -> Subscription:
        def receive(delivery: Delivery) -> None:
            deliver(delivery)
            if subscription.prefetch < self._most and not delivery.receiver.room:
                self._widen(subscription)
            if self._timer is None:
                self._timer = self._session.loop.call_later(_TICK, self._tick)

        # With one slot, handing back would break the order in which casts run.
        subscription = self._session.subscribe(
            source, receive if self._slots > 1 else deliver, self._slots, consumer_timeout
        )
        self._subscriptions.append(subscription)
        return subscription

    async def stop(self) -> None:
        self._stopped = True
        if self._resizing is not None:
            await asyncio.wait([self._resizing], timeout=CLOSE_TIMEOUT)
            await supervisor.stop(self._resizing)

    @property
    def _is_busy(self) -> bool:
        return self._stopped or (self._resizing is not None and not self._resizing.done())

    def _widen(self, full: Subscription) -> None:
        quick = self._scheduler.streak >= max(self._slots, _MIN_STREAK)
        if quick and not self._returning and not self._is_busy:
            self._resize([full], self._most)

    def _tick(self) -> None:
        if not self._is_busy:
            self._adjust()
        needed = (
            self._is_busy
            or self._scheduler.oldest(self._is_ours) is not None
            or any(each.prefetch < self._slots and each.is_full for each in self._subscriptions)
        )
        going_on = needed and not self._stopped
        self._timer = self._session.loop.call_later(_TICK, self._tick) if going_on else None

    def _adjust(self) -> None:
        subscriptions, oldest = self._subscriptions, self._scheduler.oldest(self._is_ours)
        full = [each for each in subscriptions if each.is_full]
        if oldest is not None:
            overdue = self._session.loop.time() - oldest.arrived >= MAX_WAIT
            if overdue and not self._returning and self._session.can_publish:
                self._scheduler.streak = 0
                self._resize(list(subscriptions), 0)
        elif full and (free := self._free_slots()) > 0:
            subscriptions.remove(full[0])
            subscriptions.append(full[0])
            self._resize(full[:1], free)
        elif any(not each.prefetch for each in full):  # the others would refill every slot
            self._resize([each for each in full if each.prefetch], 0)

    def _free_slots(self) -> int:
        """A request keeps its slot until its reply is confirmed, which bounds the replies."""
        held = sum(each.receiver.unsettled for each in self._subscriptions if each.receiver)
        others = sum(not self._is_ours(job) for job in self._scheduler.running)
        return self._slots - max(0, held - self._returning) - others

    def _is_ours(self, job: J) -> bool:
        """Broadcasts, suspects and what a lost channel held cannot be handed back."""
        delivery = job.delivery
        return delivery.live and any(delivery.receiver is s.receiver for s in self._subscriptions)

    def _resize(self, subscriptions: list[Subscription], prefetch: int) -> None:
        if subscriptions:
            # From this moment, so that a consumer which is full stays so until it is cancelled.
            withholding = ExitStack()
            withholding.enter_context(self._settler.withholding())
            work = partial(self._replace, subscriptions, prefetch)
            self._resizing = self._session.supervisor.start("change of prefetch", work)
            self._resizing.add_done_callback(lambda _: withholding.close())

    async def _replace(self, subscriptions: list[Subscription], prefetch: int) -> None:
        await asyncio.gather(*(each.resize(prefetch) for each in subscriptions))
        if not prefetch and not self._stopped:
            for job in self._scheduler.take_waiting(self._is_ours):
                self._returning += 1
                self._hand_back(job, self._returned)

    def _returned(self, _: bool) -> None:
        self._returning -= 1
