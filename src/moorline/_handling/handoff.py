"""Offers a message that this worker's code does not know to the other workers of its queue.

While a service is being deployed, old and new code read the same queues. A worker that cannot take
a message notes that in a header and puts the message back, which uses up no attempt. The message is
refused once every worker of the service has declined it.

It never waits in a delay queue: the broker may dead-letter a request twice, and mark neither copy.
"""

import asyncio
import math
import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from moorline._broker.session import Session
from moorline._core import header
from moorline._core.ids import new_id
from moorline._handling.acknowledger import Acknowledger
from moorline._handling.presence import Presence
from moorline._handling.scheduler import Job

#: At least ten minutes' worth. Some workers of the service may not read this queue at all.
MAX_OFFERS = 12_000

_PAUSE = 0.1

_OFFERS_OF_A_CALL = 4  # for each worker
_SHORTEST_ROUND = 10  # offers. A worker can be missing from the count for a moment.
_MAX_WORKERS = 200
_HEADER = re.compile(r"([0-9]{1,9}) ([0-9]{1,9}) ([0-9]{1,9})((?: \w{1,32}){0,200})")


@dataclass(frozen=True, slots=True)
class Offers:
    """What the header holds. A round lasts while the service has the same number of workers."""

    count: int = 0
    round_start: int = 0
    workers: int = 0
    declined: frozenset[str] = frozenset()  # in this round

    @classmethod
    def parse(cls, text: str) -> "Offers":
        if (found := _HEADER.fullmatch(text)) is None:
            return cls()
        return cls(int(found[1]), int(found[2]), int(found[3]), frozenset(found[4].split()))

    def __str__(self) -> str:
        return " ".join([f"{self.count} {self.round_start} {self.workers}", *self.declined])

    def after(self, worker: str, workers: int, *, is_call: bool) -> "Offers | None":
        """None if it is to be refused. ``workers`` is 0 if that is not known."""
        most = min(_OFFERS_OF_A_CALL * workers, _MAX_WORKERS) if is_call else MAX_OFFERS
        if self.count >= most or (workers == 1 and not self.count):
            return None
        if workers not in (0, self.workers):
            return Offers(self.count + 1, self.count, workers, frozenset([worker]))
        everyone = worker in self.declined and 0 < workers <= len(self.declined)
        if everyone and (is_call or self.count >= self.round_start + _SHORTEST_ROUND):
            return None
        if len(declined := self.declined | {worker}) > _MAX_WORKERS:
            return None
        return Offers(self.count + 1, self.round_start, self.workers, declined)


class Handoff:
    """For one queue."""

    def __init__(
        self, session: Session, acknowledger: Acknowledger, presence: Presence, queue: str
    ) -> None:
        self._session = session
        self._acknowledger = acknowledger
        self._queue = queue
        self._id = new_id()[:8]
        self._presence = presence

    def decline(self, job: Job, refuse: Callable[[], None], deadline: float | None = None) -> None:
        """``deadline`` is that of a call, which never waits: its caller does."""
        self._acknowledger.begin()
        work = partial(self._decline, job, refuse, deadline)
        task = self._session.supervisor.start(f"handoff on {self._queue}", work)
        task.add_done_callback(lambda _: self._acknowledger.end())

    async def _decline(self, job: Job, refuse: Callable[[], None], deadline: float | None) -> None:
        before = Offers.parse(header.text(job.delivery.message.headers, header.DECLINED) or "")
        if self._id in before.declined and deadline is None:  # the others are busy
            # In step, two messages could each go to the wrong worker for ever.
            await asyncio.sleep(_PAUSE * random.uniform(0.5, 1))
        offers = before.after(self._id, await self._presence.count(), is_call=deadline is not None)
        if not job.delivery.live:
            return
        if offers is None:
            refuse()
        else:
            headers = {header.DECLINED: str(offers)}
            self._acknowledger.put_back(job, self._queue, headers, deadline or math.inf)
