"""Declaring on a broker that others run, where some of a topology may only be looked for.

Queues that expire and exchanges that delete themselves are a process's own, and no operator could
make them beforehand. All the rest is *shared*.
"""

from contextlib import suppress
from dataclasses import replace

from moorline._transport.interface import (
    Connection,
    Exchange,
    Forbidden,
    NotFound,
    Refused,
    Topology,
)

_CHECK_THE_NAME = "moorline does not create it: check the name and the virtual host"
_APPLY = "With declare=False, create it first: see moorline topology apply"


async def declare(connection: Connection, topology: Topology, *, shared: bool) -> None:
    """``shared`` is whether to declare those too. Raises ``Refused`` for what must be there."""
    if not shared:
        await _look_for(connection, topology, _CHECK_THE_NAME)
        topology = without_shared(_without_passive(topology))
    try:
        await _declare(connection, topology, _CHECK_THE_NAME if shared else _APPLY)
    except Forbidden as refusal:  # an exchange that exists need not be ours to configure
        exchanges = tuple(map(_passive_if_shared, topology.exchanges))
        if exchanges == topology.exchanges:
            raise
        cure = f"This login may not create it: {refusal}"
        await _declare(connection, replace(topology, exchanges=exchanges), cure)


def without_shared(topology: Topology) -> Topology:
    """With the shared queues and exchanges passive, and without the bindings that lead to them."""
    exchanges = tuple(map(_passive_if_shared, topology.exchanges))
    queues = tuple(replace(q, passive="x-expires" not in q.arguments) for q in topology.queues)
    shared = {x.name for x in exchanges if x.passive} | {q.name for q in queues if q.passive}
    bindings = tuple(each for each in topology.bindings if each.queue not in shared)
    return replace(topology, exchanges=exchanges, queues=queues, bindings=bindings)


async def has_exchange(connection: Connection, name: str) -> bool:
    with suppress(NotFound):
        await connection.declare(Topology((Exchange(name, "fanout", passive=True),)))
        return True
    return False


async def _declare(connection: Connection, topology: Topology, cure: str) -> None:
    await _look_for(connection, topology, cure)
    rest = _without_passive(topology)
    if rest.exchanges or rest.queues or rest.bindings or rest.needs:
        await connection.declare(rest)


async def _look_for(connection: Connection, topology: Topology, cure: str) -> None:
    looks = [("exchange", x.name, Topology((x,))) for x in topology.exchanges if x.passive]
    looks += [("queue", q.name, Topology(queues=(q,))) for q in topology.queues if q.passive]
    for kind, name, look in looks:
        try:
            with suppress(Forbidden):  # from RabbitMQ 4.2.6, even to look takes a permission
                await connection.declare(look)
        except NotFound as fault:
            if fault.is_passing:
                raise
            raise Refused(f"there is no {kind} {name!r}", cure) from None


def _without_passive(topology: Topology) -> Topology:
    exchanges = tuple(each for each in topology.exchanges if not each.passive)
    queues = tuple(each for each in topology.queues if not each.passive)
    return replace(topology, exchanges=exchanges, queues=queues)


def _passive_if_shared(exchange: Exchange) -> Exchange:
    return exchange if exchange.auto_delete else replace(exchange, passive=True, if_missing=False)
