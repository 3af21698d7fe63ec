"""Requests and replies as oslo.messaging writes them: JSON inside a JSON envelope."""

import json
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal

import msgspec

from moorline import _json
from moorline._core import header, versions
from moorline._core.ids import new_id
from moorline._errors import (
    InvalidArguments,
    InvalidMessage,
    InvalidResult,
    NoSuchMethod,
    OutcomeUnknown,
    RemoteError,
    UnsupportedVersion,
)
from moorline._json import Malformed
from moorline._transport.interface import Message

_CONTEXT = "_context_"
_NOTE = "_moorline_note"
_QUARANTINED = "_moorline_quarantined"
_CLOCK_TO = "_moorline_clock_to"
_OF_A_REQUEST = "version", "namespace", "_unique_id", "_msg_id", "_reply_q"
_OWN_LEVELS = 2  # an argument sits inside the message's object and its "args"
_SURROGATE = re.compile("[\\ud800-\\udfff]")  # which no reply could carry back

# Failures that a worker reports in place of running a method. The module tells them from an
# exception of the same name that a method raised.
_MODULES: dict[type[RemoteError], str] = {
    NoSuchMethod: "oslo_messaging.rpc.dispatcher",
    UnsupportedVersion: "oslo_messaging.rpc.dispatcher",
    InvalidArguments: "moorline.dispatcher",
    InvalidResult: "moorline.dispatcher",
}
_KINDS = {(module, kind.__name__): kind for kind, module in _MODULES.items()}
_UNKNOWN = "moorline.dispatcher", "OutcomeUnknown"


Decode = Callable[[bytes, int, bool], Any]


class _Envelope(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    version: Literal["2.0"] = msgspec.field(name="oslo.version")
    message: str = msgspec.field(name="oslo.message")


_usual_envelope = msgspec.json.Decoder(_Envelope).decode


class Fields(dict[str, Any]):
    """A message's object, with the means to parse it again."""

    __slots__ = ("source",)

    source: tuple[Decode, bytes, int]


class Request(msgspec.Struct, gc=False):
    method: str
    arguments: dict[str, Any]
    version: str
    namespace: str | None
    id: str | None
    call_id: str | None  # a cast has neither this nor a reply queue
    reply_queue: str | None
    monitor: float | None
    fields: dict[str, Any]


class Reply(msgspec.Struct):
    call_id: str
    ending: bool  # otherwise it only says that the call is alive
    result: Any
    failure: RemoteError | OutcomeUnknown | None
    note: str | None
    quarantined: bool
    fields: dict[str, Any]


def context_fields(context: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{_CONTEXT}{key}": msgspec.Raw(_json.encode(value)) for key, value in context.items()}


def request_body(fields: dict[str, Any], method: str, arguments: dict[str, Any]) -> bytes:
    args = msgspec.Raw(_json.encode(arguments, _json.MAX_DEPTH + 1))
    try:
        return envelope(_json.dumps({"method": method, "args": args, **fields}).decode())
    except UnicodeEncodeError:
        raise InvalidMessage("a method, namespace or context key is not valid Unicode") from None


def parse_request(fields: dict[str, Any]) -> Request:
    method, arguments = fields.get("method"), fields.get("args", {})
    if not isinstance(method, str):
        raise Malformed("it names no method")
    if not isinstance(arguments, dict):
        raise Malformed("its args are not an object")
    version, namespace, id, call_id, reply_queue = _texts(fields, _OF_A_REQUEST)
    if call_id is not None:
        _check_address(reply_queue)
    monitor = fields.get("_timeout")
    return Request(
        method,
        arguments,
        version or versions.DEFAULT,
        namespace,
        id or call_id,
        call_id,
        call_id and reply_queue,
        monitor if monitor and isinstance(monitor, int | float) and 0 < monitor < 1e9 else None,
        fields,
    )


def return_address(
    message: Message, unwrap: Callable[[Message], dict[str, Any]]
) -> tuple[str | None, str | None]:
    """The call id and reply queue of a request that is no good, if they can still be found."""
    if isinstance(message.reply_to, str) and message.message_id:
        return message.message_id, message.reply_to
    try:
        return _address(unwrap(message))
    except Malformed:
        return None, None


def result_body(call_id: str, result: bytes) -> bytes:
    return _reply(call_id, {"result": msgspec.Raw(result), "failure": None, "ending": True})


def failure_body(call_id: str, error: RemoteError) -> bytes:
    failure = {
        "class": error.exc_type,
        "module": error.module,
        "message": error.message,
        "tb": error.traceback.splitlines(keepends=True),
        "args": [error.message],
        "kwargs": {},
    }
    return described_failure_body(call_id, _json.dumps(failure | error._fields).decode())


def described_failure_body(call_id: str, failure: str) -> bytes:
    return _reply(call_id, {"result": None, "failure": failure, "ending": True})


def progress_body(call_id: str, note: str | None = None, quarantined: bool = False) -> bytes:
    """A ``note`` tells one of our own callers why this worker will not be answering."""
    fields = {"result": None, "failure": None, "ending": False, _NOTE: note}
    return _reply(call_id, fields | {_QUARANTINED: True} if quarantined else fields)


def clock_question(id: str, queue: str) -> bytes:
    """Asks a caller to send its time of day to a queue. It looks like a reply to no call."""
    return _reply(id, {"result": None, "failure": None, "ending": False, _CLOCK_TO: queue})


def clock_answer(question: Reply, now: float) -> Message | None:
    """None if it is no such question."""
    if not isinstance(queue := question.fields.get(_CLOCK_TO), str):
        return None
    return Message("", queue, b"", question.call_id, {header.CLOCK: math.ceil(now * 1000)})


def parse_reply(fields: dict[str, Any]) -> Reply:
    (call_id, note), failure = _texts(fields, ("_msg_id", _NOTE)), fields.get("failure")
    if failure is not None and not isinstance(failure, str):
        raise Malformed("its failure is not a string")
    if call_id is None:
        raise Malformed("it has no _msg_id")
    return Reply(
        call_id,
        bool(fields.get("ending")),
        fields.get("result"),
        _parse_failure(failure) if failure else None,
        note,
        _QUARANTINED in fields,
        fields,
    )


def refusal(kind: type[RemoteError], message: str) -> RemoteError:
    return kind(kind.__name__, message, _MODULES[kind])


def outcome_unknown(why: str) -> RemoteError:
    """A failure that the caller raises as ``OutcomeUnknown``."""
    return RemoteError(_UNKNOWN[1], why, _UNKNOWN[0])


def _parse_failure(text: str) -> RemoteError | OutcomeUnknown:
    try:
        fields = json.loads(text)  # oslo.messaging writes NaN, and halves of surrogate pairs
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise Malformed("its failure is not a JSON object")
    name, module, lines = str(fields.get("class")), str(fields.get("module")), fields.get("tb")
    if (module, name) == _UNKNOWN:
        return OutcomeUnknown(str(fields.get("message")))
    traceback = "".join(map(str, lines)) if isinstance(lines, list) else str(lines or "")
    error = _KINDS.get((module, name), RemoteError)(
        name, str(fields.get("message")), module, traceback
    )
    error._fields = fields
    return error


def _address(fields: dict[str, Any]) -> tuple[str | None, str | None]:
    call_id, reply_queue = _texts(fields, ("_msg_id", "_reply_q"))
    if call_id is not None:
        _check_address(reply_queue)
    return call_id, call_id and reply_queue


def _check_address(reply_queue: str | None) -> None:
    if not (reply_queue and len(reply_queue.encode()) <= 255):
        raise Malformed("it is a call with no usable _reply_q")


def _texts(fields: dict[str, Any], keys: tuple[str, ...]) -> list[str | None]:
    values = []
    for key in keys:
        if (value := fields.get(key)) is not None and not (
            type(value) is str
            and len(value) <= 1000
            and (value.isascii() or not _SURROGATE.search(value))
        ):
            raise Malformed(f"its {key} is not a short string")
        values.append(value)
    return values


def _reply(call_id: str, fields: dict[str, Any]) -> bytes:
    fields["_msg_id"], fields["_unique_id"] = call_id, new_id()
    return envelope(_json.dumps(fields).decode())


def envelope(inner: str) -> bytes:
    return _json.trimmed(_json.dumps(_Envelope("2.0", inner)))


def unwrap(body: bytes, decode: Decode = _json.decode, max_depth: int = _json.MAX_DEPTH) -> Fields:
    max_depth += _OWN_LEVELS
    text, found = _opened(body, decode, max_depth)
    if not isinstance(found, dict):
        raise Malformed("it is not a JSON object")
    fields = Fields(found)
    fields.source = decode, text, max_depth
    return fields


def _opened(body: bytes, decode: Decode, max_depth: int) -> tuple[bytes, Any]:
    """The text in the envelope, or the body itself if it has none, and its value."""
    try:  # nothing can nest in the usual one, which saves a pass over every message
        text = _usual_envelope(body).message.encode()
    except (ValueError, msgspec.DecodeError):
        found = decode(body, max_depth, False)
        if not (isinstance(found, dict) and "oslo.version" in found and "oslo.message" in found):
            return body, found
        if found["oslo.version"] != "2.0" or not isinstance(found["oslo.message"], str):
            raise Malformed("its envelope is not version 2.0") from None
        text = found["oslo.message"].encode("utf-8", "surrogatepass")
    return text, decode(text, max_depth, False)


def reread(fields: dict[str, Any], key: str) -> Any:
    """One of the fields that ``unwrap`` gave, with every digit of its numbers."""
    assert isinstance(fields, Fields)
    decode, text, max_depth = fields.source
    return decode(text, max_depth, True).get(key)


def context_of(fields: dict[str, Any]) -> dict[str, Any]:
    return {k.removeprefix(_CONTEXT): v for k, v in fields.items() if k.startswith(_CONTEXT)}
