"""When a sender wants its message to arrive. No I/O."""

import time
from dataclasses import dataclass
from datetime import datetime
from typing import TypedDict

from moorline._errors import ConfigError

LONGEST = 366 * 24 * 3600  # so that the same day next year is always within it


class DueOptions(TypedDict, total=False):
    """docs/delays.md describes both."""

    delay: float | None
    at: datetime | None


@dataclass(frozen=True, slots=True)
class Due:
    delay: float = 0.0
    at: float | None = None  # seconds since 1970

    def left(self, now: float, sent: float | None = None) -> float:
        """0 if the time has come. A delay counts from ``sent``, which is now by default."""
        waited = 0.0 if sent is None else now - sent
        return max(0.0, self.delay - waited if self.at is None else self.at - now)


def due_of(delay: float | None, at: datetime | None, now: float | None = None) -> Due | None:
    """Checks what the user gave. None if that was nothing."""
    if at is None:
        if delay is None:
            return None
        is_number = isinstance(delay, int | float) and not isinstance(delay, bool)
        if not (is_number and 0 <= delay <= LONGEST):
            raise ConfigError(
                f"delay must be a number of seconds from 0 to 366 days, not {delay!r}"
            )
        return Due(float(delay))
    if delay is not None:
        raise ConfigError("give delay or at, not both")
    if not isinstance(at, datetime) or at.utcoffset() is None:
        raise ConfigError(f"at must be a datetime with a time zone, not {at!r}")
    due = Due(at=at.timestamp())
    if due.left(time.time() if now is None else now) > LONGEST:
        raise ConfigError(f"at must be no more than 366 days from now, not {at}")
    return due
