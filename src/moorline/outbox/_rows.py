"""What the outbox stores for an event or a message. Nothing here touches the database."""

from typing import Any, cast

from moorline import _codecs, _json
from moorline._broker import hooks
from moorline._core import header
from moorline._events import sending, wire
from moorline._events.sending import StoredOptions
from moorline._events.wire import EventOptions
from moorline._transport.interface import Message
from moorline.outbox._tables import Properties


def of_event(name: str, payload: object, options: EventOptions, max_size: int) -> dict[str, Any]:
    required = options.pop("require_subscriber", False)
    message = wire.to_message(name, payload, app_id="", **cast(Any, options))
    is_json = _codecs.lookup(options.get("codec", "json")) is _codecs.JSON
    return _row(message, required, is_json, max_size)


def of_message(payload: object, options: StoredOptions, max_size: int) -> dict[str, Any]:
    required = options.pop("require_subscriber", True)
    return _row(sending.to_message(payload, "", **cast(Any, options)), required, False, max_size)


def _row(message: Message, required: bool, is_json_event: bool, max_size: int) -> dict[str, Any]:
    if hooks.tracer is not None:
        with hooks.tracer.sending(message, "create"):
            pass  # its context is stored with the event
    stored = header.users(message.headers)
    values = {
        "message_id": message.message_id,
        "name": message.routing_key,
        "event_key": message.header(header.KEY),
        "headers": _json.encode(stored) if stored else None,
        "body": _json.check_size(message.body, max_size),
        "require_subscriber": bool(required),
    }
    if is_json_event:
        return values
    properties = {name: getattr(message, name) for name in Properties.__annotations__}
    return values | {"exchange": message.exchange, "properties": _json.encode(properties)}
