"""The course of a drill, and the faults that need nothing but a connection."""

import asyncio
import random
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager

from moorline._broker import timings
from moorline._cli.drill import checker, workload
from moorline._cli.drill.history import Fault, History, Stream
from moorline._core.waiting import at_most
from moorline._events.topology import EXCHANGE
from moorline._transport import interface
from moorline._transport.interface import Connection
from moorline.testing import ClusterError

#: A fault is in effect while its context is entered, and gives the name of what it struck.
Injection = AbstractAsyncContextManager[str]

#: The kinds of fault, and for how many seconds each is held.
FAULTS = {
    "kill": 3.0,
    "freeze": 20.0,
    "rolling-restart": 0.0,
    "cut": 0.0,
    "black-hole": 12.0,
    "partition": 20.0,
    "memory-alarm": 5.0,
    "full-queue": 4.0,
    "deleted-queue": 0.0,
    "deleted-exchange": 0.0,
    "killed-worker": 1.0,
}

_RECOVERY = 90.0
_DRAIN = 240.0  # RabbitMQ takes 180 s to try again with a retry that it could not hand over
_COLLECTING = 60.0
_POLL = 0.5


def schedule(chance: random.Random, kinds: Sequence[str]) -> Iterator[str]:
    """Every kind once, in a seeded order, over and over."""
    while kinds:
        yield from chance.sample(kinds, len(kinds))


class FaultInjector(ABC):
    """Has a method for each of ``FAULTS``."""

    def __init__(self, seed: int) -> None:
        self.history = History(workload.TIMEOUT)
        self.doing = "starting"
        self.unrecovered: str | None = None  # why the cluster can take no more faults
        self.chance = random.Random(seed)
        self.now = asyncio.get_running_loop().time

    @abstractmethod
    def connection(self, far: bool = False) -> AbstractAsyncContextManager[Connection]:
        """One of the drill's own, which no fault is aimed at."""

    @abstractmethod
    async def stop_load(self) -> None: ...

    @abstractmethod
    async def delete_exchange(self) -> None: ...

    async def inject(self, kind: str, hold: float | None = None) -> bool:
        """Whether traffic came back."""
        if kind == "deleted-queue":  # only what is in it just now has an excuse for being lost
            await self._settle(timings.DEFAULTS.recovery, "cast", "event")
        self.doing, start = kind, self.now()
        inject: Callable[[], Injection] = getattr(self, kind.replace("-", "_"))
        async with AsyncExitStack() as mending:
            target = await mending.enter_async_context(inject())
            self.doing, struck = f"{kind} of {target}", self.now()
            await asyncio.sleep(FAULTS[kind] if hold is None or not FAULTS[kind] else hold)
            try:
                await mending.aclose()
            except ClusterError as error:
                self.unrecovered = f"the broker did not get over the {self.doing}: {error}"
        end = self.now()
        self.doing = f"recovering from {self.doing}"
        recovered = await self.wait_flowing()
        self.history.note(Fault(kind, target, start, struck, end, recovered))
        self.doing = "running"
        return recovered

    async def wait_flowing(self) -> bool:
        since = self.now()
        while not self.history.is_flowing(since):
            if self.now() > since + _RECOVERY or self.history.crashes:
                return False
            await asyncio.sleep(_POLL)
        return True

    async def finish(self) -> None:
        self.doing = "draining"
        await self.stop_load()
        doomed = self.history.crashes or not all(each.recovered for each in self.history.faults)
        await self._settle(
            0 if doomed else _DRAIN, "cast", "event", "link", "outbox", "ordered", "delayed"
        )

    async def _settle(self, patience: float, *streams: Stream) -> None:
        """Let what has been confirmed so far arrive."""
        history, until = self.history, self.now()
        while True:
            for far in (False, True):
                # the faults may have hurt a replica
                async with (
                    at_most(_COLLECTING, interface.Fault),
                    self.connection(far) as connection,
                ):
                    await workload.collect(connection, history.note)
            missing = (any(checker.lost(history, each, until)) for each in streams)
            if self.now() >= until + patience or not any(missing):
                return
            await asyncio.sleep(_POLL)

    @asynccontextmanager
    async def full_queue(self) -> AsyncIterator[str]:
        async with self.connection() as connection:
            await connection.declare(workload.FULL)
            yield "a subscriber"
            await connection.delete("full")

    @asynccontextmanager
    async def deleted_queue(self) -> AsyncIterator[str]:
        queue = self.chance.choice([workload.EVENT_QUEUE, workload.REQUEST_QUEUE])
        async with self.connection() as connection:
            await connection.delete(queue)
        yield queue

    @asynccontextmanager
    async def deleted_exchange(self) -> AsyncIterator[str]:
        await self.delete_exchange()
        async with self.connection() as connection:
            await connection.declare(workload.AUDIT)  # that binding is the drill's own
        yield EXCHANGE.name
