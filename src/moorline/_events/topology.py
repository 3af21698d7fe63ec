"""The exchange and queues of events. Their names and arguments are a stored format."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

from moorline._broker import declarations, watcher_copies
from moorline._broker.name_pool import NameClaim
from moorline._broker.outgoing import Destination
from moorline._broker.queue_spec import Pooled, QueueSpec
from moorline._core import header
from moorline._core.ids import new_id
from moorline._transport.interface import Binding, Exchange, Feature, Queue, Topology

EXCHANGE = Exchange("moorline.events", "topic")
# A rejected event has reached the queues with room, and each retry would give them a copy.
DESTINATION = Destination(
    EXCHANGE.name, Topology((EXCHANGE,)), retry_rejected=0, held=True, watched=True
)

Bind = Callable[[str, Iterable[str]], Topology]

WATCH_PREFIX = "moorline.watch."
#: A watcher that falls further behind than either misses the oldest events.
WATCH_BACKLOG, WATCH_BACKLOG_BYTES = 10_000, 64 * 1024 * 1024
_AFTER_LEASE = 15.0  # a quorum queue expires up to 6 s late


def plain_watch(patterns: Iterable[str], idle: float, bind: Bind) -> QueueSpec:
    """For a broker on which nothing can be declared."""
    queue = _watch_queue(WATCH_PREFIX + new_id(), idle)
    topology = replace(bind(queue.name, patterns), queues=(queue,))
    return QueueSpec(queue.name, topology, private=True)


def watch(
    patterns: Sequence[str], idle: float, bind: Bind, copied: bool
) -> tuple[QueueSpec, QueueSpec]:
    """A watcher's lease and its queue. ``copied`` is whether it gets its senders' copies.

    ::

        events, copies -> filter -(mandatory)-> sink -(nothing)-> lease
                            '-(the rest, as its alternate)-> feed -> queue

    A mandatory event thus reaches no queue of the watcher's, which would count as a subscriber.

    A publisher that meets a half-deleted quorum queue is rejected, or on RabbitMQ 3.10 loses its
    connection. So the lease, which gets no messages, expires first, and takes the auto-delete sink
    and filter along.
    """
    names = NameClaim(WATCH_PREFIX, partial(_watch_queue, idle=idle + _AFTER_LEASE))
    lease = Pooled(names, partial(_lease, idle=idle))
    events = Pooled(names, lambda name: _watched(name, patterns, idle, bind, copied))
    return lease.source(), events.source()


def _lease(name: str, idle: float) -> QueueSpec:
    queue = declarations.quorum(f"{name}.lease", declarations.expiring(idle))
    topology = Topology(queues=(queue,), needs={Feature.MANAGEMENT: "Watch without a lease"})
    return QueueSpec(queue.name, topology, keep=True)


def _watched(
    name: str, patterns: Sequence[str], idle: float, bind: Bind, copied: bool
) -> QueueSpec:
    queue = _watch_queue(name, idle + _AFTER_LEASE)
    [lease] = _lease(name, idle).topology.queues
    feed = Exchange(f"{name}.feed", "topic", auto_delete=True)
    sink = Exchange(f"{name}.sink", "direct", auto_delete=True)
    filter_ = Exchange(f"{name}.filter", "headers", auto_delete=True, alternate=feed.name)
    mandatory = {"x-match": "all-with-x", **header.IS_MANDATORY}
    events = bind(filter_.name, patterns)
    keys = (*patterns, watcher_copies.PROBE.routing_key) if copied else ()
    inlets = (
        *events.bindings,
        *(Binding(watcher_copies.EXCHANGE.name, filter_.name, k) for k in keys),
    )
    topology = replace(
        events,
        exchanges=(
            *events.exchanges,
            *([watcher_copies.EXCHANGE] if copied else ()),
            feed,
            sink,
            filter_,
        ),
        queues=(lease, queue),
        bindings=(
            Binding(feed.name, queue.name, "#"),
            Binding(sink.name, lease.name, lease.name),
            Binding(filter_.name, sink.name, "", mandatory, to_exchange=True),
            *(replace(each, to_exchange=True) for each in inlets),  # last, once the filter works
        ),
    )
    return QueueSpec(name, topology)


def _watch_queue(name: str, idle: float) -> Queue:
    limits = {"x-max-length": WATCH_BACKLOG, "x-max-length-bytes": WATCH_BACKLOG_BYTES}
    return declarations.quorum(
        name, declarations.expiring(idle) | limits | {"x-overflow": "drop-head"}
    )
