"""moorline without ``await``: the same names, safe across threads, ``fork()`` and Ctrl-C.

Each bus runs the asyncio bus in a background thread and forwards to it, so heartbeats and recovery
go on while the application is busy elsewhere. A forked child starts afresh at its first use.
"""

from __future__ import annotations

import atexit
import logging
import math
import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    ParamSpec,
    Self,
    TypeVar,
    Unpack,
    overload,
)

from moorline._app import bus as _bus
from moorline._app import connect as _connect
from moorline._app import worker as _worker
from moorline._core import fork
from moorline._core.health import Counters, Health
from moorline._core.settings import Options
from moorline._errors import BusClosed, OutcomeUnknownTimeout
from moorline._events import watch
from moorline._events.sending import SendOptions
from moorline._events.wire import PublishOptions
from moorline._handling.context import Context
from moorline._handling.dead_letters import DeadLetter
from moorline._handling.service import Service
from moorline._rpc import client
from moorline._threads import hub
from moorline._threads.loop_thread import HELD_UP, LoopThread

if TYPE_CHECKING:
    from moorline import outbox as _outbox
    from moorline._database.engines import Target
    from moorline.inbox import Inbox
    from moorline.outbox import Outbox, State, Status

__all__ = ["Bus", "Client", "DeadLetters", "Relay", "Watch", "Worker", "bus_of", "connect"]

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])

log = logging.getLogger("moorline")

_HEALTH_TIMEOUT = 1.0


def connect(url: str | None = None, **options: Unpack[Options]) -> Bus:
    """As ``moorline.connect``. Without ``with``, it connects at first use and closes at exit."""
    return Bus(_connect.connect(url, **options))


def bus_of(context: Context) -> Bus:
    """The bus that a plain handler is served by, for calls and events of its own."""
    if context.bus._pid != os.getpid():  # the handler has forked
        return Bus(context.bus._clone())
    loop = context.bus._loop
    shared = hub.is_green() and hub.loop_thread().loop is loop
    return Bus(context.bus, hub.loop_thread() if shared else LoopThread(loop, borrowed=True))


class Bus:
    """As ``moorline.Bus``, whose methods say what each of these does."""

    def __init__(self, core: _bus.Bus, loop_thread: LoopThread | None = None) -> None:
        fork.check()
        self._own_core = core
        self._loop_thread = loop_thread
        self._borrowed = loop_thread is not None
        self._lock, self._closing = threading.Lock(), threading.RLock()
        self._closed = False
        self._shares = False  # under green threads, every bus has the same loop thread
        _buses.add(self)

    @property
    def _core(self) -> _bus.Bus:
        """This process's. Take it before anything else of the bus, which a fork replaces too."""
        fork.check()
        return self._own_core

    def __repr__(self) -> str:
        return repr(self._core)

    def __enter__(self) -> Self:
        try:
            self._run(lambda bus: bus.__aenter__())
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def middleware(self, function: F, /) -> F:
        return self._core.middleware(function)

    def client(self, service: str, **options: Unpack[client.ClientOptions]) -> Client:
        return Client(self, lambda bus: bus.client(service, **options))

    def publish(self, name: str, payload: object = None, **options: Unpack[PublishOptions]) -> str:
        timeout = self._core._timeout(options.get("timeout"))
        return self._run(lambda bus: bus.publish(name, payload, **options), timeout)

    def send(self, payload: object, **options: Unpack[SendOptions]) -> str:
        timeout = self._core._timeout(options.get("timeout"))
        return self._run(lambda bus: bus.send(payload, **options), timeout)

    def serve(
        self,
        service: Service,
        *,
        server: str | None = None,
        grace: float = _worker.DEFAULT_GRACE,
        inbox: Inbox | Target | None = None,
    ) -> Worker:
        return Worker(self, lambda bus: bus.serve(service, server=server, grace=grace, inbox=inbox))

    def relay(self, outbox: Outbox, *, lease: float = 5.0, max_pause: float = 30.0) -> Relay:
        return Relay(self, lambda bus: bus.relay(outbox, lease=lease, max_pause=max_pause))

    def watch(self, *patterns: str) -> Watch:
        return Watch(self, lambda _: self._run(lambda bus: _now(bus.watch, *patterns)))

    def dead_letters(self, service: str) -> DeadLetters:
        return DeadLetters(self, service)

    def health(self) -> Health:
        core = self._core
        if self._loop_thread is None or self._closed or self._loop_thread.is_current:
            return core.health()
        try:
            return self._run(lambda bus: _now(bus.health), _HEALTH_TIMEOUT)
        except OutcomeUnknownTimeout:
            counters = replace(core._opened[0].counters) if core._opened else Counters()
            return Health((HELD_UP,), {}, {}, None, 0, counters)

    def close(self) -> None:
        fork.check()
        if self._borrowed or self._closed:
            return
        if self._loop_thread is not None:
            self._loop_thread.check_thread()
        with self._closing:
            try:
                if not self._closed:
                    self._run(lambda bus: bus.close())
            finally:
                self._closed = True
                _running.discard(self)
                if self._loop_thread is not None and not self._shares:
                    self._loop_thread.close()

    def _run(self, work: Callable[[_bus.Bus], Awaitable[R]], timeout: float | None = math.inf) -> R:
        core = self._core
        if self._loop_thread is None or self._closed:
            with self._lock:
                if self._closed:
                    raise BusClosed
                if self._loop_thread is None:
                    self._shares = hub.is_green()
                    self._loop_thread = hub.loop_thread() if self._shares else LoopThread.start()
                _running.add(self)
        return self._loop_thread.run(lambda: work(core), timeout)

    def _start_afresh(self) -> None:
        # Collecting the parent's loop would close it, and so edit the parent's epoll set.
        _inherited.append((self._own_core, self._loop_thread))
        self._own_core = self._own_core._clone()
        self._loop_thread, self._borrowed = None, False
        self._lock, self._closing = threading.Lock(), threading.RLock()


class _Part(Generic[R]):
    """Something that was made from a bus, and is made again in a forked child that uses it."""

    def __init__(self, bus: Bus, make: Callable[[_bus.Bus], R]) -> None:
        self._bus = bus
        self._make = make
        self._made = bus._core, make(bus._core)

    @property
    def _part(self) -> R:
        if self._made[0] is not (core := self._bus._core):
            self._made = core, self._make(core)
        return self._made[1]

    @property
    def _live(self) -> bool:
        return self._made[0] is self._bus._core and not self._bus._closed


class Client(_Part[client.Client]):
    """As ``moorline.Client``. Any number of threads can share one."""

    def __repr__(self) -> str:
        return repr(self._part)

    @overload
    def call(self, method: str, /, **arguments: Any) -> Any: ...
    @overload
    def call(
        self,
        method: Callable[Concatenate[Context, P], Awaitable[R]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> R: ...
    @overload
    def call(
        self, method: Callable[P, Awaitable[R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> R: ...
    @overload
    def call(
        self, method: Callable[Concatenate[Context, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R: ...
    @overload
    def call(self, method: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R: ...

    def call(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._bus._run(
            lambda _: self._part.call(method, *args, **kwargs), self._part._timeout
        )

    @overload
    def cast(self, method: str, /, **arguments: Any) -> None: ...
    @overload
    def cast(
        self, method: Callable[Concatenate[Context, P], Any], /, *args: P.args, **kwargs: P.kwargs
    ) -> None: ...
    @overload
    def cast(self, method: Callable[P, Any], /, *args: P.args, **kwargs: P.kwargs) -> None: ...

    def cast(self, method: Any, /, *args: Any, **kwargs: Any) -> None:
        self._bus._run(lambda _: self._part.cast(method, *args, **kwargs), self._part._timeout)

    @overload
    def broadcast(self, method: str, /, **arguments: Any) -> None: ...
    @overload
    def broadcast(
        self, method: Callable[Concatenate[Context, P], Any], /, *args: P.args, **kwargs: P.kwargs
    ) -> None: ...
    @overload
    def broadcast(self, method: Callable[P, Any], /, *args: P.args, **kwargs: P.kwargs) -> None: ...

    def broadcast(self, method: Any, /, *args: Any, **kwargs: Any) -> None:
        self._bus._run(lambda _: self._part.broadcast(method, *args, **kwargs), self._part._timeout)


class Worker(_Part["_worker.Worker | _outbox.Relay"]):
    """Serves or relays in the background while it is entered, in the process that entered it."""

    @property
    def stopped(self) -> bool:
        return self._part.stopped

    @property
    def trouble(self) -> str | None:
        return self._part.trouble

    def __enter__(self) -> Self:
        try:
            self._bus._run(lambda _: self._part.__aenter__(), None)  # a lifespan may block
        except KeyboardInterrupt:  # it may have started just then
            self.stop()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.stop()

    def stop(self) -> None:
        if self._live:
            self._bus._run(lambda _: self._part.stop())


class Relay(Worker):
    _part: _outbox.Relay

    @property
    def state(self) -> State:
        return self._part.state

    def status(self) -> Status:
        return self._bus._run(lambda _: self._part.status())


class Watch(_Part[watch.Watch]):
    def __enter__(self) -> Self:
        events = self._part
        self._bus._run(lambda _: events.__aenter__())
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._live:
            self._bus._run(lambda _: self._part.__aexit__())

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> watch.Event:
        event = self._bus._run(lambda _: anext(self._part, None), None) if self._live else None
        if event is None:
            raise StopIteration
        return event


class DeadLetters:
    def __init__(self, bus: Bus, service: str) -> None:
        self._bus = bus
        self._service = service

    def count(self) -> int:
        return self._bus._run(lambda bus: bus.dead_letters(self._service).count())

    def list(self, limit: int = 100) -> list[DeadLetter]:
        return self._bus._run(lambda bus: bus.dead_letters(self._service).list(limit))

    def get(self, id: str) -> DeadLetter | None:
        return self._bus._run(lambda bus: bus.dead_letters(self._service).get(id))

    def replay(self, ids: Iterable[str] | None = None) -> tuple[str, ...]:
        return self._bus._run(lambda bus: bus.dead_letters(self._service).replay(ids))

    def purge(self, ids: Iterable[str] | None = None) -> tuple[str, ...]:
        return self._bus._run(lambda bus: bus.dead_letters(self._service).purge(ids))


async def _now(function: Callable[..., R], *arguments: Any) -> R:
    return function(*arguments)


_buses: weakref.WeakSet[Bus] = weakref.WeakSet()
_running: set[Bus] = set()
_inherited: list[object] = []


def _after_fork() -> None:
    _running.clear()
    for bus in list(_buses):
        if not bus._closed:
            bus._start_afresh()


def _close_all() -> None:
    fork.check()
    for bus in list(_running):
        try:
            bus.close()
        except Exception as error:
            log.warning("%r did not close in good order: %s", bus, error)


fork.in_child(_after_fork)
atexit.register(_close_all)
