"""The kinds of queue that moorline declares. Their arguments are a stored format."""

from typing import Any

from moorline._transport.interface import Queue
from moorline._transport.rabbitmq import DISCONNECTED_TIMEOUT

# RabbitMQ 4 deletes a message after 20 deliveries unless told otherwise, and 3.10 takes its value
# for "no limit", -1, to mean "at the first requeue". moorline counts deliveries itself.
NO_DELIVERY_LIMIT = 1_000_000_000

#: RabbitMQ 4.3 would keep what a consumer held for a minute after its node is lost.
AT_ONCE = 1


def quorum(name: str, arguments: dict[str, Any] | None = None) -> Queue:
    return unconsumed(name, {DISCONNECTED_TIMEOUT: AT_ONCE} | (arguments or {}))


def unconsumed(name: str, arguments: dict[str, Any] | None = None) -> Queue:
    """A quorum queue that a process of 0.1.0 may be the second to declare, even in an upgrade."""
    kind = {"x-queue-type": "quorum", "x-delivery-limit": NO_DELIVERY_LIMIT}
    return Queue(name, kind | (arguments or {}))


def expiring(idle: float) -> dict[str, Any]:
    """For a queue of one process: the broker deletes it after so long without a consumer."""
    return {"x-expires": max(1, round(idle * 1000))}


def forwarding_to(queue: str) -> dict[str, Any]:
    """What expires or is rejected moves to ``queue``, and waits if that queue is unavailable."""
    return forwarding_through("") | {"x-dead-letter-routing-key": queue}


def forwarding_through(exchange: str) -> dict[str, Any]:
    return {
        "x-dead-letter-exchange": exchange,
        "x-dead-letter-strategy": "at-least-once",
        "x-overflow": "reject-publish",  # without it the strategy is silently ignored
    }


def dead_letters(service: str) -> Queue:
    return unconsumed(f"moorline.dead.{service}")
