"""AMQP 0-9-1 connections."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import pika
from pika.credentials import ExternalCredentials

from moorline._core.settings import Endpoint
from moorline._transport import sockets
from moorline._transport.amqp091.channels import Channel, Receiver, Sender
from moorline._transport.amqp091.faults import translate, translate_opening
from moorline._transport.amqp091.stream import RawChannel, Stream
from moorline._transport.interface import (
    Binding,
    Connection,
    Fault,
    NotFound,
    QueueState,
    Refused,
    Topology,
)


def _is_news(record: logging.LogRecord) -> bool:
    """pika warns of each "not found", which on our channels may be just the answer to a look."""
    match record.args:
        case (pika.spec.NOT_FOUND, _, RawChannel()):
            return False
    return True


logging.getLogger("pika.channel").addFilter(_is_news)


async def dial(endpoint: Endpoint) -> Connection:
    parameters = pika.ConnectionParameters(
        endpoint.host,
        endpoint.port,
        endpoint.vhost,
        pika.PlainCredentials(*endpoint.login) if endpoint.login else ExternalCredentials(),
        heartbeat=endpoint.heartbeat,
        client_properties={"product": "moorline", "connection_name": endpoint.label},
    )
    # pika disconnects on a larger message. Take whatever a broker can hold, and let the layers
    # above set that one message aside.
    parameters.max_inbound_message_body_size = parameters.MAX_INBOUND_MESSAGE_BODY_SIZE_LIMIT
    stream = Stream(parameters)
    try:
        await sockets.connect(stream, endpoint)
        await asyncio.wait((stream.opened, stream.ended), return_when=asyncio.FIRST_COMPLETED)
    except Fault:
        raise
    except BaseException:
        stream.abort(Fault("gave up on the handshake"))
        raise
    if stream.ended.done():
        raise translate_opening(stream.ended.result(), endpoint)
    return PikaConnection(stream)


class PikaConnection:
    manages = True

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self.closed: asyncio.Future[Fault] = asyncio.get_running_loop().create_future()
        self.blocked: str | None = None
        self.cluster = str((stream.server_properties or {}).get("cluster_name", ""))
        self.on_unblocked: Callable[[], None] = lambda: None
        stream.ended.add_done_callback(lambda end: self.closed.set_result(translate(end.result())))
        stream.add_on_connection_blocked_callback(self._on_blocked)
        stream.add_on_connection_unblocked_callback(self._on_unblocked)

    async def declare(self, topology: Topology) -> None:
        try:
            await self._declare(topology)
        except Refused as refusal:
            if cure := topology.cure(refusal.reason):
                raise Refused(refusal.reason, cure) from None
            raise

    async def _declare(self, topology: Topology) -> None:
        async with self._channel() as channel:
            for exchange in topology.exchanges:
                if exchange.if_missing and await self._has_exchange(exchange.name):
                    continue
                await channel.request(
                    channel.raw.exchange_declare,
                    exchange.name,
                    exchange.kind,
                    passive=exchange.passive,
                    durable=exchange.durable,
                    auto_delete=exchange.auto_delete,
                    arguments=exchange.arguments,
                )
            for queue in topology.queues:
                await channel.request(
                    channel.raw.queue_declare,
                    queue.name,
                    durable=queue.durable,
                    auto_delete=queue.auto_delete,
                    arguments=dict(queue.arguments),
                )
            for bind in topology.bindings:
                await channel.request(
                    channel.raw.exchange_bind if bind.to_exchange else channel.raw.queue_bind,
                    bind.queue,
                    bind.exchange,
                    bind.key,
                    dict(bind.arguments),
                )

    async def _has_exchange(self, name: str) -> bool:
        with suppress(NotFound):
            async with self._channel() as channel:
                await channel.request(channel.raw.exchange_declare, name, passive=True)
            return True
        return False

    async def unbind(self, binding: Binding) -> None:
        async with self._channel() as channel:
            raw, where = channel.raw, (binding.queue, binding.exchange, binding.key)
            unbind = raw.exchange_unbind if binding.to_exchange else raw.queue_unbind
            await channel.request(unbind, *where, dict(binding.arguments))

    async def inspect(self, queue: str) -> QueueState:
        async with self._channel() as channel:
            answer = await channel.request(channel.raw.queue_declare, queue, passive=True)
        return QueueState(answer.message_count, answer.consumer_count)

    async def delete(self, queue: str) -> None:
        async with self._channel() as channel:
            await channel.request(channel.raw.queue_delete, queue)

    async def sender(self) -> Sender:
        return await Sender(self._stream).open()

    async def receiver(self, queue: str) -> Receiver:
        return await Receiver(self._stream, queue).open()

    async def close(self) -> None:
        try:
            if self._stream.is_open and self.blocked is None:
                self._stream.close()
                await asyncio.shield(self.closed)
        finally:
            self.abort(Fault("closed by this process"))
        await asyncio.shield(self.closed)

    def abort(self, reason: Fault) -> None:
        self._stream.abort(reason)

    @asynccontextmanager
    async def _channel(self) -> AsyncIterator[Channel]:
        """A channel for one job: a refusal closes it, and must take nothing else along."""
        channel = await Channel(self._stream).open()
        try:
            yield channel
        finally:
            channel.abandon()

    def _on_blocked(self, _: object, notice: Any) -> None:
        self.blocked = str(notice.method.reason)

    def _on_unblocked(self, *_: object) -> None:
        self.blocked = None
        self.on_unblocked()
