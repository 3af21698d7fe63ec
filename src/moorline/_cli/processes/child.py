"""The supervisor's view of one worker process, and of those that replace it."""

import asyncio
import itertools
import logging
import os
import signal
import socket
import time
from contextlib import ExitStack, suppress
from typing import Any

import msgspec

from moorline._cli.command_line import CommandLine
from moorline._cli.processes import VARIABLE

log = logging.getLogger("moorline")

_LONGEST_LINE = 1 << 30  # all of a process's metrics are one


class Child:
    def __init__(self, number: int, command: CommandLine) -> None:
        self.number = number
        self.restarts = 0
        self.state = "down"  # then starting, connecting, serving and stopping
        self.has_served = asyncio.Event()
        self.served_for = 0.0
        self._command = command
        self._process: asyncio.subprocess.Process | None = None
        self._numbers = itertools.count(1)
        self._asked: dict[int, asyncio.Future[Any]] = {}

    @property
    def pid(self) -> int | None:
        process = self._process
        return process.pid if process and process.returncode is None else None

    async def run(self, stop: asyncio.Event, patience: float) -> int:
        """One process from start to end. After ``stop`` it has ``patience`` before it is killed."""
        self.served_for = 0.0
        with ExitStack() as stack:
            ours, theirs = (stack.enter_context(each) for each in socket.socketpair())
            lifeline, held = os.pipe()
            stack.callback(os.close, held)
            with theirs, open(lifeline, "rb"):
                self._process = process = await asyncio.create_subprocess_exec(
                    *self._command.arguments,
                    cwd=self._command.folder,
                    env=self._command.environment | {VARIABLE: f"{lifeline},{theirs.fileno()}"},
                    pass_fds=(lifeline, theirs.fileno()),
                )
            log.info("process %d has started, with pid %d", self.number, process.pid)
            self.state = "starting"
            reader, self._writer = await asyncio.open_connection(sock=ours, limit=_LONGEST_LINE)
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._listen(reader))
                stopping = tasks.create_task(self._stop_after(stop, patience))
                code = await process.wait()
                stopping.cancel()
                with suppress(OSError):  # something that it forked may hold the other end open
                    ours.shutdown(socket.SHUT_RDWR)
            self._writer.close()
            with suppress(ConnectionError):
                await self._writer.wait_closed()
        self.state = "down"
        return code

    async def ask(self, question: str) -> Any:
        """None if there is no loop to answer. A blocked one keeps the caller waiting."""
        if self.state not in ("connecting", "serving"):
            return None
        number = next(self._numbers)
        self._asked[number] = asyncio.get_running_loop().create_future()
        try:
            self._writer.write(msgspec.json.encode([number, question]) + b"\n")
            return await self._asked[number]
        finally:
            del self._asked[number]

    def signal(self, number: int) -> None:
        if (pid := self.pid) is not None:
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        since = None
        try:
            with suppress(ConnectionError, asyncio.IncompleteReadError):
                while True:
                    number, value = msgspec.json.decode(await reader.readuntil())
                    if number == 0:
                        self.state = value
                        if value == "serving":
                            since = time.monotonic()
                            self.has_served.set()
                    elif (answer := self._asked.get(number)) and not answer.done():
                        answer.set_result(value)
        finally:
            self.state = "stopping"
            self.served_for = 0.0 if since is None else time.monotonic() - since
            for answer in self._asked.values():
                if not answer.done():
                    answer.set_result(None)

    async def _stop_after(self, stop: asyncio.Event, patience: float) -> None:
        await stop.wait()
        self.signal(signal.SIGTERM)
        await asyncio.sleep(patience)
        log.error("process %d has not stopped, and is killed", self.number)
        self.signal(signal.SIGKILL)
