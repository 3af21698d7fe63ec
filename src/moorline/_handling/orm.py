"""Django's connections around a handler. It is in use only if the application has imported it."""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")


def with_fresh_connections(call: Callable[[], T]) -> T:
    """Runs in the handler's thread, and does there what Django does around a request."""
    if "django.db" in sys.modules:
        _close_connections()
    try:
        return call()
    finally:
        if "django.db" in sys.modules:
            _close_connections()


def own_thread() -> Callable[[], None]:
    """As under ASGI, the async ORM gets a thread for each run. Returns what ends it."""
    from asgiref.sync import SyncToAsync, ThreadSensitiveContext

    # Not by "async with", which would end in a wait that a time limit could interrupt.
    context = ThreadSensitiveContext()  # type: ignore[no-untyped-call,unused-ignore]
    token = SyncToAsync.thread_sensitive_context.set(context)

    def end() -> None:
        # The first query starts the thread, so a handler that made none pays for none.
        if thread := SyncToAsync.context_to_thread_executor.pop(context, None):
            thread.submit(_close_connections, keep_persistent=False)
            thread.shutdown(wait=False)
        with suppress(ValueError):  # the collector is closing it, in some other context
            SyncToAsync.thread_sensitive_context.reset(token)

    return end


def _close_connections(keep_persistent: bool = True) -> None:
    from django.conf import settings
    from django.db import Error, connections

    for connection in connections.all(initialized_only=True) if settings.configured else ():
        connection.queries_log.clear()
        # Whatever CONN_HEALTH_CHECKS says, or after a restart of the database each idle thread
        # would fail once, and one message could use up its attempts on them.
        connection.health_check_enabled = True
        with suppress(Error):  # it is closed all the same, and the handler's outcome stands
            if keep_persistent:
                connection.close_if_unusable_or_obsolete()
            else:
                connection.close()
