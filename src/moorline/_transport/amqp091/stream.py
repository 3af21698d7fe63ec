"""pika's asyncio connection, fed from one of asyncio's own streams.

pika's adapter can be given its bytes from outside. Using that has four gains over its built-in
socket code: a connect can be cancelled at any stage, TLS errors keep their type, one turn of the
loop makes one write, and a lost connection is not logged five times over. This is the only module
that touches pika's underscored hooks.
"""

import asyncio
import logging
from collections.abc import Callable
from typing import Any, cast

import pika
from pika import exceptions, frame, spec
from pika.adapters.asyncio_connection import AsyncioConnection
from pika.channel import Channel
from pika.credentials import PlainCredentials

from moorline._transport import sockets
from moorline._transport.amqp091 import frames
from moorline._transport.interface import Fault, Message

log = logging.getLogger("moorline")

_DELIVER, _ACK, _NACK = (m.INDEX for m in (spec.Basic.Deliver, spec.Basic.Ack, spec.Basic.Nack))


class RawChannel(Channel):
    """Hands over every message. pika itself would discard one with unreadable headers."""

    #: With its tag, whether it is redelivered, and why its properties could not be read.
    on_message: Callable[[Message, int, bool, str | None], None]
    #: With the last number, whether all before it are meant too, and whether it is positive.
    on_confirm: Callable[[int, bool, bool], None]

    def forget_consumers(self) -> None:
        """So that closing does not cancel them first."""
        self._consumers.clear()

    def _on_deliver(
        self, method_frame: frame.Method[Any], header: frame.Header, body: bytes
    ) -> None:
        if self.is_open:
            about, defect = method_frame.method, header.decode_error
            message = _message(about, header.properties, body)
            self.on_message(
                message, about.delivery_tag, about.redelivered, repr(defect) if defect else None
            )

    def _on_getok(self, method_frame: frame.Method[Any], header: frame.Header, body: bytes) -> None:
        self._on_getok_callback = None
        self._on_deliver(method_frame, header, body)


class Stream(AsyncioConnection, asyncio.Protocol):
    """``opened`` is done after the AMQP handshake, ``ended`` once the socket is released."""

    def __init__(self, parameters: pika.ConnectionParameters) -> None:
        self._loop = asyncio.get_running_loop()
        self.opened: asyncio.Future[None] = self._loop.create_future()
        self.ended: asyncio.Future[BaseException] = self._loop.create_future()
        self._socket: asyncio.Transport | None = None
        self._outgoing: list[bytes] = []
        self._unread = b""  # too little of a frame to tell what it is
        self._pikas = 0  # bytes still to come of a frame that pika has the start of
        self._watchdog = sockets.Watchdog(cast(int, parameters.heartbeat), self.abort)
        super().__init__(
            parameters,
            on_open_callback=self._on_opened,
            on_open_error_callback=lambda *_: None,
            custom_ioloop=self._loop,
            internal_connection_workflow=False,
        )

    def abort(self, reason: Exception) -> None:
        if not self.is_closed:
            self._terminate_stream(self._error or reason)

    def write(self, parts: list[bytes]) -> None:
        if not self._outgoing:
            self._loop.call_soon(self._flush)
        self._outgoing += parts

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._socket = cast(asyncio.Transport, transport)
        sockets.own(self, transport)
        self._on_stream_connected()

    def data_received(self, data: bytes) -> None:
        self._watchdog.silent_checks = 0
        try:
            self._read(self._unread + data if self._unread else data)
        except Exception as error:  # the frame buffer is in an unknown state
            log.debug("cannot read what the broker sent", exc_info=True)
            self.abort(error)

    def connection_lost(self, exc: Exception | None) -> None:
        sockets.release(self)
        self._socket = None
        self._watchdog.stop()
        login, refusal = self.params.credentials, None
        if self.connection_state == self.CONNECTION_START and isinstance(login, PlainCredentials):
            refusal = sockets.login_too_long((login.username or "", login.password or ""))
        reason = self._error or refusal or exc or Fault("the other side closed the connection")
        # pika guesses at, and logs, the cause of its own error types; ours are left alone.
        self._on_stream_terminated(Ended(reason))
        self.ended.set_result(reason)

    def _read(self, data: bytes) -> None:
        """Take whole deliveries and confirms, and give every other frame to pika, in order."""
        at, size, self._unread = self._pikas, len(data), b""
        if at:
            self._on_data_available(data[:at])
        while at < size:
            if at + frames.FRAME.size > size:
                self._unread = data[at:]
                at = size
                break
            kind, number, length = frames.FRAME.unpack_from(data, at)
            end = at + frames.FRAME.size + length + 1
            channel: Any = self._channels.get(number)
            if (
                kind == spec.FRAME_METHOD
                and end <= size
                and channel is not None
                and channel.is_open
            ):
                method = frames.METHOD.unpack_from(data, at)[3]
                if method == _DELIVER and (found := frames.delivery(data, at, end)):
                    channel.on_message(found[0], found[1], found[2], None)
                    at = found[3]
                    continue
                if method in (_ACK, _NACK):
                    last, flags = frames.TAG.unpack_from(data, at + frames.METHOD.size)
                    channel.on_confirm(last, bool(flags & 1), method == _ACK)
                    at = end
                    continue
            self._on_data_available(data[at:end])
            at = end
        self._pikas = at - size
        self.bytes_received += 1  # by which pika's heartbeats know that the broker lives

    def _on_opened(self, _: object) -> None:
        self.opened.set_result(None)
        self._watchdog.start()

    def _create_channel(self, channel_number: int, on_open_callback: Any) -> Channel:
        return RawChannel(self, channel_number, on_open_callback)

    def _adapter_emit_data(self, data: bytes) -> None:
        self.write([data])

    def _flush(self) -> None:
        data = b"".join(self._outgoing)
        self._outgoing.clear()
        if self._socket is not None and not self._socket.is_closing():
            self._socket.write(data)

    def _adapter_disconnect_stream(self) -> None:
        if self._socket is not None:
            sockets.abort(self, self._socket)


class Ended(exceptions.AMQPError):
    """Tells pika's channels why their connection ended."""

    def __init__(self, reason: BaseException) -> None:
        super().__init__(reason)
        self.reason = reason


def _message(method: Any, properties: Any, body: bytes) -> Message:
    return Message(
        method.exchange,
        _text(method.routing_key) or "",
        body,
        _text(properties.message_id),
        properties.headers,
        properties.content_type,
        properties.content_encoding,
        None if properties.expiration is None else int(properties.expiration),
        properties.timestamp,
        properties.type,
        properties.correlation_id,
        properties.reply_to,
        properties.app_id,
        properties.priority,
        properties.delivery_mode,
    )


def _text(value: str | bytes | None) -> str | None:
    """pika leaves a short string as bytes when it is not UTF-8."""
    return value.hex()[:255] if isinstance(value, bytes) else value
