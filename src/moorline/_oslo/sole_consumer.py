"""Lets a server run a redelivered request from ``TOPIC.HOST``, where no other process can have.

An agent is the only consumer of that queue, so its own memory says what has run. The workers of an
API or a conductor share it. Which this is shows in the broker's count of consumers, which is taken
at the start, at each check of the topology, and again before such a request runs.

A request that its sender repeats is never vouched for: the first may yet turn up, unmarked.
"""

import asyncio
import math
from collections.abc import Callable

from moorline._broker.consumer import Consumer
from moorline._broker.session import Session
from moorline._core import header
from moorline._handling.dedup import DedupCache
from moorline._transport.interface import Delivery, QueueState

_RECONNECT = 2.0  # for another consumer that has lost its node to be counted again


class SoleConsumer:
    def __init__(self, session: Session, consumer: Consumer, memory: DedupCache) -> None:
        self._session, self._consumer, self._memory = session, consumer, memory
        self._now = session.loop.time
        self._recovery = session.consuming.liveness.timings.recovery
        self._since = math.inf  # alone, with nothing older in the queue
        self._asking: list[tuple[Delivery, Callable[[bool], None]]] = []
        consumer.watch(self._observe)

    def ask(self, delivery: Delivery, then: Callable[[bool], None]) -> None:
        """``then`` hears whether only this process can have had it, unless it is taken back."""
        if header.may_be_copy(delivery.message.headers) or not self._was_alone_at_loss:
            then(False)
            return
        self._asking.append((delivery, then))
        if len(self._asking) == 1:
            self._session.supervisor.start(f"count of {self._consumer.address}", self._answer)

    def _observe(self, state: QueueState) -> None:
        if state.consumers > 1 and not self._may_count_twice:
            self._since = math.inf
        elif state == QueueState(0, 1) and self._since == math.inf:
            self._since = self._now()

    @property
    def _may_count_twice(self) -> bool:
        """The broker can still believe in our own consumer on a silent node."""
        return max(self._since, self._now() - self._recovery) < self._consumer.attached_at

    @property
    def _was_alone_at_loss(self) -> bool:
        """And remembers all that it ran then. Only a loss of its own explains a redelivery."""
        back_at = self._consumer.attached_at
        return self._since < back_at and self._memory.forgot_at < back_at - self._recovery

    async def _answer(self) -> None:
        while batch := self._asking[:]:
            await asyncio.sleep(_RECONNECT)
            state = await self._consumer.inspect() or QueueState(0, 0)
            if state.consumers or not self._may_count_twice:
                del self._asking[: len(batch)]
                for delivery, then in batch:
                    if delivery.live:
                        then(state.consumers == 1 and self._was_alone_at_loss)
