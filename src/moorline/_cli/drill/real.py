"""A drill on a throw-away cluster, which it starts itself: no fault can reach another broker.

Each node has a proxy in front of it. At first only one of those lets anybody in, so that every
connection, and with them every queue's leader, starts on the node that the first fault strikes.
"""

import asyncio
import os
import sys
from collections import deque
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing
from pathlib import Path
from typing import Self

import msgspec

from moorline._cli.drill import workload
from moorline._cli.drill.history import Crash, Journal
from moorline._cli.drill.injector import FaultInjector
from moorline._cli.drill.roles import Script, outbox_url
from moorline._core.settings import load_settings
from moorline._events.topology import EXCHANGE
from moorline._transport import dialler
from moorline._transport.interface import Connection, Fault
from moorline.outbox import Outbox
from moorline.testing import Cluster, ClusterError, Node, Proxy
from moorline.testing._node import Process

_ROLES = ("worker-1", "worker-2", "relay", "link")
_VICTIM = "worker-2"  # the other lives through the drill, to show whether it grows
_READING = 0.2
_START = 60.0


class ClusterInjector(FaultInjector):
    def __init__(
        self, cluster: Cluster, folder: Path, seed: int, rate: float, full_load: bool = False
    ) -> None:
        super().__init__(seed)
        self._cluster = cluster
        self._folder = folder
        self._rate, self._full_load = rate, full_load
        self._doors = deque(cluster.nodes)  # the first takes the drill's own connections
        self._proxies: dict[Node, Proxy] = {}
        self._processes: dict[str, Process] = {}

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            self._stack = stack
            await self._start()
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._stack.aclose()

    @asynccontextmanager
    async def connection(self, far: bool = False) -> AsyncIterator[Connection]:
        address = self._doors[0].address
        settings = load_settings(self._cluster.url_for(address, vhost=self._vhosts[far]), {})
        connection = await dialler("amqp")(await settings.endpoint(settings.url.hosts[0], "drill"))
        try:
            yield connection
        except Fault:
            self._doors.rotate()
            raise
        finally:
            await connection.close()

    async def stop_load(self) -> None:
        if load := self._processes.pop("load", None):
            await asyncio.to_thread(load.terminate, 3 * workload.TIMEOUT)
        self._catch_up()

    async def delete_exchange(self) -> None:
        path = f"exchanges/{self._vhosts[False]}/{EXCHANGE.name}"
        await asyncio.to_thread(self._cluster.api, "DELETE", path)

    @asynccontextmanager
    async def kill(self) -> AsyncIterator[str]:
        (node := self._node()).kill()
        yield node.name
        await self._bring_back(node)

    @asynccontextmanager
    async def freeze(self) -> AsyncIterator[str]:
        (node := self._node()).freeze()
        yield node.name
        node.thaw()
        await asyncio.to_thread(node.wait_caught_up)

    @asynccontextmanager
    async def partition(self) -> AsyncIterator[str]:
        await asyncio.to_thread(self._cluster.partition, node := self._node())
        yield node.name
        await asyncio.to_thread(self._cluster.heal)
        await asyncio.to_thread(node.wait_caught_up)

    @asynccontextmanager
    async def rolling_restart(self) -> AsyncIterator[str]:
        yield "every node"
        for node in self._cluster.nodes:
            await asyncio.to_thread(node.stop)
            await self._bring_back(node)

    @asynccontextmanager
    async def cut(self) -> AsyncIterator[str]:
        self._proxies[node := self._node()].cut()
        yield f"the clients of {node.name}"

    @asynccontextmanager
    async def black_hole(self) -> AsyncIterator[str]:
        self._proxies[node := self._node()].stall()
        yield f"the clients of {node.name}"
        self._proxies[node].resume()

    @asynccontextmanager
    async def memory_alarm(self) -> AsyncIterator[str]:
        await asyncio.to_thread((node := self._node()).raise_alarm)
        yield node.name
        await asyncio.to_thread(node.clear_alarm)

    @asynccontextmanager
    async def killed_worker(self) -> AsyncIterator[str]:
        self._processes.pop(_VICTIM).kill()
        yield _VICTIM
        await self._launch(_VICTIM)

    async def _start(self) -> None:
        cluster, stack = self._cluster, self._stack
        self._proxies = {node: stack.enter_context(Proxy(node.address)) for node in cluster.nodes}
        self._vhosts = {far: cluster.add_vhost() for far in (False, True)}
        # At full load the proxies would be the bottleneck, and spare the broker.
        ways = cluster.nodes if self._full_load else list(self._proxies.values())
        near, far = (
            cluster.url_for(*(each.address for each in ways), vhost=vhost)
            for vhost in self._vhosts.values()
        )
        script = Script(near, far, self._rate, self._full_load)
        (self._folder / "script.json").write_bytes(msgspec.json.encode(script))
        Outbox(outbox_url(self._folder)).close()
        self._journal = stack.enter_context(closing(Journal(self._folder / "journal")))
        stack.callback(asyncio.create_task(self._read()).cancel)
        stack.callback(self._kill_all)
        async with self.connection() as connection:
            await connection.declare(workload.AUDIT)
        for proxy in list(self._proxies.values())[1:]:
            proxy.refuse()
        await asyncio.gather(*map(self._launch, _ROLES))
        await self._launch("load")
        if not await self.wait_flowing():
            raise ClusterError(f"the drill's traffic did not start: see the logs in {self._folder}")
        for proxy in self._proxies.values():
            proxy.resume()
        self.doing = "running"

    async def _launch(self, role: str) -> None:
        command = [sys.executable, "-m", "moorline._cli.drill.roles", role, str(self._folder)]
        process = self._processes[role] = Process(command, os.environ, self._folder / f"{role}.log")
        deadline = self.now() + _START
        while not any(each.pid == process.group for each in self.history.samples[-100:]):
            if not process.running or self.now() > deadline:
                raise ClusterError(f"{role} did not start: see {self._folder / role}.log")
            await asyncio.sleep(_READING)

    async def _read(self) -> None:
        while True:
            self._catch_up()
            for role in [role for role, process in self._processes.items() if not process.running]:
                self._processes.pop(role).kill()
                self.history.note(Crash(role, "its process ended"))
            await asyncio.sleep(_READING)

    def _kill_all(self) -> None:
        while self._processes:
            self._processes.popitem()[1].kill()

    def _catch_up(self) -> None:
        for entry in self._journal.news():
            self.history.note(entry)

    def _node(self) -> Node:
        """The one with the most connections, or now and then any."""
        pick, busiest = self.chance.choice(self._cluster.nodes), self.chance.random() < 0.75
        if busiest or not self.history.faults:
            return max(self._proxies, key=lambda node: self._proxies[node].open)
        return pick

    async def _bring_back(self, node: Node) -> None:
        await asyncio.to_thread(node.start)
        await asyncio.to_thread(node.wait_caught_up)
