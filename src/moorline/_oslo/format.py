"""RPC's queues and routes in a fleet that may have stock peers."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from moorline import _json
from moorline._broker.outgoing import Destination
from moorline._broker.queue_spec import QueueSpec
from moorline._core.ids import new_id
from moorline._core.settings import Tuning
from moorline._oslo import codec
from moorline._oslo.fleet import FleetOptions
from moorline._rpc import filler, wire
from moorline._rpc.format import RpcFormat, routing_key
from moorline._transport.interface import FILLER, Message, Topology

_COPY_OF = "_moorline_copy_of"
_OF_A_CALL = "_msg_id", "_reply_q", "_timeout"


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
        self.destination_through = lru_cache(256)(self._destination_through)
        self.request_destination = self.destination_through(exchange, 1.0)
        self._unique = unique or new_id
        self._names_are_reused = unique is not None
        self._max_depth = max_depth

    def _destination_through(self, exchange: str, retry_returned: float | None) -> Destination:
        # A quorum queue rejects while it elects a leader, and has then certainly not taken the
        # message. A classic one also rejects when it crashes, possibly after delivering.
        quorum = self.fleet.rabbit_quorum_queue
        topology = self.fleet.control(exchange)
        name = f"{exchange} (patience {retry_returned})"
        retry_rejected = 0 if quorum else None
        return Destination(
            name, topology, retry_returned, retry_rejected, not quorum, trial=self._filler_for
        )

    def requests(self, service: str, server: str | None, exchange: str | None = None) -> QueueSpec:
        key = routing_key(service, server)
        return self.source(key, self.fleet.control(exchange or self.exchange, key, key))

    def source(self, queue: str, topology: Topology) -> QueueSpec:
        return QueueSpec(queue, topology, cancel_on_failover=self.fleet.enable_cancel_on_failover)

    def broadcast_destination(self, service: str) -> Destination:
        name, topology = f"{service}_fanout", self.fleet.fanout(service)
        stream = self.fleet.rabbit_stream_fanout
        return Destination(name, topology, None, None, True, stream=stream, trial=self._filler_for)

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

    def copy_of(self, call: Message) -> Message:
        fields = self.unwrap(call)
        hidden = {key: fields.pop(key, None) for key in ("method", "_unique_id", *_OF_A_CALL)}
        copy = self._filler(call, fields | {_COPY_OF: hidden})
        copy.message_id, copy.reply_to = call.message_id, call.reply_to
        copy.headers = (call.headers or {}) | (copy.headers or {})
        return copy

    def _filler_for(self, request: Message) -> Message:
        fields = self.unwrap(request)
        return self._filler(
            request, {k: fields[k] for k in ("version", "namespace") if k in fields}
        )

    def _filler(self, like: Message, fields: dict[str, Any]) -> Message:
        """To a stock server, it is a cast of a method that it need not have."""
        text = json.dumps(fields | {"method": filler.QUIET_METHOD})
        message = self.message(like.exchange, like.routing_key, wire.envelope(text))
        message.type = FILLER
        return message

    def _own(self, queue: str, topology: Topology, again: Callable[[], QueueSpec]) -> QueueSpec:
        rename = None if self.fleet.rabbit_transient_quorum_queue else again
        source = self.source(queue, topology)
        return replace(source, private=True, keep=self._names_are_reused, rename=rename)
