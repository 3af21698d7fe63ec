"""A socket as AMQP 0-9-1 frames. Each goes to its channel, and a turn of the loop is one write.

What the socket has no room for waits here, as views of the bodies that their senders keep anyway.
asyncio's own buffer would be a second copy of them all.
"""

import asyncio
import logging
from collections.abc import Callable
from itertools import accumulate
from typing import Any, Protocol, cast

from pika import spec

from moorline._transport import sockets
from moorline._transport.amqp091 import frames
from moorline._transport.amqp091.faults import NotAmqp, translate
from moorline._transport.interface import Fault, Message

log = logging.getLogger("moorline")

_DELIVER, _ACK, _NACK = (m.INDEX for m in (spec.Basic.Deliver, spec.Basic.Ack, spec.Basic.Nack))
_KINDS = spec.FRAME_METHOD, spec.FRAME_HEADER, spec.FRAME_BODY, spec.FRAME_HEARTBEAT
_LARGEST_FRAME = 2**24  # RabbitMQ's own headers can take one past the size that was agreed
_WRITE_SIZE = 256 * 1024


class Handler(Protocol):
    def on_method(self, method: Any) -> None: ...

    def on_content(self, method: Any, message: Message, defect: str | None) -> None:
        """With why its headers could not be read."""

    def on_delivery(self, message: Message, tag: int, redelivered: bool) -> None:
        """The same, for the usual delivery that has come in one piece."""

    def on_confirm(self, last: int, multiple: bool, positive: bool) -> None: ...

    def on_ended(self, fault: Fault) -> None: ...


class Stream(sockets.Reader):
    """``ended`` is done once the socket is released."""

    def __init__(self, heartbeat: int) -> None:
        super().__init__()
        self.ended: asyncio.Future[BaseException] = self._loop.create_future()
        self.frame_max, self.channel_max = spec.FRAME_MAX_SIZE, 65_535
        self.watchdog = sockets.Watchdog(heartbeat, self.abort, self._on_check)
        self.heard_at = 0.0
        self.on_quiet: Callable[[], None] = lambda: None
        self._channels: dict[int, Handler] = {}
        self._free_numbers: list[int] = []
        self._contents: dict[int, frames.Content] = {}  # that have partly come, by channel
        self._socket: asyncio.Transport | None = None
        self._reason: BaseException | None = None
        self._outgoing: list[frames.Part] = []
        self._is_full = False  # the socket is
        self._unread = b""
        self._has_written = False  # since the watchdog's last check
        self._unsent = 0  # bytes, at that check

    def add(self, channel: Handler) -> int:
        """Returns its number. The first is the connection's own."""
        number = self._free_numbers.pop() if self._free_numbers else len(self._channels)
        if number > self.channel_max:  # those that hang are freed only with their connection
            self.abort(Fault(f"it has all of the {self.channel_max} channels that it may have"))
        if self._reason is not None:
            raise translate(self._reason)
        self._channels[number] = channel
        return number

    def remove(self, number: int) -> None:
        del self._channels[number]
        self._free_numbers.append(number)

    @property
    def channels(self) -> list[Handler]:
        return list(self._channels.values())

    def write(self, parts: list[frames.Part]) -> None:
        if not self._outgoing:
            self._loop.call_soon(self.flush)
        self._outgoing += parts

    def flush(self) -> None:
        """Write now, as far as the socket has room."""
        parts, socket = self._outgoing, self._socket
        if socket is None:
            parts.clear()
            return
        while parts and not self._is_full and not socket.is_closing():
            count = _one_write(parts)
            data, self._has_written = b"".join(parts[:count]), True
            del parts[:count]
            socket.write(data)

    def abort(self, reason: BaseException) -> None:
        self._reason = self._reason or reason
        if self._socket is not None:
            sockets.abort(self, self._socket)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._socket = cast(asyncio.Transport, transport)
        sockets.own(self, transport)

    def pause_writing(self) -> None:
        self._is_full = True

    def resume_writing(self) -> None:
        self._is_full = False
        self._loop.call_soon(self.flush)

    def data_received(self, data: memoryview) -> None:
        self.watchdog.silent_checks, self.heard_at = 0, self._loop.time()
        try:
            self._read(self._unread + data)
        except Exception as error:  # the stream is in an unknown state
            log.debug("cannot read what the broker sent", exc_info=True)
            self.abort(error)

    def connection_lost(self, exc: Exception | None) -> None:
        sockets.release(self)
        self.watchdog.stop()
        self._socket = None
        self._outgoing.clear()
        self._reason = self._reason or exc or Fault("the other side closed the connection")
        self.ended.set_result(self._reason)
        for channel in self.channels:
            channel.on_ended(translate(self._reason))

    def _read(self, data: bytes) -> None:
        at, size = 0, len(data)
        while at + frames.FRAME.size <= size:
            kind, number, length = frames.FRAME.unpack_from(data, at)
            if kind not in _KINDS or length > _LARGEST_FRAME:
                raise NotAmqp
            if (end := at + frames.FRAME.size + length + 1) > size:
                break
            if data[end - 1] != spec.FRAME_END:
                raise NotAmqp
            channel = self._channels.get(number)
            index = frames.METHOD.unpack_from(data, at)[3] if kind == spec.FRAME_METHOD else None
            if channel is None or kind == spec.FRAME_HEARTBEAT:
                pass
            elif index == _DELIVER and (found := frames.delivery(data, at, end)):
                message, tag, redelivered, end = found
                channel.on_delivery(message, tag, redelivered)
            elif index in (_ACK, _NACK):
                last, flags = frames.TAG.unpack_from(data, at + frames.METHOD.size)
                channel.on_confirm(last, bool(flags & 1), index == _ACK)
            else:
                payload = memoryview(data)[at + frames.FRAME.size : end - 1]
                self._read_other(channel, number, index, payload)
            at = end
        self._unread = data[at:]

    def _read_other(
        self, channel: Handler, number: int, index: int | None, payload: memoryview
    ) -> None:
        if index is None:
            if found := (content := self._contents[number]).add(payload):
                del self._contents[number]
                channel.on_content(content.method, *found)
        elif spec.has_content(index):
            self._contents[number] = frames.Content(frames.read_method(index, payload))
        else:
            channel.on_method(frames.read_method(index, payload))

    def _on_check(self) -> None:
        unsent = self._socket.get_write_buffer_size() if self._socket else 0
        unsent += sum(map(len, self._outgoing)) if self._is_full else 0
        if unsent < self._unsent:  # the broker is reading a large message, and then answers
            self.watchdog.silent_checks = 0
        if self.watchdog.silent_checks > 1:
            self.on_quiet()
        if not self._has_written:
            self.write([frames.HEARTBEAT])
        self._has_written, self._unsent = False, unsent


def _one_write(parts: list[frames.Part]) -> int:
    """How many of them make one."""
    for count, size in enumerate(accumulate(map(len, parts)), 1):
        if size >= _WRITE_SIZE:
            return count
    return len(parts)
