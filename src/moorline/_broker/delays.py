"""A durable delay of any length, on a fixed set of queues. Their names are a stored format. No I/O.

A queue expires only the message at its head, so each *level* delays all its messages alike: by a
power of two of the unit. A message passes the levels from its longest down, and its headers say at
which it waits. Each level's headers exchange routes it to that level's queue, whose dead letters go
to the next exchange, or else straight there. The last exchange routes it to its target.

To skip a level is a binding too, and not an alternate. So a message whose level has been deleted
stays where it was, and is never early.
"""

import math
from functools import cache

from moorline._broker import declarations
from moorline._core import header
from moorline._transport.interface import Binding, Exchange, Feature, Queue, Topology

UNIT = 125  # milliseconds
LEVELS = 28
LONGEST = UNIT * (2**LEVELS - 1) / 1000  # in seconds, which is over a year

PREFIX = "moorline.delay."

# What has no target any more would block the last level, and with it everybody's delays.
_ORPHANS = declarations.dead_letters("moorline.delay")
_TO_ORPHANS = Exchange(PREFIX + "orphans", "fanout")
_DUE = Exchange(PREFIX + "due", "headers", alternate=_TO_ORPHANS.name)
_TARGET = header.DELAY + "target"
_ALL = {"x-match": "all-with-x"}


def levels_for(seconds: float) -> int:
    return _units(seconds).bit_length()


def route(seconds: float, target: str) -> tuple[str, dict[str, str]]:
    """The exchange and the headers for a message that is to reach a queue after so long."""
    units, levels = _units(seconds), levels_for(seconds)
    steps = {_header(level): "wait" if units >> level & 1 else "skip" for level in range(levels)}
    return _name(levels - 1), steps | {_TARGET: target}


@cache
def topology(levels: int, target: str) -> Topology:
    """The shortest ``levels``, and the way from them to a queue that exists."""
    exchanges, queues = [_TO_ORPHANS, _DUE], [_ORPHANS]
    bindings = [
        Binding(_TO_ORPHANS.name, _ORPHANS.name, ""),
        Binding(_DUE.name, target, "", _ALL | {_TARGET: target}),
    ]
    for level in range(levels):
        name, following = _name(level), exchanges[-1].name
        exchanges.append(Exchange(name, "headers"))
        queues.append(_queue(level, following))
        bindings.append(Binding(name, name, "", _ALL | {_header(level): "wait"}))
        skip = _ALL | {_header(level): "skip"}
        bindings.append(Binding(name, following, "", skip, to_exchange=True))
    needs = {Feature.MANAGEMENT: "A delay needs RabbitMQ"}
    return Topology(tuple(exchanges), tuple(queues), tuple(bindings), needs=needs)


def _units(seconds: float) -> int:
    return max(1, math.ceil(min(seconds, LONGEST) * 1000 / UNIT))


def _queue(level: int, following: str) -> Queue:
    arguments = declarations.forwarding_through(following) | {"x-message-ttl": UNIT << level}
    return declarations.unconsumed(_name(level), arguments)


def _name(level: int) -> str:
    return f"{PREFIX}{UNIT << level}"


def _header(level: int) -> str:
    return f"{header.DELAY}{UNIT << level}"
