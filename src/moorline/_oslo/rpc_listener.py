"""Requests for an oslo.messaging server."""

import logging
from functools import partial
from typing import Any

import oslo_messaging
from oslo_messaging._drivers import base, common
from oslo_serialization import jsonutils

from moorline._broker.session import Session
from moorline._oslo.format import FleetLayout
from moorline._oslo.listeners import Listener, split
from moorline._rpc import dispatch, wire
from moorline._rpc.receiver import Reception, RequestJob
from moorline._threads import hub

log = logging.getLogger("moorline")


class RpcListener(Listener):
    def __init__(self, session: Session, layout: FleetLayout, target: Any, prefetch: int) -> None:
        super().__init__(session, target.topic, prefetch)
        self.reception = _Reception(session, self, layout)
        for source in (
            layout.requests(target.topic, None, target.exchange),
            layout.requests(target.topic, target.server, target.exchange),
            layout.broadcasts(target.topic),
        ):
            inlet = self.reception.open_inlet(source, None)
            subscription = self._consume(source, partial(self.reception.deliver, inlet))
            subscription.lull = partial(self.reception.lull, subscription)

    async def _close(self) -> None:
        await self.reception.stop()
        await super()._close()


class _Reception(Reception):
    def __init__(self, session: Session, listener: RpcListener, layout: FleetLayout) -> None:
        super().__init__(session, listener.settler, layout)
        self._listener = listener

    async def start(self, job: RequestJob) -> str | None:
        """Why it must not run, if so."""
        await self._replier.wait_room()
        await self._settler.wait_released()
        if self._session.loop.time() >= job.deadline:
            self.expire(job)
            return "its caller has stopped waiting"
        return None if self.begin(job) else "the broker has taken it back, to deliver it again"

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
        if why := hub.portal().run(partial(self._listener.reception.start, self._job)):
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
        self._listener.post(self._listener.reception.finish, self._job, body)

    def heartbeat(self) -> None:
        """The reception sends those. Raising ends the thread that calls this."""
        if self._replied:
            raise oslo_messaging.MessagingException("the call has ended")
