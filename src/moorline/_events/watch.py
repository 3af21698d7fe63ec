"""Looking at events as they pass, without a subscription."""

from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from moorline import _json
from moorline._broker.consumer import Consumer
from moorline._broker.queue_spec import QueueSpec
from moorline._broker.session import Session
from moorline._broker.watcher_copies import PROBE
from moorline._codecs import Contents, for_content_type
from moorline._core import header
from moorline._core.topics import matches
from moorline._core.waiting import Condition
from moorline._errors import ConfigError
from moorline._events import topology
from moorline._events.format import EventFormat
from moorline._transport.interface import Delivery

_PREFETCH = 100


@dataclass(frozen=True, slots=True)
class Event:
    name: str
    payload: Any  # plain JSON values, or None with an ``error``
    id: str | None
    key: str | None
    headers: dict[str, Any]
    error: str | None = None  # why the body could not be read


class Watch:
    """An async iterator of the events published while it is entered. It may miss or repeat some."""

    def __init__(
        self, session: Session, event_format: EventFormat, patterns: tuple[str, ...]
    ) -> None:
        self._event_format = event_format
        self._patterns = patterns
        self._session = session
        self._idle = session.tuning.idle_queue_expiry
        self._sources = topology.watch(
            patterns, self._idle, event_format.bind, event_format.routes_by_name
        )
        self._backlog: deque[Delivery] = deque()
        self._backlog_bytes = 0
        self._changed = Condition()
        self._lease: Consumer | None = None
        self._consumer: Consumer | None = None

    async def __aenter__(self) -> Self:
        session = self._session
        try:
            self._consumer = session.consume(await self._take_lease(), self._keep, _PREFETCH)
            self._consumer.on_ended = self._changed.notify
            await session.wait_started(self._consumer, session.start_timeout)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        try:
            if self._consumer is not None:  # or its next check could declare the lease again
                await self._consumer.stop_recovering()
            if self._lease is not None:
                await self._lease.close()
        finally:
            if self._consumer is not None:
                await self._consumer.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        if self._consumer is None:
            raise RuntimeError("enter the watch first: async with bus.watch(...) as events")
        while not self._consumer.ended:
            if not self._backlog:
                await self._changed.wait()
            elif (event := self._read(self._take())) is not None:
                return event
        raise StopAsyncIteration

    async def _take_lease(self) -> QueueSpec:
        """Returns the source of the events."""
        session, (lease, source) = self._session, self._sources
        self._lease = session.lease(lease)
        try:
            await session.wait_started(self._lease, session.start_timeout, "start watching")
        except ConfigError:
            if (connection := session.consuming.connection) is None or connection.manages:
                raise
            return topology.plain_watch(self._patterns, self._idle, self._event_format.bind)
        return source

    def _keep(self, delivery: Delivery) -> None:
        """Left unacknowledged, one event would keep all later ones on the broker's disk."""
        delivery.receiver.ack(delivery.tag)
        if delivery.message.body or delivery.message.type != PROBE.type:
            self._backlog.append(delivery)
            self._backlog_bytes += len(delivery.message.body)
            self._changed.notify()
        while len(self._backlog) > 1 and (
            len(self._backlog) > topology.WATCH_BACKLOG
            or self._backlog_bytes > topology.WATCH_BACKLOG_BYTES
        ):
            self._take()

    def _take(self) -> Delivery:
        self._backlog_bytes -= len(self._backlog[0].message.body)
        return self._backlog.popleft()

    def _read(self, delivery: Delivery) -> Event | None:
        message, error = delivery.message, None
        try:
            read = self._decode(delivery)
            name = self._event_format.name_of(message, read)
        except _json.Malformed as malformed:
            read, error = Contents(None, message.message_id, None), str(malformed)
            name = message.routing_key
        if not error and not any(matches(pattern, name) for pattern in self._patterns):
            return None
        key = header.text(message.headers, header.KEY)
        return Event(name, read.payload, read.id, key, read.headers(message), error)

    def _decode(self, delivery: Delivery) -> Contents:
        *likely, last = for_content_type(delivery.message.content_type)
        read = partial(self._event_format.read, delivery, self._session.tuning.max_message_size)
        for codec in likely:
            with suppress(_json.Malformed):
                return read(codec)
        return read(last)
