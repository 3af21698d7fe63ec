"""Lets one copy of a delayed cast run, whichever workers get the copies.

When a node fails, the broker may dead-letter a message twice and mark neither copy. So a delayed
cast is sent marked as a copy, which no worker runs on its word, and with a ticket. A worker runs it
only if it is the first to write that ticket in the service's ledger.

The ledger is the messages of a queue that feeds one consumer at a time. In its turn a worker reads
them and publishes their sum, with its tickets. When that comes back to it, it has seen all that was
written earlier, even by a worker that has been cut off. It acknowledges only what its own message
includes, so the next in turn misses nothing.
"""

import asyncio
import logging
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from moorline._broker import supervisor
from moorline._broker.backoff import Backoff
from moorline._broker.outgoing import Destination
from moorline._broker.session import Session
from moorline._core.ids import new_id
from moorline._core.waiting import OPERATION_TIMEOUT, Condition
from moorline._errors import ConfigError, MoorlineError
from moorline._handling.acknowledger import Acknowledger
from moorline._handling.scheduler import Job
from moorline._rpc.admission import Claim
from moorline._rpc.format import RpcFormat
from moorline._rpc.tickets import Ledger, Ticket
from moorline._transport.interface import (
    Connection,
    Delivery,
    Fault,
    Message,
    Receiver,
    Refused,
    Topology,
)

log = logging.getLogger("moorline")

J = TypeVar("J", bound=Job)

_LEDGERS = Destination("ledgers")
_PREFETCH = 1000  # far more than the queue holds


class Claims(Generic[J]):
    def __init__(
        self,
        session: Session,
        acknowledger: Acknowledger,
        service: str,
        decided: Callable[[J, Claim], None],
    ) -> None:
        self._session = session
        self._acknowledger = acknowledger
        self._topology = Topology(queues=(RpcFormat.claims(service),))
        self._queue = self._topology.queues[0].name
        self._decided = decided
        self._waiting: dict[J, Ticket] = {}
        self._declared = False
        self._task: asyncio.Task[None] | None = None

    def claim(self, job: J, text: str) -> None:
        if (ticket := Ticket.parse(text)) is None:
            self._decided(job, Claim.LOST)
            return
        self._waiting[job] = ticket
        if self._task is None or self._task.done():
            self._task = self._session.supervisor.start(f"claims on {self._queue}", self._run)

    def give_up_waiting(self) -> None:
        """Those that are being written are still decided, and the acknowledger waits for that."""
        self._decide(self._take_live(), Claim.UNMADE)

    async def stop(self) -> None:
        if self._task is not None:
            await supervisor.stop(self._task)

    async def _run(self) -> None:
        backoff = Backoff()
        while self._waiting:
            try:
                await self._take_turn(await self._session.consuming.wait_connected())
            except (Refused, ConfigError) as refusal:
                if not self._declared:
                    log.error("cannot run delayed casts without an inbox: %s", refusal)
                    self._decide(self._take_live(), Claim.LOST)
                self._declared = False
            except (Fault, MoorlineError, TimeoutError):
                self._declared = False
                await backoff.wait()

    async def _take_turn(self, connection: Connection) -> None:
        async with asyncio.timeout(OPERATION_TIMEOUT):
            if not self._declared:
                await self._session.consuming.declare(connection, self._topology)
                # RabbitMQ 3.10 disconnects a consumer of a queue that another is still creating.
                await self._write(b"")
            receiver = await connection.receiver(self._queue)
        try:
            turn = _Turn(receiver)
            async with asyncio.timeout(OPERATION_TIMEOUT):
                await receiver.consume(turn.keep, _PREFETCH)
                await self._write(b"")  # so that the turn shows, even if the ledger is new
                await turn.wait_for(lambda: turn.has_begun)
            self._declared = True
            await self._claim_waiting(turn)
        finally:
            # With a reason it is not cancelled first, which could start the next worker's turn
            # before the ledger was back in its queue.
            receiver.abandon(Fault("its turn is over"))

    async def _claim_waiting(self, turn: "_Turn") -> None:
        if not (tickets := self._take_live()):
            return
        ours = Ledger().merged(*(ledger for _, ledger in turn.read))
        # By the worker's clock too, or a sender's that is fast would have others' casts forgotten.
        now = int(self._session.clock.time() // 60)
        ours = ours.trimmed(min(now, *(each.minute for each in tickets.values())))
        for ticket in tickets.values():
            ours.add(ticket)
        self._acknowledger.begin()
        try:
            async with asyncio.timeout(OPERATION_TIMEOUT):
                earlier = await turn.before(await self._write(ours.encode()))
        except BaseException:  # if it was written after all, they will have lost
            self._waiting = tickets | self._waiting
            raise
        else:
            for delivery, ledger in earlier:
                if ours.merged(ledger) == ours:
                    delivery.receiver.ack(delivery.tag)
            claimed = Ledger().merged(*(ledger for _, ledger in earlier))
            for job, ticket in tickets.items():
                self._decided(job, Claim.LOST if claimed.has(ticket) else Claim.WON)
                claimed.add(ticket)
        finally:
            self._acknowledger.end()

    async def _write(self, body: bytes) -> str:
        id = new_id()
        await self._session.send(_LEDGERS, Message("", self._queue, body, id), OPERATION_TIMEOUT)
        return id

    def _take_live(self) -> dict[J, Ticket]:
        taken, self._waiting = self._waiting, {}
        self._decide([job for job in taken if not job.delivery.live], Claim.UNMADE)
        return {job: ticket for job, ticket in taken.items() if job.delivery.live}

    def _decide(self, jobs: Iterable[J], claim: Claim) -> None:
        for job in jobs:
            self._decided(job, claim)


class _Turn:
    """What one consumer of the ledger's queue has been given."""

    def __init__(self, receiver: Receiver) -> None:
        self.has_begun = False
        self.read: list[tuple[Delivery, Ledger]] = []
        self._receiver = receiver
        self._changed = Condition()
        receiver.closed.add_done_callback(lambda _: self._changed.notify())

    def keep(self, delivery: Delivery) -> None:
        self.has_begun = True
        if delivery.message.body:
            self.read.append((delivery, Ledger.decode(delivery.message.body)))
        else:
            self._receiver.ack(delivery.tag)
        self._changed.notify()

    async def before(self, id: str) -> list[tuple[Delivery, Ledger]]:
        """All that precedes the message with this id, once that has arrived."""

        def ids() -> list[str | None]:
            return [delivery.message.message_id for delivery, _ in self.read]

        await self.wait_for(lambda: id in ids())
        return self.read[: ids().index(id)]

    async def wait_for(self, condition: Callable[[], bool]) -> None:
        await self._changed.wait_for(lambda: condition() or self._receiver.closed.done())
        if not condition():
            raise self._receiver.closed.result()
