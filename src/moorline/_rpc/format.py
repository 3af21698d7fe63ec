"""Where RPC's messages go. The names, which are oslo.messaging's, are a stored format."""

from typing import Any

from moorline._broker import declarations
from moorline._broker.outgoing import Destination
from moorline._broker.queue_spec import Pooled, QueueSpec
from moorline._core.settings import Tuning
from moorline._rpc import wire
from moorline._transport.interface import Binding, Exchange, Feature, Message, Queue, Topology

# For senders that need an exchange, as oslo.messaging does.
_EXCHANGE = Exchange("moorline.rpc", "topic")


def routing_key(service: str, server: str | None) -> str:
    return service if server is None else f"{service}.{server}"


def joined_queue(service: str) -> str:
    return f"moorline.joined.{service}"


class RpcFormat:
    """Among moorline's own processes. A fleet of oslo.messaging's has a subclass."""

    #: Whether a server may be one that runs every copy of a request that it gets.
    stock_peers = False

    #: Straight to the queue. Through an exchange, a rejection could come from some other queue that
    #: is bound there, and would not mean that the request did not run.
    request_destination = Destination("requests")

    def __init__(self, tuning: Tuning) -> None:
        self._tuning = tuning

    def requests(self, service: str, server: str | None) -> QueueSpec:
        queue = declarations.quorum(routing_key(service, server))
        binding = Binding(_EXCHANGE.name, queue.name, queue.name)
        queues = declarations.dead_letters(service), queue
        return QueueSpec(queue.name, Topology((_EXCHANGE,), queues, (binding,)))

    def joined(self, service: str) -> QueueSpec:
        """For calls that are joined, which only workers that know of that read."""
        queue = declarations.quorum(joined_queue(service))
        return QueueSpec(queue.name, Topology(queues=(queue,), needs={Feature.MANAGEMENT: ""}))

    @staticmethod
    def claims(service: str) -> Queue:
        """The ledger of the delayed casts that its workers have run."""
        return declarations.quorum(f"moorline.claims.{service}", {"x-single-active-consumer": True})

    def broadcast_destination(self, service: str) -> Destination:
        exchange = Exchange(f"{service}_fanout", "fanout")
        return Destination(exchange.name, Topology((exchange,)), partial_rejections=True)

    def broadcasts(self, service: str) -> QueueSpec:
        exchange = Exchange(f"{service}_fanout", "fanout")

        def named(name: str) -> QueueSpec:
            binding = Binding(exchange.name, name, service)
            return QueueSpec(name, Topology((exchange,), (self._private(name),), (binding,)))

        return Pooled.first(f"{exchange.name}_", named)

    def replies(self) -> QueueSpec:
        def named(name: str) -> QueueSpec:
            return QueueSpec(name, Topology(queues=(self._private(name),)))

        return Pooled.first("reply_", named)

    def message(self, exchange: str, key: str, body: bytes, id: str | None = None) -> Message:
        return Message(exchange, key, body, id, content_encoding="utf-8")

    def unwrap(self, message: Message) -> dict[str, Any]:
        """Raises ``Malformed``."""
        return wire.unwrap(message.body)

    def copy_of(self, call: Message) -> Message:
        """A form of it that only a server which heeds the mark on a copy takes for a request."""
        return call

    def _private(self, name: str) -> Queue:
        return declarations.quorum(name, declarations.expiring(self._tuning.idle_queue_expiry))
