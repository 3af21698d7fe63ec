"""Watches a publisher's channel for silence, and says how much may be written to it.

While a silence is in doubt, that is only a trickle. What is written to a dead sender must be marked
as re-sent, which may keep it from being run, and a few hundred messages in a channel that has hung
make RabbitMQ stop reading the whole connection.
"""

from moorline._broker.connector import Connector
from moorline._transport.interface import Sender

WINDOW = 1024

_ELECTION = 10.0  # an answer within it may be from one queue, while another has no leader yet


class Lookout:
    def __init__(self, connector: Connector) -> None:
        self.window = WINDOW
        self.held_back: str | None = None  # how the broker has stopped the flow on purpose
        self.tries = 0  # senders in a row that stayed silent
        self._connector = connector
        self._vigil = connector.vigil
        self._answered = False  # since the last look
        self._proven = False  # this sender has had an answer
        self._begun = 0.0
        self._quiet = 0.0  # seconds of looks that found none

    def begin(self, now: float) -> None:
        """With a new sender."""
        self._proven, self._quiet, self.held_back = False, 0.0, None
        self._begun = now
        self.window = 1 if self._vigil.is_recovering(now) else WINDOW

    def answered(self) -> None:
        self._answered, self.window = True, WINDOW

    def look(self, now: float, sender: Sender | None, in_flight: int, size: int) -> None:
        """``sender`` is None unless something waits on it. One that is hopeless is abandoned."""
        vigil, connection = self._vigil, self._connector.connection
        if self._answered:
            self._answered, self._proven, self.tries, sender = False, True, 0, None
            vigil.heard(now)
        self.held_back = sender.holding_back if sender else None
        if sender is None or self.held_back or connection is None or connection.blocked:
            self._quiet = 0.0
            return
        self._quiet += vigil.interval
        self.window = min(WINDOW, in_flight + 1)
        self._connector.unheard(connection, vigil.interval, size)
        early = now - self._quiet < min(self._begun, vigil.alarmed_at) + _ELECTION * vigil.scale
        trusted = self._proven and not early
        if self._quiet >= vigil.patience(now, None if trusted else self.tries, size):
            if trusted or not self._proven:  # or else each short stall would renew the doubt
                vigil.alarm(now)
            self.tries += 1
            sender.abandon()
