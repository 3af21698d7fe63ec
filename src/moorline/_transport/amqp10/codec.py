"""Messages to AMQP 1.0's sections and back, by the rules that RabbitMQ converts them with.

Proton's own ``Message`` is of no use here: it keeps only the last section of a body, and cannot
tell an absent field from its default. docs/amqp10.md has the mapping as a table.
"""

import hashlib
import struct
from contextlib import suppress
from typing import Any
from urllib.parse import quote, unquote
from uuid import UUID

from proton import symbol, timestamp, ubyte, uint, ulong

from moorline._core import header
from moorline._transport.amqp10 import values
from moorline._transport.amqp10.values import plain, typed
from moorline._transport.interface import VALUE_BODY, Message, Unencodable

_TYPE, _APP_ID, _DEATHS = "x-basic-type", "x-basic-app-id", "x-opt-deaths"
_QUEUES = "/queues/"
_UUID = "urn:uuid:"
_DATA_SECTION = struct.Struct(">4sI")
_MAX_SECTIONS = 4096

_FIELDS = (
    *("message-id", "user-id", "to", "subject", "reply-to", "correlation-id", "content-type"),
    *("content-encoding", "absolute-expiry-time", "creation-time", "group-id", "group-sequence"),
    "reply-to-group-id",
)
_TYPES = {"absolute-expiry-time": timestamp, "creation-time": timestamp, "group-sequence": uint}


def encode(message: Message, to: str, rabbitmq: bool) -> bytes:
    try:
        return _encode(message, to, rabbitmq)
    except values.ERRORS as error:
        raise Unencodable(f"AMQP cannot carry a header or property: {error}") from None


def decode(payload: bytes, queue: str, rabbitmq: bool) -> tuple[Message, int, str | None]:
    """The message, how often it was delivered before, and why it cannot be read, if so."""
    try:
        return *_decode(memoryview(payload), queue, rabbitmq), None
    except (*values.ERRORS, AttributeError, IndexError) as error:
        return Message("", queue, bytes(payload), content_type=None), 0, repr(error)


def _encode(message: Message, to: str, rabbitmq: bool) -> bytes:
    fields = _properties(message, rabbitmq)
    annotations: dict[str, Any] = {}
    application: dict[str, Any] = {}
    for name, value in (message.headers or {}).items():
        if name == header.AMQP10 and isinstance(value, dict):
            fields |= {field: _field(field, each) for field, each in value.items()}
        elif name.startswith("x-") and name.isascii():
            annotations[symbol(name)] = typed(value)
        elif name == "CC" and rabbitmq:
            annotations[symbol("x-cc")] = typed(value)
        elif isinstance(value, list | tuple | dict):  # application properties are flat
            annotations.setdefault(symbol(header.NESTED), {})[name] = typed(value)
        else:
            application[name] = typed(value)
    if message.type is not None and message.type != VALUE_BODY:
        annotations[symbol(_TYPE)] = message.type
    if message.app_id is not None and fields["group-id"] != message.app_id:
        annotations[symbol(_APP_ID)] = message.app_id
    if message.exchange and not rabbitmq:  # they route by it
        fields["subject"] = message.routing_key
    fields["to"], fields["user-id"] = to, None
    header_fields = [
        message.delivery_mode == 2,
        None if message.priority is None else ubyte(message.priority),
        None if message.expiration is None else uint(min(message.expiration, 2**32 - 1)),
    ]
    sections = (
        (values.HEADER, header_fields),
        (values.ANNOTATIONS, annotations),
        (values.PROPERTIES, list(map(fields.get, _FIELDS))),
        (values.APPLICATION, application),
    )
    head = values.write_sections(*(each for each in sections if each[1]))
    if message.type == VALUE_BODY and _is_value(message.body):
        return head + message.body
    return b"".join((head, _DATA_SECTION.pack(b"\0\x53\x75\xb0", len(message.body)), message.body))


def _properties(message: Message, rabbitmq: bool) -> dict[str, Any]:
    reply_to = message.reply_to
    return {
        "message-id": _typed_id(message.message_id),
        # A copy keeps it, since Artemis applies a queue's filter to what is sent straight there.
        "subject": message.routing_key if message.exchange else _first_key(message.headers),
        "reply-to": _QUEUES + quote(reply_to, safe="") if rabbitmq and reply_to else reply_to,
        "correlation-id": _typed_id(message.correlation_id),
        "content-type": message.content_type and symbol(message.content_type),
        "content-encoding": message.content_encoding and symbol(message.content_encoding),
        "creation-time": None if message.timestamp is None else timestamp(message.timestamp * 1000),
        # Other brokers would give all of one application's messages to one consumer.
        "group-id": message.app_id if rabbitmq else None,
    }


def _decode(payload: memoryview, queue: str, rabbitmq: bool) -> tuple[Message, int]:
    sections, body, is_value = _split(payload)
    header_fields = [*sections.get(values.HEADER, ()), *[None] * 5]
    durable, priority, ttl, first_acquirer, count = plain(header_fields[:5])
    found = dict(zip(_FIELDS, sections.get(values.PROPERTIES, ()), strict=False))
    headers = plain(sections.get(values.APPLICATION) or {})
    headers |= plain(sections.get(values.ANNOTATIONS) or {})
    if isinstance(nested := headers.pop(header.NESTED, None), dict):
        headers |= nested
    subject, created, reply_to = map(found.get, ("subject", "creation-time", "reply-to"))
    app_id = headers.pop(_APP_ID, found.get("group-id") if rabbitmq else None)
    if rabbitmq:
        exchange, key = headers.pop("x-exchange", ""), headers.pop("x-routing-key", queue)
        count = _from_rabbitmq(headers, first_acquirer)
        if reply_to and reply_to.startswith(_QUEUES):
            reply_to = unquote(reply_to.removeprefix(_QUEUES))
    else:
        routed = subject and _first_key(headers) is None
        exchange, key = (found.get("to") or "", subject) if routed else ("", queue)
    message = Message(
        str(exchange),
        str(key),
        body,
        _text_id(found.get("message-id")),
        headers,
        plain(found.get("content-type")),
        plain(found.get("content-encoding")),
        ttl,
        None if created is None else int(created) // 1000,
        VALUE_BODY if is_value else headers.pop(_TYPE, None),
        _text_id(found.get("correlation-id")),
        reply_to,
        app_id,
        priority,
        2 if durable else 1,
    )
    implied = _properties(message, rabbitmq)
    if rest := {
        name: int(value) if isinstance(value, timestamp) else plain(value)
        for name, value in found.items()
        if value is not None and name not in ("to", "user-id") and value != implied.get(name)
    }:
        headers[header.AMQP10] = rest
    message.headers = headers or None
    return message, count or 0


def _split(rest: memoryview) -> tuple[dict[int, Any], bytes, bool]:
    """The sections before the body, the body, and whether that is still in AMQP's encoding."""
    sections: dict[int, Any] = {}
    parts = []
    for _ in range(_MAX_SECTIONS):
        if not rest:
            break
        code = values.section_code(rest)
        if code in (values.SEQUENCE, values.VALUE):
            return sections, bytes(rest), True
        value, rest = values.read_section(rest)
        if code == values.DATA:
            parts.append(value)
        else:
            sections[code] = value
    if rest:
        raise ValueError(f"it has over {_MAX_SECTIONS} sections")
    return sections, b"".join(parts), False


def _from_rabbitmq(headers: dict[str, Any], first_acquirer: bool | None) -> int:
    """Give its annotations their names in AMQP 0-9-1, and count the earlier deliveries."""
    if "x-cc" in headers:
        headers["CC"] = headers.pop("x-cc")
    if (deaths := headers.pop(_DEATHS, None)) is not None:
        headers["x-death"] = deaths
    if first_acquirer:
        return 0
    # A message that was dead-lettered has no first acquirer, even when it is new to this queue.
    counts = (header.number(headers, name) for name in ("x-acquired-count", "x-delivery-count"))
    return next(filter(None, counts), int(deaths is None))


def _first_key(headers: dict[str, Any] | None) -> str | None:
    return header.text(headers, header.ROUTING_KEY)


def _is_value(body: bytes) -> bool:
    with suppress(*values.ERRORS, IndexError):
        return values.section_code(memoryview(body)) in (values.SEQUENCE, values.VALUE)
    return False


def _field(name: str, value: Any) -> Any:
    if name.endswith("-id") and isinstance(value, int):
        return ulong(value)
    return _TYPES[name](value) if name in _TYPES else value


def _typed_id(id: str | None) -> str | UUID | None:
    if id is not None and id.startswith(_UUID):
        with suppress(ValueError):
            return parsed if (parsed := UUID(id)).urn == id else id
    return id


def _text_id(id: Any) -> str | None:
    """An id may also be a number, a UUID or bytes, and of any length."""
    if id is None or isinstance(id, UUID):
        return None if id is None else id.urn
    id = plain(id)
    text = id.hex() if isinstance(id, bytes) else str(id)
    return text if len(text.encode()) <= 255 else hashlib.sha256(text.encode()).hexdigest()
