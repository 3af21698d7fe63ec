"""Offers a message that this worker's code does not know to the other workers of its queue.

While a service is being deployed, old and new code read the same queues. A worker that cannot take
a message adds its id to a header and puts the message back, which uses up no attempt. The message
is refused only once as many workers have declined it as the queue has consumers.
"""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from functools import partial

from moorline import _headers, _queues
from moorline._errors import MoorlineError
from moorline._ids import new_id
from moorline._session.connector import CLOSE_TIMEOUT
from moorline._session.session import Session
from moorline._work.scheduler import Job
from moorline._work.settler import Settler, route_to

MAX_OFFERS = 200

_OFFERS_OF_A_CALL = 4  # for each consumer
_DELAY = 1000  # milliseconds
_COUNT_LASTS = 1.0
_LOOKS, _BETWEEN_LOOKS = 3, 0.015  # a consumer is missing for a moment while its prefetch changes


class Step(Enum):
    OFFER = auto()
    OFFER_LATER = auto()  # those who have not seen it are busy
    REFUSE = auto()


def next_step(declined: list[str], worker: str, consumers: int, *, is_call: bool) -> Step:
    """``consumers`` is 0 if the queue did not say. A call never waits: its caller does."""
    seen = worker in declined
    if consumers == 1 or len(declined) >= MAX_OFFERS:
        return Step.REFUSE
    if seen and 0 < consumers <= len(set(declined)):
        return Step.REFUSE
    if is_call:
        return Step.OFFER if len(declined) < _OFFERS_OF_A_CALL * consumers else Step.REFUSE
    return Step.OFFER_LATER if seen else Step.OFFER


class Handoff:
    """For one queue."""

    def __init__(self, session: Session, settler: Settler, queue: str) -> None:
        self._session = session
        self._settler = settler
        self._queue = queue
        self._id = new_id()[:8]
        waits = _queues.forwarding_to(queue) | {"x-message-ttl": _DELAY}
        self._later = route_to(_queues.quorum(f"moorline.declined.{queue}", waits))
        self._counting = asyncio.Lock()
        self._counted = 0, -math.inf

    def decline(self, job: Job, refuse: Callable[[], None], deadline: float | None = None) -> None:
        """``deadline`` is that of a call."""
        self._settler.begin()
        work = partial(self._decline, job, refuse, deadline)
        task = self._session.supervisor.start(f"handoff on {self._queue}", work)
        task.add_done_callback(lambda _: self._settler.end())

    async def _decline(self, job: Job, refuse: Callable[[], None], deadline: float | None) -> None:
        consumers, is_call = await self._consumers(), deadline is not None
        declined = (_headers.text(job.delivery.message.headers, _headers.DECLINED) or "").split()
        step = next_step(declined, self._id, consumers, is_call=is_call)
        if step is not Step.OFFER_LATER:
            declined.append(self._id)
        headers = {_headers.DECLINED: " ".join(declined)}
        if not job.delivery.live:
            return
        if step is Step.REFUSE:
            refuse()
        elif step is Step.OFFER:
            self._settler.put_back(job, self._queue, headers, deadline or math.inf)
        else:
            self._settler.set_aside(job, self._queue, self._later, headers, expiration=_DELAY)

    async def _consumers(self) -> int:
        async with self._counting:
            if self._session.loop.time() > self._counted[1] + _COUNT_LASTS:
                self._counted = await self._count(), self._session.loop.time()
        return self._counted[0]

    async def _count(self) -> int:
        most = 0
        with suppress(MoorlineError, TimeoutError):
            async with asyncio.timeout(CLOSE_TIMEOUT), self._session.borrow() as connection:
                if not connection.manages:
                    return 1
                for look in range(_LOOKS):
                    await asyncio.sleep(look and _BETWEEN_LOOKS)
                    most = max(most, (await connection.inspect(self._queue)).consumers)
        return most
