"""Publishes what a send window lets through, and backs off after a failure."""

import asyncio
import random
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Generic

from moorline._broker import hooks
from moorline._broker.backoff import delay
from moorline._broker.outgoing import Destination, OnStop, Outgoing, cause_of
from moorline._broker.publisher import Publisher
from moorline._broker.send_window import Row, SendWindow
from moorline._broker.session import Session
from moorline._errors import (
    InvalidMessage,
    MoorlineError,
    OutcomeUnknown,
    Rejected,
    TooLarge,
    Undeliverable,
)


def in_order(destination: Destination) -> Destination:
    return replace(destination, on_stop=OnStop.OUTLAST, ordered=True)


class OrderedPublisher(ABC, Generic[Row]):
    """What a relay and a link have in common. Subclasses say what each outcome means."""

    def __init__(self, session: Session, destination: Destination, max_pause: float) -> None:
        self.stopped = False  # by a failure, until a later row has its outcome
        self._session = session
        self._destination = in_order(destination)
        self._max_pause = max_pause
        self._window: SendWindow[Row] = SendWindow()
        self._outgoing: dict[Row, Outgoing] = {}
        self._sending = False
        self._pumping = False
        self._failures: Counter[str] = Counter()  # in a row, for each thing that is put off
        self._timers: dict[str, asyncio.TimerHandle] = {}
        if destination.held:
            session.hold.start()  # by its first row, the broker may have come back empty

    @abstractmethod
    def _send(self, row: Row) -> None:
        """Call ``_submit``, or tell the window what became of the row."""

    @abstractmethod
    def _confirmed(self, row: Row) -> None: ...

    @abstractmethod
    def _refused(self, row: Row, cause: Undeliverable | InvalidMessage | TooLarge) -> None:
        """Sending it again now would not help. Tell the window what becomes of it."""

    @abstractmethod
    def _delayed(self, cause: MoorlineError) -> None:
        """A row is to be sent again."""

    @property
    def in_flight(self) -> int:
        return len(self._outgoing)

    def stop_sending(self) -> None:
        self._sending = False
        for timer in self._timers.values():
            timer.cancel()

    def abandon(self) -> None:
        self.stop_sending()
        if not self._session.closed:
            for row in list(self._outgoing):
                self._withdraw(row)
        self._outgoing.clear()

    def _pump(self) -> None:
        if self._pumping:  # a row can fail as it is submitted
            return
        self._pumping = True
        try:
            while self._sending and "window" not in self._timers and (row := self._window.take()):
                self._send(row)
        finally:
            self._pumping = False

    def _submit(self, row: Row, outgoing: Outgoing) -> None:
        if hooks.tracer is not None:
            done = outgoing.done
            end_span = hooks.tracer.passing_on(outgoing.message, self._session.publishing)

            def done_with_span(error: MoorlineError | None) -> None:
                end_span(error)
                done(error)

            outgoing.done = done_with_span
        self._outgoing[row] = outgoing
        self._publisher(row).submit(outgoing)

    def _publisher(self, row: Row) -> Publisher:
        return self._session.publisher(self._destination)

    def _withdraw(self, row: Row) -> None:
        self._publisher(row).withdraw(self._outgoing.pop(row))

    def _concluded(self, row: Row, error: MoorlineError | None) -> None:
        self._outgoing.pop(row, None)
        if self.stopped and not self._window.recovering:
            self.stopped = False
            if error is None:
                del self._failures["window"]
        if error is None:
            self._confirmed(row)
        elif isinstance(cause := cause_of(error), Undeliverable | InvalidMessage | TooLarge):
            self._refused(row, cause)
        else:
            row.tried = row.tried or isinstance(error, Rejected | OutcomeUnknown)
            self._try_again(row)
            self._delayed(cause)
            if not isinstance(cause, OutcomeUnknown | TimeoutError):  # which were pause enough
                self._later("window", self._pump)
        self._pump()

    def _try_again(self, row: Row) -> None:
        """It goes first. Those still to be written would overtake it, so they are recalled."""
        if not self._window.recovering and not self._session.closed:
            for later, outgoing in list(self._outgoing.items()):
                if self._publisher(later).is_unwritten(outgoing) and self._in_window(later):
                    self._withdraw(later)
                    self._window.failed(later)
        self._window.failed(row)

    def _in_window(self, row: Row) -> bool:
        return True

    def _later(self, what: str, action: Callable[[], None]) -> None:
        """Once for any number of failures, and each time after about twice as long."""

        def fire() -> None:
            del self._timers[what]
            action()

        if self._sending and what not in self._timers:
            self._failures[what] += 1
            pause = delay(self._failures[what], random.uniform(0.5, 1), self._max_pause)
            self._timers[what] = self._session.loop.call_later(pause, fire)
