"""Keeps log handlers off a loop thread.

A handler may publish, as oslo.log's ``publish_errors`` does, and so wait for the loop. Run on the
loop, or merely waited for there, it would deadlock.
"""

import asyncio
import contextvars
import logging
import queue
import threading
from collections.abc import Callable
from contextlib import suppress

_BACKLOG = 10_000
_PATIENCE = 1.0
_LOGGERS = "moorline", "asyncio", "proton"

_muted = contextvars.ContextVar("muted", default=False)


def muted(make: Callable[[], asyncio.AbstractEventLoop]) -> asyncio.AbstractEventLoop:
    """A new loop logs its selector's name, and a handler that published that would need a loop."""
    _filter()
    context = contextvars.Context()
    context.run(_muted.set, True)
    return context.run(make)


class LogForwarder:
    """Until it is closed, what our libraries log on ``loop`` is handled in a thread of its own."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._records: queue.Queue[tuple[contextvars.Context, logging.LogRecord] | None]
        self._records = queue.Queue()
        self._thread = threading.Thread(target=self._write, name="moorline log", daemon=True)
        self._thread.start()
        _diversions[loop] = self
        _filter()

    def take(self, record: logging.LogRecord) -> None:
        if self._records.qsize() < _BACKLOG:
            self._records.put((contextvars.copy_context(), record))

    def close(self) -> None:
        del _diversions[self._loop]
        self._records.put(None)
        if self._thread is not threading.current_thread():
            self._thread.join(_PATIENCE)

    def _write(self) -> None:
        for context, record in iter(self._records.get, None):
            with suppress(Exception):  # a handler's own failure must not silence the rest
                context.run(logging.getLogger(record.name).callHandlers, record)


_diversions: dict[asyncio.AbstractEventLoop | None, LogForwarder] = {}


def _filter() -> None:
    for name in _LOGGERS:
        logging.getLogger(name).addFilter(_keep)


def _keep(record: logging.LogRecord) -> bool:
    if _muted.get():
        return False
    if forwarder := _diversions.get(asyncio._get_running_loop()):
        forwarder.take(record)
    return forwarder is None
