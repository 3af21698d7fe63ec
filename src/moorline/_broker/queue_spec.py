"""A queue to consume, with all that must exist for messages to reach it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from moorline._broker.name_pool import NameClaim
from moorline._transport.interface import Queue, Topology
from moorline._transport.rabbitmq import CONSUMER_TIMEOUT


@dataclass(frozen=True, slots=True)
class QueueSpec:
    queue: str
    topology: Topology
    private: bool = False  # no other consumer gets the messages that this one is meant to
    keep: bool = False  # a private queue is deleted or released on leaving, unless this is set
    exclusive: bool = False  # workers take turns on it, so a consumer that is lost stays so
    stream: bool = False
    probe: bool = False  # as with a private queue, a passing consumer does no harm
    cancel_on_failover: bool = False  # a mirrored queue is to say when it has a new leader
    #: Gives it a new name. On RabbitMQ 4, that of a classic queue is stuck while its node is down.
    rename: "Callable[[], QueueSpec] | None" = None
    pooled: "Pooled | None" = None

    @property
    def is_foreign(self) -> bool:
        """It belongs to others, and its type and arguments are unknown."""
        return self.declaration.passive

    @property
    def is_quorum(self) -> bool:
        return self._argument("x-queue-type") == "quorum"

    @property
    def is_single_active(self) -> bool:
        return bool(self._argument("x-single-active-consumer"))

    @property
    def is_transient(self) -> bool:
        return any(not queue.durable or queue.auto_delete for queue in self.topology.queues)

    def may_feed_others(self, consumers: int) -> bool:
        """Whether it can have a backlog while this consumer is healthy and gets nothing."""
        return self.stream or (
            consumers > 1 if self.is_foreign else bool(consumers) and self.is_single_active
        )

    def with_consumer_timeout(self, seconds: float) -> "QueueSpec":
        """RabbitMQ 3.12 to 4.2 read it from the queue, as first declared, and not the consumer."""
        if (pooled := self.pooled) is not None:  # so it is of another pool
            prefix, named = pooled.claim.prefix, pooled.named
            return Pooled.first(prefix, lambda name: named(name).with_consumer_timeout(seconds))
        timeout = {CONSUMER_TIMEOUT: round(seconds * 1000)}
        queues = tuple(
            replace(queue, arguments={**queue.arguments, **timeout})
            if queue.name == self.queue
            else queue
            for queue in self.topology.queues
        )
        return replace(self, topology=replace(self.topology, queues=queues))

    @property
    def declaration(self) -> Queue:
        return next(each for each in self.topology.queues if each.name == self.queue)

    def _argument(self, name: str) -> object:
        return self.declaration.arguments.get(name)


@dataclass(frozen=True, slots=True)
class Pooled:
    """How a private queue is made from the name that its process has claimed."""

    claim: NameClaim
    named: Callable[[str], QueueSpec]

    @classmethod
    def first(cls, prefix: str, named: Callable[[str], QueueSpec]) -> QueueSpec:
        return cls(NameClaim(prefix, lambda name: named(name).declaration), named).source()

    def source(self) -> QueueSpec:
        source = replace(self.named(self.claim.name), private=True, pooled=self)
        if self.claim.is_held and source.queue == self.claim.name:
            return replace(source, topology=self.claim.added_to(source.topology))
        return source
