"""The asyncio API: calls, events, serving and closing."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Generator, Mapping
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

from moorline._app.worker import DEFAULT_GRACE, Host, Worker
from moorline._broker import delayed, hooks, supervisor
from moorline._broker.event_hold import GRACE
from moorline._broker.outgoing import Destination
from moorline._broker.session import Session
from moorline._codecs import CodecLike
from moorline._core.due import Due, due_of
from moorline._core.health import Counters, Health
from moorline._core.ids import new_id
from moorline._core.numbers import seconds
from moorline._core.settings import Settings
from moorline._core.topics import check_name, check_pattern
from moorline._core.user_headers import HeaderValue
from moorline._errors import BusClosed, ConfigError
from moorline._events import sending, topology, wire
from moorline._events.format import EventFormat
from moorline._events.watch import Watch
from moorline._handling.dead_letters import DeadLetters
from moorline._handling.isolation import Isolation
from moorline._handling.middleware import Middleware
from moorline._handling.sends import Send, SendChain
from moorline._handling.service import Service
from moorline._rpc.caller import Caller
from moorline._rpc.client import Client, ClientOptions
from moorline._rpc.format import RpcFormat
from moorline._transport import clock_for
from moorline._transport.interface import Message

if TYPE_CHECKING:
    from moorline._database.engines import Target
    from moorline.inbox import Inbox
    from moorline.outbox import Outbox, Relay

F = TypeVar("F", bound=Callable[..., Any])


class Bus:
    """Belongs to the event loop that first uses it. For threads, use ``moorline.blocking``."""

    def __init__(
        self, settings: Settings, rpc_format: RpcFormat, event_format: EventFormat
    ) -> None:
        self._rpc_format = rpc_format
        self._event_format = event_format
        self._settings = settings
        self._outlasts_hold = 0 < settings.tuning.hold_time <= settings.tuning.timeout
        self._opened: tuple[Session, Caller] | None = None
        self._pid = 0
        self._workers: list[Worker | Relay] = []
        self._isolation = Isolation()
        self._sends = SendChain([])
        self._closed = False
        self._closing: asyncio.Task[None] | None = None

    def __repr__(self) -> str:
        return f"Bus({','.join(map(self._settings.address, self._settings.url.hosts))!r})"

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        session, _ = self._link()
        session.publishing.start()
        try:
            if session.tuning.wait:
                await session.publishing.wait_connected(session.tuning.wait)
        except BaseException:
            await self.close()
            raise
        if not self._rpc_format.stock_peers:
            session.hold.start()  # by its first event, the broker may have come back empty
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    if not TYPE_CHECKING:  # which is to go on refusing it

        def __enter__(self, *exc_info):
            raise TypeError("use `async with`, or else `with moorline.blocking.connect()`")

        __exit__ = __enter__

    def middleware(self, function: F, /) -> F:
        """Run ``function(send, call_next)`` around each send. The first is the outermost."""
        self._sends.middlewares.append(Middleware.of(function, "send"))
        return function

    def client(self, service: str, **options: Unpack[ClientOptions]) -> Client:
        """A handle for calls, casts and broadcasts to a service. Making one does no I/O."""
        timeout = self._settings.tuning.timeout
        return Client(self._link, self._sends, service, timeout, self._now, **options)

    async def publish(
        self,
        name: str,
        payload: object = None,
        *,
        id: str | None = None,
        key: str | None = None,
        headers: Mapping[str, HeaderValue] | None = None,
        timeout: float | None = None,
        require_subscriber: bool = False,
        priority: str | None = None,
        codec: CodecLike = "json",
        delay: float | None = None,
        at: datetime | None = None,
    ) -> str:
        """Publish an event, and return its id once the broker has confirmed it.

        If the confirm is lost, the event is sent again with the same id. Cancelled, it may or may
        not have been published. With ``delay`` or ``at``, the broker keeps it until then, and
        gives it to the subscribers that there are at that time.
        """
        session = self._link()[0]
        if codec != "json" and not self._event_format.routes_by_name:
            raise ConfigError("notifications take no codec")
        message = wire.to_message(
            name, payload, id=id, key=key, headers=headers, app_id=session.tuning.name, codec=codec
        )
        due = None if delay is None and at is None else due_of(delay, at, session.clock.time())
        if self._sends.middlewares:
            shown = Send("publish", topology.EXCHANGE.name, name, dict(headers or ()))
            publish = partial(self._publish, session, timeout, require_subscriber, priority, due)
            await self._sends.run_on(message, shown, publish, self._timeout(timeout))
        else:
            await self._publish(session, timeout, require_subscriber, priority, due, message)
        return str(message.message_id)

    def _publish(
        self,
        session: Session,
        timeout: float | None,
        mandatory: bool,
        priority: str | None,
        due: Due | None,
        message: Message,
    ) -> Awaitable[object]:
        addressed = self._event_format.address(message, priority)
        for _, each in addressed:
            session.check_size(each.body)
        left = session.tuning.timeout if timeout is None else seconds("timeout", timeout)
        if due is not None:
            if not self._event_format.routes_by_name:
                raise ConfigError("notifications take no delay")
            if later := _send_later(session, message, due, left, mandatory):
                return hooks.traced(later, message, "publish", session.publishing)
        outlasts = timeout is None and self._outlasts_hold
        if len(addressed) == 1 and hooks.tracer is None:
            return session.send(*addressed[0], left, mandatory=mandatory, outlasts_hold=outlasts)
        send = partial(session.send, mandatory=mandatory, outlasts_hold=outlasts)
        return _in_turn(session, send, addressed, session.loop.time() + left)

    async def send(
        self,
        payload: object,
        *,
        timeout: float | None = None,
        require_subscriber: bool = True,
        delay: float | None = None,
        at: datetime | None = None,
        **options: Unpack[sending.MessageOptions],
    ) -> str:
        """Send to a ``queue``, or an ``exchange``, that exists. Otherwise it is as ``publish``."""
        due = None if delay is None and at is None else due_of(delay, at, self._now())
        if not self._sends.middlewares:
            return await self._send(payload, timeout, require_subscriber, due, options)
        to = options.get("queue") or options.get("exchange") or ""
        name = options.get("name") or options.get("routing_key") or to
        options["id"] = options.get("id") or new_id()

        def as_changed(shown: Send, left: float) -> Awaitable[str]:
            return self._send(
                payload, left, require_subscriber, due, options | {"headers": shown.headers}
            )

        shown = Send("send", to, name, dict(options.get("headers") or ()))
        await self._sends.run(shown, as_changed, self._timeout(timeout))
        return str(options["id"])

    async def _send(
        self,
        payload: object,
        timeout: float | None,
        require_subscriber: bool,
        due: Due | None,
        options: sending.MessageOptions,
    ) -> str:
        session = self._link()[0]
        message = sending.to_message(payload, session.tuning.name, **options)
        session.check_size(message.body)
        left = session.tuning.timeout if timeout is None else seconds("timeout", timeout)
        destination = sending.destination_of(message)
        later = due and _send_later(session, message, due, left, require_subscriber)
        sent = later or session.send(destination, message, left, mandatory=require_subscriber)
        await (
            sent
            if hooks.tracer is None
            else hooks.traced(sent, message, "send", session.publishing)
        )
        return str(message.message_id)

    def serve(
        self,
        service: Service,
        *,
        server: str | None = None,
        grace: float = DEFAULT_GRACE,
        inbox: "Inbox | Target | None" = None,
    ) -> Worker:
        """An async context manager: ready on entry, and drained within ``grace`` seconds on exit.

        With ``server``, this worker also gets the requests addressed to that name. ``inbox`` is an
        ``Inbox`` or a database URL that the service's workers share.
        """
        host = Host(self, self._register, self._rpc_format, self._event_format, self._isolation)
        return Worker(host, service, server, grace, inbox)

    def relay(self, outbox: "Outbox", *, lease: float = 5.0, max_pause: float = 30.0) -> "Relay":
        """An async context manager that publishes the outbox's events while it is entered.

        Another relay takes over ``lease`` seconds after this one dies. While the broker turns
        events away, the pause between tries doubles up to ``max_pause``.
        """
        from moorline.outbox import Relay  # it needs an extra

        if not self._event_format.routes_by_name:
            raise ConfigError(
                "a relay publishes moorline's own events: use a bus without oslo_config"
            )
        return Relay(self._register, outbox, lease, max_pause)

    def watch(self, *patterns: str) -> Watch:
        """An async context manager and iterator over matching events, by default all of them."""
        return Watch(
            self._link()[0], self._event_format, tuple(map(check_pattern, patterns or ("#",)))
        )

    def dead_letters(self, service: str) -> DeadLetters:
        return DeadLetters(self._link()[0], check_name("service", service))

    def health(self) -> Health:
        """The state of the connections and subscriptions now. It does no I/O."""
        if self._opened is not None:
            return self._opened[0].health()
        problem = "the bus is closed" if self._closed else "the bus has not been opened"
        return Health((problem,), {}, {}, None, 0, Counters())

    async def close(self) -> None:
        """Stop the workers and relays, flush briefly, fail what still waits, and disconnect."""
        if self._opened is None or (self._closing is not None and self._closing.done()):
            self._closed = True
            return
        first = self._closing is None
        if self._closing is None:
            self._closing = asyncio.create_task(self._close(*self._link()), name="moorline close")
        await supervisor.join(self._closing)
        if first and not self._closing.cancelled():
            self._closing.result()

    async def _close(self, session: Session, caller: Caller) -> None:
        try:
            stops = (worker.stop() for worker in self._workers)
            outcomes = await asyncio.gather(*stops, return_exceptions=True)
        finally:
            self._closed = True
            try:
                await session.close()
            finally:
                caller.close()
                self._sends.close()
        for error in filter(None, outcomes):
            raise error

    def _timeout(self, given: float | None) -> float:
        """The longest that a publish can take."""
        if given is not None:
            return seconds("timeout", given)
        return self._settings.tuning.timeout + (2 * GRACE if self._outlasts_hold else 0)

    def _now(self) -> float:
        """It needs no loop."""
        url = self._settings.url
        return clock_for(url.scheme, url.hosts[0].name).time()

    def _clone(self) -> "Bus":
        bus = Bus(self._settings, self._rpc_format, self._event_format)
        bus._sends.middlewares += self._sends.middlewares
        return bus

    @property
    def _loop(self) -> asyncio.AbstractEventLoop:
        assert self._opened is not None
        return self._opened[0].loop

    def _link(self) -> tuple[Session, Caller]:
        if self._closed:
            raise BusClosed
        if self._opened is None:
            session = Session(self._settings)
            self._opened, self._pid = (session, Caller(session, self._rpc_format)), os.getpid()
        elif self._opened[0].loop is not asyncio.get_running_loop() or self._pid != os.getpid():
            raise ConfigError(
                "this bus belongs to another event loop or process. Connect again here, or use "
                "moorline.blocking, which is safe across threads and fork"
            )
        return self._opened

    def _register(self, worker: "Worker | Relay") -> Session:
        if self._closing is not None:  # nobody would drain it
            raise BusClosed
        session, _ = self._link()
        self._workers = [*(each for each in self._workers if not each.stopped), worker]
        return session


def _send_later(
    session: Session, message: Message, due: Due, timeout: float, require_subscriber: bool
) -> Awaitable[None] | None:
    """None if its time has come."""
    sending.check_delayable(message, require_subscriber)
    if not (delay := due.left(session.clock.time())):
        return None
    target = sending.delay_target(message.exchange, message.routing_key)
    return delayed.send(session, message, target, delay, timeout, held=target is topology.EXCHANGE)


async def _in_turn(
    session: Session,
    send: Callable[[Destination, Message, float], Awaitable[None]],
    addressed: list[tuple[Destination, Message]],
    deadline: float,
) -> None:
    for destination, message in addressed:
        sent = send(destination, message, deadline - session.loop.time())
        await hooks.traced(sent, message, "publish", session.publishing)
