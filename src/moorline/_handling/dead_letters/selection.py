"""Which dead letters are meant, and what became of them. No I/O."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple, TypeVar

from moorline._errors import ConfigError, MoorlineError

Row = TypeVar("Row", bound=Sequence[Any])

#: A letter's id and time, and how many older letters share both. A later one has another key.
Key = tuple[str, float | None, int]

_AGE = re.compile(r"([0-9]{1,5}) ?([smhd])")
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}
_MOST_WORDS = 20


@dataclass(frozen=True, slots=True)
class Filter:
    """A letter must match all that is given. One with no time matches no bound on that."""

    ids: Sequence[str] | None = None
    group: str | None = None
    handler: str | None = None
    search: str = ""  # words, each of which is somewhere in the letter, in any case
    since: datetime | None = None
    until: datetime | None = None

    def __post_init__(self) -> None:
        if len(self.search.split()) > _MOST_WORDS:
            raise ConfigError(f"a search takes at most {_MOST_WORDS} words")


class Group(NamedTuple):
    id: str
    handler: str
    error: str  # with # for each id or number
    letters: int
    may_have_run: int
    first: datetime | None
    last: datetime | None


class Summary(NamedTuple):
    id: str
    message_id: str
    name: str
    handler: str
    error: str  # shortened
    may_have_run: bool
    time: datetime | None


@dataclass(frozen=True, slots=True)
class Selection:
    """Exactly the letters that matched when they were counted."""

    keys: frozenset[Key]
    may_have_run: int

    @property
    def warning(self) -> str | None:
        """For whoever is about to replay them."""
        if not self.may_have_run:
            return None
        casts, them = ("cast", "it") if self.may_have_run == 1 else ("casts", "them")
        return (
            f"{self.may_have_run:,} {casts} may already have run, on a worker that was lost: "
            f"a replay would run {them} again"
        )


@dataclass(slots=True)
class Result:
    """Of a replay or a purge."""

    done: list[Key]
    missing: int = 0  # of a selection: they had left the queue before
    no_queue: int = 0  # they stay, since there is no queue to send them to
    errors: list[MoorlineError] = field(default_factory=list)  # one for each other that stays

    @property
    def ids(self) -> tuple[str, ...]:
        return tuple(id for id, *_ in self.done)

    def check(self) -> None:
        if self.errors:
            raise self.errors[0]


def keys_of(rows: Iterable[Row]) -> Iterator[tuple[Key, Row]]:
    """For rows in the order of arrival, each of which starts with a letter's id and time."""
    older: Counter[tuple[str, float | None]] = Counter()
    for row in rows:
        yield (row[0], row[1], older[row[0], row[1]]), row
        older[row[0], row[1]] += 1


def parse_time(text: str | None, now: datetime) -> datetime | None:
    """An age such as 2h, or a date or time, which is in UTC unless it has an offset."""
    if not text:
        return None
    if age := _AGE.fullmatch(text):
        return now - timedelta(**{_UNITS[age[2]]: int(age[1])})
    with suppress(ValueError):
        time = datetime.fromisoformat(text)
        return time if time.tzinfo else time.replace(tzinfo=UTC)
    raise ConfigError(
        f"expected an age such as 2h, or a time such as 2030-01-31T09:00, not {text!r}"
    )
