"""The differences between what a service needs and what the broker has. No I/O."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from moorline._broker.management import Inventory
from moorline._broker.policies import QueueInfo
from moorline._cli.doctor import queues as checks
from moorline._cli.doctor.findings import Finding, about
from moorline._events.topology import EXCHANGE
from moorline._transport.interface import Binding, Queue, Topology
from moorline._transport.rabbitmq import CONSUMER_TIMEOUT, DISCONNECTED_TIMEOUT

_APPLY = "Run moorline topology apply. Workers that may declare make them at their start"
_ON_DEMAND = re.compile(r"^\w+ moorline\.(retry\.|delay\.|claims\.|dead\.moorline\.delay$)")
_ADVISORY = dict.fromkeys((CONSUMER_TIMEOUT, DISCONNECTED_TIMEOUT))


@dataclass(frozen=True, slots=True)
class Leftovers:
    """Of a service's earlier versions."""

    queues: list[QueueInfo]  # those of retries first, since they feed the others
    bindings: list[Binding]  # to queues that are still wanted


def findings(service: str, wanted: Topology, found: Inventory, declares: bool) -> Iterator[Finding]:
    """``declares`` is whether its workers do."""
    queues, exchanges = {q.name: q for q in found.queues}, {x.name: x for x in found.exchanges}
    ours = [each for each in wanted.queues if not each.passive]
    bound = set(map(label, found.bindings))
    missing = (
        *(f"exchange {x.name}" for x in wanted.exchanges if x.name not in exchanges),
        *(f"queue {q.name}" for q in ours if q.name not in queues),
        *(text for text in map(label, wanted.bindings) if text not in bound),
    )
    later = {each for each in missing if declares and _ON_DEMAND.search(each)}
    text = "missing queues, exchanges or bindings"
    yield about(set(missing) - later, "problem", "missing", text, _APPLY)
    if later:
        text = f"{len(later)} more, for retries and delays, are declared when they are needed"
        yield Finding("ok", "missing", text)
    yield about(
        (q.name for q in wanted.queues if q.passive and q.name not in queues),
        *("problem", "foreign", "missing queues that belong to others"),
        "Have their owners create them, or check the names and the virtual host",
    )
    differing = (
        *(f"queue {q.name}" for q in ours if q.name in queues and _differs(q, queues[q.name])),
        *(f"exchange {x.name}" for x in wanted.exchanges if exchanges.get(x.name, x) != x),
    )
    yield about(
        differing,
        *("problem", "conflicts", "queues or exchanges with other attributes"),
        "Use another name, or drain and delete them",
    )
    planned = [queues.get(q.name) or found.planned(q) for q in ours]
    yield checks.of_replicas([each for each in planned if each.members], found)
    yield from checks.of_policies(planned, found)
    stale = leftovers(service, wanted, found)
    yield about(
        (*(f"queue {each.name}" for each in stale.queues), *map(label, stale.bindings)),
        *("warning", "leftovers", "queues or bindings that the service no longer uses"),
        "Once no old worker runs, remove them with moorline topology prune",
    )


def leftovers(service: str, wanted: Topology, found: Inventory) -> Leftovers:
    """A subscription's name has no dot, so none is that of a service with a longer name."""
    name = rf"{re.escape(service)}\.[^.]+"
    own = re.compile(
        rf"moorline\.((events|requeued|lead|schedule|ticks)\.{name}"
        rf"|(retry|partition)\.{name}\.(\d+|workers|short))"
    )
    needed, bound = {each.name for each in wanted.queues}, set(map(label, wanted.bindings))
    queues = (
        q for q in found.queues if q.is_ours and own.fullmatch(q.name) and q.name not in needed
    )
    bindings = [
        each
        for each in found.bindings
        if each.exchange == EXCHANGE.name and each.queue in needed and own.fullmatch(each.queue)
        if not each.arguments and label(each) not in bound
    ]
    return Leftovers(sorted(queues, key=lambda each: each.name, reverse=True), bindings)


def label(binding: Binding) -> str:
    by = " ".join(f"{k}={v}" for k, v in sorted(binding.arguments.items())) or repr(binding.key)
    return f"binding {binding.exchange} -> {binding.queue} by {by}"


def _differs(wanted: Queue, found: QueueInfo) -> bool:
    return {**wanted.arguments, **_ADVISORY} != {**found.arguments, **_ADVISORY}
