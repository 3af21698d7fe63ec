"""Gives each of some queues to one worker at a time, and shares them out as workers come and go.

A queue's own count of consumers says whether it is free. One that has gone still counts until the
queue has taken back its messages, so its successor gets those first. That needs no argument on the
queue, and also waits for a consumer that takes no turns. A lock keeps two from starting together.
"""

import asyncio
import logging
import math
import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from moorline._broker import supervisor
from moorline._broker.consumer import Consumer
from moorline._broker.lock import locked
from moorline._broker.outgoing import Destination
from moorline._broker.queue_spec import QueueSpec
from moorline._broker.session import Session
from moorline._core.waiting import CLOSE_TIMEOUT, OPERATION_TIMEOUT, Condition
from moorline._errors import ConfigError, MoorlineError, NotSentTimeout
from moorline._handling.presence import Presence
from moorline._handling.shares import Share
from moorline._handling.turn import Turn
from moorline._transport.interface import FILLER, Connection, Fault, Message, NotFound, Refused

log = logging.getLogger("moorline")

_FILLERS = Destination("fillers of ordered queues", retry_returned=None, retry_rejected=None)
_PERIOD, _LONGEST_PERIOD = 0.2, 2.0  # between looks. The first is for each worker of the service.
_UNWANTED = 2 * _LONGEST_PERIOD  # a queue that has been free for so long is taken beyond a share


@dataclass(frozen=True, slots=True)
class Members:
    """Two empty queues, whose consumers are counted."""

    every: QueueSpec
    short: QueueSpec  # those that have less than the least share


class Holder(Protocol):
    """What has the turns."""

    @property
    def lock(self) -> str:
        """The name under which all its workers take them."""

    async def prepare(self, connection: Connection) -> None:
        """Before the queues are declared, and before a turn. It may refuse both."""

    def begin(self, source: QueueSpec) -> Turn: ...

    def busy_since(self, turn: Turn) -> float:
        """When the oldest of its running jobs arrived, or infinity."""

    async def wait_settled(self, turn: Turn) -> None:
        """Until nothing of a closed turn is under way."""


class Turns:
    def __init__(
        self,
        session: Session,
        presence: Presence,
        holder: Holder,
        sources: Sequence[QueueSpec],
        members: Members | None = None,
    ) -> None:
        self.held: dict[str, Turn] = {}  # by queue, until each has ended
        self.trouble: str | None = None
        self._session, self._presence, self._members = session, presence, members
        self._holder, self._sources = holder, sources
        self._now = session.loop.time
        self._is_declared = False
        self._free_since: dict[str, float] = {}
        self._scanned_at = -math.inf
        self._filled_at: dict[str, float] = {}
        self._leases: dict[str, Consumer] = {}  # of the members' queues
        self._endings: set[asyncio.Task[None]] = set()
        self._changed = Condition()
        self._started: asyncio.Future[ConfigError | None] = session.loop.create_future()
        self._task = session.supervisor.start(f"turns on {sources[0].queue}", self._keep_share)
        session.clock.stand_by_for(self._standing_by)

    async def wait_started(self, timeout: float) -> None:
        """Until the queues are declared, and it has taken those that it should."""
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
        leaving = (each.close() for each in self._leases.values())
        await asyncio.gather(*map(supervisor.stop, self._endings), *leaving)

    def _standing_by(self) -> list[str]:
        return [] if self._task.done() or self.trouble else [each.queue for each in self._sources]

    async def _keep_share(self) -> None:
        while True:
            try:
                connection = await self._session.consuming.wait_connected()
                async with asyncio.timeout(3 * OPERATION_TIMEOUT):
                    await self._look(connection)
            except (ConfigError, Refused) as error:
                why = f"cannot consume queue {self._sources[0].queue!r}: {error}"
                if not self._started.done():
                    self._started.set_result(ConfigError(why))
                    return
                if why != self.trouble:
                    log.error("%s; retrying", why)
                self.trouble = why
            except NotFound:
                self._is_declared = False
            except (Fault, MoorlineError, TimeoutError) as error:  # its connector says so too
                log.debug("no turn on %r: %r", self._sources[0].queue, error)
            else:
                self.trouble = None
                if not self._started.done():
                    self._started.set_result(None)
            await self._pause()

    async def _pause(self) -> None:
        if self._members is None and self.held:
            await self._changed.wait_for(lambda: not self.held)
            await asyncio.sleep(random.uniform(0, _PERIOD))
        else:
            period = min(_PERIOD * (await self._presence.count() or 1), _LONGEST_PERIOD)
            await asyncio.sleep(period * random.uniform(0.5, 1))

    async def _look(self, connection: Connection) -> None:
        if not self._is_declared:
            await self._holder.prepare(connection)
            members = (self._members.every, self._members.short) if self._members else ()
            for source in (*members, *self._sources):
                await self._session.consuming.declare(connection, source.topology)
            self._is_declared = True
        share = await self._share(connection)
        if share.room < 0:  # a queue waits for its running jobs, so those with slow ones stay
            turns = (each for each in self.held.values() if each.is_open)
            for turn in sorted(turns, key=self._holder.busy_since)[share.room :]:
                self._give_up(turn)
        if share.room > 0 or self._now() > self._scanned_at + _UNWANTED:
            await self._take(connection, await self._wanted(connection, max(0, share.room)))
        if self._members is not None:
            await self._count_in(self._members.short, replace(share, held=self._open).is_short)

    @property
    def _open(self) -> int:
        return sum(each.is_open for each in self.held.values())

    async def _share(self, connection: Connection) -> Share:
        if (members := self._members) is None:
            return Share(1, 1, self._open, others_short=False)
        await self._count_in(members.every, True)
        workers = (await connection.inspect(members.every.queue)).consumers
        short = (await connection.inspect(members.short.queue)).consumers
        others_short = short > (members.short.queue in self._leases)
        if not workers:  # the queue's leader is away, or does not know of this one yet
            raise Fault("the workers cannot be counted")
        return Share(len(self._sources), workers, self._open, others_short)

    async def _count_in(self, source: QueueSpec, counts: bool) -> None:
        if counts and source.queue not in self._leases:
            self._leases[source.queue] = lease = self._session.lease(source)
            await lease.wait_started()
        elif not counts and source.queue in self._leases:
            await self._leases[source.queue].close()
            del self._leases[source.queue]

    async def _wanted(self, connection: Connection, room: int) -> list[QueueSpec]:
        others = [each for each in self._sources if each.queue not in self.held]
        free, now = await self._free(connection, random.sample(others, len(others))), self._now()
        self._free_since = {each.queue: self._free_since.get(each.queue, now) for each in free}
        self._scanned_at = now
        unwanted = (each for each in free[room:] if now > self._free_since[each.queue] + _UNWANTED)
        return [*free[:room], *unwanted]

    async def _take(self, connection: Connection, sources: list[QueueSpec]) -> None:
        if not sources:
            return
        async with locked(connection, self._holder.lock, OPERATION_TIMEOUT):
            await self._holder.prepare(connection)
            turns = list(map(self._hold, await self._free(connection, sources)))
            try:
                await asyncio.gather(*map(_shown_by_the_queue, turns))
            except BaseException:  # without the lock, one that has yet to attach could be a second
                for turn in turns:
                    self._give_up(turn)
                raise

    def _hold(self, source: QueueSpec) -> Turn:
        turn = self.held[source.queue] = self._holder.begin(source)
        self._free_since.pop(source.queue, None)
        turn.consumer.resumes = self._started.done()
        turn.on_ended = partial(self._forget, source.queue)
        return turn

    def _forget(self, queue: str) -> None:
        del self.held[queue]
        self._changed.notify()

    def _give_up(self, turn: Turn) -> None:
        if turn.is_open:
            turn.close()
            ending = partial(turn.end, partial(self._holder.wait_settled, turn))
            self._endings.add(task := self._session.supervisor.start("end of a turn", ending))
            task.add_done_callback(self._endings.remove)

    async def _free(self, connection: Connection, sources: list[QueueSpec]) -> list[QueueSpec]:
        answers = await asyncio.gather(
            *(self._is_free(connection, each) for each in sources), return_exceptions=True
        )
        for answer in answers:
            if isinstance(answer, BaseException):
                raise answer
        return [each for each, is_free in zip(sources, answers, strict=True) if is_free]

    async def _is_free(self, connection: Connection, source: QueueSpec) -> bool:
        """An empty queue answers as one does that has no leader, so it is given a filler."""
        if source.is_single_active:  # the broker chooses
            return True
        state = await connection.inspect(source.queue)
        filled_at = self._filled_at.get(source.queue, -math.inf)
        if state.is_blank and not source.is_foreign and self._now() > filled_at + CLOSE_TIMEOUT:
            self._filled_at[source.queue] = self._now()
            with suppress(MoorlineError):
                filler = Message("", source.queue, b"", type=FILLER)
                await self._session.send(_FILLERS, filler, CLOSE_TIMEOUT)
            state = await connection.inspect(source.queue)
        return state.ready > 0 and not state.consumers


async def _shown_by_the_queue(turn: Turn) -> None:
    """RabbitMQ answers a consumer before the queue knows of it."""
    await turn.consumer.wait_started()
    await turn.wait_certain()
