"""What every transport offers. tests/transport/test_contract.py holds each one to it.

A transport sets no deadlines: the caller cancels what takes too long, and a cancelled operation
leaves nothing open.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager, asynccontextmanager
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from enum import Enum, auto
from typing import Any, Literal, Protocol, TypedDict, Unpack

import msgspec

from moorline._core.settings import Endpoint

#: In a stream: an offset, a time, or whatever arrives next.
Position = int | datetime | Literal["next"]


#: The ``type`` of a message whose body is still in AMQP 1.0's encoding, as RabbitMQ marks one.
VALUE_BODY = "amqp-1.0"
#: That of a message which means nothing, and which workers acknowledge and ignore.
FILLER = "moorline.ballast"


class Fault(Exception):
    """A connection, sender or receiver ended, or never began. Trying again may work."""


class NotFound(Fault):
    """The queue or exchange is not there."""

    is_passing = False  # it is there, on a node that is down
    halts = True  # if it ends a sender, the broker took nothing after the message that found it out


class Cancelled(Fault):
    """The broker ended a consumer. If it is deleting the queue, it has not finished yet."""


class Silence(Fault):
    """The node stopped answering. The rest of its cluster may not know that for a minute."""


class Refused(Fault):
    """The broker said no, and will again until somebody changes something."""

    def __init__(self, reason: str, cure: str | None = None) -> None:
        super().__init__(f"{reason.rstrip('. ')}. {cure}" if cure else reason)
        self.reason = reason
        self.cure = cure


class Forbidden(Refused):
    """The login lacks a permission."""


class Conflict(Refused):
    """The queue or exchange exists with other attributes."""


class Oversized(Refused):
    """The message is larger than the broker takes."""

    def __init__(self, text: str, limit: int | None = None) -> None:
        super().__init__(text)
        self.limit = limit  # on the body, in bytes


class Unencodable(Refused):
    """The protocol has no form for one of the message's properties or headers."""


class Outcome(Enum):
    ACCEPTED = auto()  # every queue that it was routed to has it
    REJECTED = auto()  # a queue refused it
    UNROUTABLE = auto()  # it was mandatory, and routed nowhere
    UNKNOWN = auto()  # the broker is done with it, and cannot say what became of it


#: A refusal is of this one message, for good.
Verdict = Outcome | Refused


class Feature(Enum):
    """What RabbitMQ can do, and not every broker."""

    DELAYS = "delay a retry"
    MANAGEMENT = "count, declare or delete queues"
    MARKS = "be relied on to mark a request that it delivers again"
    RETURNS = "tell when a message is unroutable"
    SINGLE_ACTIVE = "feed one consumer at a time"


@dataclass(frozen=True, slots=True)
class Exchange:
    name: str
    kind: Literal["topic", "fanout", "direct", "headers"]
    durable: bool = True
    auto_delete: bool = False  # it goes with the last binding that it is the source of
    if_missing: bool = False  # it belongs to others, and is taken as it is found
    passive: bool = False  # it is only looked for: declaring raises NotFound if it is missing
    alternate: str | None = None  # the exchange for what matches none of this one's bindings

    @property
    def arguments(self) -> dict[str, Any]:
        return {"alternate-exchange": self.alternate} if self.alternate else {}


@dataclass(frozen=True, slots=True)
class Queue:
    name: str
    arguments: Mapping[str, Any] = field(default_factory=dict, hash=False)
    durable: bool = True
    auto_delete: bool = False
    passive: bool = False  # as for an exchange


@dataclass(frozen=True, slots=True)
class Binding:
    exchange: str
    queue: str
    key: str
    arguments: Mapping[str, Any] = field(default_factory=dict, hash=False)
    to_exchange: bool = False  # ``queue`` names another exchange


@dataclass(frozen=True, slots=True, eq=False)
class Topology:
    """Entities that are declared together, in this order. Compared by identity."""

    exchanges: tuple[Exchange, ...] = ()
    queues: tuple[Queue, ...] = ()
    bindings: tuple[Binding, ...] = ()
    cure: Callable[[str], str | None] = lambda _: None  # for a refusal with this text
    needs: Mapping[Feature, str] = field(default_factory=dict)  # with how to do without each


@dataclass(frozen=True, slots=True)
class QueueState:
    ready: int  # messages waiting, without those that a consumer holds
    consumers: int

    @property
    def is_blank(self) -> bool:
        """RabbitMQ also says so of any quorum queue whose leader is away, or is 250 ms late."""
        return not self.ready and not self.consumers


class Message(msgspec.Struct, gc=False):  # it is never part of a cycle
    exchange: str  # the empty name routes straight to the queue named by routing_key
    routing_key: str
    body: bytes
    message_id: str | None = None
    headers: dict[str, Any] | None = None
    content_type: str | None = "application/json"
    content_encoding: str | None = None
    expiration: int | None = None  # milliseconds that it may wait in a queue
    timestamp: int | None = None
    type: str | None = None
    correlation_id: str | None = None
    reply_to: str | None = None
    app_id: str | None = None
    priority: int | None = None
    delivery_mode: int | None = 2  # persistent

    def header(self, name: str) -> Any:
        return self.headers.get(name) if self.headers else None


class Trace(Protocol):
    def processing(self, queue: str, handler: str) -> AbstractContextManager[object]:
        """An operation in the message's own trace, and current meanwhile. The names are lasting."""

    def processing_batch(
        self, traces: "Sequence[Trace]", queue: str, handler: str
    ) -> AbstractContextManager[object]:
        """The same for many messages: in a trace of its own, with a link to each of theirs."""


class Delivery(msgspec.Struct, eq=False):
    message: Message
    receiver: "Receiver"
    tag: int
    redeliveries: int  # at least this many consumers have had it before
    defect: str | None = None  # why its properties could not be read
    trace: Trace | None = None  # if telemetry was on when a worker received it

    @property
    def live(self) -> bool:
        """False once its receiver has ended: the broker has taken the message back."""
        return not self.receiver.closed.done()


class Sender(Protocol):
    """Pipelined, confirmed publishing. When it ends, the outcomes still owed never come."""

    closed: asyncio.Future[Fault]
    on_room: Callable[[], None]

    @property
    def holding_back(self) -> str | None:
        """How the broker slows it on purpose, if that may be why nothing moves."""

    def send(self, message: Message, mandatory: bool, done: Callable[[Verdict], None]) -> bool:
        """False if there is no room for it until ``on_room`` is called.

        Raises a ``Fault``, having written nothing, if the message cannot be sent here.
        """

    def flush(self) -> None:
        """Hand what was sent to the socket now, and not at the end of the loop's turn."""

    def ping_if_quiet(self) -> bool:
        """False if the node has not just been heard from. Its answer then calls ``on_room``."""

    def abandon(self) -> None:
        """End it, without waiting for the broker."""


Deliver = Callable[[Delivery], None]


class ConsumerOptions(TypedDict, total=False):
    timeout: timedelta | None  # how long the broker lets a message stay unsettled
    priority: int  # consumers of a lower one get only what this one has no room for
    position: Position | None  # from where a stream is read
    cancel_on_failover: bool  # when a mirrored queue gets a new leader
    exclusive: bool  # it is never cancelled, so the queue takes back all that it holds at once


class Receiver(Protocol):
    """Takes messages from one queue. When it ends, those not settled go back to the queue.

    Settling a delivery of an ended receiver does nothing.
    """

    closed: asyncio.Future[Fault]
    address: str  # the queue's name, or the one that the broker gave a temporary queue in its place

    @property
    def received(self) -> int: ...

    @property
    def unsettled(self) -> int: ...

    @property
    def room(self) -> int:
        """How many more may be pushed before one is settled."""

    async def consume(
        self, deliver: Deliver, prefetch: int, **options: Unpack[ConsumerOptions]
    ) -> None:
        """Have messages pushed. If it consumes a quorum queue already, this changes its options."""

    async def pause(self) -> None:
        """Stop the pushing, but stay the consumer of what it holds. Cancel before settling that.

        A classic queue may push one more.
        """

    async def cancel(self) -> None:
        """Stop the pushing. Deliveries already made can still be settled.

        But if this node dies first, a quorum queue does not take them back.
        """

    async def get(self) -> Delivery | None:
        """Take one message, or None if the queue has none."""

    def ack(self, tag: int) -> None: ...

    def requeue(self, tag: int) -> None: ...

    def reject(self, tag: int) -> None:
        """Give the message to the queue's dead-letter target."""

    def abandon(self, reason: Fault | None = None) -> None:
        """End it, without waiting for the broker. A ``reason`` tells how the broker lost it."""

    async def close(self) -> None:
        """End it, and wait until the broker has taken in all that was settled."""


class Connection(Protocol):
    closed: asyncio.Future[Fault]  # done once the socket is released, with the reason
    cluster: str  # the name that the broker gives its cluster
    manages: bool  # it has every ``Feature``. If not, what is declared holds for this connection.
    on_unblocked: Callable[[], None]

    @property
    def blocked(self) -> str | None:
        """The broker's reason for not reading this connection."""

    async def declare(self, topology: Topology) -> None: ...

    async def unbind(self, binding: Binding) -> None: ...

    async def inspect(self, queue: str) -> QueueState: ...

    async def delete(self, queue: str) -> None: ...

    async def delete_exchange(self, name: str) -> None: ...

    async def purge(self, queue: str) -> None: ...

    async def renew(self, token: str) -> None:
        """Replace the password that it logged in with, before that expires."""

    async def round_trip(self, queue: str) -> None:
        """Wait until the broker has read all that was written. The login may send to ``queue``."""

    async def sender(self) -> Sender: ...

    async def receiver(self, queue: str) -> Receiver: ...

    async def close(self) -> None:
        """Say goodbye. Cancelled, it drops the socket."""

    def abort(self, reason: Fault) -> None: ...


Dial = Callable[[Endpoint], Awaitable[Connection]]


@asynccontextmanager
async def receiving(connection: Connection, queue: str) -> AsyncIterator[Receiver]:
    """A receiver for one job. What it has not settled by the end goes back to the queue."""
    receiver = await connection.receiver(queue)
    try:
        yield receiver
    finally:
        receiver.abandon()
