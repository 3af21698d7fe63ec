"""Moves a subscription's events to their partitions, each key's one after another."""

import logging
import math
from collections.abc import Hashable, Sequence

from moorline._broker.backoff import Backoff
from moorline._broker.outgoing import Destination
from moorline._broker.queue_spec import QueueSpec
from moorline._broker.session import Session
from moorline._core import header
from moorline._errors import InvalidMessage, MoorlineError, TooLarge
from moorline._handling.acknowledger import Acknowledger, copy_aside
from moorline._handling.scheduler import Job, Scheduler
from moorline._handling.spool import Spool
from moorline._handling.turn import Turn
from moorline._transport.interface import Delivery, Topology

log = logging.getLogger("moorline")

_AT_ONCE = 256


class Routing(Job):
    __slots__ = ("is_sending", "partition", "turn")

    def __init__(self, delivery: Delivery, key: Hashable, turn: Turn, partition: int) -> None:
        super().__init__(delivery, key)
        self.turn, self.partition, self.is_sending = turn, partition, False


class Router:
    def __init__(
        self,
        session: Session,
        acknowledger: Acknowledger,
        spool: Spool,
        origin: str,
        partitions: Sequence[QueueSpec],
    ) -> None:
        self.scheduler: Scheduler[Routing] = Scheduler(origin, _AT_ONCE, self._move)
        self.scheduler.give_back = lambda job: job.delivery.receiver.abandon()
        self._session, self._acknowledger, self._spool = session, acknowledger, spool
        self._origin, self._queues = origin, [each.queue for each in partitions]
        topology = Topology(queues=tuple(each.declaration for each in partitions))
        self._destination = Destination(f"partitions of {origin}", topology, math.inf, math.inf)

    def submit(self, job: Routing) -> None:
        if not self.scheduler.submit(job):
            self._spool.put(job.delivery)

    def drop_closed(self) -> None:
        """A copy that is still to be sent would arrive after its successor's later ones."""
        for job in self.scheduler.take_waiting(lambda job: not job.turn.is_open):
            self._spool.discard(job.delivery)
        for job, task in self.scheduler.running.items():
            if job.is_sending and not job.delivery.live:
                task.cancel()

    async def _move(self, job: Routing) -> None:
        session, delivery, backoff = self._session, job.delivery, None
        self._spool.take(delivery)
        job.is_sending = True
        mark = {header.REROUTED: True if delivery.redeliveries else None}
        copy = copy_aside(self._queues[job.partition], self._origin, delivery, mark)
        while job.turn.is_certain() or await job.turn.wait_certain():
            try:
                await session.send(self._destination, copy, session.tuning.timeout)
            except (InvalidMessage, TooLarge) as error:
                self._acknowledger.dead_letter(job, self._origin, f"it cannot be moved: {error}")
                return
            except MoorlineError as error:
                log.warning("cannot move an event to %r yet: %s", copy.routing_key, error)
                copy.headers = (copy.headers or {}) | {header.RESENT: True}
                await (backoff := backoff or Backoff()).wait()
            else:
                self._acknowledger.ack(delivery)
                return
