"""What SQLite and its driver leave to their user."""

import os
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote, urlsplit

import sqlalchemy as sa

from moorline._errors import DatabaseError

Inode = tuple[int, int]


class File:
    """An open connection follows its file, not its path: it would write where nobody reads."""

    def __init__(self, url: sa.URL) -> None:
        path = url.database or ""
        if "uri" in url.query and path.startswith("file:"):
            path = unquote(urlsplit(path).path)
        self.path = os.path.abspath(path)
        self.inode: Inode | None = None
        self._log: Inode | None = None

    def check(self, on_replaced: Callable[[], None]) -> None:
        """Look whether it is the same file as last time. Raises if there is none fit to open."""
        # The log first: if the file is still the same afterwards, the log was that file's.
        log, inode = _inode(self.path + "-wal"), _inode(self.path)
        replaced = self.inode not in (None, inode)
        if replaced and inode is None:
            raise DatabaseError(f"the database {self.path} has been deleted or moved")
        if replaced and log is not None and log == self._log:
            raise DatabaseError(
                f"the database {self.path} has been replaced, but the old one's -wal file is "
                "still there and would corrupt it. Move the -wal and -shm files away"
            )
        if replaced:
            on_replaced()  # first, so that no other thread finds all well meanwhile
        self.inode, self._log = inode, log


def _inode(path: str) -> Inode | None:
    try:
        found = os.stat(path)
    except (OSError, ValueError):  # connecting says what is wrong
        return None
    return found.st_dev, found.st_ino


def make_durable(connection: Any, _: object) -> None:
    """In WAL mode readers do not block writers, and with FULL each commit waits for the disk."""
    cursor = connection.cursor()
    for pragma in ("journal_mode = WAL", "synchronous = FULL", "fullfsync = ON"):
        cursor.execute(f"PRAGMA {pragma}")
    cursor.close()


def keep_savepoints_from_committing(db: sa.Connection) -> None:
    """Python's driver sends no BEGIN before a savepoint, and releasing such a savepoint commits."""
    if db.dialect.name == "sqlite" and db.in_nested_transaction():
        sa.event.listen(db, "release_savepoint", _shadow)


def _shadow(db: sa.Connection, name: str, _: object) -> None:
    """RELEASE takes the latest savepoint of a name, so the first lasts until COMMIT or ROLLBACK."""
    db.dialect.do_savepoint(db, name)
