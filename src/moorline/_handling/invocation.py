"""One run of a handler, with all that is made for it."""

import math
from collections.abc import Callable
from typing import Any

from moorline._handling.context import Context
from moorline._handling.scheduler import Job
from moorline._handling.signature import Signature
from moorline._threads.nesting import Bridge
from moorline._transport.interface import Delivery


class Invocation(Job):
    __slots__ = (
        *("__weakref__", "arguments", "bridge", "context", "handler", "has_failed", "is_settled"),
        *(
            "group",
            "is_stuck",
            "limit",
            "on_start",
            "overdue",
            "pipeline",
            "provided",
            "quarantined",
        ),
    )

    arguments: dict[str, Any]
    handler: Signature
    # The rest are set only for a handler that needs them.
    bridge: Bridge
    context: Context
    provided: dict[Callable[..., Any] | None, Any]  # by dependency. None is the transaction.
    has_failed: bool  # in the handler or a dependency, whatever a middleware makes of it
    on_start: Callable[[], None]  # tells a rate limit, from any thread

    def __init__(self, delivery: Delivery) -> None:
        super().__init__(delivery)
        self.limit = math.inf  # when its time is up, on the loop's clock
        self.overdue: TimeoutError | None = None  # once it has run past that
        self.is_stuck = False  # it has gone on for as long again, and holds up others
        self.is_settled = False  # although it is still running
        self.pipeline: Any = None  # while it runs
        self.group: object = None  # what it shares with the rest of its part of a split batch
        self.quarantined = False

    @property
    def subject(self) -> Context:
        return self.context

    @property
    def message_id(self) -> str | None:
        return self.delivery.message.message_id
