"""The exchange and queues of events. Their names and arguments are a stored format."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from moorline import _queues
from moorline._ids import new_id
from moorline._service import EventHandler
from moorline._session.outgoing import Route
from moorline._session.subscription import Source
from moorline._transport.interface import Exchange, Feature, Queue, Topology

EXCHANGE = Exchange("moorline.events", "topic")
# A rejected event has reached the queues with room, and each retry would give them a copy.
ROUTE = Route(EXCHANGE.name, Topology((EXCHANGE,)), retry_rejected=0)

Bind = Callable[[str, Iterable[str]], Topology]

#: A watcher that falls further behind than this misses the oldest events.
WATCH_BACKLOG = 10_000


def queue_name(service: str, handler: EventHandler) -> str:
    return f"moorline.events.{service}.{handler.name}"


def subscription(service: str, handler: EventHandler, bind: Bind) -> Source:
    dead = _queues.dead_letters(service)
    arguments = _queues.forwarding_to(dead.name)
    if handler.single_active:
        arguments["x-single-active-consumer"] = True
    queue = _queues.quorum(queue_name(service, handler), arguments)
    needs = {Feature.DELAYS: "Subscribe with retry=Retry(attempts=1)"}
    topology = replace(
        bind(queue.name, handler.patterns),
        queues=(dead, queue),
        needs=needs if handler.retry.attempts > 1 else {},
    )
    return Source(queue.name, topology, rebind=True)


def retry_queue(service: str, handler: EventHandler, milliseconds: int) -> Queue:
    """One for each delay, since a queue expires only the message at its head."""
    return _queues.quorum(
        f"moorline.retry.{service}.{handler.name}.{milliseconds}",
        _queues.forwarding_to(queue_name(service, handler)) | {"x-message-ttl": milliseconds},
    )


def watch(patterns: Iterable[str], idle: float, bind: Bind) -> Source:
    queue = _queues.quorum(
        f"moorline.watch.{new_id()}",
        _queues.expiring(idle) | {"x-max-length": WATCH_BACKLOG, "x-overflow": "drop-head"},
    )
    topology = replace(bind(queue.name, patterns), queues=(queue,))
    return Source(queue.name, topology, private=True, rebind=True)
