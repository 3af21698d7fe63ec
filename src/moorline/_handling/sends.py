"""Middleware around what a bus sends."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from msgspec.structs import replace

from moorline._core.user_headers import header_table
from moorline._handling import middleware
from moorline._handling.middleware import Middleware
from moorline._threads.nesting import Bridge, Step
from moorline._threads.pool import ThreadPool
from moorline._transport.interface import Message

T = TypeVar("T")


@dataclass(slots=True)
class Send:
    """What a bus's middleware is shown. It may change ``headers`` and ``request_context``."""

    kind: Literal["call", "cast", "broadcast", "publish", "send"]
    to: str  # the service, the queue or the exchange
    name: str  # of the method or the event, or else the routing key
    headers: dict[str, Any] = field(repr=False)
    #: Only requests carry one.
    request_context: dict[str, Any] = field(default_factory=dict, repr=False)


@dataclass(slots=True)
class _Sending:
    subject: Send
    send: Callable[[Send], Awaitable[Any]]
    bridge: Bridge


class SendChain:
    def __init__(self, middlewares: list[Middleware]) -> None:
        self.middlewares = middlewares
        self._threads: ThreadPool | None = None

    async def run(self, subject: Send, send: Callable[[Send], Awaitable[T]]) -> T:
        self._threads = self._threads or ThreadPool("sends")
        last: Step[_Sending] = Step(lambda call: call.send(call.subject), True)
        chain = middleware.around(last, self.middlewares, is_send=True).called_from(True)
        result: T = await chain(_Sending(subject, send, Bridge(self._threads, lambda: True)))
        return result

    async def run_on(
        self, message: Message, subject: Send, send: Callable[[Message], Awaitable[object]]
    ) -> None:
        """For a message that has been made with the subject's headers, beside its own."""
        own = {k: v for k, v in (message.headers or {}).items() if k not in subject.headers}

        def as_changed(shown: Send) -> Awaitable[object]:
            headers = (header_table(shown.headers, None) or {}) | own
            return send(replace(message, headers=headers or None))

        await self.run(subject, as_changed)

    def close(self) -> None:
        if self._threads is not None:
            self._threads.close()
