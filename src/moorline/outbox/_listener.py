"""Wakes a relay when PostgreSQL says that an event was committed. Elsewhere, relays poll."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from moorline._database import poolers
from moorline._database.engines import Database
from moorline.outbox._store import CHANNEL

_TICK = 0.2  # how soon the thread notices that it is closed
_RETRY = 1.0


class Listener:
    def __init__(self, database: Database, wake: Callable[[], None]) -> None:
        self.listening = False
        self._database = database
        self._wake = wake
        self._loop = asyncio.get_running_loop()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="moorline listener", daemon=True)

    def start(self) -> None:
        if self._database.driver == "psycopg" and self._thread.ident is None:
            self._thread.start()

    def close(self) -> None:
        self._closed.set()

    def _run(self) -> None:
        while not self._closed.is_set():
            with suppress(Exception):  # the relay polls meanwhile, and reports the faults
                # A pooler accepts LISTEN, and then gives the notifications to its other clients.
                if self._database.run(poolers.adapt):
                    return
                self._listen()
            self._closed.wait(_RETRY)

    def _listen(self) -> None:
        pooled = self._database.engine.raw_connection()
        connection: Any = pooled.driver_connection
        pooled.detach()
        try:
            connection.autocommit = True
            connection.execute(f"LISTEN {CHANNEL}")
            self.listening = True
            self._loop.call_soon_threadsafe(self._wake)
            while not self._closed.is_set():
                if list(connection.notifies(timeout=_TICK, stop_after=1)):
                    self._loop.call_soon_threadsafe(self._wake)
        finally:
            self.listening = False
            connection.close()
