"""RabbitMQ 4: its addresses, and the pair of links on which it answers requests like HTTP's."""

import re
from contextlib import suppress
from functools import lru_cache
from typing import Any
from urllib.parse import quote, urlencode

import proton

from moorline._transport import rabbitmq
from moorline._transport.amqp10 import values
from moorline._transport.amqp10.brokers import Broker
from moorline._transport.amqp10.channel import Channel, Node, take, transmit
from moorline._transport.interface import (
    Binding,
    Exchange,
    Fault,
    Message,
    NotFound,
    Queue,
    QueueState,
    Refused,
    Topology,
)

_ROUTER = Node(None)
_PASSING = re.compile("timed out|(?<!-)timeout|is down|has crashed|is stopped")


class RabbitMQ(Broker):
    manages = True

    def address(self, message: Message) -> tuple[Node, Message]:
        return _ROUTER, message

    def address_field(self, message: Message) -> str:
        if message.exchange:
            return _path("exchanges", message.exchange, message.routing_key)
        return _path("queues", message.routing_key)

    def source(self, queue: str) -> Node:
        return Node(_path("queues", queue))

    async def declare(self, topology: Topology) -> None:
        version = rabbitmq.version_of(self._stream.connection.remote_properties.get("version"))
        await rabbitmq.declare(self._declare, version, topology)

    async def _declare(self, topology: Topology) -> None:
        for exchange in (each for each in topology.exchanges if each.if_missing):
            with suppress(Refused):  # it has other attributes, or is not ours to configure
                async with _Job(self._stream) as job:
                    await _declare_exchange(job, exchange)
        async with _Job(self._stream) as job:
            for exchange in (each for each in topology.exchanges if not each.if_missing):
                await _declare_exchange(job, exchange)
            for queue in topology.queues:
                await _declare_queue(job, queue)
            for binding in topology.bindings:
                destination = "destination_exchange" if binding.to_exchange else "destination_queue"
                body = {
                    "source": binding.exchange,
                    destination: binding.queue,
                    "binding_key": binding.key,
                    "arguments": values.typed(dict(binding.arguments)),
                }
                await job.request("POST", "/bindings", body)

    async def unbind(self, binding: Binding) -> None:
        destination = "dste" if binding.to_exchange else "dstq"
        query = {"src": binding.exchange, destination: binding.queue, "key": binding.key}
        async with _Job(self._stream) as job:
            for found in await job.request("GET", f"/bindings?{urlencode(query, quote_via=quote)}"):
                if found["arguments"] == binding.arguments:
                    await job.request("DELETE", found["location"])

    async def inspect(self, queue: str) -> QueueState:
        async with _Job(self._stream) as job:
            found = await job.request("GET", _path("queues", queue))
        return QueueState(found["message_count"], found["consumer_count"])

    async def delete(self, queue: str) -> None:
        async with _Job(self._stream) as job:
            await job.request("DELETE", _path("queues", queue))

    async def delete_exchange(self, name: str) -> None:
        async with _Job(self._stream) as job:
            await job.request("DELETE", _path("exchanges", name))

    async def purge(self, queue: str) -> None:
        async with _Job(self._stream) as job:
            await job.request("DELETE", _path("queues", queue, "messages"))

    async def renew(self, token: str) -> None:
        async with _Job(self._stream) as job:
            await job.request("PUT", "/auth/tokens", token.encode())


class _Job(Channel):
    """A session for one job: a lack of permission ends it, and must take nothing else along."""

    async def _set_up(self) -> None:
        node, name = Node("/management"), next(self._stream.names)
        settings = {"properties": {"paired": True}, "snd_settle_mode": proton.Link.SND_SETTLED}
        self._requests = self._attach_sender(node, name, **settings)
        self._responses = self._attach_receiver(node, name, **settings)
        self._requests.source.address = self._responses.target.address = node.address
        self._answers: list[bytes] = []

    async def request(self, method: str, path: str, body: object = None) -> Any:
        await self._wait(lambda: self._requests.credit > 0)
        properties = [next(self._stream.names), None, path, method, "$me"]
        payload = values.write_sections((values.PROPERTIES, properties), (values.VALUE, body))
        self._responses.flow(1)
        transmit(self._requests, payload).settle()
        self._stream.touch()
        await self._wait(lambda: self._answers)
        sections = values.read_sections(self._answers.pop())
        status, answer = int(sections[values.PROPERTIES][3]), values.plain(sections[values.VALUE])
        if status >= 400:
            raise _fault(status, answer)
        return answer

    def on_delivery(self, delivery: Any) -> None:
        if delivery.link == self._responses and (taken := take(self._responses)):
            taken[0].settle()
            self._answers.append(taken[1])
            self.on_change()


async def _declare_exchange(job: _Job, exchange: Exchange) -> None:
    path = _path("exchanges", exchange.name)
    if exchange.passive:  # the management link has no such request
        await job.probe(Node(path))
    else:
        attributes = {"durable": exchange.durable, "auto_delete": exchange.auto_delete}
        body = {"type": exchange.kind, **attributes, "arguments": exchange.arguments}
        await job.request("PUT", path, body)


async def _declare_queue(job: _Job, queue: Queue) -> None:
    path = _path("queues", queue.name)
    if queue.passive:
        await job.request("GET", path)
    else:
        attributes = {"durable": queue.durable, "auto_delete": queue.auto_delete}
        await job.request("PUT", path, {**attributes, "arguments": dict(queue.arguments)})


def _fault(status: int, text: str) -> Fault:
    if status == 404 or text.startswith(("no exchange", "no queue")):
        return NotFound(text)
    if status >= 500 or (status == 400 and _PASSING.search(text)):
        return Fault(text)
    return rabbitmq.refusal(text, status == 403)


@lru_cache(maxsize=1024)
def _path(kind: str, *names: str) -> str:
    return "/".join(("", kind, *(quote(name, safe="") for name in names)))
