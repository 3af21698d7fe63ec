"""A client in Rust, with threads of its own. Less safe in calls: its reply queue is a transient
classic one, and no option changes that. So replies are not acknowledged, which doubles its rate.

Its other queues take their type from the virtual host. Its messages are marked transient, since
0.1.2 does not export ``DeliveryMode``, but a quorum queue stores them as it does any other.
"""

from contextlib import asynccontextmanager
from urllib.parse import urlsplit

from amqp_rs import AsyncEventbus, Config, ConfigOptions, QoSConfig
from msgspec.json import decode, encode
from uvloop import new_event_loop  # noqa: F401


def new_bus(url):
    url = urlsplit(url)
    names = ConfigOptions(queue_name="events", rpc_exchange_name="rpc", rpc_queue_name="requests")
    quality = QoSConfig(
        pub_confirm=True,
        rpc_client_confirm=True,
        rpc_server_confirm=True,
        sub_prefetch=128,
        rpc_server_prefetch=128,
        rpc_client_auto_ack=True,
    )
    config = Config(url.hostname, url.port, url.username, url.password, url.path[1:], names)
    return AsyncEventbus(config, quality)


@asynccontextmanager
async def server(url, heard):
    async def echo(request):
        return encode(decode(request.body)["text"])

    async def tick(event):
        heard(decode(event.body))

    bus = new_bus(url)
    await bus.provide_resource("echo", echo)
    await bus.subscribe("ticks", "tick", tick)
    yield


@asynccontextmanager
async def calls(url):
    async def call(text):
        return decode(await bus.rpc_client("rpc", "echo", encode({"text": text})))

    bus = new_bus(url)
    yield call


@asynccontextmanager
async def events(url):
    bus = new_bus(url)
    yield lambda event: bus.publish("ticks", "tick", encode(event))
