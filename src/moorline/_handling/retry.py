"""When a failed event is tried again."""

from dataclasses import dataclass

from moorline._core.numbers import seconds, whole_number
from moorline._errors import ConfigError


@dataclass(frozen=True, slots=True, kw_only=True)
class Retry:
    """``attempts`` counts the first run too. Delays grow by ``factor``, up to ``max_delay``."""

    attempts: int = 5
    delay: float = 1.0
    factor: float = 4.0
    max_delay: float = 3600.0

    def __post_init__(self) -> None:
        whole_number("attempts", self.attempts, 1_000_000)
        seconds("delay", self.delay)
        seconds("max_delay", self.max_delay)
        if not isinstance(self.factor, int | float) or not 1 <= self.factor <= 1000:
            raise ConfigError(f"factor must be from 1 to 1000, not {self.factor!r}")

    @property
    def delays(self) -> set[float]:
        """All that it can give."""
        found: set[float] = set()
        for attempt in range(1, self.attempts if self.factor > 1 else min(2, self.attempts)):
            found.add(wait := self.delay_after(attempt) or 0)
            if wait >= self.max_delay:
                break
        return found

    def delay_after(self, attempt: int) -> float | None:
        """Seconds from the failure of ``attempt`` to the next, or None if that was the last."""
        if attempt >= self.attempts:
            return None
        try:
            wait = self.delay * float(self.factor) ** (attempt - 1)
        except OverflowError:
            return self.max_delay
        # Each distinct delay is a queue on the broker, so growing delays keep two digits.
        return min(self.max_delay, wait if wait == self.delay else float(f"{wait:.2g}"))
