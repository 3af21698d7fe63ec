"""A service's topology as RabbitMQ's definitions, with the least that its login needs. No I/O."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from moorline._broker import delays, watcher_copies
from moorline._events.topology import EXCHANGE
from moorline._handling.service import Service
from moorline._rpc.format import joined_queue
from moorline._transport.interface import Exchange, Topology

_HEX = "[0-9a-f]{32}"


@dataclass(frozen=True, slots=True)
class Sending:
    """What a service's handlers send, which its declarations do not show."""

    publishes: bool = False
    calls: Sequence[str] = ()  # services
    exchanges: Sequence[str] = ()
    delays: bool = False

    @property
    def topology(self) -> Topology:
        own = (EXCHANGE, watcher_copies.EXCHANGE) if self.publishes else ()
        if not self.delays:
            return Topology(own)
        # A service that is sent delayed casts binds its own queue.
        foreign = (Exchange(name, "direct", passive=True) for name in self.exchanges)
        levels = delays.topology(delays.LEVELS, *own[:1], *foreign)
        ours = tuple(each for each in levels.exchanges if not each.passive)
        return replace(levels, exchanges=(*ours, *own[1:]))


def definitions(topology: Topology, vhost: str) -> dict[str, Any]:
    where = {"vhost": vhost}
    lasting = where | {"durable": True, "auto_delete": False}
    return {
        "exchanges": [
            {"name": x.name, **lasting, "type": x.kind, "internal": False, "arguments": x.arguments}
            for x in topology.exchanges
        ],
        "queues": [
            {"name": q.name, **lasting, "arguments": q.arguments}
            for q in topology.queues
            if not q.passive
        ],
        "bindings": [
            {
                "source": b.exchange,
                **where,
                "destination": b.queue,
                "destination_type": "exchange" if b.to_exchange else "queue",
                "routing_key": b.key,
                "arguments": b.arguments,
            }
            for b in topology.bindings
        ],
    }


def permissions(service: Service, topology: Topology, sending: Sending) -> dict[str, str]:
    """For workers with ``declare=False``, which still make the queues of their own process."""
    fanout, own = f"{service.name}_fanout", []
    if service.methods:
        own.append(f"{re.escape(fanout)}_{_HEX}")
    if service.methods or sending.calls:  # a worker hears there what its callers' clocks say
        own.append(f"reply_{_HEX}")
    suspects = service.event_handlers or service.has_idempotent_methods
    tallies = [rf"moorline\.tally\.{_HEX}"] if suspects else []

    everybodys = {each.name for each in delays.topology(delays.LEVELS, EXCHANGE).queues}
    read = [each.name for each in topology.queues if each.name not in everybodys]
    # Also those that it lacks, or from RabbitMQ 4.2.6 a worker could not tell that one is missing.
    retry = rf"moorline\.retry\.{re.escape(service.name)}\.[^.]+\.\d+"
    retries = [retry] if service.event_handlers else []
    read = [each for each in read if not re.fullmatch(retry, each)]
    read += map(joined_queue, sending.calls)
    write = ["amq.default", *sending.exchanges, *(f"{each}_fanout" for each in sending.calls)]
    write += (each.name for each in Sending(sending.publishes).topology.exchanges)
    is_delaying = any(each.name.startswith(delays.PREFIX) for each in topology.exchanges)
    levels = [rf"{re.escape(delays.PREFIX)}\d+"] if is_delaying else []
    return {
        "configure": _pattern([], own + tallies),
        "write": _pattern(write, own + levels),
        "read": _pattern([*read, *([fanout] if service.methods else [])], own + retries),
    }


def _pattern(names: Iterable[str], patterns: Iterable[str]) -> str:
    return f"^({'|'.join((*sorted(set(map(re.escape, names))), *patterns))})$"
