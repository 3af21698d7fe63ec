"""Whether moorline's queues have their replicas, and policies that leave them alone."""

from collections.abc import Iterator, Sequence

from moorline._broker import policies
from moorline._broker.declarations import AT_ONCE
from moorline._broker.management import Inventory
from moorline._broker.policies import QueueInfo
from moorline._cli.doctor.findings import Finding, about
from moorline._transport.rabbitmq import DISCONNECTED_TIMEOUT

_LOST_CONSUMER = DISCONNECTED_TIMEOUT.removeprefix("x-")


def of_replicas(queues: Sequence[QueueInfo], found: Inventory) -> Finding:
    """A queue is replicated on the nodes that the cluster had when it was declared."""
    nodes, enough = set(found.nodes), min(3, len(found.nodes))
    short = [each for each in queues if len(nodes.intersection(each.members)) < enough]
    lacking = sorted({node for each in short for node in nodes.difference(each.members)})
    gone = sorted({node for each in short for node in each.members} - nodes)
    commands = [f"rabbitmq-queues grow {node} all" for node in lacking]
    commands += (f"rabbitmq-queues shrink {node}" for node in gone)
    return about(
        (each.name for each in short),
        *("warning", "replicas", "queues with too few replicas"),
        " && ".join(commands),
    )


def of_policies(queues: Sequence[QueueInfo], found: Inventory) -> Iterator[Finding]:
    harms = list(policies.survey(queues, found.vhost, found.policies, found.operator_policies))
    for harm in harms:
        yield about(harm.queues, "problem", "policies", f"{harm.text}. Queues", harm.cure)
    if not harms:
        yield Finding("ok", "policies", "no policy that breaks a guarantee")
    shared = [each for each in queues if each.is_ours and "x-expires" not in each.arguments]
    slow = [
        each
        for each in shared
        if not (each.is_unconsumed or DISCONNECTED_TIMEOUT in each.arguments)
        if _LOST_CONSUMER not in each.definition
    ]
    if slow and not harms and found.version >= (4, 3):
        priority = 1 + max((each.priority for each in found.policies), default=0)
        definition = slow[0].definition | {_LOST_CONSUMER: AT_ONCE}
        yield about(
            (each.name for each in slow),
            *("warning", "failover", "queues that may keep a lost node's messages for a minute"),
            policies.exemption(
                "policy", found.vhost, priority, (q.name for q in shared), definition
            ),
        )
