"""pika's errors and RabbitMQ's reply codes, translated once into the interface's faults."""

import re

from pika import exceptions, spec

from moorline._core.settings import Endpoint
from moorline._transport import rabbitmq, sockets
from moorline._transport.amqp091.stream import Ended
from moorline._transport.interface import Fault, NotFound, Oversized, Refused

_PERMANENT = (
    spec.ACCESS_REFUSED,
    spec.PRECONDITION_FAILED,
    spec.NOT_ALLOWED,
    spec.NOT_IMPLEMENTED,
    spec.COMMAND_INVALID,
)


def translate(error: BaseException) -> Fault:
    match error:
        case Ended():
            return translate(error.reason)
        case exceptions.ChannelClosedByBroker() | exceptions.ConnectionClosedByBroker():
            return _from_reply(error.reply_code, str(error.reply_text))
        case exceptions.ChannelClosedByClient() | exceptions.ConnectionClosedByClient():
            return Fault("closed by this process")
        case exceptions.ConnectionWrongStateError():
            return Fault("the connection has closed")
    return sockets.translate(error)


def translate_opening(error: BaseException, endpoint: Endpoint) -> Fault:
    """As ``translate``, for a connection that never opened: the cure is in its settings."""
    match error:
        case OSError():
            return sockets.translate_opening(error)
        case exceptions.AuthenticationError():
            return Refused(f"it does not offer {error.args[0]} login", "Check auth_mechanism")
        case exceptions.ConnectionClosedByBroker(reply_code=spec.ACCESS_REFUSED):
            return sockets.login_refused(endpoint)
        case exceptions.ConnectionClosedByBroker(reply_code=spec.NOT_ALLOWED):
            return Refused(error.reply_text, rabbitmq.VHOST_CURE)
        case exceptions.InvalidFrameError() | exceptions.FrameTooLargeError():
            return Refused("it does not answer in AMQP", "Check the port, and amqp:// or amqps://")
    return translate(error)


def _from_reply(code: int, text: str) -> Fault:
    if code == spec.NOT_FOUND:
        return NotFound(text)
    if code == spec.PRECONDITION_FAILED and "message size" in text:
        limit = re.search(r"max size (\d+)", text)
        return Oversized(text, int(limit[1]) if limit else None)
    if cure := rabbitmq.cure_for(text):
        return Refused(text, cure)
    return Refused(text) if code in _PERMANENT else Fault(text)
