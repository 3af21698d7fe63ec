"""A send window for each route, on a broker that stops the flow to each queue by itself. No I/O.

qpidd takes a message for a queue that is nearly full, and withholds its confirm. Other brokers
withhold credit. Either way, the messages of one routing key wait here while the others go past.

A route is *stopped* once its oldest message has waited for longer than a slow disk explains. Time
is counted in ticks, so a pause of this process stops none.
"""

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from moorline._broker.outgoing import Outgoing

# What is written beyond a stop must fit in the rest of the queue. One that is refused there has
# still reached the other subscribers, who get it again when it is repeated.
ROUTE_WINDOW, ROUTE_WINDOW_BYTES = 128, 4 * 1024 * 1024


@dataclass(eq=False, slots=True)
class _Route:
    waiting: OrderedDict[Outgoing, int] = field(default_factory=OrderedDict)  # with its place
    unconfirmed: dict[Outgoing, float] = field(default_factory=dict)  # with when it was written
    size: int = 0  # of the unconfirmed, in bytes
    moved_at: float = 0.0  # when it began, or was last written to
    stop: str | None = None

    @property
    def is_ready(self) -> bool:
        full = len(self.unconfirmed) >= ROUTE_WINDOW or self.size >= ROUTE_WINDOW_BYTES
        return bool(self.waiting) and not full


class Routes:
    """For one sender. ``write`` is false if there is no room, and otherwise calls ``written``."""

    def __init__(self, write: Callable[[Outgoing], bool], ordered: bool) -> None:
        self._write = write
        self._ordered = ordered
        self._routes: dict[str, _Route] = {}
        self._places = itertools.count()
        self._now = 0.0

    @property
    def waiting(self) -> list[Outgoing]:
        """In the order in which they came."""
        places = {o: place for each in self._routes.values() for o, place in each.waiting.items()}
        return sorted(places, key=places.__getitem__)

    @property
    def is_busy(self) -> bool:
        return any(each.waiting or each.unconfirmed for each in self._routes.values())

    @property
    def stop(self) -> str | None:
        """Why the oldest of the stopped routes is stopped."""
        return next((each.stop for each in self._routes.values() if each.stop), None)

    def stop_of(self, outgoing: Outgoing) -> str | None:
        return self._route(outgoing).stop

    def is_waiting(self, outgoing: Outgoing) -> bool:
        return outgoing in self._route(outgoing).waiting

    def stopped(self) -> list[Outgoing]:
        """The messages of the routes that are stopped."""
        routes = (each for each in self._routes.values() if each.stop)
        return [outgoing for each in routes for outgoing in (*each.unconfirmed, *each.waiting)]

    def add(self, outgoing: Outgoing) -> None:
        route = self._route(outgoing)
        route.waiting[outgoing] = next(self._places)
        self._flush([route])

    def withdraw(self, outgoing: Outgoing) -> None:
        self._route(outgoing).waiting.pop(outgoing, None)

    def written(self, outgoing: Outgoing) -> None:
        route = self._route(outgoing)
        route.unconfirmed[outgoing] = route.moved_at = self._now
        route.size += len(outgoing.message.body)

    def settled(self, outgoing: Outgoing) -> None:
        route = self._route(outgoing)
        del route.unconfirmed[outgoing]
        route.size -= len(outgoing.message.body)

    def resume(self, after: Outgoing | None = None) -> None:
        """Write what there is room for now: on the route of one that was settled, or on all."""
        self._flush(self._routes.values() if after is None else [self._route(after)])

    def tick(self, elapsed: float, patience: float) -> None:
        self._now += elapsed
        for key, route in list(self._routes.items()):
            if (oldest := next(itertools.chain(route.unconfirmed, route.waiting), None)) is None:
                del self._routes[key]
            elif self._now - route.unconfirmed.get(oldest, route.moved_at) <= patience:
                route.stop = None
            else:
                how = "delays its outcomes" if route.unconfirmed else "withholds credit"
                message = oldest.message
                route.stop = f"it {how} for {message.routing_key or message.exchange!r}"

    def _route(self, outgoing: Outgoing) -> _Route:
        key = "" if self._ordered else outgoing.message.routing_key
        if (route := self._routes.get(key)) is None:
            route = self._routes[key] = _Route(moved_at=self._now)
        return route

    def _flush(self, routes: Iterable[_Route]) -> None:
        """Oldest first, so that routes which waited for the same link keep their order."""
        heads = sorted((next(iter(each.waiting.values())), each) for each in routes if each.waiting)
        while heads:
            if not (route := heapq.heappop(heads)[1]).is_ready:
                continue
            outgoing, place = route.waiting.popitem(last=False)
            if not self._write(outgoing):
                route.waiting[outgoing] = place
                route.waiting.move_to_end(outgoing, last=False)
            elif route.waiting:
                heapq.heappush(heads, (next(iter(route.waiting.values())), route))
