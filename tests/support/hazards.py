"""Services that kill or stall the worker process that runs them."""

import asyncio
import ctypes
import os
import signal

import moorline
from moorline.testing import eventually
from tests.support.processes import note

deadly = moorline.Service("deadly")


def _die():
    note("died", os.getpid())
    os.kill(os.getpid(), signal.SIGKILL)


@deadly.method(idempotent=True)
async def risk(n: int) -> int:
    await asyncio.sleep(0.02)  # so that the others are in hand too
    if n == 13:
        _die()
    await asyncio.sleep(0.02)
    return n


stalling = moorline.Service("stalling")


@stalling.on("compute")
def compute(seconds: int):
    note("computed", seconds)
    ctypes.PyDLL(None).sleep(seconds)  # which keeps the GIL


def start(processes, service, *options, **env):
    return processes.start("-m", "moorline", "run", f"{__name__}:{service}", *options, **env)


async def supervise(processes, service, done):
    """Start the worker again whenever it has died, until ``done()`` is true."""
    workers = [start(processes, service)]

    def check():
        if workers[-1].poll() is not None:
            workers.append(start(processes, service))
        return done()

    await eventually(check, 100)
