"""What a worker asks of an inbox, in terms that need no database library."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Protocol

from moorline._handling.signature import Signature


class NotRun(Enum):
    BUSY = auto()  # a living worker holds the claim
    ABANDONED = auto()  # a worker died holding the claim, and the work must not run twice
    FORGOTTEN = auto()  # a copy may have run so long ago that its record is gone
    POISON = auto()  # it has killed enough workers, running on its own
    UNWANTED = auto()  # its deadline passed, or the broker took it back, while it waited


@dataclass(frozen=True, slots=True)
class BatchSpec:
    """Work for many messages, which runs if any of them can be claimed."""

    ids: Sequence[str | None]
    #: Told before the run of each one's stored outcome, or that it is busy. None is for our own.
    claimed: Callable[[Sequence[bytes | NotRun | None]], None]


@dataclass(frozen=True, slots=True)
class ClaimSpec:
    id: str | None  # without one, it has no copies that could be recognised
    rerunnable: bool
    wanted: Callable[[], bool]
    time_left: float | None = None
    #: For work without a deadline: when it was sent, in seconds since 1970 by its sender's clock.
    sent_at: int | None = None
    repeated: bool = False  # another copy of it may have run
    batch: BatchSpec | None = None  # in place of an id
    success: bytes | None = None  # the outcome of any run that succeeds, if that is known


@dataclass(frozen=True, slots=True)
class Work:
    """What takes the inbox's transaction is given it by ``call``, within ``run``."""

    spec: ClaimSpec
    name: str  # of its handler
    transaction: Signature | None  # of what takes that, the handler or a dependency
    call: Callable[[Any], Any]
    #: Runs the handler, or a transaction that calls it, to a result or an error.
    run: Callable[[Callable[[], Any] | None], Awaitable[tuple[Any, BaseException | None]]]
    #: From the handler's result or error to what its copies are given. None lets a copy run.
    conclude: Callable[[Any, BaseException | None], bytes | None]


class InboxProtocol(Protocol):
    async def once(self, work: Work) -> bytes | NotRun | None: ...
