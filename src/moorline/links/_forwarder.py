"""Carries deliveries downstream, and acknowledges each only once it is there or parked."""

import itertools
import logging
import time
from dataclasses import dataclass
from functools import partial

from moorline._broker.backoff import LONGEST
from moorline._broker.ordered_publisher import OrderedPublisher
from moorline._broker.outgoing import Destination, Outgoing
from moorline._broker.session import Session
from moorline._core.failures import clip
from moorline._core.waiting import Condition
from moorline._errors import InvalidMessage, MoorlineError, OutcomeUnknown, TooLarge, Undeliverable
from moorline._events.topology import EXCHANGE
from moorline._handling.acknowledger import Acknowledger
from moorline._handling.scheduler import Job
from moorline._transport.interface import Delivery, Exchange, Feature, Message, Topology
from moorline.links import _hops
from moorline.links._config import Link
from moorline.links._hops import Site
from moorline.links._upstream import Record

log = logging.getLogger("moorline")


@dataclass(eq=False, slots=True)
class _Transfer:
    id: int
    delivery: Delivery
    tried: bool
    event_key: str | None = None


def complain(record: Record, error: object) -> None:
    record.last_error, record.last_error_at = clip(str(error)), time.time()


def _downstream(link: Link) -> Topology:
    if not link.exchange:
        return Topology(needs={Feature.MANAGEMENT: "A queue link must see its demand"})
    cure = 'To do without parking, set unroutable = "drop"'
    return Topology(
        (Exchange(link.target, link.exchange_type, if_missing=True),),
        needs={Feature.RETURNS: cure} if link.unroutable == "park" else {},
    )


class Forwarder(OrderedPublisher[_Transfer]):
    _sites: tuple[Site, Site]

    def __init__(
        self, link: Link, down: Session, acknowledger: Acknowledger, source: str, record: Record
    ) -> None:
        self.topology = _downstream(link)
        events = bool(link.exchange) and link.target == EXCHANGE.name
        watched = events and link.unroutable == "park"
        # Retries are ours to make: each must show in the hop record, and may reach other queues.
        destination = Destination(
            "link", self.topology if link.exchange else None, 0, None, held=events, watched=watched
        )
        super().__init__(down, destination, LONGEST)
        self.in_hand = 0
        self._link = link
        self._acknowledger = acknowledger
        self._source = source
        self._record = record
        self._rewrite = _hops.via_exchange if link.exchange else _hops.via_queue
        self._numbers = itertools.count()
        self._changed = Condition()

    def take(self, delivery: Delivery) -> None:
        self.in_hand += 1
        self._window.add(_Transfer(next(self._numbers), delivery, bool(delivery.redeliveries)))
        self._pump()

    def start(self, upstream: Site, downstream: Site, returns: bool) -> None:
        """Nothing moves until both ends have told their names."""
        self._mandatory = returns or self._link.unroutable == "park"
        self._sites, self._sending = (upstream, downstream), True
        self._pump()

    def drop_lost(self) -> None:
        """Forget what the upstream has taken back."""
        for transfer in list(self._outgoing):
            if not transfer.delivery.live:
                self._withdraw(transfer)
                self._window.failed(transfer)
        self.in_hand -= self._window.discard(lambda transfer: not transfer.delivery.live)
        self._changed.notify()

    async def wait_empty(self) -> None:
        await self._changed.wait_for(lambda: not self.in_hand)

    async def drain(self) -> None:
        """Send no more, and wait for the outcome of what has been sent."""
        self.stop_sending()
        while self._outgoing and self._session.publishing.connection is not None:
            await self._changed.wait()

    def _send(self, transfer: _Transfer) -> None:
        link, message, downstream = self._link, transfer.delivery.message, self._sites[1]
        if transfer.delivery.defect is not None:
            self._concluded(
                transfer, InvalidMessage(f"its headers cannot be read: {transfer.delivery.defect}")
            )
        elif link.exchange and not _hops.should_forward(message, link.max_hops, downstream):
            self._skip(transfer)
        else:
            onward = self._onward(transfer)
            deadline = self._session.loop.time() + self._session.tuning.timeout
            concluded = partial(self._concluded, transfer)
            self._submit(
                transfer, Outgoing(onward, deadline, concluded, self._mandatory, resend=False)
            )

    def _onward(self, transfer: _Transfer) -> Message:
        link, message = self._link, transfer.delivery.message
        return self._rewrite(message, self._sites[0], link.source, link.target, transfer.tried)

    def _confirmed(self, transfer: _Transfer) -> None:
        self._record.forwarded += 1
        self._record.last_transfer = time.time()
        self._acknowledger.ack(transfer.delivery)
        self._done(transfer)

    def _refused(
        self, transfer: _Transfer, cause: Undeliverable | InvalidMessage | TooLarge
    ) -> None:
        reason = str(cause)
        if isinstance(cause, Undeliverable):
            if self._link.unroutable == "drop":
                self._skip(transfer)
                return
            reason = f"no queue downstream takes {transfer.delivery.message.routing_key!r}"
            if self._destination.watched:
                self._session.copies.add(self._onward(transfer))  # it did reach the exchange
        if reason != self._record.last_error:
            log.warning("link %r is parking messages: %r", self._link.name, clip(reason))
        complain(self._record, reason)
        self._acknowledger.dead_letter(Job(transfer.delivery), self._source, reason, quietly=True)
        self._done(transfer)

    def _delayed(self, cause: MoorlineError) -> None:
        self._changed.notify()
        if not isinstance(cause, OutcomeUnknown | TimeoutError):  # the connection reports those
            complain(self._record, cause)
            self.stopped = True

    def _skip(self, transfer: _Transfer) -> None:
        self._record.skipped += 1
        self._acknowledger.ack(transfer.delivery)
        self._done(transfer)

    def _done(self, transfer: _Transfer) -> None:
        self._window.confirmed(transfer)
        self.in_hand -= 1
        self._changed.notify()
