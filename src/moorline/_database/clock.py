"""The database's clock, which is the only one that all hosts share."""

from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler

# Each is constant within a statement, so that a comparison with it can use an index.
_MYSQL = "(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(3)) DIV 1000)"
_SQL = {
    "postgresql": "CAST(EXTRACT(EPOCH FROM statement_timestamp()) * 1000 AS BIGINT)",
    "sqlite": "CAST(round((julianday('now') - 2440587.5) * 86400000) AS INTEGER)",
    "mariadb": _MYSQL,
    "mysql": _MYSQL,
}


class _Now(sa.FunctionElement[int]):
    type = sa.BigInteger()
    inherit_cache = True


@compiles(_Now)
def _compile(_: _Now, compiler: SQLCompiler, **options: Any) -> str:
    return _SQL.get(compiler.dialect.name, "now()")  # str() of a statement has no database


#: Milliseconds since 1970.
NOW: sa.ColumnElement[int] = _Now()
#: The same, for statements that are written as text.
POSTGRESQL_NOW = _SQL["postgresql"]


def from_now(seconds: float) -> sa.ColumnElement[int]:
    return NOW + int(seconds * 1000)
