"""Which of the messages in a relay's or a link's hands may be sent now. No I/O.

A row is sent only when the one before it with the same key has been confirmed. Were both on the
wire, a full queue could reject the first and take the second. This alone keeps the order, however
many relays send at once.

Each rejected event has reached the other subscribers, and will reach them again. So a failure
narrows the window to a single event, and only confirms widen it.
"""

import heapq
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from moorline._core.keyed import KeyQueues

MAX_WINDOW = 1024


class Numbered(Protocol):
    id: int
    event_key: str | None
    tried: bool  # an earlier send may have reached a queue


Row = TypeVar("Row", bound=Numbered)


class SendWindow(Generic[Row]):
    def __init__(self) -> None:
        self.in_flight = 0
        self._size = 1
        self._recovering = False
        self._ready: list[tuple[int, Row]] = []  # a heap
        self._followers: KeyQueues[Row] = KeyQueues()

    def add(self, row: Row) -> None:
        if row.event_key is None or self._followers.enter(row.event_key, row):
            heapq.heappush(self._ready, (row.id, row))

    def take(self) -> Row | None:
        if not self._ready or self.in_flight >= self._size:
            return None
        self.in_flight += 1
        return heapq.heappop(self._ready)[1]

    def confirmed(self, row: Row) -> None:
        if not self._recovering:
            self._size = min(MAX_WINDOW, self._size + 1)
        self.parked(row)

    def parked(self, row: Row) -> None:
        """The rest of its key go on without it."""
        self._concluded()
        if row.event_key is not None and (following := self._followers.leave(row.event_key)):
            heapq.heappush(self._ready, (following.id, following))

    def failed(self, row: Row) -> None:
        """It will be taken again, alone."""
        self._size, self._recovering = 1, True
        self._concluded()
        heapq.heappush(self._ready, (row.id, row))

    def withheld(self, row: Row) -> list[Row]:
        """It leaves the window, and so do the rest of its key, which are returned."""
        self._concluded()
        return [] if row.event_key is None else list(self._followers.pop(row.event_key))

    def discard(self, unwanted: Callable[[Row], bool]) -> int:
        """Drop those that are ready, have no key and are unwanted. Returns how many."""
        before = len(self._ready)
        self._ready = sorted(e for e in self._ready if e[1].event_key or not unwanted(e[1]))
        return before - len(self._ready)

    @property
    def recovering(self) -> bool:
        """Some that were sent beside a failure have no outcome yet. Their confirms mean little."""
        return self._recovering

    def _concluded(self) -> None:
        self.in_flight -= 1
        if not self.in_flight:
            self._recovering = False
