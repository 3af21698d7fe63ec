"""What a handler can know about the message that it is handling."""

import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from moorline._app.bus import Bus


@dataclass(frozen=True, slots=True, kw_only=True)
class Context:
    """A handler gets one by annotating any parameter with this class."""

    id: str | None  # the same on every copy of a message; None if its publisher set none
    kind: Literal["call", "cast", "broadcast", "event"] = "event"
    name: str  # of the event or the method
    bus: "Bus" = field(repr=False)
    headers: dict[str, Any] = field(default_factory=dict, repr=False)
    request_context: dict[str, Any] = field(default_factory=dict, repr=False)  # may hold tokens
    properties: dict[str, Any] = field(default_factory=dict, repr=False)  # from a foreign queue
    key: str | None = None
    attempt: int = 1  # counts an event's failures, not its redeliveries
    redelivered: bool = False  # this attempt may have been started before
    deadline: float | None = None  # the caller's or the time limit, as time.monotonic() counts

    @property
    def time_left(self) -> float | None:
        """Seconds until the caller stops waiting or the time limit ends, or None with neither."""
        return None if self.deadline is None else max(0.0, self.deadline - time.monotonic())
