"""How each broker names things. AMQP 1.0 leaves addresses, and how they come to exist, to it."""

import time
from abc import ABC, abstractmethod

from msgspec.structs import replace

from moorline._transport.amqp10.channel import Channel, Node
from moorline._transport.amqp10.stream import Stream
from moorline._transport.amqp10.values import symbols
from moorline._transport.interface import (
    Binding,
    Fault,
    Feature,
    Message,
    NotFound,
    Queue,
    QueueState,
    Refused,
    Topology,
)

REJECT_UNROUTABLE = "REJECT_UNROUTABLE"  # Qpid Broker-J's word for what AMQP 0-9-1 calls mandatory

_QUEUE, _TOPIC = ("queue",), ("topic", REJECT_UNROUTABLE)


class Broker(ABC):
    manages: bool  # it declares, counts and returns, as RabbitMQ does
    throttles: bool  # it may delay outcomes on purpose, to slow a sender down

    def __init__(self, stream: Stream, product: str) -> None:
        self._stream = stream
        self._product = product

    @abstractmethod
    def address(self, message: Message) -> tuple[Node, Message]:
        """The target of the link that a message is to be sent on, and the message for it."""

    @abstractmethod
    def address_field(self, message: Message) -> str: ...

    @abstractmethod
    def source(self, queue: str) -> Node: ...

    @abstractmethod
    async def declare(self, topology: Topology) -> None: ...

    @abstractmethod
    async def unbind(self, binding: Binding) -> None: ...

    @abstractmethod
    async def inspect(self, queue: str) -> QueueState: ...

    @abstractmethod
    async def delete(self, queue: str) -> None: ...

    async def purge(self, queue: str) -> None:
        raise Refused(f"over AMQP 1.0, {self._product} cannot purge a queue")

    async def renew(self, token: str) -> None:
        raise Refused(f"{self._product} takes no new token on an open connection")

    def is_queue(self, node: Node) -> bool:
        return node.capabilities == _QUEUE

    def no_returns(self, exchange: str) -> str:
        return (
            f"{self._product} would accept and drop a message that {exchange!r} cannot route. Only "
            "Qpid Broker-J can tell, for an exchange whose unroutableMessageBehaviour is REJECT"
        )


class Qpid(Broker):
    """Queues and exchanges go by their bare names, and the subject is the routing key.

    Nothing can be declared, so declaring checks that it exists. Two kinds of queue need not: one
    that expires is a temporary queue of its link, and one that only delays is a delivery time.
    """

    manages = False
    throttles = True

    def __init__(self, stream: Stream, product: str) -> None:
        super().__init__(stream, product)
        self._temporary: dict[str, Node] = {}
        self._delays: dict[str, tuple[str, int]] = {}

    def address(self, message: Message) -> tuple[Node, Message]:
        if message.exchange:
            return Node(message.exchange, _TOPIC), message
        if (delay := self._delays.get(message.routing_key)) is not None:
            due = {"x-opt-delivery-time": round(time.time() * 1000) + delay[1]}
            headers = (message.headers or {}) | due
            message = replace(message, routing_key=delay[0], headers=headers, expiration=None)
        return self._queue(message.routing_key), message

    def address_field(self, message: Message) -> str:
        return message.exchange or str(self._queue(message.routing_key).address)

    def source(self, queue: str) -> Node:
        return self._temporary.get(queue) or self._queue(queue)

    async def declare(self, topology: Topology) -> None:
        offered = symbols(self._stream.connection.remote_offered_capabilities)
        for feature, cure in topology.needs.items():
            if feature is Feature.RETURNS:
                await self._check_returns(topology.exchanges[0].name, cure)
            elif feature is not Feature.DELAYS or "DELAYED_DELIVERY" not in offered:
                raise self._lacks(feature, cure)
        for queue in topology.queues:
            await self._find(
                queue, [b.exchange for b in topology.bindings if b.queue == queue.name]
            )
        for exchange in () if topology.queues else topology.exchanges:
            await self._probe("exchange", Node(exchange.name, _TOPIC))

    async def unbind(self, binding: Binding) -> None:
        raise self._lacks(Feature.MANAGEMENT)

    async def inspect(self, queue: str) -> QueueState:
        raise self._lacks(Feature.MANAGEMENT)

    async def delete(self, queue: str) -> None:
        if self._temporary.pop(queue, None) is None:
            raise self._lacks(Feature.MANAGEMENT)

    def _queue(self, name: str) -> Node:
        return Node(name, _QUEUE)

    async def _find(self, queue: Queue, exchanges: list[str]) -> None:
        arguments = queue.arguments
        if "x-single-active-consumer" in arguments:
            raise self._lacks(Feature.SINGLE_ACTIVE)
        if "x-expires" in arguments and exchanges:
            await self._probe("exchange", node := Node(exchanges[0], _TOPIC[:1]))
            self._temporary[queue.name] = node
        elif "x-expires" in arguments:
            self._temporary[queue.name] = Node(None, ("temporary-queue",))
        elif "x-message-ttl" in arguments and "x-dead-letter-routing-key" in arguments:
            onward = arguments["x-dead-letter-routing-key"]
            self._delays[queue.name] = onward, arguments["x-message-ttl"]
        else:
            await self._probe("queue", self._queue(queue.name))

    async def _check_returns(self, exchange: str, cure: str) -> None:
        if REJECT_UNROUTABLE not in await self._probe("exchange", Node(exchange, _TOPIC)):
            raise Refused(self.no_returns(exchange), cure)

    async def _probe(self, kind: str, node: Node) -> list[str]:
        channel = await Channel(self._stream).open()
        try:
            return list(await channel.probe(node))
        except NotFound:
            raise Refused(
                f"{self._product} has no {kind} {node.address!r}",
                "AMQP 1.0 cannot declare one, so create it with the broker's own tools",
            ) from None
        finally:
            channel.abandon()

    def _lacks(self, feature: Feature, cure: str | None = None) -> Fault:
        return Refused(f"over AMQP 1.0, {self._product} cannot {feature.value}", cure)


class Artemis(Qpid):
    """A queue on a multicast address is reached by its fully qualified name."""

    _EVENTS = "moorline.events"

    def _queue(self, name: str) -> Node:
        if name.startswith(f"{self._EVENTS}."):
            return Node(f"{self._EVENTS}::{name}", _TOPIC[:1])
        return super()._queue(name)
