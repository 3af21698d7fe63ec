"""Several small messages for one queue, carried as one. The body is a stored format. No I/O.

A broker's work is by the message, and so is much of ours. Only the two ends of the wire know of
joining: a publisher settles each part by itself, and a consumer hands each on as a delivery.
"""

import math
from collections.abc import Sequence
from typing import Any

import msgspec

from moorline._transport.interface import Delivery, Message, Unencodable

#: The ``type`` of a joined message.
JOINED = "moorline.joined"

MOST_PARTS = 128
LARGEST_PART, MOST_BYTES = 32_000, 100_000  # of bodies, so that it fits one frame


class Join(msgspec.Struct, eq=False, gc=False):
    """Leave to join a message with others. Its sender may change this until they are written."""

    queue: str
    size: int
    until: float = math.inf  # on the loop's clock


class _Part(msgspec.Struct, array_like=True, gc=False):
    body: bytes
    headers: dict[str, str | int | bool] | None
    id: str | None
    reply_to: str | None
    expiration: int | None


_encode, _decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(list[_Part]).decode


def join(queue: str, messages: Sequence[Message]) -> Message:
    """It lasts as long as any of them. Raises ``Unencodable``."""
    parts = [_Part(m.body, m.headers, m.message_id, m.reply_to, m.expiration) for m in messages]
    try:
        joined = Message("", queue, _encode(parts), content_type="application/msgpack", type=JOINED)
    except (TypeError, ValueError) as error:
        raise Unencodable(str(error)) from None
    lives: list[Any] = [each.expiration for each in parts]
    joined.expiration = None if None in lives else max(lives)
    return joined


def split(message: Message, queue: str) -> list[Message]:
    """Its parts, as if each had been sent to ``queue``. Any other message is its own only part."""
    try:
        parts = _decode(message.body) if message.type == JOINED else ()
    except (ValueError, msgspec.DecodeError):
        parts = ()
    messages = []
    for part in parts:
        each = Message("", queue, part.body, part.id, part.headers, "application/json", "utf-8")
        each.expiration, each.reply_to = part.expiration, part.reply_to
        messages.append(each)
    return messages or [message]


def deliveries(whole: Delivery, queue: str) -> list[Delivery]:
    parts = split(whole.message, queue)
    receiver: Any = _Parts(whole, len(parts))
    return [
        Delivery(part, receiver, tag, whole.redeliveries, whole.defect)
        for tag, part in enumerate(parts)
    ]


class _Parts:
    """The receiver of a message's parts. It settles the message with the last of them.

    If one is requeued they all come back, and the others are then copies like any other.
    """

    def __init__(self, whole: Delivery, count: int) -> None:
        self.address, self.closed = whole.receiver.address, whole.receiver.closed
        self._receiver, self._tag = whole.receiver, whole.tag
        self._open = set(range(count))
        self._settle = self._receiver.ack

    def ack(self, tag: int) -> None:
        self._open.discard(tag)
        if not self._open:
            self._settle(self._tag)

    def requeue(self, tag: int) -> None:
        if tag in self._open:
            self._settle = self._receiver.requeue
            self.ack(tag)

    reject = requeue
