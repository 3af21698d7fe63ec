"""What the management API shows to be wrong with a cluster and one of its virtual hosts."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from moorline._broker import declarations, management
from moorline._cli.doctor.findings import Finding, about
from moorline._cli.doctor.queues import of_policies
from moorline._core.settings import Endpoint
from moorline._transport.interface import Fault

Row = dict[str, Any]

HOARD = 20  # connections of one client

_DEAD = "moorline.dead."
_OWN = re.compile(r"reply_|.*_fanout_|moorline\.watch\.")  # of one process
_UNCONSUMED = re.compile(  # by design
    r"moorline\.((claims|dead|delay|retry|schedule|tally)\.|link\..*\.(record|lead)$)"
)


def examine(urls: Sequence[str], endpoint: Endpoint, listed: int) -> list[Finding]:
    found: list[Finding] = []
    api = management.Api(urls, endpoint)

    def get(*path: str) -> list[Row] | None:
        try:
            return api.get(list[Row], *path)
        except Fault as fault:
            found.append(unreadable(path[0], fault))
            return None

    if (queues := get("queues", endpoint.vhost)) is None:
        return found
    if (nodes := get("nodes")) is not None:
        found += of_nodes(nodes, listed)
    found += of_queues(queues, len(nodes or ()), get("exchanges", endpoint.vhost) or [])
    if (connections := get("connections")) is not None:
        found.append(of_connections(connections))
    if nodes is not None:
        try:
            found += _of_policies(api.inventory())
        except Fault as fault:
            found.append(Finding("problem", "management", f"cannot read policies: {fault}"))
    return found


def unreadable(what: str, fault: Fault) -> Finding:
    cure = (
        "Check the credentials, that this is the management port, and that the user has "
        "the monitoring tag, which rabbitmqctl set_user_tags gives"
    )
    return Finding("problem", "management", f"cannot read {what}: {fault}", cure)


def _of_policies(found: management.Inventory) -> Iterator[Finding]:
    """With a queue of each kind that is declared only when it is first needed."""
    ours = [each for each in found.queues if each.is_ours]
    later = [declarations.dead_letters("SERVICE")]
    retry = declarations.forwarding_to("") | {"x-message-ttl": 3_600_000}
    later.append(declarations.quorum("moorline.retry.SERVICE.SUBSCRIPTION.DELAY", retry))
    kinds = {_kind(each.name) for each in ours}
    planned = [found.planned(each) for each in later if _kind(each.name) not in kinds]
    return of_policies(ours + planned, found)


def _kind(queue: str) -> tuple[str, ...]:
    return tuple(queue.split(".")[:2])


def of_nodes(nodes: list[Row], listed: int) -> Iterator[Finding]:
    yield about(
        (node["name"] for node in nodes if not node.get("running") or node.get("partitions")),
        *("problem", "nodes", "nodes that are down or partitioned"),
        "Start them, or mend the network. Until then, losing one more may stop the queues",
    )
    alarms = {"mem_alarm": "memory", "disk_free_alarm": "disk"}
    yield about(
        (f"{n['name']} ({what})" for n in nodes for key, what in alarms.items() if n.get(key)),
        *("problem", "alarms", "alarms that block publishers"),
        "Drain the longest queues, free the disk, or raise the node's limit",
    )
    if listed < len(nodes):
        text = f"the URL lists {listed} of the cluster's {len(nodes)} nodes"
        yield Finding("warning", "hosts", text, "List them all, unless that is a load balancer")


def of_backlogs(queues: list[Row]) -> Finding:
    return about(
        (
            _with_backlog(each)
            for each in queues
            if each.get("consumers") == 0 and each.get("messages")
            if not _UNCONSUMED.match(each["name"]) and not _is_own(each)
        ),
        *("problem", "backlog", "queues with a backlog and no consumer"),
        "Start their workers. Delete those that nobody wants any more, or they will fill the disk",
    )


def of_queues(queues: list[Row], nodes: int, exchanges: list[Row]) -> Iterator[Finding]:
    unattended = [each for each in queues if each.get("consumers") == 0]
    yield of_backlogs(queues)
    yield about(
        (
            each["name"]
            for each in queues
            if _replicas(each) < min(3, nodes) and not each["exclusive"]
        ),
        *("warning", "replication", "queues that a node's loss would stop"),
        "Declare them as quorum queues, or add replicas with rabbitmq-queues grow",
    )
    yield about(
        (
            each["name"]
            for each in queues + exchanges
            if each["auto_delete"]
            and not each["name"].startswith(("moorline.marker.", "moorline.watch."))
            and not (_is_own(each) and "alternate-exchange" in each["arguments"])  # a name's claim
        ),
        *("warning", "auto-delete", "auto-delete queues or exchanges"),
        "Their clean-up races with clients that reconnect. Use durable ones, with x-expires",
    )
    yield about(
        (each["name"] for each in unattended if _is_own(each) and not _setting(each, "expires")),
        *("warning", "leaks", "reply or fanout queues that have no consumer and never expire"),
        "Delete them, and give their kind an expires policy",
    )
    yield about(
        (_with_backlog(q) for q in queues if q["name"].startswith(_DEAD) and q.get("messages")),
        *("warning", "dead letters", "dead letters"),
        f"Read them with moorline dead list, and the name after {_DEAD!r}; then replay or purge",
    )


def of_connections(connections: list[Row]) -> Finding:
    clients = Counter(
        (each.get("user"), each.get("peer_host"), each.get("user_provided_name") or "unnamed")
        for each in connections
    )
    return about(
        (
            f"{user} at {host}, {name} ({n})"
            for (user, host, name), n in clients.items()
            if n > HOARD
        ),
        *("warning", "connections", "clients that hoard connections"),
        "Have them share or close connections, and cap them with rabbitmqctl set_user_limits",
    )


def _is_own(queue: Row) -> bool:
    return _OWN.match(queue["name"]) is not None


def _with_backlog(queue: Row) -> str:
    return f"{queue['name']} ({queue['messages']})"


def _replicas(queue: Row) -> float:
    if queue.get("type") == "classic":
        return 1 + len(queue.get("slave_nodes", ()))
    return len(queue.get("members", ())) or float("inf")  # a new one's are not known yet


def _setting(queue: Row, name: str) -> object:
    policy = queue.get("effective_policy_definition") or {}
    return queue["arguments"].get(f"x-{name}") or policy.get(name)
