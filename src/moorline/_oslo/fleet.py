"""What a stock peer declares under given options. Peers that differ lock each other out."""

import re
from dataclasses import dataclass
from typing import Any

from moorline._errors import ConfigError
from moorline._oslo import codec
from moorline._transport.interface import Binding, Exchange, Queue, Topology

_LIMITS = {
    "x-delivery-limit": "rabbit_quorum_delivery_limit",
    "x-max-in-memory-length": "rabbit_quorum_max_memory_length",
    "x-max-in-memory-bytes": "rabbit_quorum_max_memory_bytes",
}
_SHARED_OPTIONS = _LIMITS | {
    "durable": "amqp_durable_queues or rabbit_quorum_queue",
    "auto_delete": "amqp_auto_delete",
    "x-queue-type": "rabbit_quorum_queue",
}
_TRANSIENT_OPTIONS = _LIMITS | {
    "durable": "rabbit_transient_quorum_queue",
    "x-queue-type": "rabbit_transient_quorum_queue or rabbit_stream_fanout",
    "x-expires": "rabbit_transient_queues_ttl",
    "x-max-age": "rabbit_transient_queues_ttl",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class FleetOptions:
    """The fields are options of ``[oslo_messaging_rabbit]``."""

    amqp_durable_queues: bool
    amqp_auto_delete: bool
    rabbit_ha_queues: bool
    rabbit_quorum_queue: bool
    rabbit_transient_quorum_queue: bool
    rabbit_stream_fanout: bool
    rabbit_transient_queues_ttl: int
    rabbit_quorum_delivery_limit: int
    rabbit_quorum_max_memory_length: int
    rabbit_quorum_max_memory_bytes: int
    kombu_compression: str | None
    enable_cancel_on_failover: bool

    def __post_init__(self) -> None:
        if self.rabbit_ha_queues and (
            self.rabbit_quorum_queue or self.rabbit_transient_quorum_queue
        ):
            raise ConfigError("rabbit_ha_queues cannot be combined with quorum queues")
        if self.amqp_auto_delete and self.rabbit_quorum_queue:
            raise ConfigError("amqp_auto_delete cannot be combined with rabbit_quorum_queue")
        if self.rabbit_stream_fanout and not self.rabbit_transient_quorum_queue:
            raise ConfigError("rabbit_stream_fanout needs rabbit_transient_quorum_queue")
        codec.check_compression(self.kombu_compression)

    def control(self, exchange: str, queue: str | None = None, *keys: str) -> Topology:
        """The control exchange and, if one is named, a queue that is bound to it."""
        durable = self.amqp_durable_queues or self.rabbit_quorum_queue
        exchanges = (Exchange(exchange, "topic", durable, self.amqp_auto_delete),)
        if queue is None:
            return Topology(exchanges, cure=_cure_shared)
        kind = self._arguments(self.rabbit_quorum_queue)
        bindings = tuple(Binding(exchange, queue, key) for key in keys)
        queues = (Queue(queue, kind, durable, self.amqp_auto_delete),)
        return Topology(exchanges, queues, bindings, _cure_shared)

    def fanout(self, topic: str, queue: str | None = None) -> Topology:
        exchange = Exchange(f"{topic}_fanout", "fanout", self.rabbit_transient_quorum_queue, True)
        if queue is None:
            return Topology((exchange,), cure=_cure_transient)
        spec = self._transient(queue)
        if self.rabbit_stream_fanout:
            ttl = self.rabbit_transient_queues_ttl
            spec = Queue(
                queue, {"x-queue-type": "stream"} | ({"x-max-age": f"{ttl}s"} if ttl else {})
            )
        return Topology(
            (exchange,), (spec,), (Binding(exchange.name, queue, topic),), _cure_transient
        )

    def reply(self, queue: str) -> Topology:
        return Topology(queues=(self._transient(queue),), cure=_cure_transient)

    def _transient(self, name: str) -> Queue:
        arguments = self._arguments(self.rabbit_transient_quorum_queue)
        if self.rabbit_transient_queues_ttl:
            arguments["x-expires"] = self.rabbit_transient_queues_ttl * 1000
        return Queue(name, arguments, self.rabbit_transient_quorum_queue)

    def _arguments(self, quorum: bool) -> dict[str, Any]:
        if not quorum:
            return {"x-ha-policy": "all"} if self.rabbit_ha_queues else {}
        limits = {name: getattr(self, option) for name, option in _LIMITS.items()}
        return {"x-queue-type": "quorum"} | {name: value for name, value in limits.items() if value}


def _cure_shared(refusal: str) -> str | None:
    return _cure(refusal, _SHARED_OPTIONS)


def _cure_transient(refusal: str) -> str | None:
    return _cure(refusal, _TRANSIENT_OPTIONS)


def _cure(refusal: str, options: dict[str, str]) -> str | None:
    if "transient_nonexcl_queues" in refusal:
        return (
            "Set rabbit_quorum_queue and rabbit_transient_quorum_queue in [oslo_messaging_rabbit]"
        )
    if (found := re.search(r"inequivalent arg '([\w-]+)'", refusal)) and found[1] in options:
        return (
            f"Change {options[found[1]]} in [oslo_messaging_rabbit] to match the rest of the fleet"
        )
    return None
