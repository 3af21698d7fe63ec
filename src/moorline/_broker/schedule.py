"""When the reconciler next checks one queue, and how. No I/O."""

from collections import deque
from enum import Enum, auto

from moorline._broker.timings import BURST, Timings


class Check(Enum):
    DECLARE = auto()  # all of it, which a consumer that resumed after a loss did not wait for
    REBUILD = auto()  # the bindings, which a dead node's clean-up may have left listed but dead
    ROUTINE = auto()  # bind again, and inspect the queue if it is quiet


class Schedule:
    def __init__(self, timings: Timings, now: float) -> None:
        self.failures = self._burst = 0
        self.is_quiet = True
        self._timings = timings
        self._planned: deque[tuple[float, Check]] = deque()  # each after a pause. Then routine.
        self._checked_at = self._delivered_at = self._affordable_at = now

    def start(self, now: float, *, declare: bool, rebuild: bool) -> None:
        self._planned = deque([(0.0, Check.DECLARE)] if declare else [])
        self._planned += [(pause, Check.REBUILD) for pause in self._timings.rebuilds if rebuild]
        self._checked_at, self.failures = now, 0

    def due(self, now: float, deliveries: int, stretch: float = 1.0) -> Check | None:
        times = self._timings
        if deliveries:
            self._delivered_at, self._burst = now, self._burst + deliveries
        self.is_quiet = now >= self._delivered_at + min(times.check_after_burst, times.check_period)
        early = self._burst >= BURST and self.is_quiet and now >= self._affordable_at
        routine = 0.0 if early else times.check_period
        pause, check = self._planned[0] if self._planned else (routine, Check.ROUTINE)
        if self.failures:
            pause = min(times.check_spacing, times.tick * 2 ** min(self.failures - 1, 16))
        return check if now >= self._checked_at + pause * stretch else None

    def succeeded(self, now: float) -> None:
        if self._planned:
            self._planned.popleft()
        else:  # it took one operation for each binding, and one more if the queue was inspected
            cost = self._timings.check_spacing * (1 + self.is_quiet)
            self._affordable_at = max(self._affordable_at, now) + cost
        self._checked_at, self._burst, self.failures = now, 0, 0

    def failed(self, now: float) -> None:
        self._checked_at, self.failures = now, self.failures + 1
