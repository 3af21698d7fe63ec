"""Consuming over AMQP 0-9-1."""

import asyncio
from datetime import timedelta
from typing import Any, Unpack

from pika import spec

from moorline._core.ids import new_id
from moorline._transport.amqp091 import frames, tables
from moorline._transport.amqp091.channel import Channel
from moorline._transport.amqp091.stream import Stream
from moorline._transport.interface import (
    Cancelled,
    ConsumerOptions,
    Deliver,
    Delivery,
    Fault,
    Message,
)

# With 32 commands on their way to a quorum queue, RabbitMQ keeps further acknowledgements in the
# channel, and forgets them if it closes. Cancelling a consumer flushes them, but nothing shows when
# later ones have gone through, so after many of those a close first gives the last its time.
_MANY_SETTLED = 16
_LINGER = 0.25
_REQUEUE = 0b10


class Receiver(Channel):
    def __init__(self, stream: Stream, queue: str) -> None:
        super().__init__(stream)
        self.address = queue
        self.received = 0
        self._prefetch = 0  # while it consumes
        self._consumer_tag = ""
        self._deliver: Deliver = lambda _: None
        self._open_tags: dict[int, None] = {}  # in order of delivery
        self._acks: list[int] = []
        self._held_at_cancel = 0
        self._settled_at = 0.0
        self._is_exclusive = False

    @property
    def unsettled(self) -> int:
        return len(self._open_tags)

    @property
    def room(self) -> int:
        return max(0, self._prefetch - self.unsettled)

    async def consume(
        self, deliver: Deliver, prefetch: int, **options: Unpack[ConsumerOptions]
    ) -> None:
        self._deliver, self._is_exclusive = deliver, options.get("exclusive", False)
        arguments: dict[str, Any] = {}
        if priority := options.get("priority"):
            arguments["x-priority"] = priority
        if (position := options.get("position")) is not None:
            arguments["x-stream-offset"] = position
        if options.get("cancel_on_failover"):
            arguments["x-cancel-on-ha-failover"] = True
        if timeout := options.get("timeout"):
            arguments["x-consumer-timeout"] = tables.Long(timeout // timedelta(milliseconds=1))
        await self._consume(prefetch, arguments)

    async def pause(self) -> None:
        """A consumer that holds all of its prefetch is sent nothing."""
        if self.room:
            await (self._consume(1, {}) if self.unsettled else self.cancel())

    async def cancel(self) -> None:
        if self._prefetch:
            self._prefetch, self._held_at_cancel = 0, self.unsettled
            await self.request(spec.Basic.Cancel(self._consumer_tag))

    async def get(self) -> Delivery | None:
        answer = await self.request(spec.Basic.Get(0, self.address))
        return answer if isinstance(answer, Delivery) else None

    def ack(self, tag: int) -> None:
        if self._settle(tag):
            if not self._acks:
                self._loop.call_soon(self._flush_acks)
            self._acks.append(tag)

    def requeue(self, tag: int) -> None:
        if self._settle(tag):
            self._refuse(spec.Basic.Nack.INDEX, tag, _REQUEUE)

    def reject(self, tag: int) -> None:
        if self._settle(tag):
            self._refuse(spec.Basic.Reject.INDEX, tag, 0)

    def abandon(self, reason: Fault | None = None) -> None:
        self._flush_acks()
        super().abandon(reason)

    async def close(self) -> None:
        try:
            if (self.received if self._is_exclusive else self._held_at_cancel) >= _MANY_SETTLED:
                self._flush_acks()
                left = self._settled_at + _LINGER - self._loop.time()
                await asyncio.wait([self.closed], timeout=max(0, left))
        finally:
            self.abandon()
        await super().close()

    def on_method(self, method: Any) -> None:
        if isinstance(method, spec.Basic.Cancel):
            self._on_cancelled()
        else:
            super().on_method(method)

    def on_content(self, method: Any, message: Message, defect: str | None) -> None:
        delivery = self._hold(message, method.delivery_tag, method.redelivered, defect)
        if isinstance(method, spec.Basic.GetOk):
            self._answer(delivery)
        elif not self.closed.done():
            self._deliver(delivery)

    def on_delivery(self, message: Message, tag: int, redelivered: bool) -> None:
        if not self.closed.done():
            self._deliver(self._hold(message, tag, redelivered, None))

    async def _consume(self, prefetch: int, arguments: dict[str, Any]) -> None:
        """Under the tag of a cancelled consumer, a quorum queue takes it to be that one again."""
        if not self._prefetch:
            self._consumer_tag = f"moorline.{new_id()}"
        await self.request(spec.Basic.Qos(prefetch_count=prefetch))
        await self.cancel()
        self._prefetch = prefetch
        await self.request(spec.Basic.Consume(0, self.address, self._consumer_tag), arguments)

    def _before_close(self) -> bytes:
        """Not once the broker has lost it: RabbitMQ 3.10 disconnects one that cancels then."""
        cancel = spec.Basic.Cancel(self._consumer_tag, nowait=True)
        return (
            frames.method(self.number, cancel) if self._prefetch and not self._is_exclusive else b""
        )

    def _hold(self, message: Message, tag: int, redelivered: bool, defect: str | None) -> Delivery:
        redeliveries = 0
        if redelivered:
            # From 4.3 the second leaves out a requeue, a timeout and the loss of a node.
            count = message.header("x-acquired-count") or message.header("x-delivery-count")
            redeliveries = max(count, 1) if isinstance(count, int) else 1
        self._open_tags[tag] = None
        self.received += 1
        return Delivery(message, self, tag, redeliveries, defect)

    def _settle(self, tag: int) -> bool:
        return self._open_tags.pop(tag, True) is None and not self.closed.done()

    def _refuse(self, method: int, tag: int, flags: int) -> None:
        self._settled_at = self._loop.time()
        self._write(frames.settlement(self.number, method, tag, flags))

    def _flush_acks(self) -> None:
        """One frame acknowledges everything older than the oldest delivery still in hand."""
        tags, self._acks = self._acks, []
        if not tags or self.closed.done():
            return
        self._settled_at = self._loop.time()
        oldest_open, ack = next(iter(self._open_tags), max(tags) + 1), spec.Basic.Ack.INDEX
        if covered := max((tag for tag in tags if tag < oldest_open), default=0):
            self._write(frames.settlement(self.number, ack, covered, True))
        for tag in tags:
            if tag > covered:
                self._write(frames.settlement(self.number, ack, tag, False))

    def _on_cancelled(self) -> None:
        self.abandon(
            Cancelled(
                "the broker cancelled the consumer: the queue was deleted, its node is down, "
                "or a message was held for longer than consumer_timeout"
            )
        )
