"""The broker as a stranger sees it: no recovery, and a new connection for each job."""

import asyncio
import json
from collections import deque
from contextlib import asynccontextmanager

from moorline._core.settings import load_settings
from moorline._transport import dialler
from moorline._transport.interface import Fault, Message, NotFound, Outcome, Topology


def over_amqp10(url):
    return url.replace("amqp", "amqp10", 1)


async def dial(url, **options):
    settings = load_settings(url, options)
    for host in settings.url.hosts:
        try:
            return await dialler(settings.url.scheme)(await settings.endpoint(host, "test"))
        except Fault:
            if host is settings.url.hosts[-1]:
                raise
    raise AssertionError("no hosts")


async def send(sender, message, mandatory=True):
    """Messages that are sent at once keep their order, also while the sender has no room."""
    outcome = asyncio.get_running_loop().create_future()
    waiting = vars(sender).setdefault("waiting", deque())

    def pump():
        while waiting and sender.send(*waiting[0]):
            waiting.popleft()

    waiting.append((message, mandatory, outcome.set_result))
    sender.on_room = pump
    try:
        pump()
    except Fault:
        waiting.clear()
        raise
    await asyncio.wait([outcome, sender.closed], return_when=asyncio.FIRST_COMPLETED)
    return outcome.result() if outcome.done() else sender.closed.result()


def envelope(**fields):
    return json.dumps({"oslo.version": "2.0", "oslo.message": json.dumps(fields)}).encode()


def opened(message):
    return json.loads(json.loads(message.body)["oslo.message"])


class Raw:
    def __init__(self, url):
        self.url = url

    @asynccontextmanager
    async def connection(self):
        connection = await dial(self.url)
        try:
            yield connection
        finally:
            await connection.close()

    async def publish(self, exchange, key, *bodies, **properties):
        async with self.connection() as connection:
            sender = await connection.sender()
            sent = [send(sender, Message(exchange, key, body, **properties)) for body in bodies]
            assert set(await asyncio.gather(*sent)) == {Outcome.ACCEPTED}

    async def declare(self, *queues, exchanges=(), bindings=()):
        async with self.connection() as connection:
            await connection.declare(Topology(exchanges, queues, bindings))

    async def delete(self, queue):
        async with self.connection() as connection:
            await connection.delete(queue)

    async def state(self, queue):
        """None if there is no such queue."""
        async with self.connection() as connection:
            try:
                return await connection.inspect(queue)
            except NotFound:
                return None

    async def holds(self, queue, ready=None, consumers=None):
        state = await self.state(queue)
        return bool(state and ready in (None, state.ready) and consumers in (None, state.consumers))

    async def lacks(self, queue):
        return await self.state(queue) is None

    async def take(self, queue):
        async with self.connection() as connection:
            receiver = await connection.receiver(queue)
            if delivery := await receiver.get():
                receiver.ack(delivery.tag)
            await receiver.close()
            return delivery and delivery.message
