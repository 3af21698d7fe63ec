"""A caller's side of joined calls: when it may join them, and getting them out of a dead end.

Joined calls have a queue of their own, since older workers and links could not read them. Its last
reader may leave at any time. So a caller that has waited a second moves what it finds there to the
service's ordinary queue, call by call. One that may not read the queue never joins.
"""

import asyncio
import math
from dataclasses import replace
from functools import partial

from moorline._broker import joining
from moorline._broker.joining import Join
from moorline._broker.session import Session
from moorline._core import header
from moorline._core.waiting import OPERATION_TIMEOUT
from moorline._errors import MoorlineError
from moorline._rpc.format import RpcFormat, joined_queue
from moorline._transport.interface import FILLER, Delivery, Fault, NotFound, Refused, receiving

#: A call with less time goes singly, since it might have to be moved.
SHORTEST_TIMEOUT = 5.0

_LASTS = 0.25  # an invitation
_RETRY, _RETRY_REFUSED = 5.0, 600.0  # the broker logs each refusal
_MOST_METHODS = 10_000


class Invitations:
    def __init__(self, session: Session, rpc_format: RpcFormat) -> None:
        self._session, self._rpc_format = session, rpc_format
        #: Services whose calls may be waiting in their queue, as the last look has not emptied it.
        self.stranded: set[str] = set()
        self._now = session.loop.time
        self._joins: dict[str, Join] = {}  # by method
        self._readable: set[str] = set()  # services
        self._next_look: dict[str, float] = {}  # infinite during one

    def join_for(self, service: str, method: str) -> Join:
        """It is of no use until a worker invites, which may be before the call is written."""
        if (join := self._joins.get(method)) is None:
            if len(self._joins) >= _MOST_METHODS:
                self._joins.clear()
            join = self._joins[method] = Join(joined_queue(service), 0, -math.inf)
        return join

    def answered(self, service: str, join: Join, size: int) -> None:
        """A reply without an invitation ends the last one."""
        if size and service in self._readable:
            join.size, join.until = size, self._now() + _LASTS
            return
        join.until = -math.inf
        if size:
            self.look(service)

    def turned_away(self, service: str) -> None:
        """The queue is missing or full."""
        self._readable.discard(service)
        self._next_look[service] = max(self._next_look.get(service, 0), self._now() + _RETRY)

    def look(self, service: str) -> None:
        """Move the calls that wait in its queue, whoever made them."""
        if self._now() >= self._next_look.get(service, -math.inf) and not self._session.closed:
            self._next_look[service] = math.inf
            self.stranded.add(service)
            # Calls that it left unacknowledged would look as if a worker had had them.
            self._session.finish_before_close("look at joined calls", self._look(service))

    async def _look(self, service: str) -> None:
        pause = _RETRY if service not in self._readable else 0.0
        try:
            await self._move_all(service)
            self._readable.add(service)
            self.stranded.discard(service)
            pause = 0
        except (Refused, NotFound) as fault:
            self._readable.discard(service)
            self.stranded.discard(service)
            pause = _RETRY_REFUSED if isinstance(fault, Refused) else _RETRY
        except (Fault, MoorlineError, TimeoutError):
            pass  # whoever still waits looks again
        finally:
            self._next_look[service] = self._now() + pause

    async def _move_all(self, service: str) -> None:
        """RabbitMQ disconnects one that asks a queue without a leader for a message."""
        session, queue = self._session, joined_queue(service)
        connection = await session.consuming.wait_connected(0)
        async with asyncio.timeout(OPERATION_TIMEOUT):
            state = await connection.inspect(queue)
        if not state.ready and service in self._readable:
            return
        if state.ready and state.consumers and service not in self._readable:
            raise Fault("a trial of the permission would take calls from busy workers")
        if state.is_blank or session.blocked or not session.can_publish:
            raise Fault("they could not be moved now")
        async with receiving(connection, queue) as receiver:
            for _ in range(max(1, state.ready)):
                if not (delivery := await asyncio.wait_for(receiver.get(), OPERATION_TIMEOUT)):
                    break
                if delivery.message.type != FILLER:
                    await self._move(delivery, service)
                receiver.ack(delivery.tag)
            await receiver.close()

    async def _move(self, delivery: Delivery, service: str) -> None:
        """If a worker has had them, each is marked as it would have been by the broker."""
        calls, session = joining.split(delivery.message, service), self._session
        for call in calls:
            call.exchange, call.routing_key = "", service
            if delivery.redeliveries:
                call.headers = (call.headers or {}) | {header.RESENT: True}
        requests = self._rpc_format.request_destination
        patient = replace(requests, name="moved calls", retry_rejected=math.inf)
        send = partial(session.send, patient)
        for outcome in await asyncio.gather(
            *(send(call, session.tuning.timeout) for call in calls), return_exceptions=True
        ):
            if outcome is not None:
                raise outcome
