"""The consumers of one worker or oslo.messaging listener, which start and stop together."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial

from moorline._broker import hooks, joining
from moorline._broker.consumer import Consumer
from moorline._broker.queue_spec import QueueSpec
from moorline._broker.session import Session
from moorline._errors import ConfigError
from moorline._handling.acknowledger import Acknowledger
from moorline._transport.interface import Deliver, Delivery

#: Returns once no message is on its way to a consumer whose acknowledgements are withheld.
Fill = Callable[[Consumer], Awaitable[None]]


class ConsumerGroup:
    def __init__(self, session: Session, acknowledger: Acknowledger) -> None:
        self.on_lost: Callable[[], None] = lambda: None
        self.starts: list[Callable[[float], Awaitable[None]]] = []  # to wait for, with a timeout
        self._session = session
        self._acknowledger = acknowledger
        self._consumers: list[Consumer] = []

    def add(
        self,
        source: QueueSpec,
        deliver: Deliver,
        prefetch: int,
        consumer_timeout: float | None = None,
        fill: Fill | None = None,
    ) -> Consumer:
        receive = self._traced(deliver, lambda: consumer.source)
        consumer: Consumer = self._consume(source, receive, prefetch, consumer_timeout, fill)
        self.starts.append(partial(self._session.wait_started, consumer))
        return consumer

    def add_joined(
        self,
        source: QueueSpec,
        plain: QueueSpec,
        deliver: Deliver,
        prefetch: int,
        consumer_timeout: float | None,
        fill: Fill,
    ) -> Consumer:
        """Its messages' parts count as those of ``plain``. If it is refused, that one will do."""
        receive = self._traced(deliver, lambda: plain)

        def split(delivery: Delivery) -> None:
            for part in joining.deliveries(delivery, plain.queue):
                receive(part)

        async def wait_started(timeout: float) -> None:
            with suppress(ConfigError):
                await self._session.wait_started(consumer, timeout)

        consumer = self._consume(source, split, prefetch, consumer_timeout, fill)
        consumer.is_vital = False
        self.starts.append(wait_started)
        return consumer

    async def wait_started(self, timeout: float) -> None:
        for wait in self.starts:
            await wait(timeout)

    async def cancel(self) -> None:
        with self._acknowledger.withholding():
            await asyncio.gather(*(each.cancel() for each in self._consumers))

    async def close(self) -> None:
        await asyncio.gather(*(each.close() for each in self._consumers))

    def _traced(self, deliver: Deliver, source: Callable[[], QueueSpec]) -> Deliver:
        def receive(delivery: Delivery) -> None:
            if hooks.tracer is not None:
                hooks.tracer.received(delivery, source(), self._session.consuming)
            deliver(delivery)

        return receive

    def _consume(
        self,
        source: QueueSpec,
        deliver: Deliver,
        prefetch: int,
        consumer_timeout: float | None,
        fill: Fill | None,
    ) -> Consumer:
        consumer = self._session.consume(source, deliver, prefetch, consumer_timeout)
        consumer.on_lost, consumer.quiesce = self.on_lost, partial(self._quiesce, consumer, fill)
        self._consumers.append(consumer)
        return consumer

    @asynccontextmanager
    async def _quiesce(self, consumer: Consumer, fill: Fill | None) -> AsyncIterator[None]:
        """A quorum queue puts back, as redelivered, a message that crosses a cancel."""
        with self._acknowledger.withholding():
            if fill is not None:
                await fill(consumer)
            yield
