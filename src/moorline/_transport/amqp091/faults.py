"""RabbitMQ's reply codes, translated once into the interface's faults."""

import re
from typing import Any

from pika import spec

from moorline._core.settings import Endpoint
from moorline._transport import rabbitmq, sockets
from moorline._transport.interface import Fault, Oversized, Refused

_PERMANENT = (
    spec.ACCESS_REFUSED,
    spec.PRECONDITION_FAILED,
    spec.NOT_ALLOWED,
    spec.NOT_IMPLEMENTED,
    spec.COMMAND_INVALID,
)


class ClosedByBroker(Exception):
    def __init__(self, close: Any) -> None:
        self.code, self.text = int(close.reply_code), str(close.reply_text)


class NotAmqp(Fault):
    def __init__(self) -> None:
        super().__init__("it does not answer in AMQP")


def translate(error: BaseException) -> Fault:
    if not isinstance(error, ClosedByBroker):
        return sockets.translate(error)
    if error.code == spec.NOT_FOUND:
        return rabbitmq.not_found(error.text)
    if error.code == spec.PRECONDITION_FAILED and "message size" in error.text:
        limit = re.search(r"max size (\d+)", error.text)
        return Oversized(error.text, int(limit[1]) if limit else None)
    if error.code in _PERMANENT or rabbitmq.cure_for(error.text):
        return rabbitmq.refusal(error.text, error.code == spec.ACCESS_REFUSED)
    return Fault(error.text)


def translate_opening(error: BaseException, endpoint: Endpoint) -> Fault:
    """As ``translate``, for a connection that never opened: the cure is in its settings."""
    match error:
        case OSError():
            return sockets.translate_opening(error)
        case ClosedByBroker(code=spec.ACCESS_REFUSED):
            return sockets.login_refused(endpoint)
        case ClosedByBroker(code=spec.NOT_ALLOWED):
            return Refused(error.text, rabbitmq.VHOST_CURE)
        case NotAmqp():
            return Refused(str(error), "Check the port, and amqp:// or amqps://")
    return translate(error)
