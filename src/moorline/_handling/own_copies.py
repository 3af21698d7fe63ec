"""Holds back a worker's own copy of a message until the broker has dropped the original.

A copy often arrives before its confirm. If it killed the worker then, the original would come back
beside it, and each of the two would go on to kill workers and be copied.
"""

from moorline._broker.session import Session
from moorline._core.waiting import OPERATION_TIMEOUT, Condition, at_most
from moorline._errors import MoorlineError
from moorline._handling.acknowledger import Then
from moorline._transport.interface import Deliver, Delivery, receiving


class OwnCopies:
    """Of one queue that a worker both moves messages to and consumes. Its deliveries keep order."""

    def __init__(self, session: Session, queue: str, deliver: Deliver) -> None:
        self._session, self._queue, self._deliver = session, queue, deliver
        self._begun = self._ended = 0  # moves
        self._changed = Condition()
        self._held: list[Delivery] | None = None

    def begin_move(self) -> Then:
        """Call what this returns when the move has ended."""
        self._begun += 1
        if self._held is None:
            self._held = []
            self._session.supervisor.start(f"moves to {self._queue}", self._release)
        return self._end_move

    def deliver(self, delivery: Delivery) -> None:
        if self._held is None:
            self._deliver(delivery)
        else:
            self._held.append(delivery)

    def _end_move(self, _moved: bool) -> None:
        self._ended += 1
        self._changed.notify()

    async def _release(self) -> None:
        known = 0
        while known < self._begun:
            await self._changed.wait_for(lambda: self._ended == self._begun)
            known = self._ended
            await self._wait_acks_arrived()
        held, self._held = self._held or (), None
        for delivery in held:
            if delivery.live:
                self._deliver(delivery)

    async def _wait_acks_arrived(self) -> None:
        """Nothing answers an acknowledgement, but opening a channel after it takes a round trip."""
        async with (
            at_most(OPERATION_TIMEOUT, MoorlineError),
            self._session.borrow() as connection,
            receiving(connection, self._queue),
        ):
            pass
