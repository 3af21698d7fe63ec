"""All of the outbox's SQL.

A row is deleted once the broker has confirmed it, and the relay always reads from the lowest id.
So a transaction that commits late is not passed over, and whoever can see a row can see every row
that was committed before it was added.
"""

import operator
import weakref
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache, reduce
from itertools import chain
from typing import Any

import msgspec
import sqlalchemy as sa

from moorline._broker.outgoing import Destination
from moorline._database.clock import NOW, from_now
from moorline._database.schema import as_list, delete_rows, insert_new, is_in
from moorline.outbox._intake import Intake
from moorline.outbox._layout import Layout, Rows, layout_of
from moorline.outbox._status import Parked, State, Status
from moorline.outbox._tables import HELD, MESSAGES, QUEUED, RELAY, SCHEMA

CHANNEL = "moorline_outbox"
#: The keys of the advisory lock that a relay holds while it sleeps: see ``Listener``.
SLEEP_LOCK = f"{int.from_bytes(b'moor')}, CAST(CAST('moorline_outbox' AS regclass) AS integer)"
#: Ends the name of a relay that reads the table of messages, and takes that lock.
NEW_RELAY_SUFFIX = ":2"

_MOVE_BATCH = 500
_FLOWING = State.FLOWING, State.UNROUTABLE
_DOWN = State.BROKER_DOWN, State.DATABASE_DOWN
_RELAY_NOW = sa.select(RELAY, NOW.label("now"))
_INSERT = sa.insert(QUEUED)
_INSERT_AND_NOTIFY = _INSERT.returning(QUEUED.c.id, sa.func.pg_notify(CHANNEL, ""))
_INSERT_MESSAGE = sa.insert(MESSAGES)
_DELETE_PLACEHOLDER = sa.delete(QUEUED).where(QUEUED.c.id == sa.bindparam("row"))
_PLACEHOLDER = {"message_id": "", "name": "", "body": b"", "require_subscriber": False}

# A relay of 0.1.0 sleeps without the lock. A serializable transaction does not look for one, since
# reading the lease could make it fail.
_NOTIFY_IF_ASLEEP: sa.ColumnElement[Any] = sa.literal_column(f"""CASE WHEN
    current_setting('transaction_isolation') = 'serializable'
    OR NOT pg_try_advisory_xact_lock_shared({SLEEP_LOCK})
    OR (SELECT bool_or(lease_until > 0 AND relay !~ '{NEW_RELAY_SUFFIX}$') FROM {RELAY.name})
    THEN pg_notify('{CHANNEL}', '') END""")
_INSERT_AND_WAKE = _INSERT.returning(QUEUED.c.id, _NOTIFY_IF_ASLEEP)
# As every role that can add, since the answer is kept and a transaction may SET ROLE.
_MAY_READ_LEASE = sa.text(f"""
    SELECT bool_and(has_table_privilege(oid, '{RELAY.name}', 'SELECT')) FROM pg_roles
    WHERE pg_has_role(session_user, oid, 'MEMBER')
        AND has_any_column_privilege(oid, '{QUEUED.name}', 'INSERT')
        AND has_any_column_privilege(oid, '{QUEUED.name}', 'SELECT')
""")
_inserts: weakref.WeakKeyDictionary[sa.Pool, sa.Executable] = weakref.WeakKeyDictionary()


class Row(msgspec.Struct, eq=False, gc=False):
    """It is in no cycle. Tracked by the collector, thousands would set off full collections."""

    id: int
    message_id: str
    name: str
    event_key: str | None
    headers: bytes | None
    body: bytes
    require_subscriber: bool
    created_at: int
    behind: bool = False  # an earlier row of its key waits for a subscriber
    exchange: str | None = None  # only a row of the table of messages has these three
    properties: bytes | None = None
    read_at: int = 0  # by the database's clock
    tried: bool = False
    received: float = 0.0  # by the loop's clock
    level: Destination | None = None  # of the delay, if it was last sent there


@dataclass(frozen=True, slots=True)
class Report:
    """What a relay tells the others, and whoever asks for the status."""

    relay: str
    state: State
    lease: float
    error: tuple[str, float] | None  # with how many seconds ago


def add(db: sa.Connection, values: dict[str, Any]) -> None:
    notifies = db.dialect.name == "postgresql"
    insert = _notifying_insert(db) if notifies else _INSERT
    if "exchange" not in values:
        db.execute(insert, values)
        return
    drawn = db.execute(insert, _PLACEHOLDER)
    id = drawn.scalar_one() if notifies else drawn.lastrowid
    db.execute(_DELETE_PLACEHOLDER, {"row": id})
    db.execute(_INSERT_MESSAGE, values | {"id": id})


def _notifying_insert(db: sa.Connection) -> sa.Executable:
    """A login that may only add events cannot tell which relay there is, so it always notifies."""
    if (insert := _inserts.get(db.engine.pool)) is None:
        insert = _INSERT_AND_WAKE if db.scalar(_MAY_READ_LEASE) else _INSERT_AND_NOTIFY
        _inserts[db.engine.pool] = insert
    return insert


def prepare(db: sa.Connection) -> None:
    SCHEMA.stamp(db)
    _create_lease(db)


def _create_lease(db: sa.Connection) -> None:
    if db.scalar(sa.select(RELAY.c.id)) is None:
        insert_new(db, RELAY, id=1, lease_until=0, state=State.NO_RELAY.value, flowed_at=NOW)


def choose(db: sa.Connection, layout: Layout, intake: Intake, past_busy: bool = False) -> bool:
    """Offer it the first new rows, or the first of keys that are not busy. True if more follow."""
    dialect, limit = db.dialect.name, intake.rows_to_offer
    values = {
        "most": limit,
        "held": as_list(dialect, intake.held),
        "busy": as_list(dialect, intake.busy_keys if past_busy else []),
    }
    heads = _merged(db, _heads(dialect, layout), values)[:limit]
    intake.offer(heads)
    return len(heads) == limit


@cache
def _heads(dialect: str, layout: Layout) -> sa.Executable:
    def first(rows: Rows) -> sa.Select[Any]:
        c = rows.table.c
        query = rows.first(None, c.id, c.event_key, sa.func.length(c.body))
        is_free = c.event_key.is_(None) | ~is_in(dialect, c.event_key, "busy")
        most = sa.bindparam("most", type_=sa.Integer)
        return query.where(is_free, ~is_in(dialect, c.id, "held")).limit(most)

    return _together(list(map(first, layout.queued)))


def fetch(db: sa.Connection, layout: Layout, ids: Collection[int]) -> list[Row]:
    if not ids:
        return []
    # A row that has appeared in the range since could have a predecessor below it.
    found: list[Row] = []
    first, last = min(ids), max(ids)
    for reading in layout.readings:
        id = reading.selected_columns.id
        among = id.between(first, last) if last - first < 2 * len(ids) else id.in_(ids)
        rows = _rows_of(db.execute(reading.where(among)))
        found += [Row(*row) for row in rows if row[0] in ids]
    return sorted(found, key=operator.attrgetter("id"))


def _together(queries: Sequence[sa.Select[Any]]) -> sa.Executable:
    """In one statement, or a row could be seen without its predecessor."""
    if len(queries) == 1:
        return queries[0]
    return sa.union_all(*(each.subquery().select() for each in queries))


def _merged(db: sa.Connection, query: sa.Executable, values: Any = None) -> Sequence[Any]:
    """By their first column."""
    return sorted(_rows_of(db.execute(query, values)), key=operator.itemgetter(0))


def _rows_of(result: sa.Result[Any]) -> Iterator[tuple[Any, ...]]:
    """A few at a time, since thousands of SQLAlchemy's rows would set off full collections."""
    return map(tuple, chain.from_iterable(result.partitions(200)))


def delete(db: sa.Connection, rows: Sequence[Row], held_too: bool) -> None:
    """After a restore or a failover, an id alone could stand for an event that was never sent."""
    events = [row for row in rows if row.exchange is None]
    messages = [row for row in rows if row.exchange is not None]
    for table, own in ((QUEUED, events), (HELD, events if held_too else []), (MESSAGES, messages)):
        delete_rows(db, table, id=[r.id for r in own], message_id=[r.message_id for r in own])


def waiting_differs(db: sa.Connection, layout: Layout, probes: Collection[int]) -> bool:
    """Whether rows wait that no probe stands for, or a probe's own row has been purged."""
    if probes:
        probed = [Rows(each.table, each.table.c.id.in_(probes)) for each in layout.waiting]
        return _count(db, probed) < len(probes)
    return bool(_count(db, layout.waiting, 1))


def hold(db: sa.Connection, row: Row, parked: bool, reason: str) -> None:
    table = QUEUED if row.exchange is None else MESSAGES
    same = table.c.id == row.id, table.c.message_id == row.message_id
    if table is MESSAGES:
        db.execute(sa.update(MESSAGES).where(*same).values(parked=parked, reason=reason))
    elif db.execute(sa.delete(QUEUED).where(*same)).rowcount:
        values = {column.name: getattr(row, column.name) for column in QUEUED.c}
        insert_new(db, HELD, **values, parked=parked, reason=reason)


def release_waiting(db: sa.Connection) -> bool:
    """Put back the first of the rows that wait for a subscriber. True if there may be more."""
    return len(take_held(db, Choice(parked=False), put_back=True)) == _MOVE_BATCH


@dataclass(frozen=True, slots=True)
class Choice:
    """Of held rows. What is None may be anything."""

    rows: Collection[int] | None = None
    name: str | None = None
    parked: bool | None = None

    def within(self, table: sa.FromClause, after: int) -> Rows:
        c = table.c
        conditions = [
            c.parked.is_not(None) if self.parked is None else c.parked == self.parked,
            *([] if self.rows is None else [c.id.in_(self.rows)]),
            *([] if self.name is None else [c.name == self.name]),
        ]
        return Rows(table, sa.and_(c.id > after, *conditions), self.parked is not None)


def take_held(db: sa.Connection, choice: Choice, put_back: bool, after: int = 0) -> list[int]:
    """One batch of them."""
    chosen = {each.table: choice.within(each.table, after) for each in layout_of(db).parked}
    found = {t: db.scalars(r.first(_MOVE_BATCH).with_for_update()).all() for t, r in chosen.items()}
    taken = sorted(chain(*found.values()))[:_MOVE_BATCH]
    events, messages = (
        [id for id in found.get(t, ()) if id <= taken[-1]] for t in (HELD, MESSAGES)
    )
    if events and put_back:
        columns = [HELD.c[column.name] for column in QUEUED.c]
        source = sa.select(*columns).where(HELD.c.id.in_(events))
        db.execute(sa.insert(QUEUED).from_select(list(QUEUED.c), source))
    delete_rows(db, HELD, id=events)
    if messages and put_back:
        release = sa.update(MESSAGES).where(MESSAGES.c.id == sa.bindparam("row"))
        db.execute(release.values(parked=None, reason=None), [{"row": id} for id in messages])
    else:
        delete_rows(db, MESSAGES, id=messages)
    return taken


def lead(db: sa.Connection, layout: Layout, report: Report) -> bool:
    """Take or renew the lease. A relay that can work takes it from one that cannot."""
    c = RELAY.c
    free = (c.relay == report.relay) | (c.lease_until < NOW)
    if report.state not in _DOWN:
        free |= c.state.in_([state.value for state in _DOWN])
        if layout.has_messages and _count(db, [Rows(MESSAGES)], 1):
            free |= ~c.relay.endswith(NEW_RELAY_SUFFIX)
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
    layout = layout_of(db)
    backlog = _count(db, layout.queued + layout.waiting, count_up_to)
    return *_flow(db, layout, db.execute(_RELAY_NOW).first()), backlog


def status(db: sa.Connection) -> Status:
    layout, relay = layout_of(db), db.execute(_RELAY_NOW).first()
    state, stalled_for = _flow(db, layout, relay)
    counts = map(_counting, (layout.queued, layout.waiting, layout.parked))
    # In one statement, so that the figures agree with each other.
    now, queued, waiting, parked, *born = db.execute(
        sa.select(NOW, *counts, *_births(layout.queued + layout.waiting))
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
    def listing(rows: Rows) -> sa.Select[Any]:
        c = rows.table.c
        size = sa.func.length(c.body)
        return rows.first(
            limit, c.id, c.message_id, c.name, c.event_key, size, c.created_at, c.reason
        )

    layout = layout_of(db)
    found = _merged(db, _together(list(map(listing, layout.parked if parked else layout.waiting))))
    return [
        Parked(row, id, name, key, size, _time(at), why)
        for row, id, name, key, size, at, why in found[:limit]
    ]


def _flow(db: sa.Connection, layout: Layout, relay: Any) -> tuple[State, float]:
    if relay is None:  # made by a migration tool, and no relay has run
        now, *born = db.execute(sa.select(NOW, *_births(layout.queued))).one()
        return State.NO_RELAY, max(0, now - min(filter(None, born), default=now)) / 1000
    state = State(relay.state) if relay.lease_until >= relay.now else State.NO_RELAY
    return state, 0.0 if state in _FLOWING else max(0, relay.now - relay.flowed_at) / 1000


def _births(parts: Sequence[Rows]) -> list[sa.ScalarSelect[Any]]:
    return [each.first(1, each.table.c.created_at).scalar_subquery() for each in parts]


def _count(db: sa.Connection, parts: Sequence[Rows], limit: int | None = None) -> int:
    """``limit`` is for each part."""
    return db.scalar(sa.select(_counting(parts, limit))) or 0


def _counting(parts: Sequence[Rows], limit: int | None = None) -> sa.ColumnElement[int]:
    each = (
        sa.select(sa.func.count()).select_from(p.select().limit(limit).subquery()) for p in parts
    )
    total: sa.ColumnElement[int] = reduce(operator.add, (query.scalar_subquery() for query in each))
    return total


def _time(milliseconds: int) -> datetime:
    return datetime.fromtimestamp(milliseconds / 1000, UTC)
