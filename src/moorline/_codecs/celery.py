"""Celery's task messages, in its protocol 2, and the results of its ``rpc://`` backend."""

import base64
import json
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, time
from decimal import Decimal
from hashlib import sha256
from typing import Any
from uuid import UUID

import msgspec

from moorline import _json
from moorline._codecs import plain
from moorline._codecs.base import Contents, MessageCodec, media_type
from moorline._codecs.compression import expand
from moorline._core import failures, header
from moorline._errors import InvalidMessage, TooLarge
from moorline._transport.interface import Message

_WORKFLOWS = {"chord": "chord", "chain": "chain", "callbacks": "link", "errbacks": "link_error"}
_RESERVED = {"timelimit", "compression", "stamps", "stamped_headers"}
_LONGEST_CHAIN = 100
_ZLIB = "application/x-gzip"  # which is kombu's name for it
_DEPTH = _json.MAX_DEPTH + 2  # an argument is inside two containers

# kombu writes these as {"__type__": NAME, "__value__": ...}. A datetime is a date too.
_WRITERS: dict[type, tuple[str, Callable[[Any], Any]]] = {
    datetime: ("datetime", datetime.isoformat),
    date: ("date", date.isoformat),
    time: ("time", time.isoformat),
    Decimal: ("decimal", str),
    UUID: ("uuid", lambda value: {"hex": value.hex}),
    **dict.fromkeys((bytes, bytearray), ("base64", lambda value: base64.b64encode(value).decode())),
}
_READERS: dict[str, Callable[[Any], Any]] = {
    "datetime": datetime.fromisoformat,
    "date": lambda text: datetime.fromisoformat(text).date(),
    "time": time.fromisoformat,
    "decimal": Decimal,
    "uuid": lambda fields: UUID(fields["hex"]),
    "base64": base64.b64decode,
    "bytes": str.encode,
}


@dataclass(frozen=True, slots=True)
class Task:
    args: list[Any]
    kwargs: dict[str, Any]
    eta: float | None  # in seconds since 1970, by its sender's clock
    expires: float | None


class Unsupported(_json.Malformed):
    """``followers`` are the later tasks of its chain, with only what a result is addressed by."""

    def __init__(self, feature: str, followers: Sequence[Message] = ()) -> None:
        super().__init__(f"it is a Celery task with {feature}, which moorline does not honour")
        self.followers = followers


class Celery(MessageCodec):
    name, content_type = "celery", "application/json"
    is_for_tasks = True

    def body_of(self, message: Message, max_size: int) -> bytes:
        if (compression := message.header("compression")) is None:
            return super().body_of(message, max_size)
        if compression != _ZLIB:
            raise Unsupported(f"compression {compression!r}")
        return expand(zlib.decompressobj, message.body, max_size)

    def write(self, message: Message, payload: Any) -> None:
        if message.type is None:
            raise InvalidMessage("a Celery task needs its name: give it as name=")
        arguments = {} if payload is None else _as_builtins(payload)
        if not isinstance(arguments, list | tuple | dict):
            raise InvalidMessage(
                "a Celery task's payload is a list of arguments, or a mapping or record of them, "
                f"and not {type(payload).__name__}"
            )
        args, kwargs = ([], arguments) if isinstance(arguments, dict) else (arguments, {})
        _check_headers(message.headers or {})
        id = message.message_id
        own = {"lang": "py", "task": message.type, "id": id}
        message.headers = {"root_id": id, "retries": 0} | (message.headers or {}) | own
        message.body = _dumps([args, kwargs, dict.fromkeys(_WORKFLOWS)])
        message.correlation_id, message.content_encoding = id, "utf-8"

    def read(self, message: Message, body: bytes) -> Contents:
        kind, headers = media_type(message), message.headers or {}
        name, id = header.text(headers, "task"), header.text(headers, "id")
        if not name or not id:
            raise _json.Malformed("it is not a task of Celery's protocol 2: it has no task or id")
        if isinstance(limits := headers.get("timelimit"), list) and any(limits):
            raise Unsupported("time_limit or soft_time_limit")
        if kind not in (self.content_type, *plain.MSGPACK_TYPES):
            raise Unsupported(f"the serializer of {kind!r}")
        match _loads(body) if kind == self.content_type else plain.unpack(body):
            case [list(args), dict(kwargs), dict() | None as embedded]:
                for key in filter((get := (embedded or {}).get), _WORKFLOWS):
                    raise Unsupported(f"a {_WORKFLOWS[key]}", list(_followers(get("chain"))))
                times = _time(headers, "eta"), _time(headers, "expires")
                # Clients choose ids such as "nightly", and use them again with other arguments.
                return Contents(
                    name, id, Task(args, kwargs, *times), source=sha256(body).hexdigest()
                )
        raise _json.Malformed("its body is not Celery's [args, kwargs, embed]")

    def converter(self, annotation: Any, where: str) -> _json.Converter:
        return _json.converter(annotation, where, native=True)


def reply_to(task: Message) -> str | None:
    """The queue of the client that waits for its result, if one may."""
    wanted = header.text(task.headers, "id") and not task.header("ignore_result")
    return task.reply_to if wanted and isinstance(task.reply_to, str) else None


def success(task: Message, result: Any) -> bytes:
    """Raises ``NotSent``."""
    return _result(
        task, "SUCCESS", result if type(result) in _json.SCALARS else _as_builtins(result)
    )


def failure(task: Message, error: BaseException) -> bytes:
    """Its client makes the exception again from its class's name and its arguments."""
    args = error.args if 0 < len(error.args) < 10 and all(map(_is_short, error.args)) else None
    described = _error(
        type(error).__module__, type(error).__qualname__, *args or [failures.message_of(error)]
    )
    return _result(task, "FAILURE", described, failures.traceback_of(error))


def refusal(task: Message, reason: str) -> bytes:
    return _result(task, "FAILURE", _error("celery.exceptions", "InvalidTaskError", reason))


def revocation(task: Message) -> bytes:
    return _result(task, "REVOKED", _error("celery.exceptions", "TaskRevokedError", "expired"))


def result_message(task: Message, queue: str, body: bytes) -> Message:
    id = task.header("id")
    return Message("", queue, body, content_encoding="utf-8", correlation_id=id, delivery_mode=1)


def _result(task: Message, status: str, result: Any, traceback: str | None = None) -> bytes:
    id = task.header("id")
    return _dumps(
        {"task_id": id, "status": status, "result": result, "traceback": traceback, "children": ()}
    )


def _is_short(value: Any) -> bool:
    if type(value) is int:
        return value.bit_length() <= 64
    return len(value) < 2000 if type(value) is str else type(value) in _json.SCALARS


def _error(module: str, name: str, *args: Any) -> dict[str, Any]:
    return {"exc_module": module, "exc_type": name, "exc_message": args}


def _followers(chain: Any) -> Iterator[Message]:
    for signature in chain[:_LONGEST_CHAIN] if isinstance(chain, list) else ():
        match signature:
            case {"options": {"task_id": str(id), "reply_to": str(queue)}}:
                yield Message("", "", b"", headers={"id": id}, reply_to=queue)


def _check_headers(headers: dict[str, Any]) -> None:
    """A wrong one of its own can stop a Celery worker, each time that it is delivered."""
    if "countdown" in headers:
        raise InvalidMessage("Celery has no header countdown: give eta, in ISO 8601")
    for name in headers.keys() & _RESERVED:
        raise InvalidMessage(f"Celery's header {name} cannot be given")
    if type(headers.get("retries", 0)) is not int:
        raise InvalidMessage("Celery's header retries is a whole number")
    try:
        _time(headers, "eta"), _time(headers, "expires")
    except _json.Malformed as error:
        raise InvalidMessage(f"cannot send the task: {error}") from None


def _time(headers: dict[str, Any], name: str) -> float | None:
    if (text := headers.get(name)) is None:
        return None
    try:
        moment = datetime.fromisoformat(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (TypeError, ValueError, OverflowError):
        raise _json.Malformed(f"its {name}, {text!r:.60}, is not a time in ISO 8601") from None


def _as_builtins(value: Any) -> Any:
    try:
        return msgspec.to_builtins(value, builtin_types=_WRITERS, enc_hook=_json.model_as_plain)
    except RecursionError:
        raise TooLarge(_json.TOO_DEEP) from None
    except Exception as error:  # properties and serializers raise what they like
        raise InvalidMessage(f"cannot encode for Celery: {failures.summary_of(error)}") from None


def _write_typed(value: Any) -> dict[str, Any]:
    name, write = next(each for kind, each in _WRITERS.items() if isinstance(value, kind))
    return {"__type__": name, "__value__": write(value)}


def _read_typed(fields: dict[str, Any]) -> Any:
    if len(fields) != 2 or fields.keys() != {"__type__", "__value__"}:
        return fields
    if (name := fields["__type__"]) not in _READERS:
        raise ValueError(f"{name!r:.60} is not one of kombu's own types")
    return _READERS[name](fields["__value__"])


_encode = json.JSONEncoder(separators=(",", ":"), default=_write_typed).encode
_decode = json.JSONDecoder(object_hook=_read_typed).decode


def _dumps(value: Any) -> bytes:
    try:
        body = _encode(value).encode()
    except (TypeError, ValueError) as error:
        raise InvalidMessage(f"cannot encode for Celery: {error}") from None
    if _json.nests_deeper(body, _DEPTH):
        raise TooLarge(_json.TOO_DEEP)
    return body


def _loads(body: bytes) -> Any:
    """As kombu does, with the standard library, which knows NaN."""
    if _json.nests_deeper(body, _DEPTH):
        raise _json.Malformed(_json.TOO_DEEP)
    try:
        return _decode(body.decode())
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise _json.Malformed(f"not valid JSON of Celery's: {error}") from None
