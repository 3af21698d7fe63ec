"""Tells a node that is slow from one that is of no use. No I/O.

A node that has hung is caught by its missing heartbeats. One that is cut off from its cluster, or
waits on a hung peer, goes on sending those, and only stops answering. The times here are for the
default heartbeat and grow with a longer one. They leave RabbitMQ the 10 s that it can take to
replace a queue's silent leader.
"""

import math

#: How long the rest of a cluster can go on believing in a silent node, and in its consumers.
STALE_CONSUMER_TIME = 75.0

_LOOK = 0.5
_PATIENCE = 11.0  # with one channel
_WARY_PATIENCE = 2.0  # one that is first used just before a new leader is elected hangs a minute
_NODE_PATIENCE = 12.0
_QUICK_TRIES = 4
_SLOWEST = 100_000  # bytes per second


class Vigil:
    """For one connector. Waits are reported as they were meant to be, not as long as they took, so
    that a pause of this process does not count against the broker."""

    def __init__(self, heartbeat: int) -> None:
        self.scale = max(1.0, heartbeat / 5)
        self.interval = _LOOK * self.scale
        self.brief = _WARY_PATIENCE * self.scale
        self.alarmed_at = self._heard_at = self._last_complaint = -math.inf
        self._mute_for = 0.0

    def is_recovering(self, now: float) -> bool:
        """Whether something went silent so lately that the cluster may not have dealt with it."""
        return now < self.alarmed_at + STALE_CONSUMER_TIME

    def alarm(self, now: float) -> None:
        self.alarmed_at = now

    def patience(self, now: float, tries: int | None, size: int = 0) -> float:
        """How long to wait on a channel that has ``size`` bytes to carry, after so many ``tries``
        that stayed silent. None is for one that has worked."""
        wait = _PATIENCE
        if tries is not None and self.is_recovering(now):
            wait = min(_PATIENCE, _WARY_PATIENCE * max(1, tries + 1 - _QUICK_TRIES))
        return wait * self.scale + size / _SLOWEST

    def heard(self, now: float) -> None:
        """The node did something that takes its cluster's majority."""
        self._heard_at, self._mute_for = now, 0.0

    def unheard(self, now: float, waited: float, size: int = 0) -> bool:
        """Something has just waited so long in vain. True once the node is to be given up."""
        limit = _NODE_PATIENCE * self.scale
        if now - waited > self._last_complaint + limit:
            self._mute_for = 0.0
        self._mute_for += max(0.0, min(waited, now - max(self._heard_at, self._last_complaint)))
        self._last_complaint = now
        return self._mute_for >= limit + size / _SLOWEST
