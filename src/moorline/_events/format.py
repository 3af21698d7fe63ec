"""How events travel. For oslo.messaging's notifications there is a subclass."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from moorline import _json
from moorline._broker.outgoing import Destination
from moorline._core import header
from moorline._errors import ConfigError
from moorline._events import topology
from moorline._handling.acknowledger import routing_key_of
from moorline._handling.limits import check_readable, json_of
from moorline._transport.interface import Binding, Delivery, Message, Topology


@dataclass(slots=True)
class Contents:
    name: str
    id: str | None
    payload: Any
    metadata: dict[str, Any] = field(default_factory=dict)  # shown among its headers
    request_context: dict[str, Any] = field(default_factory=dict)
    reread: _json.Reread | None = None  # the payload

    def headers(self, message: Message) -> dict[str, Any]:
        return header.users(message.headers) | self.metadata


class EventFormat:
    #: Whether the broker does the matching. Otherwise a queue gets every event.
    routes_by_name = True

    #: Whether payloads keep their numbers' digits, for a bus that only prints them.
    verbatim = False

    def address(self, event: Message, priority: str | None) -> list[tuple[Destination, Message]]:
        if priority is not None:
            raise ConfigError("priority is for notifications, on a bus with oslo_config")
        return [(topology.DESTINATION, event)]

    def bind(self, queue: str, patterns: Iterable[str]) -> Topology:
        bindings = tuple(Binding(topology.EXCHANGE.name, queue, pattern) for pattern in patterns)
        return Topology((topology.EXCHANGE,), bindings=bindings)

    def read(self, delivery: Delivery, max_size: int) -> Contents:
        """Raises ``Malformed``."""
        check_readable(delivery, max_size)
        contents = self._read(delivery.message, max_size)
        if self.verbatim and contents.reread is not None:
            contents.payload = contents.reread()
        return contents

    def _read(self, message: Message, max_size: int) -> Contents:
        data = json_of(message, max_size)
        name, reread = routing_key_of(message), partial(_json.decode, data, _json.MAX_DEPTH, True)
        return Contents(name, message.message_id, _json.decode(data), {}, {}, reread)
