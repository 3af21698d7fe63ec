"""What the status server tells of a process, with the figures that its broker and database have."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from moorline._app.bus import Bus
from moorline._app.worker import Worker
from moorline._broker import declarations
from moorline._core.health import Health
from moorline._core.waiting import at_most
from moorline._errors import MoorlineError
from moorline._transport.interface import Connection, Fault, QueueState
from moorline.links import Runner
from moorline.links._supervisor import LinkSupervisor
from moorline.links._upstream import look

if TYPE_CHECKING:
    from moorline.outbox import Status

_TIMEOUT = 2.0


@dataclass(frozen=True, slots=True)
class LinkFigures:
    state: str
    backlog: int | None  # None if the upstream cannot be asked
    parked: int | None
    forwarded: int | None  # None unless this runner is the one at work


@dataclass(frozen=True, slots=True)
class Figures:
    ready: bool
    problems: list[str]
    health: Health | None
    queues: dict[str, QueueState | None]
    outbox: "Status | None"
    links: dict[str, LinkFigures]


def problems(bus: Bus | None, runner: Runner | None) -> list[str]:
    """Why the process is not ready. It does no I/O."""
    found = [*bus.health().problems] if bus else []
    if bus is not None and not found:
        found += [each.trouble for each in bus._workers if each.trouble]
    for name, (link, _) in runner._links.items() if runner else ():
        if link.state not in ("running", "standby"):
            leader = link.leader
            why = link.refusal or (leader and (leader.trouble or leader.record.last_error))
            found.append(f"link {name} is {link.state}" + (f": {why}" if why else ""))
    return found


async def gather(bus: Bus | None, runner: Runner | None) -> Figures:
    links = {name: link for name, (link, _) in runner._links.items()} if runner else {}
    queues, outbox, counts = await asyncio.gather(
        _queues_of(bus), _outbox_of(bus), asyncio.gather(*map(_link, links.values()))
    )
    found = problems(bus, runner)
    health = bus.health() if bus else None
    return Figures(not found, found, health, queues, outbox, dict(zip(links, counts, strict=True)))


async def _queues_of(bus: Bus | None) -> dict[str, QueueState | None]:
    if bus is None or bus._opened is None:
        return {}
    services = [each.service.name for each in bus._workers if isinstance(each, Worker)]
    names = [
        *bus.health().subscriptions,
        *(declarations.dead_letters(each).name for each in services),
    ]
    states = await _inspect(bus._opened[0].consuming.connection, names)
    return dict(zip(names, states, strict=True))


async def _outbox_of(bus: Bus | None) -> "Status | None":
    for each in bus._workers if bus else ():
        if not isinstance(each, Worker):
            with suppress(MoorlineError, TimeoutError):
                return await asyncio.wait_for(each.status(), _TIMEOUT)
    return None


async def _link(link: LinkSupervisor) -> LinkFigures:
    names = [link.queues.source, link.queues.parked.name]
    source, parked = await _inspect(link.upstream, names)
    leader = link.leader
    return LinkFigures(
        link.state,
        None if source is None else source.ready + (leader.in_hand if leader else 0),
        None if parked is None else parked.ready,
        leader.record.forwarded if leader else None,
    )


async def _inspect(connection: Connection | None, names: list[str]) -> list[QueueState | None]:
    found: list[QueueState | None] = []
    async with at_most(_TIMEOUT, Fault):
        for name in names if connection else ():
            assert connection is not None
            found.append(await look(connection, name))
    return found + [None] * (len(names) - len(found))
