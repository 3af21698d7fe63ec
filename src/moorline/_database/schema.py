"""Tables with a version, and the few statements that differ between databases."""

import json
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import mysql, postgresql, sqlite
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler

from moorline import _json
from moorline._database.engines import Database, is_mariadb
from moorline._errors import ConfigError, DatabaseError

_MYSQL = ("mysql", "mariadb")
_LOCK = int.from_bytes(b"moorline")
_LOCK_WAIT_TIMEOUT = 1205  # MariaDB's error
_LOCK_NOT_AVAILABLE = "55P03"  # PostgreSQL's

BYTES = sa.LargeBinary().with_variant(mysql.LONGBLOB(), *_MYSQL)

#: Whatever the server's defaults: transactions, any text, and keys that differ by case.
TABLE_OPTIONS: dict[str, Any] = {
    f"{name}_{option}": value
    for name in _MYSQL
    for option, value in {
        "engine": "InnoDB",
        "charset": "utf8mb4",
        "collate": "utf8mb4_bin",
    }.items()
}


def define_versions(metadata: sa.MetaData) -> sa.Table:
    return sa.Table(
        "moorline_schema",
        metadata,
        sa.Column("component", sa.String(32), primary_key=True),
        sa.Column("version", sa.Integer, nullable=False),
        keep_existing=True,
        **TABLE_OPTIONS,
    )


class Schema:
    """``define`` gives the tables as they are now. The first step leads from version 1 to 2.

    A step must be harmless to repeat: MariaDB commits each change of schema by itself, and a
    migration tool may have made the change already. Missing tables are created after the last step.
    """

    def __init__(
        self,
        component: str,
        define: Callable[[sa.MetaData], None],
        steps: Sequence[Callable[[sa.Connection], None]] = (),
    ) -> None:
        self._component = component
        self._steps = steps
        self._version = len(steps) + 1
        self._metadata = sa.MetaData()
        define(self._metadata)
        self.tables = self._metadata.tables
        self._versions = self.tables["moorline_schema"]
        self._ours = self._versions.c.component == component

    def create(self, database: Database) -> None:
        """Create what is missing and migrate what is old. Other processes may be doing the same."""
        if not database.is_sqlite and database.run(self._is_current):
            return
        # Not everybody takes the lock, and SQLite does not wait while it changes its journal mode.
        for tries_left in reversed(range(5)):
            try:
                if not database.run(self._is_current):
                    database.run_briefly(self._migrate)
                return
            except DatabaseError:
                if not tries_left:
                    raise
                time.sleep(0.1)

    def check(self, connection: sa.Connection) -> None:
        """Reads only, so it can run in the application's transaction."""
        if missing := self._missing(connection):
            raise ConfigError(
                f"the database has no table {missing[0]}. Check its URL, or create the "
                f"{self._component}'s tables"
            )
        if (found := self._stamped(connection) or 1) < self._version:
            raise ConfigError(
                f"the {self._component}'s tables are at version {found}, and this moorline needs "
                f"version {self._version}: open them once with create=True to migrate them"
            )

    def stamp(self, connection: sa.Connection) -> None:
        """Record the version. A migration tool creates tables, but no rows."""
        self.check(connection)
        if self._stamped(connection) is None:
            insert_new(connection, self._versions, component=self._component, version=1)

    def _is_current(self, connection: sa.Connection) -> bool:
        return not self._missing(connection) and self._stamped(connection) == self._version

    def _migrate(self, connection: sa.Connection) -> None:
        with _locked(connection):
            self._versions.create(connection, checkfirst=True)
            if (found := self._stamped(connection)) is None:
                fresh = len(self._missing(connection)) == len(self.tables) - 1
                found = self._version if fresh else 1
                # First, or tables that a crash left half made would count as version 1.
                insert_new(connection, self._versions, component=self._component, version=found)
            for version, step in enumerate(self._steps[found - 1 :], found + 1):
                step(connection)
                connection.execute(
                    self._versions.update().where(self._ours).values(version=version)
                )
                if connection.dialect.name in _MYSQL:  # the step itself may be committed already
                    connection.exec_driver_sql("COMMIT")
            self._metadata.create_all(connection)

    def _missing(self, connection: sa.Connection) -> list[str]:
        inspector = sa.inspect(connection)
        return [name for name in reversed(self.tables) if not inspector.has_table(name)]

    def _stamped(self, connection: sa.Connection) -> int | None:
        found: int | None = connection.scalar(sa.select(self._versions.c.version).where(self._ours))
        if found is not None and found > self._version:
            raise ConfigError(
                f"the {self._component}'s tables are at version {found}, and this moorline knows "
                f"version {self._version}: upgrade moorline"
            )
        return found


@contextmanager
def _locked(connection: sa.Connection) -> Iterator[None]:
    """One process at a time changes the schema, and the next sees what it did."""
    run = connection.exec_driver_sql
    if connection.dialect.name in _MYSQL:  # whose changes of schema end a transaction and its locks
        while run("SELECT GET_LOCK('moorline_schema', 60)").scalar() == 0:
            pass
        try:
            yield
            run("COMMIT")
        finally:
            if not connection.invalidated:
                run("SELECT RELEASE_LOCK('moorline_schema')")
        return
    driver: Any = connection.connection.driver_connection
    if connection.dialect.name == "postgresql":
        run(f"SELECT pg_advisory_xact_lock({_LOCK})")
    elif not driver.in_transaction:
        run("BEGIN IMMEDIATE")
    yield


def insert_new(connection: sa.Connection, table: sa.Table, /, **values: Any) -> bool:
    """Insert unless the key is taken. It waits for a transaction that is inserting the same key."""
    return _inserted(connection, _insert_ignoring(connection, table).values(values)) == 1


def _insert_ignoring(connection: sa.Connection, table: sa.Table) -> sa.Insert:
    if connection.dialect.name in _MYSQL:
        return sa.insert(table).prefix_with("IGNORE")
    if connection.dialect.name == "postgresql":
        return postgresql.insert(table).on_conflict_do_nothing()
    return sqlite.insert(table).on_conflict_do_nothing()


def insert_new_nowait(connection: sa.Connection, table: sa.Table, /, **values: Any) -> bool | None:
    """As ``insert_new``, but on MariaDB it returns None where that would wait."""
    if not is_mariadb(connection):
        return insert_new(connection, table, **values)
    count = _unless_locked(connection, _InsertNowait(table).prefix_with("IGNORE").values(values))
    return None if count is None else count == 1


def insert_all_new(
    connection: sa.Connection, table: sa.Table, ids: Sequence[str], /, **values: Any
) -> int | None:
    """Insert a row with those values for each id that is not taken, and count them.

    None if another transaction is inserting one. On PostgreSQL, ours can then only roll back.
    """
    same = (v if isinstance(v, sa.ColumnElement) else sa.literal(v) for v in values.values())
    insert = _insert_ignoring(connection, table)
    if is_mariadb(connection):
        insert = _InsertNowait(table).prefix_with("IGNORE")
    # SQLite needs the WHERE, to tell ON CONFLICT from a join's ON.
    rows = sa.select(_column_of(connection, ids), *same).where(sa.true())
    insert = insert.from_select(["id", *values], rows)
    if connection.dialect.name != "postgresql":
        return _unless_locked(connection, insert)
    before = connection.scalar(sa.select(sa.func.current_setting("lock_timeout")))
    connection.execute(sa.select(sa.func.set_config("lock_timeout", "50ms", True)))
    if (count := _unless_locked(connection, insert)) is not None:
        connection.execute(sa.select(sa.func.set_config("lock_timeout", before, True)))
    return count


def among(
    connection: sa.Connection, column: sa.ColumnElement[str], ids: Sequence[str]
) -> sa.ColumnElement[bool]:
    if connection.dialect.name == "postgresql":
        return column == sa.any_(_array_of(ids))
    return column.in_(ids)


def as_list(dialect: str, values: Iterable[int | str]) -> object:
    """The value of ``is_in``'s parameter. One text is many times faster than a long list."""
    return list(values) if dialect in _MYSQL else _json.encode(list(values)).decode()


def is_in(dialect: str, column: sa.ColumnElement[Any], parameter: str) -> sa.ColumnElement[bool]:
    """On PostgreSQL it uses no index."""
    if dialect in _MYSQL:
        return column.in_(sa.bindparam(parameter, expanding=True))
    listed = sa.bindparam(parameter, type_=sa.Text)
    if dialect == "sqlite":
        return column.in_(sa.select(sa.func.json_each(listed).table_valued("value")))
    each = sa.func.json_array_elements_text(sa.cast(listed, sa.JSON))
    kind = sa.Text() if isinstance(column.type, sa.String) else column.type
    # With IS TRUE it is always a look-up in a hash table, and never a join that may be misjudged.
    return column.in_(sa.select(sa.cast(each, kind))).is_(sa.true())


def _array_of(ids: Sequence[str]) -> sa.ColumnElement[Any]:
    """As one text, which drivers send many times faster than a list. No id has a comma."""
    return sa.func.string_to_array(",".join(ids), ",")


def _column_of(connection: sa.Connection, ids: Sequence[str]) -> sa.ColumnElement[Any]:
    """A row for each id from one parameter, so that the statement is compiled once."""
    if connection.dialect.name == "postgresql":
        return sa.func.unnest(_array_of(ids))
    if connection.dialect.name == "sqlite":
        return sa.func.json_each(json.dumps(ids)).table_valued("value").c.value
    columns = sa.literal_column("'$[*]' COLUMNS (value VARCHAR(255) PATH '$')", sa.String)
    return sa.func.json_table(json.dumps(ids), columns).table_valued("value").c.value


def _unless_locked(connection: sa.Connection, insert: sa.Insert) -> int | None:
    try:
        return _inserted(connection, insert)
    except sa.exc.DBAPIError as error:
        # Django wraps the driver's error, and each driver has its own name for the state.
        for cause in (error.orig, error.orig and error.orig.__cause__):
            state = getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None)
            if state == _LOCK_NOT_AVAILABLE or (cause and cause.args[:1] == (_LOCK_WAIT_TIMEOUT,)):
                return None
        raise


class _InsertNowait(sa.Insert):
    inherit_cache = True


@compiles(_InsertNowait)
def _compile(insert: sa.Insert, compiler: SQLCompiler, **options: Any) -> str:
    plain: str = compiler.visit_insert(insert, **options)  # type: ignore[no-untyped-call]
    return f"SET STATEMENT innodb_lock_wait_timeout = 0 FOR {plain}"


def _inserted(connection: sa.Connection, insert: sa.Insert) -> int:
    return connection.execute(insert, execution_options={"preserve_rowcount": True}).rowcount


def delete_rows(connection: sa.Connection, table: sa.Table, /, **keys: Sequence[Any]) -> None:
    """Each keyword is a column, with its value in each of the rows. One of them is ``id``."""
    if not keys["id"]:
        return
    delete = _delete(dialect := connection.dialect.name, table, *keys)
    if dialect in _MYSQL:
        rows = [dict(zip(keys, row, strict=True)) for row in zip(*keys.values(), strict=True)]
        connection.execute(delete, rows)
        return
    lists = {name: as_list(dialect, values) for name, values in keys.items()}
    if dialect == "postgresql":
        lists["id"] = ",".join(map(str, keys["id"]))
    connection.execute(delete, lists)


@cache
def _delete(dialect: str, table: sa.Table, *names: str) -> sa.Delete:
    def matches(column: sa.Column[Any]) -> sa.ColumnElement[bool]:
        if dialect in _MYSQL:
            # Given a list, InnoDB may scan the table, and then waits on every uncommitted row.
            return column == sa.bindparam(column.name)
        if dialect == "postgresql" and column.name == "id":
            ids = sa.func.string_to_array(sa.bindparam("id", type_=sa.Text), ",")
            return column == sa.any_(sa.cast(ids, sa.ARRAY(column.type)))
        return is_in(dialect, column, column.name)

    return sa.delete(table).where(*(matches(table.c[name]) for name in names))
