"""An AMQP 1.0 broker that the tests do not start, and what they do to qpidd as its operator."""

import asyncio
import os
from contextlib import asynccontextmanager

from proton import Message

from moorline._transport.amqp10.channel import Channel, Node, transmit
from moorline._transport.interface import (
    Binding,
    Exchange,
    NotFound,
    Queue,
    Topology,
    receiving,
)

URL = os.environ.get("MOORLINE_TEST_AMQP10_URL")
EVENTS = Exchange("moorline.events", "topic")


class Admin:
    """It works on the connection of a bus that is used for nothing else."""

    def __init__(self, connection):
        self.connection = connection
        self.queues = []  # to be deleted when the test ends

    async def create(self, queue, pattern=None, **settings):
        """A durable queue, with settings such as ``max_count``."""
        self.queues.append(queue)
        properties = {"durable": True, **{f"qpid.{name}": n for name, n in settings.items()}}
        async with self._channel() as channel:
            await channel.hold(Node(queue, ("queue", "create-on-demand"), properties))
        if pattern is not None:
            binding = Binding(EVENTS.name, queue, pattern)
            await self.connection.declare(Topology((EVENTS,), bindings=(binding,)))

    async def delete(self, kind, name):
        """Through QMF, which has done it by the time that it accepts the request."""
        request = Message(
            {
                "_object_id": {"_object_name": "org.apache.qpid.broker:broker:amqp-broker"},
                "_method_name": "delete",
                "_arguments": {"type": kind, "name": name},
            },
            subject="broker",
            reply_to="amq.direct/nobody",
            properties={"x-amqp-0-10.app-id": "qmf2", "qmf.opcode": "_method_request"},
        )
        async with self._channel() as channel:
            link = channel._attach_sender(Node("qmf.default.direct"))
            await channel._wait(lambda: link.credit)
            channel.on_delivery = lambda _: channel.on_change()
            delivery = transmit(link, request.encode())
            self.connection._stream.touch()
            await channel._wait(lambda: delivery.settled)
            delivery.settle()

    async def has(self, queue):
        try:
            await self.connection.declare(Topology(queues=(Queue(queue, passive=True),)))
        except NotFound:
            return False
        return True

    @asynccontextmanager
    async def draining(self, queue):
        """Gives the list that the messages are added to."""
        messages = []

        def take(delivery):
            messages.append(delivery.message)
            delivery.receiver.ack(delivery.tag)

        async with receiving(self.connection, queue) as receiver:
            await receiver.consume(take, 100)
            yield messages
            await receiver.close()

    async def clean_up(self):
        await asyncio.gather(*(self.delete("queue", each) for each in self.queues))

    @asynccontextmanager
    async def _channel(self):
        channel = await Channel(self.connection._stream).open()
        try:
            yield channel
        finally:
            channel.abandon()
