"""The calls that a bus has outstanding, and the one queue on which all their replies arrive."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from moorline import _json
from moorline._broker import hooks, joining
from moorline._broker.consumer import Consumer
from moorline._broker.deadlines import Deadlines
from moorline._broker.outgoing import Destination, Outgoing
from moorline._broker.publisher import Publisher
from moorline._broker.session import Session
from moorline._codecs.compression import expanded
from moorline._core import header
from moorline._core.ids import new_id
from moorline._core.waiting import at_most
from moorline._errors import MoorlineError, OutcomeUnknown, OutcomeUnknownTimeout
from moorline._rpc import filler, wire
from moorline._rpc.format import RpcFormat
from moorline._rpc.invitations import SHORTEST_TIMEOUT, Invitations
from moorline._rpc.resend import TICK, CallResend
from moorline._transport.interface import Delivery, Fault, Message

if TYPE_CHECKING:
    from moorline._rpc.tickets import Issuer

log = logging.getLogger("moorline")

_PREFETCH = 1024
_WORTH_SPLITTING = 32  # fewer calls take less time than a message does
_CLOCKS, _NOTICE_TIMEOUT = Destination("answers about the clock"), 3.0


class _Call:
    __slots__ = (
        *("accepted", "answer", "resending", "label", "publisher", "monitor", "note", "outgoing"),
        *("join", "original", "reread", "result", "service", "write"),
    )

    publisher: Publisher
    outgoing: Outgoing
    original: Message | None  # unless that may itself be sent again
    service: str
    write: Callable[[dict[str, Any]], Message]

    def __init__(self, answer: asyncio.Future[Any], label: str, monitor: float | None) -> None:
        self.answer = answer
        self.label = label
        self.monitor = monitor
        self.accepted = 0  # its place among the calls that the broker has confirmed
        self.resending: CallResend | None = None
        self.note: str | None = None
        self.join: joining.Join | None = None  # that its reply is to renew or end
        self.reread: _json.Reread | None = None
        self.result: Any = None

    def fail(self, error: MoorlineError) -> None:
        if not self.answer.done():
            self.answer.set_exception(error)


class Caller:
    def __init__(self, session: Session, rpc_format: RpcFormat) -> None:
        self.rpc_format = rpc_format
        self._session = session
        self._id = new_id()[:8]  # its reply queue's name passes on to other callers
        self._consumer: Consumer | None = None
        self._calls: dict[str, _Call] = {}
        self._deadlines: Deadlines[_Call] = Deadlines(self._expire)
        self._invitations = Invitations(session, rpc_format)
        self._accepted = 0
        self._answered: dict[str, int] = {}  # for queues in doubt, the latest call that got through
        session.clock.on_skip(self._shorten)

    @property
    def _join_size(self) -> int:
        """All in one message, they would keep the worker and the caller waiting for each other."""
        return half if (half := len(self._calls) >> 1) > _WORTH_SPLITTING else _WORTH_SPLITTING

    @cached_property
    def tickets(self) -> "Issuer":
        from moorline._rpc.tickets import Issuer  # only for those who delay casts

        return Issuer()

    async def call(
        self,
        destination: Destination,
        write: Callable[[dict[str, Any]], Message],
        service: str,
        label: str,
        monitor: float | None,
        resend: bool,
        convert: _json.Converter,
        timeout: float,
        local: Callable[[Message], None] | None = None,
    ) -> Any:
        """``write`` makes the request, given the fields that make it a call.

        ``local`` takes it in place of the broker. The reply still comes that way.
        """
        loop, id = self._session.loop, new_id()
        deadline, wall_deadline = loop.time() + timeout, time.time() + timeout
        if (consumer := self._consumer) is None or not consumer.started:
            await self._session.wait_started(consumer := self._listen(), timeout, f"call {label}")
        message = _request(write, id, consumer.address, monitor)
        headers: dict[str, Any] = {header.JOIN: self._join_size} if self._calls else {}
        if timeout < math.inf:
            headers[header.DEADLINE], headers[header.CALLER] = round(wall_deadline * 1000), self._id
        if headers:
            message.headers = message.headers | headers if message.headers else headers
        call = self._calls[id] = _Call(loop.create_future(), label, monitor)
        call.outgoing = Outgoing(message, deadline, partial(self._sent, call), True, resend)
        call.outgoing.perishable = True
        is_shared = message.routing_key == service and not (self.rpc_format.stock_peers or local)
        if is_shared and header.JOIN in headers and timeout >= SHORTEST_TIMEOUT:
            call.outgoing.join = call.join = self._invitations.join_for(service, label)
        call.publisher = self._session.publisher(destination)
        call.service, call.write = service, write
        call.original = None if resend else message
        submit = call.publisher.submit if local is None else partial(self._keep_local, call, local)
        try:
            if hooks.tracer is None:
                submit(call.outgoing)
                return convert(await call.answer, call.reread)
            with hooks.tracer.sending(message, "call", self._session.publishing, label):
                submit(call.outgoing)
                return convert(await call.answer, call.reread)
        finally:
            del self._calls[id]
            self._deadlines.remove(call)
            call.publisher.withdraw(call.outgoing)
            del call.outgoing  # it refers back to the call

    def close(self) -> None:
        """Call this after the session's publishers have failed what they had not sent."""
        self._deadlines.close()
        for call in self._calls.values():
            call.fail(OutcomeUnknown(f"the bus was closed while {call.label} was waiting"))

    def _keep_local(self, call: _Call, take: Callable[[Message], None], outgoing: Outgoing) -> None:
        left = outgoing.deadline - self._session.loop.time()
        outgoing.message.expiration = max(1, round(left * 1000))
        self._sent(call, None)
        take(outgoing.message)

    def _listen(self) -> Consumer:
        if self._consumer is None:
            self._session.supervisor.start("re-sending of stuck calls", self._resend_stuck)
        if self._consumer is None or self._consumer.ended:
            self._consumer = self._session.consume(
                self.rpc_format.replies(), self._receive, _PREFETCH
            )
            self._consumer.on_rebuilt = self._resend_all
            self._consumer.is_awaited = lambda: bool(self._calls)
        return self._consumer

    def _sent(self, call: _Call, error: MoorlineError | None) -> None:
        if error is None:
            call.accepted = self._accepted = self._accepted + 1
            if call.outgoing.refusals and call.join:
                self._invitations.turned_away(call.service)
        elif isinstance(error, OutcomeUnknown) and call.outgoing.maybe_sent:
            call.note = str(error)  # a copy may yet be answered
        else:
            call.fail(error)
            return
        is_original = not call.outgoing.resend
        if is_original or call.original is None:  # a question about it is no sign of life
            self._wait_for_progress(call)
        if is_original and error is not None:
            self._resend(call, after_fault=True)

    def _wait_for_progress(self, call: _Call) -> None:
        silence = math.inf if call.monitor is None else self._session.loop.time() + call.monitor
        self._deadlines.set(call, min(call.outgoing.deadline, silence))

    def _resend_all(self) -> None:
        """Replies went down with the queue. Workers replay theirs, and run nothing twice."""
        for call in list(self._calls.values()):
            self._resend(call, after_fault=True)

    def _resend(self, call: _Call, after_fault: bool) -> None:
        assert self._consumer is not None
        old, address = call.outgoing, self._consumer.address
        moved = old.message.reply_to != address
        in_doubt = old.maybe_sent and not old.resend
        if not (call.accepted or moved or in_doubt) or self._session.closed:
            return
        message = call.original or old.message
        if message.reply_to != address:
            headers = message.headers
            message = _request(call.write, str(message.message_id), address, call.monitor)
            message.headers = headers
        unsent = not (call.accepted or in_doubt) and call.publisher.is_unwritten(old)
        if call.original is not None and not unsent:
            why = {header.COPY: "fault" if after_fault else "silence"}
            message = self.rpc_format.copy_of(message)
            message.headers = (message.headers or {}) | why
        call.publisher.withdraw(old)
        call.accepted, resend = 0, old.resend or not unsent
        call.outgoing = replace(
            old, message=message, resend=resend, maybe_sent=not unsent, refusals=0, join=None
        )
        call.publisher = self._session.publisher(call.publisher.destination)
        call.publisher.submit(call.outgoing)

    async def _resend_stuck(self) -> None:
        hasty = self.rpc_format.stock_peers
        while True:
            await asyncio.sleep(TICK)
            doubts: dict[str, list[tuple[int, CallResend]]] = {}
            priorities: Counter[str] = Counter()  # by service
            recovering = self._session.consuming.liveness.is_recovering
            stranded = set(self._invitations.stranded)
            for call in list(self._calls.values()) if not self._session.consuming.trouble else ():
                if call.accepted:
                    resending = call.resending = call.resending or CallResend(hasty)
                    due = resending.tick()
                    if call.outgoing.join and resending.may_be_waiting:
                        self._invitations.look(call.service)
                    if resending.is_lost:
                        call.fail(OutcomeUnknown(f"no worker has {call.label} now: {call.note}"))
                    elif due:
                        priorities |= Counter({call.service: resending.priority_needed(recovering)})
                        self._resend(call, recovering)
                    elif resending.in_doubt and not (
                        call.outgoing.join and call.service in stranded
                    ):
                        queue = call.outgoing.message.routing_key
                        doubts.setdefault(queue, []).append((call.accepted, resending))
            for service, priority in () if self.rpc_format.stock_peers else priorities.items():
                destination = self.rpc_format.broadcast_destination(service)
                self._notify(destination, filler.priority_notice(destination.exchange, priority))
            self._answered = {queue: self._answered.get(queue, 0) for queue in doubts}
            await asyncio.gather(*(self._resolve(queue, calls) for queue, calls in doubts.items()))

    async def _resolve(self, queue: str, calls: list[tuple[int, CallResend]]) -> None:
        """A call has left its queue if a later one has been answered, or the queue is empty."""
        gone: float = self._answered[queue]
        connector = self._session.consuming
        if gone < calls[-1][0] and (connection := connector.connection) and connection.manages:
            async with at_most(connector.liveness.timings.new_channel, Fault):
                state = await connection.inspect(queue)
                gone = gone if state.ready or state.is_blank else math.inf
        for place, resending in calls:
            if place < gone:
                resending.saw_taken()

    def _receive(self, delivery: Delivery) -> None:
        delivery.receiver.ack(delivery.tag)
        for message in joining.split(delivery.message, ""):
            self._take_reply(message)

    def _take_reply(self, message: Message) -> None:
        try:
            message = expanded(message, self._session.tuning.max_message_size)
            reply = wire.parse_reply(self.rpc_format.unwrap(message))
        except _json.Malformed as error:
            log.warning("discarding a malformed reply: %s", error)
            return
        call = self._calls.get(reply.call_id)
        if call is None or call.answer.done():
            self._session.counters.late_replies += reply.ending
            self._tell_time(reply)
            return
        if call.join is not None:
            size = min(header.number(message.headers, header.JOIN) or 0, self._join_size)
            self._invitations.answered(call.service, call.join, size)
        # One that was joined, or whose first copy this may answer, shows nothing of its queue.
        queue = call.outgoing.message.routing_key
        if queue in self._answered and not (call.outgoing.maybe_sent or call.outgoing.join):
            self._answered[queue] = max(self._answered[queue], call.accepted)
        hasty = self.rpc_format.stock_peers
        if reply.result is not None:
            call.reread = partial(wire.reread, reply.fields, "result")
        if reply.failure is not None:
            call.fail(reply.failure)
        elif reply.ending:
            call.answer.set_result(call.result if reply.result is None else reply.result)
        elif reply.note is not None:
            call.note, call.resending = reply.note, call.resending or CallResend(hasty)
            if call.outgoing.join is None:
                call.resending.refused = True
            else:  # it may have been handed back first, so ask from behind it in that queue
                self._resend(call, after_fault=True)
        else:
            if reply.result is not None:  # old oslo.messaging servers end in a second message
                call.result = reply.result
            quarantined = reply.quarantined or bool(call.resending and call.resending.quarantined)
            call.resending = CallResend(hasty, taken=True, quarantined=quarantined, reported=True)
            call.resending.monitored = hasty and call.monitor is not None
            self._wait_for_progress(call)

    def _tell_time(self, question: wire.Reply) -> None:
        answer = wire.clock_answer(question, time.time())
        if answer and question.call_id.startswith(self._id):
            self._notify(_CLOCKS, answer)

    def _notify(self, destination: Destination, message: Message) -> None:
        """Best effort."""
        if not (session := self._session).closed:
            deadline = session.loop.time() + _NOTICE_TIMEOUT
            session.publisher(destination).submit(
                Outgoing(message, deadline, lambda _: None, False)
            )

    def _shorten(self, seconds: float) -> None:
        for call in self._calls.values():
            call.outgoing.deadline -= seconds
        self._deadlines.shorten(seconds)

    def _expire(self, call: _Call) -> None:
        self._deadlines.remove(call)
        if self._session.loop.time() < call.outgoing.deadline:
            what = f"no sign of life from {call.label} for {call.monitor:g} s"
        else:
            what = f"no reply to {call.label} by its deadline"
        why = call.note or self._session.consuming.trouble or "its workers are busy or not running"
        call.fail(OutcomeUnknownTimeout(f"{what}: {why}"))


def _request(
    write: Callable[[dict[str, Any]], Message], id: str, reply_to: str, monitor: float | None
) -> Message:
    message = write({"_unique_id": id, "_msg_id": id, "_reply_q": reply_to, "_timeout": monitor})
    message.message_id, message.reply_to = id, reply_to
    return message
