"""Notifications for an oslo.messaging listener."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any

from oslo_messaging._drivers import base

from moorline import _json
from moorline._broker.session import Session
from moorline._codecs.limits import check_readable
from moorline._handling.dedup import DedupCache
from moorline._handling.scheduler import Job
from moorline._oslo.format import FleetRpcFormat
from moorline._oslo.listeners import Listener, split
from moorline._transport.interface import Delivery, Topology


class NotificationListener(Listener):
    """``wanted`` holds pairs of exchange and routing key."""

    def __init__(
        self,
        session: Session,
        rpc_format: FleetRpcFormat,
        wanted: Iterable[tuple[str, str]],
        pool: str | None,
        prefetch: int,
        batch_size: int,
        batch_timeout: float | None,
    ) -> None:
        super().__init__(session, pool or "notifications", prefetch)
        self.batch_size, self.batch_timeout = batch_size, batch_timeout
        self._rpc_format = rpc_format
        self._handled = DedupCache()
        self._batch: list[_Notification] = []
        self._timer: asyncio.TimerHandle | None = None
        parts: dict[str, list[Topology]] = defaultdict(list)
        for exchange, key in wanted:
            parts[pool or key].append(rpc_format.fleet.control(exchange, pool or key, key))
        for queue, topologies in parts.items():
            source = rpc_format.source(queue, _merge(topologies))
            self._consumers.add(source, partial(self._deliver, queue), prefetch)

    def acknowledge(self, delivery: Delivery, id: object) -> None:
        if isinstance(id, str):
            self._handled.record(id, b"")
        self.acknowledger.ack(delivery)

    def _deliver(self, queue: str, delivery: Delivery) -> None:
        try:
            check_readable(delivery, self._session.tuning.max_message_size)
            fields = self._rpc_format.unwrap(delivery.message)
        except _json.Malformed as error:
            self.acknowledger.dead_letter(Job(delivery), queue, f"malformed: {error}")
            return
        if isinstance(id := fields.get("_unique_id"), str) and self._handled.get(id) is not None:
            self.acknowledger.drop_duplicate(delivery)
            return
        self._batch.append(_Notification(self, delivery, fields))
        if len(self._batch) >= self.batch_size:
            self._flush()
        elif self._timer is None and self.batch_timeout:
            self._timer = self._session.loop.call_later(self.batch_timeout, self._flush)

    def _flush(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        batch, self._batch, self._timer = (
            [each for each in self._batch if each.delivery.live],
            [],
            None,
        )
        if batch:
            self.hand_over(batch)

    async def _leave(self) -> None:
        await super()._leave()
        self._flush()


class _Notification(base.IncomingMessage):
    def __init__(
        self, listener: NotificationListener, delivery: Delivery, fields: dict[str, Any]
    ) -> None:
        super().__init__(*split(fields))
        self.delivery = delivery
        self._listener = listener
        self._id = fields.get("_unique_id")

    def acknowledge(self) -> None:
        self._listener.post(self._listener.acknowledge, self.delivery, self._id)

    def requeue(self) -> None:
        self._listener.post(self.delivery.receiver.requeue, self.delivery.tag)


def _merge(topologies: list[Topology]) -> Topology:
    exchanges = dict.fromkeys(exchange for each in topologies for exchange in each.exchanges)
    bindings = tuple(binding for each in topologies for binding in each.bindings)
    return Topology(tuple(exchanges), topologies[0].queues, bindings, topologies[0].cure)
