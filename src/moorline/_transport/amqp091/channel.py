"""An AMQP 0-9-1 channel: its opening, its closing, and requests that can be awaited."""

import asyncio
from collections import deque
from collections.abc import Mapping
from typing import Any, Self

from pika import spec

from moorline._transport.amqp091 import frames
from moorline._transport.amqp091.faults import ClosedByBroker, translate
from moorline._transport.amqp091.stream import Stream
from moorline._transport.interface import Fault, Message

_CLOSE_OK = spec.methods[spec.Channel.CloseOk.INDEX]()


class Channel:
    """One request is with the broker at a time, as the protocol demands. Closing is one too."""

    def __init__(self, stream: Stream) -> None:
        self._loop = asyncio.get_running_loop()
        self.closed: asyncio.Future[Fault] = self._loop.create_future()
        self.number = stream.add(self)
        self._stream = stream
        self._released: asyncio.Future[None] = self._loop.create_future()
        self._requests: deque[tuple[bytes, asyncio.Future[Any]]] = deque()

    async def open(self) -> Self:
        try:
            await self.request(spec.Channel.Open())
            await self._set_up()
        except BaseException:
            self.abandon()
            raise
        return self

    async def request(self, method: Any, arguments: Mapping[str, Any] | None = None) -> Any:
        """The broker's answer. Cancelled, the request is still made."""
        return await self.round_trip(frames.method(self.number, method, arguments))

    async def round_trip(self, packed: bytes) -> Any:
        if self.closed.done() or (answer := await self._enqueue(packed)) is None:
            raise self.closed.result()
        return answer

    def ping(self) -> None:
        """Have the node say something. It needs neither a queue nor its cluster for that."""
        if not self._requests and not self.closed.done():
            self._enqueue(frames.method(self.number, spec.Channel.Flow(True)))

    def abandon(self, reason: Fault | None = None) -> None:
        """Begin to close, without waiting for a broker that may never answer."""
        if not self.closed.done():
            goodbye = frames.method(self.number, spec.Channel.Close(0, "", 0, 0))
            first = b"" if reason else self._before_close()
            self._end(reason or Fault("closed by this process"))
            self._enqueue(first + goodbye)

    async def close(self) -> None:
        self.abandon()
        await asyncio.shield(self._released)

    def on_method(self, method: Any) -> None:
        match method:
            case spec.Channel.Close():
                self._write(frames.method(self.number, _CLOSE_OK))
                # If the two sides' goodbyes have crossed, the broker answers ours too.
                if not (self.closed.done() and len(self._requests) == 1):
                    self.on_ended(translate(ClosedByBroker(method)))
            case spec.Channel.CloseOk():
                self.on_ended(self.closed.result())
            case _:
                self._answer(method)

    def on_content(self, method: Any, message: Message, defect: str | None) -> None:
        raise Fault(f"the broker sent {method.NAME} unasked")

    def on_delivery(self, message: Message, tag: int, redelivered: bool) -> None:
        raise Fault("the broker sent a message unasked")

    def on_confirm(self, last: int, multiple: bool, positive: bool) -> None:
        raise Fault("the broker sent a confirm unasked")

    def on_ended(self, fault: Fault) -> None:
        self._end(fault)
        self._stream.remove(self.number)
        self._released.set_result(None)

    async def _set_up(self) -> None:
        pass

    def _before_close(self) -> bytes:
        return b""

    def _write(self, packed: bytes) -> None:
        self._stream.write([packed])

    def _enqueue(self, packed: bytes) -> asyncio.Future[Any]:
        if not self._requests:
            self._write(packed)
        self._requests.append((packed, answer := self._loop.create_future()))
        return answer

    def _answer(self, answer: object) -> None:
        if not (waiting := self._requests.popleft()[1]).done():
            waiting.set_result(answer)
        if self._requests:
            self._write(self._requests[0][0])

    def _end(self, reason: Fault) -> None:
        if not self.closed.done():
            self.closed.set_result(reason)
            for _, waiting in self._requests:
                if not waiting.done():
                    waiting.set_result(None)
            while len(self._requests) > 1:  # which have not been written
                self._requests.pop()
