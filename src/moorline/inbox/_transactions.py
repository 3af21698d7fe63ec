"""Runs a handler inside the transaction that records its message as done.

Nobody sees that record before the commit. So where the outcome of a success is known, as an event's
is, the claim is written as the finished record, and nothing is left to write after the handler.
"""

import inspect
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa

from moorline._database import poolers
from moorline._database.engines import Database
from moorline._errors import ConfigError, DatabaseError
from moorline._handling.once import NotRun, Work
from moorline._handling.runner import NotStarted
from moorline.inbox import _store

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncEngine


class Transaction:
    """Either way of running raises ``NotStarted`` if the handler was not reached."""

    def __init__(
        self,
        database: Database,
        work: Work,
        claim: _store.Claim,
        on_start: Callable[[], object] | None,
    ) -> None:
        self._on_start = on_start
        self._database = database
        self._work = work
        self._claim = claim
        self._started = False
        self._began = 0.0
        self._is_ahead = False  # it wrote the record ahead, and has not come to its own commit
        #: It ended so. If that record is there, the handler has committed it through the driver.
        self.ended_ahead = False

    def run(self) -> bytes | None:
        with self._until_started(), self._database.engine.begin() as db:
            self._begin(db)
            with _no_commit(db):
                result = self._call_plain(db)
            return self._end(db, result)

    async def run_async(self, engine: "AsyncEngine") -> bytes | None:
        with self._until_started():
            async with engine.begin() as db:
                await db.run_sync(self._begin)
                with _no_commit(db.sync_connection):
                    result = await self._work.call(db)
                return await db.run_sync(self._end, result)

    def _begin(self, db: sa.Connection) -> None:
        poolers.adapt(db)
        if (found := self._take(db)) is not None:
            raise NotStarted(found)
        if not self._work.spec.wanted():  # the claim took long, or this process was paused
            raise NotStarted(NotRun.BUSY)
        self._checkpoint(db, "SAVEPOINT")
        self._started = True
        if self._on_start is not None:
            self._on_start()

    def _take(self, db: sa.Connection) -> bytes | NotRun | None:
        spec, self._began = self._work.spec, time.monotonic()
        ahead = spec.success if db.dialect.driver == "psycopg" else None  # see _is_intact
        if spec.rerunnable and _store.lock_and_insert(db, self._claim, ahead):
            self._is_ahead = ahead is not None
            return None
        if not _store.try_lock(db, self._claim):
            return NotRun.BUSY
        # A doubtful claim was committed, and so vouched for, before this transaction.
        return _store.take(db, replace(self._claim, doubtful=False), spec.rerunnable)

    def _call_plain(self, db: object) -> object:
        if inspect.isawaitable(result := self._work.call(db)):
            raise ConfigError(f"{self._work.name} is async: annotate AsyncConnection")
        return result

    def _end(self, db: sa.Connection, result: object) -> bytes | None:
        self._checkpoint(db, "RELEASE SAVEPOINT")
        outcome = self._work.conclude(result, None)
        is_recent = time.monotonic() < self._began + _store.AHEAD
        if not self._is_ahead:
            _store.finish(db, self._claim, outcome)
        elif not (is_recent and outcome == self._work.spec.success and _is_intact(db)):
            _store.finish(db, replace(self._claim, is_ahead=True), outcome)
        self._is_ahead = False
        return outcome

    def _checkpoint(self, db: sa.Connection, verb: str) -> None:
        """The release fails if the database ended the transaction behind the handler's back.

        MariaDB does so on a deadlock or a change of schema, and carries on. PostgreSQL never does.
        """
        if db.dialect.name != "postgresql":
            db.exec_driver_sql(f"{verb} moorline_inbox")

    @contextmanager
    def _until_started(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # drivers raise all kinds, and none is the message's fault
            if self._started or isinstance(error, NotStarted):
                raise
            why = error if isinstance(error, DatabaseError) else self._database.translate(error)
            raise NotStarted(why) from None
        finally:
            self.ended_ahead = self._is_ahead


def _is_intact(db: sa.Connection) -> bool:
    """After an error that the handler caught, PostgreSQL would take a commit for a rollback."""
    driver: Any = db.connection.driver_connection
    return db.in_transaction() and driver.info.transaction_status.name == "INTRANS"


@contextmanager
def _no_commit(db: sa.Connection | None) -> Iterator[None]:
    """A commit part of the way through would record the message as claimed, or even as done."""

    def refuse(connection: sa.Connection) -> None:
        connection.invalidate()
        raise ConfigError(
            "the inbox commits its transaction when the handler returns: do not commit"
        )

    sa.event.listen(db, "commit", refuse)
    try:
        yield
    finally:
        sa.event.remove(db, "commit", refuse)
