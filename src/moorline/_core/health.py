"""What ``bus.health()`` returns."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(slots=True)
class Counters:
    """Totals since the bus was opened."""

    reconnects: int = 0
    confirmed: int = 0  # messages that the broker accepted
    resent: int = 0  # messages written again after their confirm was lost
    handled: int = 0  # handler runs, failed ones included
    failed: int = 0  # handler runs that raised
    retried: int = 0
    dead_lettered: int = 0
    expired: int = 0  # requests dropped because their deadline had passed
    duplicates: int = 0  # copies of a message that this worker had, or had finished
    unvouched: int = 0  # requests not run because another worker might have run them
    late_replies: int = 0  # replies that no call was waiting for
    abandoned_replies: int = 0  # replies whose caller never came back


@dataclass(frozen=True, slots=True)
class Health:
    """A snapshot, which is true when nothing is wrong."""

    problems: tuple[str, ...]
    connections: Mapping[str, str | None]  # by role, the node in use
    subscriptions: Mapping[str, bool]  # by queue, whether it is bound and being consumed
    blocked: str | None  # the broker's reason for blocking publishers
    unconfirmed: int  # messages waiting to be written or confirmed
    counters: Counters

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok
