"""AMQP 0-9-1 channels as senders and receivers."""

import asyncio
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Self, Unpack, cast

from pika import exceptions, frame, spec
from pika.data import LongLong

from moorline._core.ids import new_id
from moorline._transport.amqp091 import frames
from moorline._transport.amqp091.faults import translate
from moorline._transport.amqp091.stream import RawChannel, Stream
from moorline._transport.interface import (
    Cancelled,
    ConsumerOptions,
    Deliver,
    Delivery,
    Fault,
    Message,
    Outcome,
    Refused,
)

# With 32 commands on their way to a quorum queue, RabbitMQ keeps further acknowledgements in the
# channel, and forgets them if it closes. Cancelling a consumer flushes them, but nothing shows when
# later ones have gone through, so after many of those a close first gives them time.
_MANY_SETTLED = 16
_LINGER = 0.25


class Channel:
    """A channel whose requests can be awaited."""

    def __init__(self, stream: Stream) -> None:
        self._loop = asyncio.get_running_loop()
        self._stream = stream
        self.closed: asyncio.Future[Fault] = self._loop.create_future()
        self._released: asyncio.Future[None] = self._loop.create_future()

    async def open(self) -> Self:
        opened: asyncio.Future[object] = self._loop.create_future()
        try:
            self.raw = cast(RawChannel, self._stream.channel(on_open_callback=opened.set_result))
        except exceptions.AMQPError as error:
            self._stream.abort(error)  # it is closing already, or has run out of channels
            raise translate(error) from None
        self.raw.add_on_close_callback(self._on_closed)
        try:
            await self._wait(opened)
            await self._set_up()
        except BaseException:
            self.abandon()
            raise
        return self

    async def request(self, method: Callable[..., object], *args: Any, **kwargs: Any) -> Any:
        """Call one of pika's methods that take a callback, and return the broker's answer."""
        answer: asyncio.Future[frame.Method[Any]] = self._loop.create_future()
        try:
            method(*args, callback=answer.set_result, **kwargs)
        except exceptions.ShortStringTooLong as error:
            raise Refused(
                f"a name is over AMQP's limit of 255 bytes: {error.args[0]!r:.60}"
            ) from None
        except exceptions.AMQPError as error:
            raise (self.closed.result() if self.closed.done() else translate(error)) from None
        return (await self._wait(answer)).method

    def abandon(self, reason: Fault | None = None) -> None:
        """Begin to close, without waiting for a broker that may never answer."""
        if self.raw.is_open or self.raw.is_opening:
            self.raw.close()
        self._end(reason or Fault("closed by this process"))

    async def close(self) -> None:
        self.abandon()
        await asyncio.shield(self._released)

    async def _set_up(self) -> None:
        pass

    async def _wait(self, answer: asyncio.Future[Any]) -> Any:
        await asyncio.wait((answer, self.closed), return_when=asyncio.FIRST_COMPLETED)
        if answer.done():
            return answer.result()
        raise self.closed.result()

    def _on_closed(self, _: object, reason: Exception) -> None:
        self._end(translate(reason))
        self._released.set_result(None)

    def _end(self, reason: Fault) -> None:
        if not self.closed.done():
            self.closed.set_result(reason)


class Sender(Channel):
    holding_back = None  # the broker blocks the whole connection instead

    async def _set_up(self) -> None:
        self.on_room: Callable[[], None] = lambda: None
        self._count = 0
        self._owed: dict[int, tuple[Message, bool, Callable[[Outcome], None]]] = {}
        self._returned: set[int] = set()
        self.raw.add_on_return_callback(self._on_return)
        self.raw.on_confirm = self._on_confirm
        await self.request(self.raw.confirm_delivery, self._on_pikas_confirm)

    def send(self, message: Message, mandatory: bool, done: Callable[[Outcome], None]) -> bool:
        if not self.raw.is_open:
            raise Fault("the channel is closed")
        frame_max = self._stream.params.frame_max
        self._stream.write(
            frames.publication(self.raw.channel_number, message, mandatory, frame_max)
        )
        self._count += 1
        self._owed[self._count] = message, mandatory, done
        return True

    def _on_return(
        self, _: object, method: spec.Basic.Return, properties: spec.BasicProperties, body: bytes
    ) -> None:
        # A return carries no sequence number, but comes before its confirm. Two messages that are
        # alike in all of this can stand in for each other.
        returned = (method.exchange, method.routing_key, properties.message_id, body)
        for number, (sent, mandatory, _done) in self._owed.items():
            alike = (sent.exchange, sent.routing_key, sent.message_id, sent.body) == returned
            if alike and mandatory and number not in self._returned:
                self._returned.add(number)
                return

    def _on_pikas_confirm(self, confirm: frame.Method[Any]) -> None:
        method = confirm.method
        self._on_confirm(method.delivery_tag, method.multiple, type(method) is spec.Basic.Ack)

    def _on_confirm(self, last: int, multiple: bool, positive: bool) -> None:
        outcome = Outcome.ACCEPTED if positive else Outcome.REJECTED
        first = next(iter(self._owed), last) if multiple else last
        for number in range(first, last + 1):
            if (owed := self._owed.pop(number, None)) is None or self.closed.done():
                continue
            if number in self._returned:
                self._returned.remove(number)
                owed[2](Outcome.UNROUTABLE)
            else:
                owed[2](outcome)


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
        self._empty: Callable[[], None] = lambda: None

    async def _set_up(self) -> None:
        self.raw.on_message = self._on_message
        self.raw.add_on_cancel_callback(self._on_cancelled)
        self.raw.add_callback(lambda _: self._empty(), [spec.Basic.GetEmpty], one_shot=False)

    @property
    def unsettled(self) -> int:
        return len(self._open_tags)

    @property
    def room(self) -> int:
        return max(0, self._prefetch - self.unsettled)

    async def consume(
        self, deliver: Deliver, prefetch: int, **options: Unpack[ConsumerOptions]
    ) -> None:
        self._deliver = deliver
        arguments: dict[str, Any] = {}
        if priority := options.get("priority"):
            arguments["x-priority"] = priority
        if (position := options.get("position")) is not None:
            arguments["x-stream-offset"] = position
        if timeout := options.get("timeout"):  # RabbitMQ ignores it unless it is a 64-bit integer
            arguments["x-consumer-timeout"] = LongLong(timeout // timedelta(milliseconds=1))
        await self._consume(prefetch, arguments)

    async def pause(self) -> None:
        """A consumer that holds all of its prefetch is sent nothing."""
        if self.room:
            await (self._consume(1, {}) if self.unsettled else self.cancel())

    async def cancel(self) -> None:
        if self._prefetch:
            self._prefetch, self._held_at_cancel = 0, self.unsettled
            await self.request(self.raw.basic_cancel, self._consumer_tag)

    async def get(self) -> Delivery | None:
        if not self.raw.is_open:
            raise self.closed.result() if self.closed.done() else Fault("the channel is closing")
        answer: asyncio.Future[Delivery | None] = self._loop.create_future()
        self._deliver, self._empty = answer.set_result, lambda: answer.set_result(None)
        self.raw.basic_get(self.address, lambda *_: None)
        return cast(Delivery | None, await self._wait(answer))

    def ack(self, tag: int) -> None:
        if self._settle(tag):
            if not self._acks:
                self._loop.call_soon(self._flush_acks)
            self._acks.append(tag)

    def requeue(self, tag: int) -> None:
        if self._settle(tag):
            self.raw.basic_nack(tag, requeue=True)

    def reject(self, tag: int) -> None:
        if self._settle(tag):
            self.raw.basic_reject(tag, requeue=False)

    def abandon(self, reason: Fault | None = None) -> None:
        self._flush_acks()
        if reason is not None:  # RabbitMQ 3.10 drops a connection that cancels on a deleted queue
            self.raw.forget_consumers()
        super().abandon(reason)

    async def close(self) -> None:
        try:
            if self._held_at_cancel >= _MANY_SETTLED:
                await asyncio.wait([self.closed], timeout=_LINGER)
        finally:
            self.abandon()
        await super().close()

    async def _consume(self, prefetch: int, arguments: dict[str, Any]) -> None:
        """Under the tag of a cancelled consumer, a quorum queue takes it to be that one again."""
        if not self._prefetch:
            self._consumer_tag = f"moorline.{new_id()}"
        await self.request(self.raw.basic_qos, prefetch_count=prefetch)
        await self.cancel()
        self._prefetch = prefetch
        await self.request(
            self.raw.basic_consume,
            self.address,
            lambda *_: None,
            consumer_tag=self._consumer_tag,
            arguments=arguments,
        )

    def _settle(self, tag: int) -> bool:
        return self._open_tags.pop(tag, True) is None and self.raw.is_open

    def _flush_acks(self) -> None:
        """One frame acknowledges everything older than the oldest delivery still in hand."""
        tags, self._acks = self._acks, []
        if not tags or not self.raw.is_open:
            return
        oldest_open = next(iter(self._open_tags), max(tags) + 1)
        if covered := max((tag for tag in tags if tag < oldest_open), default=0):
            self.raw.basic_ack(covered, multiple=True)
        for tag in tags:
            if tag > covered:
                self.raw.basic_ack(tag)

    def _on_message(
        self, message: Message, tag: int, redelivered: bool, defect: str | None
    ) -> None:
        redeliveries = 0
        if redelivered:
            count = message.header("x-delivery-count")  # from 4.3, without those given back
            redeliveries = max(count, 1) if isinstance(count, int) else 1
        self._open_tags[tag] = None
        self.received += 1
        self._deliver(Delivery(message, self, tag, redeliveries, defect))

    def _on_cancelled(self, _: object) -> None:
        self.abandon(
            Cancelled(
                "the broker cancelled the consumer: the queue was deleted, its node is down, "
                "or a message was held for longer than consumer_timeout"
            )
        )
