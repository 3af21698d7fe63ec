"""A message on its way to the broker, and the decisions about it."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto

import msgspec

from moorline._broker.joining import LARGEST_PART, Join
from moorline._errors import (
    ConfigError,
    InvalidMessage,
    MoorlineError,
    NotSent,
    NotSentTimeout,
    OutcomeUnknown,
    OutcomeUnknownTimeout,
    Rejected,
    TooLarge,
    Undeliverable,
)
from moorline._transport.interface import (
    Message,
    Outcome,
    Oversized,
    Refused,
    Topology,
    Unencodable,
)


class OnStop(Enum):
    """What becomes of a message whose route the broker has stopped."""

    WAIT = auto()  # until its deadline
    OUTLAST = auto()  # once written it has no deadline, at which its owner would only repeat it
    GIVE_UP = auto()  # at once, since others wait behind its owner


@dataclass(frozen=True, slots=True)
class Destination:
    """A kind of destination. Each has its own channel, so one's trouble holds up no other."""

    name: str
    topology: Topology | None = None  # declared before first use
    # For how many seconds a message that is turned away is offered again. 0 is only while the
    # cluster settles, and None is never.
    retry_returned: float | None = 1.0
    retry_rejected: float | None = 1.0
    partial_rejections: bool = False  # a rejected message counts as possibly sent
    limited: bool = True  # on what may wait to be confirmed. If not, its senders see to that.
    held: bool = False  # it waits after the broker has come back empty
    stream: bool = False
    watched: bool = False  # a mandatory message is routed past watchers, who get a copy later
    #: For messages that must not be written in vain, since they cannot be sent again. A quiet node
    #: is pinged first. While recovering, a new channel first carries what this makes of one: a
    #: message for the same queue that means nothing.
    trial: Callable[[Message], Message] | None = None
    on_stop: OnStop = OnStop.WAIT
    ordered: bool = False  # its messages are one route, and none goes past another
    vital: bool = True  # a stopped route shows in health

    @property
    def exchange(self) -> str:
        return self.topology.exchanges[0].name if self.topology and self.topology.exchanges else ""


class Outgoing(msgspec.Struct, eq=False):
    message: Message
    deadline: float  # on the loop's clock
    done: Callable[[MoorlineError | None], None]
    mandatory: bool = True
    resend: bool = True  # even then: its receivers heed the mark, or do not mind a copy
    outlasts_hold: bool = False  # its deadline gives way, if that falls at the end of a hold
    perishable: bool = False  # the broker is to drop it at the deadline
    maybe_sent: bool = False  # an earlier write may have reached a queue
    refusals: int = 0
    first_refused: float = 0.0
    join: Join | None = None  # once it has been written by itself, None

    def set_expiration(self, now: float) -> None:
        if self.deadline < math.inf:
            self.message.expiration = max(1, round((self.deadline - now) * 1000))


def company(
    waiting: Iterable[Outgoing], queue: str, most: int, room: int, now: float
) -> list[Outgoing]:
    """Those that can be joined for that queue. None that has been written before is."""
    parts: list[Outgoing] = []
    for each in waiting:
        join, size = each.join, len(each.message.body)
        if join and join.queue == queue and now < join.until and size <= LARGEST_PART:
            if each.maybe_sent or each.refusals:
                continue
            if len(parts) >= most or (room := room - size) < 0:
                break
            parts.append(each)
    return parts


def worth_retrying(
    outcome: Outcome, destination: Destination, *, waited: float, settling: bool, maybe_sent: bool
) -> bool:
    if outcome is Outcome.UNKNOWN:  # as if its confirm had been lost
        return True
    patience = (
        destination.retry_rejected if outcome is Outcome.REJECTED else destination.retry_returned
    )
    if patience is None:
        return False
    # Giving up on one that may have been sent could only be reported as an unknown outcome.
    return settling or (patience > 0 and (maybe_sent or waited < patience))


def not_accepted(outcome: Outcome, message: Message) -> MoorlineError:
    if outcome is Outcome.UNKNOWN:
        return OutcomeUnknown(f"the broker settled {_label(message)} without saying how")
    if outcome is Outcome.REJECTED:
        return Rejected(
            f"the broker rejected {_label(message)}: a queue that it goes to is full or has "
            "lost its majority"
        )
    where = f" on exchange {message.exchange!r}" if message.exchange else ""
    return Undeliverable(
        f"no queue takes {_label(message)}{where}. Check the names, and that its service has run "
        "against this broker, or that its queue exists"
    )


def refused(fault: Refused, message: Message) -> MoorlineError:
    text = f"cannot send {_label(message)}: {fault}"
    if isinstance(fault, Oversized):
        return TooLarge(text)
    return InvalidMessage(text) if isinstance(fault, Unencodable) else ConfigError(text)


def timed_out(message: Message, written: bool, why: str) -> MoorlineError:
    if written:
        return OutcomeUnknownTimeout(f"{_label(message)} was written but not confirmed: {why}")
    return NotSentTimeout(f"{_label(message)} was not sent in time: {why}")


def stopped(message: Message, written: bool, why: str) -> MoorlineError:
    text = f"the broker has stopped the flow of {_label(message)}: {why}"
    return OutcomeUnknown(text) if written else Rejected(text)


def unconfirmed(message: Message) -> OutcomeUnknown:
    return OutcomeUnknown(
        f"the confirm of {_label(message)} was lost, and it is not sent again because an "
        "oslo.messaging server might run it twice"
    )


def as_outcome_unknown(error: MoorlineError) -> MoorlineError:
    """A failure to send again says nothing about the write before it."""
    if not isinstance(error, NotSent):
        return error
    doubt = OutcomeUnknown(f"an earlier attempt may have reached the broker; then: {error}")
    doubt.__cause__ = error
    return doubt


def cause_of(error: MoorlineError) -> MoorlineError:
    """Undo ``as_outcome_unknown``."""
    return error.__cause__ if isinstance(error.__cause__, NotSent) else error


def _label(message: Message) -> str:
    return f"the message for {message.routing_key or message.exchange!r}"
