"""A bus's two connections, with the lanes and subscriptions that ride on them.

Publishing and consuming are apart because a broker under a resource alarm stops reading from
connections that publish, and consumers must still be able to acknowledge.
"""

import asyncio
import random
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import Any

from moorline import _json
from moorline._broker.checkups import Checkups
from moorline._broker.connector import CLOSE_TIMEOUT, Connector
from moorline._broker.consumer import Source, Subscription
from moorline._broker.event_hold import Hold
from moorline._broker.outgoing import Outgoing, Route
from moorline._broker.publisher import Lane
from moorline._broker.supervisor import Supervisor
from moorline._broker.timeouts import loop_timeout
from moorline._broker.watcher_copies import Copies
from moorline._core.health import Counters, Health
from moorline._core.settings import Settings
from moorline._errors import (
    BusClosed,
    ConfigError,
    MoorlineError,
    NotSentTimeout,
    OutcomeUnknown,
    OutcomeUnknownTimeout,
)
from moorline._transport.interface import Connection, Delivery, Fault, Message, Refused, Silence

# Beyond so many routes, idle ones give up their channels.
_MAX_LANES = 64


class Session:
    def __init__(self, settings: Settings) -> None:
        self.tuning = settings.tuning
        self.loop = asyncio.get_running_loop()
        self.counters = Counters()
        self.supervisor = Supervisor()
        self.closed = False
        self.checks: list[Callable[[], str | None]] = []  # each may add a problem to health()
        self.start_timeout = max(self.tuning.wait, self.tuning.timeout)
        self._connections = Supervisor()  # stopped last: the others clean up through them
        hosts = random.sample(settings.url.hosts, len(settings.url.hosts))
        self.publishing, self.consuming = (
            Connector(role, settings, hosts, self._connections, self.counters)
            for role in ("publishing", "consuming")
        )
        self.publishing.on_unblocked = self._pump
        self.publishing.on_silent = self.consuming.on_silent = self._leave
        self.hold = Hold(self.publishing, self.supervisor, self.tuning.resubscribe_wait)
        self.copies = Copies(self.publishing, self.supervisor)
        self._unfinished: set[asyncio.Task[None]] = set()
        self._leases: list[Subscription] = []
        self._lanes: dict[str, tuple[Lane, asyncio.Task[None]]] = {}
        self._subscriptions: list[Subscription] = []

    @property
    def blocked(self) -> str | None:
        """Why the broker takes nothing more, on the connection or on one of its lanes."""
        connection = self.publishing.connection
        held_back = (lane.held_back for lane, _ in self._lanes.values())
        return (connection.blocked if connection else None) or next(filter(None, held_back), None)

    @property
    def can_publish(self) -> bool:
        """Nothing is known to stand in the way. The connection is opened at its first use."""
        return not (self.publishing.wanted and self.publishing.trouble)

    def lane(self, route: Route) -> Lane:
        if (known := self._lanes.get(route.name)) is not None:
            return known[0]
        self.check_open()
        if len(self._lanes) >= _MAX_LANES:
            for name in [name for name, (lane, _) in self._lanes.items() if not len(lane)][-1:]:
                idle, task = self._lanes.pop(name)
                idle.close()
                task.cancel()
        hold, copies = self.hold if route.held else None, self.copies if route.watched else None
        lane = Lane(route, self.publishing, self.counters, hold, copies)
        self._lanes[route.name] = lane, self.supervisor.start(f"lane {route.name}", lane.run)
        return lane

    async def send(
        self,
        route: Route,
        message: Message,
        timeout: float,
        *,
        mandatory: bool = True,
        resend: bool = True,
        outlasts_hold: bool = False,
    ) -> None:
        """Return once the broker has confirmed it. Cancelled, it may or may not have been sent."""
        outcome: asyncio.Future[MoorlineError | None] = self.loop.create_future()

        def done(error: "MoorlineError | None") -> None:  # quoted, or each send would evaluate it
            if not outcome.done():
                outcome.set_result(error)

        outgoing = Outgoing(
            message,
            self.loop.time() + timeout,
            done,
            mandatory,
            False,
            False,
            resend,
            outlasts_hold,
        )
        lane = self.lane(route)
        lane.submit(outgoing)
        try:
            error = await outcome
        except asyncio.CancelledError:
            lane.withdraw(outgoing)
            raise
        if error is not None:
            raise error

    def check_size(self, body: bytes) -> bytes:
        return _json.check_size(body, self.tuning.max_message_size)

    def check_open(self) -> None:
        if self.closed:
            raise BusClosed

    def subscribe(
        self,
        source: Source,
        deliver: Callable[[Delivery], None],
        prefetch: int,
        consumer_timeout: float | None = None,
    ) -> Subscription:
        """The session holds it until it is closed, whether or not anybody else does."""
        self.check_open()
        if not self._subscriptions:
            checkups = Checkups(
                self.consuming,
                self._live_subscriptions,
                self.publishing,
                lambda: self._unconfirmed() > 0,
            )
            self.supervisor.start("probes", checkups.probe)
            self.supervisor.start("checks of quiet queues", checkups.verify)
        subscription = Subscription(self.consuming, source, deliver, prefetch, consumer_timeout)
        self._subscriptions = [*self._live_subscriptions(), subscription]
        subscription.start(self.supervisor)
        return subscription

    def lease(self, source: Source) -> Subscription:
        """Keep an empty queue from expiring. At the close, it goes before the subscriptions."""
        self.check_open()
        lease = Subscription(self.consuming, source, lambda each: each.receiver.ack(each.tag), 1)
        self._leases = [*(each for each in self._leases if not each.ended), lease]
        lease.start(self.supervisor)
        return lease

    def finish_before_close(self, name: str, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """For work that must not stop halfway, though whoever began it may stop waiting."""

        def forget(task: asyncio.Task[None]) -> None:
            self._unfinished.remove(task)
            if not task.cancelled():
                task.exception()  # nobody may be left to ask

        self._unfinished.add(task := self.loop.create_task(work, name=f"moorline {name}"))
        task.add_done_callback(forget)
        return task

    async def wait_started(
        self, subscription: Subscription, timeout: float, purpose: str | None = None
    ) -> None:
        try:
            async with asyncio.timeout(timeout):
                await subscription.wait_started()
        except ConfigError:
            self.check_open()
            raise
        except TimeoutError:
            purpose = purpose or f"start consuming {subscription.source.queue!r}"
            raise NotSentTimeout(
                f"could not {purpose} within {timeout:.3g} s: "
                f"{self.consuming.trouble or subscription.trouble}"
            ) from None

    @asynccontextmanager
    async def borrow(self) -> AsyncIterator[Connection]:
        """The consuming connection, for a job that is reported, not resumed, if it breaks."""
        self.check_open()
        try:
            yield await self.consuming.wait_connected(self.tuning.wait)
        except Refused as fault:
            raise ConfigError(str(fault)) from None
        except Fault as fault:
            raise OutcomeUnknown(f"interrupted part of the way through: {fault}") from None
        except TimeoutError as error:
            if isinstance(error, MoorlineError):
                raise
            raise OutcomeUnknownTimeout("the broker stopped answering") from None

    def health(self) -> Health:
        connectors = [each for each in (self.publishing, self.consuming) if each.wanted]
        subscriptions = self._live_subscriptions()
        problems = [f"{each.role}: {each.trouble}" for each in connectors if each.trouble]
        problems += [f"queue {s.source.queue!r}: {s.trouble}" for s in subscriptions if s.trouble]
        if self.blocked and not self.publishing.trouble:
            problems.append(f"publishing: the broker has stopped the flow: {self.blocked}")
        problems += self.supervisor.problems
        problems += filter(None, (check() for check in self.checks))
        troubled = {each.source.queue for each in subscriptions if each.trouble}
        return Health(
            ("the bus is closed",) if self.closed else tuple(problems),
            {each.role: each.address for each in connectors},
            {each.source.queue: each.source.queue not in troubled for each in subscriptions},
            self.blocked,
            self._unconfirmed(),
            replace(self.counters),
        )

    async def close(self) -> None:
        """Flush briefly, fail what is left, clean up on the broker, and only then disconnect."""
        try:
            if self._unfinished:
                await asyncio.wait(self._unfinished, timeout=self.tuning.timeout)
            with suppress(TimeoutError):
                async with loop_timeout(0 if self.publishing.trouble else CLOSE_TIMEOUT):
                    for lane, _ in list(self._lanes.values()):
                        await lane.wait_empty()
                    await self.copies.flush()
        finally:
            self.closed = True
            for task in self._unfinished:
                task.cancel()
            lanes, self._lanes = self._lanes, {}
            for lane, _ in lanes.values():
                lane.close()
            try:
                await asyncio.gather(self.hold.close(), self._close_subscriptions())
            finally:
                await self.supervisor.stop()
                await self._connections.stop()

    async def _close_subscriptions(self) -> None:
        for group in (self._leases, self._subscriptions):
            await asyncio.gather(*(each.close() for each in group if not each.ended))

    def _live_subscriptions(self) -> list[Subscription]:
        return [each for each in self._subscriptions if not each.ended]

    def _unconfirmed(self) -> int:
        return sum(len(lane) for lane, _ in self._lanes.values())

    def _leave(self, address: str, silence: Silence) -> None:
        for connector in (self.publishing, self.consuming):
            connector.leave(address, silence)

    def _pump(self) -> None:
        for lane, _ in list(self._lanes.values()):
            lane.pump()
