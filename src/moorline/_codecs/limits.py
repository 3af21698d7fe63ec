"""What a received message must be before its body is parsed."""

from moorline._codecs.compression import expanded
from moorline._errors import MissingExtra
from moorline._json import Malformed
from moorline._transport.interface import VALUE_BODY, Delivery, Message


def check_readable(delivery: Delivery, max_size: int) -> None:
    if delivery.defect is not None:
        raise Malformed(f"its headers cannot be read: {delivery.defect}")
    if (size := len(delivery.message.body)) > max_size:
        raise Malformed(f"it takes {size} bytes, and the worker's max_message_size is {max_size}")


def body_of(message: Message, max_size: int) -> bytes:
    """What it holds, also when it is compressed. A JMS client's map or list is given as JSON."""
    if message.type != VALUE_BODY or not message.body.startswith(b"\0"):
        return (
            message.body if message.content_encoding is None else expanded(message, max_size).body
        )
    try:
        from moorline._transport.amqp10.values import as_json
    except MissingExtra as error:
        raise Malformed(f"its body is an AMQP 1.0 value, and {error}") from None
    return as_json(message.body)
