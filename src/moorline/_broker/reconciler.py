"""Holds what should exist on the broker for each consumed queue, and repairs each on its own.

Exchanges, queues and bindings are declared as one unit, and all again if a step fails: that
survives a broker that is still cleaning up after a dead node. Nothing tells a consumer that a
binding has gone, nor always that its queue has, so both are checked by a schedule. A check
publishes nothing, and deletes no queue or exchange.
"""

import asyncio
import logging
import math
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import takewhile

from moorline._broker import supervisor
from moorline._broker.connector import CLOSE_TIMEOUT, OPERATION_TIMEOUT, Connector
from moorline._broker.queue_spec import QueueSpec
from moorline._broker.schedule import Check, Schedule
from moorline._core.ids import new_id
from moorline._transport.interface import (
    Connection,
    Fault,
    NotFound,
    Queue,
    QueueState,
    Receiver,
    Topology,
)

log = logging.getLogger("moorline")

UNTOLD = "the broker removed the queue without telling its consumer"

_PERSISTENT = 2  # so many failures in a row show in health


@dataclass(eq=False, slots=True)
class WantedQueue:
    source: QueueSpec
    schedule: Schedule
    receiver: Receiver | None = None  # its consumer's, once that is attached
    problem: str | None = None
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)  # held while it is being changed
    id: str = field(default_factory=new_id)
    received: int = 0  # by the last tick
    ignored_since: float = math.inf  # every check since has found a backlog, and nothing came
    check: asyncio.Task[None] | None = None


class Reconciler:
    def __init__(self, connector: Connector, owner: supervisor.Supervisor) -> None:
        self._connector = connector
        self._timings = connector.liveness.timings
        self._owner = owner
        self._queues: dict[WantedQueue, None] = {}

    def add(self, source: QueueSpec) -> WantedQueue:
        self._queues[wanted := WantedQueue(source, Schedule(self._timings))] = None
        return wanted

    async def remove(self, wanted: WantedQueue) -> None:
        """RabbitMQ 3.10 drops a connection that deletes a queue while it is being declared."""
        self._queues.pop(wanted, None)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(CLOSE_TIMEOUT), wanted.lock:
                    pass
        finally:
            await self.detached(wanted)

    async def declare(self, wanted: WantedQueue, connection: Connection) -> None:
        async with asyncio.timeout(OPERATION_TIMEOUT), wanted.lock:
            await connection.declare(wanted.source.topology)

    def attached(
        self, wanted: WantedQueue, receiver: Receiver, *, again: bool, declared: bool
    ) -> None:
        wanted.receiver, wanted.received, wanted.ignored_since = receiver, 0, math.inf
        wanted.problem = None if declared else "its bindings are not verified yet"
        if again:
            wanted.schedule.reattached(declared=declared, transient=wanted.source.is_transient)
            self._start_if_due(wanted)

    async def detached(self, wanted: WantedQueue) -> None:
        wanted.receiver = None
        if wanted.check is not None:
            await supervisor.stop(wanted.check)

    def tick(self) -> None:
        for wanted in self._queues:
            if (receiver := wanted.receiver) is not None:
                wanted.schedule.tick(receiver.received - wanted.received)
                if receiver.received != wanted.received:
                    wanted.received, wanted.ignored_since = receiver.received, math.inf
                self._start_if_due(wanted)

    def _start_if_due(self, wanted: WantedQueue) -> None:
        connection, check = self._connector.connection, wanted.schedule.due
        idle = wanted.check is None or wanted.check.done()
        if check and idle and connection and connection.manages and wanted in self._queues:
            work = partial(self._run, wanted, check, connection)
            wanted.check = self._owner.start(f"check of {wanted.source.queue}", work)

    async def _run(self, wanted: WantedQueue, check: Check, connection: Connection) -> None:
        name, schedule = wanted.source.queue, wanted.schedule
        try:
            async with wanted.lock, asyncio.timeout(OPERATION_TIMEOUT):
                if check is Check.DECLARE:
                    await connection.declare(wanted.source.topology)
                else:
                    await self._repair(wanted, check, connection)
        except (Fault, TimeoutError) as error:
            schedule.failed()
            if schedule.failures >= _PERSISTENT:
                wanted.problem = f"its bindings are not verified: {str(error) or 'no answer'}"
            if schedule.failures == _PERSISTENT:
                log.warning("subscription to %r: %s; retrying", name, wanted.problem)
        else:
            if schedule.failures >= _PERSISTENT:
                log.warning("subscription to %r restored", name)
            wanted.problem = None
            schedule.succeeded()

    async def _repair(self, wanted: WantedQueue, check: Check, connection: Connection) -> None:
        """The consumed queue is never declared here, which would leave it without its consumer."""
        topology, others = wanted.source.topology, self._other_queues(wanted)
        if check is Check.REBUILD or wanted.schedule.is_quiet:
            await self._check_consumer(wanted, check, connection)
        try:
            if check is Check.REBUILD:
                await _rebuild_bindings(wanted, connection)
            elif others or topology.bindings:
                await connection.declare(replace(topology, exchanges=(), queues=others))
        except NotFound:
            await self._check_consumer(wanted, check, connection)
            await connection.declare(replace(topology, queues=others))

    async def _check_consumer(
        self, wanted: WantedQueue, check: Check, connection: Connection
    ) -> None:
        """End a receiver that the broker has lost, so that its consumer starts afresh.

        RabbitMQ 3.10 can move a consumer back onto the queue that it is deleting. And every node
        that outlives another deletes that one's transient queues by name, with no cancel.
        """
        source, receiver, now = wanted.source, wanted.receiver, asyncio.get_running_loop().time()
        assert receiver is not None
        state: QueueState | None = None
        with suppress(NotFound):
            state = await connection.inspect(receiver.address)
        if state is None or (check is Check.REBUILD and not state.consumers):
            loss: Fault = NotFound(UNTOLD)
        else:
            standing_by = state.consumers and source.is_single_active
            ignored = state.ready and not (receiver.unsettled or standing_by or source.stream)
            wanted.ignored_since = min(wanted.ignored_since, now) if ignored else math.inf
            if now < wanted.ignored_since + self._timings.stalled_queue:
                return
            loss = Fault("the queue does not seem to know of this consumer")
        receiver.abandon(loss)
        raise Fault(str(loss))

    def _other_queues(self, wanted: WantedQueue) -> tuple[Queue, ...]:
        """Such as the dead letters. Of those that list one, the first looks after it."""
        if len(queues := wanted.source.topology.queues) == 1:
            return ()
        earlier = takewhile(lambda each: each is not wanted, self._queues)
        taken = {queue.name for each in earlier for queue in each.source.topology.queues}
        taken.update(each.source.queue for each in self._queues)
        return tuple(queue for queue in queues if queue.name not in taken)


async def _rebuild_bindings(wanted: WantedQueue, connection: Connection) -> None:
    """Binding again does not revive a dead one. A spare routes while each is made anew."""
    for binding in wanted.source.topology.bindings:
        spare = replace(binding, arguments={**binding.arguments, "x-moorline-spare": wanted.id})
        await connection.declare(Topology(bindings=(spare,)))
        await connection.unbind(binding)
        await connection.declare(Topology(bindings=(binding,)))
        await connection.unbind(spare)
