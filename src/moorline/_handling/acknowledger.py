"""The ways in which a worker is done with a message.

To move a message is to publish a copy and acknowledge the original once the copy is confirmed, so
a crash in between duplicates it and never loses it. A move holds no handler slot.
"""

import logging
import math
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from msgspec.structs import replace

from moorline._broker import declarations, delays
from moorline._broker.backoff import LONGEST
from moorline._broker.outgoing import Destination, OnStop, Outgoing
from moorline._broker.session import Session
from moorline._core import header
from moorline._core.failures import clip
from moorline._core.ids import new_id
from moorline._core.waiting import Condition, at_most
from moorline._errors import (
    InvalidMessage,
    MoorlineError,
    NotSentTimeout,
    OutcomeUnknown,
    TooLarge,
    Undeliverable,
)
from moorline._handling.scheduler import Job
from moorline._transport.interface import Delivery, Message, Queue, Topology

log = logging.getLogger("moorline")

Then = Callable[[bool], None]

_PUT_BACKS = Destination("messages put back", retry_rejected=math.inf, on_stop=OnStop.OUTLAST)

#: Headers that tell of one attempt at a message, and go when that attempt ends.
OF_ONE_ATTEMPT = dict.fromkeys((header.DECLINED, header.QUARANTINED))


def next_attempt(number: int) -> dict[str, Any]:
    """The headers of a message that is to be run again."""
    return OF_ONE_ATTEMPT | {header.ATTEMPT: number, header.RESENT: None}


def attempt_of(job: Job) -> int:
    return header.number(job.delivery.message.headers, header.ATTEMPT) or 1


def queue_destination(queue: Queue) -> Destination:
    topology = Topology(queues=(queue,))
    return Destination(queue.name, topology, math.inf, math.inf, on_stop=OnStop.OUTLAST)


def routing_key_of(message: Message) -> str:
    """The key that it was first published with, wherever it has waited since."""
    original = header.text(message.headers, header.ROUTING_KEY)
    return message.routing_key if original is None or _exchange_of(message) else original


def _exchange_of(message: Message) -> str:
    return "" if message.exchange.startswith(delays.PREFIX) else message.exchange


def copy_for(queue: str, message: Message, headers: dict[str, Any]) -> Message:
    """The same body and properties, for a queue and to last. A header set to None is removed."""
    own = (message.headers or {}).items()
    merged = {k: v for k, v in own if not str(k).startswith(header.DELAY)} | headers
    kept = {
        name: value
        for name, value in merged.items()
        if not header.is_brokers(name) and not (value is None and name in headers)
    }
    if isinstance(fields := kept.get(header.AMQP10), dict):
        kept[header.AMQP10] = {k: v for k, v in fields.items() if k != "absolute-expiry-time"}
    return replace(
        message, exchange="", routing_key=queue, headers=kept, expiration=None, delivery_mode=2
    )


def copy_aside(queue: str, origin: str, delivery: Delivery, headers: dict[str, Any]) -> Message:
    """With a record of where it was, and of whether it may have been started."""
    message = delivery.message
    record = {
        header.FORMAT: header.CURRENT_FORMAT,
        header.QUEUE: origin,
        header.EXCHANGE: _exchange_of(message) or message.header(header.EXCHANGE),
        header.ROUTING_KEY: routing_key_of(message),
    }
    if delivery.redeliveries:
        record[header.RESENT] = True
    return copy_for(queue, message, record | headers)


class Acknowledger:
    def __init__(self, session: Session, service: str) -> None:
        self.dead_letters = declarations.dead_letters(service)
        self.dead_lettering: set[str] = set()  # queues from which the broker can dead-letter too
        self._session = session
        self._dead_letter_destination = queue_destination(self.dead_letters)
        self._withheld: list[Delivery] = []
        self._withholders = 0
        self._owed = 0
        self._changed = Condition()

    def begin(self) -> None:
        """Until ``end()``, a message's fate hangs on a confirm, which a stop should wait for."""
        self._owed += 1

    def end(self) -> None:
        self._owed -= 1
        if not self._owed:
            self._changed.notify()

    async def wait_idle(self, timeout: float | None = None) -> None:
        async with at_most(timeout):
            await self._changed.wait_for(lambda: not self._owed)

    @property
    def is_withholding(self) -> bool:
        return self._withholders > 0

    def drop_duplicate(self, delivery: Delivery) -> None:
        self._session.counters.duplicates += 1
        self.ack(delivery)

    def ack(self, delivery: Delivery) -> None:
        if not self._withholders:
            delivery.receiver.ack(delivery.tag)
        else:
            self._withheld.append(delivery)

    @contextmanager
    def withholding(self) -> Iterator[None]:
        """Keep acknowledgements back meanwhile, so that the broker sends no more."""
        self._withholders += 1
        try:
            yield
        finally:
            self._withholders -= 1
            if not self._withholders:
                withheld, self._withheld = self._withheld, []
                self._changed.notify()
                for delivery in withheld:
                    self.ack(delivery)

    async def wait_released(self) -> None:
        await self._changed.wait_for(lambda: not self._withholders)

    def dead_letter(
        self,
        job: Job,
        origin: str,
        reason: str,
        traceback: str = "",
        then: Then | None = None,
        *,
        quietly: bool = False,
    ) -> None:
        log.log(
            logging.DEBUG if quietly else logging.ERROR,
            "dead-lettering %s from queue %r: %r",
            str(job),
            origin,
            clip(reason),
        )
        self._session.counters.dead_lettered += 1
        headers = {
            header.DEAD_ID: new_id()[:16],
            header.DEAD_AT: int(time.time()),
            header.ERROR: clip(reason),
            header.TRACEBACK: traceback or None,
            header.WORKER: f"{socket.gethostname()}:{os.getpid()}",
        }
        self.set_aside(job, origin, self._dead_letter_destination, OF_ONE_ATTEMPT | headers, then)

    def put_back(
        self,
        job: Job,
        queue: str,
        headers: dict[str, Any] | None = None,
        deadline: float = math.inf,
        *,
        resend: bool = True,
        then: Then | None = None,
    ) -> None:
        """Move it to the end of the queue that it came from, as if it had not been delivered."""
        copy = copy_aside(queue, queue, job.delivery, headers or {})
        if deadline < math.inf:
            copy.expiration = max(1, math.ceil((deadline - self._session.loop.time()) * 1000))
        self.move(job, _PUT_BACKS, copy, then, resend=resend)

    def set_aside(
        self,
        job: Job,
        origin: str,
        destination: Destination,
        headers: dict[str, Any],
        then: Then | None = None,
        *,
        expiration: int | None = None,
    ) -> None:
        """Move it to the queue that ``destination`` names, with a record of where it was."""
        copy = replace(
            copy_aside(destination.name, origin, job.delivery, headers), expiration=expiration
        )
        self.move(
            job, destination, copy, then, broker_can_dead_letter=origin in self.dead_lettering
        )

    def move(
        self,
        job: Job,
        destination: Destination,
        copy: Message,
        then: Then | None = None,
        *,
        resend: bool = True,
        broker_can_dead_letter: bool = False,
    ) -> None:
        """Keeps trying while the original is in hand. ``then`` hears whether it was moved."""
        session = self._session
        outgoing: Outgoing | None = None

        def send(maybe_sent: bool = False) -> None:
            nonlocal outgoing
            if session.closed:
                finish(False)
                return
            deadline = session.loop.time() + session.tuning.timeout
            outgoing = Outgoing(copy, deadline, done, maybe_sent=maybe_sent, resend=resend)
            session.publisher(destination).submit(outgoing)

        def done(error: MoorlineError | None) -> None:
            unfit = isinstance(error, InvalidMessage | TooLarge)
            if error is None:
                self.ack(job.delivery)
                finish(True)
            elif (
                session.closed
                or not job.delivery.live
                or (not resend and isinstance(error, OutcomeUnknown))
            ):
                finish(False)
            elif destination is _PUT_BACKS and (unfit or isinstance(error, Undeliverable)):
                self.dead_letter(job, copy.routing_key, f"it cannot be put back: {error}")
                finish(False)
            elif (
                unfit
                and header.users(copy.headers)
                and destination is self._dead_letter_destination
            ):
                log.error("a dead letter goes without its own headers: %s", error)
                copy.headers = {k: v for k, v in (copy.headers or {}).items() if header.is_ours(k)}
                send()
            elif unfit and broker_can_dead_letter:
                log.error("leaving a message to the broker's dead-lettering: %s", error)
                job.delivery.receiver.reject(job.delivery.tag)
                finish(True)
            else:
                log.warning("cannot move a message to %r yet: %s", copy.routing_key, error)
                pause = 0 if isinstance(error, NotSentTimeout) else LONGEST
                doubt = isinstance(error, OutcomeUnknown) or bool(outgoing and outgoing.maybe_sent)
                session.loop.call_later(pause, send, doubt)

        def finish(moved: bool) -> None:
            self.end()
            if then is not None:
                then(moved)

        self.begin()
        send()
