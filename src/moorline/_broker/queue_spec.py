"""A queue to consume, with all that must exist for messages to reach it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from moorline._transport.interface import Topology


@dataclass(frozen=True, slots=True)
class QueueSpec:
    queue: str
    topology: Topology
    private: bool = False  # no other consumer gets the messages that this one is meant to
    keep: bool = False  # a private queue is deleted on leaving, unless this is set
    stream: bool = False
    probe: bool = False  # as with a private queue, a passing consumer does no harm
    cancel_on_failover: bool = False  # a mirrored queue is to say when it has a new leader
    #: Gives it a new name. On RabbitMQ 4, that of a classic queue is stuck while its node is down.
    rename: "Callable[[], QueueSpec] | None" = None

    @property
    def is_quorum(self) -> bool:
        return self._argument("x-queue-type") == "quorum"

    @property
    def is_single_active(self) -> bool:
        return bool(self._argument("x-single-active-consumer"))

    @property
    def is_transient(self) -> bool:
        return any(not queue.durable or queue.auto_delete for queue in self.topology.queues)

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

    def _argument(self, name: str) -> object:
        return next(q.arguments.get(name) for q in self.topology.queues if q.name == self.queue)
