"""The same, with two middlewares and a dependency that cleans up."""

from contextlib import asynccontextmanager

import moorline
from benchmarks.subjects.with_moorline import calls, events  # noqa: F401

service, listeners = moorline.Service("echo"), []


@service.middleware
@service.middleware
async def passes(context, call_next):
    return await call_next()


async def session():
    yield "open"


@service.method
async def echo(text: str, db: str = moorline.Depends(session)) -> str:
    return text


@service.on("tick")
async def tick(event, db: str = moorline.Depends(session)):
    for listener in listeners:
        listener(event)


@asynccontextmanager
async def server(url, heard):
    listeners.append(heard)
    async with moorline.connect(url) as bus, bus.serve(service):
        yield
