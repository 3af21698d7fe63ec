"""What applications sent, read back from the messages that a broker accepted. No I/O."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Literal, TypedDict
from unittest.mock import ANY

from msgspec.structs import replace

from moorline import _codecs, _json
from moorline._broker import delays, joining
from moorline._codecs import CodecLike, MessageCodec
from moorline._codecs.registry import for_content_type
from moorline._core import header
from moorline._core.failures import clip
from moorline._core.topics import check_pattern, matches
from moorline._errors import NotSent
from moorline._events.topology import EXCHANGE
from moorline._handling.acknowledger import routing_key_of
from moorline._rpc import wire
from moorline._rpc.format import joined_queue
from moorline._transport.interface import FILLER, Message

Kind = Literal["published", "cast", "called", "sent"]

_SHOWN = 20  # records, in a failure
_MISSING = object()


class Expectation(TypedDict, total=False):
    times: int | None  # exactly so many, in place of at least one
    headers: Mapping[str, Any] | None  # among others
    codec: CodecLike | None


@dataclass(frozen=True, slots=True)
class Record:
    """A message that an application sent, with its payload as plain values."""

    kind: Kind
    name: str  # of the event, as service.method, or as send() gave it or else addressed it
    payload: Any  # a request's arguments by name. The body itself, if no codec reads it.
    id: str | None
    key: str | None
    headers: dict[str, Any]
    exchange: str
    routing_key: str
    delay: float  # the seconds that its sender asked for, or 0
    _codec: MessageCodec = field(repr=False, compare=False)

    def matches(self, pattern: str) -> bool:
        others = (self.exchange, self.routing_key) if self.kind == "sent" else ()
        return any(matches(check_pattern(pattern), each) for each in (self.name, *others) if each)


def read(messages: Iterable[Message], codec: CodecLike | None = None) -> Iterator[Record]:
    """Without moorline's own traffic: replies, retries, dead letters, probes and copies."""
    given = None if codec is None else _codecs.lookup(codec)
    seen = set()
    for message in chain.from_iterable(map(_parts, messages)):
        headers = message.headers or {}
        if delays.ASKED in headers:
            message = replace(message, exchange=headers.get(header.EXCHANGE, message.exchange))
        elif header.QUEUE in headers or header.REPLAY in headers or message.type == FILLER:
            continue
        identity = message.exchange, message.routing_key, message.message_id, message.body
        if identity in seen and header.may_be_copy(headers):
            continue
        seen.add(identity)
        if record := _record(message, given):
            yield record


def label(whole: Message) -> str:
    message, *others = _parts(whole)
    request = _request(message)
    name = request.method if request else message.type or routing_key_of(message)
    return f"{name!r} (id {message.message_id})" + (f" and {len(others)} more" if others else "")


def check(
    messages: Iterable[Message],
    kind: Kind,
    pattern: str,
    payload: Any,
    times: int | None = None,
    headers: Mapping[str, Any] | None = None,
    codec: CodecLike | None = None,
) -> None:
    __tracebackhide__ = True
    check_pattern(pattern)
    records = list(read(messages, codec))
    named = [each for each in records if each.kind == kind and each.matches(pattern)]
    faults = [_mismatch(each, payload, headers or {}) for each in named]
    count = faults.count(None)
    if count > 0 if times is None else count == times:
        return
    wanted = "" if payload is ANY else f" with {_short(payload)}"
    wanted += f" with headers {_short(headers)}" if headers else ""
    how_often = "at least once" if times is None else _times(times)
    closest = sorted(zip(named, faults, strict=True), key=lambda pair: pair[1] is not None)
    lines = [f"{_line(record)}: {fault or 'it matches'}" for record, fault in closest]
    lines = lines or list(map(_line, records))
    more = [f"and {len(lines) - _SHOWN} more"] if len(lines) > _SHOWN else []
    heading = "By that name:" if named else "There was only:" if records else "Nothing was sent."
    raise AssertionError(
        f"expected {pattern!r} to be {kind} {how_often}{wanted}, but found it {_times(count)}. "
        + "\n  ".join((heading, *lines[:_SHOWN], *more))
    )


def _parts(message: Message) -> list[Message]:
    return joining.split(message, message.routing_key.removeprefix(joined_queue("")))


def _record(message: Message, given: MessageCodec | None) -> Record | None:
    exchange, key = message.exchange, message.routing_key
    codec: MessageCodec = _codecs.JSON
    kind: Kind
    if request := _request(message):
        kind = "called" if request.call_id else "cast"
        name = f"{key or exchange.removesuffix('_fanout')}.{request.method}"
        payload: Any = request.arguments
    elif message.app_id is None or (exchange.startswith("moorline.") and exchange != EXCHANGE.name):
        return None
    else:
        kind = "published" if exchange == EXCHANGE.name else "sent"
        name = key if kind == "published" else message.type or key or exchange
        codec, payload = _decode(message, given)
    ordering_key, headers = header.text(message.headers, header.KEY), header.users(message.headers)
    id, delay = message.message_id, (header.number(message.headers, delays.ASKED) or 0) / 1000
    return Record(kind, name, payload, id, ordering_key, headers, exchange, key, delay, codec)


def _request(message: Message) -> wire.Request | None:
    if b'"oslo.message"' in message.body:
        with suppress(_json.Malformed):
            return wire.parse_request(wire.unwrap(message.body))
    return None


def _decode(message: Message, given: MessageCodec | None) -> tuple[MessageCodec, Any]:
    if given is not None:
        likely = [given]
    elif message.header("task") and message.header("lang"):
        likely = [_codecs.lookup("celery")]
    elif message.content_type == (raw := _codecs.lookup("bytes")).content_type:
        likely = [raw]
    else:
        likely = for_content_type(message.content_type)[::-1]  # a text of "1" is no number
    for codec in likely:
        with suppress(_json.Malformed):
            return codec, _payload(codec, message)
    return _codecs.lookup("bytes"), message.body


def _payload(codec: MessageCodec, message: Message) -> Any:
    contents = codec.read(message, codec.body_of(message, sys.maxsize - 1))
    if codec.is_for_tasks:  # as send() takes them
        args, kwargs = contents.payload.args, contents.payload.kwargs
        return (args, kwargs) if args and kwargs else args or kwargs
    return codec.converter(Any, "a record")(contents.payload, contents.reread)


def _mismatch(record: Record, payload: Any, headers: Mapping[str, Any]) -> str | None:
    present = {name: value for name, value in record.headers.items() if name in headers}
    return _difference(payload, record.payload, "payload", record._codec) or _difference(
        dict(headers), present, "headers", _codecs.JSON
    )


def _difference(wanted: Any, found: Any, path: str, codec: MessageCodec) -> str | None:
    """The first place where they differ. What is wanted may be typed, or hold ``ANY``."""
    if found is _MISSING or wanted is _MISSING:
        return f"{path} is missing" if found is _MISSING else f"{path} was not expected"
    if wanted == found:
        return None
    if isinstance(wanted, dict) and isinstance(found, dict):
        if not all(isinstance(key, str) for key in wanted):
            wanted = _as_received(wanted, codec)
        pairs = [(k, wanted.get(k, _MISSING), found.get(k, _MISSING)) for k in wanted | found]
    elif isinstance(wanted, list | tuple) and isinstance(found, list) and len(wanted) == len(found):
        pairs = [(n, *pair) for n, pair in enumerate(zip(wanted, found, strict=True))]
    elif (plain := _as_received(wanted, codec)) == found or type(plain) is not type(wanted):
        return _difference(plain, found, path, codec)
    else:
        return f"{path} is {_short(found)}, not {_short(wanted)}"
    differences = (_difference(a, b, f"{path}[{key!r}]", codec) for key, a, b in pairs)
    return next(filter(None, differences), None)


def _as_received(value: Any, codec: MessageCodec) -> Any:
    message = Message("", "", b"", "id", type="name", app_id="test", timestamp=0)
    with suppress(NotSent, _json.Malformed):
        codec.write(message, [value] if codec.is_for_tasks else value)
        return _payload(codec, message)[0] if codec.is_for_tasks else _payload(codec, message)
    return value


def _line(record: Record) -> str:
    return f"{record.kind} {record.name!r} {_short(record.payload)}"


def _short(value: object) -> str:
    return clip(repr(value), 300)


def _times(count: int) -> str:
    return "once" if count == 1 else f"{count} times"
