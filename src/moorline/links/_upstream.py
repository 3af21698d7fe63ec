"""What a link keeps on its upstream broker. The names and the record are a stored format."""

import asyncio
import random
from contextlib import suppress
from typing import Any

import msgspec

from moorline._broker import declarations
from moorline._broker.outgoing import Destination
from moorline._broker.session import Session
from moorline._core.waiting import CLOSE_TIMEOUT
from moorline._errors import ConfigError, MoorlineError
from moorline._handling.dead_letters import SPARE_DELIVERIES, count_letters
from moorline._transport.interface import (
    Binding,
    Connection,
    Delivery,
    Message,
    NotFound,
    QueueState,
    receiving,
)
from moorline.links._config import Link

FORMAT = 1

_READ_TRIES = 40
# A runner replaces the record every second, and a copy might displace a newer one.
_SPARE_UNDER_A_RUNNER = 10
_TICKS = Destination("ticks", retry_returned=None, retry_rejected=None)
_REWRITES = Destination("records")


class Bound(msgspec.Struct, frozen=True):
    exchange: str
    key: str
    arguments: dict[str, Any] = {}


class _Format(msgspec.Struct):
    format: int = FORMAT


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
        expiry = declarations.expiring(link.expires) if link.expires else {}
        alone = expiry | {"x-single-active-consumer": True}
        ttl = {"x-message-ttl": max(1, round(link.message_ttl * 1000))} if link.message_ttl else {}
        self.buffer = declarations.quorum(stem, alone | ttl)
        self.source = self.buffer.name if link.exchange else link.source
        #: Runners all consume this one, and the one that the broker feeds does the work.
        self.lead = declarations.quorum(f"{stem}.lead", alone | {"x-max-length": 1})
        self.record = declarations.quorum(f"{stem}.record", {"x-max-length": 1})
        self.parking_name = f"link.{link.name}"
        self.parked = declarations.dead_letters(self.parking_name)

    def message(self, record: Record) -> Message:
        return Message("", self.record.name, msgspec.json.encode(record))

    def binding(self, bound: Bound) -> Binding:
        return Binding(bound.exchange, self.buffer.name, bound.key, bound.arguments)

    async def read_record(self, up: Session, connection: Connection) -> Record:
        """To read it is to hold it, so an empty queue may only be busy. Needs a timeout."""
        with suppress(NotFound):
            tries = 0
            while tries < _READ_TRIES:
                if (body := await self._peek(up, connection)) is not None:
                    return _parse(body)
                tries += not (await connection.inspect(self.record.name)).consumers
                await asyncio.sleep(random.uniform(0, 0.1))
        return Record()

    async def tick(self, up: Session, timeout: float) -> None:
        """Whoever receives it has the lead."""
        await up.send(_TICKS, Message("", self.lead.name, b""), timeout)

    async def count_parked(self, up: Session, connection: Connection) -> int:
        try:
            return await count_letters(up, connection, self.parked.name)
        except NotFound:
            return 0

    async def _peek(self, up: Session, connection: Connection) -> bytes | None:
        """Each reading counts towards a ``delivery-limit``, so a much-read record is rewritten."""
        async with receiving(connection, self.record.name) as receiver:
            if (latest := await receiver.get()) is None:
                return None
            while newer := await receiver.get():
                receiver.ack(latest.tag)
                latest = newer
            if await self._is_worn(connection, latest):
                with suppress(MoorlineError):
                    copy = Message("", self.record.name, latest.message.body)
                    await up.send(_REWRITES, copy, 2 * CLOSE_TIMEOUT, resend=False)
                    receiver.ack(latest.tag)
            return latest.message.body

    async def _is_worn(self, connection: Connection, record: Delivery) -> bool:
        if record.redeliveries < SPARE_DELIVERIES:
            return False
        runners = (await look(connection, self.lead.name)).consumers
        return not runners or record.redeliveries >= _SPARE_UNDER_A_RUNNER


async def look(connection: Connection, queue: str) -> QueueState:
    try:
        return await connection.inspect(queue)
    except NotFound:
        return QueueState(0, 0)


def _parse(body: bytes) -> Record:
    with suppress(msgspec.DecodeError):
        if (version := msgspec.json.decode(body, type=_Format).format) > FORMAT:
            raise ConfigError(f"its record has format {version}, from a newer moorline: upgrade")
        return msgspec.json.decode(body, type=Record)
    return Record()
