"""Which tick is to run, and what time it is. No I/O."""

from datetime import datetime, timedelta

from moorline._handling.timetable import Timetable

#: After a gap of no more than this, every tick still runs. A hung node makes one of 75 s.
CATCH_UP = timedelta(minutes=2)


def due(timetable: Timetable, through: datetime, now: datetime, overran: bool) -> datetime | None:
    """Those up to ``through`` are done with. ``overran`` if the last run outlasted its interval."""
    tick = timetable.after(through)
    if tick > now:
        return None
    return _latest(timetable, tick, now) if overran or now - tick > CATCH_UP else tick


def clock_offset(previous: float, before: float, stamp: float, after: float) -> float:
    """What to add to this host's clock, which was read before and after the broker's.

    A stamp is in whole seconds, so it proves only that the offset is within certain bounds.
    """
    least, most = stamp - after, stamp + 1 - before
    return 0.0 if least <= 0 <= most else min(max(previous, least), most)


def _latest(timetable: Timetable, first: datetime, now: datetime) -> datetime:
    """By bisection: a year's gap may hold millions."""
    latest, end = first, now  # none is later than end, up to now
    while timetable.after(latest) <= now:
        middle = latest + (end - latest) / 2
        if (tick := timetable.after(middle)) <= now:
            latest = tick
        else:
            end = middle
    return latest
