"""Gets replies to callers, who may be away for a while.

A request is acknowledged once its reply is confirmed, so a crash in between redelivers it. If the
reply comes back instead, the request is acknowledged all the same and the reply is offered again
on another channel: a caller that has gone holds up nobody. Nor does one whose queue the broker has
stopped the flow to. No reply is dropped for want of room: while too many wait to be confirmed, no
request starts.
"""

import logging
import math
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from moorline._broker.joining import Join
from moorline._broker.outgoing import Destination, OnStop, Outgoing, cause_of
from moorline._broker.session import Session
from moorline._core import header
from moorline._core.waiting import Condition
from moorline._errors import ConfigError, MoorlineError, NotSent, Rejected, TooLarge, Undeliverable
from moorline._handling.acknowledger import Acknowledger
from moorline._handling.scheduler import Job
from moorline._rpc import dispatch, wire
from moorline._rpc.format import RpcFormat
from moorline._transport.interface import Message

log = logging.getLogger("moorline")

_REPLIES = Destination(
    "replies", retry_returned=None, limited=False, on_stop=OnStop.GIVE_UP, vital=False
)
_SECOND_CHANCES = Destination("replies to missing callers", None, math.inf, math.inf, vital=False)
_PROGRESS_TIMEOUT = 5.0
_LARGE_REQUEST = 16 * 1024
_MAX_UNCONFIRMED, _MAX_UNCONFIRMED_BYTES = 100_000, 256 * 1024 * 1024


class Replier:
    def __init__(self, session: Session, acknowledger: Acknowledger, rpc_format: RpcFormat) -> None:
        self._rpc_format = rpc_format
        self._session = session
        self._acknowledger = acknowledger
        self.is_full = False
        #: How many calls like this one its caller may join.
        self.invite: Callable[[Job], int] = lambda _: 0
        self._unconfirmed = self._unconfirmed_bytes = 0
        self._room = Condition()

    async def wait_room(self) -> None:
        await self._room.wait_for(lambda: not self.is_full)

    def reply(
        self, job: Job, call_id: str, queue: str, body: bytes, until: float = math.inf
    ) -> None:
        """``until`` is when the caller stops waiting, if that is known."""
        message = self._rpc_format.message("", queue, body)
        deadline = until if until < math.inf else self._patience()
        self._acknowledger.begin()
        self._count(1, len(message.body))
        done = partial(self._first_try, _to_settle(job), call_id, message, until)
        outgoing = Outgoing(message, deadline, done)
        if most := header.number(job.delivery.message.headers, header.JOIN):
            outgoing.join = Join(queue, most)
            if size := self.invite(job):
                message.headers = {header.JOIN: size}  # only a fleet's replies have others
        self._submit(_REPLIES, outgoing)

    def notify(self, queue: str, body: bytes) -> None:
        """Best effort: the call goes on, or times out, with or without it."""
        message = self._rpc_format.message("", queue, body)
        deadline = self._session.loop.time() + _PROGRESS_TIMEOUT
        self._submit(_REPLIES, Outgoing(message, deadline, lambda _: None, mandatory=False))

    def _first_try(
        self, job: Job, call_id: str, message: Message, until: float, error: MoorlineError | None
    ) -> None:
        self._acknowledger.end()
        self._count(-1, -len(message.body))
        error = error and cause_of(error)
        if isinstance(error, TooLarge):
            failure = wire.failure_body(call_id, dispatch.bad_result("the method", error))
            if len(failure) < len(message.body):
                self.reply(job, call_id, message.routing_key, failure, until)
                return
        self._acknowledger.ack(job.delivery)
        if error is None:
            return
        if isinstance(error, Undeliverable | Rejected) and self._session.loop.time() < until:
            deadline, done = min(until, self._patience()), partial(self._last_try, call_id)
            self._submit(_SECOND_CHANCES, Outgoing(message, deadline, done))
        else:
            self._last_try(call_id, error)

    def _count(self, replies: int, size: int) -> None:
        self._unconfirmed += replies
        self._unconfirmed_bytes += size
        if self.is_full:
            self._room.notify()
        self.is_full = (
            self._unconfirmed >= _MAX_UNCONFIRMED
            or self._unconfirmed_bytes >= _MAX_UNCONFIRMED_BYTES
        )

    def _last_try(self, call_id: str, error: MoorlineError | None) -> None:
        if error is not None:
            self._session.counters.abandoned_replies += 1
            level = logging.ERROR if isinstance(error, ConfigError) else logging.INFO
            log.log(level, "gave up on the reply to call %r: %s", call_id, error)

    def _patience(self) -> float:
        return self._session.loop.time() + self._session.tuning.reply_retry

    def _submit(self, destination: Destination, outgoing: Outgoing) -> None:
        if self._session.closed:
            outgoing.done(NotSent("the bus was closed"))
        else:
            self._session.publisher(destination).submit(outgoing)


def _to_settle(job: Job) -> Job:
    """A large request, and all that was decoded from it, need not wait for its reply's confirm."""
    if len(job.delivery.message.body) < _LARGE_REQUEST:
        return job
    return Job(replace(job.delivery, message=Message("", "", b"")))
