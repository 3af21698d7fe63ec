"""Confirmed sending over AMQP 1.0.

Nothing is handed to Proton without credit for it. A message that has to wait stays with the caller,
who can still withdraw it and knows that it was not sent.
"""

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
    Message,
    NotFound,
    Outcome,
    Oversized,
    Refused,
    Verdict,
)

_MAX_TARGETS = 100  # beyond so many, idle links are detached
_STARVED = 0.5  # seconds without credit after which a queue counts as full


class _Target:
    def __init__(self, link: Any) -> None:
        self.link = link
        self.refusal: Fault | None = None  # of its link
        self.dry_since: float | None = None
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
        self._wanted: _Target | None = None  # where the caller's next message is to go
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
            return "it delays its outcomes" if self._broker.throttles else None
        return "it withholds credit" if self._wanted and self._wanted.attached else None

    def ping_if_quiet(self) -> bool:
        return True

    def send(self, message: Message, mandatory: bool, done: Callable[[Verdict], None]) -> bool:
        if self.closed.done():
            raise Fault("the link is closed")
        node, onward = self._broker.address(message)
        target = self._target(node)
        if (refusal := target.refusal) is not None:
            del self._targets[node]
            verdict = refusal if isinstance(refusal, Refused) else self._unroutable(mandatory)
            return self._turn_away(done, verdict)
        if not target.attached or self._window_closed or target.link.credit <= 0:
            if target.attached and self._broker.is_queue(node) and self._is_starved(target):
                return self._turn_away(done, Outcome.REJECTED)
            self._wanted = target
            return False
        target.dry_since = None
        if mandatory and message.exchange and not target.returns:
            raise Refused(self._broker.no_returns(message.exchange))
        payload = codec.encode(onward, self._broker.address_field(onward), self._broker.manages)
        if len(payload) > target.max_size > 0:
            raise Oversized(
                f"message size {len(payload)} is larger than max size {target.max_size}"
            )
        self._owed[transmit(target.link, payload)] = message, mandatory, done
        self._wanted = None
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
        if (target := self._wanted) and not self._window_closed and not self.closed.done():
            known = target.attached
            self._learn(target)
            if target.attached and (target.link.credit > 0 or not known):
                self._wanted = None
                self.on_room()

    def _lost(self, link: Any, fault: Fault) -> None:
        node, target = next((n, t) for n, t in self._targets.items() if t.link == link)
        missing = isinstance(fault, NotFound) and self._broker.is_queue(node)
        if any(each.link == link for each in self._owed):
            self.abandon(Fault(str(fault)))  # it says nothing of those that are unsettled
        elif self._broker.manages:
            self.abandon(fault)
        elif target is not self._wanted:
            del self._targets[node]
        elif missing or isinstance(fault, Refused):
            target.refusal, self._wanted = fault, None
            self.on_room()
        else:
            self.abandon(fault)

    def _is_starved(self, target: _Target) -> bool:
        """One caller's reply queue must not hold up the replies to all the others."""
        if target.dry_since is None:
            target.dry_since = self._loop.time()
            self._loop.call_later(1.1 * _STARVED, self.on_room)
        return self._loop.time() > target.dry_since + _STARVED

    def _turn_away(self, done: Callable[[Verdict], None], verdict: Verdict) -> bool:
        self._loop.call_soon(self._report, done, verdict)
        return True

    def _target(self, node: Node) -> _Target:
        if (target := self._targets.get(node)) is None:
            if len(self._targets) >= _MAX_TARGETS:
                busy = {delivery.link for delivery in self._owed}
                for idle in [n for n, t in self._targets.items() if t.link not in busy][:1]:
                    self._targets.pop(idle).link.close()
            target = self._targets[node] = _Target(self._attach_sender(node))
        elif not target.attached and target.refusal is None:
            self._learn(target)
        return target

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
