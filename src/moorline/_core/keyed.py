"""One item at a time for each key, in order of arrival. No I/O."""

from collections import deque
from collections.abc import Hashable
from typing import TypeVar

T = TypeVar("T")


class KeyQueues(dict[Hashable, deque[T]]):
    """For each key that has an item under way, those that wait behind it."""

    def enter(self, key: Hashable, item: T) -> bool:
        """Whether it may go ahead now. If not, it is kept."""
        if key in self:
            self[key].append(item)
            return False
        self[key] = deque()
        return True

    def leave(self, key: Hashable) -> T | None:
        """The key's next item, which may go ahead now."""
        if self[key]:
            return self[key].popleft()
        del self[key]
        return None
