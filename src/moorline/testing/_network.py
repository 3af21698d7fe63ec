"""An unreliable network between simulated processes and ``memory://``.

Each direction of a connection keeps its order and takes a random time, so that a fault always finds
something on its way.
"""

import asyncio
import random
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from copy import copy
from functools import partial
from typing import Any, TypeVar, Unpack

from moorline._core.settings import Endpoint
from moorline._transport import interface, memory
from moorline._transport.interface import (
    Binding,
    ConsumerOptions,
    Deliver,
    Delivery,
    Fault,
    Message,
    QueueState,
    Silence,
    Topology,
    Verdict,
)

T = TypeVar("T")

_LATENCY = 0.08
_HEARTBEATS_MISSED = 7.5


class Network:
    def __init__(self) -> None:
        self.connections: list[Connection] = []
        self.dead: set[str] = set()  # processes, by name

    async def dial(self, endpoint: Endpoint) -> interface.Connection:
        await asyncio.sleep(random.uniform(0, 4 * _LATENCY))
        if (process := endpoint.label.split()[0]) in self.dead:
            raise Fault("this process is dead")
        self.connections = [each for each in self.connections if not each.closed.done()]
        self.connections.append(connection := Connection(await memory.dial(endpoint), process))
        return connection


class _Wire:
    def __init__(self) -> None:
        self.broken = False
        self._loop = asyncio.get_running_loop()
        self._carried: deque[Callable[[], object]] = deque()
        self._last = 0.0

    def carry(self, arrive: Callable[[], object]) -> None:
        self._last = max(self._last, self._loop.time() + random.uniform(0, _LATENCY))
        self._carried.append(arrive)
        self._loop.call_at(self._last, self._arrive)

    def _arrive(self) -> None:
        arrive = self._carried.popleft()
        if not self.broken:
            with suppress(Fault):
                arrive()


class Connection:
    manages = True

    def __init__(self, inner: interface.Connection, process: str) -> None:
        self.process = process
        self.cluster = inner.cluster
        self.loop = asyncio.get_running_loop()
        self.closed: asyncio.Future[Fault] = self.loop.create_future()
        self.up, self.down = _Wire(), _Wire()
        self.ends: list[_End] = []
        self._inner = inner
        self._stale_until = 0.0
        self.on_unblocked: Callable[[], None] = lambda: None
        inner.on_unblocked = lambda: self.down.carry(self.on_unblocked)
        inner.closed.add_done_callback(
            lambda end: self.down.carry(lambda: self.abort(end.result()))
        )

    @property
    def blocked(self) -> str | None:
        return None if self.down.broken else self._inner.blocked

    def go_silent(self, stale_for: float, heartbeats: bool) -> None:
        """The broker believes in it for ``stale_for`` seconds more."""
        self.up.broken = self.down.broken = True
        self._stale_until = self.loop.time() + stale_for
        if not heartbeats:
            self.loop.call_later(_HEARTBEATS_MISSED, self.abort, Silence("no heartbeat"))

    async def declare(self, topology: Topology) -> None:
        await self.ask(partial(self._inner.declare, topology))

    async def unbind(self, binding: Binding) -> None:
        await self.ask(partial(self._inner.unbind, binding))

    async def inspect(self, queue: str) -> QueueState:
        return await self.ask(partial(self._inner.inspect, queue))

    async def delete(self, queue: str) -> None:
        await self.ask(partial(self._inner.delete, queue))

    async def delete_exchange(self, name: str) -> None:
        await self.ask(partial(self._inner.delete_exchange, name))

    async def purge(self, queue: str) -> None:
        await self.ask(partial(self._inner.purge, queue))

    async def renew(self, token: str) -> None:
        await self.ask(partial(self._inner.renew, token))

    async def round_trip(self, queue: str) -> None:
        await self.ask(partial(self._inner.round_trip, queue))

    async def sender(self) -> "_Sender":
        return _Sender(self, await self.ask(self._inner.sender))

    async def receiver(self, queue: str) -> "_Receiver":
        return _Receiver(self, await self.ask(partial(self._inner.receiver, queue)))

    async def close(self) -> None:
        try:
            with suppress(Fault):
                await self._cross(self.up)
        finally:
            self.abort(Fault("closed by this process"))

    def abort(self, reason: Fault) -> None:
        if not self.closed.done():
            self.up.broken = self.down.broken = True
            self.loop.call_at(self._stale_until, self._inner.abort, reason)
            for end in list(self.ends):
                end.end(reason)
            self.closed.set_result(reason)

    async def ask(self, work: Callable[[], Awaitable[T]]) -> T:
        await self._cross(self.up)
        try:
            return await work()
        finally:
            await self._cross(self.down)

    async def _cross(self, wire: _Wire) -> None:
        arrived: asyncio.Future[Any] = self.loop.create_future()
        wire.carry(lambda: arrived.set_result(None))
        await asyncio.wait([arrived, self.closed], return_when=asyncio.FIRST_COMPLETED)
        if self.closed.done():
            raise self.closed.result()


class _End:
    def __init__(
        self, connection: Connection, inner: interface.Sender | interface.Receiver
    ) -> None:
        self.closed: asyncio.Future[Fault] = connection.loop.create_future()
        self._connection = connection
        self._abandon = inner.abandon
        connection.ends.append(self)
        inner.closed.add_done_callback(lambda end: self._tell(self.end, end.result()))

    def end(self, reason: Fault) -> None:
        if not self.closed.done():
            self._connection.ends.remove(self)
            self.closed.set_result(reason)

    def abandon(self, reason: Fault | None = None) -> None:
        self._connection.up.carry(self._abandon)
        self.end(reason or Fault("closed by this process"))

    def _tell(self, callback: Callable[[T], None], what: T) -> None:
        self._connection.down.carry(lambda: None if self.closed.done() else callback(what))


class _Sender(_End):
    holding_back = None
    on_room: Callable[[], None]

    def __init__(self, connection: Connection, inner: interface.Sender) -> None:
        super().__init__(connection, inner)
        self._inner = inner

    def flush(self) -> None:
        pass

    def ping_if_quiet(self) -> bool:
        return True

    def send(self, message: Message, mandatory: bool, done: Callable[[Verdict], None]) -> bool:
        if self.closed.done():
            raise Fault("the channel is closed")
        written = copy(message)  # the publisher changes it when it sends it again
        self._connection.up.carry(
            partial(self._inner.send, written, mandatory, partial(self._tell, done))
        )
        return True


class _Receiver(_End):
    def __init__(self, connection: Connection, inner: interface.Receiver) -> None:
        super().__init__(connection, inner)
        self.address = inner.address
        self.received = 0
        self._inner = inner
        self._open: set[int] = set()
        self._prefetch = 0

    @property
    def unsettled(self) -> int:
        return len(self._open)

    @property
    def room(self) -> int:
        return max(0, self._prefetch - self.unsettled)

    async def consume(
        self, deliver: Deliver, prefetch: int, **options: Unpack[ConsumerOptions]
    ) -> None:
        self._prefetch = prefetch
        arrive = partial(self._tell, lambda delivery: deliver(self._adopt(delivery)))
        await self._connection.ask(partial(self._inner.consume, arrive, prefetch, **options))

    async def cancel(self) -> None:
        await self._connection.ask(self._inner.cancel)
        self._prefetch = 0

    pause = cancel

    async def get(self) -> Delivery | None:
        delivery = await self._connection.ask(self._inner.get)
        return delivery and self._adopt(delivery)

    def ack(self, tag: int) -> None:
        self._settle(self._inner.ack, tag)

    def requeue(self, tag: int) -> None:
        self._settle(self._inner.requeue, tag)

    def reject(self, tag: int) -> None:
        self._settle(self._inner.reject, tag)

    async def close(self) -> None:
        self.abandon()
        with suppress(Fault):
            await self._connection.ask(self._inner.close)

    def _adopt(self, delivery: Delivery) -> Delivery:
        self._open.add(delivery.tag)
        self.received += 1
        delivery.receiver = self
        return delivery

    def _settle(self, action: Callable[[int], None], tag: int) -> None:
        if tag in self._open and not self.closed.done():
            self._open.remove(tag)
            self._connection.up.carry(partial(action, tag))
