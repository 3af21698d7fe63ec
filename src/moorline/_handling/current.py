"""The message that the running code is handling, in its handler's task or thread."""

from contextvars import ContextVar
from typing import Any, Protocol


class Handled(Protocol):
    @property
    def message_id(self) -> str | None: ...

    #: What runs it, until its handler has ended. A task that the handler started may outlive that.
    pipeline: Any


handled: ContextVar[Handled | None] = ContextVar("moorline_handled", default=None)
