"""A worker's side of joined calls: when it asks for them, and what it does with too many.

All the calls of a joined message go to one worker. So a worker invites a caller to join only as
many as it has been answering in a few milliseconds, and only for a method that has just been quick.
If that turns out wrong, the calls that get no slot soon go back to the broker, one by one. And
while slow ones hold slots, the worker takes that many fewer from the service's ordinary queue.
"""

import asyncio
from collections.abc import Callable

from moorline._broker.consumer import Consumer
from moorline._broker.joining import MOST_PARTS
from moorline._broker.session import Session
from moorline._handling.scheduler import Job, Scheduler
from moorline._rpc.receiver import RequestJob

#: A joined call waits no longer for a slot, and one that took longer is not quick.
LONGEST_WAIT = 0.1

_PERIOD = 0.05  # over which answers are counted
_PAUSE = 1.0  # in inviting, after calls were handed back


class Inviter:
    def __init__(
        self,
        session: Session,
        consumer: Consumer,
        ordinary: Consumer,
        scheduler: Scheduler[RequestJob],
        hand_back: Callable[[RequestJob], None],
    ) -> None:
        self._loop, self._liveness = session.loop, session.consuming.liveness
        self._consumer, self._scheduler, self._hand_back = consumer, scheduler, hand_back
        self._ordinary, self._prefetch = ordinary, ordinary.prefetch
        self._size = self._answered = 0
        self._counted_at = self._paused_until = self._loop.time()
        self._timer: asyncio.TimerHandle | None = None

    def size_after(self, job: Job) -> int:
        """How many calls like this one, which it is answering, their caller may join. Or 0."""
        now = self._loop.time()
        self._answered += 1
        if (period := now - self._counted_at) >= _PERIOD:
            size = min(
                MOST_PARTS, int(self._answered / period * self._liveness.timings.joined_work)
            )
            is_troubled = self._consumer.trouble or self._liveness.is_recovering
            self._size = 0 if size < 2 or is_troubled or now < self._paused_until else size
            self._answered, self._counted_at = 0, now
        return self._size if now - job.arrived < LONGEST_WAIT else 0

    def is_joined(self, job: Job) -> bool:
        return job.delivery.receiver.address == self._consumer.address

    def schedule(self, job: RequestJob) -> None:
        if not self._scheduler.submit(job) and self._timer is None:
            self._timer = self._loop.call_later(LONGEST_WAIT, self._hand_back_overdue)

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _hand_back_overdue(self) -> None:
        scheduler, now = self._scheduler, self._loop.time()
        joined = list(filter(self.is_joined, scheduler.jobs()))
        late = {job for job in joined if job.arrived <= now - LONGEST_WAIT}
        slow = late & scheduler.running.keys()
        unwanted = (late - slow) | self._make_room(len(slow))
        for job in scheduler.take_waiting(unwanted.__contains__) if unwanted else ():
            self._size, self._paused_until = 0, now + _PAUSE
            self._hand_back(job)
        self._timer = None
        if joined or self._ordinary.prefetch < self._prefetch:
            oldest = min((job.arrived for job in joined if job not in late), default=now)
            self._timer = self._loop.call_at(oldest + LONGEST_WAIT, self._hand_back_overdue)

    def _make_room(self, taken: int) -> set[RequestJob]:
        """For so many slow calls. Returns the ordinary requests that wait because of them."""
        ordinary, scheduler, room = self._ordinary, self._scheduler, self._prefetch - taken
        held = [j for j in scheduler.jobs() if j.delivery.receiver.address == ordinary.address]
        extra = {job for job in held[max(0, room) :] if taken and job not in scheduler.running}
        if extra or room > ordinary.prefetch:
            ordinary.change_prefetch(max(1, room))
        return extra
