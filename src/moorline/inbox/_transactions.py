"""Runs a handler inside the transaction that records its message as done."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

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
        found: bytes | NotRun | None = NotRun.BUSY
        if _store.try_lock(db, self._claim):
            # A doubtful claim was committed, and so vouched for, before this transaction.
            found = _store.take(
                db, replace(self._claim, doubtful=False), self._work.spec.rerunnable
            )
        if isinstance(found, bytes | NotRun):
            raise NotStarted(found)
        if not self._work.spec.wanted():  # the claim took long, or this process was paused
            raise NotStarted(NotRun.BUSY)
        self._checkpoint(db, "SAVEPOINT")
        self._started = True
        if self._on_start is not None:
            self._on_start()

    def _call_plain(self, db: object) -> object:
        if inspect.isawaitable(result := self._work.call(db)):
            raise ConfigError(f"{self._work.name} is async: annotate AsyncConnection")
        return result

    def _end(self, db: sa.Connection, result: object) -> bytes | None:
        self._checkpoint(db, "RELEASE SAVEPOINT")
        outcome = self._work.conclude(result, None)
        _store.finish(db, self._claim, outcome)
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


@contextmanager
def _no_commit(db: sa.Connection | None) -> Iterator[None]:
    """A commit part of the way through would record the message as claimed by a living worker."""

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
