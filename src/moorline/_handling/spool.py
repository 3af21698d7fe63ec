"""Bounds the memory of messages that wait in a worker, by moving bodies to a temporary file."""

import logging
import sqlite3
from contextlib import suppress

from moorline._transport.interface import Delivery

log = logging.getLogger("moorline")

IN_MEMORY = 32 * 1024 * 1024


class Spool:
    def __init__(self) -> None:
        self._sizes: dict[Delivery, int | None] = {}  # None for those in the file
        self._bytes = 0
        self._has_failed = False
        self._file: sqlite3.Connection | None = None

    def put(self, delivery: Delivery) -> bool:
        """Whether it has lost its body, until ``take``."""
        message = delivery.message
        size = len(message.body)
        if self._bytes + size > IN_MEMORY and self._write(delivery):
            self._sizes[delivery], message.body = None, b""
            return True
        self._sizes[delivery] = size
        self._bytes += size
        return False

    def take(self, delivery: Delivery) -> None:
        if self._file is not None and self._sizes.get(delivery, 0) is None:
            found = self._file.execute("SELECT body FROM bodies WHERE id = ?", [id(delivery)])
            [(delivery.message.body,)] = found
        self.discard(delivery)

    def discard(self, delivery: Delivery) -> None:
        if (size := self._sizes.pop(delivery, 0)) is not None:
            self._bytes -= size
        elif self._file is not None:
            with suppress(sqlite3.Error):
                self._file.execute("DELETE FROM bodies WHERE id = ?", [id(delivery)])

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        self._file = None

    def _write(self, delivery: Delivery) -> bool:
        try:
            if self._file is None:  # it reuses freed pages, and goes with the process
                self._file = sqlite3.connect("", isolation_level=None, check_same_thread=False)
            self._file.execute("CREATE TABLE IF NOT EXISTS bodies (id INTEGER PRIMARY KEY, body)")
            row = id(delivery), delivery.message.body
            self._file.execute("REPLACE INTO bodies VALUES (?, ?)", row)
        except sqlite3.Error as error:
            if not self._has_failed:
                log.error("waiting events stay in memory: no temporary file takes them: %s", error)
            self._has_failed = True
            return False
        return True
