"""An event as a message, and back."""

import time
from collections.abc import Mapping

from moorline import _codecs
from moorline._core.due import DueOptions
from moorline._core.ids import new_id
from moorline._core.topics import check_event_name
from moorline._core.user_headers import HeaderValue, check_text, header_table
from moorline._events.topology import EXCHANGE
from moorline._transport.interface import Message


class EventOptions(DueOptions, total=False):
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
