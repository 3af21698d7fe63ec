"""AMQP 1.0's error conditions, translated once into the interface's faults."""

from typing import Any

from proton import SASL

from moorline._core.settings import Endpoint
from moorline._transport import rabbitmq, sockets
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


def from_transport(engine: Any, endpoint: Endpoint, opened: bool) -> Fault:
    """For a failure that Proton's engine reports, and no broker explained."""
    name, text = engine.condition.name, str(engine.condition.description)
    if not opened and name == "amqp:unauthorized-access":
        if engine.sasl().mech is None:
            wanted = endpoint.mechanism.upper()
            return Refused(f"it does not offer {wanted} login", "Check auth_mechanism")
        if engine.sasl().outcome != SASL.TEMP:
            return sockets.login_refused(endpoint)
    if not opened and "header mismatch" in text:
        return Refused(
            "it does not answer in AMQP 1.0",
            "Check the port, and amqp10:// or amqp10s://. For RabbitMQ 3, use amqp://",
        )
    return Fault(text)
