"""Admits each request once, and answers it. Subclasses say how it is run.

A request is *open* from its arrival until its outcome is known, and in the cache after that. A
copy of either kind never runs: it waits on the open one, or is given the remembered reply.
"""

import logging
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from moorline import _json
from moorline._broker.consumer import Consumer
from moorline._broker.deadlines import Deadlines
from moorline._broker.queue_spec import QueueSpec
from moorline._broker.session import Session
from moorline._codecs.compression import expanded
from moorline._codecs.limits import check_readable
from moorline._core import failures, header
from moorline._errors import InvalidArguments, RemoteError
from moorline._handling.acknowledger import Acknowledger
from moorline._handling.dedup import DedupCache
from moorline._handling.delayer import Delayer
from moorline._handling.handoff import Handoff
from moorline._handling.invocation import Invocation
from moorline._handling.methods import Method
from moorline._handling.quarantine import SUSPECT, SUSPECT_CALL, Quarantine, returns_in_quarantine
from moorline._handling.retry import Again
from moorline._handling.scheduler import Job
from moorline._rpc import filler, wire
from moorline._rpc.admission import Verdict, is_repeated, verdict
from moorline._rpc.clocks import CallerClocks
from moorline._rpc.format import RpcFormat
from moorline._rpc.replier import Replier
from moorline._rpc.resend import PROGRESS_INTERVAL, next_report
from moorline._transport.interface import FILLER, Delivery

log = logging.getLogger("moorline")

_UNVOUCHED = "it was re-sent or redelivered, and another worker may have run it already"
_REPLY_SLACK = 1.0


@dataclass(slots=True)
class RequestQueue:
    """A queue of requests, with this worker's memory of it."""

    source: QueueSpec
    quarantine: Quarantine | None = None
    handoff: Handoff | None = None  # if workers with other code may read it too
    delayer: Delayer | None = None  # if casts may be retried
    dedup: DedupCache = field(default_factory=DedupCache)
    unstarted: DedupCache = field(default_factory=DedupCache)  # that the broker took back from us
    open: dict[str, "RequestJob"] = field(default_factory=dict)

    def name_for(self, delivery: Delivery) -> str:
        return delivery.receiver.address if self.source.pooled else self.source.queue


class RequestJob(Invocation):
    __slots__ = (
        *("again", "awaited_until", "begun", "deadline", "id", "method", "queue"),
        *("repeated", "request"),
    )

    method: Method

    def __init__(self, delivery: Delivery, queue: RequestQueue, request: wire.Request) -> None:
        super().__init__(delivery)
        self.queue = queue
        self.request = request
        self.id = request.id
        # A replayed dead letter is meant to run, so it is not a copy of the request that failed.
        headers = delivery.message.headers
        if headers and self.id is not None and (replay := headers.get(header.REPLAY)):
            self.id = f"{self.id} {replay}"
        self.deadline = math.inf
        self.awaited_until = math.inf  # at the latest, however wrong a clock is
        self.repeated = is_repeated(delivery)
        self.again: tuple[Again, str] | None = None  # and why
        self.begun = False  # acknowledged before running, where other servers would run a copy

    @property
    def message_id(self) -> str | None:
        return self.request.id

    def __str__(self) -> str:
        kind = "call" if self.request.call_id else "cast"
        return f"{kind} {self.request.id!r:.100} of {self.request.method!r:.300}"


class RequestReceiver(ABC):
    def __init__(self, session: Session, acknowledger: Acknowledger, rpc_format: RpcFormat) -> None:
        self._session = session
        self._counters = session.counters
        self._acknowledger = acknowledger
        self._rpc_format = rpc_format
        self._replier = Replier(session, acknowledger, rpc_format)
        self._filler = b""
        self._clocks = CallerClocks(session, rpc_format, self._replier)
        self._queues: list[RequestQueue] = []
        self._reports: Deadlines[RequestJob] = Deadlines(self._report_progress)

    @abstractmethod
    def _prepare(self, job: RequestJob) -> bool:
        """Whether it is idempotent. Raises ``RemoteError`` if there is no such method."""

    @abstractmethod
    def _submit(self, job: RequestJob) -> None:
        """Run it in due course, and then call ``finish``."""

    def add_queue(self, source: QueueSpec, quarantine: Quarantine | None) -> RequestQueue:
        self._queues.append(queue := RequestQueue(source, quarantine))
        if quarantine is not None:
            quarantine.deliver_to[source.queue] = partial(self.deliver, queue, quarantined=True)
        return queue

    def deliver(self, queue: RequestQueue, delivery: Delivery, quarantined: bool = False) -> None:
        if delivery.message.type == FILLER and not delivery.message.header(header.COPY):
            if priority := filler.priority_in(delivery.message):
                self._session.consuming.liveness.note_silence(priority)
            self._acknowledger.ack(delivery)
            return
        try:
            job = RequestJob(delivery, queue, wire.parse_request(self._unwrap(delivery)))
        except _json.Malformed as error:
            self._malformed(queue, delivery, error)
            return
        if self._is_copy(job) or self._is_late(job, quarantined):
            return
        try:
            idempotent = self._prepare(job)
        except RemoteError as refusal:
            self._decline(job, refusal)
            return
        if self._rpc_format.stock_peers and not self._filler:
            self._filler = filler.quiet_request(job.request)
        if job.repeated or quarantined:
            self._admit_repeated(job, idempotent, quarantined)
        else:
            self._admit(job)

    def _admit_repeated(self, job: RequestJob, idempotent: bool, quarantined: bool) -> None:
        delivery, queue = job.delivery, job.queue
        returns = returns_in_quarantine(delivery, quarantined)
        suspect_after = SUSPECT_CALL if job.request.call_id else SUSPECT
        decision = verdict(
            idempotent=idempotent,
            repeated=job.repeated,
            vouched=self._can_vouch(job),
            suspect=returns is None and delivery.redeliveries >= suspect_after,
        )
        if decision is Verdict.REFUSE:
            self._unvouched(job)
        elif decision is Verdict.QUARANTINE and queue.quarantine is not None:
            self._note(job, quarantined=True)
            queue.quarantine.admit(job, queue.source.queue)
        else:
            job.suspect = delivery.redeliveries > suspect_after if returns is None else returns > 0
            if job.suspect:
                self._note(job, quarantined=True)
            self._admit(job)

    def _unvouched(self, job: RequestJob) -> None:
        """For a repeated request that must not run twice."""
        self._refuse(job)

    async def stop(self) -> None:
        await self._clocks.close()

    def begin(self, job: RequestJob) -> bool:
        """Acknowledge before running, since an oslo.messaging server runs a redelivered request."""
        if not job.delivery.live:
            self.skip(job)
            return False
        job.begun = True
        self._acknowledger.ack(job.delivery)
        return True

    def skip(self, job: RequestJob) -> None:
        self.close(job)
        if job.id is not None and self._rpc_format.stock_peers:
            job.queue.unstarted.record(job.id, b"")

    async def fill(self, consumer: Consumer) -> None:
        source, stock_peers = consumer.source, self._rpc_format.stock_peers
        if source.is_quorum and not source.private and (self._filler or not stock_peers):
            await filler.fill(self._session, consumer, self._filler)

    def fail(self, job: RequestJob, error: RemoteError) -> None:
        self.finish(job, wire.failure_body(job.request.call_id or "", error))

    def finish(self, job: RequestJob, reply: bytes) -> None:
        is_cast = job.request.call_id is None
        if reply and is_cast and (error := wire.parse_reply(wire.unwrap(reply)).failure):
            traceback = error.traceback if isinstance(error, RemoteError) else ""
            self._dead_letter(job, str(error), traceback)
        else:
            self._remember(job, reply)
            self._answer(job, reply)

    def expire(self, job: RequestJob) -> None:
        self.close(job)
        self._counters.expired += 1
        self._acknowledger.ack(job.delivery)

    def close(self, job: RequestJob) -> None:
        if job.id is not None:
            job.queue.open.pop(job.id, None)
        self._reports.remove(job)

    def _unwrap(self, delivery: Delivery) -> dict[str, Any]:
        check_readable(delivery, max_size := self._session.tuning.max_message_size)
        return self._rpc_format.unwrap(expanded(delivery.message, max_size))

    def _is_copy(self, job: RequestJob) -> bool:
        if job.id is None:
            return False
        if (original := job.queue.open.get(job.id)) is not None:
            original.request.reply_queue = job.request.reply_queue  # the caller may have moved
            if original.delivery.live or original.begun:
                self._acknowledger.ack(job.delivery)
            else:
                original.delivery = job.delivery
        elif (reply := job.queue.dedup.get(job.id)) is not None:
            self._answer(job, reply)
        else:
            return False
        self._counters.duplicates += 1
        return True

    def _can_vouch(self, job: RequestJob) -> bool:
        if job.id is None:
            return False
        if job.queue.source.private:
            return job.queue.dedup.would_know(job.delivery.message.timestamp)
        return job.delivery.redeliveries == 1 and job.queue.unstarted.get(job.id) is not None

    def _is_late(self, job: RequestJob, quarantined: bool) -> bool:
        if (reply_to := job.request.reply_queue) is None:
            return False
        message, now = job.delivery.message, self._session.loop.time()
        left = self._clocks.time_left(message, reply_to)
        if left > 0:
            job.deadline = now + left
            job.awaited_until = now + (message.expiration / 1000 if message.expiration else left)
            return False
        again = partial(self.deliver, job.queue, job.delivery, quarantined)
        if not self._clocks.check(message, reply_to, again):
            self.expire(job)
        return True

    def _decline(self, job: RequestJob, refusal: RemoteError) -> None:
        """Other workers may have newer code."""
        is_call = job.request.call_id is not None
        if job.queue.handoff is None:
            self.fail(job, refusal)
        else:
            refuse = partial(self.fail, job, refusal)
            job.queue.handoff.decline(job, refuse, job.deadline if is_call else None)

    def _admit(self, job: RequestJob) -> None:
        if job.id is not None:
            job.queue.open[job.id] = job
        if job.request.monitor is not None:
            self._report_progress(job)
        elif job.request.call_id:
            self._reports.set(job, next_report(self._session.loop.time() + PROGRESS_INTERVAL))
        self._submit(job)

    def _report_progress(self, job: RequestJob) -> None:
        """So that the caller neither re-sends a call that is held here, nor gives up on it."""
        request, now = job.request, self._session.loop.time()
        if now >= job.awaited_until or self._session.closed:
            self._reports.remove(job)
            return
        ours = job.delivery.message.header(header.DEADLINE) or not self._rpc_format.stock_peers
        if self._session.can_publish or not ours:  # theirs are few
            self._note(job)
        due = next_report(now) if ours else math.inf
        self._reports.set(job, min(due, now + max(0.1, (request.monitor or math.inf) / 3)))

    def _dead_letter(self, job: RequestJob, reason: str, traceback: str = "") -> None:
        """It stays open until it is a dead letter, or a copy would be acknowledged as finished."""
        if job.id is not None:
            job.queue.open[job.id] = job
        self._acknowledger.dead_letter(
            job,
            job.queue.name_for(job.delivery),
            reason,
            traceback,
            lambda moved: self._remember(job, b"" if moved else None),
        )

    def _remember(self, job: RequestJob, reply: bytes | None) -> None:
        self.close(job)
        if job.id is not None:
            job.queue.dedup.record(job.id, reply, job.delivery.message.timestamp)

    def _answer(self, job: RequestJob, reply: bytes) -> None:
        request = job.request
        if reply and request.call_id and request.reply_queue:
            self._replier.reply(
                job, request.call_id, request.reply_queue, reply, job.awaited_until + _REPLY_SLACK
            )
        else:
            self._acknowledger.ack(job.delivery)

    def _refuse(self, job: RequestJob) -> None:
        silent = job.delivery.message.header(header.COPY) == "silence"
        if silent and not self._session.consuming.liveness.is_recovering:
            self._acknowledger.ack(job.delivery)  # a stock server runs a long call in silence too
            return
        self._counters.unvouched += 1
        if job.request.call_id is None:
            self._dead_letter(job, f"not run here: {_UNVOUCHED}")
            return
        if self._rpc_format.stock_peers:  # whose callers are not told why
            log.warning(
                "not running %s from queue %r: %s", str(job), job.queue.source.queue, _UNVOUCHED
            )
        # The first worker's reply may still come, so the caller gives it a while.
        self._note(job, f"one worker did not run it, as {_UNVOUCHED}")
        self._acknowledger.ack(job.delivery)

    def _malformed(self, queue: RequestQueue, delivery: Delivery, error: _json.Malformed) -> None:
        reason = failures.clip(f"malformed: {error}")
        call_id, reply_to = wire.return_address(delivery.message, lambda _: self._unwrap(delivery))
        if call_id and reply_to:
            body = wire.failure_body(call_id, wire.refusal(InvalidArguments, reason))
            self._replier.reply(Job(delivery), call_id, reply_to, body)
        else:
            self._acknowledger.dead_letter(Job(delivery), queue.name_for(delivery), reason)

    def _note(self, job: RequestJob, note: str | None = None, *, quarantined: bool = False) -> None:
        request = job.request
        # Only our own callers set this header. oslo.messaging's would crash on a note.
        ours = job.delivery.message.header(header.DEADLINE)
        if request.call_id and request.reply_queue and (ours or (request.monitor and not note)):
            body = wire.progress_body(request.call_id, note, quarantined)
            self._replier.notify(request.reply_queue, body)
