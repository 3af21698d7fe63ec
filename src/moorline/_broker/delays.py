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
# So would what an exchange routes to no queue. This one takes a copy of each, and drops it.
_SINK = declarations.unconsumed(PREFIX + "sink", {"x-message-ttl": 0})
_TO_QUEUE, _TO_EXCHANGE = header.DELAY + "target", header.DELAY + "exchange"
_ALL = {"x-match": "all-with-x"}
_NEEDS = {Feature.MANAGEMENT: "A delay needs RabbitMQ"}

#: On a message that its sender delayed: by how many milliseconds.
ASKED = header.DELAY + "asked"

#: A queue's name, or an exchange, which then routes the message by its own key.
Target = str | Exchange


def levels_for(seconds: float) -> int:
    return _units(seconds).bit_length()


def route(seconds: float, target: Target) -> tuple[str, dict[str, str]]:
    """The exchange and the headers for a message that is to reach its target after so long."""
    units, levels = _units(seconds), levels_for(seconds)
    steps = {_header(level): "wait" if units >> level & 1 else "skip" for level in range(levels)}
    return _name(levels - 1), steps | _address(target)


def topology(levels: int, *targets: Target) -> Topology:
    """The shortest ``levels``, and the ways from them to targets that exist."""
    parts = of_levels(levels), *map(of_target, targets)
    return Topology(
        tuple(each for part in parts for each in part.exchanges),
        tuple(dict.fromkeys(each for part in parts for each in part.queues)),
        tuple(each for part in parts for each in part.bindings),
        needs=_NEEDS,
    )


@cache
def of_levels(levels: int) -> Topology:
    exchanges, queues = [_TO_ORPHANS, _DUE], [_ORPHANS]
    bindings = [Binding(_TO_ORPHANS.name, _ORPHANS.name, "")]
    for level in range(levels):
        name, following = _name(level), exchanges[-1].name
        exchanges.append(Exchange(name, "headers"))
        queues.append(_queue(level, following))
        bindings.append(Binding(name, name, "", _ALL | {_header(level): "wait"}))
        skip = _ALL | {_header(level): "skip"}
        bindings.append(Binding(name, following, "", skip, to_exchange=True))
    return Topology(tuple(exchanges), tuple(queues), tuple(bindings), needs=_NEEDS)


def of_target(target: Target) -> Topology:
    match = _ALL | _address(target)
    if isinstance(target, str):
        return Topology(bindings=(Binding(_DUE.name, target, "", match),))
    onward = Binding(_DUE.name, target.name, "", match, to_exchange=True)
    return Topology((target,), (_SINK,), (onward, Binding(_DUE.name, _SINK.name, "", match)))


def _address(target: Target) -> dict[str, str]:
    return {_TO_QUEUE: target} if isinstance(target, str) else {_TO_EXCHANGE: target.name}


def _units(seconds: float) -> int:
    return max(1, math.ceil(min(seconds, LONGEST) * 1000 / UNIT))


def _queue(level: int, following: str) -> Queue:
    arguments = declarations.forwarding_through(following) | {"x-message-ttl": UNIT << level}
    return declarations.unconsumed(_name(level), arguments)


def _name(level: int) -> str:
    return f"{PREFIX}{UNIT << level}"


def _header(level: int) -> str:
    return f"{header.DELAY}{UNIT << level}"
