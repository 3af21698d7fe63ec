"""AMQP 0-9-1 connections."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

from pika import spec

from moorline._core.settings import Endpoint
from moorline._transport import rabbitmq, sockets
from moorline._transport.amqp091.channel import Channel
from moorline._transport.amqp091.faults import translate, translate_opening
from moorline._transport.amqp091.handshake import ControlChannel
from moorline._transport.amqp091.receiver import Receiver
from moorline._transport.amqp091.sender import Sender
from moorline._transport.amqp091.stream import Stream
from moorline._transport.interface import (
    Binding,
    Connection,
    Fault,
    NotFound,
    QueueState,
    Refused,
    Topology,
)


async def dial(endpoint: Endpoint) -> Connection:
    stream = Stream(endpoint.heartbeat)
    control = ControlChannel(stream)
    await sockets.connect(stream, endpoint)
    try:
        connection = Amqp091Connection(stream, control, endpoint, await control.log_in(endpoint))
        if (
            endpoint.broker_heartbeat != endpoint.heartbeat
        ):  # the broker's own heartbeats are too rare
            stream.on_quiet = (await Channel(stream).open()).ping
    except BaseException as error:
        stream.abort(Fault("gave up on the handshake"))
        if control.closed.done() and error is control.closed.result():
            raise translate_opening(stream.ended.result(), endpoint) from None
        raise
    stream.watchdog.start()
    return connection


class Amqp091Connection:
    manages = True

    def __init__(
        self, stream: Stream, control: ControlChannel, endpoint: Endpoint, broker: dict[str, Any]
    ) -> None:
        self.closed: asyncio.Future[Fault] = asyncio.get_running_loop().create_future()
        self.blocked: str | None = None
        self.cluster = str(broker.get("cluster_name", ""))
        self._version = rabbitmq.version_of(broker.get("version"))
        self.on_unblocked: Callable[[], None] = lambda: None
        self._stream, self._control = stream, control
        self._slower_while_blocked = (endpoint.broker_heartbeat or math.inf) / endpoint.heartbeat
        stream.ended.add_done_callback(lambda end: self.closed.set_result(translate(end.result())))
        control.on_blocked = self._on_blocked

    async def declare(self, topology: Topology) -> None:
        try:
            await rabbitmq.declare(self._declare, self._version, topology)
        except Refused as refusal:
            if cure := topology.cure(refusal.reason):
                raise type(refusal)(refusal.reason, cure) from None
            raise

    async def _declare(self, topology: Topology) -> None:
        async with self._channel() as channel:
            for x in topology.exchanges:
                if not (x.if_missing and await self._has_exchange(x.name)):
                    flags = x.passive, x.durable, x.auto_delete
                    declare = spec.Exchange.Declare(0, x.name, x.kind, *flags)
                    await channel.request(declare, x.arguments)
            for q in topology.queues:
                own = spec.Queue.Declare(0, q.name, q.passive, q.durable, False, q.auto_delete)
                await channel.request(own, q.arguments)
            for b in topology.bindings:
                bind = spec.Exchange.Bind if b.to_exchange else spec.Queue.Bind
                await channel.request(bind(0, b.queue, b.exchange, b.key), b.arguments)

    async def _has_exchange(self, name: str) -> bool:
        with suppress(NotFound):
            async with self._channel() as channel:
                await channel.request(spec.Exchange.Declare(0, name, "direct", passive=True))
            return True
        return False

    async def unbind(self, binding: Binding) -> None:
        unbind = spec.Exchange.Unbind if binding.to_exchange else spec.Queue.Unbind
        async with self._channel() as channel:
            method = unbind(0, binding.queue, binding.exchange, binding.key)
            await channel.request(method, binding.arguments)

    async def inspect(self, queue: str) -> QueueState:
        async with self._channel() as channel:
            answer = await channel.request(spec.Queue.Declare(0, queue, passive=True))
        return QueueState(answer.message_count, answer.consumer_count)

    async def delete(self, queue: str) -> None:
        async with self._channel() as channel:
            await channel.request(spec.Queue.Delete(0, queue))

    async def delete_exchange(self, name: str) -> None:
        async with self._channel() as channel:
            await channel.request(spec.Exchange.Delete(0, name))

    async def purge(self, queue: str) -> None:
        async with self._channel() as channel:
            await channel.request(spec.Queue.Purge(0, queue))

    async def renew(self, token: str) -> None:
        await self._control.request(spec.Connection.UpdateSecret(token, "a new token"))

    async def round_trip(self, queue: str) -> None:
        async with self._channel():
            pass

    async def sender(self) -> Sender:
        return await Sender(self._stream).open()

    async def receiver(self, queue: str) -> Receiver:
        return await Receiver(self._stream, queue).open()

    async def close(self) -> None:
        try:
            if self.blocked is None:
                own = (each for each in self._stream.channels if isinstance(each, Channel))
                await asyncio.gather(*(each.close() for each in own if each.number))
                with suppress(Fault):
                    await self._control.request(spec.Connection.Close(200, "", 0, 0))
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

    def _on_blocked(self, reason: str | None) -> None:
        """The broker then reads no ping, so only its own heartbeats show that it lives."""
        self.blocked = reason
        self._stream.watchdog.leniency = 1 if reason is None else self._slower_while_blocked
        if reason is None:
            self.on_unblocked()
