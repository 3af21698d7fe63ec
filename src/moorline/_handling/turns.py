"""A worker's turns on some queues. A subclass says when it takes one.

A successor must not start before the queue has taken back what its predecessor held. A count of no
consumers proves that. But a consumer whose node is down counts until that node returns, unless the
queue has a single active one.
"""

import asyncio
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Protocol

from moorline._broker import supervisor
from moorline._broker.backoff import Backoff
from moorline._broker.queue_spec import QueueSpec
from moorline._broker.session import Session
from moorline._core.waiting import CLOSE_TIMEOUT, OPERATION_TIMEOUT, Condition
from moorline._errors import ConfigError, MoorlineError, NotSentTimeout
from moorline._handling.turn import Turn, send_filler
from moorline._transport.interface import (
    Connection,
    Fault,
    NotFound,
    QueueState,
    Refused,
)

log = logging.getLogger("moorline")


class Holder(Protocol):
    """What has the turns."""

    async def prepare(self, connection: Connection) -> None:
        """Before the queues are declared, and before a turn. It may refuse both."""

    def begin(self, source: QueueSpec) -> Turn: ...

    def busy_since(self, turn: Turn) -> float:
        """When the oldest of its running jobs arrived, or infinity."""

    async def wait_settled(self, turn: Turn) -> None:
        """Until nothing of a closed turn is under way."""


class Turns(ABC):
    """``helpers`` are the other queues that it needs."""

    def __init__(
        self,
        session: Session,
        holder: Holder,
        sources: Sequence[QueueSpec],
        helpers: Sequence[QueueSpec],
    ) -> None:
        self.held: dict[str, Turn] = {}  # by queue, until each has ended
        self.trouble: str | None = None
        self._session, self._holder = session, holder
        self._sources, self._helpers = sources, helpers
        self._now = session.loop.time
        self._filled_at: dict[str, float] = {}
        self._endings: set[asyncio.Task[None]] = set()
        self._changed = Condition()
        self._started: asyncio.Future[ConfigError | None] = session.loop.create_future()
        self._task = session.supervisor.start(f"turns on {sources[0].queue}", self._keep_looking)
        session.clock.stand_by_for(self._standing_by)

    async def wait_started(self, timeout: float) -> None:
        """Until the queues are declared, and it has had a first look at them."""
        await asyncio.wait([self._started], timeout=timeout)
        if not self._started.done():
            why = self._session.consuming.trouble or self.trouble or "the broker does not answer"
            queue = self._sources[0].queue
            raise NotSentTimeout(
                f"could not start consuming {queue!r} within {timeout:.3g} s: {why}"
            )
        if (refusal := self._started.result()) is not None:
            raise refusal

    def leave(self) -> None:
        """Take no more, and give up each queue once its running work is settled."""
        self._task.cancel()
        for turn in list(self.held.values()):
            self._give_up(turn)

    async def stop(self) -> None:
        self.leave()
        await asyncio.wait([self._task, *self._endings], timeout=2 * CLOSE_TIMEOUT)
        await asyncio.gather(*map(supervisor.stop, self._endings))
        await self._withdraw()

    @abstractmethod
    async def _look(self, connection: Connection) -> None:
        """Take and give up turns."""

    @abstractmethod
    async def _pause(self) -> None: ...

    @abstractmethod
    async def _withdraw(self) -> None:
        """From the helper queues."""

    @abstractmethod
    def _make_way(self) -> None:
        """It has been refused, and another worker may be fit."""

    def _standing_by(self) -> list[str]:
        return [] if self._task.done() or self.trouble else [each.queue for each in self._sources]

    async def _keep_looking(self) -> None:
        backoff, is_declared = Backoff(), False
        while True:
            try:
                connection = await self._session.consuming.wait_connected()
                if not is_declared:
                    await self._declare(connection)
                is_declared = True
                async with asyncio.timeout(OPERATION_TIMEOUT):
                    await self._look(connection)
            except (ConfigError, Refused) as error:
                why = f"cannot consume queue {self._sources[0].queue!r}: {error}"
                if not self._started.done():
                    self._started.set_result(ConfigError(why))
                    return
                if why != self.trouble:
                    log.error("%s; retrying", why)
                self.trouble = why
                self._make_way()
            except (Fault, MoorlineError, TimeoutError) as error:  # its connector says so too
                log.debug("no turn on %r: %r", self._sources[0].queue, error)
                is_declared = is_declared and not isinstance(error, NotFound)
            else:
                self.trouble, backoff = None, Backoff()
                if not self._started.done():
                    self._started.set_result(None)
                await self._pause()
                continue
            await backoff.wait()

    async def _declare(self, connection: Connection) -> None:
        async with asyncio.timeout(OPERATION_TIMEOUT):
            await self._holder.prepare(connection)
        for source in (*self._sources, *self._helpers):
            async with asyncio.timeout(OPERATION_TIMEOUT):
                await self._session.consuming.declare(connection, source.topology)

    def _hold(self, source: QueueSpec, others: int = 0) -> Turn:
        turn = self.held[source.queue] = self._holder.begin(source)
        turn.others, turn.on_replaced = others, partial(self._give_up, turn)
        turn.consumer.resumes = self._started.done()
        turn.on_ended = partial(self._forget, source.queue)
        return turn

    def _forget(self, queue: str) -> None:
        del self.held[queue]
        self._changed.notify()

    def _give_up(self, turn: Turn) -> None:
        if turn.is_open:
            turn.close()
            ending = partial(self._end, turn)
            self._endings.add(task := self._session.supervisor.start("end of a turn", ending))
            task.add_done_callback(self._endings.remove)

    async def _end(self, turn: Turn) -> None:
        await turn.end(partial(self._holder.wait_settled, turn))

    async def _state_of(self, connection: Connection, source: QueueSpec) -> QueueState:
        """An empty queue answers as one does that has no leader, so it is given a filler."""
        state = await connection.inspect(source.queue)
        filled_at = self._filled_at.get(source.queue, -math.inf)
        if state.is_blank and not source.is_foreign and self._now() > filled_at + CLOSE_TIMEOUT:
            self._filled_at[source.queue] = self._now()
            await send_filler(self._session, source.queue)
            state = await connection.inspect(source.queue)
        return state
