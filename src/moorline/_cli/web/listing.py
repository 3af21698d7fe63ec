"""Asking a broker for its queues' figures. Neither way consumes or takes a message."""

import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import dropwhile
from typing import Any

from moorline._broker import delays, management, policies
from moorline._broker.management import Row
from moorline._broker.session import Session
from moorline._cli.doctor import cluster
from moorline._cli.doctor.findings import Finding
from moorline._core.settings import Endpoint
from moorline._events.topology import EXCHANGE
from moorline._threads.detached import Detached
from moorline._transport.interface import (
    Binding,
    Connection,
    Fault,
    Forbidden,
    NotFound,
    Queue,
    Topology,
)

DEAD = "moorline.dead."

_LAST_HOUR = {"lengths_age": 3600, "lengths_incr": 60}
_MISSING_FOR = 30.0  # the broker logs an error whenever it is asked for a queue that it lacks


@dataclass(frozen=True, slots=True)
class Figures:
    """Of one queue. What is not known is None."""

    name: str
    arguments: Mapping[str, Any]
    ready: int | None = None
    held: int | None = None  # by consumers
    consumers: int | None = None
    rate: float | None = None  # acknowledgements a second
    past: Sequence[tuple[float, int]] = ()  # times and backlogs, if the broker was asked for them

    @property
    def total(self) -> int | None:
        return None if self.ready is None else self.ready + (self.held or 0)


@dataclass(frozen=True, slots=True)
class Listing:
    queues: Sequence[Figures]
    bindings: Sequence[Binding]  # of the exchange of events
    is_complete: bool = True  # and not only of the queues that were asked for
    findings: Sequence[Finding] = ()


class Lister:
    """Through the management API or, while that fails, by asking for each queue that it knows."""

    def __init__(self, session: Session, urls: Sequence[str], told: Topology) -> None:
        self._session, self._urls, self._told = session, urls, told
        self._detached = Detached()
        self._listed: Listing | None = None
        self._last: dict[str, Figures] = {}
        self._blank: set[str] = set()
        self._missing: dict[str, float] = {}

    async def read(self) -> Listing:
        findings = []
        if self._urls:
            try:
                api = management.Api(self._urls, await self._endpoint())
                self._listed = await self._detached.call(partial(_list, api, not self._listed))
                return self._listed
            except Fault as fault:
                findings.append(cluster.unreadable("the management API", fault))
        listed = self._listed or Listing((), ())
        known = {each.name: Queue(each.name, each.arguments) for each in listed.queues}
        known |= {each.name: each for each in self._told.queues}
        connection = await self._session.consuming.wait_connected(0)
        queues = await self._inspect(connection, filter(_is_shared, known.values()))
        self._last = {each.name: each for each in queues}
        bindings = [each for each in self._told.bindings if each.exchange == EXCHANGE.name]
        return Listing(queues, listed.bindings or bindings, False, findings)

    async def examine(self) -> list[Finding]:
        """As ``moorline doctor`` does."""
        hosts = len(self._session.settings.url.hosts)
        return await self._detached.call(
            partial(cluster.examine, self._urls, await self._endpoint(), hosts)
        )

    async def _endpoint(self) -> Endpoint:
        settings = self._session.settings
        return await settings.endpoint(settings.url.hosts[0], "console", self._detached.call)

    async def _inspect(self, connection: Connection, queues: Iterable[Queue]) -> list[Figures]:
        found = {each.name: await self._look(connection, each) for each in queues}
        for level in delays.of_levels(delays.LEVELS).queues:  # which are declared from the shortest
            found[level.name] = found.get(level.name) or await self._look(connection, level)
            if found[level.name] is None:
                break
        return list(filter(None, found.values()))

    async def _look(self, connection: Connection, queue: Queue) -> Figures | None:
        name, unknown = queue.name, Figures(queue.name, queue.arguments)
        if time.monotonic() < self._missing.get(name, 0):
            return None
        try:
            state = await connection.inspect(name)
        except Forbidden:
            return unknown
        except NotFound as missing:
            if missing.is_passing:
                return unknown
            self._missing[name] = time.monotonic() + _MISSING_FOR
            return None
        # A queue that is only slow to answer seems blank, so that is believed the second time.
        is_doubtful = state.is_blank and name not in self._blank and name in self._last
        (self._blank.add if state.is_blank else self._blank.discard)(name)
        if is_doubtful or (name.startswith(DEAD) and state.consumers):  # a reader holds letters
            return self._last.get(name, unknown)
        return replace(unknown, ready=state.ready, consumers=state.consumers)


def _is_shared(queue: Queue) -> bool:
    """Asking for any other might keep it from expiring."""
    is_ours = "x-delivery-limit" in queue.arguments
    return queue.passive or (is_ours and "x-expires" not in queue.arguments)


def _list(api: management.Api, with_past: bool) -> Listing:
    rows = api.get(list[Row], "queues", api.vhost, **(_LAST_HOUR if with_past else {}))
    has_events = any(each["name"].startswith(f"{EXCHANGE.name}.") for each in rows)
    findings = [cluster.of_backlogs([each for each in rows if _is_foreign(each)])]
    with suppress(Fault):  # it takes the monitoring tag, which the doctor's findings say
        nodes = api.get(list[Row], "nodes")
        findings += cluster.of_nodes(nodes, len(nodes))
    bindings = api.bindings_from(EXCHANGE.name) if has_events else []
    return Listing(list(map(_figures, rows)), bindings, True, findings)


def _is_foreign(row: Row) -> bool:
    return not policies.QueueInfo(row["name"], dict(row["arguments"])).is_ours


def _figures(row: Row) -> Figures:
    """A new queue has none yet, and one without a majority has none that can be believed."""
    unknown = Figures(row["name"], dict(row["arguments"]))
    if row.get("messages_ready") is None or row.get("state") in ("down", "minority", "stopped"):
        return unknown
    samples = row.get("messages_details", {}).get("samples", ())
    past = sorted((each["timestamp"] / 1000, each["sample"]) for each in samples)
    return replace(
        unknown,
        ready=row["messages_ready"],
        held=row.get("messages_unacknowledged"),
        consumers=row.get("consumers"),
        rate=dict(row.get("message_stats") or ()).get("ack_details", {}).get("rate", 0.0),
        past=list(dropwhile(lambda each: not each[1], past)),  # zeros from before it existed
    )
