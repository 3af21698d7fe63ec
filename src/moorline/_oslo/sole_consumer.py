"""Lets a server run a repeated request from ``TOPIC.HOST``, where no other process can have.

An agent is the only consumer of that queue, so its own memory says what has run. The workers of an
API or a conductor share it. Which this is shows in the broker's count of consumers, which is taken
at the start, at each check of the topology, and again before a repeated request runs.
"""

import asyncio
import math
import time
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
        self._since = self._since_by_date = math.inf  # alone, with nothing older in the queue
        self._asking: list[tuple[Delivery, Callable[[bool], None]]] = []
        consumer.watch(self._observe)

    def ask(self, delivery: Delivery, then: Callable[[bool], None]) -> None:
        """``then`` hears whether only this process can have had it, unless it is taken back."""
        if not self._began_while_alone(delivery):
            then(False)
            return
        self._asking.append((delivery, then))
        if len(self._asking) == 1:
            self._session.supervisor.start(f"count of {self._consumer.address}", self._answer)

    def _observe(self, state: QueueState) -> None:
        if state.consumers > 1 and not self._may_count_twice:
            self._since = math.inf
        elif state == QueueState(0, 1) and self._since == math.inf:
            self._since, self._since_by_date = self._now(), time.time()

    @property
    def _may_count_twice(self) -> bool:
        """The broker can still believe in our own consumer on a silent node."""
        return max(self._since, self._now() - self._recovery) < self._consumer.attached_at

    def _began_while_alone(self, delivery: Delivery) -> bool:
        """And so lately that it would be remembered."""
        message, began = delivery.message, self._now()
        if header.may_be_copy(message.headers):
            # The age leaves out its time in the queue, and the timestamp trusts the sender's clock.
            began -= header.number(message.headers, header.AGE) or math.inf
            if (message.timestamp or 0) < self._since_by_date:
                return False
        if delivery.redeliveries:  # which a loss of our own must explain
            began = min(began, self._consumer.attached_at)
        return self._since < began and self._memory.forgot_at < began - self._recovery

    async def _answer(self) -> None:
        while batch := self._asking[:]:
            await asyncio.sleep(_RECONNECT)
            state = await self._consumer.inspect()
            if (alone := state is not None and state.consumers == 1) or not self._may_count_twice:
                del self._asking[: len(batch)]
                for delivery, then in batch:
                    if delivery.live:
                        then(alone and self._began_while_alone(delivery))
