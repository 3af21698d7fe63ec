"""The drill on ``memory://`` in virtual time, so that a seed replays it exactly."""

import asyncio
import itertools
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing
from functools import partial
from unittest.mock import patch

import moorline
from moorline import links
from moorline._cli.drill import workload
from moorline._cli.drill.history import Entry, History
from moorline._cli.drill.injector import FAULTS, FaultInjector, Injection, schedule
from moorline._cli.drill.roles import Crashes
from moorline._events.topology import EXCHANGE
from moorline._transport import interface
from moorline._transport.interface import Fault
from moorline._transport.memory import MemoryBroker, MemoryConnection
from moorline.outbox import Outbox
from moorline.testing import _virtual
from moorline.testing._network import Connection, Network

_FAULTS_EACH = 3
_RATE = 1.5
_WORK = 0.3
_STALE = 60.0
_NOTICED = 28.0  # at the latest
_WITH_OUTBOX = 10  # one seed in so many, since its database is real and slow


def simulate(seed: int, kinds: Sequence[str] = tuple(FAULTS)) -> History:
    async def play(network: Network) -> History:
        injector = _Simulation(seed, network)
        with patch("logging.root.handlers", [Crashes("a process", injector.history.note)]):
            await injector.play(seed, kinds)
        return injector.history

    return _virtual.run(play, seed)


class _Simulation(FaultInjector):
    def __init__(self, seed: int, network: Network) -> None:
        super().__init__(seed)
        self.network = network
        self._names = (f"worker-{n}" for n in itertools.count())
        self._workers: dict[str, AsyncExitStack] = {}
        self._dying: list[asyncio.Task[None]] = []
        self._stop = asyncio.Event()

    async def play(self, seed: int, kinds: Sequence[str]) -> None:
        async with AsyncExitStack() as stack:
            self._near, self._far = MemoryBroker("drill-near"), MemoryBroker("drill-far")
            for broker in (self._near, self._far):
                stack.callback(broker.discard)
            stack.push_async_callback(self._stop_workers)
            await self._start(stack, with_outbox=seed % _WITH_OUTBOX == 0)
            await self.wait_flowing()
            for kind in itertools.islice(schedule(self.chance, kinds), _FAULTS_EACH):
                await asyncio.sleep(self.chance.random())
                if not await self.inject(kind, FAULTS[kind] * self.chance.random()):
                    break
            await self.finish()

    @asynccontextmanager
    async def connection(self, far: bool = False) -> AsyncIterator[interface.Connection]:
        yield (connection := MemoryConnection(self._far if far else self._near))
        await connection.close()

    async def stop_load(self) -> None:
        self._stop.set()
        await self._loading

    async def delete_exchange(self) -> None:
        self._near._state.delete_exchange(EXCHANGE.name)

    @asynccontextmanager
    async def kill(self) -> AsyncIterator[str]:
        (broker := self.chance.choice([self._near, self._near, self._far])).stop()
        yield broker.url
        broker.start()

    @asynccontextmanager
    async def cut(self) -> AsyncIterator[str]:
        for connection in self._some():
            connection.abort(Fault("cut"))
        yield "some connections"

    def freeze(self) -> Injection:
        return self._silence(stale_for=_STALE, heartbeats=False)

    def black_hole(self) -> Injection:
        return self._silence(stale_for=15, heartbeats=False)

    def partition(self) -> Injection:
        return self._silence(stale_for=_STALE, heartbeats=True)

    @asynccontextmanager
    async def rolling_restart(self) -> AsyncIterator[str]:
        yield "every worker"
        for name in list(self._workers):
            await self._workers.pop(name).aclose()
            await self._add_worker()

    @asynccontextmanager
    async def memory_alarm(self) -> AsyncIterator[str]:
        self._near.block()
        yield self._near.url
        self._near.unblock()

    @asynccontextmanager
    async def killed_worker(self) -> AsyncIterator[str]:
        self.network.dead.add(name := self.chance.choice(list(self._workers)))
        for connection in self.network.connections:
            if connection.process == name:
                connection.abort(Fault("killed"))
        self._dying.append(asyncio.create_task(self._workers.pop(name).aclose()))
        yield name
        await self._add_worker()

    @asynccontextmanager
    async def _silence(self, stale_for: float, heartbeats: bool) -> AsyncIterator[str]:
        """The connections never speak again, so the clients must find that out and leave them."""
        for connection in (struck := self._some()):
            connection.go_silent(stale_for, heartbeats)
        yield "some connections"
        if struck:
            await asyncio.wait([each.closed for each in struck], timeout=_NOTICED)

    def _some(self) -> list[Connection]:
        live = [each for each in self.network.connections if not each.closed.done()]
        return self.chance.sample(live, self.chance.randint(min(1, len(live)), len(live)))

    async def _start(self, stack: AsyncExitStack, with_outbox: bool) -> None:
        async with self.connection() as connection:
            await connection.declare(workload.AUDIT)
        await asyncio.gather(self._add_worker(), self._add_worker())
        link = workload.link(self._near.url, self._far.url)
        await stack.enter_async_context(links.Runner([link]))
        bus, outbox = await stack.enter_async_context(self._connect(self._near, "load")), None
        if with_outbox:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            outbox = stack.enter_context(closing(Outbox(f"sqlite:///{folder}/outbox.db")))
            relay = await stack.enter_async_context(self._connect(self._near, "relay"))
            await stack.enter_async_context(relay.relay(outbox))
        load = workload.Load(bus, outbox, self.history.note, _RATE)
        self._loading = asyncio.create_task(load.run(self._stop))

    async def _add_worker(self) -> None:
        name = next(self._names)
        stack = self._workers[name] = AsyncExitStack()
        services = workload.services(partial(self._note_if_alive, name), _WORK)
        for broker, of_site in zip((self._near, self._far), services, strict=True):
            bus = await stack.enter_async_context(self._connect(broker, name))
            for service in of_site:
                await stack.enter_async_context(bus.serve(service))

    async def _stop_workers(self) -> None:
        await asyncio.gather(*self._dying, *(each.aclose() for each in self._workers.values()))

    def _connect(self, broker: MemoryBroker, name: str) -> moorline.Bus:
        return moorline.connect(broker.url, name=name, wait=60)

    def _note_if_alive(self, name: str, entry: Entry) -> None:
        if name not in self.network.dead:
            self.history.note(entry)
