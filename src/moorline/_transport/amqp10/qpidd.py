"""The Qpid C++ broker, on which attaching a link can create a queue, an exchange or a binding.

None of it needs QMF, the broker's management protocol, which may be switched off.
"""

from contextlib import suppress
from dataclasses import replace

from moorline._core.ids import new_id
from moorline._transport.amqp10.brokers import QUEUE, TOPIC, Qpid, label
from moorline._transport.amqp10.channel import DELETE_ON_CLOSE, Channel, Node
from moorline._transport.amqp10.stream import Stream
from moorline._transport.interface import (
    Binding,
    Exchange,
    Feature,
    NotFound,
    Queue,
    Refused,
    Topology,
)

_CREATE = "create-on-demand"
_CURE = "Allow that in the broker's ACL, or have it created and connect with declare=False"
# One process that has stalled must not stop the flow of those who send to it.
_NO_FLOW_STOP = {"qpid.flow_stop_size": 0, "qpid.flow_stop_count": 0}
_LIMITS = {"x-max-length": "qpid.max_count", "x-max-length-bytes": "qpid.max_size"}


class Qpidd(Qpid):
    def __init__(self, stream: Stream, product: str) -> None:
        super().__init__(stream, product)
        self._holders: dict[str, Channel] = {}  # each has the link that a temporary queue goes with

    async def declare(self, topology: Topology) -> None:
        await super().declare(topology)
        for binding in topology.bindings:
            await self._bind(binding)

    async def delete(self, queue: str) -> None:
        await super().delete(queue)
        await self._holders.pop(queue).close()

    async def _require(self, feature: Feature, cure: str, topology: Topology) -> None:
        raise self._lacks(feature, cure)

    async def _declare_exchanges(self, topology: Topology) -> None:
        for exchange in topology.exchanges:
            if exchange.passive or exchange.if_missing:
                try:
                    await self._find(replace(exchange, passive=True))
                    continue
                except NotFound:
                    if exchange.passive:
                        raise
            await self._create(exchange, TOPIC, {"exchange-type": exchange.kind})

    async def _declare_queue(self, queue: Queue) -> None:
        await (self._find(queue) if queue.passive else self._create(queue, QUEUE, {}))

    async def _create(
        self, wanted: Queue | Exchange, kind: tuple[str], properties: dict[str, object]
    ) -> None:
        """What exists is taken as it is found, but for the type of an exchange."""
        node = Node(wanted.name, (*kind, _CREATE), properties | {"durable": wanted.durable})
        async with self._job(f"declare {label(wanted)}", _CURE) as job:
            await job.probe(node)

    async def _declare_temporary(self, queue: Queue, topology: Topology) -> None:
        """Its address is new, since a connection that the broker still believes in has the last."""
        if queue.name in self._holders:
            with suppress(NotFound):
                async with self._job(f"give access to {label(queue)}") as job:
                    await job.hold(self._temporary[queue.name])
                return
            await self.delete(queue.name)
        node = Node(f"{queue.name}.{new_id()[:8]}", QUEUE, temporary=True)
        limits = {_LIMITS[name]: n for name, n in queue.arguments.items() if name in _LIMITS}
        ring = {"qpid.policy_type": "ring"} if limits else {}
        properties = {**DELETE_ON_CLOSE, **_NO_FLOW_STOP, **limits, **ring}
        holder = await Channel(self._stream).open()
        try:
            with self._naming(f"declare {label(queue)}", "Allow that in the broker's ACL"):
                await holder.hold(Node(node.address, (*QUEUE, _CREATE), properties))
        except BaseException:
            holder.abandon()
            raise
        self._temporary[queue.name], self._holders[queue.name] = node, holder

    async def _bind(self, binding: Binding) -> None:
        """A shared subscription binds the queue that its link is named for, and leaves it bound."""
        if binding.to_exchange or binding.arguments:
            raise Refused(f"over AMQP 1.0, {self._product} binds only queues, and only by a key")
        queue = self.source(binding.queue)
        node = Node(
            binding.exchange, (*TOPIC, "shared"), key=binding.key, durable=not queue.temporary
        )
        action = f"bind queue {binding.queue!r} to {binding.exchange!r} with {binding.key!r}"
        async with self._job(action, _CURE) as job:
            await job.hold(node, queue.address)
