"""Runs users' handlers: async ones on the loop, plain ones in threads."""

import asyncio
import inspect
import logging
import sys
import time
import types
from collections.abc import Callable, Coroutine, Generator
from functools import partial
from typing import Any

from moorline._broker import hooks
from moorline._core.health import Counters
from moorline._handling.orm import own_thread, with_fresh_connections
from moorline._threads.nesting import Bridge
from moorline._threads.pool import Result, ThreadPool

log = logging.getLogger("moorline")

#: An async handler that holds the loop for this many seconds is named in a warning.
BLOCKING = 1.0


class NotStarted(Exception):
    """Raised in place of running a handler, with the reason as its argument."""


class HandlerRunner:
    def __init__(self, name: str, counters: Counters) -> None:
        self._threads = ThreadPool(name)
        self._counters = counters
        self.aborting = False  # until then, a cancellation is the handler's own failure

    def bridge(self) -> Bridge:
        return Bridge(self._threads, lambda: self.aborting, with_fresh_connections)

    async def run(
        self, name: str, call: Callable[[], Any], on_loop: bool, bridge: Bridge | None = None
    ) -> Result:
        """The handler's result, or whatever it raised. Only our own cancellation comes through."""
        started = time.monotonic()
        end_orm_thread = own_thread() if "django.db" in sys.modules else None
        try:
            if on_loop:
                result, error = await _watched(call(), name), None
            else:
                if bridge is None:
                    result, error = await self._threads.run(partial(with_fresh_connections, call))
                else:
                    result, error = await bridge.in_thread(call), None
                if inspect.isawaitable(result):  # an async function behind a plain decorator
                    result = await result
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as raised:
            if isinstance(raised, asyncio.CancelledError):
                if self.aborting:
                    raise
                if task := asyncio.current_task():
                    task.uncancel()
            result, error = None, raised
        finally:
            if end_orm_thread is not None:
                end_orm_thread()
        if isinstance(error, NotStarted):
            raise error
        self._counters.handled += 1
        self._counters.failed += error is not None
        if hooks.meter is not None:
            hooks.meter(name, time.monotonic() - started, error is not None)
        if error is not None and hooks.tracer is not None:
            hooks.tracer.failed(error)
        return result, error

    def close(self) -> None:
        self._threads.close()


@types.coroutine
def _watched(coroutine: Coroutine[Any, Any, Any], name: str) -> Generator[Any, Any, Any]:
    """Await ``coroutine``, timing each stretch between its own awaits."""
    resume: Callable[[Any], Any] = coroutine.send
    value = None
    while True:
        started = time.monotonic()
        try:
            awaited = resume(value)
        except StopIteration as returned:
            return returned.value
        finally:
            if (took := time.monotonic() - started) > BLOCKING:
                log.warning(
                    "handler %s blocked the event loop for %.1f s, which holds up heartbeats and "
                    "all other work. Make it a plain function, so that it runs in a thread",
                    name,
                    took,
                )
        try:
            resume, value = coroutine.send, (yield awaited)
        except BaseException as error:
            resume, value = coroutine.throw, error
