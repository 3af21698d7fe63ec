"""Holds what should exist on the broker for each consumed queue, and repairs each on its own.

Exchanges, queues and bindings are first declared as one unit, and all again if a step fails: that
survives a broker that is still cleaning up after a dead node. Nothing tells a consumer that a
binding has gone, nor always that its queue has, so both are checked by a schedule. A check
publishes nothing, and deletes no queue or exchange.
"""

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import takewhile

from moorline._broker import supervisor
from moorline._broker.connector import Connector
from moorline._broker.queue_spec import QueueSpec
from moorline._broker.schedule import Check, Schedule
from moorline._core.ids import new_id
from moorline._core.waiting import CLOSE_TIMEOUT, OPERATION_TIMEOUT, at_most
from moorline._transport.interface import (
    Conflict,
    Connection,
    Fault,
    Forbidden,
    NotFound,
    Queue,
    QueueState,
    Receiver,
    Topology,
)

log = logging.getLogger("moorline")

REMOVED_SILENTLY = "the broker removed the queue without telling its consumer"

_PERSISTENT = 2  # so many failures in a row show in health


class Reconciler:
    def __init__(self, connector: Connector, owner: supervisor.Supervisor) -> None:
        self.connector, self.owner = connector, owner
        self.queues: dict[WantedQueue, None] = {}
        #: Above 1 in a large fleet, where every pause and timeout is so many times as long.
        self.stretch = 1.0
        self._turns = asyncio.Semaphore(2)

    def is_crowded(self, source: QueueSpec) -> bool:
        """Whether a dead node's transient queues are too many for RabbitMQ 3 to remove in seconds.

        Whatever names one waits until it has gone, and slows the removal down, even if given up.
        """
        return self.stretch > 1 and source.is_transient

    def turn(self, source: QueueSpec) -> AbstractAsyncContextManager[None]:
        return self._turns if self.is_crowded(source) else nullcontext()

    def tick(self) -> None:
        for each in self.queues:
            each.tick()

    def unconsumed(self, wanted: "WantedQueue") -> tuple[Queue, ...]:
        """Such as the dead letters. Of those that list one, the first looks after it."""
        if len(queues := wanted.source.topology.queues) == 1:
            return ()
        earlier = takewhile(lambda each: each is not wanted, self.queues)
        taken = {q.name for each in earlier if each.receiver for q in each.source.topology.queues}
        taken.update(each.source.queue for each in self.queues)
        return tuple(queue for queue in queues if queue.name not in taken)


class WantedQueue:
    """It is checked while its consumer is attached."""

    def __init__(self, reconciler: Reconciler, source: QueueSpec) -> None:
        self.source = source
        self.receiver: Receiver | None = None
        self.problem: str | None = None
        self.observe: Callable[[QueueState], None] | None = None
        self.lock = asyncio.Lock()  # held while the broker is changing it
        self._reconciler, self._timings = reconciler, reconciler.connector.liveness.timings
        self._now = asyncio.get_running_loop().time
        self._schedule = Schedule(self._timings, self._now())
        self._spare = {"x-moorline-spare": new_id()}  # its own, since others may share the queue
        self._received = 0  # by the last tick
        self._ignored_since = math.inf  # every check since has found a backlog, and nothing came
        self._check: asyncio.Task[None] | None = None
        reconciler.queues[self] = None

    async def declare(self, connection: Connection) -> None:
        async with self._working():
            await self._reconciler.connector.declare(connection, self.source.topology)

    async def hold_name(self, connection: Connection) -> bool:
        """Make sure that a pooled name is still this process's. True if the queue has a new one."""
        if (pooled := self.source.pooled) is None:
            return False
        async with self._working():
            await pooled.claim.hold(connection)
        before, self.source = self.source, pooled.source()
        return self.source.queue != before.queue

    def attached(self, receiver: Receiver, *, again: bool, declared: bool) -> None:
        self.receiver, self._received, self._ignored_since = receiver, 0, math.inf
        self.problem = None if declared else "its bindings are not verified yet"
        rebuild = again and self.source.is_transient
        self._schedule.start(self._now(), declare=not declared, rebuild=rebuild)
        self.tick()

    async def detached(self) -> None:
        self.receiver = None
        if self._check is not None:
            await supervisor.stop(self._check)

    async def remove(self) -> None:
        """RabbitMQ 3.10 drops a connection that deletes a queue while it is being declared."""
        self._reconciler.queues.pop(self, None)
        try:
            async with at_most(CLOSE_TIMEOUT), self.lock:
                pass
        finally:
            await self.detached()

    def tick(self) -> None:
        connection, receiver = self._reconciler.connector.connection, self.receiver
        if not (connection and receiver and self in self._reconciler.queues):
            return
        if deliveries := receiver.received - self._received:
            self._received, self._ignored_since = receiver.received, math.inf
        check = self._schedule.due(self._now(), deliveries, self._reconciler.stretch)
        if check and (self._check is None or self._check.done()):
            work = partial(self._run, check, connection, receiver)
            self._check = self._reconciler.owner.start(f"check of {self.source.queue}", work)

    @asynccontextmanager
    async def _working(self) -> AsyncIterator[None]:
        timeout = OPERATION_TIMEOUT * self._reconciler.stretch
        async with self._reconciler.turn(self.source), asyncio.timeout(timeout), self.lock:
            yield

    async def _run(self, check: Check, connection: Connection, receiver: Receiver) -> None:
        name, schedule = self.source.queue, self._schedule
        try:
            async with self._working():
                await self._repair(check, connection, receiver)
        except (Fault, TimeoutError) as error:
            if isinstance(error, Conflict) and self.source.pooled:  # another has its name
                receiver.abandon(error)
            schedule.failed(self._now())
            if schedule.failures >= _PERSISTENT:
                self.problem = f"its topology is not verified: {str(error) or 'no answer'}"
            if schedule.failures == _PERSISTENT:
                log.warning("subscription to %r: %s; retrying", name, self.problem)
        else:
            if schedule.failures >= _PERSISTENT:
                log.warning("subscription to %r restored", name)
            self.problem = None
            schedule.succeeded(self._now())

    async def _repair(self, check: Check, connection: Connection, receiver: Receiver) -> None:
        """A queue that is missing is not declared here, which would leave it with no consumer."""
        topology = replace(self.source.topology, queues=())
        declare = partial(self._reconciler.connector.declare, connection)
        inspects = self._schedule.is_quiet or self.observe is not None
        if check is Check.REBUILD or (check is Check.ROUTINE and inspects):
            await self._check_consumer(check, connection, receiver)
        try:
            if check is Check.REBUILD:
                await self._rebuild_bindings(connection)
            elif check is Check.DECLARE:  # it was just consumed, but may have other arguments now
                own = (q for q in self.source.topology.queues if q.name == self.source.queue)
                await declare(replace(topology, queues=tuple(own)))
            elif topology.bindings:
                await declare(replace(topology, exchanges=()))
        except NotFound:
            await self._check_consumer(check, connection, receiver)
            await declare(topology)
        if others := self._reconciler.unconsumed(self):  # last: a conflict must stop no binding
            await declare(Topology(queues=others, cure=topology.cure))

    async def _check_consumer(
        self, check: Check, connection: Connection, receiver: Receiver
    ) -> None:
        """End a receiver that the broker has lost, so that its consumer starts afresh.

        RabbitMQ 3.10 can move a consumer back onto the queue that it is deleting. And every node
        that outlives another deletes that one's transient queues by name, with no cancel.
        """
        if not connection.manages:  # it cannot be asked, and tells a consumer by itself
            return
        loss: Fault = NotFound(REMOVED_SILENTLY)
        with suppress(NotFound):
            try:
                state, now = await connection.inspect(receiver.address), self._now()
            except Forbidden:  # RabbitMQ 4.2.6 and 4.3.0 tell only a login that may configure it
                return
            if self.observe is not None:
                self.observe(state)
            if state.consumers or check is not Check.REBUILD:
                elsewhere = self.source.may_feed_others(state.consumers)
                ignored = state.ready and not receiver.unsettled and not elsewhere
                self._ignored_since = min(self._ignored_since, now) if ignored else math.inf
                if now < self._ignored_since + self._timings.stalled_queue:
                    return
                loss = Fault("the queue does not seem to know of this consumer")
        receiver.abandon(loss)
        raise Fault(str(loss))

    async def _rebuild_bindings(self, connection: Connection) -> None:
        """Binding again does not revive a dead binding. A spare routes while each is made anew."""
        topology = self.source.topology
        indexed = connection.manages and any(each.kind == "topic" for each in topology.exchanges)
        if not indexed:
            await connection.declare(Topology(bindings=topology.bindings))
            return
        for binding in topology.bindings:
            spare = replace(binding, arguments={**binding.arguments, **self._spare})
            await connection.declare(Topology(bindings=(spare,)))
            await connection.unbind(binding)
            await connection.declare(Topology(bindings=(binding,)))
            await connection.unbind(spare)
