"""An operation's name and attributes, by OpenTelemetry's conventions for RabbitMQ. No I/O.

A routing key, and a queue that ``send()`` is given, may be made from data. So they are on spans
only, and metrics have a template in their place.
"""

import re
from dataclasses import dataclass
from typing import Any

from moorline._broker import delays
from moorline._broker.connector import Connector
from moorline._broker.queue_spec import QueueSpec
from moorline._core import header
from moorline._handling.acknowledger import routing_key_of
from moorline._transport.interface import Delivery, Message

Attributes = dict[str, Any]

SCHEMA = "https://opentelemetry.io/schemas/1.44.0"

_NAME, _TEMPLATE = "messaging.destination.name", "messaging.destination.template"
_TEMPORARY = {"messaging.destination.temporary": True, "messaging.destination.anonymous": True}
_ID = re.compile("[0-9a-f]{32}")

# The queues in which clients wait for replies: RabbitMQ's, oslo.messaging's and ours, and Celery's.
_REPLY_QUEUE = re.compile(
    r"amq\.gen-.+|amq\.rabbitmq\.reply-to.*|reply_[0-9a-f]{32}"
    r"|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
)


@dataclass(frozen=True, slots=True)
class Description:
    operation: str
    type: str  # create, send, process or settle
    target: str  # for the span's name. It is empty if there is no lasting one.
    of_span: Attributes
    of_metrics: Attributes
    messages: int = 1

    def common(self, system: str) -> Attributes:
        return {
            "messaging.system": system,
            "messaging.operation.name": self.operation,
            "messaging.operation.type": self.type,
        }


def of_sending(message: Message, operation: str, method: str | None = None) -> Description:
    exchange, key = _route(message)
    name = _joined(exchange, key) or "amq.default"
    temporary = not exchange and bool(_REPLY_QUEUE.fullmatch(key))
    span = {_NAME: name, "rpc.method": method, **(_TEMPORARY if temporary else {})}
    if method is not None:  # a service's name
        metrics = {_NAME: name}
    else:
        metrics = {_TEMPLATE: f"{exchange}:{{routing_key}}" if exchange else "{queue}"}
    kind = "create" if operation == "create" else "send"
    return Description(operation, kind, "" if temporary else name, _of(message) | span, metrics)


def of_consuming(
    delivery: Delivery,
    source: QueueSpec,
    operation: str,
    template: str | None,
    handler: str | None = None,
) -> Description:
    """``template`` is the queue as users know it, of which ``source`` may be a helper."""
    message, queue = delivery.message, source.queue
    exchange, key = _route(message)
    temporary = source.private and not source.keep
    template = template or (_ID.sub("{id}", queue) if source.private else queue)
    metrics = {_TEMPLATE: template}
    span: Attributes = {
        _NAME: _joined(exchange, key, "" if queue == key else queue),
        "messaging.destination.subscription.name": queue,
        "messaging.rabbitmq.message.delivery_tag": delivery.tag or None,
        **(_TEMPORARY if temporary else {}),
    }
    if handler is not None:
        metrics["moorline.handler"] = handler
        span["moorline.attempt"] = header.number(message.headers, header.ATTEMPT) or 1
    kind = "process" if operation == "process" else "settle"
    return Description(operation, kind, template, _of(message) | span | metrics, metrics)


def of_batch(source: QueueSpec, template: str, handler: str, size: int) -> Description:
    """Its messages may differ in all else."""
    metrics = {_TEMPLATE: template, "moorline.handler": handler}
    span = {
        _NAME: source.queue,
        "messaging.destination.subscription.name": source.queue,
        "messaging.batch.message_count": size,
    }
    return Description("process", "process", template, span | metrics, metrics, size)


def of_server(via: Connector | None) -> Attributes:
    if via is None:
        return {}
    name, port = via.server
    return {"server.address": name} | ({} if port is None else {"server.port": port})


def _of(message: Message) -> Attributes:
    return {
        "messaging.rabbitmq.destination.routing_key": routing_key_of(message),
        "messaging.message.id": message.message_id,
        "messaging.message.conversation_id": message.correlation_id,
    }


def _route(message: Message) -> tuple[str, str]:
    """As it was first published, wherever it has waited since."""
    exchange = "" if message.exchange.startswith(delays.PREFIX) else message.exchange
    return exchange or header.text(message.headers, header.EXCHANGE) or "", routing_key_of(message)


def _joined(*parts: str) -> str:
    return ":".join(filter(None, parts))
