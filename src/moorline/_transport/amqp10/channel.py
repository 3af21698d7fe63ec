"""Links that live and end together, as one sender, one receiver or one job."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import proton

from moorline._core.waiting import Condition
from moorline._transport.amqp10.stream import Stream
from moorline._transport.amqp10.values import symbols
from moorline._transport.interface import Fault

#: For the properties of a node that is to go with the link that created it, whoever sends to it.
DELETE_ON_CLOSE = {"lifetime-policy": proton.Described(proton.ulong(0x2B), [])}

# Broker-J detaches a link in place of an outcome that its source does not list.
_OUTCOMES = [f"amqp:{each}:list" for each in ("accepted", "rejected", "released", "modified")]
_TOPIC_BINDING = proton.symbol("apache.org:legacy-amqp-topic-binding:string")


@dataclass(frozen=True, slots=True)
class Node:
    """The broker's end of a link. Without an address, a target is the broker's router and a source
    is a temporary queue."""

    address: str | None
    capabilities: Sequence[str] = ()
    properties: Mapping[str, object] = field(default_factory=dict, hash=False)  # if it is created
    temporary: bool = False  # a queue that goes by this address, and not by its declared name
    key: str | None = None  # that the queue which an exchange feeds as a source is bound with
    durable: bool = False  # that queue outlives the link, and the broker's restart


class Channel:
    def __init__(self, stream: Stream) -> None:
        self._loop = asyncio.get_running_loop()
        self.closed: asyncio.Future[Fault] = self._loop.create_future()
        self._stream = stream
        self._links: set[Any] = set()  # until the broker has let go of them
        self._changed = Condition()

    async def open(self) -> Self:
        self._session = await self._stream.join(self)
        try:
            await self._set_up()
        except BaseException:
            self.abandon()
            raise
        return self

    async def __aenter__(self) -> Self:
        return await self.open()

    async def __aexit__(self, *exc_info: object) -> None:
        self.abandon()

    def abandon(self, reason: Fault | None = None) -> None:
        """Begin to close, without waiting for a broker that may never answer."""
        if not self.closed.done():
            self.closed.set_result(reason or Fault("closed by this process"))
            for link in self._links:
                link.close()
            self._stream.leave(self._session, self)
        self._changed.notify()

    async def close(self) -> None:
        self.abandon()
        await self._changed.wait_for(lambda: not self._links)

    async def probe(self, node: Node) -> Sequence[str]:
        """The capabilities that the broker gives a target. Raises a ``Fault`` if there is none."""
        link = self._attach_sender(node)
        await self._wait(lambda: is_attached(link))
        return capabilities_of(link)

    async def hold(self, node: Node, name: str | None = None) -> None:
        """Attach to a source, and take nothing from it. Raises a ``Fault`` if there is none."""
        link = self._attach_receiver(node, name)
        await self._wait(lambda: is_attached(link))

    def on_delivery(self, delivery: Any) -> None:
        pass

    def on_flushed(self) -> None:
        pass

    def on_change(self) -> None:
        self._changed.notify()

    def on_detached(self, link: Any, fault: Fault) -> None:
        self._links.discard(link)
        if link.state & proton.Endpoint.LOCAL_ACTIVE:
            self._lost(link, fault)
        self._changed.notify()

    def on_ended(self, fault: Fault) -> None:
        self._links.clear()
        self.abandon(fault)

    async def _set_up(self) -> None:
        pass

    def _lost(self, link: Any, fault: Fault) -> None:
        self.abandon(fault)

    def _attach_sender(self, node: Node, name: str | None = None, **settings: object) -> Any:
        link = self._session.sender(name or next(self._stream.names))
        link.source.outcomes.put_object(_array(_OUTCOMES))
        return self._attach(link, link.target, node, settings)

    def _attach_receiver(self, node: Node, name: str | None = None, **settings: object) -> Any:
        link = self._session.receiver(name or next(self._stream.names))
        link.source.dynamic = node.address is None
        if node.key is not None:
            link.source.filter.put_dict(
                {_TOPIC_BINDING: proton.Described(_TOPIC_BINDING, node.key)}
            )
        if node.durable:
            link.source.durability = proton.Terminus.DELIVERIES
            link.source.expiry_policy = proton.Terminus.EXPIRE_NEVER
        return self._attach(link, link.source, node, settings)

    def _attach(self, link: Any, terminus: Any, node: Node, settings: dict[str, object]) -> Any:
        terminus.address = node.address
        if node.capabilities:
            terminus.capabilities.put_object(_array(node.capabilities))
        if node.properties:
            terminus.properties.put_dict({proton.symbol(k): v for k, v in node.properties.items()})
        link.snd_settle_mode = proton.Link.SND_UNSETTLED
        for name, value in settings.items():
            setattr(link, name, value)
        self._links.add(link)
        self._stream.attach(link, self)
        return link

    def _check_open(self) -> None:
        if self.closed.done():
            raise self.closed.result()

    async def _wait(self, condition: Callable[[], object]) -> None:
        await self._changed.wait_for(lambda: self.closed.done() or condition())
        self._check_open()


def is_attached(link: Any) -> bool:
    """A broker that refuses a link attaches it to nothing, and then detaches it."""
    terminus = link.remote_target if link.is_sender else link.remote_source
    active = link.state & proton.Endpoint.REMOTE_ACTIVE
    return bool(active and terminus.type != proton.Terminus.UNSPECIFIED)


def capabilities_of(sender: Any) -> Sequence[str]:
    data = sender.remote_target.capabilities
    data.rewind()
    return symbols(data.get_object() if data.next() else None)


def _array(names: Sequence[str]) -> Any:
    return proton.Array(proton.UNDESCRIBED, proton.Data.SYMBOL, *map(proton.symbol, names))


def transmit(link: Any, payload: bytes) -> Any:
    delivery = link.delivery(link.delivery_tag())
    link.stream(payload)
    link.advance()
    return delivery


def take(link: Any) -> tuple[Any, bytes] | None:
    """The next delivery that has wholly arrived, with its payload."""
    while (delivery := link.current) is not None and delivery.aborted:
        delivery.settle()
        link.flow(1)
    if delivery is None or delivery.partial:
        return None
    payload = link.recv(delivery.pending) or b""
    link.advance()
    return delivery, payload
