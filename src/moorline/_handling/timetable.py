"""What ``every`` and ``cron`` define: a handler, and the times of its ticks. No I/O.

Times are in UTC throughout, since those of one zone compare by what its clocks show.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Protocol
from zoneinfo import ZoneInfo

from moorline._core.numbers import seconds
from moorline._errors import ConfigError
from moorline._handling.signature import Signature

_EPOCH = datetime.fromtimestamp(0, UTC)
_SHORTEST = 0.1  # each tick takes the broker several writes to disk


class Timetable(Protocol):
    zone: tzinfo
    #: As it was defined, for other workers and for people.
    rule: dict[str, float | str]

    def after(self, moment: datetime) -> datetime:
        """The first tick that is later."""


@dataclass(frozen=True, slots=True)
class Schedule:
    name: str
    signature: Signature
    timetable: Timetable
    timeout: float | None


class Interval:
    """Counted from 1970, so that every worker has the same ticks whenever it started."""

    def __init__(self, period: float) -> None:
        if callable(period):
            raise ConfigError("every() needs a number of seconds, as in @service.every(60)")
        if seconds("every()'s interval", period) < _SHORTEST:
            raise ConfigError(f"every() takes {_SHORTEST} seconds or more, not {period!r}")
        self.zone: tzinfo = UTC
        self.rule: dict[str, float | str] = {"every": period}
        self._period = timedelta(seconds=period)

    def after(self, moment: datetime) -> datetime:
        return moment + (self._period - (moment - _EPOCH) % self._period)


class Cron:
    def __init__(self, expression: str, zone: str | ZoneInfo) -> None:
        try:
            from cronsim import CronSim, CronSimError
        except ImportError:
            raise ConfigError("cron() needs cronsim: install moorline[cron]") from None
        # With a sixth field, cronsim would skip or repeat a time of day when the clocks change.
        if not isinstance(expression, str) or len(expression.split()) != 5:
            raise ConfigError(
                "cron() needs five fields, for minute, hour, day, month and weekday, as in "
                f'@service.cron("0 3 * * *"), and not {expression!r}. For seconds, use every()'
            )
        self.zone: tzinfo = _zone(zone)
        self.rule: dict[str, float | str] = {"cron": " ".join(expression.split()), "tz": str(zone)}
        self._expression, self._ticks = expression, CronSim
        try:
            self.after(datetime.now(UTC))
        except CronSimError as error:
            raise ConfigError(f"{expression!r} is no cron expression: {error}") from None
        except StopIteration:
            raise ConfigError(f"the cron expression {expression!r} matches no date") from None

    def after(self, moment: datetime) -> datetime:
        """In the second pass of a repeated hour, cronsim begins with the ticks of the first."""
        ticks: Iterator[datetime] = self._ticks(self._expression, moment.astimezone(self.zone))
        return next(tick for each in ticks if (tick := each.astimezone(UTC)) > moment)


def _zone(zone: str | ZoneInfo) -> ZoneInfo:
    try:
        return zone if isinstance(zone, ZoneInfo) else ZoneInfo(zone)
    except (KeyError, OSError, TypeError, ValueError):
        raise ConfigError(f'tz takes a time zone such as "Europe/Paris", not {zone!r}') from None
