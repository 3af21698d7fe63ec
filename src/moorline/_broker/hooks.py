"""Where ``moorline.telemetry`` plugs in. While a hook is None, it costs one look per message."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol, TypeVar

from moorline._broker.connector import Connector
from moorline._broker.queue_spec import QueueSpec
from moorline._transport.interface import Delivery, Message

T = TypeVar("T")


class Tracer(Protocol):
    """Records each operation on a message, as a span, in OpenTelemetry's metrics, or both."""

    def sending(
        self,
        message: Message,
        operation: str,
        via: Connector | None = None,
        method: str | None = None,
    ) -> AbstractContextManager[object]:
        """An operation whose context is put into the message's headers, unless they have one."""

    def passing_on(
        self, message: Message, via: Connector
    ) -> Callable[[BaseException | None], None]:
        """Begin an operation in the message's own trace, and return what ends it."""

    def received(self, delivery: Delivery, source: QueueSpec, via: Connector | None) -> None:
        """Give it a ``trace``. If it came ``via`` a broker, see how it is settled too."""

    def failed(self, error: BaseException) -> None:
        """The handler of the message that is being processed raised."""


tracer: Tracer | None = None

#: Told of each run of a handler: its name, the seconds that it took, and whether it raised.
meter: Callable[[str, float, bool], None] | None = None


async def traced(
    sending: Awaitable[T],
    message: Message,
    operation: str,
    via: Connector,
    method: str | None = None,
) -> T:
    """``sending`` must not have begun, since the message is given its context first."""
    with nullcontext() if tracer is None else tracer.sending(message, operation, via, method):
        return await sending
