"""One worker's time as the only consumer of a queue.

It never cancels, and gives nothing back singly. Its channel just ends, at which the queue takes
back all that it held at once, in order and ahead of the rest.

The broker may have done that already, unknown to a worker that is cut off. So a turn is a lease:
the worker starts work only within ``lease`` seconds of asking the broker, and a successor that gets
messages which somebody has held waits that long before it starts.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable

from moorline._broker import hooks
from moorline._broker.queue_spec import QueueSpec
from moorline._broker.session import Session
from moorline._core.waiting import Condition
from moorline._handling.spool import Spool
from moorline._transport.interface import FILLER, Delivery, Fault, Receiver

_PAUSE = 0.05  # between questions that the queue does not answer


class Turn:
    def __init__(
        self,
        session: Session,
        source: QueueSpec,
        prefetch: int,
        consumer_timeout: float | None,
        spool: Spool,
        deliver: Callable[["Turn", Delivery], None],
    ) -> None:
        self.is_open = True  # it takes and starts work
        self.has_ended = False
        self.on_closed: Callable[[], None] = lambda: None  # also told when it ends
        self.on_ended: Callable[[], None] = lambda: None
        self.started = 0  # of the messages that it has inherited
        self._session, self._spool, self._deliver = session, spool, deliver
        self._now, self._lease = session.loop.time, session.consuming.liveness.timings.lease
        self._asked_at = -math.inf  # for the last answer that showed it alone
        self._asking: asyncio.Task[None] | None = None
        self._changed = Condition()
        self._is_first = True
        self._inherited: list[Delivery] | None = None  # until its predecessor's lease is over
        self.consumer = session.consume(source, self._receive, prefetch, consumer_timeout)
        self.consumer.on_lost = self._end

    @property
    def receiver(self) -> Receiver | None:
        return self.consumer.receiver

    @property
    def is_waiting(self) -> bool:
        """For its predecessor's lease."""
        return self._inherited is not None

    def is_certain(self) -> bool:
        """Whether work may start now. Half way through the lease, this renews it."""
        age = self._now() - self._asked_at
        if age > self._lease / 2 and self._asking is None and self.is_open:
            self._asking = self._session.supervisor.start("lease of a queue", self._renew)
        return age < self._lease and self.is_open

    async def wait_certain(self) -> bool:
        """False if it has closed meanwhile."""
        await self._changed.wait_for(lambda: self.is_certain() or not self.is_open)
        return self.is_open

    def close(self) -> None:
        """Start nothing more. What is running can still be settled."""
        self.is_open = False
        self._changed.notify()
        inherited, self._inherited = self._inherited, None
        for delivery in inherited or ():
            self._spool.discard(delivery)
        self.on_closed()

    async def end(self, settled: Callable[[], Awaitable[None]]) -> None:
        try:
            await settled()
            await self.consumer.close()
        finally:
            self._end()
            await self.consumer.close()

    def _end(self) -> None:
        if not self.has_ended:
            if self.receiver is not None:
                self.receiver.abandon()
            if self._asking is not None:
                self._asking.cancel()
            self.has_ended = True
            self.close()
            self.on_ended()

    def _receive(self, delivery: Delivery) -> None:
        if delivery.message.type == FILLER:
            delivery.receiver.ack(delivery.tag)
            return
        if not self.is_open:
            return
        if hooks.tracer is not None:
            hooks.tracer.received(delivery, self.consumer.source, self._session.consuming)
        if self._is_first and delivery.redeliveries:
            self._inherited = []
            self._session.loop.call_later(self._lease, self._take_over)
        self._is_first = False
        if self._inherited is None:
            self._deliver(self, delivery)
        else:
            self._inherited.append(delivery)
            self._spool.put(delivery)

    def _take_over(self) -> None:
        """A queue keeps what comes back in the order of its return, which after a consumer that
        took only a part is not the first order. But the older a message, the more have had it.
        """
        inherited, self._inherited = self._inherited, None
        for delivery in sorted(inherited or (), key=lambda each: -each.redeliveries):
            self._spool.take(delivery)
            self._deliver(self, delivery)

    async def _renew(self) -> None:
        may_share = self.consumer.source.is_single_active  # which counts those that stand by
        while self.is_open:
            asked_at, state = self._now(), await self.consumer.inspect()
            if state is not None and (state.consumers == 1 or (state.consumers and may_share)):
                self._asked_at = asked_at
                break
            is_forgotten = state is not None and state.ready and self._asked_at > -math.inf
            if state is not None and (state.consumers or is_forgotten) and self.receiver:
                self.receiver.abandon(Fault(f"the queue has {state.consumers} consumers"))
            await asyncio.sleep(_PAUSE)
        self._asking = None
        self._changed.notify()
