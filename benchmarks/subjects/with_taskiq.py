"""Events only, since its results need another store. Its aio-pika broker is durable by default.

It acknowledges after the task, checks no arguments, and has pydantic write its JSON directly.
"""

import asyncio
from contextlib import asynccontextmanager

from taskiq.acks import AcknowledgeType
from taskiq.api import run_receiver_task
from taskiq.formatters.json_formatter import JSONFormatter
from taskiq_aio_pika import AioPikaBroker
from uvloop import new_event_loop  # noqa: F401


async def new_task(url, heard=None):
    broker = AioPikaBroker(url, qos=128).with_formatter(JSONFormatter())
    broker.is_worker_process = heard is not None

    @broker.task("tick")
    async def tick(event):
        heard(event)

    await broker.startup()
    return tick


@asynccontextmanager
async def server(url, heard):
    receiver = run_receiver_task(
        (await new_task(url, heard)).broker,
        validate_params=False,
        max_async_tasks=128,
        ack_time=AcknowledgeType.WHEN_EXECUTED,
    )
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(receiver)
        yield


@asynccontextmanager
async def events(url):
    yield (await new_task(url)).kiq
