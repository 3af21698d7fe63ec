"""Moves messages into the delay's levels, and keeps those declared while the messages wait."""

import asyncio
import logging
import math
from collections.abc import Callable
from functools import partial
from typing import Any

from moorline._broker import delays, supervisor
from moorline._broker.backoff import Backoff
from moorline._broker.lock import locked
from moorline._broker.outgoing import Destination
from moorline._broker.session import Session
from moorline._core.waiting import OPERATION_TIMEOUT, Condition, at_most
from moorline._handling.acknowledger import Acknowledger, copy_aside, next_attempt, routing_key_of
from moorline._handling.retry import Again
from moorline._handling.scheduler import Job
from moorline._transport.interface import Connection, Fault, Refused, Topology

log = logging.getLogger("moorline")

_DELAYS = Destination("delays", None, math.inf, math.inf)
_DECLARING = 6 * OPERATION_TIMEOUT  # for some dozens of queues

Headers = dict[str, Any]
_Waiting = tuple[
    Job, float, Callable[[str], None], Headers
]  # and when it is due, by the loop's clock


class Delayer:
    """For messages that are to come back to one ``queue``, or be replayed to their ``origin``."""

    def __init__(
        self, session: Session, acknowledger: Acknowledger, queue: str, origin: str
    ) -> None:
        self._session = session
        self._acknowledger = acknowledger
        self._queue, self._origin = queue, origin
        self._now = session.loop.time
        self._waiting: list[_Waiting] = []  # for their levels to be declared
        self._last_due = -math.inf
        self._declared: tuple[Connection | None, int] = None, 0
        self._changed = Condition()
        self._task: asyncio.Task[None] | None = None

    def postpone(
        self,
        job: Job,
        seconds: float,
        refuse: Callable[[str], None],
        headers: Headers | None = None,
    ) -> None:
        """``refuse`` is told why, if the broker will not delay it."""
        self._last_due = max(self._last_due, due := self._now() + seconds)
        connection, levels = self._declared
        if (
            connection is self._session.consuming.connection
            and delays.levels_for(seconds) <= levels
        ):
            self._move(job, seconds, headers or {})
            return
        self._acknowledger.begin()
        self._waiting.append((job, due, refuse, headers or {}))
        self._changed.notify()
        if self._task is None or self._task.done():
            self._task = self._session.supervisor.start("delays", self._keep_declared)

    async def stop(self) -> None:
        """What still waits for its levels stays unacknowledged, and so goes back to its queue."""
        if self._task is not None:
            await supervisor.stop(self._task)

    def retry(self, job: Job, again: Again, refuse: Callable[[str], None]) -> None:
        self._session.counters.retried += 1
        self.postpone(job, again.delay, refuse, next_attempt(again.attempt))

    def _move(self, job: Job, seconds: float, headers: Headers) -> None:
        exchange, steps = delays.route(seconds, self._queue)
        copy = copy_aside(self._queue, self._origin, job.delivery, headers | steps)
        # With its first key, by which a worker of 0.1.0 would name it.
        copy.exchange, copy.routing_key = exchange, routing_key_of(job.delivery.message)
        self._acknowledger.move(job, _DELAYS, copy)

    async def _keep_declared(self) -> None:
        """Until after the last is due, since it may be waiting for a level that was deleted."""
        connector, backoff, since = self._session.consuming, Backoff(), self._now()
        while True:
            connection, count = await connector.wait_connected(), len(self._waiting)
            levels, started = delays.levels_for(self._last_due - since), self._now()
            try:
                await self._declare(connection, levels)
            except Refused as refusal:
                log.error("cannot delay messages for %r: %s", self._queue, refusal)
                self._release(len(self._waiting), f"it cannot be delayed: {refusal}")
                self._last_due = -math.inf
            except (Fault, TimeoutError):
                await backoff.wait()
                continue
            else:
                self._declared, since = (connection, levels), started
                self._release(count, None)
            if not self._waiting and started > self._last_due:
                self._declared = None, 0
                return
            connection.closed.add_done_callback(wake := partial(_notify, self._changed))
            async with at_most(connector.liveness.timings.check_period * math.ceil(levels / 4)):
                await self._changed.wait_for(partial(self._is_needed, connection))
            connection.closed.remove_done_callback(wake)

    def _is_needed(self, connection: Connection) -> bool:
        return bool(self._waiting) or connection.closed.done()

    async def _declare(self, connection: Connection, levels: int) -> None:
        """In turn, since a queue of RabbitMQ 3.10's has no TTL until its creator has its answer."""
        topology, declare = delays.topology(levels, self._queue), self._session.consuming.declare
        async with asyncio.timeout(_DECLARING):
            if self._session.tuning.declare:
                async with locked(connection, "delay", _DECLARING):
                    await declare(connection, topology)
            else:  # its login may look only for what it publishes to
                await declare(connection, Topology(topology.exchanges[-levels:]))

    def _release(self, count: int, refusal: str | None) -> None:
        released, self._waiting = self._waiting[:count], self._waiting[count:]
        for job, due, refuse, headers in released:
            if job.delivery.live and refusal is None:
                self._move(job, due - self._now(), headers)
            elif job.delivery.live and refusal is not None:
                refuse(refusal)
            self._acknowledger.end()


def _notify(condition: Condition, _: object) -> None:
    condition.notify()
