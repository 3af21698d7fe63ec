"""Work for the database, done in threads, and how long it has gone unanswered."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from moorline._threads.pool import ThreadPool

T = TypeVar("T")

_SILENCE = 10.0


class Queries:
    """A lock, a frozen server or a pooler without one raises no error, but stops work too."""

    def __init__(self, name: str) -> None:
        self._threads = ThreadPool(name)
        self._now = asyncio.get_running_loop().time
        self._open: dict[object, float] = {}  # with when each began, oldest first

    async def call(self, function: Callable[..., T], *arguments: Any) -> T:
        self._open[query := object()] = self._now()
        try:
            return await self._threads.call(function, *arguments)
        finally:
            del self._open[query]

    @property
    def silence(self) -> str | None:
        now = self._now()
        waited = now - next(iter(self._open.values()), now)
        return f"the database has not answered for {waited:.0f} s" if waited > _SILENCE else None

    def close(self) -> None:
        self._threads.close()
