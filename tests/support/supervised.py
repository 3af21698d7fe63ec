"""A service whose methods show which process runs them, and do to it what a test needs."""

import atexit
import logging
import os
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import moorline
from tests.support.processes import note

log = logging.getLogger("app")
service = moorline.Service("app")
note("imported", os.getpid())
atexit.register(note, "exited", os.getpid())


@service.method
def pid() -> int:
    return os.getpid()


@service.method
def wait_for(path: str) -> str:
    note("waiting", os.getpid())
    while not Path(path).exists():
        time.sleep(0.02)
    return "finished"


@service.method
async def block_the_loop() -> None:
    note("blocking", os.getpid())
    threading.Event().wait()


@service.on("hang", timeout=0.1, concurrency=2, retry=moorline.Retry(attempts=1))
def hang(_: object) -> None:
    os.chdir("/")
    ThreadPoolExecutor().submit(threading.Event().wait).result()  # which an exit would wait for


@service.on("plain")
def plain(_: object) -> None:
    log.info("in a thread", extra={"order": 7})
    warnings.warn("careful", stacklevel=1)


@service.on("async")
async def on_the_loop(_: object) -> None:
    log.info("on the loop")
