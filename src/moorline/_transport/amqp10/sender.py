"""Confirmed sending over AMQP 1.0.

Nothing is handed to Proton without credit for it. A message that has to wait stays with the caller,
who can still withdraw it and knows that it was not sent.

Except on RabbitMQ, each queue and exchange has a link, whose trouble does not touch the others.
"""

import re
from collections.abc import Callable
from typing import Any

from proton import Disposition

from moorline._transport.amqp10 import codec
from moorline._transport.amqp10.brokers import REJECT_UNROUTABLE, Broker
from moorline._transport.amqp10.channel import Channel, Node, capabilities_of, is_attached, transmit
from moorline._transport.amqp10.faults import from_condition
from moorline._transport.amqp10.stream import Stream
from moorline._transport.interface import (
    Fault,
    Forbidden,
    Message,
    NotFound,
    Outcome,
    Oversized,
    Refused,
    Unencodable,
    Verdict,
)

_MAX_TARGETS = 100  # beyond so many, idle links are detached
# qpidd names the key, and then a line of its source.
_DENIED_KEY = re.compile(r" with routing-key (.*?)(?: \([^()]+:\d+\))?$", re.DOTALL)


class _Target:
    def __init__(self, link: Any) -> None:
        self.link = link
        self.refusal: Fault | None = None  # of its link
        self.attached = False
        self.max_size = 0
        self.returns = False  # it says so when a message is unroutable


class Sender(Channel):
    def __init__(self, stream: Stream, broker: Broker) -> None:
        super().__init__(stream)
        self.on_room: Callable[[], None] = lambda: None
        self._broker = broker
        self._targets: dict[Node, _Target] = {}
        self._owed: dict[Any, tuple[Message, bool, Callable[[Verdict], None]]] = {}
        self._wanted: set[_Target] = set()  # the caller has messages that wait for these
        self._window_closed = False

    async def _set_up(self) -> None:
        if self._broker.manages:  # then one link serves every address
            link = self._target(Node(None)).link
            await self._wait(lambda: is_attached(link))

    @property
    def holding_back(self) -> str | None:
        if self._window_closed:
            return "its session window is closed, as in a resource alarm"
        if self._owed:
            return None if self._broker.manages else "it delays its outcomes"
        return "it withholds credit" if any(each.attached for each in self._wanted) else None

    def flush(self) -> None:
        pass

    def ping_if_quiet(self) -> bool:
        return True

    def send(self, message: Message, mandatory: bool, done: Callable[[Verdict], None]) -> bool:
        if self.closed.done():
            raise Fault("the link is closed")
        node, onward = self._broker.address(message)
        target = self._target(node)
        if (refusal := target.refusal) is not None:
            verdict = refusal if isinstance(refusal, Refused) else self._unroutable(mandatory)
            return self._turn_away(done, verdict)
        if target in self._wanted:  # until ``on_change`` finds room. Asking Proton is slow.
            return False
        if not target.attached or self._window_closed or target.link.credit <= 0:
            self._wanted.add(target)
            return False
        if mandatory and message.exchange and not target.returns:
            raise Refused(self._broker.no_returns(message.exchange))
        payload = codec.encode(onward, self._broker.address_field(onward), self._broker.manages)
        if len(payload) > target.max_size > 0:
            raise Oversized(
                f"message size {len(payload)} is larger than max size {target.max_size}"
            )
        self._owed[transmit(target.link, payload)] = message, mandatory, done
        self._stream.backed_up.add(self)
        self._stream.touch()
        return True

    def on_delivery(self, delivery: Any) -> None:
        state = delivery.remote_state
        if not delivery.settled and state in (0, Disposition.RECEIVED):
            return
        if (owed := self._owed.pop(delivery, None)) is None:
            return
        message, mandatory, done = owed
        verdict = self._verdict(state, delivery, message, mandatory)
        delivery.settle()
        if isinstance(verdict, NotFound):
            verdict.halts = False
            self.abandon(verdict)
        else:
            self._report(done, verdict)

    def on_flushed(self) -> None:
        self._window_closed = self._session.outgoing_bytes > 0
        if not self._window_closed:
            self._stream.backed_up.discard(self)
            self.on_change()

    def on_change(self) -> None:
        super().on_change()
        if self._wanted and not self._window_closed and not self.closed.done():
            for target in self._wanted:
                self._learn(target)
            if ready := {each for each in self._wanted if each.attached and each.link.credit > 0}:
                self._wanted -= ready
                self.on_room()

    def _lost(self, link: Any, fault: Fault) -> None:
        node, target = next((n, t) for n, t in self._targets.items() if t.link == link)
        owed = [self._owed.pop(each) for each in list(self._owed) if each.link == link]
        if self._broker.manages:
            self.abandon(Fault(str(fault)) if owed else fault)  # it says nothing of the unsettled
            return
        named = _DENIED_KEY.search(fault.reason) if isinstance(fault, Refused) else None
        key = named and named[1]
        traced = any(message.routing_key == key for message, _, _ in owed)
        missing = isinstance(fault, NotFound) and self._broker.is_queue(node)
        if owed and not traced and isinstance(fault, Forbidden | Oversized | Unencodable):
            self.abandon(fault)  # it was over one of them, and the caller finds out which
        elif target.attached:
            del self._targets[node]
            for message, _, done in owed:
                denial = (
                    fault if isinstance(fault, Refused) and message.routing_key == key else None
                )
                self._turn_away(done, denial or Outcome.UNKNOWN)
            self._wanted.discard(target)
            self._loop.call_soon(self._offer_room)
        elif missing or isinstance(fault, Refused):
            target.refusal = fault  # for the messages that wait. A later one tries again.
            self._wanted.discard(target)
            self.on_room()
            del self._targets[node]
        else:
            self.abandon(fault)

    def _offer_room(self) -> None:
        if not self.closed.done():
            self.on_room()

    def _turn_away(self, done: Callable[[Verdict], None], verdict: Verdict) -> bool:
        self._loop.call_soon(self._report, done, verdict)
        return True

    def _target(self, node: Node) -> _Target:
        if (target := self._targets.get(node)) is None:
            if len(self._targets) >= _MAX_TARGETS:
                self._detach_idle()
            target = self._targets[node] = _Target(self._attach_sender(node))
        elif not target.attached and target.refusal is None:
            self._learn(target)
        return target

    def _detach_idle(self) -> None:
        busy = {each.link for each in (*self._owed, *self._wanted)}
        idle = [n for n, t in self._targets.items() if t.link not in busy and not t.refusal]
        for node in idle[: len(self._targets) + 1 - _MAX_TARGETS]:
            self._targets.pop(node).link.close()

    def _learn(self, target: _Target) -> None:
        if not target.attached and is_attached(target.link):
            target.attached, target.max_size = True, target.link.remote_max_message_size
            target.returns = self._broker.manages or (
                REJECT_UNROUTABLE in capabilities_of(target.link)
            )

    def _verdict(
        self, state: int, delivery: Any, message: Message, mandatory: bool
    ) -> Verdict | NotFound:
        if state == Disposition.ACCEPTED:
            return Outcome.ACCEPTED
        if state == Disposition.RELEASED:
            return self._unroutable(mandatory) if self._broker.manages else Outcome.REJECTED
        if state == Disposition.MODIFIED and not delivery.remote.failed:
            return Outcome.REJECTED
        if state != Disposition.REJECTED:
            return Outcome.UNKNOWN
        fault = from_condition(delivery.remote.condition)
        if isinstance(fault, NotFound):  # on RabbitMQ the exchange, and on Qpid a route
            return fault if self._broker.manages else self._unroutable(mandatory)
        return fault if isinstance(fault, Refused) else Outcome.REJECTED

    def _unroutable(self, mandatory: bool) -> Outcome:
        return Outcome.UNROUTABLE if mandatory else Outcome.ACCEPTED

    def _report(self, done: Callable[[Verdict], None], verdict: Verdict) -> None:
        if not self.closed.done():
            done(verdict)
