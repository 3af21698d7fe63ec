"""moorline's message headers. They are a stored format: docs/wire-format.md describes each."""

from collections.abc import Mapping
from typing import Any

PREFIX = "x-moorline-"

#: The version of the headers on a message that waits in a retry, quarantine or dead-letter queue.
FORMAT = PREFIX + "format"
CURRENT_FORMAT = 1

KEY = PREFIX + "key"
DEADLINE = PREFIX + "deadline"
CALLER = PREFIX + "caller"
CLOCK = PREFIX + "clock"
RESENT = PREFIX + "resent"
REROUTED = PREFIX + "rerouted"
REPLAY = PREFIX + "replay"
ATTEMPT = PREFIX + "attempt"
DECLINED = PREFIX + "declined"
QUARANTINED = PREFIX + "quarantined"
PRIORITY = PREFIX + "priority"

#: On a call, how many replies may be joined. On a reply, how many calls may be.
JOIN = PREFIX + "join"

#: Starts the names of those that route a delayed message.
DELAY = PREFIX + "delay-"

#: On a delayed cast: what a worker claims before it runs it.
TICKET = PREFIX + "ticket"

#: On a copy of a call among stock servers: why it was sent.
COPY = PREFIX + "copy"

#: Routes an event past watchers. RabbitMQ does not route by a boolean sent over AMQP 1.0.
MANDATORY = PREFIX + "mandatory"
IS_MANDATORY = {MANDATORY: "true"}

QUEUE = PREFIX + "queue"
EXCHANGE = PREFIX + "exchange"
ROUTING_KEY = PREFIX + "routing-key"

DEAD_ID = PREFIX + "dead-id"
DEAD_AT = PREFIX + "dead-at"
ERROR = PREFIX + "error"
TRACEBACK = PREFIX + "traceback"
WORKER = PREFIX + "worker"

#: The properties of AMQP 1.0 that 0-9-1 has no place for, and the headers that 1.0 has none for.
AMQP10 = PREFIX + "amqp10"
NESTED = PREFIX + "nested"

#: RabbitMQ's federation plugin keeps this record of a message's hops, newest first. So do links.
HOPS = "x-received-from"

# Copied onto a new message, these would route it to other queues, or have the broker count old
# deliveries against it, or drop it as caught in a dead-letter cycle.
_BROKERS_OWN = (
    *("x-death", "x-first-death-", "x-last-death-", "x-delivery-count", "x-acquired-"),
    "x-opt-delivery-",
)


def is_brokers(name: object) -> bool:
    return name in ("CC", "BCC") or (isinstance(name, str) and name.startswith(_BROKERS_OWN))


def is_ours(name: object) -> bool:
    return isinstance(name, str) and name.startswith(PREFIX)


def users(headers: Mapping[str, Any] | None) -> dict[str, Any]:
    """The headers that the application set."""
    items = (headers or {}).items()
    return {k: _plain(v) for k, v in items if not is_ours(k) and not is_brokers(k)}


def _plain(value: Any) -> Any:
    """AMQP 0-9-1 has an ``int`` of its own for 64 bits, which JSON encoders refuse."""
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    return int(value) if isinstance(value, int) and not isinstance(value, bool) else value


def text(headers: Mapping[str, Any] | None, name: str) -> str | None:
    """Anybody can publish any header, so one of the wrong type counts as absent."""
    value = headers.get(name) if headers else None
    return value if isinstance(value, str) else None


def key(headers: Mapping[str, Any] | None) -> str | None:
    """Other languages' clients send text as bytes, and an id as a number."""
    value = headers.get(KEY) if headers else None
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return value if value is None or isinstance(value, str) else str(_plain(value))


def number(headers: Mapping[str, Any] | None, name: str) -> int | None:
    value = headers.get(name) if headers else None
    return int(value) if isinstance(value, int) and value > 0 else None


def hops(headers: Mapping[str, Any] | None) -> list[dict[str, Any]]:
    record = headers.get(HOPS) if headers else None
    return [hop for hop in record if isinstance(hop, dict)] if isinstance(record, list) else []


def may_be_copy(headers: Mapping[str, Any] | None) -> bool:
    """Whether its sender, or a link on its way, may have sent it before."""
    if not headers:
        return False
    if headers.get(RESENT):
        return True
    return HOPS in headers and any(hop.get("redelivered") for hop in hops(headers))
