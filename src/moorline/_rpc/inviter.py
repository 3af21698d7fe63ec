"""A worker's side of joined calls: when it asks for them, and what it does with too many.

All the calls of a joined message go to one worker. So a worker invites a caller to join only as
many as it has been answering in a few milliseconds, and only for a method that has just been quick.
If that turns out wrong, the calls that get no slot soon go back to the broker, one by one. So do
the ordinary requests whose slots slow ones have taken, since a prefetch cannot be lowered safely.
"""

import asyncio
from collections.abc import Callable

from moorline._broker.consumer import Consumer
from moorline._broker.joining import MOST_PARTS
from moorline._broker.session import Session
from moorline._core import header
from moorline._handling.scheduler import Job, Scheduler
from moorline._rpc.receiver import RequestJob

#: A joined call waits no longer for a slot, and one that took longer is not quick.
LONGEST_WAIT = 0.1

_PERIOD = 0.05  # over which answers are counted
_PAUSE = 5.0  # in inviting, once this worker or another has handed calls back


class Inviter:
    def __init__(
        self,
        session: Session,
        consumer: Consumer,
        scheduler: Scheduler[RequestJob],
        hand_back: Callable[[RequestJob], None],
    ) -> None:
        self._loop, self._liveness = session.loop, session.consuming.liveness
        self._consumer, self._scheduler, self._hand_back = consumer, scheduler, hand_back
        self._size = self._answered = 0
        self._counted_at = self._paused_until = self._loop.time()
        self._timer: asyncio.TimerHandle | None = None

    def size_after(self, job: Job) -> int:
        """How many calls like this one, which it is answering, their caller may join. Or 0."""
        now = self._loop.time()
        self._answered += 1
        if header.QUEUE in (job.delivery.message.headers or ()):
            self._pause()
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
        """Behind joined calls, single requests would drain only a prefetch at a time."""
        is_joined = self.is_joined(job)
        if is_joined and self._scheduler.stalled_for() > LONGEST_WAIT:
            self._pause()
            self._hand_back(job)
        elif not self._scheduler.submit(job, yields=is_joined) and self._timer is None:
            self._timer = self._loop.call_later(LONGEST_WAIT, self._hand_back_overdue)

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _pause(self) -> None:
        self._size, self._paused_until = 0, self._loop.time() + _PAUSE

    def _hand_back_overdue(self) -> None:
        scheduler, now = self._scheduler, self._loop.time()
        jobs = sorted(scheduler.jobs(), key=lambda job: job.place)
        waiting = [job for job in jobs if job not in scheduler.running]
        joined = set(filter(self.is_joined, jobs))
        late = {job for job in jobs if job.arrived <= now - LONGEST_WAIT}

        # Each slow joined call has taken the slot of one ordinary request, of which the newest go.
        slow = joined & late & scheduler.running.keys()
        ordinary = [job for job in reversed(waiting) if job.queue.handoff and job not in joined]
        displaced = set(ordinary[: len(slow)])
        if overdue := late & ((joined - slow) | displaced):
            for job in scheduler.take_waiting(overdue.__contains__):
                self._pause()
                self._hand_back(job)

        self._timer = None
        if joined and waiting:  # look again when the next one is late
            oldest = next((job.arrived for job in jobs if job not in late), now)
            due = max(oldest + LONGEST_WAIT, now + LONGEST_WAIT / 10)
            self._timer = self._loop.call_at(due, self._hand_back_overdue)
