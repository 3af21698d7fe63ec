"""Default settings, with every guarantee. Its prefetch is 64."""

from contextlib import asynccontextmanager

import moorline

service, listeners = moorline.Service("echo"), []


@service.method
async def echo(text: str) -> str:
    return text


@service.on("tick")
async def tick(event):
    for listener in listeners:
        listener(event)


@asynccontextmanager
async def server(url, heard):
    listeners.append(heard)
    async with moorline.connect(url) as bus, bus.serve(service):
        yield


@asynccontextmanager
async def calls(url):
    async with moorline.connect(url) as bus:
        client = bus.client("echo")
        yield lambda text: client.call("echo", text=text)


@asynccontextmanager
async def events(url):
    async with moorline.connect(url) as bus:
        yield lambda event: bus.publish("tick", event)
