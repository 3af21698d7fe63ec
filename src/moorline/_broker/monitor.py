"""Drives one connection's liveness machine: gives it ticks, and does what it says."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial

from moorline._broker.liveness import Action, Liveness, Operation
from moorline._broker.supervisor import Supervisor
from moorline._core.waiting import Condition
from moorline._transport.interface import Connection, Fault, Silence, receiving

_LOWEST_PRIORITY = -100


class Monitor:
    def __init__(self, liveness: Liveness, owner: Supervisor) -> None:
        #: Each with what gives up its channel.
        self.operations: dict[Operation, Callable[[], None]] = {}
        #: Brings the operations up to date, and returns how many messages have passed so far.
        self.before_tick: Callable[[], int] = lambda: 0
        self.queue_to_probe: Callable[[], str | None] = lambda: None
        self.priority_changed = Condition()
        self._liveness = liveness
        self._owner = owner
        self._messages = self._priority = 0
        self._probes: list[asyncio.Task[None]] = []

    @asynccontextmanager
    async def attempt(self, step: Operation) -> AsyncIterator[None]:
        """Raises ``TimeoutError`` if this try at a step of set-up stays silent for too long."""
        async with asyncio.timeout(None) as timeout:
            self._liveness.opened(step)
            self.operations[step] = lambda: None if timeout.expired() else timeout.reschedule(0)
            try:
                yield
            except Fault:  # a refusal is no silence
                step.end_silence()
                raise
            finally:
                del self.operations[step]
        step.end_silence()
        step.tries = 0

    def tick(self, connection: Connection | None) -> None:
        liveness, before, self._messages = self._liveness, self._messages, self.before_tick()
        queue = self.queue_to_probe() if connection and connection.manages else None
        action, expired = liveness.tick(
            self.operations,
            max(0, self._messages - before),
            blocked=bool(connection and connection.blocked),
            can_probe=queue is not None,
        )
        for operation in expired:
            self.operations[operation]()
        if connection and action is Action.LEAVE:
            connection.abort(Silence("it sends heartbeats, but its queues do not answer"))
        elif connection and queue and liveness.probe and action is Action.PROBE:
            # Earlier probes stay, since any answer will do, however late.
            probe = partial(_probe, connection, queue, liveness.probe)
            self._probes.append(self._owner.start("probe", probe))
        while self._probes and liveness.probe is None:
            self._probes.pop().cancel()
        if self._priority != liveness.priority:
            self._priority = liveness.priority
            self.priority_changed.notify()


async def _probe(connection: Connection, queue: str, probe: Operation) -> None:
    """Joining a quorum queue's consumers is a write to its log."""
    with suppress(Fault):  # a refusal is an answer too
        async with receiving(connection, queue) as receiver:
            await receiver.consume(lambda _: None, 1, priority=_LOWEST_PRIORITY)
    probe.answered = True
