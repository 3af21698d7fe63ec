"""Gives watchers copies of the events that require a subscriber, which are routed past them.

Confirmed events are collected for a moment. Then one empty probe tells whether anybody is watching,
so that otherwise no body is sent twice. It has its own channel and no ``Publisher``: what goes
wrong here costs the copies, and says nothing about the bus's health or the node's.
"""

import asyncio
from collections import deque

from msgspec.structs import replace

from moorline._broker.connector import Connector
from moorline._broker.supervisor import Supervisor
from moorline._core import header
from moorline._core.waiting import OPERATION_TIMEOUT, Condition, at_most
from moorline._transport.interface import (
    Connection,
    Exchange,
    Fault,
    Message,
    Outcome,
    Refused,
    Sender,
    Topology,
    Verdict,
)

EXCHANGE = Exchange("moorline.watch.copies", "topic")
PROBE = Message(EXCHANGE.name, "moorline.probe", b"", type="moorline.probe", delivery_mode=1)

_PAUSE = 0.1
_MAX_WAITING, _MAX_WAITING_BYTES = 10_000, 32 * 1024 * 1024
_WINDOW = 100  # a few hundred in a channel that has hung would hold up the whole connection


class WatcherCopies:
    def __init__(self, connector: Connector, owner: Supervisor) -> None:
        self._connector = connector
        self._owner = owner
        self._waiting: list[Message] = []
        self._waiting_bytes = 0
        self._sender: Sender | None = None
        self._refused_on: Connection | None = None
        self._task: asyncio.Task[None] | None = None
        self._due = asyncio.Event()
        self._changed = Condition()
        self._flushing = asyncio.Lock()

    def add(self, message: Message) -> None:
        if len(self._waiting) < _MAX_WAITING and self._waiting_bytes < _MAX_WAITING_BYTES:
            self._waiting.append(message)
            self._waiting_bytes += len(message.body)
        if self._task is None:
            self._task = self._owner.start("copies for watchers", self._run)
        self._due.set()

    async def flush(self) -> None:
        async with self._flushing:
            messages, self._waiting, self._waiting_bytes = self._waiting, [], 0
            connection = self._connector.connection
            if messages and connection and connection.manages and connection != self._refused_on:
                async with at_most(OPERATION_TIMEOUT, Fault):
                    await self._offer(connection, messages)

    async def _run(self) -> None:
        while True:
            await self._due.wait()
            self._due.clear()
            await self.flush()
            await asyncio.sleep(_PAUSE)

    async def _offer(self, connection: Connection, messages: list[Message]) -> None:
        try:
            if self._sender is None or self._sender.closed.done():
                await self._connector.declare(connection, Topology((EXCHANGE,)))
                self._sender = await connection.sender()
                self._sender.on_room = self._changed.notify
                self._sender.closed.add_done_callback(lambda _: self._changed.notify())
            if await self._send(self._sender, [PROBE], mandatory=True) != [Outcome.UNROUTABLE]:
                await self._send(self._sender, list(map(_copy, messages)), mandatory=False)
        except BaseException as error:
            if isinstance(error, Refused):
                self._refused_on = connection
            if self._sender is not None:
                self._sender.abandon()
            raise

    async def _send(
        self, sender: Sender, messages: list[Message], mandatory: bool
    ) -> list[Verdict]:
        unsent = deque(messages)
        verdicts: list[Verdict] = []

        def done(verdict: Verdict) -> None:
            verdicts.append(verdict)
            self._changed.notify()

        while len(verdicts) < len(messages):
            if sender.closed.done():
                raise sender.closed.result()
            in_flight = len(messages) - len(unsent) - len(verdicts)
            if unsent and in_flight < _WINDOW and sender.send(unsent[0], mandatory, done):
                unsent.popleft()
            else:
                await self._changed.wait()
        return verdicts


def _copy(message: Message) -> Message:
    headers = {k: v for k, v in (message.headers or {}).items() if k != header.MANDATORY}
    return replace(message, exchange=EXCHANGE.name, headers=headers or None)
