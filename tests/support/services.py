"""The services that tests run in worker processes."""

import asyncio
import os
import signal
import time
from pathlib import Path

import moorline
from tests.support.processes import note

shop = moorline.Service("shop", concurrency=8)


@shop.method
async def once(n: int, seconds: float = 0.002) -> int:
    note("once", n)
    await asyncio.sleep(seconds)
    return n


@shop.method(idempotent=True)
async def again(n: int, seconds: float = 0.002) -> int:
    note("again", n)
    await asyncio.sleep(seconds)
    return n


@shop.method
def echo(**arguments):
    return arguments


@shop.method
def fail(text: str):
    raise ValueError(text)


@shop.on("tick")
async def ticked(n: int):
    note("tick", n)


slow = moorline.Service("slow", concurrency=2, prefetch=8)


def _hold(kind, n):
    note(f"{kind} started", n)
    while not Path(os.environ["JOURNAL"]).with_name("release").exists():
        time.sleep(0.01)
    note(f"{kind} finished", n)
    return n


@slow.method
def hold(n: int) -> int:
    return _hold("call", n)


@slow.method(idempotent=True)
def hold_again(n: int) -> int:
    return _hold("call", n)


@slow.on("held")
def held(n: int):
    _hold("event", n)


@slow.on("frozen")
async def frozen(n: int):
    _hold("event", n)


flaky = moorline.Service("flaky")


@flaky.on("job", retry=moorline.Retry(attempts=3, delay=0.7, factor=1))
def job(payload, context: moorline.Context):
    note("attempt", context.attempt)
    if not os.environ.get("FIXED"):
        raise RuntimeError(f"cannot do {payload}")


fragile = moorline.Service("fragile")


async def _digest(n):
    await asyncio.sleep(0.05)  # so that the others are in hand too
    if n == 13:
        os.kill(os.getpid(), signal.SIGKILL)
    await asyncio.sleep(0.05)
    note("digested", n)


@fragile.on("meal")
async def meal(n: int):
    await _digest(n)


@fragile.method(idempotent=True)
async def feed(n: int):
    await _digest(n)


# What tests/support/oslo_peer.py serves, natively.
peer = moorline.Service(os.environ.get("TOPIC", "peer"), version="2.1")


@peer.method(name="echo")
def echo_with_user(value, context: moorline.Context):
    return [value, context.request_context.get("user")]


@peer.method
def record(what: str):
    note("record", peer.name, "host", what)


@peer.method(name="fail")
def overdraw():
    from tests.support.oslo_peer import Overdrawn

    raise Overdrawn("cash", limit=5)


@peer.method(name="slow")
async def take_time(seconds: float, what=None):
    note("slow", what)
    await asyncio.sleep(seconds)
    return "done"


@peer.on("instance.*")
def notified(payload, context: moorline.Context):
    note("notified", peer.name, context.headers["publisher_id"], context.name, payload)


def _consuming(concurrency):
    service = moorline.Service("s")

    @service.consume("legacy", concurrency=concurrency)
    async def handle(n: int):
        if n < 0:
            os._exit(1)
        note("handled", n)

    return service


legacy, legacy_in_order = _consuming(8), _consuming(1)


everything = moorline.Service("s")


@everything.method(idempotent=True)
async def relay(n: int, context: moorline.Context) -> int:
    await context.bus.publish("order.placed", n, require_subscriber=True)
    await context.bus.send(n, exchange="theirs")
    return await context.bus.client("shop").call("once", n=n)


@everything.method
def reload() -> None:
    note("reloaded", True)


@everything.on("order.*", retry=moorline.Retry(attempts=3, delay=0.05))
def refuse(context: moorline.Context) -> None:
    raise ValueError(f"on purpose, in attempt {context.attempt}")


@everything.consume("legacy", "task", codec="celery", retry=moorline.Retry(attempts=1))
def task(n: int) -> None:
    note("task", n)


clockwork = moorline.Service("clockwork")


@clockwork.every(1)
async def second(context: moorline.Context):
    note("second", context.tick.timestamp(), time.time(), os.getpid())
    await asyncio.sleep(0.05)
