"""What the pages share."""

import asyncio
import logging
from collections.abc import Coroutine, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from aiohttp import web

from moorline._app.bus import Bus
from moorline._cli.output import printable

if TYPE_CHECKING:
    from moorline.links import Link
    from moorline.outbox import Outbox

T = TypeVar("T")

log = logging.getLogger("moorline.console")


@dataclass(frozen=True, slots=True)
class Subjects:
    """What the console is told to show."""

    services: Sequence[str] = ()
    management: Sequence[str] = ()
    outboxes: Sequence["Outbox"] = ()
    links: Sequence["Link"] = ()


class Console:
    def __init__(self, bus: Bus, subjects: Subjects, read_only: bool) -> None:
        self.bus = bus
        self.subjects = subjects
        self.read_only = read_only
        self._tasks: set[asyncio.Task[Any]] = set()

    @property
    def services(self) -> list[str]:
        """Those that it has found or was told of, by name."""
        return sorted(self.subjects.services)

    @property
    def broker_trouble(self) -> str | None:
        """Why the broker cannot be reached, if it cannot."""
        return self.bus._link()[0].consuming.trouble

    def dead_count(self, service: str) -> int | None:
        """As of the last sample. None if that is not known."""
        return None

    def sample_soon(self) -> None:
        """After a change, so that the other pages show it."""

    def start(self, name: str, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """For work that outlasts a request. It is cancelled when the console stops."""

        def ended(task: asyncio.Task[T]) -> None:
            self._tasks.remove(task)
            if not task.cancelled() and (error := task.exception()):
                log.error("%s failed", name, exc_info=error)

        self._tasks.add(task := asyncio.create_task(work, name=f"moorline console {name}"))
        task.add_done_callback(ended)
        return task

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)


CONSOLE = web.AppKey("console", Console)


def console_of(request: web.Request) -> Console:
    return request.app[CONSOLE]


def log_change(request: web.Request, what: str) -> None:
    """One line, whatever a sender has put in ``what``."""
    log.info("%s: %s", request.remote, printable(what), extra={"event": "console.change"})
