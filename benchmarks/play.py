"""One subject at one load: its server in one process, and its callers or publishers in another.

A subject is a module of context managers, async or plain: ``server``, and ``calls`` and ``events``,
which give a function that sends one message. It may have a ``new_event_loop``. Each process imports
its subject and little else, and ends at its first error.
"""

import asyncio
import importlib
import os
import threading
import time
import traceback
import warnings
from array import array
from contextlib import contextmanager


def percentiles(seconds):
    ordered = sorted(seconds[:: 1 + len(seconds) // 20_000])
    return [1000 * ordered[int(share * len(ordered))] for share in (0.5, 0.99)]


@contextmanager
def load(module):
    """Gives the subject and a runner. An error in any thread ends the whole process."""

    def fail(error):
        if not isinstance(error, EOFError):  # which only says that the other process has ended
            traceback.print_exception(error)
        os._exit(1)

    warnings.simplefilter("ignore")  # the peers' deprecations would bury the progress
    threading.excepthook = lambda failure: fail(failure.exc_value)
    try:
        subject = importlib.import_module(module)
        yield subject, asyncio.Runner(loop_factory=getattr(subject, "new_event_loop", None))
    except BaseException as error:
        fail(error)


def serve(module, url, pipe):
    """Answers each count that it is sent once it has heard so many events."""
    delays = array("f")

    def answer():
        pipe.send("ready")
        while True:
            count = pipe.recv()
            while len(delays) < count:
                time.sleep(0.002)
            pipe.send((time.monotonic(), count and percentiles(delays)))
            del delays[:]

    async def answer_beside():
        async with context:
            await asyncio.to_thread(answer)

    with load(module) as (subject, runner):
        context = subject.server(url, lambda event: delays.append(time.monotonic() - event["at"]))
        if hasattr(context, "__aenter__"):
            runner.run(answer_beside())
        context.__enter__()
        answer()


def drive(module, url, server, orders, work, callers, size):
    """Answers each number of seconds that it is sent with the figures of sending for so long."""
    text, times = "x" * size, array("f")

    def message():
        return text if work == "calls" else {"at": time.monotonic(), "text": text}

    def timed(started, result):
        assert work == "events" or result == text
        times.append((now := time.monotonic()) - started)
        return now

    def in_threads(send):
        # They last from turn to turn, since some subjects have a connection for each thread.
        gate, done, until = threading.Barrier(callers + 1), threading.Semaphore(0), 0

        def thread():
            while True:
                gate.wait()
                while timed(time.monotonic(), send(message())) < until:
                    pass
                done.release()

        for _ in range(callers):
            threading.Thread(target=thread, daemon=True).start()
        orders.send("ready")
        while True:
            seconds = orders.recv()
            until = (started := time.monotonic()) + seconds
            gate.wait()
            for _ in range(callers):
                done.acquire()
            report(started)

    async def in_tasks(context):
        async def lane(until):
            while timed(time.monotonic(), await send(message())) < until:
                pass

        async with context as send:
            orders.send("ready")
            while True:
                # The loop runs between turns too, for heartbeats and the last acknowledgements.
                seconds = await asyncio.to_thread(orders.recv)
                started = time.monotonic()
                await asyncio.gather(*(lane(started + seconds) for _ in range(callers)))
                await asyncio.to_thread(report, started)

    def report(started):
        server.send(len(times) if work == "events" else 0)
        ended, delays = server.recv()
        orders.send((len(times), ended - started, *(delays or percentiles(times))))
        del times[:]

    with load(module) as (subject, runner):
        server.recv()
        context = getattr(subject, work)(url)
        if hasattr(context, "__aenter__"):
            runner.run(in_tasks(context))
        in_threads(context.__enter__())
