"""Looks into subscriptions that have gone quiet. Those with traffic cost the broker nothing.

A consumer cannot tell an empty queue from a node that is cut off from its cluster, from a binding
that somebody deleted, or from a queue that was deleted without a word to it. So a quiet connection
tries something that takes a majority, and a quiet subscription asks after its queue and binds
again: at once if real traffic has just stopped, and else now and then. An idle publishing
connection to another node is tried too, or replies would wait on its silence only after the
callers had waited out theirs.
"""

import asyncio
import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from moorline._broker.connector import OPERATION_TIMEOUT, Connector
from moorline._broker.consumer import UNTOLD, Consumer
from moorline._transport.interface import Connection, Fault, NotFound

_PROBE_AFTER, _VERIFY_AFTER = 1.0, 3.0  # seconds of quiet
_TRAFFIC = 20  # deliveries that earn a look
_PROBE_PERIOD, _VERIFY_PERIOD = 15.0, 60.0
_LOWEST_PRIORITY = -100
_DOUBT = 30.0  # a queue that has stalled gives the same signs as one that has lost its consumer


@dataclass(slots=True)
class Lull:
    """When a quiet time is worth a look."""

    shortest: float
    period: float
    count: int = 0
    _counted: int = 0  # at the last look
    _quiet: float = 0.0
    _since: float = 0.0  # the last look

    def passed(self, seconds: float, count: int) -> bool:
        """``count`` is of all deliveries so far."""
        self._quiet = self._quiet + seconds if count == self.count else 0.0
        self._since, self.count = self._since + seconds, count
        earned = self._since >= self.period or count - self._counted >= _TRAFFIC
        return earned and self._quiet >= self.shortest

    def looked(self) -> None:
        self._counted, self._since = self.count, self.period * random.uniform(0, 0.25)


@dataclass(slots=True)
class Doubt:
    """For how long every look has seen the same bad sign."""

    _sign: object = None
    _since: float = 0.0

    def lasted(self, now: float, sign: object) -> float:
        if sign is None or sign != self._sign:
            self._sign, self._since = sign, now
        return now - self._since


class Checkups:
    def __init__(
        self,
        consuming: Connector,
        subscriptions: Callable[[], list[Consumer]],
        publishing: Connector,
        is_sending: Callable[[], bool],
    ) -> None:
        self._consuming, self._consumers = consuming, subscriptions
        self._publishing, self._is_sending = publishing, is_sending
        self._vigil = consuming.vigil
        self._now = asyncio.get_running_loop().time

    async def probe(self) -> None:
        vigil, quiesce = self._vigil, Lull(_PROBE_AFTER, _PROBE_PERIOD)
        while True:
            await asyncio.sleep(vigil.interval)
            if (count := self._received()) != quiesce.count:
                vigil.heard(self._now())
            due = quiesce.passed(vigil.interval / vigil.scale, count)
            connection = self._consuming.connection
            queues = (each.source.queue for each in self._consumers() if each.can_be_probed)
            if due and connection and connection.manages and (queue := next(queues, None)):
                await self._probe_nodes(queue, count)
                quiesce.looked()

    async def verify(self) -> None:
        watched: dict[Consumer, tuple[Lull, Doubt]] = {}
        while True:
            await asyncio.sleep(self._vigil.interval)
            watched = {
                each: watched.get(each) or (Lull(_VERIFY_AFTER, _VERIFY_PERIOD), Doubt())
                for each in self._consumers()
            }
            for each, (quiesce, doubt) in watched.items():
                if quiesce.passed(self._vigil.interval, each.received) and not each.trouble:
                    with suppress(Fault, TimeoutError):
                        await self._verify(each, doubt)
                        quiesce.looked()

    async def _verify(self, consumer: Consumer, doubt: Doubt) -> None:
        """RabbitMQ 3.10 can move a consumer back onto the queue that it is deleting."""
        connection, receiver = self._consuming.connection, consumer.receiver
        if connection is None or receiver is None or not connection.manages:
            return
        try:
            async with asyncio.timeout(OPERATION_TIMEOUT):
                unknown = consumer.seems_unknown_to(await connection.inspect(consumer.address))
        except NotFound:
            receiver.abandon(NotFound(UNTOLD))
            return
        except (Fault, TimeoutError):
            unknown = False
        sign = (receiver, receiver.received) if unknown else None
        if doubt.lasted(self._now(), sign) >= _DOUBT * self._vigil.scale:
            receiver.abandon(Fault("the queue does not seem to know of this consumer"))
        elif consumer.source.rebind:
            await consumer.rebind()

    async def _probe_nodes(self, queue: str, count: int) -> None:
        probes = [self._probe(self._consuming, queue, lambda: self._received() != count)]
        if self._publishing.address != self._consuming.address:
            probes.append(self._probe(self._publishing, queue, self._is_sending))
        await asyncio.gather(*probes)

    async def _probe(self, connector: Connector, queue: str, in_use: Callable[[], bool]) -> None:
        """Any answer will do, however late. But a channel can hang for good, so more are opened."""
        connection, brief = connector.connection, connector.vigil.brief
        tries: list[asyncio.Task[None]] = []
        try:
            while connection and not (connection.closed.done() or connection.blocked or in_use()):
                if tries:
                    connector.unheard(connection, brief)
                tries.append(asyncio.create_task(_join(connection, queue), name="moorline probe"))
                answered, _ = await asyncio.wait(
                    tries, timeout=brief, return_when=asyncio.FIRST_COMPLETED
                )
                if answered:
                    connector.vigil.heard(self._now())
                    return
        finally:
            for each in tries:
                each.cancel()
            await asyncio.gather(*tries, return_exceptions=True)

    def _received(self) -> int:
        return sum(each.received for each in self._consumers())


async def _join(connection: Connection, queue: str) -> None:
    """Joining a quorum queue's consumers is a write to its log."""
    with suppress(Fault):  # a refusal is an answer too
        receiver = await connection.receiver(queue)
        try:
            await receiver.consume(lambda _: None, 1, priority=_LOWEST_PRIORITY)
        finally:
            receiver.abandon()
