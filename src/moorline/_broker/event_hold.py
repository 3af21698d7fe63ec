"""Holds events back after the broker has come back empty, until workers have subscribed again.

The first process to return declares ``moorline.events`` anew, so that tells the others nothing.
They go by markers instead: exchanges that carry no message. Their names are a stored format.

- ``settled`` is declared ``resubscribe_wait`` after it was found missing. With it, nobody holds.
- Until then each bus keeps a marker of its own, which nobody else would declare again.
- A bus that finds its marker gone holds, and declares ``lost`` for those that start later.

Only looking comes before the first event on a connection. The broker answers that locally, whereas
a new exchange can take a minute on a damaged cluster.
"""

import asyncio
import logging
import math
from contextlib import suppress

from moorline._broker import supervisor
from moorline._broker.backoff import LONGEST, Backoff
from moorline._broker.connector import Connector
from moorline._broker.declaring import has_exchange
from moorline._broker.liveness import Operation
from moorline._core.ids import new_id
from moorline._core.waiting import CLOSE_TIMEOUT, OPERATION_TIMEOUT, Condition, at_most
from moorline._errors import ConfigError
from moorline._transport.interface import (
    Binding,
    Connection,
    Exchange,
    Fault,
    Refused,
    Topology,
)

log = logging.getLogger("moorline")

_SETTLED = Exchange("moorline.marker.settled", "fanout")
_LOST = "moorline.marker.lost"
# The other markers are bound to this one and go with it, even those of processes that were killed.
_TEMPORARY = Exchange("moorline.marker.temporary", "fanout", auto_delete=True)

_LOOKS = 10  # during a hold, for whether a process that returned earlier has ended it
#: A bus may find the broker one back-off after its return, and then needs a confirm.
GRACE = LONGEST + 2.0


class EventHold:
    def __init__(self, connector: Connector, owner: supervisor.Supervisor, wait: float) -> None:
        self.until = -math.inf
        #: The exchange that events go to, once declared. For a login that may not use markers.
        self.exchange: str | None = None
        self._connector = connector
        self._owner = owner
        self._wait = wait
        self._now = asyncio.get_running_loop().time
        self._own = f"moorline.marker.{new_id()}"
        self._marker: str | None = None  # one that the broker is known to have had
        self._settles_at = math.inf
        self._checked: Connection | None = None
        self._changed = Condition()
        self._busy = asyncio.Lock()  # held through what must not be cut short
        self._task: asyncio.Task[None] | None = None

    @property
    def reason(self) -> str | None:
        if self._now() >= self.until:
            return None
        return (
            f"it came back empty, so events wait up to {self._wait:g} s for workers to subscribe "
            "again (resubscribe_wait)"
        )

    def start(self) -> None:
        if self._wait and (self._task is None or self._task.done()):
            self._task = self._owner.start("check for an empty broker", self._run)

    async def wait_released(self, connection: Connection) -> None:
        """Return once events may be sent on this connection. Raises a ``Fault`` if it closes."""
        self.start()
        while self._wait and (self._checked is not connection or self.reason):
            if connection.closed.done():
                raise Fault("the connection has closed")
            async with at_most(self.until - self._now() if self.reason else None):
                await self._changed.wait()

    async def close(self) -> None:
        if self._task is None:
            return
        async with at_most(0 if self._connector.trouble else CLOSE_TIMEOUT, Fault), self._busy:
            await supervisor.stop(self._task)
            if self._marker == self._own and (connection := self._connector.connection):
                await connection.unbind(_temporary(self._own).bindings[0])

    async def _run(self) -> None:
        with suppress(ConfigError):  # which whoever uses the connection is told
            while True:
                connection = await self._connector.wait_connected()
                connection.closed.add_done_callback(lambda _: self._changed.notify())
                if not connection.manages:  # its queues are not ours to declare again
                    self._release(connection)
                await self._keep_markers(connection)

    async def _keep_markers(self, connection: Connection) -> None:
        backoff, step = Backoff(), Operation()
        while not connection.closed.done():
            try:
                if self._checked is not connection:
                    async with self._connector.monitor.attempt(step):
                        await self._check(connection)
                    self._release(connection)
                if connection.manages and self._marker != _SETTLED.name:
                    await self._settle(connection)
                await asyncio.wait([connection.closed])
            except (Fault, TimeoutError):
                if not connection.closed.done():
                    await backoff.wait()

    async def _check(self, connection: Connection) -> None:
        if self._marker is not None and await _has(connection, self._marker):
            return
        if await _has(connection, _SETTLED.name):
            self._marker, self.until = _SETTLED.name, -math.inf
            return
        gone = self._marker is not None or bool(
            self.exchange and not await _has(connection, self.exchange)
        )
        lost = gone or (not self.reason and await _has(connection, _LOST))
        if gone:
            self._marker = self.exchange = None
        self._settles_at = self._now() + self._wait
        if lost:
            self.until = self._settles_at
            log.warning("the broker at %s: %s", self._connector.address, self.reason)

    async def _settle(self, connection: Connection) -> None:
        with suppress(Refused):
            if self.reason:
                await self._declare(connection, _temporary(_LOST))
            if self._marker is None:
                await self._declare(connection, _temporary(self._own))
                self._marker = self._own
        while (left := self._settles_at - self._now()) > 0:
            pause = min(left, self._wait / _LOOKS) if self.reason else left
            if (await asyncio.wait([connection.closed], timeout=pause))[0]:
                return
            async with asyncio.timeout(OPERATION_TIMEOUT):
                if self.reason and await _has(connection, _SETTLED.name):
                    self._settles_at = self.until = self._now()
                    self._changed.notify()
        async with asyncio.timeout(OPERATION_TIMEOUT):
            with suppress(Refused):
                await connection.declare(Topology((_SETTLED,)))
                # Not by a last unbinding. On RabbitMQ 4.3, a binding that crosses the deletion of
                # its source leaves an exchange that can be neither listed nor declared.
                await connection.delete_exchange(_TEMPORARY.name)
            if await _has(connection, _SETTLED.name):
                self._marker = _SETTLED.name

    async def _declare(self, connection: Connection, topology: Topology) -> None:
        async with asyncio.timeout(OPERATION_TIMEOUT), self._busy:
            await connection.declare(topology)

    def _release(self, connection: Connection) -> None:
        self._checked = connection
        self._changed.notify()


def _temporary(name: str) -> Topology:
    return Topology(
        (_TEMPORARY, Exchange(name, "fanout", auto_delete=True)),
        bindings=(Binding(name, _TEMPORARY.name, "", to_exchange=True),),
    )


async def _has(connection: Connection, exchange: str) -> bool:
    """False also if this login may not know."""
    with suppress(Refused):
        return await has_exchange(connection, exchange)
    return False
