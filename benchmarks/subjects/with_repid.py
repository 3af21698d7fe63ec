"""It speaks AMQP 1.0, so it needs RabbitMQ 4. Its actors have no timeout and check no arguments.

``send_message`` and ``reply`` ask for no confirm, so messages go through the session that it offers
for advanced use, which does. It has no caller's side for replies: an actor here matches them up.
"""

import asyncio
import itertools
from contextlib import asynccontextmanager

from msgspec.json import decode, encode
from repid import AmqpServer, Repid, Router, catch_all_routing_strategy
from repid.connections.amqp import AmqpMessageHeader
from uvloop import new_event_loop  # noqa: F401

DURABLE = AmqpMessageHeader(durable=True)


class Converter:
    """Gives an actor its decoded payload, which is quicker than either of repid's own."""

    def __init__(self, actor, **_):
        pass

    async def convert_inputs(self, *, message, **_):
        return [decode(message.payload)], {}


@asynccontextmanager
async def connect(url, **actors):
    """Serves each queue with its actor, and gives a function that sends to a queue."""
    prefix, server = url.rpartition("/")[2], AmqpServer(url)
    app, router = Repid(), Router(converter=Converter, timeout=0)
    for queue, actor in actors.items():
        router.actor(
            actor, channel=f"{prefix}.{queue}", routing_strategy=catch_all_routing_strategy
        )
    app.include_router(router)
    app.servers.register_server("default", server, is_default=True)

    def send(queue, value):
        return server.managed_session.sender_pool.send(
            f"/queues/{prefix}.{queue}", encode(value), message_header=DURABLE, settled=False
        )

    async with server.connection(), asyncio.TaskGroup() as tasks:
        await server.managed_session.get_session()
        if actors:
            tasks.create_task(app.run_worker(tasks_limit=128, register_signals=[]))
        yield send


@asynccontextmanager
async def server(url, heard):
    async def echo(request):
        await send(request["reply_to"], {"number": request["number"], "text": request["text"]})

    async def tick(event):
        heard(event)

    async with connect(url, requests=echo, events=tick) as send:
        yield


@asynccontextmanager
async def calls(url):
    waiting, numbers = {}, itertools.count()

    async def on_reply(reply):
        waiting.pop(reply["number"]).set_result(reply["text"])

    async def call(text):
        waiting[number := next(numbers)] = reply = asyncio.get_running_loop().create_future()
        await send("requests", {"number": number, "reply_to": "replies", "text": text})
        return await reply

    async with connect(url, replies=on_reply) as send:
        yield call


@asynccontextmanager
async def events(url):
    async with connect(url) as send:
        yield lambda event: send("events", event)
