"""Wakes a relay when PostgreSQL says that an event was committed. Elsewhere, relays poll.

Transactions that notify commit one at a time, so writers notify only a relay that sleeps. It holds
an advisory lock for as long as it does. A writer that gets a share of that lock need not notify:
the relay is polling, and cannot go to sleep until that transaction has ended.
"""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from moorline._database import poolers
from moorline._database.engines import Database
from moorline.outbox._store import CHANNEL, SLEEP_LOCK

_TICK = 0.2  # how soon the thread notices that it is closed
_TICKS_ASLEEP = 150  # then it locks afresh, since a table that is restored has another lock
_RETRY = 1.0
_LOCK = f"SELECT pg_try_advisory_lock({SLEEP_LOCK})"


class Listener:
    def __init__(self, database: Database, wake: Callable[[], None]) -> None:
        self.connected = False
        self.listening = False  # every commit of an event will wake the relay
        self._database = database
        self._wake = wake
        self._loop = asyncio.get_running_loop()
        self._closed = threading.Event()
        self._wanted = threading.Event()
        self._thread = threading.Thread(target=self._run, name="moorline listener", daemon=True)

    def start(self) -> None:
        if self._database.driver == "psycopg" and self._thread.ident is None:
            self._thread.start()

    def request(self) -> None:
        """Try to begin listening. If that succeeds, the relay is woken to look once more."""
        if not self.listening:
            self._wanted.set()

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
            self.connected = True
            while not self._closed.is_set():
                is_wanted = self._wanted.wait(_TICK)
                self._wanted.clear()
                list(connection.notifies(timeout=0))  # some writers always notify
                if is_wanted and connection.execute(_LOCK).fetchone()[0]:
                    self._sleep(connection)
        finally:
            connection.close()
            self.connected = False
            self._set_listening(False)

    def _sleep(self, connection: Any) -> None:
        self._set_listening(True)
        for _ in range(_TICKS_ASLEEP):
            if self._closed.is_set() or list(connection.notifies(timeout=_TICK, stop_after=1)):
                break
        self._set_listening(False)
        connection.execute("SELECT pg_advisory_unlock_all()")

    def _set_listening(self, listening: bool) -> None:
        self.listening = listening
        self._loop.call_soon_threadsafe(self._wake)
