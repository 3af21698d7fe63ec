"""SQLAlchemy's statements on Django's connections, so that each statement is written once.

They run through Django's cursors, in whatever transaction Django has open. SQLAlchemy never sees
the driver's connection, so it cannot commit it, close it or change its settings.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any

import sqlalchemy as sa
from django.db import Error, connections
from django.db.backends.base.base import BaseDatabaseWrapper
from sqlalchemy.dialects.mysql.base import MySQLDialect
from sqlalchemy.dialects.postgresql.base import PGDialect
from sqlalchemy.dialects.sqlite.base import SQLiteDialect

from moorline._errors import ConfigError

_DIALECTS = {"postgresql": PGDialect, "mysql": MySQLDialect, "sqlite": SQLiteDialect}


def connection_of(alias: str) -> BaseDatabaseWrapper:
    """This thread's."""
    if not isinstance(alias, str) or alias not in connections:
        # Not quoted, since it may be a URL in the wrong place.
        raise ConfigError(f"expected an alias in Django's DATABASES: {', '.join(connections)}")
    connection = connections[alias]
    if connection.vendor not in _DIALECTS:
        raise ConfigError(
            f"Django's database {alias!r} is {connection.display_name}: "
            "moorline needs PostgreSQL, MariaDB or SQLite"
        )
    return connection


def dialect_of(connection: BaseDatabaseWrapper) -> sa.Dialect:
    return _engine_of(connection).dialect


@contextmanager
def borrowed(connection: BaseDatabaseWrapper) -> Iterator[sa.Connection]:
    """The database's errors leave this block as Django's."""
    try:
        with _engine_of(connection).connect() as db:
            yield db
        return
    except sa.exc.DBAPIError as wrapped:
        if not isinstance(error := wrapped.orig, Error):
            raise
    raise error


def _engine_of(connection: BaseDatabaseWrapper) -> sa.Engine:
    is_mariadb = getattr(connection, "mysql_is_mariadb", False)
    return _engine(connection.alias, connection.vendor, is_mariadb)


@cache
def _engine(alias: str, vendor: str, is_mariadb: bool) -> sa.Engine:
    traits = {
        "driver": "django",
        "supports_statement_cache": True,
        "is_mariadb": is_mariadb,
        "is_disconnect": lambda *_: False,  # Django replaces its own connections
    }
    dialect = type("Dialect", (_DIALECTS[vendor],), traits)(paramstyle="format")
    dialect.dbapi = SimpleNamespace(Error=Error, Binary=bytes)
    lent: Any = SimpleNamespace(
        cursor=lambda: connections[alias].cursor(), rollback=lambda: None, close=lambda: None
    )
    pool = sa.NullPool(lambda: lent, reset_on_return=None)
    return sa.Engine(pool, dialect, sa.URL.create(vendor), hide_parameters=True)
