"""Receiving over AMQP 1.0.

Prefetch is credit, given back as deliveries are settled. Detaching a link returns what it holds, so
cancelling only drains its credit, and the link goes once its last delivery is settled.
"""

import itertools
from collections import Counter
from datetime import timedelta
from typing import Any, Unpack

from proton import Disposition, int32, uint

from moorline._transport.amqp10 import codec
from moorline._transport.amqp10.brokers import Broker
from moorline._transport.amqp10.channel import Channel, is_attached, take
from moorline._transport.amqp10.stream import Stream
from moorline._transport.interface import Cancelled, ConsumerOptions, Deliver, Delivery, Refused


class Receiver(Channel):
    def __init__(self, stream: Stream, broker: Broker, queue: str) -> None:
        super().__init__(stream)
        self.address = queue
        self.received = 0
        self._broker = broker
        self._node = broker.source(queue)
        self._link: Any = None  # the one that is attached to take more
        self._pushing = False
        self._deliver: Deliver = lambda _: None
        self._tags = itertools.count(1)
        self._open: dict[int, tuple[Any, Any]] = {}
        self._held: Counter[Any] = Counter()  # by link

    @property
    def unsettled(self) -> int:
        return len(self._open)

    @property
    def room(self) -> int:
        return int(self._link.credit) if self._pushing else 0

    async def consume(
        self, deliver: Deliver, prefetch: int, **options: Unpack[ConsumerOptions]
    ) -> None:
        if options.get("position") is not None:
            raise Refused("streams are read over amqp:// only")
        await self.cancel()
        self._deliver = deliver
        properties: dict[str, object] = {}
        if priority := options.get("priority"):
            properties["rabbitmq:priority"] = int32(priority)
        if timeout := options.get("timeout"):
            milliseconds = min(timeout // timedelta(milliseconds=1), 2**32 - 1)
            properties["rabbitmq:consumer-timeout"] = uint(milliseconds)
        await self._start(properties or None)
        self._pushing = True
        self._link.flow(prefetch)
        self._stream.touch()

    async def cancel(self) -> None:
        if self._pushing:
            link, self._pushing = self._link, False
            await self._drain(0)
            self._link = None
            self._release(link)

    pause = cancel

    async def get(self) -> Delivery | None:
        if self._link is None:
            await self._start(None)
        taken: list[Delivery] = []
        self._deliver = taken.append
        await self._drain(1)
        return taken[0] if taken else None

    def ack(self, tag: int) -> None:
        self._settle(tag, Disposition.ACCEPTED)

    def requeue(self, tag: int) -> None:
        """What is given back after the cancel has not failed, and Artemis limits failures."""
        counted = self._pushing or self._broker.manages
        self._settle(tag, Disposition.MODIFIED if counted else Disposition.RELEASED)

    def reject(self, tag: int) -> None:
        self._settle(tag, Disposition.REJECTED)

    def on_delivery(self, delivery: Any) -> None:
        link = delivery.link
        if self._broker.manages and delivery.remote_state == Disposition.RELEASED:
            # RabbitMQ 4.3 has taken it back, and sends the link no more until it is settled.
            self.abandon(Cancelled("a message was held for longer than consumer_timeout"))
        while not self.closed.done() and (taken := take(link)):
            self.received = tag = next(self._tags)
            self._open[tag] = link, taken[0]
            self._held[link] += 1
            message, redeliveries, defect = codec.decode(
                taken[1], self.address, self._broker.manages
            )
            self._deliver(Delivery(message, self, tag, redeliveries, defect))
        if not self._pushing:
            self.on_change()

    async def _start(self, properties: dict[str, object] | None) -> None:
        self._check_open()
        self._link = link = self._attach_receiver(self._node, properties=properties)
        await self._wait(lambda: is_attached(link))
        if self._node.temporary:
            self.address = link.remote_source.address

    async def _drain(self, more: int) -> None:
        """Have the broker send what it has, up to the credit, and forfeit the rest."""
        self._check_open()
        link = self._link
        link.drain(more)
        self._stream.touch()
        await self._wait(lambda: not link.draining() and not link.queued)

    def _settle(self, tag: int, outcome: int) -> None:
        if (found := self._open.pop(tag, None)) is None or self.closed.done():
            return
        link, delivery = found
        if outcome == Disposition.MODIFIED:
            delivery.local.failed = True  # or the broker would not count this delivery
        delivery.update(outcome)
        delivery.settle()
        self._held[link] -= 1
        if link != self._link:
            self._release(link)
        elif self._pushing:
            link.flow(1)
        self._stream.touch()

    def _release(self, link: Any) -> None:
        if not self._held[link]:
            del self._held[link]
            link.close()
            self._stream.touch()
