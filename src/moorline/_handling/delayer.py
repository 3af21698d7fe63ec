"""Moves the messages that a worker holds into the delay's levels."""

import math
from collections.abc import Callable
from typing import Any

from moorline._broker import delays
from moorline._broker.delay_routes import Ready
from moorline._broker.outgoing import Destination
from moorline._broker.session import Session
from moorline._errors import MoorlineError
from moorline._handling.acknowledger import Acknowledger, copy_aside, next_attempt, routing_key_of
from moorline._handling.retry import Again
from moorline._handling.scheduler import Job

_DELAYS = Destination("delays", None, math.inf, math.inf)

Headers = dict[str, Any]


class Delayer:
    """For messages that are to come back to one ``queue``, or be replayed to their ``origin``."""

    def __init__(
        self, session: Session, acknowledger: Acknowledger, queue: str, origin: str
    ) -> None:
        self._session = session
        self._acknowledger = acknowledger
        self._queue, self._origin = queue, origin
        self._waiting: set[Ready] = set()  # for their levels to be declared

    def postpone(
        self,
        job: Job,
        seconds: float,
        refuse: Callable[[str], None],
        headers: Headers | None = None,
    ) -> None:
        """``refuse`` is told why, if the broker will not delay it."""
        routes, now = self._session.delay_routes, self._session.loop.time
        if routes.reserve(self._queue, seconds):
            self._move(job, seconds, headers or {})
            return
        due = now() + seconds

        def ready(error: MoorlineError | None) -> None:
            self._waiting.remove(ready)
            if job.delivery.live and error is None:
                self._move(job, due - now(), headers or {})
            elif job.delivery.live:
                refuse(f"it cannot be delayed: {error}")
            self._acknowledger.end()

        self._acknowledger.begin()
        self._waiting.add(ready)
        routes.prepare(self._queue, seconds, ready)

    async def stop(self) -> None:
        """What still waits for its levels stays unacknowledged, and so goes back to its queue."""
        while self._waiting:
            self._session.delay_routes.withdraw(self._waiting.pop())
            self._acknowledger.end()

    def retry(self, job: Job, again: Again, refuse: Callable[[str], None]) -> None:
        self._session.counters.retried += 1
        self.postpone(job, again.delay, refuse, next_attempt(again.attempt))

    def _move(self, job: Job, seconds: float, headers: Headers) -> None:
        exchange, steps = delays.route(seconds, self._queue)
        copy = copy_aside(self._queue, self._origin, job.delivery, headers | steps)
        # With its first key, by which a worker of 0.1.0 would name it.
        copy.exchange, copy.routing_key = exchange, routing_key_of(job.delivery.message)
        self._acknowledger.move(job, _DELAYS, copy)
