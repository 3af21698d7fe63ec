"""A worker's lease on its claims."""

import asyncio
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from moorline._core.ids import new_id
from moorline._database.engines import Database
from moorline._errors import MoorlineError
from moorline.inbox import _store

# A worker whose event loop has stood still for this many seconds will not finish what it claimed.
_LONGEST_STALL = 300.0


class Lease:
    """Renewed from a thread, since a handler may block the event loop and still finish."""

    def __init__(self, database: Database, seconds: float) -> None:
        self.worker = new_id()
        self._database = database
        self._seconds = seconds
        self._loop = asyncio.get_running_loop()
        self._loop_seen = self._renewed = time.monotonic()
        self._unsteady_until = -math.inf
        self._ended = threading.Event()
        self._renewing = threading.Lock()

    def begin(self) -> None:
        self._database.run_stepwise(_store.renew, self.worker, self._seconds)
        self._renewed = time.monotonic()

    def keep(self, report: Callable[[MoorlineError | None], None]) -> None:
        """Until ``stop``. After each renewal, ``report`` is called on the loop."""

        def on_loop(error: MoorlineError | None) -> None:
            self._loop_seen = time.monotonic()
            if not self._ended.is_set():
                report(error)

        def run() -> None:
            with suppress(RuntimeError):  # the loop has been closed
                while not self._ended.wait(self._seconds / 5):
                    stalled = time.monotonic() - self._loop_seen > _LONGEST_STALL
                    self._loop.call_soon_threadsafe(on_loop, None if stalled else self._renew())

        threading.Thread(target=run, name="moorline inbox lease", daemon=True).start()

    def stop(self) -> None:
        self._ended.set()

    def release(self) -> None:
        with self._renewing:  # or a renewal that is under way would bring it back
            self._database.run_stepwise(_store.leave, self.worker)

    def is_steady(self) -> bool:
        """An outage that held up our renewals held up the others' too. They may still be alive."""
        now = time.monotonic()
        return now - self._renewed < self._seconds / 2 and now >= self._unsteady_until

    def _renew(self) -> MoorlineError | None:
        try:
            with self._renewing:
                if not self._ended.is_set():
                    self._database.run_stepwise(_store.renew, self.worker, self._seconds)
        except MoorlineError as error:
            return error
        if (now := time.monotonic()) - self._renewed >= self._seconds / 2:
            self._unsteady_until = now + self._seconds
        self._renewed = now
        return None
