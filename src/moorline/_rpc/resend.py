"""When to re-send a call that may be stuck with a consumer on a hung node. No I/O.

For a minute after a node hangs, its cluster goes on giving messages to that node's consumers. A
request or a reply that ends up with one is neither lost nor delivered. A living worker reports
progress on every request that it holds for long, so a call that has left its queue and shows none
is with such a stale consumer. One that waits in the queue is never re-sent: that adds to overload.

An OpenStack service can stand still for as long as one call waits, so its caller is *hasty*.
"""

from dataclasses import dataclass

#: A worker reports progress this often, on the calls that it held at the last report too.
PROGRESS_INTERVAL = 1.5
#: A caller goes through its calls this often.
TICK = 1.0

_TICKS = 4  # more than the longest that a worker holds a call without a report
_HASTY_TICKS = 3
_QUICK_ASKS = 5  # each may go to a stale consumer again
_PATIENT_TICKS = 20  # time for a worker to come back from a lost node, or for a new one to start


def next_report(now: float) -> float:
    """All calls are reported together, so that many cost no more timers than one."""
    return (now // PROGRESS_INTERVAL + 1) * PROGRESS_INTERVAL


@dataclass(slots=True)
class CallResend:
    hasty: bool = False
    taken: bool = False  # it is known to have left the queue
    quarantined: bool = False  # each copy might kill more workers
    refused: bool = False  # a worker would not run it, as another may have
    reported: bool = False  # a worker has reported progress
    monitored: bool = False  # by a stock server's rare reports, whose end will fail it
    _quiet: int = 0
    _asked: int = 0
    _since_refusal: int = 0

    @property
    def is_lost(self) -> bool:
        """Whether the worker that may have it has been silent for too long since a refusal."""
        return self._since_refusal >= (_HASTY_TICKS if self.hasty else _PATIENT_TICKS)

    @property
    def may_be_waiting(self) -> bool:
        """Whether a whole tick has passed with no sign that it has left its queue."""
        return not self.taken and self._quiet > 1

    @property
    def in_doubt(self) -> bool:
        """Whether it is time to find out if it has left the queue."""
        ticks = _HASTY_TICKS if self.hasty else _TICKS
        return not self.taken and (self._asked > 0 or self._quiet >= ticks)

    def priority_needed(self, recovering: bool) -> int:
        """For the workers' consumers. Each copy that vanishes shows a stale one that is as high.

        Workers that started after a node hung have no other way to know.
        """
        return 0 if self.refused or self.quarantined else self._asked - (not recovering)

    def saw_taken(self) -> None:
        self.taken, self._quiet = True, 0

    def tick(self) -> bool:
        """True if it is to be sent again now."""
        self._quiet += 1
        self._since_refusal += self.refused
        ticks = 1 if self.hasty and not self.reported else _TICKS
        ticks = _PATIENT_TICKS if self.quarantined else ticks
        if self.monitored or not self.taken:
            return False
        if self._quiet < ticks * 2 ** max(0, self._asked - _QUICK_ASKS):
            return False
        self.taken, self._quiet, self._asked = False, 0, self._asked + 1
        return True
