"""Shares out the turns on a subscription's partitions, and again as its workers come and go.

Each partition has a single active consumer, so it is free exactly when it counts none.
"""

import asyncio
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

from moorline._broker.consumer import Consumer
from moorline._broker.queue_spec import QueueSpec
from moorline._broker.session import Session
from moorline._handling.shares import Share
from moorline._handling.turn import Turn
from moorline._handling.turns import Holder, Turns
from moorline._transport.interface import Connection, Fault

_PERIOD, _LONGEST_PERIOD = 0.2, 2.0  # between looks. The first is for each worker.
_UNWANTED = 3  # periods. A partition that has been free for so long is taken beyond a share.
_SCAN = 4.0  # between looks at the partitions, while nothing seems to change
_FIRST_DELIVERY = 2.0
_OVERCOUNTED = 300.0  # for so long it keeps partitions that nobody else took


@dataclass(frozen=True, slots=True)
class Members:
    """Two empty queues, whose consumers are counted."""

    every: QueueSpec
    short: QueueSpec  # those that have less than the least share


class Sharing(Turns):
    def __init__(
        self, session: Session, holder: Holder, sources: Sequence[QueueSpec], members: Members
    ) -> None:
        super().__init__(session, holder, sources, [members.every, members.short])
        self._members = members
        self._leases: dict[str, Consumer] = {}
        self._workers = 1
        self._overcounted_until = -math.inf  # as the workers of a node that is down are
        self._free_since: dict[str, float] = {}
        self._scanned_at = self._changed_at = -math.inf
        self._last: Share | None = None

    @property
    def _period(self) -> float:
        return min(_PERIOD * self._workers, _LONGEST_PERIOD)

    @property
    def _open(self) -> list[Turn]:
        return [each for each in self.held.values() if each.is_open]

    async def _pause(self) -> None:
        await asyncio.sleep(self._period * random.uniform(0.5, 1))

    async def _withdraw(self) -> None:
        await asyncio.gather(*(each.close() for each in self._leases.values()))

    def _make_way(self) -> None:
        """The others take what it leaves free."""

    async def _look(self, connection: Connection) -> None:
        for turn in self._open:  # it had messages, so another that came at once is the active one
            consumer = turn.consumer
            is_late = consumer.started and self._now() > consumer.attached_at + _FIRST_DELIVERY
            if is_late and not consumer.received:
                self._give_up(turn)
        before, share = self._workers, await self._share(connection)
        if share.workers != before:
            self._overcounted_until = self._scanned_at = -math.inf
        if share != self._last:
            self._last, self._changed_at = share, self._now()
        if share.room < 0 and self._now() > self._overcounted_until:
            # A partition waits for its running jobs, so those with slow ones stay.
            for turn in sorted(self._open, key=self._holder.busy_since)[share.room :]:
                self._give_up(turn)
        # Where the partitions do not divide evenly, some workers have room for good.
        expects = share.is_short or (share.room > 0 and self._now() < self._changed_at + _SCAN)
        if expects or self._free_since or self._now() > self._scanned_at + _SCAN:
            await self._take(connection, max(0, share.room))
        await self._count_in(self._members.short, replace(share, held=len(self._open)).is_short)

    async def _share(self, connection: Connection) -> Share:
        members = self._members
        await self._count_in(members.every, True)
        workers = (await connection.inspect(members.every.queue)).consumers
        short = (await connection.inspect(members.short.queue)).consumers
        if not workers:  # the queue's leader is away, or does not know of this one yet
            raise Fault("the workers cannot be counted")
        self._workers, others_short = workers, short > (members.short.queue in self._leases)
        return Share(len(self._sources), workers, len(self._open), others_short)

    async def _count_in(self, source: QueueSpec, counts: bool) -> None:
        if counts and source.queue not in self._leases:
            self._leases[source.queue] = lease = self._session.lease(source)
            await lease.wait_started()
        elif not counts and source.queue in self._leases:
            await self._leases[source.queue].close()
            del self._leases[source.queue]

    async def _take(self, connection: Connection, room: int) -> None:
        free, now = await self._free(connection), self._now()
        since = {each.queue: self._free_since.get(each.queue, now) for each in free}
        unwanted = [e for e in free[room:] if now > since[e.queue] + _UNWANTED * self._period]
        if unwanted:
            self._overcounted_until = now + _OVERCOUNTED
        turns = [self._hold(each) for each in (*free[:room], *unwanted)]
        self._free_since = {queue: at for queue, at in since.items() if queue not in self.held}
        await asyncio.gather(*(each.consumer.wait_started() for each in turns))
        self._scanned_at = now

    async def _free(self, connection: Connection) -> list[QueueSpec]:
        others = [each for each in self._sources if each.queue not in self.held]
        random.shuffle(others)
        states = await asyncio.gather(
            *(self._state_of(connection, each) for each in others), return_exceptions=True
        )
        free = []
        for source, state in zip(others, states, strict=True):
            if isinstance(state, BaseException):
                raise state
            free += [source] if state.ready and not state.consumers else []
        return free
