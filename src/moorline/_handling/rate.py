"""Limits how often a handler starts.

Permits are spaced evenly, but some time passes between a permit and the start: the inbox may be
down, or a suspect running. So a permit also counts against a window, from when it is given until a
second after the handler has really started. Starts that were held up cannot then come in a burst.
"""

import math
from collections import deque

#: Timers are late by a millisecond or more. So much lateness is made up for.
_CATCH_UP = 0.02
#: A thread can lose the GIL between telling of its start and starting.
_MARGIN = 0.01


class RateLimit:
    """No I/O: it is told the time."""

    def __init__(self, rate: float) -> None:
        self._interval, self._most = 1 / rate, math.ceil(rate)
        self._window = self._most / rate + _MARGIN
        self._next = -math.inf
        self._permits = 0  # given, and neither used nor returned
        self._starts: deque[float] = deque()

    def delay(self, now: float) -> float:
        """Until the next permit. Infinite if one must be used or returned first."""
        while self._starts and self._starts[0] + self._window <= now:
            self._starts.popleft()
        due = self._next
        if self._permits + len(self._starts) >= self._most:
            due = max(due, self._starts[0] + self._window) if self._starts else math.inf
        return max(0.0, due - now)

    def acquire(self, now: float) -> None:
        self._permits += 1
        self._next = (self._next if now - self._next <= _CATCH_UP else now) + self._interval

    def release(self, now: float, *, used: bool) -> None:
        self._permits -= 1
        if used:
            self._starts.append(now)
