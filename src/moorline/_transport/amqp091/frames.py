"""Frames, packed and unpacked. No I/O.

pika's classes stand for methods. A message does without them, since they would cost as much as all
the rest of a call. tests/transport/test_frames.py holds it to pika's bytes.
"""

import struct
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from pika import exceptions, frame, spec

from moorline._transport.amqp091 import tables
from moorline._transport.amqp091.tables import common_string, short_string, text_or_bytes
from moorline._transport.interface import Message, Oversized, Refused, Unencodable

Part = bytes | memoryview

HEARTBEAT = frame.Heartbeat().marshal()

FRAME = struct.Struct(">BHI")  # kind, channel, size; after the payload comes one more byte
METHOD = struct.Struct(">BHII")  # and the method's number
TAG = struct.Struct(">QB")  # and a flag

_HEADER = struct.Struct(">BHIHHQH")  # and class, weight, the body's size, which properties follow
_CONTENT = struct.Struct(">HHQH")  # the same, without the frame's own part
_SETTLEMENT = struct.Struct(">BHIIQBB")
_END = b"\xce"
_BYTE = [bytes([n]) for n in range(256)]
_LONG = struct.Struct(">Q")
_BASIC = spec.BasicProperties.INDEX
_OVERHEAD = FRAME.size + 1
_WORTH_COPYING = 16 * 1024

# The flags that say which properties follow.
_CONTENT_TYPE = spec.BasicProperties.FLAG_CONTENT_TYPE
_CONTENT_ENCODING = spec.BasicProperties.FLAG_CONTENT_ENCODING
_HEADERS = spec.BasicProperties.FLAG_HEADERS
_DELIVERY_MODE = spec.BasicProperties.FLAG_DELIVERY_MODE
_PRIORITY = spec.BasicProperties.FLAG_PRIORITY
_CORRELATION_ID = spec.BasicProperties.FLAG_CORRELATION_ID
_REPLY_TO = spec.BasicProperties.FLAG_REPLY_TO
_EXPIRATION = spec.BasicProperties.FLAG_EXPIRATION
_MESSAGE_ID = spec.BasicProperties.FLAG_MESSAGE_ID
_TIMESTAMP = spec.BasicProperties.FLAG_TIMESTAMP
_TYPE = spec.BasicProperties.FLAG_TYPE
_USER_ID = spec.BasicProperties.FLAG_USER_ID
_APP_ID = spec.BasicProperties.FLAG_APP_ID

_ERRORS = exceptions.AMQPError, TypeError, *tables.ERRORS


def method(channel: int, method: Any, arguments: Mapping[str, Any] | None = None) -> bytes:
    """``arguments`` are for a method that ends in a table. Raises ``Refused``."""
    try:
        payload: bytes = method.INDEX.to_bytes(4) + b"".join(method.encode())
        if arguments:
            payload = payload[:-4] + tables.encode(arguments)
    except exceptions.ShortStringTooLong as error:
        raise Refused(_too_long(error)) from None
    except tables.ERRORS as error:
        raise Refused(f"AMQP cannot carry an argument: {error}") from None
    return FRAME.pack(1, channel, len(payload)) + payload + _END


def _too_long(error: Exception) -> str:
    return f"a name is over AMQP's limit of 255 bytes: {error.args[0]!r:.60}"


def read_method(index: int, payload: Part) -> Any:
    return spec.methods[index]().decode(bytes(payload), 4)


def settlement(channel: int, index: int, tag: int, flags: int) -> bytes:
    """An acknowledgement, or one of the two negative ones."""
    return _SETTLEMENT.pack(1, channel, 13, index, tag, flags, 0xCE)


def publication(channel: int, message: Message, mandatory: bool, frame_max: int) -> list[Part]:
    """A large body is not copied. Raises ``Unencodable`` or ``Oversized``."""
    try:
        method = _publish(channel, message.exchange, message.routing_key, mandatory)
        flags, properties = _properties(message)
    except exceptions.ShortStringTooLong as error:
        raise Unencodable(_too_long(error)) from None
    except _ERRORS as error:
        raise Unencodable(f"AMQP cannot carry a header or property: {error}") from None
    body, size, room = message.body, len(properties) + 14, frame_max - _OVERHEAD
    if size > room:  # properties cannot span frames, and the broker would disconnect
        raise Oversized(f"its headers take {size} bytes, and the broker's limit is {room}")
    header = _HEADER.pack(2, channel, size, _BASIC, 0, len(body), flags)
    if 0 < (length := len(body)) <= _WORTH_COPYING and length <= room:
        start = FRAME.pack(3, channel, length)
        return [b"".join((method, header, properties, _END, start, body, _END))]
    parts: list[Part] = [method, header, properties, _END]
    for at in range(0, length, room):
        piece = memoryview(body)[at : at + room]
        parts += FRAME.pack(3, channel, len(piece)), piece, _END
    return parts


def delivery(received: bytes, method: int, header: int) -> tuple[Message, int, bool, int] | None:
    """The message whose method and header frames start there, its tag, whether it is redelivered,
    and where it ends. None unless it is all there, in one body frame, and readable."""
    try:
        kind, channel, size, _, _, length, flags = _HEADER.unpack_from(received, header)
        body = header + size + _OVERHEAD
        end = body + length + _OVERHEAD
        if (
            kind != 2
            or received[method + 1 : method + 3] != received[header + 1 : header + 3]
            or FRAME.unpack_from(received, body) != (3, channel, length)
            or received[end - 1] != 0xCE
        ):
            return None
        at = method + METHOD.size
        at += received[at] + 1  # the consumer's tag
        tag, redelivered = TAG.unpack_from(received, at)
        exchange, key = _route(received[at + TAG.size : header - 1])
        message = Message(exchange, key, received[body + FRAME.size : end - 1])
        if _read_properties(message, flags, received[header + _HEADER.size : body - 1]):
            return None
    except _ERRORS:
        return None
    return message, tag, bool(redelivered), end


class Content:
    """A message that comes frame by frame, after the method that carries it."""

    def __init__(self, method: Any) -> None:
        self.method = method
        self._header = b""
        self._parts: list[Part] = []
        self._missing = 0

    def add(self, payload: Part) -> tuple[Message, str | None] | None:
        """Once it is whole: the message, and why its headers could not be read."""
        if self._header:
            self._parts.append(payload)
            self._missing -= len(payload)
        else:
            self._header, self._missing = bytes(payload), _CONTENT.unpack_from(payload)[2]
        if self._missing > 0:
            return None
        body, flags = b"".join(self._parts), _CONTENT.unpack_from(self._header)[3]
        message = Message(self.method.exchange, _name(self.method.routing_key), body)
        return message, _read_properties(message, flags, self._header[_CONTENT.size :])


@lru_cache(1024)
def _publish(channel: int, exchange: str, key: str, mandatory: bool) -> bytes:
    return frame.Method(channel, spec.Basic.Publish(0, exchange, key, mandatory)).marshal()


@lru_cache(1024)
def _route(packed: bytes) -> tuple[str, str]:
    return packed[1 : packed[0] + 1].decode(), packed[packed[0] + 2 :].decode()


def _name(text: str | bytes) -> str:
    """An id or a routing key must be text, even if it is not UTF-8."""
    return text.hex()[:255] if isinstance(text, bytes) else text


def _properties(message: Message) -> tuple[int, bytes]:
    flags = 0
    parts: list[Any] = []
    if message.content_type is not None:
        flags |= _CONTENT_TYPE
        parts.append(common_string(message.content_type))
    if message.content_encoding is not None:
        flags |= _CONTENT_ENCODING
        parts.append(common_string(message.content_encoding))
    if message.headers is not None:
        flags |= _HEADERS
        parts.append(tables.encode(message.headers))
    if message.delivery_mode is not None:
        flags |= _DELIVERY_MODE
        parts.append(_BYTE[message.delivery_mode])
    if message.priority is not None:
        flags |= _PRIORITY
        parts.append(_BYTE[message.priority])
    if message.correlation_id is not None:
        flags |= _CORRELATION_ID
        parts.append(short_string(message.correlation_id))
    if message.reply_to is not None:
        flags |= _REPLY_TO
        parts.append(common_string(message.reply_to))
    if message.expiration is not None:
        flags |= _EXPIRATION
        parts.append(common_string(str(message.expiration)))
    if message.message_id is not None:
        flags |= _MESSAGE_ID
        parts.append(short_string(message.message_id))
    if message.timestamp is not None:
        flags |= _TIMESTAMP
        parts.append(_LONG.pack(message.timestamp))
    if message.type is not None:
        flags |= _TYPE
        parts.append(common_string(message.type))
    if message.app_id is not None:
        flags |= _APP_ID
        parts.append(common_string(message.app_id))
    return flags, b"".join(parts)


def _read_properties(message: Message, flags: int, packed: bytes) -> str | None:
    """Returns why the headers could not be read, if so.

    A string is a byte of length and its text. Each slice below moves ``at`` past its string.
    """
    at, defect = 0, None
    if flags & _CONTENT_TYPE:
        message.content_type = text_or_bytes(packed[at + 1 : (at := at + 1 + packed[at])])
    else:
        message.content_type = None
    if flags & _CONTENT_ENCODING:
        message.content_encoding = text_or_bytes(packed[at + 1 : (at := at + 1 + packed[at])])
    if flags & _HEADERS:
        try:
            message.headers, at = tables.decode(packed, at)
        except tables.ERRORS as error:
            defect, at = str(error), tables.span(packed, at)[1]
    if flags & _DELIVERY_MODE:
        message.delivery_mode, at = packed[at], at + 1
    else:
        message.delivery_mode = None
    if flags & _PRIORITY:
        message.priority, at = packed[at], at + 1
    if flags & _CORRELATION_ID:
        message.correlation_id = text_or_bytes(packed[at + 1 : (at := at + 1 + packed[at])])
    if flags & _REPLY_TO:
        message.reply_to = text_or_bytes(packed[at + 1 : (at := at + 1 + packed[at])])
    if flags & _EXPIRATION:
        message.expiration = int(packed[at + 1 : (at := at + 1 + packed[at])])
    if flags & _MESSAGE_ID:
        message.message_id = _name(text_or_bytes(packed[at + 1 : (at := at + 1 + packed[at])]))
    if flags & _TIMESTAMP:
        [message.timestamp], at = _LONG.unpack_from(packed, at), at + 8
    if flags & _TYPE:
        message.type = text_or_bytes(packed[at + 1 : (at := at + 1 + packed[at])])
    if flags & _USER_ID:
        at += 1 + packed[at]
    if flags & _APP_ID:
        message.app_id = text_or_bytes(packed[at + 1 : at + 1 + packed[at]])
    return defect
