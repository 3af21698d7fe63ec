"""Whether a request may run. No I/O."""

from enum import Enum, auto

from moorline._core import header
from moorline._transport.interface import Delivery, Message


class Verdict(Enum):
    RUN = auto()
    QUARANTINE = auto()  # it may be what keeps killing workers
    REFUSE = auto()  # another worker may have run it


class Claim(Enum):
    """Of a delayed cast's ticket."""

    WON = auto()
    LOST = auto()  # a copy may have run
    UNMADE = auto()  # whoever is given it next may claim it


def verdict(*, idempotent: bool, repeated: bool, vouched: bool, suspect: bool) -> Verdict:
    """For a request that this worker does not remember.

    Only one copy of a request is ever neither re-sent nor redelivered, so whoever gets that copy
    may run it. A worker can vouch for a repeated one if no other worker can have seen it, or if an
    inbox will know.
    """
    if idempotent:
        return Verdict.QUARANTINE if suspect else Verdict.RUN
    return Verdict.REFUSE if repeated and not vouched else Verdict.RUN


def is_repeated(delivery: Delivery) -> bool:
    return bool(delivery.redeliveries or header.may_be_copy(delivery.message.headers))


def inbox_can_tell(message: Message) -> bool:
    """Whether an inbox can tell how long the record of an earlier copy would have been kept."""
    return bool(message.header(header.DEADLINE)) or sent_at(message) is not None


def sent_at(message: Message) -> int | None:
    """None if it has a deadline, which says more, or no timestamp in seconds."""
    stamp = None if message.header(header.DEADLINE) else message.timestamp
    return stamp if stamp is not None and 0 <= stamp < 2**32 else None
