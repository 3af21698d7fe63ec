"""Which tables hold the rows of each state. That of messages is there only where it is wanted."""

from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from moorline._database.clock import NOW
from moorline.outbox._tables import HELD, MESSAGES, QUEUED


@dataclass(frozen=True, slots=True, eq=False)
class Rows:
    """Those of one table that are in some state."""

    table: sa.FromClause
    only: sa.ColumnElement[bool] = sa.true()  # noqa: RUF009
    in_one_state: bool = True

    def select(self, *columns: Any) -> sa.Select[Any]:
        return sa.select(*(columns or [self.table.c.id])).where(self.only)

    def first(self, limit: int | None, *columns: Any) -> sa.Select[Any]:
        # They are all in one state, but only so does PostgreSQL see that an index has the order.
        state = [MESSAGES.c.parked] if self.table is MESSAGES and self.in_one_state else []
        return self.select(*columns).order_by(*state, self.table.c.id).limit(limit)


class Layout:
    def __init__(self, has_messages: bool) -> None:
        self.has_messages = has_messages
        held = (HELD, MESSAGES) if has_messages else (HELD,)
        self.queued = [Rows(QUEUED), Rows(MESSAGES, MESSAGES.c.parked.is_(None))][: len(held)]
        self.waiting = [Rows(each, each.c.parked == sa.false()) for each in held]
        self.parked = [Rows(each, each.c.parked == sa.true()) for each in held]
        #: Each queued row's columns, and whether an earlier one of its key waits for a subscriber.
        self.readings = [_reading(each, held) for each in self.queued]


def _reading(rows: Rows, held: tuple[sa.Table, ...]) -> sa.Select[Any]:
    c = rows.table.c
    behind = (
        sa.exists().where(h.c.event_key == c.event_key, h.c.parked == sa.false(), h.c.id < c.id)
        for h in (each.alias() for each in held)
    )
    address = (c.exchange, c.properties, NOW) if rows.table is MESSAGES else ()
    return rows.first(None, *(c[each.name] for each in QUEUED.c), sa.or_(*behind), *address)


EVENTS_ONLY, WITH_MESSAGES = Layout(False), Layout(True)


def layout_of(db: sa.Connection) -> Layout:
    return WITH_MESSAGES if sa.inspect(db).has_table(MESSAGES.name) else EVENTS_ONLY
