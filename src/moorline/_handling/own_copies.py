"""Holds back a worker's own copy of a message until the broker has dropped the original.

A copy often arrives before its confirm. If it killed the worker then, the original would come back
beside it, and each of the two would go on to kill workers and be copied.

Nothing else is held, and nothing for long: a move may be waiting for this very queue to drain.
"""

import asyncio
from collections import Counter
from functools import partial

from moorline._broker.session import Session
from moorline._core.waiting import OPERATION_TIMEOUT, Condition, at_most
from moorline._errors import MoorlineError
from moorline._handling.acknowledger import Acknowledger, Then
from moorline._transport.interface import Deliver, Delivery

_Key = tuple[str | None, bytes]  # what a copy has in common with its original


class OwnCopies:
    """Of one queue that a worker both moves messages to and consumes."""

    def __init__(
        self, session: Session, acknowledger: Acknowledger, queue: str, deliver: Deliver
    ) -> None:
        self._session, self._acknowledger = session, acknowledger
        self._queue, self._deliver = queue, deliver
        self._held: dict[_Key, list[Delivery]] = {}  # for each message that is being moved
        self._moves: Counter[_Key] = Counter()  # two subscriptions may each move the same event
        self._moved: list[_Key] = []
        self._changed = Condition()
        self._task: asyncio.Task[None] | None = None

    def begin_move(self, original: Delivery) -> Then:
        """Call what this returns when the move has ended."""
        self._held.setdefault(key := _key_of(original), [])
        self._moves[key] += 1
        if self._task is None or self._task.done():
            self._task = self._session.supervisor.start(f"moves to {self._queue}", self._release)
        return partial(self._end_move, key)

    def deliver(self, delivery: Delivery) -> None:
        if self._held and (key := _key_of(delivery)) in self._held:
            self._held[key].append(delivery)
        else:
            self._deliver(delivery)

    def _end_move(self, key: _Key, _succeeded: bool) -> None:
        if key in self._held:
            self._moved.append(key)
            self._changed.notify()

    async def _release(self) -> None:
        while self._held:
            async with at_most(OPERATION_TIMEOUT):
                await self._changed.wait_for(lambda: self._moved)
            keys, self._moved = self._moved or list(self._moves.elements()), []
            await self._wait_acks_arrived()
            self._moves -= Counter(keys)
            for key in [each for each in keys if each not in self._moves]:
                for copy in self._held.pop(key, ()):
                    if copy.live:
                        self._deliver(copy)
        self._moved.clear()

    async def _wait_acks_arrived(self) -> None:
        async with at_most(OPERATION_TIMEOUT, MoorlineError):
            await self._acknowledger.wait_released()
            async with self._session.borrow() as connection:
                await connection.round_trip(self._queue)


def _key_of(delivery: Delivery) -> _Key:
    return delivery.message.message_id, delivery.message.body
