"""What the outbox stores for an event or a message. Nothing here touches the database."""

from typing import Any, cast

from moorline import _codecs, _json
from moorline._broker import hooks
from moorline._core import header
from moorline._core.due import Due, DueOptions, due_of
from moorline._events import sending, wire
from moorline._events.sending import StoredOptions
from moorline._events.wire import EventOptions
from moorline._transport.interface import Message
from moorline.outbox._tables import Properties


def of_event(name: str, payload: object, options: EventOptions, max_size: int) -> dict[str, Any]:
    required, due = options.pop("require_subscriber", False), _take_due(options)
    message = wire.to_message(name, payload, app_id="", **cast(Any, options))
    is_json = _codecs.lookup(options.get("codec", "json")) is _codecs.JSON
    return _row(message, required, due, is_json, max_size)


def of_message(payload: object, options: StoredOptions, max_size: int) -> dict[str, Any]:
    required, due = options.pop("require_subscriber", True), _take_due(options)
    return _row(
        sending.to_message(payload, "", **cast(Any, options)), required, due, False, max_size
    )


def _take_due(options: DueOptions) -> Due | None:
    return due_of(options.pop("delay", None), options.pop("at", None))


def _row(
    message: Message, required: bool, due: Due | None, is_json_event: bool, max_size: int
) -> dict[str, Any]:
    if due is not None:
        sending.check_delayable(message, required)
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
    waits = (
        {}
        if due is None or due == Due()
        else {"delay": due.delay}
        if due.at is None
        else {"at": due.at}
    )
    if is_json_event and not waits:
        return values
    properties = {name: getattr(message, name) for name in Properties.__annotations__}
    return values | {"exchange": message.exchange, "properties": _json.encode(properties | waits)}
