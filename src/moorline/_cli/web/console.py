"""What the pages share."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from aiohttp import web

from moorline import links
from moorline._app import needs
from moorline._app.bus import Bus
from moorline._cli.output import printable
from moorline._cli.web.history import History
from moorline._cli.web.listing import Lister, Listing
from moorline._cli.web.sampler import Sampler
from moorline._cli.web.snapshot import Snapshot, arrange
from moorline._errors import MoorlineError
from moorline._handling import presence
from moorline._handling.dead_letters import DeadLetters
from moorline._handling.service import Service
from moorline._threads.detached import Detached
from moorline._transport.interface import Topology
from moorline.links import Link
from moorline.links._inspection import parked

if TYPE_CHECKING:
    from moorline.outbox import Outbox
    from moorline.outbox import Status as OutboxStatus

T = TypeVar("T")

log = logging.getLogger("moorline.console")

#: Between samples. The management API's own figures change no more often.
PERIOD = 5.0


@dataclass(frozen=True, slots=True)
class Subjects:
    """What the console is told to show."""

    services: Sequence[str | Service] = ()  # its code tells what queues a service has
    management: Sequence[str] = ()
    outboxes: Sequence["Outbox"] = ()
    links: Sequence[Link] = ()
    listing: Callable[[], Awaitable[Listing]] | None = None  # in place of asking the broker


class Console:
    """It is made on the loop that serves it, and samples from ``open`` until ``stop``."""

    def __init__(self, bus: Bus, subjects: Subjects, read_only: bool) -> None:
        self.bus = bus
        self.subjects = subjects
        self.read_only = read_only
        self.session = bus._link()[0]
        self._told = [each if isinstance(each, str) else each.name for each in subjects.services]
        self._lister = Lister(self.session, subjects.management, _topology(bus, subjects.services))
        self._histories: dict[str, History] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self.broker = Sampler(self._sample, PERIOD)
        self.doctor = Sampler(self._lister.examine, 6 * PERIOD)
        self.outboxes = {
            str(each._database): Sampler(partial(_outbox_status, each, Detached()), PERIOD)
            for each in subjects.outboxes
        }
        self.links = {
            each.name: Sampler(partial(_link_status, each), 3 * PERIOD) for each in subjects.links
        }

    @property
    def services(self) -> list[str]:
        """Those that it has found or was told of, and whatever else has dead letters."""
        if (found := self.broker.value) is None:
            return sorted(self._told)
        return sorted(
            {*(each.name for each in found.services), *filter(found.dead.get, found.dead)}
        )

    @property
    def broker_trouble(self) -> str | None:
        """Why the broker cannot be reached, if it cannot."""
        return self.session.consuming.trouble

    @property
    def why_stale(self) -> str | None:
        """Why the broker's figures are old or missing, once a sample has been tried."""
        return (self.broker_trouble or self.broker.trouble) if self.broker.has_tried else None

    def dead_letters(self, service: str) -> AbstractAsyncContextManager[DeadLetters]:
        """A link's are on its upstream broker."""
        for link in self.subjects.links:
            if service == f"link.{link.name}":
                return parked(link)
        return nullcontext(self.bus.dead_letters(service))

    def dead_count(self, service: str) -> int | None:
        """As of the last sample. None if that is not known."""
        found = self.broker.value
        if found is None or self.why_stale:
            return None
        return next((s.dead for s in found.services if s.name == service), found.dead.get(service))

    def sample_soon(self) -> None:
        """After a change, so that the other pages show it."""
        self.broker.hurry()
        for each in self.links.values():
            each.hurry()

    def open(self) -> None:
        self.session.consuming.start()
        doctor = [self.doctor] if self.subjects.management else []
        samplers: list[Sampler[Any]] = [self.broker, *doctor]
        for each in (*samplers, *self.outboxes.values(), *self.links.values()):
            self.start("sampler", each.run())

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

    async def _sample(self) -> Snapshot:
        listing = await (self.subjects.listing or self._lister.read)()
        return arrange(listing, self._told, self._histories, time.time())


def _topology(bus: Bus, services: Sequence[str | Service]) -> Topology:
    """Of a service that has only a name, all but its subscriptions and schedules."""
    return needs.merged(
        needs.merged(
            (presence.source_for(each).topology, bus._rpc_format.requests(each, None).topology)
        )
        if isinstance(each, str)
        else needs.topology_of(each, (), bus._rpc_format, bus._event_format)
        for each in services
    )


async def _outbox_status(outbox: "Outbox", detached: Detached) -> "OutboxStatus":
    return await detached.call(outbox.status)


async def _link_status(link: Link) -> links.Status:
    if (found := await links.status(link)).upstream != "up":
        raise MoorlineError(found.upstream)
    return found


CONSOLE = web.AppKey("console", Console)


def console_of(request: web.Request) -> Console:
    return request.app[CONSOLE]


def log_change(request: web.Request, what: str) -> None:
    """One line, whatever a sender has put in ``what``."""
    log.info("%s: %s", request.remote, printable(what), extra={"event": "console.change"})
