"""Less safe in calls: its reply queue is a classic one that dies with the connection."""

from contextlib import asynccontextmanager

import aio_pika
from aio_pika.patterns import JsonRPC
from msgspec.json import decode, encode
from uvloop import new_event_loop  # noqa: F401

QUORUM = {"x-queue-type": "quorum"}


@asynccontextmanager
async def open_channel(url):
    async with await aio_pika.connect_robust(url) as connection:
        channel = await connection.channel(publisher_confirms=True)
        await channel.set_qos(prefetch_count=128)
        yield channel


@asynccontextmanager
async def server(url, heard):
    async def echo(*, text):
        return text

    async def on_event(message):
        heard(decode(message.body))
        await message.ack()

    async with open_channel(url) as channel:
        rpc = await JsonRPC.create(channel)
        await rpc.register("echo", echo, durable=True, arguments=dict(QUORUM))
        queue = await channel.declare_queue("events", durable=True, arguments=QUORUM)
        await queue.bind("amq.topic", "tick")
        await queue.consume(on_event)
        yield


@asynccontextmanager
async def calls(url):
    async with open_channel(url) as channel:
        rpc = await JsonRPC.create(channel)
        yield lambda text: rpc.call("echo", {"text": text}, delivery_mode=2)


@asynccontextmanager
async def events(url):
    async with open_channel(url) as channel:
        exchange = await channel.get_exchange("amq.topic")
        yield lambda event: exchange.publish(
            aio_pika.Message(encode(event), delivery_mode=2), "tick"
        )
