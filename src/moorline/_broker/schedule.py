"""When the reconciler next checks one queue, and how. No I/O."""

from collections import deque
from enum import Enum, auto

from moorline._broker.timings import BURST, Timings


class Check(Enum):
    DECLARE = auto()  # all of it, which a consumer that resumed after a loss did not wait for
    REBUILD = auto()  # the bindings, which a dead node's clean-up may have left listed but dead
    ROUTINE = auto()  # bind again, and ask after the queue if it is quiet


class Schedule:
    def __init__(self, timings: Timings) -> None:
        self.failures = 0
        self._timings = timings
        self._planned: deque[tuple[float, Check]] = deque()  # each after a pause. Then routine.
        self._waited = self._quiet = self._spacing = 0.0
        self._burst = 0

    @property
    def is_quiet(self) -> bool:
        return self._quiet >= min(self._timings.check_after_burst, self._waited)

    @property
    def due(self) -> Check | None:
        times = self._timings
        early = self._burst >= BURST and self.is_quiet and self._spacing <= 0
        routine = min(times.check_after_burst, times.check_period) if early else times.check_period
        pause, check = self._planned[0] if self._planned else (routine, Check.ROUTINE)
        if self.failures:
            pause = min(times.check_spacing, times.tick * 2 ** min(self.failures - 1, 16))
        return check if self._waited >= pause else None

    def reattached(self, *, declared: bool, transient: bool) -> None:
        self._planned = deque([] if declared else [(0.0, Check.DECLARE)])
        self._planned += [(pause, Check.REBUILD) for pause in self._timings.rebuilds if transient]
        self._waited, self.failures = 0.0, 0

    def tick(self, deliveries: int) -> None:
        tick = self._timings.tick
        self._waited += tick
        self._quiet = 0.0 if deliveries else self._quiet + tick
        self._spacing = max(0.0, self._spacing - tick)
        self._burst += deliveries

    def succeeded(self) -> None:
        if self._planned:
            self._planned.popleft()
        else:
            self._spacing += self._timings.check_spacing * (2 if self.is_quiet else 1)
        self._waited, self._burst, self.failures = 0.0, 0, 0

    def failed(self) -> None:
        self._waited, self.failures = 0.0, self.failures + 1
