"""Events as oslo.messaging's notifications: an event's name is a notification's ``event_type``."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

import msgspec

from moorline import _json
from moorline._broker.outgoing import Destination
from moorline._codecs import Contents, MessageCodec
from moorline._core.ids import new_id
from moorline._errors import ConfigError, InvalidMessage
from moorline._events.format import EventFormat
from moorline._oslo.format import FleetRpcFormat
from moorline._rpc import wire
from moorline._transport.interface import Binding, Message, Topology

PRIORITIES = ("audit", "debug", "info", "warn", "error", "critical", "sample")

_METADATA = ("publisher_id", "priority", "timestamp")


class Notifications(EventFormat):
    routes_by_name = False

    def __init__(
        self, rpc_format: FleetRpcFormat, topics: Sequence[str], enveloped: bool, elsewhere: bool
    ) -> None:
        self._rpc_format = rpc_format
        self._topics = topics
        self._enveloped = enveloped
        self._elsewhere = elsewhere

    def address(self, event: Message, priority: str | None) -> list[tuple[Destination, Message]]:
        self._check_here()
        level = str(priority or "info").lower().replace("warning", "warn")
        if level not in PRIORITIES:
            raise InvalidMessage(
                f"priority must be one of {', '.join(PRIORITIES)}, not {priority!r}"
            )
        fields = {
            "message_id": event.message_id,
            "publisher_id": event.app_id,
            "event_type": event.routing_key,
            "priority": level.upper(),
            "payload": msgspec.Raw(event.body),
            "timestamp": f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S.%f}",
        }
        addressed, exchange = [], self._rpc_format.exchange
        for key in (f"{topic}.{level}" for topic in self._topics):
            inner = _json.dumps(fields | {"_unique_id": new_id()})
            body = wire.envelope(inner.decode()) if self._enveloped else inner
            message = self._rpc_format.message(exchange, key, body, event.message_id)
            message.headers = (message.headers or {}) | (event.headers or {})
            addressed.append((self._rpc_format.notification_destination(exchange, key), message))
        return addressed

    def bind(self, queue: str, patterns: Iterable[str]) -> Topology:
        """Like a listener's pool, the queue gets its own copy of each."""
        self._check_here()
        exchange = self._rpc_format.exchange
        keys = (f"{topic}.{level}" for topic in self._topics for level in PRIORITIES)
        bindings = tuple(Binding(exchange, queue, key) for key in keys)
        return replace(self._rpc_format.fleet.control(exchange), bindings=bindings)

    def _read(self, message: Message, max_size: int, codec: MessageCodec) -> Contents:
        fields = self._rpc_format.unwrap(message)
        name, id = fields.get("event_type"), fields.get("message_id")
        if not isinstance(name, str) or len(name) > 1000:
            raise _json.Malformed("it is not a notification: it has no event_type")
        metadata = {key: fields.get(key) for key in _METADATA}
        id = id if isinstance(id, str) else None
        context, reread = wire.context_of(fields), partial(wire.reread, fields, "payload")
        return Contents(name, id, fields.get("payload"), metadata, context, reread)

    def _check_here(self) -> None:
        if self._elsewhere:
            raise ConfigError(
                "this configuration sends notifications to another broker than calls: use a second "
                "bus, with oslo_transport='notifications'"
            )
