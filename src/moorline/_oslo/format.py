"""RPC's queues and routes in a fleet that may have stock peers."""

import json
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from moorline import _json
from moorline._broker.outgoing import Destination
from moorline._broker.queue_spec import QueueSpec
from moorline._core import header
from moorline._core.ids import new_id
from moorline._core.settings import Tuning
from moorline._oslo import codec
from moorline._oslo.fleet import FleetOptions
from moorline._rpc import filler, wire
from moorline._rpc.format import RpcFormat, routing_key
from moorline._transport.interface import Message, Topology

_COPY_OF = "_moorline_copy_of"


class FleetRpcFormat(RpcFormat):
    """``unique`` makes the last part of the names of a process's own queues."""

    stock_peers = True

    def __init__(
        self,
        tuning: Tuning,
        fleet: FleetOptions,
        exchange: str,
        unique: Callable[[], str] | None = None,
        max_depth: int = _json.MAX_DEPTH,
    ) -> None:
        super().__init__(tuning)
        self.fleet = fleet
        self.exchange = exchange
        self.request_destination = self.destination_through(exchange, 1.0)
        self._unique = unique or new_id
        self._names_are_reused = unique is not None
        self._max_depth = max_depth

    def destination_through(self, exchange: str, retry_returned: float | None) -> Destination:
        # A quorum queue rejects while it elects a leader, and has then certainly not taken the
        # message. A classic one also rejects when it crashes, possibly after delivering.
        quorum = self.fleet.rabbit_quorum_queue
        topology = self.fleet.control(exchange)
        name = f"{exchange} (patience {retry_returned})"
        retry_rejected = 0 if quorum else None
        return Destination(name, topology, retry_returned, retry_rejected, not quorum, pings=True)

    def requests(self, service: str, server: str | None, exchange: str | None = None) -> QueueSpec:
        key = routing_key(service, server)
        return self.source(key, self.fleet.control(exchange or self.exchange, key, key))

    def source(self, queue: str, topology: Topology) -> QueueSpec:
        return QueueSpec(queue, topology, cancel_on_failover=self.fleet.enable_cancel_on_failover)

    def broadcast_destination(self, service: str) -> Destination:
        topology = self.fleet.fanout(service)
        return Destination(f"{service}_fanout", topology, None, None, True, pings=True)

    def broadcasts(self, service: str) -> QueueSpec:
        if self.fleet.rabbit_stream_fanout:
            queue = f"{service}_fanout"
            return QueueSpec(queue, self.fleet.fanout(service, queue), True, keep=True, stream=True)
        queue = f"{service}_fanout_{self._unique()}"
        return self._own(
            queue, self.fleet.fanout(service, queue), partial(self.broadcasts, service)
        )

    def replies(self) -> QueueSpec:
        queue = f"reply_{self._unique()}"
        return self._own(queue, self.fleet.reply(queue), self.replies)

    def notification_destination(self, exchange: str, key: str) -> Destination:
        """A notifier declares the queue too, so that nothing is lost before a listener starts."""
        return Destination(
            f"{exchange} {key}", self.fleet.control(exchange, key, key), retry_rejected=0
        )

    def message(self, exchange: str, key: str, body: bytes, id: str | None = None) -> Message:
        return codec.compress(
            super().message(exchange, key, body, id), self.fleet.kombu_compression
        )

    def unwrap(self, message: Message) -> wire.Fields:
        body = codec.plain_body(message, self._tuning.max_message_size)
        enveloped = b'"oslo.message"' in body[:64]
        decode = codec.decode if enveloped else codec.decode_marked
        fields = wire.unwrap(body, decode, self._max_depth)
        if isinstance(original := fields.pop(_COPY_OF, None), dict):
            fields.update(original)
        return fields

    def copy_of(self, cast: Message, age: float) -> Message:
        """The same cast to our servers. A stock one, which might run it twice, finds no method."""
        fields = self.unwrap(cast)
        hidden = {"method": filler.QUIET_METHOD, "_unique_id": new_id()}
        text = json.dumps(fields | hidden | {_COPY_OF: {key: fields[key] for key in hidden}})
        copy = self.message(cast.exchange, cast.routing_key, wire.envelope(text))
        copy.headers = (copy.headers or {}) | {header.RESENT: True, header.AGE: math.ceil(age)}
        copy.message_id, copy.timestamp = cast.message_id, cast.timestamp
        return copy

    def _own(self, queue: str, topology: Topology, again: Callable[[], QueueSpec]) -> QueueSpec:
        rename = None if self.fleet.rabbit_transient_quorum_queue else again
        source = self.source(queue, topology)
        return replace(source, private=True, keep=self._names_are_reused, rename=rename)
