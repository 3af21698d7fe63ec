"""Runs a service's methods."""

import asyncio
import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from moorline._broker import hooks
from moorline._broker.queue_spec import QueueSpec
from moorline._core import failures, header
from moorline._errors import RemoteError
from moorline._handling.acknowledger import attempt_of
from moorline._handling.consumer_group import ConsumerGroup
from moorline._handling.context import Context
from moorline._handling.delayer import Delayer
from moorline._handling.handoff import Handoff
from moorline._handling.isolation import REFUSAL
from moorline._handling.once import ClaimSpec, NotRun
from moorline._handling.pipeline import Outcome, Pipeline, WorkerContext
from moorline._handling.quarantine import Quarantine
from moorline._handling.retry import GiveUp, Retry, RetryLater
from moorline._handling.self_calls import LocalReceiver
from moorline._handling.service import Service
from moorline._rpc import dispatch, wire
from moorline._rpc.admission import Claim, inbox_can_tell, is_repeated, sent_at
from moorline._rpc.format import RpcFormat
from moorline._rpc.inviter import Inviter
from moorline._rpc.receiver import RequestJob, RequestQueue, RequestReceiver
from moorline._transport.interface import Delivery, Feature

if TYPE_CHECKING:
    from moorline._rpc.claims import Claims

log = logging.getLogger("moorline")

_WAIT_IN_SLOT = 0.1
_ONCE = Retry(attempts=1)

_ABANDONED = "a worker died, or lost the inbox, while it held this request, and may have run it"


class RpcServer(Pipeline[RequestJob], RequestReceiver):
    serves_calls = True

    def __init__(self, service: Service, worker: WorkerContext, rpc_format: RpcFormat) -> None:
        dispatch.check_results(service)
        self._service = service
        self._methods = [each for group in service.methods.values() for each in group]
        handlers = {each.signature: each.name for each in self._methods}
        Pipeline.__init__(self, worker, service.name, service.limits.concurrency, handlers)
        RequestReceiver.__init__(self, worker.session, worker.acknowledger, rpc_format)
        self._claims: Claims[RequestJob] | None = None
        self._inviter: Inviter | None = None
        self._stopping = False

    def consume(self, group: ConsumerGroup, quarantines: Mapping[str | None, Quarantine]) -> None:
        """``quarantines`` has one for the service's queue, and one for a ``server`` name's."""
        name, reruns = self._service.name, self._service.has_idempotent_methods
        for server, quarantine in quarantines.items():
            source = self._guarded(self._rpc_format.requests(name, server))
            self._consume(group, source, quarantine if reruns else None)
        self._consume(group, self._rpc_format.broadcasts(name), None)

    async def stop_asking(self) -> None:
        """About its callers' clocks."""
        await RequestReceiver.stop(self)

    async def stop(self) -> None:
        if self._inviter is not None:
            self._inviter.close()
        if self._claims is not None:
            await self._claims.stop()
        await asyncio.gather(*(each.delayer.stop() for each in self._queues if each.delayer))

    def deadline_of(self, job: RequestJob) -> float:
        return min(job.deadline, job.limit)

    def drop_lost(self) -> None:
        """Keep, within a bound, what the broker has taken back and no other worker may run."""
        room = 2 * self._service.limits.prefetch_for(reads_ahead=True)
        for job in self.scheduler.take_waiting(lambda job: not job.delivery.live):
            is_brief = self._inviter is not None and self._inviter.is_joined(job)
            if not job.method.idempotent and (is_brief or (room := room - 1) >= 0):
                self.scheduler.submit(job)
            else:
                self.skip(job)

    def hand_back_all(self) -> None:
        self._stopping = True
        if self._claims is not None:
            self._claims.give_up_waiting()
        for job in self.scheduler.take_waiting():
            if job.method.idempotent and job.repeated:  # it stays in quarantine, if it is there
                self.close(job)
                job.delivery.receiver.requeue(job.delivery.tag)
            else:
                self.hand_back(job)

    def hand_back(self, job: RequestJob) -> None:
        """Give an unstarted request to other workers. Requeued, it would look as if run."""
        self.close(job)
        resend = not self._acks_first(job)
        if job.queue.source.private or job.deadline <= self._session.loop.time():
            self._acknowledger.ack(job.delivery)
        elif self._rpc_format.stock_peers and not job.delivery.live:
            pass  # one of them has it by now
        elif resend or self.begin(job):
            # Otherwise this worker knows that it has not run, and passes on the right to run it.
            may_have_run = job.method.idempotent or self._worker.inbox is not None
            mark = {header.RESENT: (may_have_run and is_repeated(job.delivery)) or None}
            queue = job.queue.source.queue
            self._acknowledger.put_back(job, queue, mark, job.deadline, resend=resend)

    def _consume(
        self, group: ConsumerGroup, source: QueueSpec, quarantine: Quarantine | None
    ) -> None:
        queue, limits = self.add_queue(source, quarantine), self._service.limits
        stock_peers, presence = self._rpc_format.stock_peers, self._worker.presence
        if source.queue == self._service.name and not stock_peers:
            queue.handoff = Handoff(self._session, self._acknowledger, presence, source.queue)
        if not source.private:
            self._worker.self_calls.deliver_to[source.queue] = partial(self._deliver_own, queue)
            if not stock_peers:
                queue.delayer = Delayer(self._session, self._acknowledger, *[source.queue] * 2)
        # Among stock servers a request is acknowledged as it starts, so some always wait.
        prefetch = limits.prefetch_for(reads_ahead=stock_peers or source.private)
        deliver, timeout = partial(self.deliver, queue), limits.consumer_timeout
        group.add(source, deliver, prefetch, timeout, self.fill)
        if queue.handoff is not None and self._service.takes_joined_calls:
            joined = self._rpc_format.joined(self._service.name)
            consumer = group.add_joined(joined, source, deliver, prefetch, timeout, self.fill)
            self._inviter = Inviter(self._session, consumer, self.scheduler, self.hand_back)
            self._replier.invite, self._schedule = self._inviter.size_after, self._inviter.schedule

    def _guarded(self, source: QueueSpec) -> QueueSpec:
        """A queue of requests, on a broker that lets this worker keep its promise about them."""
        if self._worker.inbox is not None or all(each.idempotent for each in self._methods):
            return source
        needs = {Feature.MARKS: "So serve with an inbox, or make every method idempotent"}
        return replace(source, topology=replace(source.topology, needs=needs))

    def _prepare(self, job: RequestJob) -> bool:
        job.method = dispatch.find(self._service, job.request)
        job.handler = job.method.signature
        return job.method.idempotent

    def _bind(self, job: RequestJob) -> bool:
        try:
            job.arguments = dispatch.bind(job.method, job.request)
        except RemoteError as refusal:
            self.close(job)
            self._decline(job, refusal)
            return False
        return True

    def _submit(self, job: RequestJob) -> None:
        if not isinstance(job.delivery.receiver, LocalReceiver):
            Pipeline._submit(self, job)
        elif self._bind(job):
            self.scheduler.start_now(job)

    def _shorten(self, job: RequestJob, seconds: float) -> None:
        super()._shorten(job, seconds)
        job.deadline -= seconds

    def _deliver_own(self, queue: RequestQueue, delivery: Delivery) -> None:
        if hooks.tracer is not None:
            hooks.tracer.received(delivery, queue.source, None)
        self.deliver(queue, delivery)

    def _must_outlast(self, job: RequestJob) -> bool:
        """The retry of a cast would wait in another slot for its claim."""
        return job.request.call_id is None and self._worker.inbox is not None

    def _can_vouch(self, job: RequestJob) -> bool:
        inbox = self._worker.inbox
        if inbox is None or job.id is None or job.queue.source.private:
            return super()._can_vouch(job)
        return inbox_can_tell(job.delivery.message)

    def _unvouched(self, job: RequestJob) -> None:
        ticket = header.text(job.delivery.message.headers, header.TICKET)
        # A replayed dead letter may have run without a claim.
        if ticket is None or job.id is None or job.id != job.request.id:
            self._refuse(job)
            return
        if self._claims is None:
            from moorline._rpc.claims import Claims  # only for those who use it

            self._claims = Claims(
                self._session, self._acknowledger, self._service.name, self._claimed
            )
        job.queue.open[job.id] = job
        self._claims.claim(job, ticket)

    def _claimed(self, job: RequestJob, claim: Claim) -> None:
        self.close(job)
        if claim is Claim.LOST:
            self._refuse(job)
        elif claim is Claim.UNMADE:
            job.delivery.receiver.requeue(job.delivery.tag)
        elif self._stopping:
            self.hand_back(job)
        else:
            self._admit(job)

    def _is_held_up(self) -> bool:
        acks_first = self._rpc_format.stock_peers
        return self._replier.is_full or (acks_first and self._acknowledger.is_withholding)

    async def _wait(self, job: RequestJob) -> bool:
        await self._replier.wait_room()
        if not job.suspect and self._can_wait(job):
            try:  # not for long in a slot, which a new call may need
                async with asyncio.timeout(_WAIT_IN_SLOT):
                    await self._worker.isolation.wait()
            except TimeoutError:
                self.hand_back(job)
                return False
        if self._acks_first(job):
            await self._acknowledger.wait_released()
        return True

    def _acks_first(self, job: RequestJob) -> bool:
        return self._rpc_format.stock_peers and not job.method.idempotent

    def _can_wait(self, job: RequestJob) -> bool:
        """A suspect may be waiting for a new call. Among stock servers, handing back can lose."""
        if job.queue.source.private or self._acks_first(job):
            return False
        return job.request.call_id is None or (job.repeated and job.method.idempotent)

    def _begin(self, job: RequestJob) -> bool:
        if self._session.loop.time() >= job.deadline:
            self.expire(job)
            return False
        return not self._acks_first(job) or self.begin(job)

    def _claim_spec(self, job: RequestJob) -> ClaimSpec:
        now, source = self._session.loop.time, job.queue.source
        shared = job.id is not None and not source.private
        return ClaimSpec(
            repr((source.queue, job.id)) if shared else None,
            job.method.idempotent,
            lambda: now() < job.deadline and (job.begun or job.delivery.live),
            job.deadline - now() if job.deadline < math.inf else None,
            sent_at(job.delivery.message) if shared else None,
            is_repeated(job.delivery),
        )

    def _interrupted(self, job: RequestJob) -> None:
        self.close(job)

    def _settle(self, job: RequestJob, outcome: Outcome) -> None:
        if isinstance(outcome, bytes):
            self.finish(job, outcome)
        elif job.again is not None and job.queue.delayer is not None:
            again, why = job.again
            self.close(job)
            job.queue.delayer.retry(
                job, again, lambda also: self._dead_letter(job, f"{why}; {also}")
            )
        elif outcome is NotRun.POISON:
            self.fail(job, wire.outcome_unknown(REFUSAL))
        elif outcome is NotRun.ABANDONED:
            self._counters.unvouched += 1
            self.fail(job, wire.outcome_unknown(_ABANDONED))
        elif outcome is NotRun.FORGOTTEN:
            self.close(job)
            self._refuse(job)
        elif self._session.loop.time() >= job.deadline:
            self.expire(job)
        else:  # its copy is with another worker, or on its way here
            self.close(job)

    def _conclude(
        self, job: RequestJob, result: object, error: BaseException | None
    ) -> bytes | None:
        """The reply. That of a cast is empty, or a failure that is kept for its dead letter."""
        call_id = job.request.call_id
        if error is not None:
            return self._conclude_failure(job, error)
        if call_id is None:
            return b""
        return dispatch.reply_with(
            job.method, call_id, result, self._session.tuning.max_message_size
        )

    def _conclude_failure(self, job: RequestJob, error: BaseException) -> bytes | None:
        method, call_id, again = job.method, job.request.call_id, None
        if call_id is None and method.idempotent and job.queue.delayer is not None:
            again = (method.retry or _ONCE).verdict(error, attempt_of(job))
        is_expected = isinstance(error, (*method.raises, GiveUp)) and not dispatch.doubt_in(error)
        if is_expected or (again and isinstance(error, RetryLater)):
            log.debug("%s raised %s", job.handler.name, type(error).__name__)
        else:
            level = logging.WARNING if again else logging.ERROR
            text = "%s failed on request %r"
            log.log(level, text, job.handler.name, job.request.id, exc_info=error)
        if again is not None:
            job.again = again, failures.summary_of(error)
            return None
        return wire.failure_body(call_id or "", dispatch.failure(method, error, bool(call_id)))

    def _context(self, job: RequestJob) -> Context:
        one_way = "broadcast" if job.queue.source.private else "cast"
        return self._worker.make_context(
            id=job.request.id,
            kind="call" if job.request.call_id else one_way,
            name=job.method.name,
            headers=header.users(job.delivery.message.headers),
            request_context=wire.context_of(job.request.fields),
            attempt=attempt_of(job),
            redelivered=job.method.idempotent and job.repeated,
            deadline=self._monotonic_deadline(job),
        )
