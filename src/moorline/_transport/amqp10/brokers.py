"""How each broker names things. AMQP 1.0 leaves addresses, and how they come to exist, to it."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager

from msgspec.structs import replace

from moorline._transport.amqp10.channel import DELETE_ON_CLOSE, Channel, Node
from moorline._transport.amqp10.stream import Stream
from moorline._transport.amqp10.values import symbols
from moorline._transport.interface import (
    Binding,
    Exchange,
    Fault,
    Feature,
    Forbidden,
    Message,
    NotFound,
    Queue,
    QueueState,
    Refused,
    Topology,
)

REJECT_UNROUTABLE = "REJECT_UNROUTABLE"  # Qpid Broker-J's word for what AMQP 0-9-1 calls mandatory

_DELAYED_DELIVERY = "DELAYED_DELIVERY"

QUEUE, TOPIC = ("queue",), ("topic",)
_EXCHANGE = (*TOPIC, REJECT_UNROUTABLE)
#: A temporary queue that the broker names.
DYNAMIC = Node(None, ("temporary-queue",), DELETE_ON_CLOSE, temporary=True)


class Broker(ABC):
    manages: bool  # it declares, counts and returns, as RabbitMQ does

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

    async def delete_exchange(self, name: str) -> None:
        raise Refused(f"over AMQP 1.0, {self._product} cannot delete an exchange")

    async def purge(self, queue: str) -> None:
        raise Refused(f"over AMQP 1.0, {self._product} cannot purge a queue")

    async def renew(self, token: str) -> None:
        raise Refused(f"{self._product} takes no new token on an open connection")

    def is_queue(self, node: Node) -> bool:
        return node.capabilities == QUEUE

    def no_returns(self, exchange: str) -> str:
        return (
            f"{self._product} would accept and drop a message that {exchange!r} cannot route. Only "
            "Qpid Broker-J can tell, for an exchange whose unroutableMessageBehaviour is REJECT"
        )


class Qpid(Broker):
    """Broker-J, and any unknown broker. Nodes go by their bare names, and the subject routes.

    Nothing can be declared, so declaring checks that it exists. Two kinds of queue need not: one
    that expires is a temporary queue of its link, and one that only delays is a delivery time.
    """

    manages = False

    def __init__(self, stream: Stream, product: str) -> None:
        super().__init__(stream, product)
        self._temporary: dict[str, Node] = {}
        self._delays: dict[str, tuple[str, int]] = {}

    def address(self, message: Message) -> tuple[Node, Message]:
        if message.exchange:
            return Node(message.exchange, _EXCHANGE), message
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
        for feature, cure in topology.needs.items():
            await self._require(feature, cure, topology)
        for queue in topology.queues:
            if "x-single-active-consumer" in queue.arguments:
                raise self._lacks(Feature.SINGLE_ACTIVE)
        await self._declare_exchanges(topology)
        for queue in topology.queues:
            arguments = queue.arguments
            if "x-expires" in arguments and not queue.passive:
                await self._declare_temporary(queue, topology)
            elif "x-message-ttl" in arguments and "x-dead-letter-routing-key" in arguments:
                onward = arguments["x-dead-letter-routing-key"]
                self._delays[queue.name] = onward, arguments["x-message-ttl"]
            else:
                await self._declare_queue(queue)

    async def unbind(self, binding: Binding) -> None:
        raise self._lacks(Feature.MANAGEMENT)

    async def inspect(self, queue: str) -> QueueState:
        raise self._lacks(Feature.MANAGEMENT)

    async def delete(self, queue: str) -> None:
        if self._temporary.pop(queue, None) is None:
            raise self._lacks(Feature.MANAGEMENT)

    def _queue(self, name: str) -> Node:
        return Node(name, QUEUE)

    async def _require(self, feature: Feature, cure: str, topology: Topology) -> None:
        if feature is Feature.RETURNS:
            for exchange in topology.exchanges[:1]:  # without one, the first message finds out
                await self._find(exchange)
                if REJECT_UNROUTABLE not in await self._offers(exchange):
                    raise Refused(self.no_returns(exchange.name), cure)
        elif feature is not Feature.DELAYS or not await self._can_delay():
            raise self._lacks(feature, cure)

    async def _can_delay(self) -> bool:
        """Broker-J says so only on a link, but on any, such as one that names no target."""
        offered = symbols(self._stream.connection.remote_offered_capabilities)
        if _DELAYED_DELIVERY not in offered and "ANONYMOUS-RELAY" in offered:
            async with self._job("say whether it can delay a message") as job:
                offered = await job.probe(Node(None))
        return _DELAYED_DELIVERY in offered

    async def _declare_exchanges(self, topology: Topology) -> None:
        """Those that only feed a queue are the business of whoever binds it."""
        for exchange in () if topology.queues else topology.exchanges:
            await self._find(exchange)

    async def _declare_queue(self, queue: Queue) -> None:
        await self._find(queue)

    async def _declare_temporary(self, queue: Queue, topology: Topology) -> None:
        node = DYNAMIC
        for name in [each.exchange for each in topology.bindings if each.queue == queue.name][:1]:
            known = (each for each in topology.exchanges if each.name == name)
            await self._find(next(known, Exchange(name, "topic")))
            node = Node(name, TOPIC)
        self._temporary[queue.name] = node

    async def _find(self, wanted: Queue | Exchange) -> None:
        try:
            await self._offers(wanted)
        except Forbidden:
            if not (wanted.passive and isinstance(wanted, Queue)):
                raise
            async with self._job(
                f"give access to {label(wanted)}"
            ) as job:  # it may be only ours to read
                await job.hold(self._queue(wanted.name))

    async def _offers(self, wanted: Queue | Exchange) -> Sequence[str]:
        """The capabilities that the broker gives it as a target."""
        is_queue = isinstance(wanted, Queue)
        node = self._queue(wanted.name) if is_queue else Node(wanted.name, _EXCHANGE)
        try:
            async with self._job(f"give access to {label(wanted)}") as job:
                return await job.probe(node)
        except NotFound:
            raise self._missing(wanted) from None

    @asynccontextmanager
    async def _job(self, action: str, cure: str | None = None) -> AsyncIterator[Channel]:
        async with Channel(self._stream) as channel:
            with self._naming(action, cure):
                yield channel

    @contextmanager
    def _naming(self, action: str, cure: str | None) -> Iterator[None]:
        """A broker's reason for a refusal need not name what it refused."""
        try:
            yield
        except Refused as fault:
            text = f"{self._product} refuses to {action}: {fault.reason}"
            raise type(fault)(text, cure if isinstance(fault, Forbidden) else fault.cure) from None

    def _missing(self, wanted: Queue | Exchange) -> Fault:
        text = f"{self._product} has no {label(wanted)}"
        if wanted.passive:
            return NotFound(text)
        return Refused(text, "moorline cannot declare one there, so create it with its own tools")

    def _lacks(self, feature: Feature, cure: str | None = None) -> Fault:
        return Refused(f"over AMQP 1.0, {self._product} cannot {feature.value}", cure)


def label(wanted: Queue | Exchange) -> str:
    return f"{'queue' if isinstance(wanted, Queue) else 'exchange'} {wanted.name!r}"
