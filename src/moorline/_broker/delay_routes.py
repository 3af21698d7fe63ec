"""Declares the delay's levels and their bindings to targets, and keeps them while messages wait.

What has been declared stays usable through a reconnect, and is verified in the background: on a
damaged cluster, declaring can take a minute.
"""

import asyncio
import logging
import math
import random
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace

from moorline._broker import delays
from moorline._broker.backoff import Backoff
from moorline._broker.connector import Connector
from moorline._broker.deadlines import Deadlines
from moorline._broker.delays import Target
from moorline._broker.lock import locked
from moorline._broker.supervisor import Supervisor
from moorline._core.waiting import OPERATION_TIMEOUT, Condition, at_most
from moorline._errors import ConfigError, MoorlineError, NotSent, NotSentTimeout, Undeliverable
from moorline._transport.interface import (
    Connection,
    Fault,
    Forbidden,
    NotFound,
    Queue,
    Refused,
    Topology,
)

log = logging.getLogger("moorline")

_DECLARING = 6 * OPERATION_TIMEOUT  # for some dozens of queues

Ready = Callable[[MoorlineError | None], None]


class DelayRoutes:
    def __init__(self, connector: Connector, owner: Supervisor, declares: bool) -> None:
        self._connector = connector
        self._owner = owner
        self._declares = declares
        self._now = asyncio.get_running_loop().time
        self._levels = 0  # that are declared
        self._bound: dict[Target, float] = {}  # with when its last message is due
        self._waiting: dict[Ready, tuple[Target, float]] = {}
        self._deadlines: Deadlines[Ready] = Deadlines(self._expire)
        self._changed = Condition()
        self._task: asyncio.Task[None] | None = None

    @property
    def is_awaited(self) -> bool:
        return bool(self._waiting)

    def reserve(self, target: Target, seconds: float) -> bool:
        """Whether such a message can be sent now. If so, its route is kept until it is due."""
        if target not in self._bound or delays.levels_for(seconds) > self._levels:
            return False
        self._bound[target] = max(self._bound[target], self._now() + seconds)
        return True

    def prepare(
        self, target: Target, seconds: float, ready: Ready, timeout: float = math.inf
    ) -> None:
        """``ready`` is called later, unless it is withdrawn: once reserved, or with why not."""
        self._waiting[ready] = target, seconds
        self._deadlines.set(ready, self._now() + timeout)
        self._changed.notify()
        if self._task is None or self._task.done():
            self._task = self._owner.start("routes of delays", self._run)

    def withdraw(self, ready: Ready) -> bool:
        self._deadlines.remove(ready)
        return self._waiting.pop(ready, None) is not None

    def doubt(self) -> None:
        """The broker has shown a level to be missing, so the next message declares them again."""
        self._levels = 0

    def close(self) -> None:
        self._answer(list(self._waiting), NotSent("the bus was closed"))
        self._deadlines.close()

    async def _run(self) -> None:
        backoff, checked_on, next_check = Backoff(), None, math.inf
        while self._waiting or self._bound:
            try:
                connection = await self._connector.wait_connected()
                if not self._bound:
                    checked_on, next_check = connection, math.inf
                async with asyncio.timeout(_DECLARING):
                    if self._waiting:
                        await self._add(connection)
                    elif connection is not checked_on or self._now() >= next_check:
                        await self._check(connection)
                        checked_on, next_check = connection, math.inf
                    else:
                        next_check = min(next_check, self._now() + self._period)
            except ConfigError as error:  # from connecting
                self._answer(list(self._waiting), error)
                await backoff.wait()
            except (Fault, TimeoutError):
                await backoff.wait()
            else:
                backoff = Backoff()
                if connection is checked_on and next_check < math.inf:
                    await self._wait_needed(connection, next_check)
        self._levels = 0

    @property
    def _period(self) -> float:
        return self._connector.liveness.timings.check_period * max(1, math.ceil(self._levels / 4))

    async def _wait_needed(self, connection: Connection, until: float) -> None:
        def wake(_: object) -> None:
            self._changed.notify()

        connection.closed.add_done_callback(wake)
        try:
            async with at_most(until - self._now()):
                await self._changed.wait_for(lambda: self._waiting or connection.closed.done())
        finally:
            connection.closed.remove_done_callback(wake)

    async def _add(self, connection: Connection) -> None:
        """For any one target, so that one whose queue is down holds up no other."""
        target = random.choice(list(self._waiting.values()))[0]
        wanted = {ready: wait for ready, (to, wait) in self._waiting.items() if to == target}
        levels = delays.levels_for(max(wanted.values()))
        try:
            if levels > self._levels:
                await self._declare_levels(connection, levels)
                self._levels = levels
            await self._bind(connection, target)
        except Undeliverable as error:
            self._answer(list(wanted), error)
        except Refused as refusal:
            self._answer(list(wanted), ConfigError(str(refusal)))
        else:
            self._bound.setdefault(target, self._now())
            self._answer([r for r, each in self._waiting.items() if self.reserve(*each)], None)

    async def _check(self, connection: Connection) -> None:
        """Until after the last is due, since it may be waiting for a level that was deleted."""
        started = self._now()
        levels = delays.levels_for(max(self._bound.values()) - started)
        try:
            await self._declare_levels(connection, max(levels, self._levels))
        except Refused as refusal:
            log.error("cannot declare the queues of delays: %s", refusal)
            self._bound.clear()
        for target in list(self._bound):
            try:
                await self._bind(connection, target)
            except (Refused, Undeliverable) as error:
                log.warning("delayed messages have no route: %s", error)
                del self._bound[target]
        self._bound = {target: due for target, due in self._bound.items() if due >= started}

    async def _declare_levels(self, connection: Connection, levels: int) -> None:
        """In turn, since a queue of RabbitMQ 3.10's has no TTL until its creator has its answer."""
        topology = delays.of_levels(levels)
        if not self._declares:  # its login may look only for what it publishes to
            topology = Topology(topology.exchanges[-levels:], needs=topology.needs)
        async with locked(connection, "delay", _DECLARING) if self._declares else nullcontext():
            await self._connector.declare(connection, topology)

    async def _bind(self, connection: Connection, target: Target) -> None:
        if isinstance(target, str):
            await _look_for_queue(connection, target)
        topology = delays.of_target(target)
        if not self._declares:
            topology = replace(topology, queues=(), bindings=())
        await self._connector.declare(connection, topology)

    def _expire(self, ready: Ready) -> None:
        why = self._connector.trouble or "the broker is slow to declare its queues"
        self._answer([ready], NotSentTimeout(f"the delayed message was not sent in time: {why}"))

    def _answer(self, waiting: list[Ready], error: MoorlineError | None) -> None:
        for ready in waiting:
            if self.withdraw(ready):
                ready(error)


async def _look_for_queue(connection: Connection, name: str) -> None:
    try:
        await connection.declare(Topology(queues=(Queue(name, passive=True),)))
    except Forbidden:  # from RabbitMQ 4.2.6, even to look takes a permission
        pass
    except NotFound as fault:
        if fault.is_passing:
            raise
        raise Undeliverable(
            f"there is no queue {name!r} to delay a message for. Check the name, and that its "
            "service has run against this broker"
        ) from None
