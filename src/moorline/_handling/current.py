"""The message that the running code is handling, in its handler's task or thread."""

from contextvars import ContextVar
from typing import Protocol


class Handled(Protocol):
    @property
    def message_id(self) -> str | None: ...


handled: ContextVar[Handled | None] = ContextVar("moorline_handled", default=None)
