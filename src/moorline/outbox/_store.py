"""All of the outbox's SQL.

A row is deleted once the broker has confirmed it, and the relay always reads from the lowest id.
So a transaction that commits late is not passed over, and whoever can see a row can see every row
that was committed before it was added.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa

from moorline._database.clock import NOW, from_now
from moorline._database.schema import delete_rows, insert_new
from moorline.outbox._status import Parked, State, Status
from moorline.outbox._tables import HELD, QUEUED, RELAY, SCHEMA

CHANNEL = "moorline_outbox"

_MOVE_BATCH = 500
_FLOWING = State.FLOWING, State.UNROUTABLE
_DOWN = State.BROKER_DOWN, State.DATABASE_DOWN
_RELAY_NOW = sa.select(RELAY, NOW.label("now"))
_INSERT = sa.insert(QUEUED)
_INSERT_AND_NOTIFY = _INSERT.returning(sa.func.pg_notify(CHANNEL, ""))
_HEAD = sa.select(QUEUED.c.id, sa.func.length(QUEUED.c.body)).order_by(QUEUED.c.id)
_WAITING = ~HELD.c.parked
_BEHIND_A_WAITING_ROW = sa.exists().where(
    HELD.c.event_key == QUEUED.c.event_key, HELD.c.id < QUEUED.c.id, _WAITING
)
_ROWS = sa.select(QUEUED, _BEHIND_A_WAITING_ROW).order_by(QUEUED.c.id)


@dataclass(eq=False, slots=True)
class Row:
    id: int
    message_id: str
    name: str
    event_key: str | None
    headers: bytes | None
    body: bytes
    require_subscriber: bool
    created_at: int
    behind: bool = False  # an earlier row of its key waits for a subscriber
    tried: bool = False


@dataclass(frozen=True, slots=True)
class Report:
    """What a relay tells the others, and whoever asks for the status."""

    relay: str
    state: State
    lease: float
    error: tuple[str, float] | None  # with how many seconds ago


def add(db: sa.Connection, values: dict[str, Any]) -> None:
    db.execute(_INSERT_AND_NOTIFY if db.dialect.name == "postgresql" else _INSERT, values)


def prepare(db: sa.Connection) -> None:
    SCHEMA.stamp(db)
    _create_lease(db)


def _create_lease(db: sa.Connection) -> None:
    if db.scalar(sa.select(RELAY.c.id)) is None:
        insert_new(db, RELAY, id=1, lease_until=0, state=State.NO_RELAY.value, flowed_at=NOW)


def fetch(db: sa.Connection, in_hand: Collection[int], count: int, size: int) -> list[Row]:
    """The first rows that are not in hand: up to ``count``, and one past ``size`` bytes."""
    chosen: list[int] = []
    for id, length in db.execute(_HEAD.limit(len(in_hand) + count)).all():
        if id not in in_hand and len(chosen) < count and size > 0:
            chosen.append(id)
            size -= length
    if not chosen:
        return []
    # A row that has appeared in the range since could have a predecessor below it.
    rows, wanted = db.execute(_ROWS.where(QUEUED.c.id.between(chosen[0], chosen[-1]))), set(chosen)
    return [Row(*row) for row in rows.all() if row[0] in wanted]


def delete(db: sa.Connection, rows: Sequence[Row], held_too: bool) -> None:
    """After a restore or a failover, an id alone could stand for an event that was never sent."""
    ids, message_ids = [row.id for row in rows], [row.message_id for row in rows]
    for table in (QUEUED, HELD) if held_too else (QUEUED,):
        delete_rows(db, table, id=ids, message_id=message_ids)


def waiting_differs(db: sa.Connection, probes: Collection[int]) -> bool:
    """Whether rows wait that no probe stands for, or a probe's own row has been purged."""
    if probes:
        return _count(db, HELD, HELD.c.id.in_(probes)) < len(probes)
    return bool(_count(db, HELD, _WAITING, limit=1))


def hold(db: sa.Connection, row: Row, parked: bool, reason: str) -> None:
    same = QUEUED.c.id == row.id, QUEUED.c.message_id == row.message_id
    if db.execute(sa.delete(QUEUED).where(*same)).rowcount:
        values = {column.name: getattr(row, column.name) for column in QUEUED.c}
        insert_new(db, HELD, **values, parked=parked, reason=reason)


def release_waiting(db: sa.Connection) -> bool:
    """Put back the first of the rows that wait for a subscriber. True if there may be more."""
    return len(take_held(db, _WAITING, put_back=True)) == _MOVE_BATCH


def choose(
    rows: Collection[int] | None, name: str | None, parked_only: bool
) -> sa.ColumnElement[bool]:
    chosen = HELD.c.parked if parked_only else sa.true()
    return sa.and_(
        chosen,
        *([] if rows is None else [HELD.c.id.in_(rows)]),
        *([] if name is None else [HELD.c.name == name]),
    )


def take_held(
    db: sa.Connection, chosen: sa.ColumnElement[bool], put_back: bool, after: int = 0
) -> list[int]:
    """One batch of them."""
    query = (
        sa.select(HELD.c.id).where(chosen, HELD.c.id > after).order_by(HELD.c.id).limit(_MOVE_BATCH)
    )
    ids = list(db.scalars(query.with_for_update()))
    if ids and put_back:
        columns = [HELD.c[column.name] for column in QUEUED.c]
        source = sa.select(*columns).where(HELD.c.id.in_(ids))
        db.execute(sa.insert(QUEUED).from_select(list(QUEUED.c), source))
    delete_rows(db, HELD, id=ids)
    return ids


def lead(db: sa.Connection, report: Report) -> bool:
    """Take or renew the lease. A relay that can work takes it from one that cannot."""
    c = RELAY.c
    free = (c.relay == report.relay) | (c.lease_until < NOW)
    if report.state not in _DOWN:
        free |= c.state.in_([state.value for state in _DOWN])
    values: dict[str, Any] = {"relay": report.relay, "lease_until": from_now(report.lease)}
    if report.state is not State.STANDBY:  # one that is taking over does not know the state yet
        values["state"] = report.state.value
    if report.state in _FLOWING:
        values["flowed_at"] = NOW
    if report.error is not None:
        values["last_error"], values["last_error_at"] = report.error[0], from_now(-report.error[1])
    if db.execute(sa.update(RELAY).where(free).values(values)).rowcount:
        return True
    _create_lease(db)  # if the tables have been emptied, every relay would stand by for good
    return False


def resign(db: sa.Connection, relay: str) -> None:
    db.execute(sa.update(RELAY).where(RELAY.c.relay == relay).values(lease_until=0))


def lock_for_writing(db: sa.Connection) -> None:
    """SQLite refuses to write in a transaction that has read, if another has written since."""
    if db.dialect.name == "sqlite":
        db.execute(sa.delete(QUEUED).where(sa.false()))


def flow(db: sa.Connection, count_up_to: int) -> tuple[State, float, int]:
    """The state, the seconds since it was flowing, and the backlog as far as it was counted."""
    backlog = _count(db, QUEUED, limit=count_up_to) + _count(db, HELD, _WAITING, limit=count_up_to)
    return *_flow(db, db.execute(_RELAY_NOW).first()), backlog


def status(db: sa.Connection) -> Status:
    relay = db.execute(_RELAY_NOW).first()
    state, stalled_for = _flow(db, relay)
    firsts = (
        sa.select(table.c.created_at).where(*only).order_by(table.c.id).limit(1)
        for table, *only in ((QUEUED,), (HELD, _WAITING))
    )
    counts = _counting(QUEUED), _counting(HELD, _WAITING), _counting(HELD, HELD.c.parked)
    # In one statement, so that the figures agree with each other.
    now, queued, waiting, parked, *born = db.execute(
        sa.select(NOW, *(each.scalar_subquery() for each in (*counts, *firsts)))
    ).one()
    oldest = min(filter(None, born), default=None)
    return Status(
        state,
        stalled_for,
        relay.relay if relay and state is not State.NO_RELAY else None,
        queued + waiting,
        None if oldest is None else max(0, now - oldest) / 1000,
        waiting,
        parked,
        relay.last_error if relay else None,
        _time(relay.last_error_at) if relay and relay.last_error_at else None,
    )


def held(db: sa.Connection, parked: bool, limit: int) -> list[Parked]:
    c = HELD.c
    columns = (
        c.id,
        c.message_id,
        c.name,
        c.event_key,
        sa.func.length(c.body),
        c.created_at,
        c.reason,
    )
    rows = db.execute(sa.select(*columns).where(c.parked == parked).order_by(c.id).limit(limit))
    return [
        Parked(row, id, name, key, size, _time(at), why)
        for row, id, name, key, size, at, why in rows
    ]


def _flow(db: sa.Connection, relay: Any) -> tuple[State, float]:
    if relay is None:  # made by a migration tool, and no relay has run
        age = db.scalar(sa.select(NOW - QUEUED.c.created_at).order_by(QUEUED.c.id).limit(1))
        return State.NO_RELAY, max(0, age or 0) / 1000
    state = State(relay.state) if relay.lease_until >= relay.now else State.NO_RELAY
    return state, 0.0 if state in _FLOWING else max(0, relay.now - relay.flowed_at) / 1000


def _count(
    db: sa.Connection, table: sa.Table, *only: sa.ColumnElement[bool], limit: int | None = None
) -> int:
    return db.scalar(_counting(table, *only, limit=limit)) or 0


def _counting(
    table: sa.Table, *only: sa.ColumnElement[bool], limit: int | None = None
) -> sa.Select[int]:
    rows = sa.select(table.c.id).where(*only).limit(limit).subquery()
    return sa.select(sa.func.count()).select_from(rows)


def _time(milliseconds: int) -> datetime:
    return datetime.fromtimestamp(milliseconds / 1000, UTC)
