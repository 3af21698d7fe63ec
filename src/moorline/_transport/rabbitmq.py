"""What RabbitMQ's refusals mean, and how its versions declare, in either protocol."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import replace

from moorline._transport.interface import Conflict, Forbidden, NotFound, Queue, Refused, Topology

#: RabbitMQ 4.3 compares these two last of our arguments. No queue is refused over either.
CONSUMER_TIMEOUT, DISCONNECTED_TIMEOUT = "x-consumer-timeout", "x-consumer-disconnected-timeout"

# Queues that moorline 0.1.0 has declared. Should they be lost, it must be able to share the new.
# That outlasts any connection. A namesake on another broker only goes without the argument too.
_found_without: set[str] = set()

# RabbitMQ gives one code to several causes, and only its text tells them apart.
_CURES = {
    "inequivalent arg": (
        "It exists with other attributes. Use another name, or drain and delete it; "
        "moorline never deletes what others may share"
    ),
    "delivery acknowledgement": (
        "A message was held for longer than the broker's consumer_timeout. Raise that setting, "
        "a consumer-timeout policy, or consumer_timeout= of the subscription or service"
    ),
    "'#' wildcards": "From RabbitMQ 4.3.5 a pattern may have two # at most",
    "is deprecated": "Stop asking for that feature, or permit it under deprecated_features",
    "refused for user": "Grant the user that permission with rabbitmqctl set_permissions",
}

VHOST_CURE = "Check the virtual host, which is the URL's path, and the user's permissions on it"


def cure_for(text: str) -> str | None:
    if text.endswith("is down"):  # a virtual host, which "refuses" every user meanwhile
        return None
    return next((cure for sign, cure in _CURES.items() if sign in text), None)


def refusal(text: str, forbidden: bool = False) -> Refused:
    kind = Forbidden if forbidden else Conflict if "inequivalent arg" in text else Refused
    return kind(text, cure_for(text))


def not_found(text: str) -> NotFound:
    fault = NotFound(text)
    fault.is_passing = not text.removeprefix("NOT_FOUND - ").startswith(("no queue", "no exchange"))
    return fault


def version_of(text: object) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"[0-9]+", str(text))[:2]))


async def declare(
    plainly: Callable[[Topology], Awaitable[None]], version: tuple[int, ...], topology: Topology
) -> None:
    """With a queue's timeouts where it is new, and otherwise with those that it has."""
    queues = tuple(
        _without_timeout(each) if version < (4, 3) or each.name in _found_without else each
        for each in topology.queues
    )
    try:
        await plainly(replace(topology, queues=queues))
    except Conflict as conflict:
        if _timeout_in(conflict) is None:
            raise
        for queue in queues:
            await _take_as_found(plainly, queue)
        await plainly(replace(topology, queues=()))


async def _take_as_found(plainly: Callable[[Topology], Awaitable[None]], queue: Queue) -> None:
    try:
        await plainly(Topology(queues=(queue,)))
    except Conflict as conflict:
        if (argument := _timeout_in(conflict)) is None:
            raise
        if argument == DISCONNECTED_TIMEOUT:
            (_found_without.add if argument in queue.arguments else _found_without.discard)(
                queue.name
            )


def _timeout_in(conflict: Conflict) -> str | None:
    timeouts = CONSUMER_TIMEOUT, DISCONNECTED_TIMEOUT
    return next(
        (each for each in timeouts if f"inequivalent arg '{each}'" in conflict.reason), None
    )


def _without_timeout(queue: Queue) -> Queue:
    arguments = {k: v for k, v in queue.arguments.items() if k != DISCONNECTED_TIMEOUT}
    return replace(queue, arguments=arguments)


def holds_back(queue: str) -> bool:
    """Whether RabbitMQ 4.3 has it without the argument that ends the wait for a lost node."""
    return queue in _found_without
