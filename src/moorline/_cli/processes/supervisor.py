"""Keeps a number of worker processes running."""

import asyncio
import logging
import random
import signal
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, suppress

from moorline._broker import backoff
from moorline._cli.command_line import CommandLine
from moorline._cli.lifetime import LAST_WORDS
from moorline._cli.processes.child import Child

log = logging.getLogger("moorline")

_PROVEN = 10.0  # a process that served for this long starts the back-off afresh
_LONGEST_PAUSE = 30.0
_MISTAKE = 2
# A worker that is still importing has no handlers for the signals, and nothing to drain.
_CLEAN = 0, -signal.SIGTERM, -signal.SIGINT, 128 + signal.SIGINT


def pause(failures: int, chance: float) -> float:
    """Before a replacement, after that many early deaths in a row: from 0.2 s, doubling."""
    return backoff.delay(failures + 2, chance, _LONGEST_PAUSE)


class Supervisor:
    def __init__(self, command: CommandLine, count: int, grace: float) -> None:
        self.children = [Child(number, command) for number in range(1, count + 1)]
        self._patience = grace + LAST_WORDS + 1  # a worker that can, gives up by itself first
        self._stop = asyncio.Event()  # the workers that run now, for good or for a reload
        self._signals: list[int] = []
        self._failed_start: int | None = None

    async def run(
        self, status: AbstractAsyncContextManager[object], changes: AsyncIterator[str] | None
    ) -> int:
        """Until a signal, starting afresh at each of ``changes``. Returns the exit code."""
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._signalled, number)
        async with status:
            if changes is None:
                code = await self._run_all()
            else:
                code = await self._run_reloading(changes)
        return 128 + self._signals[1] if self._signals[1:] else code

    def _signalled(self, number: int) -> None:
        log.info("%s the processes", "killing" if self._signals else "stopping")
        self._signals.append(number)
        self._stop.set()
        for child in self.children if self._signals[1:] else ():
            child.signal(signal.SIGKILL)

    async def _run_reloading(self, changes: AsyncIterator[str]) -> int:
        async def watch() -> None:
            try:
                async for name in changes:
                    log.info("%s has changed: restarting", name)
                    self._stop.set()
            finally:
                self._stop.set()

        watching, first = asyncio.create_task(watch(), name="moorline reload"), True
        try:
            while True:
                code = await self._run_all()
                if self._failed_start is not None:
                    if first and code == _MISTAKE:
                        return code
                    log.error("the service did not start: waiting for a change to the code")
                    await self._stop.wait()
                    code = 0
                if watching.done():
                    watching.result()
                if self._signals or watching.done():
                    return code
                self._stop.clear()
                first = False
        finally:
            watching.cancel()
            await asyncio.wait([watching])

    async def _run_all(self) -> int:
        """The first starts alone, so a mistake shows once and queues are declared before use."""
        first, *others = self.children
        first.has_served.clear()
        self._failed_start = None
        leading = asyncio.create_task(self._keep(first), name="moorline process 1")
        served = asyncio.create_task(first.has_served.wait())
        await asyncio.wait([leading, served], return_when=asyncio.FIRST_COMPLETED)
        served.cancel()
        codes = await asyncio.gather(leading, *map(self._keep, [] if leading.done() else others))
        return self._failed_start or int(any(code not in _CLEAN for code in codes))

    async def _keep(self, child: Child) -> int:
        """Returns the exit code of the process that was stopped, or that could not start."""
        failures = 0
        while not self._stop.is_set():
            try:
                code = await child.run(self._stop, self._patience)
            except OSError as error:  # such as no memory, which may pass
                log.error("cannot start process %d: %s", child.number, error)
                code = 1
            if self._stop.is_set():
                return code
            if code > 0 and code not in _CLEAN and not self.children[0].has_served.is_set():
                self._failed_start = code  # it has said why
                return code
            failures = 0 if child.served_for > _PROVEN else failures
            how, seconds = _describe(code), pause(failures, random.random())
            log.warning("process %d %s; replacing it in %.1f s", child.number, how, seconds)
            failures += 1
            child.restarts += 1
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stop.wait(), seconds)
        return 0


def _describe(code: int) -> str:
    if code < 0:
        return f"was ended by signal {-code} ({signal.strsignal(-code)})"
    return f"exited with code {code}"
