"""One consumer on one queue, kept alive until it is ended.

Exchange, queue, binding and consumer are one unit: if any step fails, all are done again, which is
what survives a broker that is still cleaning up after a dead node. After a loss, consuming resumes
first and the topology is verified afterwards, since declaring can be slow on a damaged cluster.
Nothing is ever deleted as a repair.

After a silence the broker may still believe in our last consumer, and would give that stale one
every other message. So the new one has a higher priority, until the stale one must have gone.
"""

import asyncio
import logging
import math
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

from moorline._broker import supervisor
from moorline._broker.backoff import Backoff
from moorline._broker.connector import CLOSE_TIMEOUT, OPERATION_TIMEOUT, Connector
from moorline._broker.vigil import STALE_CONSUMER_TIME
from moorline._errors import ConfigError
from moorline._transport.interface import (
    Cancelled,
    Connection,
    Delivery,
    Fault,
    NotFound,
    Position,
    QueueState,
    Receiver,
    Refused,
    Topology,
)

log = logging.getLogger("moorline")

UNTOLD = "the broker removed the queue without telling its consumer"

# Every node that outlives another deletes that one's transient queues, by name. So the slowest can
# take a new queue of the same name, or its bindings, and does not cancel that queue's consumers.
_CLEAN_UP = 0.5
_SECOND_LOOKS = 1.0, 4.0, 15.0

_DELETING, _DELETING_POLL = 2.0, 0.05


@dataclass(frozen=True, slots=True)
class QueueSpec:
    """A queue to consume, with all that must exist for messages to reach it."""

    queue: str
    topology: Topology
    private: bool = False  # no other consumer gets the messages that this one is meant to
    keep: bool = False  # a private queue is deleted on leaving, unless this is set
    stream: bool = False
    rebind: bool = False  # when it goes quiet, in case its bindings were deleted
    probe: bool = False  # as with a private queue, a passing consumer does no harm
    #: Gives it a new name. On RabbitMQ 4, that of a classic queue is stuck while its node is down.
    rename: "Callable[[], QueueSpec] | None" = None

    @property
    def is_transient(self) -> bool:
        return any(not queue.durable or queue.auto_delete for queue in self.topology.queues)

    def has(self, argument: str) -> object:
        """The value that the queue is declared with."""
        return next(q.arguments.get(argument) for q in self.topology.queues if q.name == self.queue)

    def with_consumer_timeout(self, seconds: float) -> "QueueSpec":
        """RabbitMQ 3.12 to 4.2 read it from the queue, as first declared, and not the consumer."""
        timeout = {"x-consumer-timeout": round(seconds * 1000)}
        queues = tuple(
            replace(queue, arguments={**queue.arguments, **timeout})
            if queue.name == self.queue
            else queue
            for queue in self.topology.queues
        )
        return replace(self, topology=replace(self.topology, queues=queues))


class Consumer:
    def __init__(
        self,
        connector: Connector,
        source: QueueSpec,
        deliver: Callable[[Delivery], None],
        prefetch: int,
        consumer_timeout: float | None = None,
    ) -> None:
        self.source = source.with_consumer_timeout(consumer_timeout) if consumer_timeout else source
        self.address = source.queue  # unless the broker names the queue
        self.prefetch = prefetch
        self.receiver: Receiver | None = None
        self.trouble: str | None = "not started yet"
        self.on_lost: Callable[[], None] = lambda: None
        self.on_rebuilt: Callable[[], None] = lambda: None  # the queue had gone, with its messages
        self.on_ended: Callable[[], None] = lambda: None
        #: Entered while the consumer is cancelled.
        self.quiesce: Callable[[], AbstractAsyncContextManager[object]] = nullcontext
        self.is_awaited: Callable[[], bool] = lambda: True
        self.ended = False
        self._connector = connector
        self._deliver = deliver
        self._timeout = None if consumer_timeout is None else timedelta(seconds=consumer_timeout)
        self._started = asyncio.Event()
        self._refusal: ConfigError | None = None
        self._busy = asyncio.Lock()  # held through what must not be cut short
        self._attachments = 0
        self._received_before = 0  # by earlier receivers
        self._rank = 0
        self._silences = connector.silences
        self._tries = 0  # that stayed silent
        self._position: Position = "next"
        self._logged: str | None = None
        self._task: asyncio.Task[None] | None = None

    @property
    def started(self) -> bool:
        return self._started.is_set() and self._refusal is None

    @property
    def received(self) -> int:
        return self._received_before + (self.receiver.received if self.receiver else 0)

    @property
    def can_be_probed(self) -> bool:
        """While it has room, a consumer beneath it is given nothing."""
        harmless = (self.source.probe or self.source.private) and self._is_idle
        return harmless and self.source.has("x-queue-type") == "quorum" and self.is_awaited()

    @property
    def _is_idle(self) -> bool:
        return self.receiver is not None and not self.receiver.unsettled and not self.trouble

    def seems_unknown_to(self, queue: QueueState) -> bool:
        """The queue has messages waiting that it would be sending to this consumer."""
        standing_by = queue.consumers > 0 and self.source.has("x-single-active-consumer")
        return queue.ready > 0 and self._is_idle and not standing_by and not self.source.stream

    def start(self, owner: supervisor.Supervisor) -> None:
        self._task = owner.start(f"subscription to {self.source.queue}", self._keep_consuming)

    async def wait_started(self) -> None:
        """Raises ``ConfigError`` if the broker refuses it, which ends it."""
        await self._started.wait()
        if self._refusal is not None:
            raise ConfigError(*self._refusal.args)

    async def rebind(self) -> None:
        connection = self._connector.connection
        if connection is not None and connection.manages and not self.trouble and not self.ended:
            try:
                await self._declare(connection, Topology(bindings=self.source.topology.bindings))
            except NotFound:  # a queue that was declared here would be left with no consumer
                await self._declare(connection, replace(self.source.topology, queues=()))

    async def cancel(self) -> None:
        """Take no more messages. Those in hand can still be settled."""
        await self._stop_recovering()
        self.trouble = "stopping"
        if self.receiver is not None:
            with suppress(Fault, TimeoutError):
                async with self.quiesce(), asyncio.timeout(CLOSE_TIMEOUT):
                    await self.receiver.cancel()

    async def close(self) -> None:
        """Give back what is not settled. A private queue that cannot be deleted now will expire."""
        self.ended = True
        await self._stop_recovering()
        self.on_ended()
        if not self._started.is_set():
            self._refuse("it was closed")
        with suppress(Fault, TimeoutError):
            async with asyncio.timeout(CLOSE_TIMEOUT):
                if self.receiver is not None:
                    await self.receiver.close()
                connection = self._connector.connection
                if self.source.private and not self.source.keep and connection is not None:
                    await connection.delete(self.source.queue)

    async def _stop_recovering(self) -> None:
        if self._task is not None:
            try:
                # RabbitMQ 3.10 drops a connection that deletes a queue while it is being declared.
                with suppress(TimeoutError):
                    async with asyncio.timeout(CLOSE_TIMEOUT), self._busy:
                        pass
            finally:
                await supervisor.stop(self._task)

    async def _keep_consuming(self) -> None:
        backoff, now = Backoff(), asyncio.get_running_loop().time
        while True:
            connection, since = None, math.inf
            try:
                connection = await self._connector.wait_connected()
                receiver = await self._attach(connection)
                since = now()
                recovering = self._started.is_set()
                self._recovered()
                if recovering:
                    await self._verify_later(connection, receiver)
                    with suppress(Fault):  # its receiver has ended
                        await self._step_down(connection, receiver)
                fault: Exception = await asyncio.shield(receiver.closed)
            except (ConfigError, Fault, TimeoutError) as error:
                fault = error
            lasted = max(0.0, now() - since)
            if isinstance(fault, ConfigError | Refused) and not self._started.is_set():
                self._refuse(str(fault))
                return
            if isinstance(fault, NotFound | TimeoutError) and self.source.rename is not None:
                self.source = self.source.rename()
                self.address = self.source.queue
            self._tries += isinstance(fault, TimeoutError)
            self.trouble = str(fault) or "the broker does not answer"
            self.on_lost()
            await self._log_loss(connection, fault)
            if isinstance(fault, Cancelled) and connection is not None and connection.manages:
                await self._wait_deleted(connection)
            await backoff.wait(lasted)

    async def _wait_deleted(self, connection: Connection) -> None:
        """RabbitMQ drops a connection that consumes a half-deleted quorum queue."""
        with suppress(Fault, TimeoutError):
            async with asyncio.timeout(_DELETING):
                while True:
                    await connection.inspect(self.address)
                    await asyncio.sleep(_DELETING_POLL)

    async def _attach(self, connection: Connection) -> Receiver:
        recovering = self._started.is_set()
        if recovering and connection.manages:
            try:
                receiver = await self._consume(connection)
            except NotFound:
                if self.source.is_transient:
                    await asyncio.sleep(_CLEAN_UP)
            else:
                await self._verify(connection, receiver)
                return receiver
        await self._declare(connection)
        receiver = await self._consume(connection)
        if recovering:
            self.on_rebuilt()
        return receiver

    async def _verify(self, connection: Connection, receiver: Receiver) -> None:
        backoff = Backoff()
        while not receiver.closed.done():
            try:
                await self._declare(connection)
                return
            except (Fault, TimeoutError) as error:
                self.trouble = f"its bindings are not verified: {str(error) or 'no answer'}"
                await self._log_loss(connection, error)
                await backoff.wait()
        raise receiver.closed.result()

    async def _verify_later(self, connection: Connection, receiver: Receiver) -> None:
        """Clean-up after a dead node may still be running, and remove what was just made."""
        for pause in _SECOND_LOOKS if self.source.is_transient else ():
            await asyncio.wait([receiver.closed], timeout=pause)
            if not receiver.closed.done() and await self._consumers(connection) == 0:
                receiver.abandon()
                raise NotFound(UNTOLD)
            await self._verify(connection, receiver)
            self._recovered()

    async def _consumers(self, connection: Connection) -> int | None:
        """Of the queue that has this name now. None if the broker does not say."""
        try:
            async with asyncio.timeout(OPERATION_TIMEOUT):
                return (await connection.inspect(self.address)).consumers
        except NotFound:
            return 0
        except (Fault, TimeoutError):
            return None

    async def _step_down(self, connection: Connection, receiver: Receiver) -> None:
        """Left above the other workers, it would get all the work that it has room for."""
        auto_delete = any(queue.auto_delete for queue in self.source.topology.queues)
        while self._rank:
            await asyncio.wait([receiver.closed], timeout=STALE_CONSUMER_TIME)
            if receiver.closed.done():
                return
            if auto_delete and (await self._consumers(connection) or 0) < 2:
                continue  # the queue would go with its last consumer, which outranks nobody
            self._rank = 0
            await self._consume_again(receiver)

    async def _consume_again(self, receiver: Receiver) -> None:
        """At the ordinary priority, keeping the deliveries that are in hand."""
        async with self.quiesce(), self._busy, asyncio.timeout(OPERATION_TIMEOUT):
            if self.source.has("x-queue-type") != "quorum":  # it would add to the old prefetch
                await receiver.cancel()
            await receiver.consume(self._deliver, self.prefetch, self._timeout)

    async def _declare(self, connection: Connection, part: Topology | None = None) -> None:
        async with asyncio.timeout(OPERATION_TIMEOUT), self._busy:
            await connection.declare(part or self.source.topology)

    def _priority(self) -> int:
        source, silences = self.source, self._connector.silences
        if source.stream or source.has("x-single-active-consumer"):
            return 0
        if source.private:
            return self._attachments
        self._rank, self._silences = self._rank + silences - self._silences, silences
        return self._rank

    async def _consume(self, connection: Connection) -> Receiver:
        priority = self._priority() if connection.manages else 0
        deliver, position = self._deliver, None
        if self.source.stream:
            deliver, position = self._follow, self._position
            self._position = self._position if self._attachments else datetime.now(UTC)
        self._attachments += 1
        if self.receiver is not None:
            self.receiver.abandon()
        async with self._connector.attempt(connection, self._tries):
            receiver = await connection.receiver(self.source.queue)
            self._received_before, self.receiver = self.received, receiver
            await receiver.consume(deliver, self.prefetch, self._timeout, priority, position)
        self.address, self._tries = receiver.address, 0
        return receiver

    def _follow(self, delivery: Delivery) -> None:
        if isinstance(offset := delivery.message.header("x-stream-offset"), int):
            self._position = offset + 1
        self._deliver(delivery)

    def _recovered(self) -> None:
        if self._logged is not None:
            log.warning("subscription to %r restored", self.source.queue)
        self.trouble = self._logged = None
        self._started.set()

    def _refuse(self, why: str) -> None:
        self.ended = True
        self._refusal = ConfigError(f"cannot consume queue {self.source.queue!r}: {why}")
        if self.receiver is not None:
            self.receiver.abandon()
        self._started.set()

    async def _log_loss(self, connection: Connection | None, fault: Exception) -> None:
        """Once for each cause, and not at all if the connection is lost: its connector says so."""
        if connection is not None:
            await asyncio.wait([connection.closed], timeout=0.01)
            news = self._logged is None or (
                isinstance(fault, Refused) and self._logged != str(fault)
            )
            if news and not connection.closed.done():
                self._logged = str(fault)
                log.warning("subscription to %r: %s; retrying", self.source.queue, self.trouble)
