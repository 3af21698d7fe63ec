"""Names for a process's own queues, which later processes use again.

Each name of a quorum queue costs RabbitMQ an Erlang atom for good, and a node dies at 5 million.
So names come from a numbered pool. Whoever has declared the exchange of the same name holds one:
its alternate is the holder's random token, so that nobody else can declare it. Unlike a consumer,
that outlasts a lost connection. It deletes itself once it is unbound from the queue: by the holder
when it leaves, or by the queue's expiry if the holder has died.

The queue itself is left to the next holder. Were it deleted and made again while a node is down,
that node would return with a replica of the old one.
"""

import asyncio
import hashlib
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import count

from moorline._broker.declaring import has_exchange
from moorline._core.ids import new_id
from moorline._transport.interface import (
    Binding,
    Conflict,
    Connection,
    Exchange,
    Forbidden,
    NotFound,
    Queue,
    Topology,
)


class NameClaim:
    """Where the broker or the login allows no claim, ``name`` stays one that is used once."""

    def __init__(self, prefix: str, queue: Callable[[str], Queue]) -> None:
        self.name = self._token = prefix + new_id()
        self.prefix, self._queue = prefix, queue
        self._is_bound = self._is_emptied = self._is_forbidden = False
        self._lock = asyncio.Lock()

    @property
    def is_held(self) -> bool:
        return self.name != self._token

    async def hold(self, connection: Connection) -> None:
        """Keep the name if it is still this process's, or else take another."""
        if not connection.manages or self._is_forbidden:
            return
        async with self._lock:
            try:
                for name in self._candidates():
                    try:
                        if await self._take(connection, name):
                            return
                    except Conflict:
                        self.name = self._token
            except Forbidden:
                self.name, self._is_forbidden = self._token, True

    async def release(self, connection: Connection, bindings: Iterable[Binding]) -> None:
        """Unbind the queue, from the claim last. Raises ``Conflict`` if another has the name."""
        if not await has_exchange(connection, self.name):
            return
        await connection.declare(Topology((self._exchange,)) if self._is_bound else self._whole)
        for binding in reversed([each for each in bindings if not each.to_exchange]):
            await connection.unbind(binding)

    def added_to(self, topology: Topology) -> Topology:
        """So that it is repaired with the rest."""
        exchanges, bindings = (self._exchange, *topology.exchanges), self._whole.bindings
        return replace(topology, exchanges=exchanges, bindings=bindings + topology.bindings)

    @property
    def _exchange(self) -> Exchange:
        return Exchange(self.name, "direct", auto_delete=True, alternate=self._token)

    @property
    def _whole(self) -> Topology:
        binding = Binding(self.name, self.name, "")
        return Topology((self._exchange,), (self._queue(self.name),), (binding,))

    def _candidates(self) -> Iterator[str]:
        """One from each of ranges that double, so that the pool is a few times its holders."""
        if self.is_held:
            yield self.name
        kind = sorted(self._queue("").arguments.items())  # which all holders must declare alike
        for bits in count():
            number = random.randrange(1 << bits, 2 << bits)
            yield self.prefix + hashlib.sha256(f"{kind} {number}".encode()).hexdigest()[:32]

    async def _take(self, connection: Connection, name: str) -> bool:
        """To keep a name takes nothing but what a node answers without its cluster."""
        is_taken = await has_exchange(connection, name)
        if name != self.name:
            if is_taken or await _is_consumed(connection, name):
                return False
            self.name, self._is_emptied = name, False
        elif is_taken and self._is_bound and self._is_emptied:
            await connection.declare(Topology((self._exchange,)))
            return True
        self._is_bound = False
        await connection.declare(self._whole)
        self._is_bound = True
        if not self._is_emptied:
            await connection.purge(name)
            self._is_emptied = True
        return True


async def _is_consumed(connection: Connection, queue: str) -> bool:
    """By a holder whose exchange somebody has deleted."""
    with suppress(NotFound):
        return (await connection.inspect(queue)).consumers > 0
    return False
