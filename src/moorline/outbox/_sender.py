"""Publishes the rows that a relay has read, for as long as that relay holds the outbox's lease.

It touches no database. What it has finished with piles up in ``confirmed`` and ``set_aside``, for
the relay to write down.
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from moorline import _json
from moorline._broker import delayed
from moorline._broker.delay_routes import Ready
from moorline._broker.ordered_publisher import OrderedPublisher, in_order
from moorline._broker.outgoing import Destination, Outgoing, cause_of
from moorline._broker.publisher import Publisher
from moorline._broker.session import Session
from moorline._core import header
from moorline._core.due import Due
from moorline._errors import (
    ConfigError,
    InvalidMessage,
    MoorlineError,
    Rejected,
    TooLarge,
    Undeliverable,
)
from moorline._events import sending, topology
from moorline._transport.interface import Message
from moorline.outbox._store import Row
from moorline.outbox._tables import StoredProperties

log = logging.getLogger("moorline")

# The publisher must not retry by itself: each retry gives the other subscribers a copy.
_DESTINATION = replace(
    topology.DESTINATION, name="outbox", retry_returned=None, retry_rejected=None
)
_MAX_PROBES = 100
_as_headers = _json.converter(dict[str, str | int | bool], "headers")
_as_properties = _json.converter(StoredProperties, "properties")

_Route = tuple[str | None, str]


class OutboxSender(OrderedPublisher[Row]):
    def __init__(
        self,
        session: Session,
        max_pause: float,
        wake: Callable[[], None],
        complain: Callable[[str], None],
    ) -> None:
        super().__init__(session, _DESTINATION, max_pause)
        self.in_hand: dict[int, Row] = {}  # until the database knows what became of them
        self.confirmed: list[int] = []
        self.set_aside: list[tuple[Row, bool, str]] = []  # with whether it is parked, and why
        self.unroutable: dict[_Route, Row] = {}  # for each such route, a row to try again
        self.over = False  # the rows that wait for a subscriber are worth another try
        self._wake = wake
        self._complain = complain
        self._withheld_keys: set[str] = set()  # that the database may not know of yet
        self._preparing: dict[Row, Ready] = {}  # delayed, and waiting for their levels
        self._sending = True
        self._failures["overflow"] = 32  # so that it takes the longest pause

    def receive(self, rows: list[Row]) -> None:
        """Take rows that were read after all earlier results had been written."""
        for row in rows:
            self.in_hand[row.id], row.received = row, self._session.loop.time()
            if row.behind or row.event_key in self._withheld_keys:
                self._withhold(row, "an earlier event with its key waits for a subscriber")
            else:
                self._window.add(row)
        self._withheld_keys = {
            row.event_key for row, parked, _ in self.set_aside if row.event_key and not parked
        }
        self._pump()

    def stop_sending(self) -> None:
        super().stop_sending()
        while self._preparing:
            self._session.delay_routes.withdraw(self._preparing.popitem()[1])

    def _send(self, row: Row) -> None:
        self._publish(row, partial(self._concluded, row))

    def _publish(self, row: Row, done: Callable[[MoorlineError | None], None]) -> None:
        session = self._session
        try:
            message, due = _message(row, session.tuning.name)
            session.check_size(message.body)
        except (InvalidMessage, TooLarge) as error:
            done(error)
            return
        deadline = session.loop.time() + session.tuning.timeout
        if due is not None and (left := due.left(self._database_time(row), row.created_at / 1000)):
            self._publish_delayed(row, message, due.delay or left, left, done)
            return
        row.level = None
        done = partial(_wait_if_refused, row, done) if _is_foreign(row) else done
        self._submit(row, Outgoing(message, deadline, done, row.require_subscriber))

    def _database_time(self, row: Row) -> float:
        """It errs on the early side, so that no delay is cut short."""
        return (row.read_at - 1) / 1000 + self._session.loop.time() - row.received

    def _publish_delayed(
        self, row: Row, message: Message, delay: float, left: float, done: Ready
    ) -> None:
        """Where the broker will not delay it, it waits in the database, and goes when it is due."""
        session, routes = self._session, self._session.delay_routes
        target = sending.delay_target(message.exchange, message.routing_key)

        def concluded(error: MoorlineError | None) -> None:
            if error is not None and isinstance(cause_of(error), ConfigError | Undeliverable):
                routes.doubt()
                error = Undeliverable(f"it cannot be delayed: {error}")
            done(error)

        def prepared(error: MoorlineError | None) -> None:
            del self._preparing[row]
            if error is None:
                self._publish(row, done)
            else:
                done(Undeliverable(f"it cannot be delayed: {error}"))

        if not routes.reserve(target, left):
            self._preparing[row] = prepared
            routes.prepare(target, left, prepared, session.tuning.timeout)
            return
        level, copy = delayed.enter(message, target, delay, left, target is topology.EXCHANGE)
        row.level = _without_retries(level)
        self._submit(row, Outgoing(copy, session.loop.time() + session.tuning.timeout, concluded))

    def _publisher(self, row: Row) -> Publisher:
        if row.level is not None:
            return self._session.publisher(row.level)
        if not _is_foreign(row):
            return super()._publisher(row)
        return self._session.publisher(_foreign_destination(row.exchange or "", row.name))

    def _confirmed(self, row: Row) -> None:
        self._window.confirmed(row)
        self.confirmed.append(row.id)
        self._wake()

    def _refused(self, row: Row, cause: Undeliverable | InvalidMessage | TooLarge) -> None:
        self._complain(str(cause))
        if isinstance(cause, Undeliverable):
            for each in (row, *self._window.withheld(row)):
                self._withhold(each, str(cause))
            self.unroutable.setdefault((row.exchange, row.name), row)
            if len(self.unroutable) > _MAX_PROBES:
                self.unroutable.popitem()
                self._later("overflow", self._start_over)
            self._later("probes", self._probe)
        else:
            log.error("parking outbox row %d, event %r: %s", row.id, row.name, cause)
            self._window.parked(row)
            self.set_aside.append((row, True, str(cause)))
        self._wake()

    def _delayed(self, cause: MoorlineError) -> None:
        self._complain(str(cause))
        self.stopped = True
        self._wake()

    def _in_window(self, row: Row) -> bool:
        return self.unroutable.get((row.exchange, row.name)) is not row  # as a probe is not

    def _withhold(self, row: Row, reason: str) -> None:
        self.set_aside.append((row, False, reason))
        if row.event_key is not None:
            self._withheld_keys.add(row.event_key)

    def _probe(self) -> None:
        def done(row: Row, error: MoorlineError | None) -> None:
            self._outgoing.pop(row, None)
            if error is None or isinstance(error, Rejected):
                self.confirmed += [row.id] if error is None else []
                self._start_over()
            else:
                self._later("probes", self._probe)

        for row in self.unroutable.values():
            if row not in self._outgoing and row not in self._preparing and not self.over:
                self._publish(row, partial(done, row))

    def _start_over(self) -> None:
        self.over = True
        self._wake()


def _is_foreign(row: Row) -> bool:
    return row.exchange not in (None, topology.EXCHANGE.name)


@lru_cache(maxsize=1024)
def _foreign_destination(exchange: str, key: str) -> Destination:
    return _without_retries(sending.destination_of(Message(exchange, key, b"")))


@lru_cache(maxsize=64)
def _without_retries(destination: Destination) -> Destination:
    direct = in_order(destination)
    return replace(
        direct, name=f"outbox to {direct.name}", retry_returned=None, retry_rejected=None
    )


def _wait_if_refused(
    row: Row, done: Callable[[MoorlineError | None], None], error: MoorlineError | None
) -> None:
    """So it holds up no other row. But a rejection by an exchange has given some queues a copy."""
    waits = ConfigError if row.exchange else ConfigError | Rejected
    done(Undeliverable(str(error)) if error and isinstance(cause_of(error), waits) else error)


def _message(row: Row, app_id: str) -> tuple[Message, Due | None]:
    try:
        headers = {} if row.headers is None else _as_headers(_json.decode(row.headers))
        own = {"type": row.name}
        properties: Any = (
            own if row.properties is None else _as_properties(_json.decode(row.properties))
        )
    except _json.Malformed as error:
        raise InvalidMessage(f"its stored headers are damaged: {error}") from None
    if row.event_key is not None:
        headers[header.KEY] = row.event_key
    if row.tried:
        headers[header.RESENT] = True
    waits = {name: properties.pop(name) for name in ("delay", "at") if name in properties}
    message = Message(
        topology.EXCHANGE.name if row.exchange is None else row.exchange,
        row.name,
        row.body,
        row.message_id,
        headers or None,
        timestamp=row.created_at // 1000,
        app_id=app_id,
        **properties,
    )
    return message, Due(**waits) if waits else None
