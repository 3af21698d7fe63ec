"""Running until a signal, and stopping on time."""

import asyncio
import atexit
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, NoReturn, Protocol

import moorline
from moorline._app.bus import Bus
from moorline._app.worker import Worker
from moorline._cli import logs
from moorline._errors import MoorlineError

if TYPE_CHECKING:
    from moorline.links import Runner

log = logging.getLogger("moorline")

# After the grace period: time to cancel, say goodbye to the broker, and run exit handlers.
LAST_WORDS = 3.0


class Stop(asyncio.Future[None]):
    """Done when the process should stop."""

    #: Ends the process, by putting another in its place. A signal takes that back.
    replace: Callable[[], NoReturn] | None = None
    stuck = False


class Stoppable(Protocol):
    async def __aenter__(self) -> object: ...

    async def stop(self) -> None: ...


def status_server(
    subject: "Bus | Runner", port: int | None, host: str
) -> AbstractAsyncContextManager[object]:
    return nullcontext() if port is None else moorline.telemetry.StatusServer(subject, port, host)


async def run_until_signal(
    bus: Bus,
    workers: Sequence[Stoppable],
    grace: float,
    status: AbstractAsyncContextManager[object],
    *,
    replace: Callable[[], NoReturn] | None = None,
    tell_supervisor: Callable[[], object] | None = None,
) -> None:
    """``replace`` ends the process if a worker is stuck. A supervisor is told once all serve."""
    stop = on_signal(grace, supervised=tell_supervisor is not None)

    async def replace_if_stuck(worker: Worker) -> None:
        await worker._stuck.wait()
        if not stop.done():
            log.error(
                "%s is stuck: every slot of one of its queues has a handler past its time limit, "
                "and a thread cannot be stopped. Replacing this process",
                worker.service.name,
            )
            for each in serving:  # so that none of them waits for an overdue handler
                each._stuck.set()
            stop.stuck, stop.replace = True, replace
            stop.set_result(None)

    def started() -> None:
        if tell_supervisor is not None:
            tell_supervisor()
        for each in serving:
            watches.append(asyncio.create_task(replace_if_stuck(each), name="moorline stuck"))

    serving = [each for each in workers if isinstance(each, Worker)]
    watches: list[asyncio.Task[None]] = []
    try:
        async with status:
            await _run(bus, workers, stop, started)
    except Exception:
        if not stop.stuck:
            raise
        log.exception("the stuck process did not stop cleanly")
    finally:
        stop.cancel()
        for watch in watches:
            watch.cancel()
    if stop.stuck:
        _exit_without_threads(stop)


async def _run(
    bus: Bus, workers: Sequence[Stoppable], stop: Stop, started: Callable[[], object]
) -> None:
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
        started()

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


def on_signal(grace: float, *, supervised: bool = False) -> Stop:
    """Done at the first signal. The process ends soon after ``grace``, or at a second signal.

    The same deadline starts if the caller ends the future for a reason of its own. The handler is
    Python's, not the loop's, so that it runs even while a handler blocks the loop.

    A supervised process ignores a second signal: a terminal or systemd signals every process, and
    the supervisor then passes on its own.
    """
    loop = asyncio.get_running_loop()
    stop = Stop()
    owner, signalled = os.getpid(), False

    def start_deadline(_: object = None) -> None:
        deadline = threading.Timer(grace + LAST_WORDS, _give_up, [stop])
        deadline.daemon = True
        deadline.start()

    def finish() -> None:
        if not stop.done():
            stop.set_result(None)

    def handle(number: int, _: object) -> None:
        nonlocal signalled
        if os.getpid() != owner or (signalled and not supervised):  # a forked child, or asked twice
            os._exit(128 + number)
        first, signalled, stop.replace = not signalled, True, None
        if first and not stop.done():
            start_deadline()
            loop.call_soon_threadsafe(finish)

    stop.add_done_callback(start_deadline)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, handle)
    return stop


def _exit_without_threads(stop: Stop) -> NoReturn:
    """An ordinary exit would wait for any thread that a stuck handler has in an executor."""
    atexit._run_exitfuncs()  # which send the last spans and flush the log
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    _leave(stop, 0)


def _give_up(stop: Stop) -> NoReturn:
    logs.last_words("something is stuck past the grace period; exiting without it")
    _leave(stop, 1)


def _leave(stop: Stop, code: int) -> NoReturn:
    if (replace := stop.replace) is not None:
        try:
            replace()
        except OSError as error:
            logs.last_words(f"cannot replace this process: {error}")
            code = 1
    os._exit(code)
