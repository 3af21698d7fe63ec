"""A link in the runner that the broker has chosen to lead it, until that stops or is replaced."""

import asyncio
import logging
import os
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from urllib.parse import quote

from moorline._broker.session import Session
from moorline._core.waiting import CLOSE_TIMEOUT, OPERATION_TIMEOUT, at_most
from moorline._errors import ConfigError, MoorlineError
from moorline._handling.acknowledger import Acknowledger, queue_destination
from moorline._transport.interface import Connection, Refused
from moorline.links._config import End, Link
from moorline.links._forwarder import Forwarder, complain
from moorline.links._hops import Site
from moorline.links._upstream import Queues, Record

log = logging.getLogger("moorline")

REFUSED_PAUSE = 30.0


class LinkLeader(ABC):
    def __init__(
        self, link: Link, up: Session, down: Session, queues: Queues, record: Record
    ) -> None:
        self.record = record
        self.ready = False
        self.refusal: ConfigError | None = None
        self.trouble: str | None = None
        self.busy = asyncio.Lock()  # held through what must not be cut short
        self._link = link
        self._up = up
        self._down = down
        self._queues = queues
        self._acknowledger = Acknowledger(up, queues.parking_name)
        self._forwarder = Forwarder(link, down, self._acknowledger, queues.source, record)
        self._record_destination = queue_destination(queues.record)
        self._named: asyncio.Future[tuple[Site, Site]] = up.loop.create_future()
        self._over = False
        record.runner = f"{socket.gethostname()}:{os.getpid()}"

    @abstractmethod
    async def feed(self) -> None:
        """Give the forwarder messages until cancelled."""

    @abstractmethod
    async def leave(self) -> None:
        """Give back what has not been forwarded."""

    @property
    def in_hand(self) -> int:
        return 0 if self._over else self._forwarder.in_hand

    @property
    def state(self) -> str:
        if self._over:
            return "stopped"
        if self.refusal is not None and self.ready:
            return "refused"
        if self._down.publishing.connection is None:
            return "downstream-down"
        if self._down.blocked or self._forwarder.stopped:
            return "flow-stopped"
        if self.trouble or any(not active for active in self._up.health().subscriptions.values()):
            return "retrying" if self.ready or self.trouble else "starting"
        return "running" if self.ready and self._named.done() else "starting"

    async def identify_ends(self) -> None:
        """Learn the names of both ends, which loop prevention goes by."""
        upstream = self._site("upstream", await self._up.consuming.wait_connected())
        downstream = self._site("downstream", far := await self._reach_downstream())
        same = (upstream.cluster, upstream.vhost) == (downstream.cluster, downstream.vhost)
        if same and self._link.exchange and self._link.source == self._link.target:
            raise ConfigError(
                f"both ends are in a cluster named {upstream.cluster!r}, so it links onto itself. "
                "If they are two, name them apart with rabbitmqctl set_cluster_name"
            )
        self._named.set_result((upstream, downstream))
        self._forwarder.start(upstream, downstream, far.manages)

    async def write_record(self, timeout: float) -> None:
        if self._down.publishing.trouble and self._named.done() and not self._over:
            complain(self.record, f"downstream: {self._down.publishing.trouble}")
        self.record.state, self.record.written = self.state, time.time()
        self.record.in_flight = self.in_hand
        await self._up.send(self._record_destination, self._queues.message(self.record), timeout)

    async def end(self, timeout: float) -> None:
        """Settle what is in flight, within ``timeout``, and give back the rest."""
        try:
            async with at_most(timeout):
                if self._link.queue and self.state == "running":  # given back, they look run
                    await self._forwarder.wait_empty()
                await self._forwarder.drain()
                await self._acknowledger.wait_idle()
        finally:
            self._forwarder.abandon()
            self._over = True
        async with at_most(2 * CLOSE_TIMEOUT):
            await self.leave()
        if not self._up.publishing.trouble:
            with suppress(MoorlineError):
                await self.write_record(CLOSE_TIMEOUT)

    def report_trouble(self, trouble: str) -> None:
        if self.trouble is None:
            log.warning("link %r: %s; retrying", self._link.name, trouble)
        self.trouble = trouble
        complain(self.record, trouble)

    async def _reach_downstream(self) -> Connection:
        """A refusal there must not stop the buffer from collecting, or let it expire."""
        while True:
            try:
                connection = await self._down.publishing.wait_connected()
                if not connection.manages:
                    async with asyncio.timeout(OPERATION_TIMEOUT):
                        await connection.declare(self._forwarder.topology)
            except (ConfigError, Refused) as error:
                if self.refusal is None:
                    log.error("link %r cannot run: downstream: %s", self._link.name, error)
                self.refusal = ConfigError(f"downstream: {error}")
                complain(self.record, self.refusal)
                await asyncio.sleep(REFUSED_PAUSE)
            else:
                self.refusal = None
                return connection

    async def _sites(self) -> tuple[Site, Site]:
        return await asyncio.shield(self._named)

    @asynccontextmanager
    async def _operation(self) -> AsyncIterator[Connection]:
        connection = await self._up.consuming.wait_connected()
        async with self.busy, asyncio.timeout(OPERATION_TIMEOUT):
            yield connection

    def _site(self, end: End, connection: Connection) -> Site:
        settings = self._link.settings(end)
        url = settings.url
        uri = f"{url.scheme}://{settings.address(url.hosts[0])}/{quote(url.vhost, safe='')}"
        return Site(connection.cluster, url.vhost, uri)
