"""Which rows a relay takes in hand. No I/O.

The rows of one key go one round trip at a time, so a key with a backlog would fill the relay's
hands and leave the others waiting. Each key has a share of them instead, and is *busy* once it has
used that up.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

BATCH = 500  # the smallest that is asked for
MAX_IN_HAND = 10 * BATCH
MAX_BYTES_IN_HAND = 16 * 1024 * 1024

_SHARED = 3 * BATCH  # rows. The rest of the room is for a fast flow, which has many keys or none.
_SMALLEST_SHARE = 8
_SHARE_IN_SEARCH = 32  # or a few keys with backlogs would end each search before it was past them

Head = tuple[int, str | None, int]  # a row's id, key and size


class Intake:
    """For one reading: up to ``batch`` rows, and one past the limit in bytes."""

    def __init__(self, in_hand: Sequence[Head], batch: int) -> None:
        self.chosen: set[int] = set()
        self.held = {id for id, _, _ in in_hand}  # and those chosen
        self._size = sum(size for _, _, size in in_hand)
        self._loads: defaultdict[str, float] = defaultdict(float)  # in rows, or their like in bytes
        self._most = min(len(in_hand) + batch, MAX_IN_HAND)
        self._largest_share = MAX_IN_HAND
        for _, key, size in in_hand:
            if key is not None:
                self._loads[key] += _load_of(size)

    @property
    def has_room(self) -> bool:
        return len(self.held) < self._most and self._size < MAX_BYTES_IN_HAND

    @property
    def rows_to_offer(self) -> int:
        return self._most - len(self.held)

    @property
    def busy_keys(self) -> list[str]:
        share = self._share
        return [key for key, load in self._loads.items() if load >= share]

    def begin_search(self) -> None:
        """For the rows that lie behind those of busy keys."""
        self._most = min(len(self.held) + _SHARED, MAX_IN_HAND)
        self._largest_share = _SHARE_IN_SEARCH

    def offer(self, heads: Iterable[Head]) -> None:
        """In the order of their ids. Shares only shrink, so no row passes another of its key."""
        for id, key, size in heads:
            if id in self.held:
                continue
            if not self.has_room:
                return
            if key is not None:
                load = self._loads[key]
                if load >= _SMALLEST_SHARE and load >= self._share:
                    continue
                self._loads[key] = load + _load_of(size)
            self.chosen.add(id)
            self.held.add(id)
            self._size += size

    @property
    def _share(self) -> float:
        """It leaves room for as many keys again."""
        fair = _SHARED / (2 * len(self._loads) + 2)
        return max(_SMALLEST_SHARE, min(fair, self._largest_share))


def _load_of(size: int) -> float:
    load = size * _SHARED / MAX_BYTES_IN_HAND
    return load if load > 1 else 1
