"""What RabbitMQ's policies do to moorline's queues, and the policy that exempts those. No I/O.

On a quorum queue the lower of a policy's number and an argument's wins, and so does a policy's
``overflow``. So no argument can protect a queue.
"""

import json
import math
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from moorline._broker.declarations import NO_DELIVERY_LIMIT

_LENGTHS = "max-length", "max-length-bytes"
_IN_THE_WAY_OF_DELAYS = "moorline.delay.", "moorline.requeued."
_RISKY = "expires", "message-ttl", "overflow", "delivery-limit", *_LENGTHS
_AMPLE_DELIVERIES = 1000
_ABOVE_MOST = 1000  # as a priority, where the others' are not known
_OWN_NAME = re.compile(r"^moorline\.|^(reply|.*_fanout)_[0-9a-f]{32}$")


class QueueInfo(msgspec.Struct):
    """As the management API lists it. Its figures are up to 5 s old, and a new queue has none."""

    name: str
    arguments: dict[str, Any] = {}
    type: str = "quorum"
    durable: bool = True
    policy: str | None = None
    operator_policy: str | None = None
    effective_policy_definition: dict[str, Any] | list[Any] | None = None
    members: list[str] = []
    messages: int | None = None
    consumers: int | None = None

    @property
    def definition(self) -> dict[str, Any]:
        return dict(self.effective_policy_definition or {})

    @property
    def is_unconsumed(self) -> bool:
        """Of one of ours: whether it has no consumer by design."""
        return "x-message-ttl" in self.arguments or self.name.startswith("moorline.dead.")

    @property
    def is_ours(self) -> bool:
        return self.arguments.get("x-delivery-limit") == NO_DELIVERY_LIMIT


class Policy(msgspec.Struct, rename="kebab"):
    name: str
    pattern: str
    definition: dict[str, Any]
    apply_to: str = "all"
    priority: int = 0

    @property
    def is_readable(self) -> bool:
        """RabbitMQ's patterns are PCRE's, and a few are not Python's."""
        with suppress(re.error):
            return bool(re.compile(self.pattern))
        return False


@dataclass(frozen=True, slots=True)
class Harm:
    """What one policy does, and to which queues. ``cure`` is a command."""

    text: str
    queues: tuple[str, ...]
    cure: str


def harms(queue: QueueInfo) -> dict[str, str]:
    """By each of the policy's keys that breaks a guarantee on a queue of ours, how."""
    arguments, policy = queue.arguments, queue.definition

    def lowers(key: str) -> bool:
        return bool(0 <= policy.get(key, math.inf) < arguments.get(f"x-{key}", math.inf))

    if arguments.get("x-overflow") == "drop-head":  # a watcher's, which may miss events
        return {}
    found, forwards = {}, "x-dead-letter-exchange" in arguments
    rejects = policy.get("overflow", arguments.get("x-overflow")) == "reject-publish"
    ends = "dead-letters" if forwards else "deletes"
    if lowers("expires") and "x-expires" not in arguments:
        found["expires"] = "deletes a queue that has no consumer, with its messages"
    if lowers("message-ttl"):
        waits = "x-message-ttl" in arguments
        found["message-ttl"] = "cuts delays short" if waits else f"{ends} messages that wait"
    if not rejects:
        found |= dict.fromkeys(filter(lowers, _LENGTHS), f"{ends} the oldest messages")
    elif queue.name.startswith(_IN_THE_WAY_OF_DELAYS):
        found |= dict.fromkeys(filter(lowers, _LENGTHS), "lets one full queue hold up all delays")
    if forwards and not rejects:
        found["overflow"] = "lets a fault lose retries and dead letters as they are moved"
    if lowers("delivery-limit") and policy["delivery-limit"] < _AMPLE_DELIVERIES:
        found["delivery-limit"] = f"{ends} messages because of restarts"
    return found


def as_planned(
    queue: QueueInfo, policies: Sequence[Policy], operator_policies: Sequence[Policy]
) -> QueueInfo:
    """A quorum queue with the policies that it will get."""
    user, operator = _applying(queue.name, policies), _applying(queue.name, operator_policies)
    merged = dict(user.definition if user else {})
    for key, value in operator.definition.items() if operator else ():
        merged[key] = min(value, merged.get(key, value)) if isinstance(value, int) else value
    return msgspec.structs.replace(
        queue,
        policy=user.name if user else None,
        operator_policy=operator.name if operator else None,
        effective_policy_definition=merged,
    )


def survey(
    queues: Iterable[QueueInfo],
    vhost: str,
    policies: Sequence[Policy] = (),
    operator_policies: Sequence[Policy] = (),
) -> Iterator[Harm]:
    """Without the lists of policies, a harm is put down to each that its queue has."""
    harmed = [(q, found) for q in queues if q.is_ours and (found := harms(q))]
    for kind, known in (("policy", policies), ("operator_policy", operator_policies)):
        definitions = {each.name: each.definition for each in known}
        priority = 1 + max((each.priority for each in known), default=_ABOVE_MOST)
        for name in sorted({getattr(queue, kind) for queue, _ in harmed} - {None, ""}):
            own = [(queue, found) for queue, found in harmed if getattr(queue, kind) == name]
            definition = definitions.get(name, own[0][0].definition)
            effects = {(k, how) for _, found in own for k, how in found.items() if k in definition}
            if effects:
                kept = {k: v for k, v in definition.items() if k not in _RISKY}
                names = tuple(sorted(queue.name for queue, _ in own))
                cure = exemption(kind, vhost, priority, names, kept)
                yield Harm(_describe(kind, name, definition, effects), names, cure)


def exemption(
    kind: str, vhost: str, priority: int, queues: Iterable[str], definition: Mapping[str, Any]
) -> str:
    """Only the policy of the highest priority applies to a queue, and it cannot be empty.

    A queue of requests has its service's name, and a policy of its own that no other replaces.
    """
    text = json.dumps({**definition, "delivery-limit": NO_DELIVERY_LIMIT})
    command = "rabbitmqctl", f"set_{kind}", "-p", vhost, "--apply-to", "queues", "--priority"
    requests = sorted({each for each in queues if not _OWN_NAME.match(each)})
    patterns = {"moorline": _OWN_NAME.pattern}
    patterns |= {f"moorline-{each}": f"^{re.escape(each)}$" for each in requests}
    return " && ".join(
        shlex.join((*command, str(priority), name, pattern, text))
        for name, pattern in patterns.items()
    )


def _describe(
    kind: str, name: str, definition: Mapping[str, Any], effects: set[tuple[str, str]]
) -> str:
    parts = []
    for key in sorted(dict(effects)):
        hows = ", or ".join(sorted(how for each, how in effects if each == key))
        parts.append(f"{key} = {definition[key]} {hows}")
    return f"the {kind.replace('_', ' ')} {name!r} breaks moorline's guarantees: {'; '.join(parts)}"


def _applying(queue: str, policies: Sequence[Policy]) -> Policy | None:
    def applies(policy: Policy) -> bool:
        found = policy.is_readable and re.search(policy.pattern, queue)
        return bool(found) and policy.apply_to in ("all", "queues", "quorum_queues")

    return max(filter(applies, policies), key=lambda each: each.priority, default=None)
