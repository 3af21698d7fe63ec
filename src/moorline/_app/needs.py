"""All that a service needs on the broker and shares with others, whenever it would declare it."""

from collections.abc import Iterable, Iterator
from itertools import chain

from moorline._broker import delays
from moorline._broker.queue_spec import QueueSpec
from moorline._events.format import EventFormat
from moorline._events.subscription import Subscription, subscriptions
from moorline._handling import presence, quarantine
from moorline._handling.service import Service
from moorline._rpc.format import RpcFormat, routing_key
from moorline._transport.interface import Topology


def topology_of(
    service: Service,
    servers: Iterable[str],
    rpc_format: RpcFormat,
    event_format: EventFormat,
    postpones: bool = False,
) -> Topology:
    """A foreign queue is in it as a passive one. ``postpones`` if it may get delayed messages."""
    parts = [presence.source_for(service.name).topology]
    if service.methods:
        parts += _of_methods(service, servers, rpc_format, postpones)
    if service.event_handlers:
        parts.append(_quarantine(service, None))
    for subscription in subscriptions(service, event_format):
        parts += _of_subscription(subscription, postpones)
    if service.schedules:
        from moorline._schedules.wire import Queues  # only for those who use it

        parts += (Queues(service.name, name).source.topology for name in service.schedules)
    return merged(parts)


def merged(parts: Iterable[Topology]) -> Topology:
    parts = list(parts)
    return Topology(
        tuple({each.name: each for part in parts for each in part.exchanges}.values()),
        tuple({each.name: each for part in parts for each in part.queues}.values()),
        tuple({repr(each): each for part in parts for each in part.bindings}.values()),
    )


def _of_methods(
    service: Service, servers: Iterable[str], rpc_format: RpcFormat, postpones: bool
) -> Iterator[Topology]:
    methods = list(chain(*service.methods.values()))
    if postpones and not all(each.idempotent for each in methods):
        yield Topology(queues=(rpc_format.claims(service.name),))
    yield rpc_format.broadcast_destination(service.name).topology or Topology()
    if service.takes_joined_calls and not rpc_format.stock_peers:
        yield _timed(rpc_format.joined(service.name), service.limits.consumer_timeout)
    for server in (None, *servers):
        yield _timed(rpc_format.requests(service.name, server), service.limits.consumer_timeout)
        if service.has_idempotent_methods:
            yield _quarantine(service, server)
        if postpones or any(each.retry for each in methods):
            yield delays.topology(delays.LEVELS, routing_key(service.name, server))


def _of_subscription(subscription: Subscription, postpones: bool) -> Iterator[Topology]:
    first = subscription.handlers[0]
    yield _timed(subscription.own, first.limits.consumer_timeout)
    yield from (lead.topology for _, lead in subscription.led)
    if first.partitions:
        members = subscription.partitions.members
        yield from (members.every.topology, members.short.topology)
        yield from (
            _timed(each, first.limits.consumer_timeout) for each in subscription.partitions.sources
        )
    waits = sorted({wait for each in subscription.handlers for wait in each.retry.delays})
    yield Topology(queues=tuple(map(subscription.retry_queue, waits)))
    if subscription.foreign is not None:
        yield subscription.foreign.topology
    if postpones or first.codec.is_for_tasks or any(h.retry.jitter for h in subscription.handlers):
        yield delays.topology(delays.LEVELS, subscription.own.queue)


def _quarantine(service: Service, server: str | None) -> Topology:
    source = quarantine.source_for(service.name, routing_key(service.name, server))
    return _timed(source, service.longest_consumer_timeout)


def _timed(source: QueueSpec, timeout: float | None) -> Topology:
    return (source.with_consumer_timeout(timeout) if timeout else source).topology
