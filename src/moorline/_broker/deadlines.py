"""Many deadlines on one timer.

Nearly everything finishes long before its deadline, so adding and removing must be cheap: a timer
for each would cost more than the rest of a call.
"""

import asyncio
import math
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")

# Each firing looks at every item, so firings are at least this far apart.
_RESOLUTION = 0.01


class Deadlines(Generic[T]):
    def __init__(self, expire: Callable[[T], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._expire = expire
        self.items: dict[T, float] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._due = math.inf

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[T]:
        return iter(list(self.items))

    def __contains__(self, item: T) -> bool:
        return item in self.items

    def set(self, item: T, deadline: float) -> None:
        self.items[item] = deadline
        if deadline < self._due - _RESOLUTION:
            self._arm(deadline)

    def remove(self, item: T) -> bool:
        """False if it had been removed already."""
        return self.items.pop(item, None) is not None

    def shorten(self, seconds: float) -> None:
        self.items = {item: deadline - seconds for item, deadline in self.items.items()}
        self._fire()

    def close(self) -> None:
        self._arm(math.inf)

    def _arm(self, due: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._due = due
        self._timer = self._loop.call_at(due, self._fire) if due < math.inf else None

    def _fire(self) -> None:
        now = self._loop.time()
        expired = [item for item, deadline in self.items.items() if deadline <= now]
        later = min((due for due in self.items.values() if due > now), default=math.inf)
        self._arm(max(later, now + _RESOLUTION))
        for item in expired:
            if item in self.items:
                self._expire(item)  # which removes it
