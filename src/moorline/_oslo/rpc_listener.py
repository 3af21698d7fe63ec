"""Requests for an oslo.messaging server."""

import asyncio
import logging
import random
from collections.abc import Callable
from functools import partial
from typing import Any

import oslo_messaging
from oslo_messaging._drivers import base, common
from oslo_serialization import jsonutils

from moorline._broker.consumer import Consumer
from moorline._broker.queue_spec import QueueSpec
from moorline._broker.session import Session
from moorline._oslo.format import FleetRpcFormat
from moorline._oslo.listeners import Listener, split
from moorline._oslo.sole_consumer import SoleConsumer
from moorline._rpc import dispatch, wire
from moorline._rpc.receiver import RequestJob, RequestQueue, RequestReceiver
from moorline._threads import hub
from moorline._transport.interface import QueueState

log = logging.getLogger("moorline")

_FEW_SERVERS = 25
_MISSED = "fanouts on topic %r may have been missed: this server's queue for them was lost"


class RpcListener(Listener):
    def __init__(
        self, session: Session, rpc_format: FleetRpcFormat, target: Any, prefetch: int
    ) -> None:
        super().__init__(session, target.topic, prefetch)
        self.receiver = _Receiver(session, self, rpc_format)
        _, self._topic = self._consume(rpc_format.requests(target.topic, None, target.exchange))
        self.host_queue, self._host = self._consume(
            rpc_format.requests(target.topic, target.server, target.exchange)
        )
        _, fanout = self._consume(rpc_format.broadcasts(target.topic))
        self._topic.watch(self._stretch_checks)
        self.sole = SoleConsumer(session, self._host, self.host_queue.dedup)
        fanout.on_rebuilt = partial(log.warning, _MISSED, target.topic)

    async def open(self, on_cleanup: Callable[[Listener], None]) -> None:
        await super().open(on_cleanup)
        await asyncio.gather(self._topic.inspect(), self._host.inspect())

    def _stretch_checks(self, topic: QueueState) -> None:
        """To bind is to write to every node, so a large fleet's checks would wear a cluster out.

        It shrinks slowly: the count is low after a fault, which is when it matters most.
        """
        reconciler, share = self._session.reconciler, random.uniform(0.5, 1)
        reconciler.stretch = max(
            1, reconciler.stretch * 0.95, topic.consumers / _FEW_SERVERS * share
        )

    def _consume(self, source: QueueSpec) -> tuple[RequestQueue, Consumer]:
        deliver = partial(self.receiver.deliver, queue := self.receiver.add_queue(source, None))
        fill = self.receiver.fill
        return queue, self._consumers.add(source, deliver, self.prefetch_size, fill=fill)

    async def _close(self) -> None:
        await self.receiver.stop()
        await super()._close()


class _Receiver(RequestReceiver):
    def __init__(self, session: Session, listener: RpcListener, rpc_format: FleetRpcFormat) -> None:
        super().__init__(session, listener.acknowledger, rpc_format)
        self._listener = listener

    async def start(self, job: RequestJob) -> str | None:
        """Why it must not run, if so."""
        await self._replier.wait_room()
        await self._acknowledger.wait_released()
        if self._session.loop.time() >= job.deadline:
            self.expire(job)
            return "its caller has stopped waiting"
        return None if self.begin(job) else "the broker has taken it back, to deliver it again"

    def _refuse(self, job: RequestJob) -> None:
        refuse = partial(super()._refuse, job)

        def decide(vouched: bool) -> None:
            if not self._is_copy(job):  # of one that has come meanwhile
                self._admit(job) if vouched else refuse()

        if job.queue is self._listener.host_queue and job.id is not None:
            self._listener.sole.ask(job.delivery, decide)
        else:
            refuse()

    def _prepare(self, job: RequestJob) -> bool:
        return False

    def _submit(self, job: RequestJob) -> None:
        self._listener.hand_over([_Request(self._listener, job)])


class _Request(base.RpcIncomingMessage):
    def __init__(self, listener: RpcListener, job: RequestJob) -> None:
        super().__init__(*split(job.request.fields), job.request.call_id or job.request.id)
        self.client_timeout = job.request.monitor
        self._listener = listener
        self._job = job
        self._replied = False

    def acknowledge(self) -> None:
        """This comes just before the method runs, which it does not if this raises."""
        if why := hub.loop_thread().run(partial(self._listener.receiver.start, self._job)):
            raise oslo_messaging.MessagingException(f"the request was not run: {why}")

    def requeue(self) -> None:
        self._listener.post(self._job.delivery.receiver.requeue, self._job.delivery.tag)

    def reply(self, reply: Any = None, failure: Any = None) -> None:
        self._replied = True
        call_id, body = self._job.request.call_id, b""
        if call_id is not None:
            try:
                if failure is None:
                    body = wire.result_body(call_id, jsonutils.dumps(reply).encode())
                else:
                    body = wire.described_failure_body(
                        call_id, common.serialize_remote_exception(failure)
                    )
            except Exception as error:  # the stock driver would leave the caller to time out
                log.exception("cannot serialise the reply to %r", self._job.request.method)
                body = wire.failure_body(
                    call_id, dispatch.bad_result(self._job.request.method, error)
                )
        self._listener.post(self._listener.receiver.finish, self._job, body)

    def heartbeat(self) -> None:
        """The request receiver sends those. Raising ends the thread that calls this."""
        if self._replied:
            raise oslo_messaging.MessagingException("the call has ended")
