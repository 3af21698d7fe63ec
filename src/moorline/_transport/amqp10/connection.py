"""AMQP 1.0 connections."""

import asyncio
from collections.abc import Callable

from moorline._core.settings import Endpoint
from moorline._transport import sockets
from moorline._transport.amqp10.artemis import Artemis
from moorline._transport.amqp10.brokers import Broker, Qpid
from moorline._transport.amqp10.channel import Channel
from moorline._transport.amqp10.management import RabbitMQ
from moorline._transport.amqp10.qpidd import Qpidd
from moorline._transport.amqp10.receiver import Receiver
from moorline._transport.amqp10.sender import Sender
from moorline._transport.amqp10.stream import Stream
from moorline._transport.interface import Connection, Fault, Message, Refused


async def dial(endpoint: Endpoint) -> Connection:
    default = f"vhost:{endpoint.vhost}" if endpoint.vhost != "/" else endpoint.host
    stream = Stream(endpoint, endpoint.hostname or default)
    try:
        await sockets.connect(stream, endpoint)
        await asyncio.wait((stream.opened, stream.ended), return_when=asyncio.FIRST_COMPLETED)
        if stream.ended.done():
            raise sockets.translate_opening(stream.ended.result())
        return ProtonConnection(stream, _recognise(stream, endpoint))
    except BaseException:
        stream.abort(Fault("gave up on the handshake"))
        raise


def _recognise(stream: Stream, endpoint: Endpoint) -> Broker:
    properties = stream.connection.remote_properties or {}
    product, version = str(properties.get("product", "the broker")), str(properties.get("version"))
    if "rabbitmq" in product.lower():
        if version.startswith("3."):
            raise Refused(
                f"the AMQP 1.0 plugin of RabbitMQ {version} accepts messages that it cannot route "
                "and loses them",
                "Use amqp://, or RabbitMQ 4",
            )
        if endpoint.hostname is not None:
            raise Refused("RabbitMQ's virtual host is the URL's path, and not the option hostname")
        return RabbitMQ(stream, product)
    if endpoint.vhost != "/":
        raise Refused(
            f"the URL's path names a virtual host of RabbitMQ's, and this is {product}. Give its "
            "virtual host as the option hostname"
        )
    if product == "qpid-cpp":
        return Qpidd(stream, product)
    return (Artemis if "artemis" in product.lower() else Qpid)(stream, product)


class ProtonConnection:
    blocked = None  # AMQP 1.0 holds back each link or session by itself

    def __init__(self, stream: Stream, broker: Broker) -> None:
        self.closed: asyncio.Future[Fault] = asyncio.get_running_loop().create_future()
        self.cluster = str(stream.connection.remote_container)
        self.on_unblocked: Callable[[], None] = lambda: None
        self.manages, self.declare, self.unbind = broker.manages, broker.declare, broker.unbind
        self.inspect, self.delete = broker.inspect, broker.delete
        self.delete_exchange = broker.delete_exchange
        self.purge, self.renew = broker.purge, broker.renew
        self._stream = stream
        self._broker = broker
        stream.ended.add_done_callback(
            lambda end: self.closed.set_result(sockets.translate(end.result()))
        )

    async def round_trip(self, queue: str) -> None:
        """It attaches a link, since opening a channel on a shared session sends nothing."""
        target, _ = self._broker.address(Message("", queue, b""))
        async with Channel(self._stream) as channel:
            await channel.probe(target)

    async def sender(self) -> Sender:
        return await Sender(self._stream, self._broker).open()

    async def receiver(self, queue: str) -> Receiver:
        return await Receiver(self._stream, self._broker, queue).open()

    async def close(self) -> None:
        try:
            self._stream.close()
            await asyncio.shield(self.closed)
        finally:
            self.abort(Fault("closed by this process"))

    def abort(self, reason: Fault) -> None:
        self._stream.abort(reason)
