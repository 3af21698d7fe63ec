"""Django's connections around a handler. It is in use only if the application has imported it."""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def with_fresh_connections(call: Callable[[], T]) -> T:
    """Runs in the handler's thread."""
    return call()
