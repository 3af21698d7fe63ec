"""Workers on the simulated network, which a handler can kill and which start again."""

import asyncio
import itertools
from contextlib import asynccontextmanager, suppress

import moorline
from moorline._transport.interface import Fault
from tests.support.virtual import URL

_numbers = itertools.count()


class Process:
    def __init__(self, net, make_service, grace=0):
        self.deaths = 0
        self._net, self._make_service, self._grace = net, make_service, grace
        self._started = asyncio.Event()

    def kill(self):
        if self._name not in self._net.dead:
            self.deaths += 1
            self._net.dead.add(self._name)
            for connection in self._net.connections:
                if connection.process == self._name:
                    connection.abort(Fault("killed"))
            self._life.cancel()

    def is_alive(self):
        """Of the life that it is in now."""
        name = self._name
        return lambda: name not in self._net.dead

    async def stop(self):
        """As SIGTERM does. It starts again."""
        self._life.cancel()
        await asyncio.wait([self._life])

    async def die(self):
        """For a handler to await."""
        self.kill()
        await asyncio.Event().wait()

    async def _live(self):
        self.bus = moorline.connect(URL, name=self._name)
        async with self.bus, self.bus.serve(self._make_service(self), grace=self._grace):
            self._started.set()
            await asyncio.Event().wait()

    async def _supervise(self, restart):
        while restart or not self.deaths:
            self._name = f"process-{next(_numbers)}"
            self._life = asyncio.create_task(self._live())
            try:
                await asyncio.wait([self._life])
            finally:
                self._life.cancel()
                await asyncio.wait([self._life])


@asynccontextmanager
async def process(net, make_service, *, restart=True, grace=0):
    made = Process(net, make_service, grace)
    supervising = asyncio.create_task(made._supervise(restart))
    try:
        await made._started.wait()
        yield made
    finally:
        supervising.cancel()
        with suppress(asyncio.CancelledError):
            await supervising
