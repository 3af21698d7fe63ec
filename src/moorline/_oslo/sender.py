"""What one process sends through the driver, with oslo.messaging's meaning of ``retry``.

``patience`` is for how many seconds that lasts. It covers a broker that is away, and one that
rejects a message which no server can have got.
"""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from moorline import _json
from moorline._broker.backoff import Backoff
from moorline._broker.outgoing import Destination, Outgoing, cause_of
from moorline._broker.session import Session
from moorline._core.settings import Settings
from moorline._core.waiting import OPERATION_TIMEOUT
from moorline._errors import ConfigError, MoorlineError, NotSentTimeout, Rejected, Undeliverable
from moorline._oslo.format import FleetRpcFormat
from moorline._rpc.caller import Caller
from moorline._transport.interface import Message

log = logging.getLogger("moorline")

T = TypeVar("T")

#: For so long, a missing queue may be that of a server which is recovering from a dead node.
FAILOVER = 30.0


class Sender:
    """A ``label`` names a message's method or event type, and its topic."""

    def __init__(self, settings: Settings, rpc_format: FleetRpcFormat) -> None:
        self.session = Session(settings)
        self._caller = Caller(self.session, rpc_format)
        self._rpc_format = rpc_format
        self._now = self.session.loop.time
        # The fanout exchanges that have had servers, with since when they have had none.
        self._unheard_since: dict[str, float] = {}

    async def call(
        self,
        destination: Destination,
        write: Callable[[dict[str, Any]], Message],
        label: str,
        timeout: float,
        monitor: float | None,
        patience: float,
    ) -> Any:
        deadline = self._now() + timeout

        def call() -> Awaitable[Any]:
            left = deadline - self._now()
            return self._caller.call(
                destination, write, "", label, monitor, False, _json.unchecked, left
            )

        return await self._retrying(call, label, patience, timeout)

    async def cast(self, message: Message, label: str, patience: float, insist: bool) -> None:
        """Only one that ``insist``s waits to hear that its queue is missing for good."""
        destination = self._rpc_format.destination_through(message.exchange, 0 if insist else None)
        try:
            await self._publish(destination, message, label, patience)
        except Undeliverable:
            if insist:
                raise
            self._offer_again(message, label)

    async def fanout(
        self, destination: Destination, message: Message, label: str, patience: float
    ) -> None:
        """Many topics never have a server, so only one that has had some is missed."""
        try:
            await self._publish(destination, message, label, patience)
        except Undeliverable:
            since = min(self._unheard_since.get(message.exchange, -math.inf), self._now())
            if self._now() < since + FAILOVER:
                self._unheard_since[message.exchange] = since
                log.warning("%s reached no server: their queues are gone", label)
        else:
            self._unheard_since[message.exchange] = math.inf

    async def notify(
        self, destination: Destination, message: Message, label: str, patience: float
    ) -> None:
        await self._publish(destination, message, label, patience, resend=True)

    async def close(self) -> None:
        try:
            await self.session.close()
        finally:
            self._caller.close()

    async def _publish(
        self,
        destination: Destination,
        message: Message,
        label: str,
        patience: float,
        resend: bool = False,
    ) -> None:
        async def send() -> None:
            timeout = patience + OPERATION_TIMEOUT
            try:
                await self.session.send(destination, message, timeout, resend=resend)
            except MoorlineError as error:  # whether an earlier copy arrived is then no matter
                raise cause_of(error) if resend else error from None

        await self._retrying(send, label, patience, math.inf)

    async def _retrying(
        self, send: Callable[[], Awaitable[T]], label: str, patience: float, timeout: float
    ) -> T:
        until, backoff = self._now() + min(patience, timeout), None
        if self.session.publishing.connection is None and patience < timeout:
            await self._wait_connected(patience, timeout)  # otherwise the message does the waiting
        while True:
            try:
                return await send()
            except Rejected as error:
                if backoff is None and self._now() < until:
                    log.warning("%s waits, and is being retried: %s", label, error)
                try:
                    async with asyncio.timeout_at(until if until < math.inf else None):
                        await (backoff := backoff or Backoff()).wait()
                except TimeoutError:
                    raise error from None

    async def _wait_connected(self, patience: float, timeout: float) -> None:
        try:
            async with asyncio.timeout(timeout):
                await self.session.publishing.wait_connected(patience)
        except NotSentTimeout as error:
            raise ConfigError(str(error)) from None  # which is no timeout of a call
        except TimeoutError:
            raise NotSentTimeout(self.session.publishing.trouble) from None

    def _offer_again(self, message: Message, label: str) -> None:
        def done(error: MoorlineError | None) -> None:
            if error is not None:
                log.warning("%s was dropped: %s", label, error)

        destination = self._rpc_format.destination_through(message.exchange, FAILOVER)
        outgoing = Outgoing(message, self._now() + FAILOVER, done, resend=False)
        self.session.publisher(destination).submit(outgoing)
