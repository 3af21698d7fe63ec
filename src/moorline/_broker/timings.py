"""The times by which the liveness machine and the reconciler go."""

import random
from dataclasses import dataclass, replace


@dataclass(frozen=True, slots=True)
class Timings:
    """In seconds. The first group is for the default heartbeat, and grows with a longer one."""

    election: float = 10.0  # RabbitMQ can take so long to replace a queue's silent leader
    channel: float = 11.0  # without an answer, a channel is replaced
    new_channel: float = 2.0  # the same while recovering: one opened in an election hangs a minute
    node: float = 12.0  # without an answer, the node is left
    probe_after_burst: float = 1.0
    probe_period: float = 15.0
    stalled_queue: float = 30.0  # until then, it looks like one that has lost its consumer

    tick: float = 0.5
    lease: float = 2.0  # of a turn on a queue. It must be the same in all workers.
    joined_work: float = 0.008  # a worker invites as many calls at once as it answers in so long
    flow_stop: float = 2.0  # unconfirmed for longer, a route is stopped. qpidd's store takes 0.5.
    recovery: float = 75.0  # a cluster can believe in a silent node and its consumers so long
    settling: float = 5.0  # after a reconnect, queues may be electing leaders or not yet declared
    # A hung node also ends a burst. RabbitMQ 4 drops a connection that binds during the election.
    check_after_burst: float = 12.0
    check_period: float = 55.0
    check_spacing: float = 20.0  # on average, between two operations on one binding
    rebuilds: tuple[float, ...] = 1.0, 4.0, 15.0  # the pauses before each, after a reconnect


DEFAULTS = Timings()

#: So many messages make a burst, whose end may be the first sign of a fault.
BURST = 20

_SCALED = (
    *("election", "channel", "new_channel", "node"),
    *("probe_after_burst", "probe_period", "stalled_queue"),
)


def for_heartbeat(heartbeat: int) -> Timings:
    """Periods are shortened at random, so that processes which reconnect together drift apart."""
    scale = max(1.0, heartbeat / 5)
    times = {name: getattr(DEFAULTS, name) * scale for name in _SCALED}
    times["probe_period"] *= random.uniform(0.75, 1)
    return replace(DEFAULTS, **times, check_period=DEFAULTS.check_period * random.uniform(0.9, 1))
