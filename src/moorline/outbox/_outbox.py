"""The application's side of the outbox."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar, Unpack, overload

import sqlalchemy as sa

from moorline._core.numbers import whole_number
from moorline._core.settings import DEFAULT_MESSAGE_SIZE
from moorline._database import poolers, sqlite
from moorline._database.engines import Database, Target, check_transactional
from moorline._database.identity import Identity
from moorline._errors import ConfigError, DatabaseError, Suspended
from moorline._events.sending import StoredOptions
from moorline._events.wire import EventOptions
from moorline.outbox import _rows, _store
from moorline.outbox._layout import layout_of
from moorline.outbox._status import Parked, Status, Suspend
from moorline.outbox._tables import MESSAGES, MESSAGES_SCHEMA, SCHEMA

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession
    from sqlalchemy.orm import Session

T = TypeVar("T")

# How long an answer to "is it suspended?" is reused.
_SUSPENSION_CACHE = 0.25


class Outbox:
    """Safe across threads and ``fork()``. A relay must run for its events to be published.

    It connects at once and creates its tables if they are missing. With ``create=False`` it does
    neither, and checks the tables at first use.
    """

    def __init__(
        self,
        database: Target,
        *,
        create: bool = True,
        suspend: Suspend | None = None,
        max_message_size: int = DEFAULT_MESSAGE_SIZE,
    ) -> None:
        if not isinstance(suspend, Suspend | None):
            raise ConfigError(
                "suspend takes a moorline.outbox.Suspend, as in Suspend(backlog=10_000)"
            )
        self._max_size = whole_number("max_message_size", max_message_size, 2**29)
        self._database = Database(database)
        self._identity = Identity(self._database)
        self._suspend = suspend
        self._suspension: tuple[float, str | None] = -math.inf, None
        self._checked, self._has_messages = create, False
        if create:
            SCHEMA.create(self._database)
            with suppress(DatabaseError):  # whoever needs that table is told
                MESSAGES_SCHEMA.create(self._database)
            self._database.run(_store.prepare)
            self.close()  # a server that forks next hands no connection down

    def __repr__(self) -> str:
        return f"Outbox({str(self._database)!r})"

    @overload
    def add(
        self,
        name: str,
        payload: object = None,
        *,
        connection: "sa.Connection | Session | None" = None,
        **options: Unpack[EventOptions],
    ) -> str: ...

    @overload
    def add(
        self,
        name: str,
        payload: object = None,
        *,
        connection: "AsyncConnection | AsyncSession",
        **options: Unpack[EventOptions],
    ) -> Awaitable[str]: ...

    def add(
        self,
        name: str,
        payload: object = None,
        *,
        connection: Any = None,
        **options: Unpack[EventOptions],
    ) -> str | Awaitable[str]:
        """Store an event, and return its id.

        With ``connection``, it is part of that transaction, and is published if and only if that
        commits. With an async one, await the result. Without, it is committed before this returns.
        A ``delay`` counts from now by the database's clock, which also tells when it is ``at``.
        """
        return self._keep(_rows.of_event(name, payload, options, self._max_size), connection)

    @overload
    def send(
        self,
        payload: object,
        *,
        connection: "sa.Connection | Session | None" = None,
        **options: Unpack[StoredOptions],
    ) -> str: ...

    @overload
    def send(
        self,
        payload: object,
        *,
        connection: "AsyncConnection | AsyncSession",
        **options: Unpack[StoredOptions],
    ) -> Awaitable[str]: ...

    def send(
        self, payload: object, *, connection: Any = None, **options: Unpack[StoredOptions]
    ) -> str | Awaitable[str]:
        """As ``add``, for a message that ``bus.send()`` would send to a queue or an exchange."""
        return self._keep(_rows.of_message(payload, options, self._max_size), connection)

    def suspended(self) -> str | None:
        """Why ``add()`` would refuse an event now, or None. Always None without ``suspend``."""
        return self._suspended(lambda: self._run(self._reason))

    def status(self) -> Status:
        return self._run(_store.status)

    def parked(self, limit: int = 100, *, waiting: bool = False) -> list[Parked]:
        """The parked rows or, with ``waiting``, those that wait for a subscriber."""
        return self._run(_store.held, not waiting, limit)

    def retry(self, rows: Iterable[int] | None = None) -> list[int]:
        """Queue parked rows again, by default all. Returns those that were found."""
        return self._take_held(_store.Choice(_numbers(rows), parked=True), put_back=True)

    def purge(self, rows: Iterable[int] | None = None, *, name: str | None = None) -> list[int]:
        """Delete parked or waiting rows for good, by number or name. By default, the parked."""
        chosen = _store.Choice(
            _numbers(rows), name, True if rows is None and name is None else None
        )
        return self._take_held(chosen, put_back=False)

    def close(self) -> None:
        """Close idle connections, unless the engine is the application's."""
        self._database.close()

    def _keep(self, values: dict[str, Any], connection: Any) -> str | Awaitable[str]:
        if hasattr(connection, "registry"):  # a scoped session
            connection = connection()
        if hasattr(connection, "run_sync"):
            return self._add_async(connection, values)
        if connection is not None:
            return self._join(connection, values)
        _refuse(self.suspended())
        return self._run(self._insert, values)

    def _insert(self, db: sa.Connection, values: dict[str, Any]) -> str:
        if "exchange" in values and not self._has_messages:
            if not layout_of(db).has_messages:
                raise ConfigError(
                    f"send(), codec= and delays need the table {MESSAGES.name}. Create it with a "
                    "migration, or open the outbox once with create=True and a login that may"
                )
            MESSAGES_SCHEMA.check(db)
            self._has_messages = True
        _store.add(db, values)
        return str(values["message_id"])

    def _add_async(self, joined: Any, values: dict[str, Any]) -> Awaitable[str]:
        """A commit that comes before the ``await`` fails, since it would lose the event."""

        def refuse(_: object) -> None:
            raise ConfigError("outbox.add() with an async connection or session was not awaited")

        async def add() -> str:
            sa.event.remove(target, moment, refuse)
            if self._suspension_is_old():
                await asyncio.to_thread(self.suspended)
            _refuse(self._suspension[1])
            id: str = await joined.run_sync(lambda db: self._insert(self._connection(db), values))
            return id

        is_session = hasattr(joined, "sync_session")
        target, moment = (
            (joined.sync_session, "before_commit")
            if is_session
            else (joined.sync_connection, "commit")
        )
        sa.event.listen(target, moment, refuse)
        return add()

    def _join(self, joined: Any, values: dict[str, Any]) -> str:
        db = self._connection(joined)
        if self._database.is_ours:
            _refuse(self.suspended())
        else:  # the application's pool may have no other connection
            _refuse(self._suspended(lambda: self._reason_within(db)))
        return self._insert(db, values)

    def _connection(self, joined: Any) -> sa.Connection:
        if isinstance(joined, sa.Connection):
            db = joined
            if not db.in_transaction():
                db.begin()
        elif hasattr(joined, "get_bind"):
            joined.flush()  # takes the caller's row locks first, so that ids follow commits
            try:
                db = joined.connection()
            except sa.exc.UnboundExecutionError:
                raise ConfigError(
                    "the session has several binds: pass session.connection(bind_arguments=...)"
                ) from None
        else:
            raise ConfigError(
                f"connection takes a SQLAlchemy connection or session, not {type(joined).__name__}"
            )
        check_transactional(db)
        poolers.adapt(db)
        self._identity.check(db)
        self._check(db)
        sqlite.keep_savepoints_from_committing(db)
        return db

    def _run(self, statement: Callable[..., T], *arguments: object) -> T:
        if not self._checked:
            self._database.run(self._check)
        answer: T = self._database.run(statement, *arguments)
        return answer

    def _check(self, db: sa.Connection) -> None:
        if not self._checked:
            SCHEMA.check(db)
            self._checked = True

    def _suspension_is_old(self) -> bool:
        return self._suspend is not None and time.monotonic() >= self._suspension[0]

    def _suspended(self, look: Callable[[], str | None]) -> str | None:
        if self._suspension_is_old():
            # Others use the last answer meanwhile.
            self._suspension = time.monotonic() + _SUSPENSION_CACHE, self._suspension[1]
            reason = look()
            self._suspension = time.monotonic() + _SUSPENSION_CACHE, reason
        return self._suspension[1]

    def _reason(self, db: sa.Connection) -> str | None:
        assert self._suspend is not None
        limit = 0 if self._suspend.backlog is None else self._suspend.backlog + 1
        return self._suspend.reason(*_store.flow(db, limit))

    def _reason_within(self, db: sa.Connection) -> str | None:
        """A transaction may see an old lease, and its own events, so a suspension is checked."""
        _store.lock_for_writing(db)
        if (reason := self._reason(db)) is not None and self._suspension[1] is None:
            with suppress(DatabaseError):
                return self._database.run_outside_pool(self._reason)
        return reason

    def _take_held(self, chosen: _store.Choice, put_back: bool) -> list[int]:
        taken = [0]
        while batch := self._run(_store.take_held, chosen, put_back, taken[-1]):
            taken += batch
        return taken[1:]


def _refuse(suspension: str | None) -> None:
    if suspension is not None:
        raise Suspended(f"the outbox is suspended: {suspension}")


def _numbers(rows: Iterable[int] | None) -> set[int] | None:
    if rows is None:
        return None
    return {
        whole_number("a row", row, 2**63 - 1) for row in ([rows] if isinstance(rows, int) else rows)
    }
