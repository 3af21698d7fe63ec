"""RPC and events over RabbitMQ that survive a broker node dying."""

import importlib as _importlib
import typing as _typing

from moorline import blocking
from moorline._app.bus import Bus
from moorline._app.connect import connect
from moorline._app.worker import Worker
from moorline._codecs import Codec
from moorline._core.health import Counters, Health
from moorline._errors import (
    BusClosed,
    ConfigError,
    DatabaseError,
    InvalidArguments,
    InvalidMessage,
    InvalidResult,
    MoorlineError,
    NoSuchMethod,
    NotSent,
    NotSentTimeout,
    OutcomeUnknown,
    OutcomeUnknownTimeout,
    Rejected,
    RemoteError,
    Suspended,
    TooLarge,
    Undeliverable,
    UnsupportedVersion,
)
from moorline._events.watch import Event, Watch
from moorline._handling.context import Context
from moorline._handling.dead_letters import DeadLetter, DeadLetters
from moorline._handling.depends import Depends
from moorline._handling.retry import GiveUp, Retry, RetryLater
from moorline._handling.sends import Send
from moorline._handling.service import Service
from moorline._rpc.client import Client

__all__ = [
    "Bus",
    "BusClosed",
    "Client",
    "CloudEvents",
    "Codec",
    "ConfigError",
    "Context",
    "Counters",
    "DatabaseError",
    "DeadLetter",
    "DeadLetters",
    "Depends",
    "Event",
    "GiveUp",
    "Health",
    "InvalidArguments",
    "InvalidMessage",
    "InvalidResult",
    "MoorlineError",
    "NoSuchMethod",
    "NotSent",
    "NotSentTimeout",
    "OutcomeUnknown",
    "OutcomeUnknownTimeout",
    "Rejected",
    "RemoteError",
    "Retry",
    "RetryLater",
    "Send",
    "Service",
    "Suspended",
    "TooLarge",
    "Undeliverable",
    "UnsupportedVersion",
    "Watch",
    "Worker",
    "blocking",
    "connect",
]

if _typing.TYPE_CHECKING:
    from moorline import inbox as inbox
    from moorline import links as links
    from moorline import outbox as outbox
    from moorline import telemetry as telemetry
    from moorline._codecs.cloudevents import CloudEvents
else:

    def __getattr__(name: str) -> object:
        if name in ("inbox", "links", "outbox", "telemetry"):  # some need an extra
            return _importlib.import_module(f"moorline.{name}")
        if name == "CloudEvents":
            return _importlib.import_module("moorline._codecs.cloudevents").CloudEvents
        raise AttributeError(f"module 'moorline' has no attribute {name!r}")
