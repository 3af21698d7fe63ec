"""A handle on one service."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack
from datetime import datetime
from functools import partial
from typing import Any, Concatenate, ParamSpec, TypeVar, overload

import msgspec

from moorline import _json
from moorline._broker import delayed, hooks
from moorline._broker.session import Session
from moorline._core import header, versions
from moorline._core.due import DueOptions, due_of
from moorline._core.ids import new_id
from moorline._core.numbers import seconds
from moorline._core.topics import check_name
from moorline._core.user_headers import header_table
from moorline._core.waiting import at_most
from moorline._errors import ConfigError, InvalidMessage, NotSentTimeout
from moorline._handling import current
from moorline._handling.context import Context
from moorline._handling.methods import Method, describe
from moorline._handling.sends import Send, SendChain
from moorline._rpc import declared, dispatch, wire
from moorline._rpc.caller import Caller
from moorline._rpc.format import RpcFormat, routing_key
from moorline._transport.interface import Message

P = ParamSpec("P")
R = TypeVar("R")
Target = str | Callable[..., Any]


class ClientOptions(DueOptions, total=False):
    """Keyword options of ``bus.client()``. docs/rpc.md describes each."""

    timeout: float | None
    server: str | None
    version: str | None
    namespace: str | None
    context: Mapping[str, Any] | None
    monitor: float | None


class Client:
    """Made by ``bus.client()``. It holds no resources, so make as many as you like."""

    def __init__(
        self,
        link: Callable[[], tuple[Session, Caller]],
        sends: SendChain,
        service: str,
        default_timeout: float,
        now: Callable[[], float],
        *,
        timeout: float | None = None,
        server: str | None = None,
        version: str | None = None,
        namespace: str | None = None,
        context: Mapping[str, Any] | None = None,
        monitor: float | None = None,
        delay: float | None = None,
        at: datetime | None = None,
    ) -> None:
        self._due = None if delay is None and at is None else due_of(delay, at, now())
        self._link, self._sends = link, sends
        self._service = check_name("service", service)
        self._server = None if server is None else check_name("server", server)
        self._key = routing_key(service, server)
        self._timeout = default_timeout if timeout is None else seconds("timeout", timeout)
        self._monitor = None if monitor is None else seconds("monitor", monitor)
        if not isinstance(context, Mapping | None) or not isinstance(namespace, str | None):
            raise ConfigError("context takes a mapping, and namespace a string")
        self._version, self._namespace = version, namespace
        self._context = None if context is None else wire.context_fields(context)
        self._fields: dict[str, Any] = {}
        if version is not None:
            self._fields["version"] = versions.check(version)
        if namespace is not None:
            self._fields["namespace"] = namespace

    def __repr__(self) -> str:
        return f"Client({self._key!r})"

    @overload
    async def call(self, method: str, /, **arguments: Any) -> Any: ...
    @overload
    async def call(
        self,
        method: Callable[Concatenate[Context, P], Awaitable[R]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> R: ...
    @overload
    async def call(
        self, method: Callable[P, Awaitable[R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> R: ...
    @overload
    async def call(
        self, method: Callable[Concatenate[Context, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R: ...
    @overload
    async def call(self, method: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R: ...

    async def call(self, method: Target, /, *args: Any, **kwargs: Any) -> Any:
        """Have one worker run a method, and return its result. It ends by the client's timeout.

        By name, the result is plain JSON values; by function, it has the annotated type.
        Cancelling stops the waiting, not the method.
        """
        if self._due is not None:
            raise ConfigError("a call cannot be delayed: cast, or use a client without delay or at")
        session, caller = self._link()
        request = self._request(session, method, args, kwargs)
        try:
            if self._sends.middlewares:
                return await self._send("call", request, partial(self._call, session, caller))
            return await self._call(session, caller, request)
        except _json.Malformed as error:
            raise dispatch.bad_result(request.name, error) from None

    def _call(self, session: Session, caller: Caller, request: "_Request") -> Awaitable[Any]:
        known, rpc_format = request.known, caller.rpc_format
        destination = rpc_format.request_destination
        call = partial(
            caller.call,
            destination,
            partial(self._message, session, rpc_format, destination.exchange, request),
            self._service,
            f"{self._key}.{request.name}",
            self._monitor,
            _may_resend(rpc_format, known),
            _json.unchecked if known is None else known.signature.result_converter,
        )
        calling = call(request.timeout) if request.parent is None else self._nested(call, request)
        return declared.raising(known.raises, calling) if known and known.raises else calling

    async def _nested(self, call: Callable[..., Awaitable[Any]], request: "_Request") -> Any:
        """From a handler, and so within its deadline."""
        parent, pipeline, now = request.parent, request.pipeline, asyncio.get_running_loop().time
        deadline = min(now() + request.timeout, pipeline.deadline_of(parent))
        route, calling = pipeline.route(parent, self._service, self._key), None
        async with AsyncExitStack() as stack:
            async with at_most(deadline - now()):
                local = await stack.enter_async_context(route)
                calling = call(left, local) if (left := deadline - now()) > 0 else None
            if calling is None:
                raise NotSentTimeout(f"{request.name} was not called: its caller's time is up")
            return await calling

    @overload
    async def cast(self, method: str, /, **arguments: Any) -> None: ...
    @overload
    async def cast(
        self, method: Callable[Concatenate[Context, P], Any], /, *args: P.args, **kwargs: P.kwargs
    ) -> None: ...
    @overload
    async def cast(
        self, method: Callable[P, Any], /, *args: P.args, **kwargs: P.kwargs
    ) -> None: ...

    async def cast(self, method: Target, /, *args: Any, **kwargs: Any) -> None:
        """Have one worker run a method. Returns once the broker has confirmed the request.

        A cast that fails, or cannot be run, goes to the service's dead letters. With the client's
        ``delay`` or ``at``, the broker keeps it until then.
        """
        await self._one_way(method, args, kwargs, everyone=False)

    @overload
    async def broadcast(self, method: str, /, **arguments: Any) -> None: ...
    @overload
    async def broadcast(
        self, method: Callable[Concatenate[Context, P], Any], /, *args: P.args, **kwargs: P.kwargs
    ) -> None: ...
    @overload
    async def broadcast(
        self, method: Callable[P, Any], /, *args: P.args, **kwargs: P.kwargs
    ) -> None: ...

    async def broadcast(self, method: Target, /, *args: Any, **kwargs: Any) -> None:
        """Have every worker that is serving now run a method. With none, nothing happens."""
        if self._server is not None:
            raise ConfigError("a broadcast goes to every worker: use a client without server=")
        if self._due is not None:
            raise ConfigError("a broadcast cannot be delayed: use a client without delay or at")
        await self._one_way(method, args, kwargs, everyone=True)

    async def _one_way(
        self, method: Target, args: tuple[Any, ...], kwargs: dict[str, Any], everyone: bool
    ) -> None:
        session, caller = self._link()
        request = self._request(session, method, args, kwargs)
        send = partial(self._send_one_way, session, caller, everyone)
        if self._sends.middlewares:
            await self._send("broadcast" if everyone else "cast", request, send)
        else:
            await send(request)

    async def _send(
        self, kind: Any, request: "_Request", send: Callable[["_Request"], Awaitable[Any]]
    ) -> Any:
        def as_changed(shown: Send, left: float) -> Awaitable[Any]:
            request.timeout = left
            request.context = wire.context_fields(shown.request_context)
            request.headers = header_table(shown.headers, None)
            return send(request)

        context = _json.decode(_json.dumps(wire.context_of(request.context)), _json.MAX_DEPTH + 1)
        return await self._sends.run(
            Send(kind, self._service, request.name, {}, context), as_changed, self._timeout
        )

    async def _send_one_way(
        self, session: Session, caller: Caller, everyone: bool, request: "_Request"
    ) -> None:
        name, known, arguments = request.name, request.known, request.arguments
        if known is not None:  # no reply will tell the sender that the worker refused them
            try:
                known.signature.bind(
                    _json.decode(_json.encode(arguments, _json.MAX_DEPTH + 1), _json.MAX_DEPTH + 1)
                )
            except _json.Malformed as error:
                raise InvalidMessage(f"{name}: {error}") from None
        rpc_format, id = caller.rpc_format, new_id()
        destination = (
            rpc_format.broadcast_destination(self._service)
            if everyone
            else rpc_format.request_destination
        )
        message = self._message(
            session, rpc_format, destination.exchange, request, {"_unique_id": id}
        )
        message.message_id, message.timestamp = id, int(time.time())
        if everyone:
            message.routing_key = ""
        resend = _may_resend(rpc_format, known)
        sending = self._send_later(session, caller, message, request.timeout) or session.send(
            destination, message, request.timeout, mandatory=not everyone, resend=resend
        )
        operation = "broadcast" if everyone else "cast"
        await hooks.traced(sending, message, operation, session.publishing, f"{self._key}.{name}")

    def _send_later(
        self, session: Session, caller: Caller, cast: Message, timeout: float
    ) -> Awaitable[None] | None:
        """None if it is to go now."""
        if self._due is None:
            return None
        if caller.rpc_format.stock_peers:
            raise ConfigError(
                "a cast cannot be delayed: an oslo.messaging server might run it twice"
            )
        if not (delay := self._due.left(now := session.clock.time())):
            return None
        # The broker may copy it without a mark. By its timestamp, an inbox keeps its record.
        marks = {header.RESENT: True, header.TICKET: str(caller.tickets.issue(now + delay))}
        cast.headers, cast.timestamp = (cast.headers or {}) | marks, int(now + delay)
        return delayed.send(session, cast, self._key, delay, timeout)

    def _request(
        self, session: Session, method: Target, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> "_Request":
        """From a running handler of the same bus, it takes on that one's context."""
        request = _Request(*self._resolve(method, args, kwargs), self._context or {}, self._timeout)
        parent = current.handled.get()
        if parent is not None and parent.pipeline and parent.pipeline.session is session:
            request.parent, request.pipeline = parent, parent.pipeline
            if self._context is None:
                request.context = wire.context_fields(parent.pipeline.request_context_of(parent))
        return request

    def _resolve(
        self, method: Target, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[str, Method | None, dict[str, Any]]:
        if isinstance(method, str):
            if args:
                raise InvalidMessage(
                    f"arguments travel by name, as in call({method!r}, name=value)"
                )
            return method, None, kwargs
        known = describe(method, self._service, self._version, self._namespace)
        signature = known.signature
        try:
            arguments = signature.by_name(args, kwargs) if args else kwargs
        except _json.Malformed as error:
            raise InvalidMessage(f"{known.name}: {error}") from None
        for name, kind in signature.texts:
            if type(value := arguments.get(name)) is not kind:
                _json.check_text(kind, value)
        return (
            known.name,
            known,
            signature.project(arguments) if signature.projectors else arguments,
        )

    def _message(
        self,
        session: Session,
        rpc_format: RpcFormat,
        exchange: str,
        request: "_Request",
        fields: dict[str, Any],
    ) -> Message:
        known = request.known
        if known is not None and known.version is not None:
            fields["version"] = known.version
        if known is not None and known.namespace is not None:
            fields["namespace"] = known.namespace
        if self._fields or request.context:
            fields |= self._fields | request.context
        body = wire.request_body(fields, request.name, request.arguments)
        _json.check_size(body, session.tuning.max_message_size)
        message = rpc_format.message(exchange, self._key, body)
        if request.headers:
            message.headers = request.headers | (message.headers or {})
        return message


class _Request(msgspec.Struct):
    name: str
    known: Method | None
    arguments: dict[str, Any]
    context: dict[str, Any]  # as fields of the message
    timeout: float
    headers: dict[str, Any] | None = None
    parent: Any = None  # the job whose handler makes it
    pipeline: Any = None  # which runs that


def _may_resend(rpc_format: RpcFormat, known: Method | None) -> bool:
    return not rpc_format.stock_peers or (known is not None and known.idempotent)
