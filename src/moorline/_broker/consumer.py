"""One consumer on one queue, kept alive until it is ended.

After a loss it consumes first, and leaves the topology to the reconciler: declaring can take a
minute on a damaged cluster. On a shared queue it has the priority that the liveness machine says.
"""

import asyncio
import logging
import math
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from datetime import UTC, datetime, timedelta

from moorline._broker import supervisor
from moorline._broker.backoff import Backoff
from moorline._broker.liveness import Operation
from moorline._broker.queue_spec import QueueSpec
from moorline._broker.reconciler import Reconciler, WantedQueue
from moorline._core.waiting import CLOSE_TIMEOUT, OPERATION_TIMEOUT, at_most
from moorline._errors import ConfigError
from moorline._transport.interface import (
    Cancelled,
    Connection,
    Deliver,
    Delivery,
    Fault,
    NotFound,
    Position,
    QueueState,
    Receiver,
    Refused,
)

log = logging.getLogger("moorline")

_CLEAN_UP = 0.5  # for the nodes that outlive another to delete its transient queues
_DELETING, _DELETING_POLL = 2.0, 0.05


class Consumer:
    def __init__(
        self,
        reconciler: Reconciler,
        source: QueueSpec,
        deliver: Deliver,
        prefetch: int,
        consumer_timeout: float | None = None,
    ) -> None:
        self.address = source.queue  # unless the broker names the queue
        self.prefetch = prefetch
        self.receiver: Receiver | None = None
        self.on_lost: Callable[[], None] = lambda: None
        self.on_rebuilt: Callable[[], None] = lambda: None  # the queue had gone, with its messages
        self.on_ended: Callable[[], None] = lambda: None
        #: Entered while the consumer is cancelled.
        self.quiesce: Callable[[], AbstractAsyncContextManager[object]] = nullcontext
        self.is_awaited: Callable[[], bool] = lambda: True
        self.resumes = False  # as after a loss, it consumes before it declares
        self.is_vital = True  # its trouble shows in health
        self.ended = False
        self.attached_at = -math.inf  # the last time
        self._reconciler, self._connector = reconciler, reconciler.connector
        source = source.with_consumer_timeout(consumer_timeout) if consumer_timeout else source
        self._wanted = WantedQueue(reconciler, source)
        self._deliver = deliver
        self._timeout = timedelta(seconds=consumer_timeout) if consumer_timeout else None
        self._trouble: str | None = "not started yet"
        self._started = asyncio.Event()
        self._refusal: ConfigError | None = None
        self._attaching = Operation()
        self._attachments = self._priority = 0
        self._received_before = 0  # by earlier receivers
        self._position: Position = "next"
        self._logged: str | None = None
        self._task: asyncio.Task[None] | None = None

    @property
    def source(self) -> QueueSpec:
        return self._wanted.source

    @property
    def trouble(self) -> str | None:
        return self._trouble or self._wanted.problem

    @property
    def started(self) -> bool:
        return self._started.is_set() and self._refusal is None

    @property
    def received(self) -> int:
        return self._received_before + (self.receiver.received if self.receiver else 0)

    @property
    def can_be_probed(self) -> bool:
        """A probe of lower priority gets no messages while this consumer has free prefetch."""
        source, idle = self.source, self.receiver is not None and not self.receiver.unsettled
        # Until RabbitMQ 3 has given up on a silent node, a probe hangs on every other one too.
        trouble = self.trouble if self._connector.liveness.is_recovering else self._trouble
        harmless = (source.probe or source.private) and idle and not trouble
        return harmless and source.is_quorum and self.is_awaited()

    def start(self, owner: supervisor.Supervisor) -> None:
        self._task = owner.start(f"consumer of {self.source.queue}", self._keep_consuming)

    async def wait_started(self) -> None:
        """Raises ``ConfigError`` if the broker refuses it, which ends it."""
        await self._started.wait()
        if self._refusal is not None:
            raise ConfigError(*self._refusal.args)

    def watch(self, observe: Callable[[QueueState], None]) -> None:
        """Have every check of the topology inspect the queue, and tell what it finds."""
        self._wanted.observe = observe

    async def inspect(self) -> QueueState | None:
        """As a check would. None if the broker does not say."""
        async with at_most(OPERATION_TIMEOUT, Fault):
            connection = await self._connector.wait_connected()
            state = await connection.inspect(self.address)
            if self._wanted.observe is not None:
                self._wanted.observe(state)
            return state
        return None

    async def change_source(self, source: QueueSpec) -> None:
        """Once this returns, no check brings back a binding that only the old one had."""
        async with self._wanted.lock:
            self._wanted.source = source

    async def stop_recovering(self) -> None:
        try:
            await self._wanted.remove()
        finally:
            if self._task is not None:
                await supervisor.stop(self._task)

    async def cancel(self) -> None:
        """Take no more messages. Those in hand can still be settled."""
        await self.stop_recovering()
        self._trouble = "stopping"
        if self.receiver is not None:
            async with at_most(None, Fault), self.quiesce(), asyncio.timeout(CLOSE_TIMEOUT):
                await self.receiver.cancel()

    async def close(self) -> None:
        """Give back what is not settled. A private queue that cannot be given up now expires."""
        self.ended = True
        await self.stop_recovering()
        self.on_ended()
        if not self._started.is_set():
            self._refuse("it was closed")
        async with at_most(CLOSE_TIMEOUT, Fault):
            if self.receiver is not None:
                await self.receiver.close()
            connection = self._connector.connection
            if self.source.private and not self.source.keep and connection is not None:
                if (pooled := self.source.pooled) and pooled.claim.is_held:
                    await pooled.claim.release(connection, self.source.topology.bindings)
                else:
                    await connection.delete(self.source.queue)

    async def _keep_consuming(self) -> None:
        backoff, now = Backoff(), asyncio.get_running_loop().time
        while True:
            connection, since = None, math.inf
            try:
                connection = await self._connector.wait_connected()
                receiver = await self._attach(connection)
                since = now()
                self._recovered()
                with suppress(Fault):  # its receiver has ended
                    await self._keep_priority(connection, receiver)
                fault: Exception = await asyncio.shield(receiver.closed)
            except (ConfigError, Fault, TimeoutError) as error:
                fault = error
            lasted = max(0.0, now() - since)
            if isinstance(fault, ConfigError | Refused) and not self._started.is_set():
                self._refuse(str(fault))
                self.on_lost()
                await self._wanted.remove()
                return
            self._trouble = str(fault) or "the broker does not answer"
            if self.source.exclusive:
                await self._give_up()
                return
            self.on_lost()
            await self._wanted.detached()
            if isinstance(fault, NotFound | TimeoutError) and self.source.rename is not None:
                self._wanted.source = self.source.rename()
                self.address = self.source.queue
            await self._log_loss(connection, fault)
            if isinstance(fault, Cancelled) and connection is not None and connection.manages:
                await self._wait_deleted(connection)
            await backoff.wait(lasted)

    async def _give_up(self) -> None:
        self.ended = True
        self._started.set()
        self.on_lost()
        await self._wanted.remove()
        log.info("no longer consuming %r: %s", self.source.queue, self._trouble)

    async def _wait_deleted(self, connection: Connection) -> None:
        """RabbitMQ drops a connection that consumes a half-deleted quorum queue."""
        async with at_most(_DELETING, Fault):
            while True:
                await connection.inspect(self.address)
                await asyncio.sleep(_DELETING_POLL)

    async def _attach(self, connection: Connection) -> Receiver:
        again = self._started.is_set() or self.resumes
        renamed = await self._wanted.hold_name(connection)
        if again and connection.manages and not renamed:
            try:
                receiver = await self._consume(connection)
            except NotFound:
                if self.source.is_transient:
                    await asyncio.sleep(_CLEAN_UP)
            else:
                self._wanted.attached(receiver, again=True, declared=False)
                return receiver
        await self._wanted.declare(connection)
        receiver = await self._consume(connection)
        self._wanted.attached(receiver, again=again, declared=True)
        if again:
            self.on_rebuilt()
        return receiver

    async def _keep_priority(self, connection: Connection, receiver: Receiver) -> None:
        """Until the receiver ends. One left above the other workers would get all the work."""
        auto_delete = any(queue.auto_delete for queue in self.source.topology.queues)
        changed = self._connector.monitor.priority_changed
        receiver.closed.add_done_callback(lambda _: changed.notify())
        while not receiver.closed.done() and not self.source.private:
            if self._priority == self._due_priority(connection):
                await changed.wait()
            elif auto_delete and not ((state := await self.inspect()) and state.consumers > 1):
                # The queue would go with its last consumer.
                pause = self._connector.liveness.timings.recovery
                await asyncio.wait([receiver.closed], timeout=pause)
            else:
                await self._consume_again(receiver, self._due_priority(connection))

    async def _consume_again(self, receiver: Receiver, priority: int) -> None:
        """Keeps the deliveries that are in hand."""
        async with self._wanted.lock, self.quiesce(), asyncio.timeout(OPERATION_TIMEOUT):
            if not self.source.is_quorum:  # it would add to the old prefetch
                await receiver.cancel()
            await self._start_deliveries(receiver, priority)

    def _due_priority(self, connection: Connection) -> int:
        source = self.source
        # A foreign queue's other consumers would starve, and it may go with its last consumer.
        is_alone = source.stream or source.is_single_active or source.exclusive
        if is_alone or source.is_foreign or not connection.manages:
            return 0
        return self._attachments if source.private else self._connector.liveness.priority

    async def _consume(self, connection: Connection) -> Receiver:
        priority, self._attachments = self._due_priority(connection), self._attachments + 1
        if self.receiver is not None:
            self.receiver.abandon()
        self._attaching.patient = self.source.stream or self._reconciler.is_crowded(self.source)
        turn = self._reconciler.turn(self.source)
        async with turn, self._connector.monitor.attempt(self._attaching):
            receiver = await connection.receiver(self.source.queue)
            self._received_before, self.receiver = self.received, receiver
            self.attached_at = asyncio.get_running_loop().time()
            await self._start_deliveries(receiver, priority)
        self.address = receiver.address
        return receiver

    async def _start_deliveries(self, receiver: Receiver, priority: int) -> None:
        deliver, position = self._deliver, None
        if self.source.stream:  # until one has come, a later try goes by the time of the first
            deliver, position = self._follow, self._position
            self._position = datetime.now(UTC) if position == "next" else position
        await receiver.consume(
            deliver,
            self.prefetch,
            timeout=self._timeout,
            priority=priority,
            position=position,
            cancel_on_failover=self.source.cancel_on_failover,
            exclusive=self.source.exclusive,
        )
        self._priority = priority

    def _follow(self, delivery: Delivery) -> None:
        if isinstance(offset := delivery.message.header("x-stream-offset"), int):
            self._position = offset + 1
        self._deliver(delivery)

    def _recovered(self) -> None:
        if self._logged is not None:
            log.warning("subscription to %r restored", self.source.queue)
        self._trouble = self._logged = None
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
