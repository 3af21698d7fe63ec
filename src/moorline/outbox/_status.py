"""What can be seen of an outbox, and when that suspends it. No I/O."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum

from moorline._core.numbers import seconds, whole_number


class State(StrEnum):
    FLOWING = "flowing"
    FLOW_STOPPED = "flow-stopped"  # a queue is full, or the broker blocks or refuses us
    BROKER_DOWN = "broker-down"
    UNROUTABLE = "unroutable"  # some events wait for a subscriber, and the rest flow
    NO_RELAY = "no-relay"
    STANDBY = "standby"  # of one relay only: another is at work
    DATABASE_DOWN = "database-down"  # of one relay only


@dataclass(frozen=True, slots=True)
class Status:
    state: State
    stalled_for: float  # seconds since events last flowed
    relay: str | None  # the one at work
    backlog: int  # without the parked
    oldest_age: float | None  # seconds
    waiting: int  # of the backlog, those that wait for a subscriber
    parked: int
    last_error: str | None
    last_error_at: datetime | None


@dataclass(frozen=True, slots=True)
class Parked:
    row: int
    id: str
    name: str
    key: str | None
    size: int
    created_at: datetime
    reason: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Suspend:
    """Refuse events ``after`` seconds without flow, or above ``backlog``. None turns either off."""

    after: float | None = 10.0
    backlog: int | None = None

    def __post_init__(self) -> None:
        if self.after is not None:
            seconds("after", self.after)
        if self.backlog is not None:
            whole_number("backlog", self.backlog, 10**9)

    def reason(self, state: State, stalled_for: float, backlog: int) -> str | None:
        if self.after is not None and stalled_for > self.after:
            return f"events have not flowed for {stalled_for:.0f} s: {state}"
        if self.backlog is not None and backlog > self.backlog:
            return f"more than {self.backlog} events are waiting"
        return None
