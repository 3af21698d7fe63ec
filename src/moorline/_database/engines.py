"""From a URL or the application's engine to connections, and from their errors to ours."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

import sqlalchemy as sa
from sqlalchemy import exc

from moorline._database import poolers, sqlite, urls
from moorline._errors import ConfigError, DatabaseError, MissingExtra

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncEngine

P = ParamSpec("P")
T = TypeVar("T")

Target = str | sa.URL | sa.Engine

# For each database: the blocking driver, the async driver, and the extra that installs both.
_DRIVERS = {
    "sqlite": ("pysqlite", "aiosqlite", "outbox"),
    "postgresql": ("psycopg", "psycopg_async", "postgresql"),
    "mariadb": ("pymysql", "asyncmy", "mariadb"),
    "mysql": ("pymysql", "asyncmy", "mariadb"),
}
_ASYNC_DRIVERS = ("aiosqlite", "psycopg_async", "asyncpg", "aiomysql", "asyncmy")

# So that a database that has gone silent is an error, not a hang. The URL's own settings win.
_PATIENCE: dict[str, dict[str, int]] = {
    "pysqlite": {"timeout": 30},
    "aiosqlite": {"timeout": 30},
    "psycopg": {"connect_timeout": 10, "keepalives_idle": 10, "tcp_user_timeout": 30_000},
    "pymysql": {"connect_timeout": 10, "read_timeout": 120, "write_timeout": 120},
    "asyncmy": {"connect_timeout": 10},
}
_PATIENCE["psycopg_async"] = _PATIENCE["psycopg2"] = _PATIENCE["psycopg"]

_IDLE = 5
_JUST_USED = 0.5  # seconds

# A parent's pools. Collected, their connections could be closed for the parent too.
_inherited: list[sa.Pool] = []


class Database:
    """An engine made from a URL is ours to tune and close. The application's is only borrowed."""

    def __init__(
        self, target: Target, connections: int = 5, *, autocommit: int = 0, retries: bool = False
    ) -> None:
        """``autocommit`` is how many connections ``run_stepwise`` may use besides.

        A user that ``retries`` after an error is spared the ping of a connection it has just used.
        """
        self._retries = retries
        self._connections = connections
        self._pid = os.getpid()
        self._behind_pooler = False
        self.is_ours = not isinstance(target, sa.Engine)
        if isinstance(target, sa.Engine):
            urls.check_supported(target.url)
            self.url, self._engine = target.url, target
        elif isinstance(target, str | sa.URL):
            self.url = urls.parse(target)
            shared = autocommit if self.url.get_backend_name() == "sqlite" else 0
            self._engine = self._create_blocking(connections + shared)
        else:
            raise ConfigError(
                f"expected a database URL or a blocking Engine, not {type(target).__name__}. "
                "For an AsyncEngine, pass its url: async sessions can be joined all the same"
            )
        self.driver = self._engine.dialect.driver
        self.is_sqlite = self._engine.dialect.name == "sqlite"
        self.file = sqlite.File(self.url) if self.is_sqlite else None
        self._engines = [self._engine]
        if self.is_ours and autocommit and not self.is_sqlite:
            self._autocommit = self._create_blocking(autocommit, isolation_level="AUTOCOMMIT")
            self._engines.append(self._autocommit)
        else:
            self._autocommit = self._engine.execution_options(isolation_level="AUTOCOMMIT")

    def __str__(self) -> str:
        return urls.describe(self.url)

    @property
    def engine(self) -> sa.Engine:
        """With no connection of a parent process, or to a file that has been replaced."""
        self._refresh()
        return self._engine

    def run(
        self, work: Callable[Concatenate[sa.Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run ``work`` in a transaction of its own."""
        with self._connect(self._engine) as db, self._begin(db):
            return work(db, *args, **kwargs)

    def run_briefly(self, work: Callable[..., T], *arguments: object) -> T:
        """As ``run``, but the server ends it, and frees its locks, if our process freezes."""
        with self._connect(self._engine) as db, _session_idle_limit(db), self._begin(db):
            if db.dialect.name == "postgresql":
                db.exec_driver_sql(f"SET LOCAL idle_in_transaction_session_timeout = '{_IDLE}s'")
            return work(db, *arguments)

    def run_stepwise(self, work: Callable[..., T], *arguments: object) -> T:
        """Each statement may commit by itself, so that a process that freezes holds no lock."""
        if self.is_sqlite:
            return self.run(work, *arguments)
        with self._connect(self._autocommit) as db:
            poolers.adapt(db)
            return work(db, *arguments)

    def run_outside_pool(self, work: Callable[..., T], *arguments: object) -> T:
        """For a caller that may be holding the pool's last connection."""
        spare = sa.Engine(self.engine.pool.recreate(), self._engine.dialect, self.url)
        try:
            options = self._engine.get_execution_options()
            with self._connect(spare.execution_options(**options)) as db:
                return work(db, *arguments)
        finally:
            spare.dispose()

    def translate(self, error: Exception) -> DatabaseError:
        """With ``error`` as its cause, unless that shows the password."""
        cause = error.orig if isinstance(error, exc.DBAPIError) and error.orig else error
        redacted = urls.redact(self.url, cause)
        text = " ".join(redacted.split())
        if text == "database is locked":
            text += ". SQLite has one writer: inside a transaction, pass its connection to add()"
        translated = DatabaseError(f"{self}: {text}")
        translated.__cause__ = error if redacted == str(cause) else None
        return translated

    def async_engine(self) -> "AsyncEngine":
        """A new one, for the running loop."""
        from sqlalchemy.ext.asyncio import create_async_engine

        if not self.is_ours:
            raise ConfigError(
                "a handler that takes an AsyncConnection needs Inbox(URL), not an engine"
            )
        driver = self.url.drivername.partition("+")[2]
        if driver not in _ASYNC_DRIVERS:
            driver = _DRIVERS[self.url.get_backend_name()][1]
        engine = self._create(create_async_engine, driver, self._connections)
        if self.is_sqlite:
            sa.event.listen(engine.sync_engine, "connect", sqlite.make_durable)
            sa.event.listen(engine.sync_engine, "checkout", self._check_file)
        return engine

    def close(self) -> None:
        self._leave_parent()
        for engine in self._engines if self.is_ours else ():
            engine.dispose()

    def _refresh(self) -> None:
        self._leave_parent()
        if self.file is not None:
            self.file.check(on_replaced=self._engine.dispose)

    def _leave_parent(self) -> None:
        """By process id, since a fork that is made in C runs none of Python's hooks."""
        if self._pid == os.getpid():
            return
        for engine in self._engines:
            _inherited.append(engine.pool)
            # SQLite's locks are not inherited, but while a copy of a connection is open it believes
            # that they are, and takes none for new ones. Closing a copy leaves the parent alone.
            engine.dispose(close=self.file is not None)
        self._pid = os.getpid()

    def _check_file(self, _: object, pooled: sa.pool.ConnectionPoolEntry, __: object) -> None:
        assert self.file is not None
        self._refresh()
        if pooled.info.setdefault("inode", self.file.inode) not in (None, self.file.inode):
            raise exc.DisconnectionError  # the pool opens another

    @contextmanager
    def _connect(self, engine: sa.Engine) -> Iterator[sa.Connection]:
        self._refresh()
        try:
            try:
                db = engine.connect()
            except (TypeError, AttributeError, ValueError) as error:
                raise ConfigError(
                    f"the driver cannot use the URL or its options ({', '.join(self.url.query)}): "
                    + urls.redact(self.url, error)
                ) from None
            with db:
                yield db
        except exc.SQLAlchemyError as error:
            translated = self.translate(error)
            raise translated from translated.__cause__
        self._refresh()  # the file may have been made, or deleted, meanwhile

    @contextmanager
    def _begin(self, db: sa.Connection) -> Iterator[None]:
        with db.begin():
            check_transactional(db)
            self._behind_pooler = poolers.adapt(db)
            yield

    def _create_blocking(self, connections: int, **options: Any) -> sa.Engine:
        driver = self.url.drivername.partition("+")[2]
        if driver in ("", *_ASYNC_DRIVERS):
            driver = _DRIVERS[self.url.get_backend_name()][0]
        engine: sa.Engine = self._create(sa.create_engine, driver, connections, **options)
        if engine.dialect.name == "sqlite":
            sa.event.listen(engine, "connect", sqlite.make_durable)
        return engine

    def _create(self, create: Callable[..., T], driver: str, size: int, **options: Any) -> T:
        backend, query = self.url.get_backend_name(), self.url.query
        settings = _PATIENCE.get(driver, {})
        if driver == "asyncpg" and self._behind_pooler:
            settings = poolers.ASYNCPG_OPTIONS
        try:
            engine = create(
                self.url.set(drivername=f"{backend}+{driver}"),
                connect_args={k: v for k, v in settings.items() if k not in query},
                pool_size=size,
                max_overflow=0,
                pool_pre_ping=backend != "sqlite" and not self._retries,
                hide_parameters=True,
                **options,
            )
        except ImportError as error:
            if driver in _DRIVERS[backend]:
                raise MissingExtra(error.name or driver, _DRIVERS[backend][2]) from None
            raise ConfigError(f"the URL's database driver, {driver}, is not installed") from None
        except (exc.ArgumentError, TypeError, ValueError) as error:
            why = urls.redact(self.url, error)
            raise ConfigError(f"bad driver or option in the database URL: {why}") from None
        if backend != "sqlite" and self._retries:
            _ping_after_a_pause(getattr(engine, "sync_engine", engine))
        return engine


def _ping_after_a_pause(engine: Any) -> None:
    dialect = engine.dialect

    def ping(connection: object, pooled: sa.pool.ConnectionPoolEntry, _: object) -> None:
        now = time.monotonic()
        last, pooled.info["used"] = pooled.info.get("used", now), now
        if now - last > _JUST_USED:
            try:
                dialect.do_ping(connection)
            except Exception:  # drivers raise all kinds
                raise exc.InvalidatePoolError from None  # the pool opens another

    sa.event.listen(engine, "checkout", ping)


def check_transactional(db: sa.Connection) -> None:
    """The drivers are asked, since SQLAlchemy can do that only from 2.0.43."""
    pooled: Any = db.connection
    driver = pooled.driver_connection
    if db.dialect.name == "sqlite":
        # SQLAlchemy's recipe turns the driver's transactions off, and begins its own.
        autocommit = driver.isolation_level is None and not driver.in_transaction
    elif db.dialect.name == "postgresql":
        autocommit = pooled.dbapi_connection.autocommit
    else:
        autocommit = driver.get_autocommit()
    if autocommit:
        raise ConfigError("the connection is in AUTOCOMMIT mode, so it has no transaction to join")


def is_mariadb(db: sa.Connection) -> bool:
    """Whichever name the URL uses. MySQL lacks some of its settings."""
    return getattr(db.dialect, "is_mariadb", False)


@contextmanager
def _session_idle_limit(db: sa.Connection) -> Iterator[None]:
    """MariaDB sets it for the session, which a handler or the application may have next."""
    if not is_mariadb(db):
        yield
        return
    with db.begin():
        db.exec_driver_sql(
            f"SET @moorline_idle = @@idle_transaction_timeout, idle_transaction_timeout = {_IDLE}"
        )
    try:
        yield
    finally:
        if not db.invalidated:
            with suppress(exc.DBAPIError):  # the session is gone, and the setting with it
                db.exec_driver_sql("SET idle_transaction_timeout = @moorline_idle")
