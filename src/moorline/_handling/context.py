"""What a handler can know about the message that it is handling."""

import time
from datetime import datetime
from typing import TYPE_CHECKING, Any, Literal

import msgspec

if TYPE_CHECKING:
    from moorline._app.bus import Bus


class Context(msgspec.Struct, frozen=True, kw_only=True):
    """A handler gets one by annotating any parameter with this class."""

    id: str | None  # the same on every copy of a message; None if its publisher set none
    kind: Literal["call", "cast", "broadcast", "event", "tick"] = "event"
    name: str  # of the event, the method or the schedule
    bus: "Bus"
    headers: dict[str, Any] = msgspec.field(default_factory=dict)
    request_context: dict[str, Any] = msgspec.field(default_factory=dict)
    properties: dict[str, Any] = msgspec.field(default_factory=dict)  # from a foreign queue
    key: str | None = None
    attempt: int = 1  # counts an event's failures, not its redeliveries
    redelivered: bool = False  # this attempt may have been started before
    deadline: float | None = None  # the caller's or the time limit, as time.monotonic() counts
    tick: datetime | None = None  # when a schedule's run was due, in the schedule's zone
    batch: "tuple[Context, ...]" = ()  # for a batch: that of each event, in the list's order

    def __repr__(self) -> str:
        """Without the headers and the request context, which may hold tokens."""
        shown = "id", "kind", "name", "key", "attempt", "redelivered", "deadline"
        return f"Context({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"

    @property
    def time_left(self) -> float | None:
        """Seconds until the caller stops waiting or the time limit ends, or None with neither."""
        return None if self.deadline is None else max(0.0, self.deadline - time.monotonic())
