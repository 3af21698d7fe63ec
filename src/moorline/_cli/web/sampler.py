"""Reading something again and again, so that no page has to wait for it."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from moorline._core.waiting import Condition, at_most
from moorline._errors import MoorlineError
from moorline._transport.interface import Fault

T = TypeVar("T")

log = logging.getLogger("moorline.console")

TIMEOUT = 30.0
_AFTER_TROUBLE = 5.0
_BRIEFLY = 0.5


class Sampler(Generic[T]):
    """A failure leaves the last ``value`` as it was, and ``trouble`` says why it is old.

    One that is ``lazy`` reads only while a page asks for it.
    """

    def __init__(self, read: Callable[[], Awaitable[T]], period: float, lazy: bool = False) -> None:
        self.value: T | None = None
        self.taken_at: float | None = None
        self.trouble: str | None = None
        self._read, self._period, self._lazy = read, period, lazy
        self._wanted, self._hurried = asyncio.Event(), asyncio.Event()
        self._taken = Condition()

    @property
    def has_tried(self) -> bool:
        return self.taken_at is not None or self.trouble is not None

    def want(self) -> None:
        self._wanted.set()

    def hurry(self) -> None:
        self._hurried.set()

    async def refresh(self) -> None:
        """So that the page after a change shows it, unless reading is slow."""
        self.hurry()
        async with at_most(_BRIEFLY):
            await self._taken.wait()

    async def run(self) -> None:
        while True:
            if self._lazy:
                await self._wanted.wait()
            self._hurried.clear()
            self.trouble = await self._take()
            self._wanted.clear()
            self._taken.notify()
            async with at_most(min(self._period, _AFTER_TROUBLE) if self.trouble else self._period):
                await self._hurried.wait()

    async def _take(self) -> str | None:
        try:
            async with asyncio.timeout(TIMEOUT):
                self.value, self.taken_at = await self._read(), time.time()
        except (MoorlineError, Fault) as error:
            return str(error)
        except TimeoutError:
            return f"no answer within {TIMEOUT:g} s"
        except Exception as error:  # or old figures would pass for new ones from now on
            log.exception("taking a sample crashed")
            return f"reading it crashed with {type(error).__name__}: see the console's log"
        return None
