"""Runs a service's methods."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable
from dataclasses import replace
from functools import partial

from moorline._broker.queue_spec import QueueSpec
from moorline._core import header
from moorline._errors import RemoteError
from moorline._handling.context import Context
from moorline._handling.handoff import Handoff
from moorline._handling.isolation import REFUSAL
from moorline._handling.once import InboxProtocol, NotRun, Work
from moorline._handling.quarantine import Quarantine
from moorline._handling.scheduler import Scheduler
from moorline._handling.service import Service
from moorline._handling.worker_context import WorkerContext
from moorline._rpc import dispatch, wire
from moorline._rpc.admission import inbox_can_tell, is_repeated, sent_at
from moorline._rpc.format import RpcFormat
from moorline._rpc.receiver import RequestJob, RequestQueue, RequestReceiver
from moorline._transport.interface import Feature

log = logging.getLogger("moorline")

_WAIT_IN_SLOT = 0.1

_ABANDONED = "a worker died, or lost the inbox, while it held this request, and may have run it"


class RpcServer(RequestReceiver):
    def __init__(self, service: Service, worker: WorkerContext, rpc_format: RpcFormat) -> None:
        dispatch.check_results(service)
        super().__init__(worker.session, worker.acknowledger, rpc_format)
        self.scheduler: Scheduler[RequestJob] = Scheduler(
            service.name, service.limits.concurrency, self._start, lambda job: job.method.name
        )
        self._service = service
        self._worker = worker

    def guarded(self, source: QueueSpec) -> QueueSpec:
        """A queue of requests, on a broker that lets this worker keep its promise about them."""
        methods = (each for group in self._service.methods.values() for each in group)
        if self._worker.inbox is not None or all(each.idempotent for each in methods):
            return source
        needs = {Feature.MARKS: "So serve with an inbox, or make every method idempotent"}
        return replace(source, topology=replace(source.topology, needs=needs))

    def add_queue(self, source: QueueSpec, quarantine: Quarantine | None) -> RequestQueue:
        request_queue, worker = super().add_queue(source, quarantine), self._worker
        if source.queue == self._service.name and not self._rpc_format.stock_peers:
            request_queue.handoff = Handoff(
                worker.session, worker.acknowledger, worker.presence, source.queue
            )
        return request_queue

    def drop_lost(self) -> None:
        """Keep, within a bound, what the broker has taken back and no other worker may run."""
        room = 2 * self._service.limits.prefetch
        for job in self.scheduler.take_waiting(lambda job: not job.delivery.live):
            if not job.method.idempotent and (room := room - 1) >= 0:
                self.scheduler.submit(job)
            else:
                self.skip(job)

    def hand_back_all(self) -> None:
        for job in self.scheduler.take_waiting():
            if job.method.idempotent and job.repeated:  # it stays in quarantine, if it is there
                self.close(job)
                job.delivery.receiver.requeue(job.delivery.tag)
            else:
                self.hand_back(job)

    def hand_back(self, job: RequestJob) -> None:
        """Give an unstarted request to other workers. Requeued, it would look as if run."""
        self.close(job)
        resend = job.method.idempotent or not self._rpc_format.stock_peers
        if job.request_queue.source.private or job.deadline <= self._session.loop.time():
            self._acknowledger.ack(job.delivery)
        elif self._rpc_format.stock_peers and not job.delivery.live:
            pass  # one of them has it by now
        elif resend or self.begin(job):
            # Otherwise this worker knows that it has not run, and passes on the right to run it.
            may_have_run = job.method.idempotent or self._worker.inbox is not None
            mark = {header.RESENT: (may_have_run and is_repeated(job.delivery)) or None}
            queue = job.request_queue.source.queue
            self._acknowledger.put_back(job, queue, mark, job.deadline, resend=resend)

    def _prepare(self, job: RequestJob) -> bool:
        job.method = dispatch.find(self._service, job.request)
        return job.method.idempotent

    def _submit(self, job: RequestJob) -> None:
        if job.suspect or self._bind(job):
            self.scheduler.submit(job)

    def _bind(self, job: RequestJob) -> bool:
        try:
            job.arguments = dispatch.bind(job.method, job.request)
        except RemoteError as refusal:
            self.close(job)
            self._decline(job, refusal)
            return False
        return True

    def _can_vouch(self, job: RequestJob) -> bool:
        inbox = self._worker.inbox
        if inbox is None or job.id is None or job.request_queue.source.private:
            return super()._can_vouch(job)
        return inbox_can_tell(job.delivery.message)

    def _start(self, job: RequestJob) -> Awaitable[None]:
        if job.suspect or self._replier.is_full or self._worker.isolation.suspects:
            return self._run_around_suspects(job)
        return self._run(job)

    async def _run_around_suspects(self, job: RequestJob) -> None:
        isolation = self._worker.isolation
        await self._replier.wait_room()
        if job.suspect:
            if not await isolation.run(
                self._session, job.delivery, partial(self._run_suspect, job)
            ):
                self.fail(job, wire.outcome_unknown(REFUSAL))
            return
        try:
            if self._can_wait(job):  # but not for long in a slot, which a new call may need
                async with asyncio.timeout(_WAIT_IN_SLOT):
                    await isolation.wait()
        except TimeoutError:
            self.hand_back(job)
        else:
            await self._run(job)

    def _can_wait(self, job: RequestJob) -> bool:
        """A suspect may be waiting for a new call. Among stock servers, handing back can lose."""
        if job.request_queue.source.private or (
            self._rpc_format.stock_peers and not job.method.idempotent
        ):
            return False
        return job.request.call_id is None or (job.repeated and job.method.idempotent)

    async def _run_suspect(self, job: RequestJob) -> None:
        if self._bind(job):  # only now, since a type's validator can kill a worker too
            await self._run(job)

    async def _run(self, job: RequestJob) -> None:
        if self._session.loop.time() >= job.deadline:
            self.expire(job)
            return
        if self._rpc_format.stock_peers and not job.method.idempotent:
            await self._acknowledger.wait_released()
            if not self.begin(job):
                return
        signature, inbox = job.method.signature, self._worker.inbox
        if signature.context_parameter is not None:
            job.arguments[signature.context_parameter] = self._context(job)
        try:
            if inbox is None:
                call = partial(signature.function, **job.arguments)
                result, error = await self._worker.runner.run(signature, call)
                self.finish(job, self._conclude(job, result, error))
            else:
                await self._run_once(job, inbox)
        except BaseException:
            self.close(job)
            raise

    async def _run_once(self, job: RequestJob, inbox: InboxProtocol) -> None:
        now, shared = (
            self._session.loop.time,
            job.id is not None and not job.request_queue.source.private,
        )
        outcome = await inbox.once(
            Work(
                repr((job.request_queue.source.queue, job.id)) if shared else None,
                job.method.signature,
                job.arguments,
                job.method.idempotent,
                partial(self._conclude, job),
                lambda: now() < job.deadline and (job.begun or job.delivery.live),
                job.deadline - now() if job.deadline < math.inf else None,
                sent_at(job.delivery.message) if shared else None,
                is_repeated(job.delivery),
            )
        )
        if isinstance(outcome, bytes):
            self.finish(job, outcome)
        elif outcome is NotRun.ABANDONED:
            self._counters.unvouched += 1
            self.fail(job, wire.outcome_unknown(_ABANDONED))
        elif outcome is NotRun.FORGOTTEN:
            self.close(job)
            self._refuse(job)
        elif now() >= job.deadline:
            self.expire(job)
        else:  # its copy is with another worker, or on its way here
            self.close(job)

    def _conclude(self, job: RequestJob, result: object, error: BaseException | None) -> bytes:
        """The reply. That of a cast is empty, or a failure that is kept for its dead letter."""
        call_id = job.request.call_id
        if error is not None:
            name = job.method.signature.name
            log.warning("%s failed on request %r", name, job.request.id, exc_info=error)
            return wire.failure_body(call_id or "", dispatch.remote(error))
        if call_id is None:
            return b""
        return dispatch.reply_with(
            job.method, call_id, result, self._session.tuning.max_message_size
        )

    def _context(self, job: RequestJob) -> Context:
        left = job.deadline - self._session.loop.time()
        return Context(
            id=job.request.id,
            name=job.method.name,
            bus=self._worker.bus,
            headers=header.users(job.delivery.message.headers),
            request_context=wire.context_of(job.request.fields),
            redelivered=job.method.idempotent and job.repeated,
            deadline=time.monotonic() + left if left < math.inf else None,
        )
