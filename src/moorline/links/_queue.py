"""Feeds a queue link: takes work in batches, while the downstream has consumers that lack any.

A standing consumer would hoard messages when demand stops, and cancelling one marks those on
their way as redelivered. So each batch asks for no more than is waiting, and ends full.

A quorum queue does not take back what a cancelled consumer holds when its node dies. So the
consumer only pauses until its batch has been forwarded, and only then is the batch acknowledged.
"""

import asyncio
from contextlib import ExitStack, suppress
from functools import cached_property

from moorline._broker.backoff import Backoff
from moorline._core.waiting import OPERATION_TIMEOUT
from moorline._transport.interface import Delivery, Fault, Receiver
from moorline.links._leader import LinkLeader

_IDLE = 0.2
_BELOW_OTHER_CONSUMERS = -1


class QueueLeader(LinkLeader):
    _receiver: Receiver | None = None

    @cached_property
    def _withheld_acks(self) -> ExitStack:
        return ExitStack()

    async def feed(self) -> None:
        backoff, size = Backoff(), 1
        while True:
            try:
                self.ready = True
                await self._sites()
                count = await self._wanted(size)
                self.trouble = None
                if count:
                    await self._take(count)
                    await self._forwarder.wait_empty()
                    await self._acknowledger.wait_idle()  # for those that are being parked
                    async with self.busy:
                        await self._end_batch()
                else:
                    await asyncio.sleep(_IDLE)
                # Slow consumers get small batches, and leave the rest to those upstream.
                size = min(self._link.prefetch, 2 * count) if count else max(1, size // 2)
            except (Fault, TimeoutError) as error:
                self.report_trouble(str(error) or "a broker does not answer")
                self._withheld_acks.close()
                if self._receiver is not None:
                    self._receiver.abandon()
                await backoff.wait()

    async def leave(self) -> None:
        if self._receiver is not None:
            with suppress(Fault):
                await self._end_batch()
            await self._receiver.close()

    async def _wanted(self, size: int) -> int:
        downstream = await self._down.publishing.wait_connected()
        upstream = await self._up.consuming.wait_connected()
        async with asyncio.timeout(OPERATION_TIMEOUT):
            demand = await downstream.inspect(self._link.target)
            supply = await upstream.inspect(self._link.source)
        if demand.ready or not demand.consumers:
            return 0
        return min(supply.ready, max(size, demand.consumers), self._link.prefetch)

    async def _take(self, count: int) -> None:
        full = asyncio.Event()

        def arrive(delivery: Delivery) -> None:
            self._forwarder.take(delivery)
            if not delivery.receiver.room:
                full.set()

        async with self._operation() as connection:
            if self._receiver is None or self._receiver.closed.done():
                self._receiver = await connection.receiver(self._link.source)
                self._receiver.closed.add_done_callback(lambda _: self._forwarder.drop_lost())
            self._withheld_acks.enter_context(self._acknowledger.withholding())
            await self._receiver.consume(arrive, count, priority=_BELOW_OTHER_CONSUMERS)
            with suppress(TimeoutError):  # others took some first
                await asyncio.wait_for(full.wait(), _IDLE)
            await self._receiver.pause()

    async def _end_batch(self) -> None:
        try:
            if self._receiver is not None and not self._receiver.closed.done():
                async with asyncio.timeout(OPERATION_TIMEOUT):
                    await self._receiver.cancel()
        finally:
            self._withheld_acks.close()
