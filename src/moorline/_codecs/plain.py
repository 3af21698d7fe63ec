"""The codecs whose body is the payload and nothing else."""

import re
from functools import partial
from typing import Any

import msgspec

from moorline import _json
from moorline._codecs.base import Codec, Contents, MessageCodec, media_type
from moorline._core.failures import summary_of
from moorline._errors import ConfigError, InvalidMessage, TooLarge
from moorline._transport.interface import Message

MSGPACK_TYPES = ("application/msgpack", "application/x-msgpack", "application/vnd.msgpack")

_CHARSET = re.compile(r"charset\s*=\s*\"?([^\s\";]+)", re.IGNORECASE)
# Python has other "encodings", such as punycode, whose time grows with the square of their input.
_CHARSETS = re.compile(r"utf-?(8|16|32)(-?[bl]e)?|(us-)?ascii|(iso-8859-|latin-?|windows-|cp)\d+")
_NOT_CONTAINERS = bytes(set(range(256)) - {*range(0x80, 0xA0), *range(0xDC, 0xE0)})


class Json(MessageCodec):
    name, content_type = "json", "application/json"

    def write(self, message: Message, payload: Any) -> None:
        message.body = _json.trimmed(_json.encode(payload))

    def read(self, message: Message, body: bytes) -> Contents:
        # Other content types are often wrong. But MessagePack's 49 would pass for JSON's 1.
        if message.content_type != self.content_type and media_type(message) in MSGPACK_TYPES:
            raise _json.Malformed('it is MessagePack: give its handler codec="msgpack"')
        reread = partial(_json.decode, body, _json.MAX_DEPTH, True)
        return Contents(None, message.message_id, _json.decode(body), {}, {}, reread)


class MessagePack(MessageCodec):
    name, content_type = "msgpack", MSGPACK_TYPES[0]

    _pack = msgspec.msgpack.Encoder(enc_hook=_json.model_as_plain).encode

    def write(self, message: Message, payload: Any) -> None:
        message.content_type = self.content_type
        try:
            message.body = self._pack(payload)
            unpack(message.body)
        except (RecursionError, _json.Malformed):
            raise TooLarge(_json.TOO_DEEP) from None
        except Exception as error:  # properties and serializers raise what they like
            raise InvalidMessage(f"cannot encode as MessagePack: {summary_of(error)}") from None

    def read(self, message: Message, body: bytes) -> Contents:
        if media_type(message) == Json.content_type:
            raise _json.Malformed('it is JSON: give its handler codec="json"')
        return Contents(None, message.message_id, unpack(body))

    def converter(self, annotation: Any, where: str) -> _json.Converter:
        return _json.converter(annotation, where, native=True)


class Bytes(MessageCodec):
    name, content_type = "bytes", "application/octet-stream"

    def write(self, message: Message, payload: Any) -> None:
        if not isinstance(payload, bytes | bytearray | memoryview):
            raise InvalidMessage(f"the bytes codec sends bytes, not {type(payload).__name__}")
        message.body, message.content_type = bytes(payload), self.content_type

    def read(self, message: Message, body: bytes) -> Contents:
        return Contents(None, message.message_id, body)

    def converter(self, annotation: Any, where: str) -> _json.Converter:
        if annotation not in (Any, bytes):
            raise ConfigError(f"{where} must be bytes, which is what its codec gives")
        return _json.unchecked


class Text(MessageCodec):
    name, content_type = "text", "text/plain; charset=utf-8"

    def write(self, message: Message, payload: Any) -> None:
        if not isinstance(payload, str):
            raise InvalidMessage(f"the text codec sends a str, not {type(payload).__name__}")
        try:
            message.body, message.content_type = payload.encode(), self.content_type
        except UnicodeError as error:
            raise InvalidMessage(f"cannot encode as UTF-8: {error}") from None

    def read(self, message: Message, body: bytes) -> Contents:
        media_type(message)
        return Contents(None, message.message_id, text_of(message, body))

    def converter(self, annotation: Any, where: str) -> _json.Converter:
        if annotation is bytes:
            raise ConfigError(f'{where} is bytes, and its codec gives a str: use codec="bytes"')
        return _json.converter(annotation, where, native=True)


class Custom(MessageCodec):
    """A user's codec. It decodes when the handler, and so the annotation, is known."""

    def __init__(self, codec: Codec) -> None:
        self.name, self.content_type = type(codec).__name__, codec.content_type
        self.codec = codec

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Custom) and other.codec == self.codec

    def write(self, message: Message, payload: Any) -> None:
        try:
            body = self.codec.encode(payload)
        except Exception as error:
            raise InvalidMessage(f"{self.name} cannot encode it: {summary_of(error)}") from None
        if not isinstance(body, bytes | bytearray | memoryview):
            raise InvalidMessage(f"{self.name} must encode to bytes, not {type(body).__name__}")
        message.body, message.content_type = bytes(body), self.content_type

    def read(self, message: Message, body: bytes) -> Contents:
        media_type(message)
        return Contents(None, message.message_id, body)

    def converter(self, annotation: Any, where: str) -> _json.Converter:
        try:
            convert = _json.converter(annotation, where, native=True)
        except ConfigError:  # a class that only the codec knows
            convert = partial(_instance_of, annotation)

        def decode(body: bytes, reread: _json.Reread | None = None, /) -> Any:
            try:
                value = self.codec.decode(body, annotation)
            except Exception as error:
                raise _json.Malformed(f"{self.name} raised {summary_of(error)}") from None
            return value if type(value) is annotation else convert(value)

        return decode


JSON = Json()


def unpack(body: bytes) -> Any:
    """MessagePack as plain values, within the limit on nesting. Raises ``Malformed``."""
    try:
        value = msgspec.msgpack.decode(body)
    except RecursionError:
        raise _json.Malformed(_json.TOO_DEEP) from None
    except (ValueError, msgspec.DecodeError) as error:
        raise _json.Malformed(f"not valid MessagePack: {error}") from None
    if len(body.translate(None, _NOT_CONTAINERS)) > _json.MAX_DEPTH and _nests_too_deep(value):
        raise _json.Malformed(_json.TOO_DEEP)
    return value


def text_of(message: Message, body: bytes) -> str:
    """By the charset of its content type or, as kombu has it, of its content encoding."""
    stated = _CHARSET.search(str(message.content_type))
    charset = stated[1].lower() if stated else str(message.content_encoding).lower()
    if not _CHARSETS.fullmatch(charset):
        if stated:
            raise _json.Malformed(f"its charset, {charset!r:.60}, is not supported")
        charset = "utf-8"
    try:
        return body.decode(charset)
    except (LookupError, UnicodeError) as error:
        raise _json.Malformed(f"not valid text: {error}") from None


def _nests_too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, list | dict) else []
    for _ in range(_json.MAX_DEPTH):
        parts = (each.values() if type(each) is dict else each for each in level)
        level = [each for part in parts for each in part if type(each) in (list, dict)]
    return bool(level)


def _instance_of(annotation: Any, value: Any, reread: _json.Reread | None = None, /) -> Any:
    if isinstance(annotation, type) and not isinstance(value, annotation):
        raise _json.Malformed(f"expected {annotation.__name__}, got {type(value).__name__}")
    return value
