"""How many workers a service has: each consumes one empty queue, which counts them.

The consumers of a queue of work say little. A worker may not read that queue, and one that is
cancelled counts for as long as it holds a message.
"""

import asyncio
import math
from contextlib import suppress

from moorline._broker import declarations
from moorline._broker.consumer import Consumer
from moorline._broker.queue_spec import QueueSpec
from moorline._broker.session import Session
from moorline._core.waiting import CLOSE_TIMEOUT, at_most
from moorline._errors import ConfigError, MoorlineError
from moorline._transport.interface import Feature, Topology

_COUNT_LASTS = 1.0
_RESTART = 60.0  # a worker that is found to have gone is counted for so long


def source_for(service: str) -> QueueSpec:
    queue = declarations.quorum(f"moorline.workers.{service}")
    return QueueSpec(queue.name, Topology(queues=(queue,), needs={Feature.MANAGEMENT: ""}))


class Presence:
    def __init__(self, session: Session, service: str) -> None:
        self._session = session
        self._service = service
        self._source = source_for(service)
        self._consumer: Consumer | None = None
        self._counting = asyncio.Lock()
        self._counted_at, self._workers = -math.inf, 0
        self._fewer_since = math.inf

    async def join(self) -> None:
        """Where the broker or the login does not allow that, the worker counts as the only one."""
        session = self._session
        self._consumer = session.lease(self._source)
        with suppress(ConfigError):
            purpose = f"start serving {self._service}"
            await session.wait_started(self._consumer, session.start_timeout, purpose)

    async def leave(self) -> None:
        if self._consumer is not None:
            await self._consumer.close()

    async def count(self) -> int:
        """This one included. 0 if the broker does not say."""
        now = self._session.loop.time
        async with self._counting:
            if now() > self._counted_at + _COUNT_LASTS:
                found, self._counted_at = await self._ask(), now()
                if found >= self._workers or now() > self._fewer_since + _RESTART:
                    self._workers, self._fewer_since = found, math.inf
                else:
                    self._fewer_since = min(self._fewer_since, now())
        return self._workers

    async def _ask(self) -> int:
        if self._consumer is None or not self._consumer.started:
            return 1
        async with at_most(2 * CLOSE_TIMEOUT, MoorlineError), self._session.borrow() as connection:
            return (await connection.inspect(self._source.queue)).consumers
        return 0
