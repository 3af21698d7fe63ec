"""Running until a signal, and stopping on time."""

import asyncio
import logging
import os
import signal
import threading
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from typing import Protocol

import moorline
from moorline._app.bus import Bus
from moorline._app.worker import Worker
from moorline._errors import MoorlineError
from moorline.links import Runner

log = logging.getLogger("moorline")

# After the grace period: time to cancel, say goodbye to the broker, and run exit handlers.
_LAST_WORDS = 3.0


class Stoppable(Protocol):
    async def __aenter__(self) -> object: ...

    async def stop(self) -> None: ...


def status_server(
    subject: Bus | Runner, port: int | None, host: str
) -> AbstractAsyncContextManager[object]:
    return nullcontext() if port is None else moorline.telemetry.StatusServer(subject, port, host)


async def run_until_signal(
    bus: Bus,
    workers: Sequence[Stoppable],
    grace: float,
    status: AbstractAsyncContextManager[object],
) -> None:
    async with status:
        await _run(bus, workers, grace)


async def _run(bus: Bus, workers: Sequence[Stoppable], grace: float) -> None:
    stop = on_signal(grace)
    failed: list[str] = []

    def ended(worker: Worker) -> None:
        if not stop.done():
            failed.append(worker.service.name)
            stop.set_result(None)

    async def start() -> None:
        for worker in workers:
            await worker.__aenter__()
            if isinstance(worker, Worker):
                worker._on_stopped(partial(ended, worker))
        await bus  # a relay starts without a broker, and must still end if that refuses it

    starting = asyncio.create_task(start())
    stop.add_done_callback(lambda _: starting.cancel())
    try:
        await asyncio.wait([starting])
        if not starting.cancelled():
            starting.result()
        await stop
        log.info("stopping")
        # The error of a worker that ended by itself is in the log already.
        await asyncio.gather(*(each.stop() for each in workers), return_exceptions=bool(failed))
    finally:
        stop.cancel()
        await bus.close()
    if failed:
        raise MoorlineError(f"{failed[0]} has stopped, because its lifespan failed")


def on_signal(grace: float) -> asyncio.Future[None]:
    """Done at the first signal. The process ends soon after ``grace``, or at a second signal.

    The same deadline starts if the caller ends the future for a reason of its own. The handler is
    Python's, not the loop's, so that it runs even while a handler blocks the loop.
    """
    loop = asyncio.get_running_loop()
    stop: asyncio.Future[None] = loop.create_future()
    owner, signalled = os.getpid(), False

    def start_deadline(_: object = None) -> None:
        deadline = threading.Timer(grace + _LAST_WORDS, _give_up)
        deadline.daemon = True
        deadline.start()

    def finish() -> None:
        if not stop.done():
            stop.set_result(None)

    def handle(number: int, _: object) -> None:
        nonlocal signalled
        if os.getpid() != owner or signalled:  # a forked child, or asked twice
            os._exit(128 + number)
        signalled = True
        if not stop.done():
            start_deadline()
            loop.call_soon_threadsafe(finish)

    stop.add_done_callback(start_deadline)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, handle)
    return stop


def _give_up() -> None:
    os.write(2, b"moorline: something is stuck past the grace period; exiting without it\n")
    os._exit(1)
