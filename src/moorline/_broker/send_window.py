"""Which of the messages in a relay's or a link's hands may be sent now. No I/O.

A row is sent only when the one before it with the same key has been confirmed. Were both on the
wire, a full queue could reject the first and take the second. This alone keeps the order, however
many relays send at once.

Each rejected event has reached the other subscribers, and will reach them again. So a failure
narrows the window to a single event, and only confirms widen it.
"""

import heapq
from collections import deque
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

MAX_WINDOW = 1024


class Numbered(Protocol):
    id: int
    event_key: str | None


Row = TypeVar("Row", bound=Numbered)


class Line(Generic[Row]):
    def __init__(self) -> None:
        self.flying = 0
        self._window = 1
        self._recovering = False
        self._ready: list[tuple[int, Row]] = []  # a heap
        self._followers: dict[str, deque[Row]] = {}  # for each key that is ready or flying

    def add(self, row: Row) -> None:
        if row.event_key is not None:
            if row.event_key in self._followers:
                self._followers[row.event_key].append(row)
                return
            self._followers[row.event_key] = deque()
        heapq.heappush(self._ready, (row.id, row))

    def take(self) -> Row | None:
        if not self._ready or self.flying >= self._window:
            return None
        self.flying += 1
        return heapq.heappop(self._ready)[1]

    def confirmed(self, row: Row) -> None:
        if not self._recovering:
            self._window = min(MAX_WINDOW, self._window + 1)
        self.parked(row)

    def parked(self, row: Row) -> None:
        """The rest of its key go on without it."""
        self._landed()
        if row.event_key is not None:
            if followers := self._followers[row.event_key]:
                heapq.heappush(self._ready, (followers[0].id, followers.popleft()))
            else:
                del self._followers[row.event_key]

    def failed(self, row: Row) -> None:
        """It will be taken again, alone."""
        self._window, self._recovering = 1, True
        self._landed()
        heapq.heappush(self._ready, (row.id, row))

    def withheld(self, row: Row) -> list[Row]:
        """It leaves the line, and so do the rest of its key, which are returned."""
        self._landed()
        return [] if row.event_key is None else list(self._followers.pop(row.event_key))

    def discard(self, unwanted: Callable[[Row], bool]) -> int:
        """Drop those that are ready, have no key and are unwanted. Returns how many."""
        before = len(self._ready)
        self._ready = sorted(e for e in self._ready if e[1].event_key or not unwanted(e[1]))
        return before - len(self._ready)

    @property
    def recovering(self) -> bool:
        """Some that flew beside a failure have not landed. Their confirms prove nothing."""
        return self._recovering

    def _landed(self) -> None:
        self.flying -= 1
        if not self.flying:
            self._recovering = False
