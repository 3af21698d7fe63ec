"""An event as a message, and back."""

import re
import time
from collections.abc import Mapping
from typing import Any, TypedDict

from moorline import _codecs
from moorline._core import header
from moorline._core.ids import new_id
from moorline._core.topics import check_event_name
from moorline._errors import InvalidMessage
from moorline._events.topology import EXCHANGE
from moorline._transport.interface import Message

HeaderValue = str | int | bool

_SHORT_TEXT = 255
_UNSTORABLE = re.compile("[\\0\\ud800-\\udfff]")
_INTEGERS = range(-(2**63), 2**63)


class EventOptions(TypedDict, total=False):
    """What ``outbox.add()`` shares with ``bus.publish()``."""

    id: str | None
    key: str | None
    headers: Mapping[str, HeaderValue] | None
    require_subscriber: bool
    codec: _codecs.CodecLike


class PublishOptions(EventOptions, total=False):
    timeout: float | None
    priority: str | None


def to_message(
    name: str,
    payload: object,
    *,
    app_id: str,
    id: str | None = None,
    key: str | None = None,
    headers: Mapping[str, HeaderValue] | None = None,
    codec: _codecs.CodecLike = _codecs.JSON,
) -> Message:
    message = Message(
        EXCHANGE.name,
        check_event_name(name),
        b"",
        new_id() if id is None else check_text("an id", id),
        header_table(headers, key) if headers or key is not None else None,
        timestamp=int(time.time()),
        type=name,
        app_id=app_id,
    )
    _codecs.lookup(codec).write(message, payload)
    return message


def header_table(
    headers: Mapping[str, HeaderValue] | None, key: str | None
) -> dict[str, Any] | None:
    table = {_check_header(name, value): value for name, value in (headers or {}).items()}
    if key is not None:
        table[header.KEY] = check_text("a key", key)
    return table or None


def check_text(what: str, text: object) -> str:
    if (
        not isinstance(text, str)
        or _UNSTORABLE.search(text)
        or not 0 < len(text.encode()) <= _SHORT_TEXT
    ):
        raise InvalidMessage(f"{what} is a string of 1 to {_SHORT_TEXT} bytes, not {text!r:.300}")
    return text


def _check_header(name: str, value: object) -> str:
    check_text("a header's name", name)
    if header.is_ours(name) or header.is_brokers(name):
        raise InvalidMessage(f"the header {name!r} belongs to moorline or to the broker")
    if not isinstance(value, str) and not (isinstance(value, int) and int(value) in _INTEGERS):
        raise InvalidMessage(f"the header {name!r} must be a string, a 64-bit integer or a boolean")
    return name
