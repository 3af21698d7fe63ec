"""What the driver's two listeners share. oslo.messaging calls them from its own threads."""

import math
import os
from collections.abc import Callable
from typing import Any

from oslo_messaging._drivers import base

from moorline._broker.session import Session
from moorline._core.waiting import OPERATION_TIMEOUT
from moorline._handling.acknowledger import Acknowledger
from moorline._handling.consumer_group import ConsumerGroup
from moorline._rpc import wire
from moorline._threads import hub
from moorline._threads.mailbox import Mailbox

_DRIVER_KEYS = ("_context_", "_msg_id", "_reply_q", "_timeout", "_unique_id")


def split(fields: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The context and the message, as handlers find them behind the stock driver."""
    context = wire.context_of(fields) | {"client_timeout": fields.get("_timeout")}
    for name in ("msg_id", "reply_q"):
        context.pop(name, None)
    return context, {
        key: value for key, value in fields.items() if not key.startswith(_DRIVER_KEYS)
    }


class Listener(base.Listener):
    on_incoming_callback: Callable[[list[Any]], None] | None

    def __init__(self, session: Session, name: str, prefetch: int) -> None:
        super().__init__(1, None, prefetch)
        self.post = Mailbox(session.loop).post
        self.acknowledger = Acknowledger(session, name)
        self._session = session
        self._pid = os.getpid()
        self._consumers = ConsumerGroup(session, self.acknowledger)
        self._early: list[list[Any]] = []  # batches that came before start()

    @property
    def is_ours(self) -> bool:
        return self._pid == os.getpid()

    async def open(self, on_cleanup: Callable[["Listener"], None]) -> None:
        """Like the stock driver, it waits for as long as the broker is down."""
        self._on_cleanup = on_cleanup
        try:
            await self._consumers.wait_started(math.inf)
        except BaseException:
            await self._close()
            raise

    def start(self, on_incoming_callback: Callable[[list[Any]], None]) -> None:
        async def start() -> None:
            self.on_incoming_callback = on_incoming_callback
            early, self._early = self._early, []
            for batch in early:
                on_incoming_callback(batch)

        hub.loop_thread().run(start)

    def stop(self) -> None:
        """What has arrived by now is handed over, and nothing after it."""

        async def stop() -> None:
            await self._leave()
            self.on_incoming_callback = None

        if self.is_ours:
            hub.loop_thread().run(stop)

    def cleanup(self) -> None:
        if self.is_ours:
            hub.loop_thread().run(self._close)
            self._on_cleanup(self)

    def hand_over(self, batch: list[Any]) -> None:
        if self.on_incoming_callback is None:
            self._early.append(batch)
        else:
            self.on_incoming_callback(batch)

    async def _leave(self) -> None:
        await self._consumers.cancel()

    async def _close(self) -> None:
        await self.acknowledger.wait_idle(OPERATION_TIMEOUT)
        await self._consumers.close()
