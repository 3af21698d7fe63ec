"""Middleware around what a bus sends."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from msgspec.structs import replace

from moorline._core.user_headers import header_table
from moorline._errors import (
    ConfigError,
    MoorlineError,
    NotSent,
    NotSentTimeout,
    OutcomeUnknown,
    OutcomeUnknownTimeout,
)
from moorline._handling import middleware
from moorline._handling.middleware import Middleware
from moorline._threads.nesting import Bridge, Step
from moorline._threads.pool import ThreadPool
from moorline._transport.interface import Message

_TO_RETURN = 0.1  # for the error of a send whose time is up, which says more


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
    send: Callable[[Send, float], Awaitable[Any]]  # with the seconds that are left
    deadline: float
    bridge: Bridge
    may_be_sent: bool = False
    failure: Exception | None = None  # of the last try

    async def once(self) -> Any:
        if self.may_be_sent:
            raise ConfigError("call_next() can be called again only if nothing was sent")
        if (left := self.deadline - asyncio.get_running_loop().time()) <= 0:
            raise self.overdue()
        self.may_be_sent, self.failure = True, None
        try:
            return await self.send(self.subject, left)
        except Exception as error:
            self.may_be_sent, self.failure = not isinstance(error, NotSent), error
            raise

    def overdue(self) -> MoorlineError:
        kind = OutcomeUnknownTimeout if self.may_be_sent else NotSentTimeout
        return kind(f"the time for {self.subject.name} ran out in the bus's middleware")


class SendChain:
    def __init__(self, middlewares: list[Middleware]) -> None:
        self.middlewares = middlewares
        self._threads: ThreadPool | None = None

    async def run(
        self, subject: Send, send: Callable[[Send, float], Awaitable[Any]], timeout: float
    ) -> Any:
        """Whatever they do, it ends in time, ``NotSent`` is true, and so is a confirm."""
        self._threads = self._threads or ThreadPool("sends")
        last: Step[_Sending] = Step(_Sending.once, True)
        chain = middleware.around(last, self.middlewares, may_repeat=True).called_from(True)
        deadline = asyncio.get_running_loop().time() + timeout
        sending = _Sending(subject, send, deadline, Bridge(self._threads, lambda: True))
        try:
            async with asyncio.timeout_at(deadline + _TO_RETURN) as limit:
                result = await chain(sending)
        except NotSent as error:
            if sending.may_be_sent:
                raise OutcomeUnknown(f"after {subject.name} was sent: {error}") from error
            raise
        except TimeoutError:
            if limit.expired():
                raise sending.overdue() from None
            raise
        if subject.kind != "call" and (sending.failure or not sending.may_be_sent):
            raise sending.failure or NotSent(
                f"a middleware has kept {subject.name} from being sent"
            )
        return result

    async def run_on(
        self,
        message: Message,
        subject: Send,
        send: Callable[[Message], Awaitable[object]],
        timeout: float,
    ) -> None:
        """For a message that has been made with the subject's headers, beside its own."""
        own = {k: v for k, v in (message.headers or {}).items() if k not in subject.headers}

        def as_changed(shown: Send, left: float) -> Awaitable[object]:
            headers = (header_table(shown.headers, None) or {}) | own
            return send(replace(message, headers=headers or None))

        await self.run(subject, as_changed, timeout)

    def close(self) -> None:
        if self._threads is not None:
            self._threads.close()
