"""``memory://``: connections to a broker inside this process.

``memory://name`` is a broker of its own, which lasts as long as the process. Connections may belong
to different loops, so the broker's state is touched under its lock and everything that it tells a
connection is posted to that connection's loop.
"""

import asyncio
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from typing import Unpack

from moorline._core import fork
from moorline._core.settings import Endpoint
from moorline._errors import ConfigError
from moorline._transport.interface import (
    Binding,
    Connection,
    ConsumerOptions,
    Deliver,
    Delivery,
    Exchange,
    Fault,
    Message,
    NotFound,
    Outcome,
    Queue,
    QueueState,
    Topology,
)
from moorline._transport.memory_broker import Broker, ReceiverState, Stored
from moorline._transport.memory_clock import MemoryClock


class MemoryBroker:
    """The broker at ``memory://<name>``, with the faults that a test can give it."""

    def __init__(self, name: str) -> None:
        self.url = f"memory://{name}"
        self._name = name
        self._clock = MemoryClock()
        self._state = Broker(self._clock.time)
        self._changes = 0  # how often its state has been touched
        self._posted: dict[object, asyncio.AbstractEventLoop] = {}  # callbacks yet to be run
        self._connections: list[MemoryConnection] = []
        self._running = True
        self._blocked: str | None = None
        fork.check()
        if _brokers.setdefault(name, self) is not self:
            raise ConfigError(f"{self.url} is in use already")

    def add_queue(self, name: str, exchange: str | None = None, pattern: str = "#") -> None:
        """A queue as another program would make it, with a topic ``exchange`` if one is given."""
        exchanges = () if exchange is None else (Exchange(exchange, "topic"),)
        bindings = tuple(Binding(each.name, name, pattern) for each in exchanges)
        with self._state.lock:
            topology = Topology(exchanges, (Queue(name),), bindings)
            self._state.declare(topology, self._clock.monotonic())

    def disconnect(self) -> None:
        """Drop every connection, as a dying node does. Queues and messages stay."""
        with self._state.lock:
            for connection in list(self._connections):
                connection.abort(Fault("the broker dropped the connection"))

    def stop(self) -> None:
        """Drop every connection and refuse new ones until ``start()``."""
        self._running = False
        self.disconnect()

    def start(self) -> None:
        self._running = True

    def wipe(self) -> None:
        """Drop every connection and come back empty, as a broker that has lost its data does."""
        with self._state.lock:
            self.disconnect()
            self._state.clear()

    def block(self, reason: str = "low on memory") -> None:
        """Raise a resource alarm: connections that publish are held until ``unblock()``."""
        self._blocked = reason

    def unblock(self) -> None:
        with self._state.lock:
            self._blocked = None
            for connection in self._connections:
                connection.post(connection.release)

    def discard(self) -> None:
        """Forget this broker and all that it holds."""
        self.stop()
        _brokers.pop(self._name, None)

    def _on_accepted(self, message: Message) -> None:
        """A client has published it."""

    def _post(self, loop: asyncio.AbstractEventLoop, callback: Callable[[], None]) -> None:
        def run() -> None:
            try:
                callback()
            finally:
                with self._state.lock:
                    del self._posted[run]

        with self._state.lock, suppress(RuntimeError):  # its loop is closed
            loop.call_soon_threadsafe(run)
            self._posted[run] = loop


_brokers: dict[str, MemoryBroker] = {}
fork.in_child(_brokers.clear)  # their locks and loops are the parent's


def _named(name: str) -> MemoryBroker:
    with suppress(ConfigError):
        MemoryBroker(name)
    return _brokers[name]


def clock_of(name: str) -> MemoryClock:
    return _named(name)._clock


async def dial(endpoint: Endpoint) -> Connection:
    broker = _named(endpoint.host)
    if not broker._running:
        raise Fault("the broker is stopped")
    return MemoryConnection(broker)


class MemoryConnection:
    manages = True

    def __init__(self, broker: MemoryBroker) -> None:
        self.loop = asyncio.get_running_loop()
        self.closed: asyncio.Future[Fault] = self.loop.create_future()
        self.blocked: str | None = None
        self.broker = broker
        self.cluster = broker._name
        self.ends: list[_End] = []
        self._fault: Fault | None = None
        self._held_back: list[Callable[[], None]] = []
        self.on_unblocked: Callable[[], None] = lambda: None
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = math.inf  # by the broker's clock
        with broker._state.lock:
            broker._connections.append(self)
        self._expire()

    async def declare(self, topology: Topology) -> None:
        with self.state() as (state, now):
            state.declare(topology, now)

    async def unbind(self, binding: Binding) -> None:
        with self.state() as (state, _):
            state.unbind(lambda each: each == binding)

    async def inspect(self, queue: str) -> QueueState:
        with self.state() as (state, _):
            found = state.queue(queue)
            return QueueState(len(found.ready), len(found.consumers))

    async def delete(self, queue: str) -> None:
        with self.state() as (state, _):
            state.delete(queue)

    async def delete_exchange(self, name: str) -> None:
        with self.state() as (state, _):
            state.delete_exchange(name)

    async def purge(self, queue: str) -> None:
        with self.state() as (state, _):
            state.queue(queue).ready.clear()

    async def renew(self, token: str) -> None:
        """It has no logins."""

    async def round_trip(self, queue: str) -> None:
        """Nothing is ever on its way."""

    async def sender(self) -> "MemorySender":
        with self.state():
            return MemorySender(self)

    async def receiver(self, queue: str) -> "MemoryReceiver":
        with self.state():
            return MemoryReceiver(self, queue)

    async def close(self) -> None:
        self.abort(Fault("closed by this process"))
        await asyncio.shield(self.closed)

    def abort(self, reason: Fault) -> None:
        with self.broker._state.lock:
            if self._fault is None:
                for end in list(self.ends):
                    end.end(reason)
                self._fault = reason
                self.broker._connections.remove(self)
                self.post(lambda: self._finish(reason))

    @contextmanager
    def state(self) -> Iterator[tuple[Broker, float]]:
        state = self.broker._state
        with state.lock:
            if self._fault is not None:
                raise self._fault
            self.broker._changes += 1
            yield state, self._now()
            when = state.next_expiry()
            for connection in self.broker._connections:  # any one of them may be the last to stay
                if when < connection._timer_due:
                    connection.post(connection._expire)

    def post(self, callback: Callable[[], None]) -> None:
        self.broker._post(self.loop, callback)

    def when_unblocked(self, publish: Callable[[], None]) -> None:
        self.blocked = self.blocked or self.broker._blocked
        if self.blocked is None:
            publish()
        else:
            self._held_back.append(publish)

    def release(self) -> None:
        if self.blocked is not None:
            self.blocked = None
            held, self._held_back = self._held_back, []
            for publish in held:
                publish()
            self.on_unblocked()

    def _now(self) -> float:
        return self.broker._clock.monotonic(self.loop.time())

    def _expire(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        state = self.broker._state
        with state.lock:
            if self._fault is None:
                state.expire(now := self._now())
                self._timer_due = state.next_expiry()
                if self._timer_due < math.inf:
                    self._timer = self.loop.call_later(self._timer_due - now, self._expire)

    def _finish(self, reason: Fault) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self.closed.set_result(reason)


class _End:
    def __init__(self, connection: MemoryConnection) -> None:
        self.closed: asyncio.Future[Fault] = connection.loop.create_future()
        self._connection = connection
        self._ended = False
        connection.ends.append(self)

    def end(self, reason: Fault) -> None:
        with self._connection.broker._state.lock:
            if not self._ended:
                self._ended = True
                self._connection.ends.remove(self)
                self._release()
                self._connection.post(lambda: self.closed.set_result(reason))

    def abandon(self, reason: Fault | None = None) -> None:
        self.end(reason or Fault("closed by this process"))

    async def close(self) -> None:
        self.abandon()
        await asyncio.shield(self.closed)

    def _release(self) -> None:
        pass

    def _tell(self, callback: Callable[[], None]) -> None:
        """Like a frame on a socket, it is lost if the connection ends first."""
        self._connection.post(lambda: None if self._ended else callback())

    @contextmanager
    def _state(self) -> Iterator[tuple[Broker, float]]:
        try:
            with self._connection.state() as state:
                if self._ended:
                    raise Fault("the channel is closed")
                yield state
        except NotFound as fault:
            self.end(fault)
            raise


class MemorySender(_End):
    holding_back = None
    on_room: Callable[[], None]

    def flush(self) -> None:
        pass

    def ping_if_quiet(self) -> bool:
        return True

    def send(self, message: Message, mandatory: bool, done: Callable[[Outcome], None]) -> bool:
        if self._ended:
            raise Fault("the channel is closed")
        copy = deepcopy(message)

        def publish() -> None:
            with suppress(Fault), self._state() as (state, now):
                outcome = state.publish(copy, mandatory, now)
                if outcome is Outcome.ACCEPTED:
                    self._connection.broker._on_accepted(copy)
                self._tell(lambda: done(outcome))

        self._connection.when_unblocked(publish)
        return True


class MemoryReceiver(_End):
    def __init__(self, connection: MemoryConnection, queue: str) -> None:
        super().__init__(connection)
        self.address = queue
        self._receiver_state = ReceiverState(queue, self._push, self.end)
        self._deliver: Deliver = lambda _: None
        self.is_exclusive = False

    @property
    def received(self) -> int:
        return self._receiver_state.last_tag

    @property
    def unsettled(self) -> int:
        return len(self._receiver_state.held)

    @property
    def held(self) -> list[Message]:
        return [stored.message for _, stored in self._receiver_state.held.values()]

    @property
    def room(self) -> int:
        return self._receiver_state.room

    async def consume(
        self, deliver: Deliver, prefetch: int, **options: Unpack[ConsumerOptions]
    ) -> None:
        self._deliver, self._receiver_state.priority = deliver, options.get("priority", 0)
        self.is_exclusive = options.get("exclusive", False)
        with self._state() as (state, now):
            state.consume(self._receiver_state, prefetch, now)

    async def cancel(self) -> None:
        with self._state() as (state, now):
            state.cancel(self._receiver_state, now)
        await asyncio.sleep(0)  # deliveries already posted arrive first

    pause = cancel

    async def get(self) -> Delivery | None:
        with self._state() as (state, now):
            taken = state.get(self._receiver_state, now)
            return taken and self._delivery(*taken)

    def ack(self, tag: int) -> None:
        self._settle(tag, "ack")

    def requeue(self, tag: int) -> None:
        self._settle(tag, "requeue")

    def reject(self, tag: int) -> None:
        self._settle(tag, "reject")

    def _settle(self, tag: int, action: str) -> None:
        with suppress(Fault), self._state() as (state, now):
            if tag in self._receiver_state.held:
                state.settle(self._receiver_state, [tag], action, now)

    def _release(self) -> None:
        with self._connection.state() as (state, now):
            self._receiver_state.prefetch = 0
            state.settle(self._receiver_state, list(self._receiver_state.held), "requeue", now)
            state.cancel(self._receiver_state, now)

    def _push(self, tag: int, stored: Stored) -> None:
        delivery = self._delivery(tag, stored)
        self._tell(lambda: self._deliver(delivery))

    def _delivery(self, tag: int, stored: Stored) -> Delivery:
        return Delivery(deepcopy(stored.message), self, tag, stored.returns)
