"""Tells a node that is slow from one that is of no use, for one connection. No I/O.

A node that has hung sends no heartbeats, and the transport drops it. One that is cut off from its
cluster, or waits on a hung peer, sends them and only stops answering. An answer is what takes a
majority of the cluster: a confirm, a delivery, or the acceptance of a probing consumer.

After any silence the connection is *recovering*, in whichever state, until the cluster must have
given up on the silent node. Time is counted in ticks, so a pause of this process blames no broker.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum

from moorline._broker.timings import BURST, Timings

State = Enum("State", "DOWN HEALTHY SUSPECT BLOCKED")
Event = Enum("Event", "CONNECTED LOST BLOCKED CLEAR PROBE_DUE UNANSWERED SILENT")
Action = Enum("Action", "PROBE LEAVE")

TRANSITIONS: dict[tuple[State, Event], tuple[State, Action | None]] = {
    **{(each, Event.LOST): (State.DOWN, None) for each in State},
    (State.DOWN, Event.CONNECTED): (State.HEALTHY, None),
    (State.HEALTHY, Event.CLEAR): (State.HEALTHY, None),
    (State.HEALTHY, Event.BLOCKED): (State.BLOCKED, None),
    (State.HEALTHY, Event.PROBE_DUE): (State.SUSPECT, Action.PROBE),
    (State.HEALTHY, Event.UNANSWERED): (State.SUSPECT, None),
    (State.HEALTHY, Event.SILENT): (State.SUSPECT, None),
    (State.SUSPECT, Event.CLEAR): (State.HEALTHY, None),
    (State.SUSPECT, Event.BLOCKED): (State.BLOCKED, None),
    (State.SUSPECT, Event.PROBE_DUE): (State.SUSPECT, Action.PROBE),
    (State.SUSPECT, Event.UNANSWERED): (State.SUSPECT, None),
    (State.SUSPECT, Event.SILENT): (State.DOWN, Action.LEAVE),
    (State.BLOCKED, Event.CLEAR): (State.HEALTHY, None),
    (State.BLOCKED, Event.BLOCKED): (State.BLOCKED, None),
}

WINDOW = 1024
_QUICK_TRIES = 4  # after which each new channel is given longer
_SLOWEST = 100_000  # bytes per second


@dataclass(eq=False, slots=True)
class Operation:
    """What waits for the node, on one channel after another: a publisher, or a step of set-up."""

    # Its owner sets these.
    patient: bool = False  # no node can answer it until the cluster has dealt with a lost one
    waiting: bool = True
    unconfirmed: int = 0
    size: int = 0  # of the unconfirmed, in bytes
    answered: bool = False  # since the last tick

    #: How many may be unconfirmed. In a silence it is a trickle: what is written to a dead channel
    #: must be marked as re-sent, and a few hundred make RabbitMQ stop reading the whole connection.
    window: int = WINDOW
    tries: int = 0  # channels in a row that stayed silent
    opened_at: float = 0.0
    proven: bool = False  # this channel has had an answer
    was_waiting: bool = False
    channel_silence: float = 0.0
    node_silence: float = 0.0

    def end_silence(self) -> None:
        """The node has responded, though not in a way that needs its cluster."""
        self.node_silence, self.was_waiting = 0.0, False


class Liveness:
    def __init__(self, timings: Timings) -> None:
        self.timings = timings
        self.state = State.DOWN
        self.priority = 0  # for consumers, above stale ones that the broker would go on feeding
        self.probe: Operation | None = None
        self._now = self._heard_at = 0.0
        self._silent_at = self._reconnected_at = -math.inf
        self._burst = 0

    @property
    def is_recovering(self) -> bool:
        return self._now < self._silent_at + self.timings.recovery

    @property
    def is_settling(self) -> bool:
        return self._now <= self._reconnected_at + self.timings.settling

    def connected(self, again: bool) -> None:
        self._heard_at, self._reconnected_at = self._now, self._now if again else -math.inf
        self._step(Event.CONNECTED)

    def lost(self, silently: bool) -> None:
        if silently:
            self.note_silence(self.priority + 1)
        self._step(Event.LOST)

    def note_silence(self, priority: int = 0) -> None:
        """Something has gone silent, here or elsewhere in the cluster."""
        self._silent_at, self.priority = self._now, max(self.priority, priority)

    def opened(self, operation: Operation) -> None:
        """It has a new channel."""
        operation.opened_at, operation.proven, operation.channel_silence = self._now, False, 0.0
        operation.window = 1 if self.is_recovering else WINDOW
        operation.was_waiting |= self.is_recovering  # so its short wait is rounded down to a tick

    def tick(
        self, operations: Collection[Operation], traffic: int, *, blocked: bool, can_probe: bool
    ) -> tuple[Action | None, list[Operation]]:
        """What to do with the connection, and whose channels to replace.

        ``traffic`` is the number of confirms or deliveries since the last tick.
        """
        self._now += self.timings.tick
        self.priority = self.priority if self.is_recovering else 0
        if self.state is State.DOWN:
            return None, []
        watched = [*operations, *filter(None, [self.probe])]
        self._burst += traffic
        if traffic or blocked or any(each.answered for each in watched):
            self._heard_at, self.probe = self._now, None
        silent = [each for each in watched if self._count(each, blocked)]
        expired = [each for each in silent if each in operations and self._expire(each)]
        return self._step(self._classify(silent, blocked, can_probe)), expired

    def _count(self, each: Operation, blocked: bool) -> bool:
        """Whether it has waited through the whole of this tick in vain."""
        silent = each.waiting and each.was_waiting and not each.answered and not blocked
        if each.answered:
            each.answered, each.proven, each.tries = False, True, 0
        each.was_waiting, added = each.waiting, self.timings.tick * silent
        each.channel_silence = each.channel_silence + added if silent else 0.0
        each.node_silence = min(each.node_silence + added, self._now - self._heard_at)
        if silent:
            each.window = min(WINDOW, each.unconfirmed + 1)
        return silent and not (each.patient and each.channel_silence < self.timings.recovery)

    def _expire(self, each: Operation) -> bool:
        times, patience = self.timings, self.timings.channel
        # An answer in an election may be from one queue, while another has no leader yet.
        elected_at = min(each.opened_at, self._silent_at) + times.election
        trusted = each.proven and self._now - each.channel_silence >= elected_at
        if self.is_recovering and not trusted:
            patience = min(patience, times.new_channel * max(1, each.tries + 1 - _QUICK_TRIES))
        if each.channel_silence < patience + each.size / _SLOWEST:
            return False
        if trusted or not each.proven:  # or else each short stall would prolong the recovery
            self.note_silence()
        each.tries, each.channel_silence = each.tries + 1, 0.0
        return True

    def _classify(self, silent: list[Operation], blocked: bool, can_probe: bool) -> Event:
        times = self.timings
        if blocked or self.state is State.BLOCKED:
            return Event.BLOCKED if blocked else Event.CLEAR
        if silent:
            allowed = times.node + sum(each.size for each in silent) / _SLOWEST
            if any(each.node_silence >= allowed for each in silent):
                return Event.SILENT
            hung = self.probe is not None and self.probe.channel_silence >= times.new_channel
            return Event.PROBE_DUE if hung and can_probe else Event.UNANSWERED
        pause = times.probe_after_burst if self._burst >= BURST else times.probe_period
        return Event.PROBE_DUE if can_probe and self._now >= self._heard_at + pause else Event.CLEAR

    def _step(self, event: Event) -> Action | None:
        self.state, action = TRANSITIONS[self.state, event]
        if action is Action.PROBE:
            self.probe, self._burst = self.probe or Operation(was_waiting=True), 0
            self.opened(self.probe)
        elif self.state is State.DOWN:
            self.probe = None
        return action
