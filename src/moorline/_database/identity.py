"""Tells whether a connection leads to a given database."""

import os
import weakref

import sqlalchemy as sa

from moorline._database.engines import Database
from moorline._database.urls import describe
from moorline._errors import ConfigError, DatabaseError


class Identity:
    """Two URLs can name one database, as with a pooler, so the database is asked if they differ."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._checked: weakref.WeakSet[sa.Pool] = weakref.WeakSet()

    def check(self, db: sa.Connection) -> None:
        if db.engine.pool in self._checked:
            return
        if self._differs(db):
            raise ConfigError(
                f"the connection leads to {describe(db.engine.url)}, "
                f"but the outbox is in {self._database}"
            )
        self._checked.add(db.engine.pool)

    def _differs(self, db: sa.Connection) -> bool:
        if _address(self._database.url) == _address(db.engine.url):
            return False
        if (file := self._database.file) is not None:
            return os.path.realpath(file.path) != _identify(db)
        try:
            ours = self._database.run_outside_pool(_identify)
        except (DatabaseError, ConfigError):  # the caller's connection may be right all the same
            return False
        return ours != _identify(db)


def _address(url: sa.URL) -> object:
    return url.host, url.port, url.database, url.query


def _identify(db: sa.Connection) -> object:
    if db.dialect.name == "sqlite":
        return os.path.realpath(db.exec_driver_sql("PRAGMA database_list").all()[0].file)
    if db.dialect.name == "postgresql":
        started = "CAST(EXTRACT(EPOCH FROM pg_postmaster_start_time()) AS BIGINT)"
        return tuple(db.exec_driver_sql(f"SELECT current_database(), {started}").one())
    return db.exec_driver_sql("SELECT DATABASE()").scalar()  # any node of a cluster will do
