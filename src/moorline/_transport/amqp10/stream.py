"""Proton's engine, fed from one of asyncio's streams.

The engine does no I/O. Bytes that arrive are pushed into it, and the events that it makes of them
are handed to whoever owns the link. Anybody who changes an endpoint calls ``touch()``, and what
that produced is written once in that turn of the loop. asyncio does the TLS, and the engine
hears and says nothing until the login has succeeded.
"""

import asyncio
import itertools
from typing import Any, Protocol, cast

import proton
from proton import Event

from moorline._core.ids import new_id
from moorline._core.settings import Endpoint
from moorline._transport import rabbitmq, sockets
from moorline._transport.amqp10.faults import from_condition
from moorline._transport.amqp10.sasl import HEADER, Sasl
from moorline._transport.amqp10.sessions import Sessions
from moorline._transport.interface import Fault, Refused


class Owner(Protocol):
    def on_delivery(self, delivery: Any) -> None: ...

    def on_change(self) -> None:
        """A link of its own was attached, or its credit has moved."""

    def on_flushed(self) -> None:
        """The engine has written all that the broker lets it."""

    def on_detached(self, link: Any, fault: Fault) -> None: ...

    def on_ended(self, fault: Fault) -> None:
        """Its session or connection is gone."""


class Stream(sockets.Reader):
    """``opened`` is done after the AMQP handshake, ``ended`` once the socket is released."""

    def __init__(self, endpoint: Endpoint, hostname: str) -> None:
        super().__init__()
        self.opened: asyncio.Future[None] = self._loop.create_future()
        self.ended: asyncio.Future[BaseException] = self._loop.create_future()
        self.reason: BaseException | None = None  # why it is ending
        self._owners: dict[Any, Owner] = {}  # by link
        self.backed_up: set[Owner] = set()  # to be told after the next write
        self.names = map(str, itertools.count())
        self._endpoint = endpoint
        self._socket: asyncio.Transport | None = None
        self._sasl = Sasl(endpoint)
        self._touched = False
        self._watchdog = sockets.Watchdog(endpoint.heartbeat, self.abort)
        self._ticker: asyncio.TimerHandle | None = None

        self.connection = connection = proton.Connection()
        connection.container = f"{endpoint.label} {new_id()[:8]}"
        connection.hostname = hostname
        connection.properties = {"product": "moorline", "connection_name": endpoint.label}
        self._sessions = Sessions(connection)
        self._events = proton.Collector()
        connection.collect(self._events)
        self._engine = proton.Transport()
        self._engine.idle_timeout = 2 * endpoint.heartbeat  # it asks the broker for half of this
        self._engine.bind(connection)
        connection.open()

    async def join(self, owner: Owner) -> Any:
        """The session that it is to attach its links on."""
        await self._sessions.wait_none_ending()
        if self.reason is not None:
            raise sockets.translate(self.reason)
        self.touch()
        return self._sessions.join(owner)

    def attach(self, link: Any, owner: Owner) -> None:
        self._owners[link] = owner
        self._sessions.add(link.session, link)
        link.open()
        self.touch()

    def leave(self, session: Any, owner: Owner) -> None:
        self.backed_up.discard(owner)
        self._sessions.remove(session, owner)
        self.touch()

    def touch(self) -> None:
        if not self._touched:
            self._touched = True
            self._loop.call_soon(self._flush)

    def close(self) -> None:
        if self.reason is None:
            self.reason = Fault("closed by this process")
            self.connection.close()
            self.touch()

    def abort(self, reason: BaseException) -> None:
        self.reason = self.reason or reason
        if self._socket is not None:
            sockets.abort(self, self._socket)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._socket = cast(asyncio.Transport, transport)
        sockets.own(self, transport)
        self._socket.write(HEADER)

    def data_received(self, data: memoryview) -> None:
        self._watchdog.silent_checks = 0
        self.touch()
        try:
            if not self._sasl.succeeded and self._socket is not None:
                self._socket.write(self._sasl.feed(bytes(data)))
                data = memoryview(self._sasl.unread if self._sasl.succeeded else b"")
            while data and (room := self._engine.capacity()) > 0:
                self._engine.push(data[:room])
                data = data[room:]
            self._dispatch()
        except Exception as error:  # the login failed, or the engine is in an unknown state
            self.abort(error)

    def connection_lost(self, exc: Exception | None) -> None:
        sockets.release(self)
        self._socket = None
        self._watchdog.stop()
        if self._ticker is not None:
            self._ticker.cancel()
        if self._sasl.awaits_outcome:
            self.reason = self.reason or sockets.login_too_long(self._endpoint.login)
        if self._sasl.succeeded and not self.opened.done() and self._endpoint.vhost != "/":
            # That is all that RabbitMQ says about a virtual host that it does not have.
            self.reason = self.reason or Refused("it hung up after the login", rabbitmq.VHOST_CURE)
        reason = self.reason = self.reason or exc or Fault("the other side closed the connection")
        self._end(self._sessions.forget_all(), sockets.translate(reason))
        self._events.release()
        self._engine.unbind()
        self.ended.set_result(reason)

    def _flush(self) -> None:
        self._touched = False
        if self._socket is None or self._socket.is_closing() or not self._sasl.succeeded:
            return
        self._sessions.free_unused()
        parts = []
        while (size := self._engine.pending()) > 0:
            parts.append(self._engine.peek(size))
            self._engine.pop(size)
        self._socket.write(b"".join(parts))
        for owner in self.backed_up.copy():
            owner.on_flushed()
        self._dispatch()

    def _tick(self) -> None:
        """The engine writes an empty frame when the broker is due one."""
        self._ticker = self._loop.call_at(self._engine.tick(self._loop.time()) + 0.01, self._tick)
        self.touch()

    def _dispatch(self) -> None:
        while (event := self._events.peek()) is not None:
            self._events.pop()
            kind = event.type
            if kind is Event.DELIVERY:
                if owner := self._owners.get(event.link):
                    owner.on_delivery(event.delivery)
            elif kind is Event.LINK_FLOW or kind is Event.LINK_REMOTE_OPEN:
                if owner := self._owners.get(event.link):
                    owner.on_change()
            elif kind is Event.LINK_REMOTE_CLOSE or kind is Event.LINK_REMOTE_DETACH:
                self._detached(event.link)
            elif kind is Event.SESSION_REMOTE_OPEN:
                self._sessions.end_if_unused(event.session)
            elif kind is Event.SESSION_REMOTE_CLOSE:
                fault = from_condition(event.session.remote_condition)
                self._end(self._sessions.forget(event.session), fault)
            elif kind is Event.CONNECTION_REMOTE_OPEN:
                self._on_opened()
            elif kind is Event.CONNECTION_REMOTE_CLOSE:
                self.abort(from_condition(self.connection.remote_condition))
            elif kind is Event.TRANSPORT_ERROR:
                self.abort(Fault(str(self._engine.condition.description)))

    def _on_opened(self) -> None:
        # To refuse a connection, a broker must first open it, and says so with this property.
        refused = "amqp:connection-establishment-failed" in (
            self.connection.remote_properties or ()
        )
        if not refused and self.connection.state & proton.Endpoint.REMOTE_ACTIVE:
            self.opened.set_result(None)
            self._watchdog.start()
            self._tick()

    def _detached(self, link: Any) -> None:
        if owner := self._owners.pop(link, None):
            owner.on_detached(link, from_condition(link.remote_condition))
        link.close()
        self._sessions.remove(link.session, link)
        if not link.unsettled:  # freeing would settle those with no outcome; its session frees it
            link.free()

    def _end(self, users: set[Any], fault: Fault) -> None:
        links = {each for each in users if each in self._owners}
        for owner in (users - links) | set(map(self._owners.pop, links)):
            owner.on_ended(fault)
