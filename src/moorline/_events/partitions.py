"""An ordered subscription's partitions. Their names and the keys' hash are a stored format."""

import asyncio
import random
import zlib
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from itertools import count

from moorline import _json
from moorline._broker import declarations
from moorline._broker.lock import locked
from moorline._broker.queue_spec import QueueSpec
from moorline._core.waiting import OPERATION_TIMEOUT
from moorline._errors import ConfigError
from moorline._handling.sharing import Members
from moorline._transport.interface import (
    FILLER,
    Conflict,
    Connection,
    Delivery,
    Forbidden,
    NotFound,
    Topology,
    receiving,
)


@dataclass(frozen=True, slots=True)
class Partitions:
    service: str
    subscription: str
    count: int  # 0 if it has none

    @property
    def sources(self) -> list[QueueSpec]:
        dead = declarations.dead_letters(self.service)
        arguments = declarations.forwarding_to(dead.name) | {"x-single-active-consumer": True}
        queues = (declarations.quorum(self._name(n), arguments) for n in range(self.count))
        return [QueueSpec(q.name, Topology(queues=(dead, q)), exclusive=True) for q in queues]

    @property
    def members(self) -> Members:
        """A length limit does nothing to an empty queue, but makes the broker refuse another."""
        every = declarations.quorum(self._name("workers"), {"x-max-length": self.count})
        short = declarations.quorum(self._name("short"))
        return Members(*(QueueSpec(q.name, Topology(queues=(q,))) for q in (every, short)))

    async def replace_others(self, connection: Connection) -> None:
        """Raises ``ConfigError`` if the subscription has had another number, and still needs it."""
        if await self._is_recorded(connection):
            return
        async with locked(connection, record := self.members.every.queue, OPERATION_TIMEOUT):
            if await self._is_recorded(connection):
                return
            await self.check_unused(connection)
            await connection.delete(record)

    async def check_unused(self, connection: Connection) -> None:
        """Raises ``ConfigError`` if the partitions that the broker has are still needed."""
        with suppress(NotFound):
            is_in_use = bool((await connection.inspect(self.members.every.queue)).consumers)
            names = map(self._name, count())
            while not is_in_use:  # or until there is no next one
                is_in_use = await _is_in_use(connection, next(names))
            raise ConfigError(
                f"{self.service}.{self.subscription} has had another number of partitions, "
                "which are still in use. To change it: pause its publishers or their relay, "
                "let the old workers empty the partitions, stop them all, and start the new"
            )

    async def _is_recorded(self, connection: Connection) -> bool:
        """Whether the broker has this number, now if not before."""
        try:
            if not self.count:
                await connection.inspect(self.members.every.queue)
                return False
            await connection.declare(self.members.every.topology)
        except Conflict:
            return False
        except (NotFound, Forbidden):
            pass
        return True

    def _name(self, which: int | str) -> str:
        return f"moorline.partition.{self.service}.{self.subscription}.{which}"


async def _is_in_use(connection: Connection, queue: str) -> bool:
    """Fillers do not count. With a consumer, an empty queue answers unlike one without a leader."""
    if (state := await connection.inspect(queue)).consumers:
        return True
    waiting, events = state.ready, []

    def receive(delivery: Delivery) -> None:
        if delivery.message.type == FILLER:
            delivery.receiver.ack(delivery.tag)
        else:
            events.append(delivery)

    async with receiving(connection, queue) as receiver:
        await receiver.consume(receive, 1, exclusive=True)
        while not events and (state.is_blank or state.ready or receiver.received < waiting):
            await asyncio.sleep(0.01)
            state = await connection.inspect(queue)
    return bool(events)


def partition_of(key: Hashable, count: int) -> int:
    """Raises ``NotSent`` for a key that has no form in JSON."""
    if key is None:
        return random.randrange(count)
    return zlib.crc32(_text(key).encode(errors="surrogatepass")) % count


def _text(key: object) -> str:
    """The same for equal keys, in every process."""
    match key:
        case Enum():
            return _text(key.value)
        case str():
            return key
        case int() | float() | Decimal():
            with suppress(ValueError, OverflowError):
                return str(Fraction(key))
            return str(float(key))
        case tuple():
            return ",".join(map(_text, key))
        case frozenset():
            return ",".join(sorted(map(_text, key)))
        case datetime() if key.tzinfo is not None:
            return key.astimezone(UTC).isoformat()
    return _json.encode(key).decode().strip('"')
