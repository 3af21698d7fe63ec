"""What one reading found, to be grouped, searched and paged without another.

It is kept in a temporary SQLite database, which takes little memory however many letters there are,
and is gone when the scan is dropped or the process ends. Any thread may query it.
"""

import json
import sqlite3
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

from moorline._core.failures import clip
from moorline._errors import NotSent
from moorline._handling.dead_letters.grouping import pattern_of
from moorline._handling.dead_letters.letter import DeadLetter, opened, read
from moorline._handling.dead_letters.selection import (
    Filter,
    Group,
    Key,
    Selection,
    Summary,
    keys_of,
)
from moorline._transport.interface import Message
from moorline._transport.packing import pack, unpack

_SEARCHED = 64 * 1024  # bytes of each body

# Three tables, so that counting reads no text, and searching no whole message.
_SCHEMA = """
PRAGMA journal_mode = OFF;
CREATE TABLE letters (
    position INTEGER PRIMARY KEY, id, message_id, name, handler, error, time, may_have_run,
    group_id, pattern
);
CREATE TABLE texts (position INTEGER PRIMARY KEY, text);
CREATE TABLE messages (position INTEGER PRIMARY KEY, message);
"""
_GROUPS = """
SELECT group_id, handler, pattern, count(*), sum(may_have_run), min(time), max(time)
FROM letters WHERE {} GROUP BY group_id ORDER BY count(*) DESC, min(position) LIMIT ? OFFSET ?
"""
_SUMMARIES = """
SELECT id, message_id, name, handler, error, may_have_run, time
FROM letters WHERE {} ORDER BY position LIMIT ? OFFSET ?
"""
_MESSAGES = """
SELECT message FROM letters JOIN messages USING (position) WHERE {} ORDER BY position LIMIT ?
"""
_HAS_WORD = "(SELECT instr(text, ?) FROM texts WHERE texts.position = letters.position)"


class Scan:
    """Letters come in their order of arrival, and groups with the largest first."""

    def __init__(self, service: str) -> None:
        self.service = service
        self.time = datetime.now(UTC)
        self.total = 0
        self._lock = threading.Lock()
        self._database = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._database.close)
        with self._using() as database:
            database.executescript(_SCHEMA)

    def add(self, message: Message) -> None:
        letter = read(message, self.service)
        names = letter.message_id or "", letter.name, letter.handler
        time = letter.time and letter.time.timestamp()
        facts = time, letter.may_have_run, letter.group, clip(pattern_of(letter.error))
        row = letter.id, *map(clip, names), clip(letter.error, 300), *facts
        with self._using() as database:
            at = database.execute(
                "INSERT INTO letters VALUES (NULL,?,?,?,?,?,?,?,?,?)", row
            ).lastrowid
            database.execute("INSERT INTO texts VALUES (?,?)", (at, _text_of(letter, message)))
            database.execute("INSERT INTO messages VALUES (?,?)", (at, pack(message)))
            self.total += 1

    def forget(self, removed: Iterable[Key]) -> None:
        """For letters that have been replayed or purged since."""
        keys = set(removed)
        with self._using() as database:
            rows = database.execute("SELECT id, time, position FROM letters ORDER BY position")
            gone = [(position,) for key, (*_, position) in keys_of(rows) if key in keys]
            database.executemany("DELETE FROM letters WHERE position = ?", gone)
            self.total -= len(gone)

    def count(self, filter: Filter) -> tuple[int, int]:
        """Of the letters that match, and of their groups."""
        query = "SELECT count(*), count(DISTINCT group_id) FROM letters WHERE {}"
        [(letters, groups)] = self._rows(query, filter)
        return letters, groups

    def groups(self, filter: Filter, limit: int = -1, offset: int = 0) -> list[Group]:
        rows = self._rows(_GROUPS, filter, limit, offset)
        return [Group._make((*rest, _time(first), _time(last))) for *rest, first, last in rows]

    def summaries(self, filter: Filter, limit: int, offset: int = 0) -> list[Summary]:
        rows = self._rows(_SUMMARIES, filter, limit, offset)
        return [Summary._make((*rest, _time(time))) for *rest, time in rows]

    def messages(self, filter: Filter, limit: int) -> list[Message]:
        return [unpack(row[0]) for row in self._rows(_MESSAGES, filter, limit)]

    def letters(self, filter: Filter, limit: int) -> list[DeadLetter]:
        return [read(message, self.service) for message in self.messages(filter, limit)]

    def select(self, filter: Filter) -> Selection:
        condition, values = _condition(filter)
        query = "SELECT id, time, may_have_run, CASE WHEN {} THEN 1 END FROM letters"
        with self._using() as database:
            rows = keys_of(database.execute(f"{query.format(condition)} ORDER BY position", values))
            chosen = {key: may_have_run for key, (*_, may_have_run, matches) in rows if matches}
        return Selection(frozenset(chosen), sum(chosen.values()))

    def _rows(self, query: str, filter: Filter, *more: int) -> list[Any]:
        condition, values = _condition(filter)
        with self._using() as database:
            return database.execute(query.format(condition), (*values, *more)).fetchall()

    @contextmanager
    def _using(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock:
                yield self._database
        except sqlite3.OperationalError as error:
            raise NotSent(f"cannot use a temporary file: {error}") from None


def _condition(filter: Filter) -> tuple[str, list[object]]:
    given = {
        "group_id = ?": filter.group and clip(filter.group),
        "handler = ?": filter.handler and clip(filter.handler),
        "time >= ?": filter.since and filter.since.timestamp(),
        "time < ?": filter.until and filter.until.timestamp(),
    }
    terms: list[tuple[str, object]] = [each for each in given.items() if each[1] is not None]
    if filter.ids is not None:
        ids = json.dumps(list(filter.ids))
        terms.append(("id IN (SELECT value FROM json_each(?))", ids))
    terms += [(_HAS_WORD, _folded(word)) for word in filter.search.split()]
    return " AND ".join(term for term, _ in terms) or "1", [value for _, value in terms]


def _text_of(letter: DeadLetter, message: Message) -> bytes:
    body = opened(message)[:_SEARCHED].decode(errors="replace")
    headers = (f"{name}={value}" for name, value in letter.headers.items())
    names = letter.id, letter.message_id or "", letter.name, letter.handler, letter.worker or ""
    return _folded("\n".join((*names, letter.error, body, *headers, letter.traceback)))


def _folded(text: str) -> bytes:
    return text.casefold().encode(errors="backslashreplace")


def _time(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)
