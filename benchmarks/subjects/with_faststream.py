"""Less safe in calls: replies use direct reply-to, which stores nothing, one call at a time."""

from contextlib import asynccontextmanager

from faststream.rabbit import (
    Channel,
    ExchangeType,
    QueueType,
    RabbitBroker,
    RabbitExchange,
    RabbitQueue,
)
from uvloop import new_event_loop  # noqa: F401

EXCHANGE = RabbitExchange("ticks", ExchangeType.TOPIC, durable=True)


def new_broker(url):
    channel = Channel(prefetch_count=128, publisher_confirms=True)
    return RabbitBroker(url, default_channel=channel, logger=None, apply_types=False)


@asynccontextmanager
async def server(url, heard):
    broker = new_broker(url)

    @broker.subscriber(RabbitQueue("echo", QueueType.QUORUM, durable=True))
    async def echo(request):
        return request["text"]

    @broker.subscriber(
        RabbitQueue("events", QueueType.QUORUM, durable=True, routing_key="tick"), EXCHANGE
    )
    async def tick(event):
        heard(event)

    async with broker:
        await broker.start()
        yield


@asynccontextmanager
async def calls(url):
    async def call(text):
        return await (await broker.request({"text": text}, "echo", persist=True)).decode()

    async with new_broker(url) as broker:
        yield call


@asynccontextmanager
async def events(url):
    async with new_broker(url) as broker:
        yield lambda event: broker.publish(
            event, exchange=EXCHANGE, routing_key="tick", persist=True
        )
