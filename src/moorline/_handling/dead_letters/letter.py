"""What a message in a dead-letter queue says, and the copies that are made of it. No I/O."""

import hashlib
import re
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import msgspec

from moorline._codecs.compression import expanded
from moorline._core import header
from moorline._core.failures import Malformed
from moorline._errors import ConfigError
from moorline._handling.acknowledger import OF_ONE_ATTEMPT, copy_for, routing_key_of
from moorline._handling.dead_letters import grouping
from moorline._handling.dead_letters.order import Place
from moorline._transport.interface import VALUE_BODY, Message

#: On a rewritten letter: its id and its ``Place``, parted by spaces. The id keeps the place from
#: passing to a later letter that is made of the same message.
POSITION = header.PREFIX + "position"

_POSITION = re.compile(r"(.*) ([0-9]{1,18}) ([0-9]{1,18})", re.DOTALL)
_LARGEST_EXPANDED = 1024 * 1024
_NOT_JSON = ValueError, RecursionError, msgspec.DecodeError
_DEATHS = ("x-death", "x-first-death-", "x-last-death-")
_FORGOTTEN_ON_REPLAY = (
    *(header.DEAD_ID, header.DEAD_AT, header.ERROR, header.TRACEBACK, header.WORKER),
    *(header.ATTEMPT, header.RESENT, header.DEADLINE, POSITION),
    *OF_ONE_ATTEMPT,
)


@dataclass(frozen=True, slots=True)
class DeadLetter:
    id: str  # of the dead letter: one event can fail in several subscriptions
    message_id: str | None
    name: str  # the routing key that it was published with, or the task or type that it states
    queue: str | None  # where it failed, and where a replay sends it
    error: str
    traceback: str
    attempts: int
    worker: str | None
    time: datetime | None
    headers: dict[str, Any] = field(repr=False)
    body: bytes = field(repr=False)
    handler: str = ""  # the subscription or method, or else the queue
    may_have_run: bool = False  # it is a cast, and a worker that was lost may have run it

    @property
    def group(self) -> str:
        """The same for letters of one handler whose errors differ only in ids and numbers."""
        return grouping.group_id(self.handler, grouping.pattern_of(self.error))


class _Envelope(msgspec.Struct):
    request: str = msgspec.field(name="oslo.message")


class _Request(msgspec.Struct):
    method: str


def read(message: Message, service: str) -> DeadLetter:
    headers = message.headers
    queue, name = _origin(message)
    died = time_of(message)
    task, id = (header.text(headers, each) for each in ("task", "id"))
    if task and id and id == message.correlation_id:  # Celery's
        name = task
    elif name == queue and message.type not in (None, VALUE_BODY):  # sent straight to its queue
        name = str(message.type)
    traceback = header.text(headers, header.TRACEBACK) or ""
    subscription = _subscription_of(queue or "", service)
    method = None if subscription else _method_of(message)
    return DeadLetter(
        id_of(message),
        message.message_id or (id if name == task else None),
        name,
        queue,
        header.text(headers, header.ERROR) or "dead-lettered by the broker",
        traceback,
        header.number(headers, header.ATTEMPT) or 1,
        header.text(headers, header.WORKER),
        datetime.fromtimestamp(died, UTC) if died else None,
        header.users(headers),
        message.body,
        subscription or method or queue or "",
        # With a traceback, a worker knew that it could run it, and saw it fail.
        method is not None and header.may_be_copy(headers) and not traceback,
    )


def opened(message: Message) -> bytes:
    """Its body for people to read: out of any envelope, and decompressed if that can be done."""
    with suppress(Malformed):
        message = expanded(message, _LARGEST_EXPANDED)
    return _enclosed(message.body) or message.body


def id_of(message: Message) -> str:
    """The broker gives no id to what it dead-letters, so those that are alike share one."""
    if id := header.text(message.headers, header.DEAD_ID):
        return id
    prefix = f"{_origin(message)[0]} {message.message_id} ".encode()
    return hashlib.sha256(prefix + message.body).hexdigest()[:16]


def place_of(message: Message) -> Place | None:
    found = _POSITION.fullmatch(header.text(message.headers, POSITION) or "")
    if found and found[1] == message.header(header.DEAD_ID):
        return Place(int(found[2]), int(found[3]))
    return None


def rewritten(message: Message, dead_letters: str, place: Place) -> Message:
    """A copy for the same queue, which reads as the same letter."""
    id, (queue, name) = id_of(message), _origin(message)
    record = {
        header.DEAD_ID: id,
        header.DEAD_AT: time_of(message),
        header.QUEUE: queue,
        header.ROUTING_KEY: name,
        POSITION: f"{id} {place.position} {place.alike}",
    }
    copy = copy_for(dead_letters, message, record)
    deaths = {k: v for k, v in (message.headers or {}).items() if str(k).startswith(_DEATHS)}
    copy.headers = deaths | (copy.headers or {})
    return copy


def stripped(copy: Message) -> Message:
    """Without what the application set and the protocol may have no room or form for."""
    foreign = (header.AMQP10, header.NESTED)
    ours = {k: v for k, v in (copy.headers or {}).items() if header.is_ours(k) and k not in foreign}
    bare = Message("", copy.routing_key, copy.body, copy.message_id, ours)
    bare.content_type, bare.content_encoding = copy.content_type, copy.content_encoding
    return bare


def revived(message: Message) -> Message | None:
    """For the queue that it failed in, if known, with no mark that would keep it from running."""
    id, (queue, name) = id_of(message), _origin(message)
    version = header.number(message.headers, header.FORMAT) or header.CURRENT_FORMAT
    if version > header.CURRENT_FORMAT:
        raise ConfigError(
            f"dead letter {id} has format {version}, from a newer moorline: upgrade to replay it"
        )
    if queue is None:
        return None
    headers: dict[str, Any] = {header.REPLAY: id, header.ROUTING_KEY: name}
    if hops := header.hops(message.headers):
        headers[header.HOPS] = [hop | {"redelivered": False} for hop in hops]
    return copy_for(queue, message, dict.fromkeys(_FORGOTTEN_ON_REPLAY) | headers)


def time_of(message: Message) -> int | None:
    if seconds := header.number(message.headers, header.DEAD_AT):
        return seconds if seconds < 2**35 else None
    match message.header("x-death"):
        case [{"time": datetime() as time} | {"last-time": datetime() as time}, *_]:  # 0-9-1 or 1.0
            return seconds if 0 < (seconds := int(time.timestamp())) < 2**35 else None
    return None


def _subscription_of(queue: str, service: str) -> str | None:
    if queue.startswith(prefix := f"moorline.partition.{service}."):
        return queue.removeprefix(prefix).rpartition(".")[0]
    if queue.startswith(prefix := f"moorline.events.{service}."):
        return queue.removeprefix(prefix)
    return None


def _method_of(message: Message) -> str | None:
    """None unless it is a request."""
    try:
        return msgspec.json.decode(_enclosed(message.body) or b"", type=_Request).method[:255]
    except _NOT_JSON:
        return None


def _enclosed(body: bytes) -> bytes | None:
    """What is in oslo.messaging's envelope, in which all requests come."""
    with suppress(*_NOT_JSON):
        if b'"oslo.message"' in body:
            return msgspec.json.decode(body, type=_Envelope).request.encode()
    return None


def _origin(message: Message) -> tuple[str | None, str]:
    """The queue that it failed in, and the routing key that it was published with."""
    queue = header.text(message.headers, header.QUEUE)
    match message.header("x-death"):  # the broker moved it here, not a worker
        case [{"queue": str(origin), "routing-keys": [str(key), *_]}, *_]:
            return queue or origin, header.text(message.headers, header.ROUTING_KEY) or key
    return queue, routing_key_of(message)
