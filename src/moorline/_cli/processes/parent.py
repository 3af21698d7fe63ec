"""A worker process's view of its supervisor."""

import asyncio
import logging
import os
import signal
import socket
import threading
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING

import msgspec

from moorline._app.bus import Bus
from moorline._cli.lifetime import LAST_WORDS
from moorline._cli.processes import VARIABLE

if TYPE_CHECKING:
    from moorline.telemetry._report import ProcessReport

log = logging.getLogger("moorline")


class Parent:
    def __init__(self) -> None:
        # The application's own subprocesses are not workers, and get neither.
        self._lifeline, channel = map(int, os.environ.pop(VARIABLE).split(","))
        for descriptor in (self._lifeline, channel):
            os.set_inheritable(descriptor, False)
        self._socket = socket.socket(fileno=channel)

    def follow(self, grace: float) -> None:
        """Stop when the supervisor is gone. A thread sees that even while the loop is blocked."""

        def wait() -> None:
            os.read(self._lifeline, 1)
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(grace + LAST_WORDS + 1)
            os._exit(1)

        threading.Thread(target=wait, name="moorline lifeline", daemon=True).start()

    @asynccontextmanager
    async def reporting(self, bus: Bus, with_status: bool) -> AsyncIterator[None]:
        reader, self._writer = await asyncio.open_connection(sock=self._socket)
        answering = None
        if with_status:
            from moorline.telemetry._report import ProcessReport  # it needs an extra

            answering = asyncio.create_task(
                self._answer_all(reader, ProcessReport(bus)), name="moorline status"
            )
        self._send(0, "connecting")
        try:
            yield
        finally:
            self._send(0, "stopping")
            if answering is not None:
                answering.cancel()
                await asyncio.wait([answering])
            self._writer.close()

    def tell_serving(self) -> None:
        self._send(0, "serving")

    async def _answer_all(self, reader: asyncio.StreamReader, report: "ProcessReport") -> None:
        async with asyncio.TaskGroup() as answers:  # a probe must not wait behind a scrape
            with suppress(ConnectionError):
                async for line in reader:
                    answers.create_task(self._answer(report, *msgspec.json.decode(line)))

    async def _answer(self, report: "ProcessReport", number: int, question: str) -> None:
        try:
            self._send(number, await report.answer(question))
        except Exception:  # such as from one of the application's collectors
            log.exception("cannot report this process's %s", question)
            self._send(number, None)

    def _send(self, number: int, value: object) -> None:
        if not self._writer.is_closing():
            self._writer.write(msgspec.json.encode([number, value]) + b"\n")
