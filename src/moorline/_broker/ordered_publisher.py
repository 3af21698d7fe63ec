"""Publishes what a send window lets through to one destination, and backs off after a failure."""

import asyncio
import random
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Generic

from moorline._broker import hooks
from moorline._broker.outgoing import Destination, Outgoing
from moorline._broker.send_window import Row, SendWindow
from moorline._broker.session import Session
from moorline._errors import MoorlineError

_FIRST_PAUSE = 0.1


class OrderedPublisher(ABC, Generic[Row]):
    """What a relay and a link have in common. Subclasses say what each outcome means."""

    def __init__(self, session: Session, destination: Destination, max_pause: float) -> None:
        self.stopped = False  # by a failure, until a later row has its outcome
        self._session = session
        self._destination = destination
        self._max_pause = max_pause
        self._window: SendWindow[Row] = SendWindow()
        self._outgoing: dict[Row, Outgoing] = {}
        self._sending = False
        self._pumping = False
        self._pauses: dict[str, float] = {}
        self._timers: dict[str, asyncio.TimerHandle] = {}
        if destination.held:
            session.hold.start()  # by its first row, the broker may have come back empty

    @abstractmethod
    def _send(self, row: Row) -> None:
        """Call ``_submit``, or tell the window what became of the row."""

    @abstractmethod
    def _conclude(self, row: Row, error: MoorlineError | None) -> None:
        """Tell the window what became of a row that was sent."""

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
            done, end_span = outgoing.done, hooks.tracer.passing_on(outgoing.message)

            def done_with_span(error: MoorlineError | None) -> None:
                end_span(error)
                done(error)

            outgoing.done = done_with_span
        self._outgoing[row] = outgoing
        self._session.publisher(self._destination).submit(outgoing)

    def _withdraw(self, row: Row) -> None:
        self._session.publisher(self._destination).withdraw(self._outgoing.pop(row))

    def _concluded(self, row: Row, error: MoorlineError | None) -> None:
        self._outgoing.pop(row, None)
        if self.stopped and not self._window.recovering:
            self.stopped = False
            if error is None:
                self._pauses.pop("window", None)
        self._conclude(row, error)
        self._pump()

    def _try_again(self, row: Row) -> None:
        """It goes first. Those still to be written would overtake it, so they are recalled."""
        if not self._window.recovering and not self._session.closed:
            publisher = self._session.publisher(self._destination)
            for later, outgoing in list(self._outgoing.items()):
                if publisher.is_unwritten(outgoing) and self._in_window(later):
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
            longest = min(self._max_pause, 2 * self._pauses.get(what, _FIRST_PAUSE / 2))
            self._pauses[what] = longest
            self._timers[what] = self._session.loop.call_later(
                longest * random.uniform(0.75, 1), fire
            )
