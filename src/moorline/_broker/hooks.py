"""Where ``moorline.telemetry`` plugs in. While a hook is None, it costs one look per message."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol, TypeVar

from moorline._transport.interface import Message

T = TypeVar("T")


class Tracer(Protocol):
    def sending(
        self, message: Message, operation: str, method: str | None = None
    ) -> AbstractContextManager[object]:
        """A span whose context is put into the message's headers."""

    def passing_on(self, message: Message) -> Callable[[BaseException | None], None]:
        """Begin a span in the message's own trace, and return what ends it."""

    def processing(self, message: Message, queue: str, name: str) -> AbstractContextManager[object]:
        """A span in the message's own trace, that is current meanwhile."""

    def failed(self, error: BaseException) -> None:
        """The current span's handler raised."""


tracer: Tracer | None = None

#: Told of each run of a handler: its name, the seconds that it took, and whether it raised.
meter: Callable[[str, float, bool], None] | None = None


async def traced(
    sending: Awaitable[T], message: Message, operation: str, method: str | None = None
) -> T:
    """``sending`` must not have begun, since the message is given its context first."""
    with nullcontext() if tracer is None else tracer.sending(message, operation, method):
        return await sending
