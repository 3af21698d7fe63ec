"""A bus's two connections, with the publishers and consumers that use them.

Publishing and consuming are apart because a broker under a resource alarm stops reading from
connections that publish, and consumers must still be able to acknowledge.
"""

import asyncio
import random
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import Any

from moorline import _json
from moorline._broker import timings
from moorline._broker.connector import Connector
from moorline._broker.consumer import Consumer
from moorline._broker.delay_routes import DelayRoutes
from moorline._broker.event_hold import EventHold
from moorline._broker.outgoing import Destination, Outgoing
from moorline._broker.publisher import Publisher
from moorline._broker.queue_spec import QueueSpec
from moorline._broker.reconciler import Reconciler
from moorline._broker.supervisor import Supervisor
from moorline._broker.watcher_copies import WatcherCopies
from moorline._core.health import Counters, Health
from moorline._core.settings import Settings
from moorline._core.waiting import CLOSE_TIMEOUT, loop_timeout
from moorline._errors import (
    BusClosed,
    ConfigError,
    MoorlineError,
    NotSentTimeout,
    OutcomeUnknown,
    OutcomeUnknownTimeout,
)
from moorline._transport import clock_for
from moorline._transport.interface import (
    Connection,
    Deliver,
    Fault,
    Message,
    Refused,
    Silence,
)

# Beyond so many destinations, idle ones give up their channels.
_MAX_PUBLISHERS = 64


class Session:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.tuning = settings, settings.tuning
        self.loop = asyncio.get_running_loop()
        self.counters = Counters()
        self.supervisor = Supervisor()
        self.closed = False
        self.checks: list[Callable[[], str | None]] = []  # each may add a problem to health()
        self.start_timeout = max(self.tuning.wait, self.tuning.timeout)
        self._connections = Supervisor()  # stopped last: the others clean up through them
        hosts = random.sample(settings.url.hosts, len(settings.url.hosts))
        times = timings.for_heartbeat(self.tuning.heartbeat)
        self.publishing, self.consuming = (
            Connector(role, settings, times, hosts, self._connections, self.counters)
            for role in ("publishing", "consuming")
        )
        self.publishing.on_unblocked = self._pump
        self.publishing.on_silent = self.consuming.on_silent = self._leave
        self.publishing.monitor.before_tick = self._sample_publishers
        self.consuming.monitor.before_tick = self._tick_consumers
        self.consuming.monitor.queue_to_probe = self._queue_to_probe
        # Or replies would wait on its silence only after the callers had waited out their own.
        self.publishing.monitor.queue_to_probe = lambda: (
            self._queue_to_probe() if self.publishing.address != self.consuming.address else None
        )
        self.reconciler = Reconciler(self.consuming, self.supervisor)
        self.hold = EventHold(self.publishing, self.supervisor, self.tuning.hold_time)
        self.copies = WatcherCopies(self.publishing, self.supervisor)
        self.delay_routes = DelayRoutes(self.consuming, self.supervisor, self.tuning.declare)
        self._unfinished: set[asyncio.Task[None]] = set()
        self._leases: list[Consumer] = []
        self._publishers: dict[str, tuple[Publisher, asyncio.Task[None]]] = {}
        self._consumers: list[Consumer] = []
        self.clock = clock_for(settings.url.scheme, settings.url.hosts[0].name)
        self.clock.wait_for(self._unfinished_work)

    @property
    def blocked(self) -> str | None:
        """Why the broker takes nothing more, on the connection or on one of its channels."""
        connection = self.publishing.connection
        held_back = (publisher.held_back for publisher, _ in self._publishers.values())
        return (connection.blocked if connection else None) or next(filter(None, held_back), None)

    @property
    def can_publish(self) -> bool:
        """Nothing is known to stand in the way. The connection is opened at its first use."""
        return not (self.publishing.wanted and self.publishing.trouble)

    def publisher(self, destination: Destination) -> Publisher:
        if (known := self._publishers.get(destination.name)) is not None:
            return known[0]
        self.check_open()
        idle = [name for name, (each, _) in self._publishers.items() if not len(each)]
        while idle and len(self._publishers) >= _MAX_PUBLISHERS:
            publisher, task = self._publishers.pop(idle.pop())
            publisher.close()
            task.cancel()
        hold = self.hold if destination.held else None
        copies = self.copies if destination.watched else None
        publisher = Publisher(destination, self.publishing, self.counters, hold, copies)
        task = self.supervisor.start(f"publisher to {destination.name}", publisher.run)
        self._publishers[destination.name] = publisher, task
        return publisher

    async def send(
        self,
        destination: Destination,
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

        deadline = self.loop.time() + timeout
        outgoing = Outgoing(message, deadline, done, mandatory, resend, outlasts_hold)
        publisher = self.publisher(destination)
        publisher.submit(outgoing)
        try:
            error = await outcome
        except asyncio.CancelledError:
            publisher.withdraw(outgoing)
            raise
        if error is not None:
            raise error

    def check_size(self, body: bytes) -> bytes:
        return _json.check_size(body, self.tuning.max_message_size)

    def check_open(self) -> None:
        if self.closed:
            raise BusClosed

    def consume(
        self,
        source: QueueSpec,
        deliver: Deliver,
        prefetch: int,
        consumer_timeout: float | None = None,
    ) -> Consumer:
        """The session holds it until it is closed, whether or not anybody else does."""
        self.check_open()
        consumer = Consumer(self.reconciler, source, deliver, prefetch, consumer_timeout)
        self._consumers = [*self._live_consumers(), consumer]
        consumer.start(self.supervisor)
        return consumer

    def lease(self, source: QueueSpec) -> Consumer:
        """Keep an empty queue from expiring. At the close, it goes before the consumers."""
        self.check_open()
        lease = Consumer(self.reconciler, source, lambda each: each.receiver.ack(each.tag), 1)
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
        self, consumer: Consumer, timeout: float, purpose: str | None = None
    ) -> None:
        try:
            async with asyncio.timeout(timeout):
                await consumer.wait_started()
        except ConfigError:
            self.check_open()
            raise
        except TimeoutError:
            purpose = purpose or f"start consuming {consumer.source.queue!r}"
            raise NotSentTimeout(
                f"could not {purpose} within {timeout:.3g} s: "
                f"{self.consuming.trouble or consumer.trouble}"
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
        subscriptions = [each for each in self._live_consumers() if each.is_vital]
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
                    for publisher, _ in list(self._publishers.values()):
                        await publisher.wait_empty()
                    await self.copies.flush()
        finally:
            self.closed = True
            for task in self._unfinished:
                task.cancel()
            publishers, self._publishers = self._publishers, {}
            for publisher, _ in publishers.values():
                publisher.close()
            self.delay_routes.close()
            try:
                await asyncio.gather(self.hold.close(), self._close_consumers())
            finally:
                await self.supervisor.stop()
                await self._connections.stop()

    async def _close_consumers(self) -> None:
        # Or a check of a watcher's queue could declare its lease again.
        await asyncio.gather(*(each.stop_recovering() for each in self._live_consumers()))
        for group in (self._leases, self._consumers):
            await asyncio.gather(*(each.close() for each in group if not each.ended))

    def _live_consumers(self) -> list[Consumer]:
        return [each for each in self._consumers if not each.ended]

    def _unconfirmed(self) -> int:
        return sum(len(publisher) for publisher, _ in self._publishers.values())

    def _unfinished_work(self) -> Iterator[str]:
        """That which the broker cannot see. A test asks from any thread."""
        if self.closed or not self.loop.is_running():
            return
        for name, (publisher, _) in self._publishers.copy().items():
            if count := len(publisher):
                why = self.publishing.trouble
                yield f"{count} unconfirmed for {name!r}" + (f": {why}" if why else "")
        if self.delay_routes.is_awaited:
            yield "the queues of a delay are being declared"
        for each in self._live_consumers():
            if each.trouble or each.receiver is None or each.receiver.closed.done():
                why = self.consuming.trouble or each.trouble or "it was cut off"
                yield f"the consumer of {each.source.queue!r} is not attached: {why}"

    def _sample_publishers(self) -> int:
        for publisher, _ in list(self._publishers.values()):
            publisher.sample()
        return self.counters.confirmed

    def _tick_consumers(self) -> int:
        self.reconciler.tick()
        return sum(each.received for each in self._consumers)

    def _queue_to_probe(self) -> str | None:
        probed = (each for each in self._live_consumers() if each.can_be_probed)
        return next((each.source.queue for each in probed), None)

    def _leave(self, address: str, silence: Silence) -> None:
        for connector in (self.publishing, self.consuming):
            connector.leave(address, silence)

    def _pump(self) -> None:
        for publisher, _ in list(self._publishers.values()):
            publisher.pump()
