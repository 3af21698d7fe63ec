"""A message for a queue or an exchange that belongs to others."""

import time
from collections.abc import Mapping
from functools import lru_cache
from typing import TypedDict

from moorline import _codecs
from moorline._broker.delays import Target
from moorline._broker.outgoing import Destination
from moorline._core.due import DueOptions
from moorline._core.ids import new_id
from moorline._core.user_headers import HeaderValue, check_text, header_table
from moorline._errors import ConfigError, InvalidMessage
from moorline._events.topology import EXCHANGE
from moorline._transport.interface import Exchange, Message, Topology

# Each is a channel. A queue that stalls holds up only some others, and any number fit.
_TO_QUEUES = [Destination(f"queues {n}") for n in range(16)]


class MessageOptions(TypedDict, total=False):
    """docs/existing-queues.md describes each."""

    queue: str | None
    exchange: str | None
    routing_key: str | None
    codec: _codecs.CodecLike
    name: str | None
    id: str | None
    key: str | None
    headers: Mapping[str, HeaderValue] | None
    priority: int | None
    correlation_id: str | None
    reply_to: str | None


class StoredOptions(MessageOptions, DueOptions, total=False):
    """What ``outbox.send()`` shares with ``bus.send()``."""

    require_subscriber: bool


class SendOptions(StoredOptions, total=False):
    timeout: float | None


def to_message(
    payload: object,
    app_id: str,
    *,
    queue: str | None = None,
    exchange: str | None = None,
    routing_key: str | None = None,
    codec: _codecs.CodecLike = "json",
    name: str | None = None,
    id: str | None = None,
    key: str | None = None,
    headers: Mapping[str, HeaderValue] | None = None,
    priority: int | None = None,
    correlation_id: str | None = None,
    reply_to: str | None = None,
) -> Message:
    if (queue is None) == (exchange is None) or not (queue is None or routing_key is None):
        raise ConfigError("send() takes queue=, or else exchange= with its routing_key=")
    if priority is not None and (type(priority) is not int or not 0 <= priority <= 255):
        raise InvalidMessage(f"a priority is a whole number from 0 to 255, not {priority!r}")
    if queue is not None or exchange == "":  # as other clients name the default exchange
        route = "", check_text("a queue's name", routing_key if queue is None else queue)
    else:
        route = (
            check_text("an exchange's name", exchange),
            _optional("a routing key", routing_key or None) or "",
        )
    message = Message(
        *route,
        b"",
        new_id() if id is None else check_text("an id", id),
        header_table(headers, key),
        timestamp=int(time.time()),
        type=_optional("a name", name),
        correlation_id=_optional("a correlation id", correlation_id),
        reply_to=_optional("reply_to", reply_to),
        app_id=app_id,
        priority=priority,
    )
    _codecs.lookup(codec).write(message, payload)
    return message


def destination_of(message: Message) -> Destination:
    if message.exchange:
        return _through(message.exchange)
    return _TO_QUEUES[hash(message.routing_key) % len(_TO_QUEUES)]


def delay_target(exchange: str, routing_key: str) -> Target:
    if exchange == EXCHANGE.name:
        return EXCHANGE
    return Exchange(exchange, "direct", passive=True) if exchange else routing_key


def check_delayable(message: Message, require_subscriber: bool) -> None:
    if require_subscriber and message.exchange:
        raise ConfigError(
            "a delayed message is routed when it is due, and nobody can then be told that no queue "
            f"takes it from {message.exchange!r}: give require_subscriber=False"
        )


@lru_cache(maxsize=1024)
def _through(exchange: str) -> Destination:
    # As with an event, each retry of a rejected one would give the queues with room a copy.
    topology = Topology((Exchange(exchange, "direct", passive=True),))
    return Destination(f"exchange {exchange}", topology, retry_rejected=0)


def _optional(what: str, text: str | None) -> str | None:
    return None if text is None else check_text(what, text)
