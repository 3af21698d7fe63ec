"""AMQP 1.0's error conditions, translated once into the interface's faults."""

from typing import Any

from moorline._transport import rabbitmq
from moorline._transport.interface import (
    Cancelled,
    Fault,
    NotFound,
    Oversized,
    Refused,
    Unencodable,
)

_KINDS: dict[str, type[Fault]] = {
    "amqp:not-found": NotFound,
    "amqp:link:message-size-exceeded": Oversized,
    "amqp:decode-error": Unencodable,
}
_PERMANENT = (
    "amqp:unauthorized-access",
    "amqp:not-allowed",
    "amqp:not-implemented",
    "amqp:invalid-field",
    "amqp:precondition-failed",
)


def from_condition(condition: Any) -> Fault:
    if condition is None:
        return Fault("ended by the broker, which gave no reason")
    name, text = str(condition.name), str(condition.description or condition.name)
    if name == "amqp:resource-deleted":
        return Cancelled(f"the broker cancelled the link: {text}")
    if name in _PERMANENT:
        if "virtual host" in text:
            return Refused(text, rabbitmq.VHOST_CURE)
        return rabbitmq.refusal(text, name == "amqp:unauthorized-access")
    return _KINDS.get(name, Fault)(text)
