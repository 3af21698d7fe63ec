"""When ticks fall, and which of them is to run."""

import subprocess
import sys
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

import moorline
from moorline._handling.timetable import Cron, Interval
from moorline._schedules.due import clock_offset, due

PARIS = "Europe/Paris"


def ticks(timetable, start, count):
    found = [datetime.fromisoformat(start).astimezone(UTC)]
    for _ in range(count):
        found.append(timetable.after(found[-1]))
    return [f"{each.astimezone(timetable.zone):%d %H:%M%z}"[:-2] for each in found[1:]]


@pytest.mark.parametrize(
    ("expression", "start", "expected"),
    [
        ("30 2 * * *", "2027-03-27T00:00+01", ["27 02:30+01", "28 03:00+02", "29 02:30+02"]),
        ("0,30 2,3 * * *", "2027-03-28T00:00+01", ["28 03:00+02", "28 03:30+02", "29 02:00+02"]),
        ("30 * * * *", "2027-03-28T01:00+01", ["28 01:30+01", "28 03:30+02"]),
        ("30 2 * * *", "2027-10-30T00:00+02", ["30 02:30+02", "31 02:30+02", "01 02:30+01"]),
        ("30 2 * * *", "2027-10-31T02:10+01", ["01 02:30+01"]),
        ("30 * * * *", "2027-10-31T02:00+02", ["31 02:30+02", "31 02:30+01", "31 03:30+01"]),
    ],
)
def test_a_time_of_day_comes_once_when_the_clocks_change(expression, start, expected):
    assert ticks(Cron(expression, PARIS), start, len(expected)) == expected


timetables = st.sampled_from([7.3, 60, 5400]).map(Interval) | st.builds(
    Cron,
    st.sampled_from(["30 2 * * *", "*/20 * * * *", "0,30 0-3 * * *", "0 */2 * * SUN"]),
    st.sampled_from([PARIS, "America/Havana", "Australia/Lord_Howe", "UTC"]),
)
near_a_change = st.builds(
    lambda day, seconds: datetime(2027, *day, tzinfo=UTC) + timedelta(seconds=seconds),
    st.sampled_from([(3, 13), (3, 27), (4, 3), (10, 2), (10, 30), (11, 6)]),
    st.integers(0, 2 * 86400),
)


@given(timetables, near_a_change, st.integers(0, 30_000), st.booleans())
def test_the_next_tick_is_due_after_a_short_gap_and_the_latest_after_a_long(
    timetable, through, gap, overran
):
    now, passed = through + timedelta(seconds=gap), [through]
    while (tick := timetable.after(passed[-1])) <= now:
        assert tick > passed[-1]
        passed.append(tick)
    if not (passed := passed[1:]):
        assert due(timetable, through, now, overran) is None
    else:
        skips = overran or now - passed[0] > timedelta(minutes=2)
        assert due(timetable, through, now, overran) == passed[-1 if skips else 0]


@given(st.integers(-600_000, 600_000), st.integers(0, 999), st.integers(0, 200))
def test_a_wrong_clock_is_corrected_to_a_second_and_a_right_one_is_left(ahead, phase, trip):
    ahead, true, trip = ahead / 1000, 1000 + phase / 1000, trip / 1000
    offset = clock_offset(17, true + ahead - trip, true // 1, true + ahead + trip)
    assert abs(ahead + offset) <= 1.001 + trip
    assert ahead or not offset


def job(): ...


@pytest.mark.parametrize(
    ("define", "error"),
    [
        (lambda s: s.every(0), "above 0"),
        (lambda s: s.every(0.01), "0.1 seconds or more"),
        (lambda s: s.every("60"), "number of seconds"),
        (lambda s: s.every(job), r"as in @service.every\(60\)"),
        (lambda s: s.every(1, timeout=-1), "timeout"),
        (lambda s: s.every(1, name="a.b")(job), "has a dot"),
        (lambda s: s.every(2)(s.every(1)(job)), "already has a schedule 'job'"),
        (lambda s: s.cron(job), "five fields"),
        (lambda s: s.cron("@daily"), "five fields"),
        (lambda s: s.cron("0 0 3 * * *"), "five fields"),
        (lambda s: s.cron("0 24 * * *"), "Bad hour"),
        (lambda s: s.cron("0 0 30 2 *"), "Bad day-of-month"),
        (lambda s: s.cron("0 0 */31 2 MON#5"), "matches no date"),
        *(
            (lambda s, tz=tz: s.cron("0 3 * * *", tz=tz), "tz takes a time zone")
            for tz in ("Europe/Pari", "Europe", "", "../x", None, 1)
        ),
    ],
)
def test_a_bad_schedule_is_refused_where_it_is_defined(define, error):
    with pytest.raises(moorline.ConfigError, match=error):
        define(moorline.Service("s"))


def test_a_zone_may_be_an_object():
    assert Cron("0  3 * * *", ZoneInfo(PARIS)).rule == {"cron": "0 3 * * *", "tz": PARIS}


def test_cron_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cronsim", None)
    with pytest.raises(moorline.ConfigError, match=r"moorline\[cron\]"):
        moorline.Service("s").cron("* * * * *")


def test_nothing_is_imported_until_it_is_used():
    script = """
import moorline, sys
assert not [name for name in sys.modules if "_schedules" in name or "timetable" in name]
moorline.Service("s").every(1)
assert "cronsim" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
