"""How events travel. For oslo.messaging's notifications there is a subclass."""

from collections.abc import Iterable

from moorline._broker.outgoing import Destination
from moorline._codecs import Contents, MessageCodec
from moorline._codecs.limits import check_readable
from moorline._errors import ConfigError
from moorline._events import topology
from moorline._handling.acknowledger import routing_key_of
from moorline._transport.interface import VALUE_BODY, Binding, Delivery, Message, Topology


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

    def read(self, delivery: Delivery, max_size: int, codec: MessageCodec) -> Contents:
        """Raises ``Malformed``."""
        check_readable(delivery, max_size)
        contents = self._read(delivery.message, max_size, codec)
        if self.verbatim and contents.reread is not None:
            contents.payload = contents.reread()
        return contents

    def _read(self, message: Message, max_size: int, codec: MessageCodec) -> Contents:
        return codec.read(message, codec.body_of(message, max_size))

    def name_of(self, message: Message, contents: Contents) -> str:
        """That by which the broker has routed it, if it has."""
        return routing_key_of(message) if self.routes_by_name else contents.name or ""


class ForeignFormat(EventFormat):
    """Of the messages in a queue that belongs to others."""

    def name_of(self, message: Message, contents: Contents) -> str:
        stated = None if message.type == VALUE_BODY else message.type
        return str(contents.name or stated or routing_key_of(message))
