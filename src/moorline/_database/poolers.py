"""Poolers such as PgBouncer, behind which a session lasts only as long as its transaction."""

from typing import Any

import sqlalchemy as sa

_KEY = "moorline pooler"

#: asyncpg prepares every statement. One without a name is never looked for in a later transaction.
ASYNCPG_OPTIONS: dict[str, Any] = {
    "statement_cache_size": 0,
    "prepared_statement_cache_size": 0,
    "prepared_statement_name_func": str,
}


def adapt(db: sa.Connection) -> bool:
    """Whether psycopg is behind a pooler. If so, this connection prepares no more statements.

    A pooler greets its client with a process id of its own making, before it has chosen a server.
    """
    if db.dialect.driver != "psycopg":
        return False
    if (pooled := db.info.get(_KEY)) is None:
        driver: Any = db.connection.driver_connection
        answering = db.exec_driver_sql("SELECT pg_backend_pid()").scalar()
        pooled = db.info[_KEY] = answering != driver.info.backend_pid
        if pooled:
            driver.prepare_threshold = None
    return bool(pooled)
