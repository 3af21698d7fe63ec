"""The kinds of queue that moorline declares. Their arguments are a stored format."""

from typing import Any

from moorline._transport.interface import Queue

# RabbitMQ 4 deletes a message after 20 deliveries unless told otherwise, and 3.10 takes its value
# for "no limit", -1, to mean "at the first requeue". moorline counts deliveries itself.
_NO_DELIVERY_LIMIT = 1_000_000_000


def quorum(name: str, arguments: dict[str, Any] | None = None) -> Queue:
    kind = {"x-queue-type": "quorum", "x-delivery-limit": _NO_DELIVERY_LIMIT}
    return Queue(name, kind | (arguments or {}))


def expiring(idle: float) -> dict[str, Any]:
    """For a queue of one process: the broker deletes it after so long without a consumer."""
    return {"x-expires": max(1, round(idle * 1000))}


def forwarding_to(queue: str) -> dict[str, Any]:
    """What expires or is rejected moves to ``queue``, and waits if that queue is unavailable."""
    return {
        "x-dead-letter-exchange": "",
        "x-dead-letter-routing-key": queue,
        "x-dead-letter-strategy": "at-least-once",
        "x-overflow": "reject-publish",  # without it the strategy is silently ignored
    }


def dead_letters(service: str) -> Queue:
    return quorum(f"moorline.dead.{service}")
