"""Moves messages into the delay's levels, and keeps those declared while the messages wait."""

import asyncio
import logging
import math
from collections.abc import Callable
from functools import partial

from moorline._broker import delays, supervisor
from moorline._broker.backoff import Backoff
from moorline._broker.lock import locked
from moorline._broker.outgoing import Destination
from moorline._broker.session import Session
from moorline._core.waiting import OPERATION_TIMEOUT, Condition, at_most
from moorline._handling.acknowledger import Acknowledger, copy_aside
from moorline._handling.scheduler import Job
from moorline._transport.interface import Connection, Fault, Refused, Topology

log = logging.getLogger("moorline")

_DELAYS = Destination("delays", None, math.inf, math.inf)
_DECLARING = 6 * OPERATION_TIMEOUT  # for some dozens of queues

_Waiting = tuple[Job, float, Callable[[str], None]]  # and when it is due, by the loop's clock


class Delayer:
    """For messages that are to come back to one queue. Only the levels in use are declared."""

    def __init__(self, session: Session, acknowledger: Acknowledger, queue: str) -> None:
        self._session = session
        self._acknowledger = acknowledger
        self._queue = queue
        self._now = session.loop.time
        self._waiting: list[_Waiting] = []  # for their levels to be declared
        self._last_due = -math.inf
        self._declared: tuple[Connection | None, int] = None, 0
        self._changed = Condition()
        self._stopped = False
        self._task: asyncio.Task[None] | None = None

    def postpone(self, job: Job, seconds: float, refuse: Callable[[str], None]) -> None:
        """``refuse`` is told why, if the broker will not delay it."""
        self._last_due = max(self._last_due, due := self._now() + seconds)
        connection, levels = self._declared
        if (
            connection is self._session.consuming.connection
            and delays.levels_for(seconds) <= levels
        ):
            self._move(job, seconds)
            return
        self._waiting.append((job, due, refuse))
        self._changed.notify()
        if (self._task is None or self._task.done()) and not self._stopped:
            self._task = self._session.supervisor.start("delays", self._keep_declared)

    async def stop(self) -> None:
        """What still waits for its levels stays unacknowledged, and so goes back to its queue."""
        self._stopped = True
        if self._task is not None:
            await supervisor.stop(self._task)

    def _move(self, job: Job, seconds: float) -> None:
        exchange, headers = delays.route(seconds, self._queue)
        copy = copy_aside(self._queue, self._queue, job.delivery, headers)
        copy.exchange = exchange
        self._acknowledger.move(job, _DELAYS, copy)

    async def _keep_declared(self) -> None:
        connector, backoff = self._session.consuming, Backoff()
        while self._waiting or self._now() < self._last_due:
            connection, count = await connector.wait_connected(), len(self._waiting)
            try:
                await self._declare(connection)
            except Refused as refusal:
                log.error("cannot delay messages for %r: %s", self._queue, refusal)
                self._release(count, f"it cannot be delayed: {refusal}")
                self._declared = None, 0
            except (Fault, TimeoutError):
                await backoff.wait()
                continue
            else:
                self._release(count, None)
            connection.closed.add_done_callback(wake := partial(_notify, self._changed))
            async with at_most(connector.liveness.timings.check_period):
                await self._changed.wait_for(partial(self._is_needed, connection))
            connection.closed.remove_done_callback(wake)
        self._declared = None, 0

    def _is_needed(self, connection: Connection) -> bool:
        return bool(self._waiting) or connection.closed.done()

    async def _declare(self, connection: Connection) -> None:
        """In turn, since a queue of RabbitMQ 3.10's has no TTL until its creator has its answer."""
        levels = delays.levels_for(self._last_due - self._now())
        topology, declare = delays.topology(levels, self._queue), self._session.consuming.declare
        async with asyncio.timeout(_DECLARING):
            if self._session.tuning.declare:
                async with locked(connection, "delay", _DECLARING):
                    await declare(connection, topology)
            else:  # its login may look only for what it publishes to
                await declare(connection, Topology(topology.exchanges[-levels:]))
        self._declared = connection, levels

    def _release(self, count: int, refusal: str | None) -> None:
        released, self._waiting = self._waiting[:count], self._waiting[count:]
        for job, due, refuse in released:
            if job.delivery.live and refusal is None:
                self._move(job, due - self._now())
            elif job.delivery.live and refusal is not None:
                refuse(refusal)


def _notify(condition: Condition, _: object) -> None:
    condition.notify()
