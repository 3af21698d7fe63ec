"""Hop records and loop prevention, as RabbitMQ's federation plugin has them. No I/O."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from moorline._core import header
from moorline._handling.acknowledger import routing_key_of
from moorline._transport.interface import Message

_BOUND_FROM = "x-bound-from"

# What held only upstream, and what a stay among the parked added to a message.
_LOCAL = ("x-delivery-count", "x-acquired-count", header.MANDATORY)
_PARKING = (header.FORMAT, header.QUEUE, header.EXCHANGE, header.ROUTING_KEY, header.REPLAY)


@dataclass(frozen=True, slots=True)
class Site:
    cluster: str
    vhost: str
    uri: str = ""

    def is_in(self, record: list[dict[str, Any]]) -> bool:
        return any(
            (h.get("cluster-name"), h.get("vhost")) == (self.cluster, self.vhost) for h in record
        )


def should_forward(message: Message, max_hops: int, downstream: Site) -> bool:
    record = header.hops(message.headers)
    return len(record) < max_hops and not (record and downstream.is_in(record))


def via_exchange(
    message: Message, upstream: Site, source: str, target: str, redelivered: bool
) -> Message:
    hop = {
        "uri": upstream.uri,
        "exchange": message.exchange or source,
        "redelivered": redelivered,
        "cluster-name": upstream.cluster,
        "vhost": upstream.vhost,
    }
    headers = _own_headers(message, replayed=not message.exchange)
    headers[header.HOPS] = [hop, *header.hops(headers)]
    return replace(message, exchange=target, routing_key=routing_key_of(message), headers=headers)


def via_queue(
    message: Message, upstream: Site, source: str, target: str, redelivered: bool
) -> Message:
    """Work may go round more than once, which is counted in the one entry for each queue."""
    headers = _own_headers(message, replayed=False)
    if "CC" in headers:  # the default exchange would copy it to those queues
        headers["x-original-cc"] = headers.pop("CC")
    hop: dict[str, Any] = {
        "uri": upstream.uri,
        "queue": source,
        "redelivered": redelivered,
        "visit-count": 1,
    }
    others = []
    for earlier in header.hops(headers):
        if (earlier.get("uri"), earlier.get("queue")) == (upstream.uri, source):
            hop["visit-count"] += header.number(earlier, "visit-count") or 1
            hop["redelivered"] |= bool(earlier.get("redelivered"))
        else:
            others.append(earlier)
    headers[header.HOPS] = [hop, *others]
    return replace(message, exchange="", routing_key=target, headers=headers)


def propagate(
    arguments: Mapping[str, Any], max_hops: int, upstream: Site, downstream: Site, exchange: str
) -> dict[str, Any] | None:
    """The arguments with which a downstream binding is made upstream, or None if it stops here."""
    found = arguments.get(_BOUND_FROM)
    record = [each for each in found if isinstance(each, dict)] if isinstance(found, list) else []
    hops = min(max_hops, (header.number(record[0], "hops") or 0) - 1) if record else max_hops
    if hops <= 0 or upstream.is_in(record):
        return None
    entry = {
        "cluster-name": downstream.cluster,
        "vhost": downstream.vhost,
        "exchange": exchange,
        "hops": hops,
    }
    return {**arguments, _BOUND_FROM: [entry, *record]}


def _own_headers(message: Message, replayed: bool) -> dict[str, Any]:
    if not message.headers:
        return {}
    headers = dict(message.headers)
    for name in _LOCAL + _PARKING if replayed else _LOCAL:
        headers.pop(name, None)
    return headers
