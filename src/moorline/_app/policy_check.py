"""A worker's watch on the broker's policies, which only the management API shows.

It names a harmful one in the log. Under ``expires`` it also keeps alive the queues that have no
consumer. Declaring does not renew a quorum queue; only taking a message does, which counts as a
delivery. So it is done only where it is known to be needed, and no ``delivery-limit`` applies.
"""

import asyncio
import logging
from collections.abc import Collection
from contextlib import nullcontext

from moorline._broker import management, policies
from moorline._broker.lock import locked
from moorline._broker.policies import QueueInfo
from moorline._broker.session import Session
from moorline._core.url import management_urls
from moorline._core.waiting import OPERATION_TIMEOUT, at_most
from moorline._errors import ConfigError, NotSent, OutcomeUnknown
from moorline._threads.detached import Detached
from moorline._transport.interface import Fault, receiving

log = logging.getLogger("moorline")

_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 60.0
_CURE = "Check the port, and that the user has the management tag"
_RENEWALS = 4  # in the time that a queue takes to expire


class PolicyCheck:
    def __init__(self, session: Session, queues: Collection[str]) -> None:
        self._session = session
        self._queues = queues
        self._detached = Detached()
        self._said: set[str] = set()
        self._expiring: list[QueueInfo] = []

    async def run(self) -> None:
        pause = _FIRST_PAUSE
        while True:
            try:
                await self._check()
            except (ConfigError, Fault) as error:
                self._say(logging.WARNING, f"cannot check the broker's policies: {error}. {_CURE}")
            for queue in self._expiring:
                try:
                    await self._renew(queue.name)
                except ConfigError as error:
                    self._say(logging.ERROR, f"cannot keep {queue.name!r} from expiring: {error}")
            expiries = (each.definition["expires"] / 1000 / _RENEWALS for each in self._expiring)
            await asyncio.sleep(max(_FIRST_PAUSE, min((pause, *expiries))))
            pause = min(1.25 * pause, _LONGEST_PAUSE)

    async def _check(self) -> None:
        settings = self._session.settings
        endpoint = await settings.endpoint(settings.url.hosts[0], "policies", self._detached.call)
        api = management.Api(management_urls(settings.tuning.management or ""), endpoint)
        found: list[QueueInfo] = await self._detached.call(lambda: api.queues(self._queues))
        for harm in policies.survey(found, endpoint.vhost):
            self._say(logging.ERROR, f"{harm.text}. Exempt moorline's queues with: {harm.cure}")
        known = max((each.definition for each in found), key=len, default={})
        for each in found:  # RabbitMQ 3 shows a new queue's policy only after 10 s
            if each.effective_policy_definition is None:
                each.effective_policy_definition = known
        self._expiring = [each for each in found if _needs_renewing(each)]

    async def _renew(self, queue: str) -> None:
        """Whoever is reading dead letters must see them all."""
        async with (
            at_most(OPERATION_TIMEOUT, NotSent, OutcomeUnknown),
            self._session.borrow() as connection,
            locked(connection, queue, 0) if queue.startswith("moorline.dead.") else nullcontext(),
            receiving(connection, queue) as receiver,
        ):
            await receiver.get()
            await receiver.close()

    def _say(self, level: int, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            log.log(level, "%s", text)


def _needs_renewing(queue: QueueInfo) -> bool:
    harms = policies.harms(queue)
    return queue.is_unconsumed and "expires" in harms and "delivery-limit" not in harms
