"""What a link keeps on its upstream broker. The names and the record are a stored format."""

import asyncio
import random
from contextlib import suppress
from typing import Any

import msgspec

from moorline import _queues
from moorline._dead_letters import count_waiting
from moorline._errors import ConfigError
from moorline._session.outgoing import Route
from moorline._session.session import Session
from moorline._transport.interface import (
    Binding,
    Connection,
    Delivery,
    Message,
    NotFound,
    Queue,
    QueueState,
)
from moorline.links._config import Link

FORMAT = 1

_READ_TRIES = 40
_TICKS = Route("ticks", retry_returned=None, retry_rejected=None)


class Bound(msgspec.Struct, frozen=True):
    exchange: str
    key: str
    arguments: dict[str, Any] = {}


class Record(msgspec.Struct):
    """Left by the runner at work, for its successor and for ``status``. Times are since 1970."""

    format: int = FORMAT
    written: float = 0.0
    runner: str | None = None
    state: str = "stopped"
    in_flight: int = 0
    forwarded: int = 0
    skipped: int = 0
    last_transfer: float | None = None
    last_error: str | None = None
    last_error_at: float | None = None
    bindings: list[Bound] = []  # AMQP cannot list them, and old ones must be removed


class Queues:
    def __init__(self, link: Link) -> None:
        stem = f"moorline.link.{link.name}"
        expiry = _queues.expiring(link.expires) if link.expires else {}
        alone = expiry | {"x-single-active-consumer": True}
        ttl = {"x-message-ttl": max(1, round(link.message_ttl * 1000))} if link.message_ttl else {}
        self.buffer = _queues.quorum(stem, alone | ttl)
        self.source = self.buffer.name if link.exchange else link.source
        #: Runners all consume this one, and the one that the broker feeds does the work.
        self.lead = _queues.quorum(f"{stem}.lead", alone | {"x-max-length": 1})
        self.record = _queues.quorum(f"{stem}.record", {"x-max-length": 1})
        self.parking_name = f"link.{link.name}"
        self.parked = _queues.dead_letters(self.parking_name)

    def message(self, record: Record) -> Message:
        return Message("", self.record.name, msgspec.json.encode(record))

    def binding(self, bound: Bound) -> Binding:
        return Binding(bound.exchange, self.buffer.name, bound.key, bound.arguments)

    async def read_record(self, connection: Connection) -> Record:
        """To read it is to hold it for a moment, so an empty queue may only be busy."""
        with suppress(NotFound):
            for _ in range(_READ_TRIES):
                if bodies := await _peek(connection, self.record):
                    return max(map(_parse, bodies), key=lambda record: record.written)
                await asyncio.sleep(random.uniform(0, 0.1))
        return Record()

    async def tick(self, up: Session, timeout: float) -> None:
        """Whoever receives it has the lead."""
        await up.send(_TICKS, Message("", self.lead.name, b""), timeout)

    async def count_parked(self, connection: Connection) -> int:
        try:
            return await count_waiting(connection, self.parked.name)
        except NotFound:
            return 0


async def look(connection: Connection, queue: str) -> QueueState:
    try:
        return await connection.inspect(queue)
    except NotFound:
        return QueueState(0, 0)


async def _peek(connection: Connection, queue: Queue) -> list[bytes]:
    receiver = await connection.receiver(queue.name)
    taken: list[Delivery] = []
    try:
        while len(taken) < 10 and (delivery := await receiver.get()):
            taken.append(delivery)
        for delivery in taken:
            receiver.requeue(delivery.tag)
    finally:
        receiver.abandon()
    return [delivery.message.body for delivery in taken]


def _parse(body: bytes) -> Record:
    try:
        record = msgspec.json.decode(body, type=Record)
    except msgspec.DecodeError:
        return Record()
    if record.format > FORMAT:
        raise ConfigError(f"its record has format {record.format}, from a newer moorline: upgrade")
    return record
