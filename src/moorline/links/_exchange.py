"""Feeds an exchange link: a buffer queue upstream, bound for what the downstream wants."""

import asyncio
import math
from typing import Any

import msgspec

from moorline._broker import management
from moorline._broker.consumer import Consumer
from moorline._broker.queue_spec import QueueSpec
from moorline._core.settings import Endpoint
from moorline._errors import ConfigError
from moorline._events.topology import WATCH_PREFIX
from moorline._threads.pool import ThreadPool
from moorline._transport.interface import Exchange, Fault, Topology
from moorline.links import _hops
from moorline.links._config import Link
from moorline.links._leader import LinkLeader
from moorline.links._upstream import Bound

FOLLOW_INTERVAL = 2.0


class _Listed(msgspec.Struct):
    destination: str
    routing_key: str
    arguments: dict[str, Any]


class ExchangeLeader(LinkLeader):
    _consumer: Consumer | None = None

    async def feed(self) -> None:
        link, record = self._link, self.record
        listed = [Bound(link.source, key) for key in link.bindings or ()]
        # Until the downstream has been asked, what it wanted before is the best that is known.
        wanted = listed or [each for each in record.bindings if each.exchange == link.source]
        await self._remember(wanted)
        self._consumer = self._up.consume(self._source(wanted), self._forwarder.take, link.prefetch)
        self._consumer.on_lost = self._forwarder.drop_lost
        await self._consumer.wait_started()
        await self._rebind(wanted)
        self.ready = True
        await (self._follow() if link.follow else asyncio.Event().wait())

    async def leave(self) -> None:
        if self._consumer is not None:
            await self._consumer.cancel()
            await self._consumer.close()

    async def _follow(self) -> None:
        link, threads, now = self._link, ThreadPool("link"), self._up.loop.time
        seen = {_identity(each): (each, now()) for each in self.record.bindings}
        try:
            while True:
                upstream, downstream = await self._sites()
                try:
                    settings = link.settings("downstream")  # its files may be half written
                    endpoint = await settings.endpoint(settings.url.hosts[0], "management")
                    found = await threads.call(_bindings_of, link, endpoint)
                    asked = now()
                    for each in found:
                        arguments = _hops.propagate(
                            each.arguments, link.max_hops, upstream, downstream, link.target
                        )
                        if arguments is not None:
                            bound = Bound(link.source, each.routing_key, arguments)
                            seen[_identity(bound)] = bound, asked
                    # A binding can vanish for a while with a node, and events must not be missed.
                    seen = {k: v for k, v in seen.items() if asked - v[1] < link.unbind_after}
                    await self._rebind([bound for bound, _ in seen.values()])
                    self.trouble = None
                except (ConfigError, Fault, TimeoutError) as error:
                    self.report_trouble(str(error) or "the upstream does not answer")
                await asyncio.sleep(FOLLOW_INTERVAL)
        finally:
            threads.close()

    async def _rebind(self, wanted: list[Bound]) -> None:
        """New bindings are made before old ones go, and each is on record while it exists."""
        assert self._consumer is not None
        source = self._source(wanted)
        if source.topology.bindings != self._consumer.source.topology.bindings:
            await self._remember(wanted)
            async with self._operation() as connection:
                await connection.declare(source.topology)
            await self._consumer.change_source(source)
        for old in _without(self.record.bindings, wanted):
            async with self._operation() as connection:
                await connection.unbind(self._queues.binding(old))
            self.record.bindings.remove(old)

    async def _remember(self, wanted: list[Bound]) -> None:
        self.record.bindings += _without(wanted, self.record.bindings)
        await self.write_record(math.inf)

    def _source(self, wanted: list[Bound]) -> QueueSpec:
        exchange = Exchange(self._link.source, self._link.exchange_type, if_missing=True)
        bindings = tuple(map(self._queues.binding, wanted))
        topology = Topology((exchange,), (self._queues.buffer,), bindings)
        return QueueSpec(self._queues.source, topology)


def _bindings_of(link: Link, downstream: Endpoint) -> list[_Listed]:
    path = "exchanges", downstream.vhost, link.target, "bindings", "source"
    try:
        found = management.Api(link.management_urls, downstream).get(list[_Listed], *path)
    except Fault as fault:
        raise Fault(f"cannot follow the downstream's bindings ({fault})") from None
    return [each for each in found if not each.destination.startswith(WATCH_PREFIX)]


def _without(these: list[Bound], those: list[Bound]) -> list[Bound]:
    unwanted = set(map(_identity, those))
    return [each for each in these if _identity(each) not in unwanted]


def _identity(bound: Bound) -> bytes:
    return msgspec.json.encode(bound, order="sorted")
