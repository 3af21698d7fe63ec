"""JSON text, within the limits on size and nesting."""

import codecs
import json
import math
import re
from typing import Any

import msgspec

from moorline._core.failures import Malformed, summary_of
from moorline._errors import InvalidMessage, TooLarge
from moorline._json import models

#: How deeply arrays and objects may nest in an event, an argument or a result.
MAX_DEPTH = 64
TOO_DEEP = f"arrays and objects nest more than {MAX_DEPTH} levels deep"

# Past so many bytes, it is quicker to look at a few values than to search their text.
_LONG, _FEW = 8192, 64
_WITHOUT_FLOATS = frozenset((str, bytes, int, bool, type(None)))

_MASK = b'"**********"'
_ASTERISK, _BRACKET, _BRACE = b"*[{"
_SECRET = re.compile(r"Secret\w*\(b?\W+\*{10}")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_ONE_BRACKET = bytes.maketrans(b"{}", b"[]")
_VALLEYS = [b"]" * size + b"[" * size for size in (32, 16, 8, 4, 2, 1)]


class Verbatim(float):
    """A number with a fraction or an exponent, which keeps the digits that it was written with.

    As an annotation it stands for any JSON value, whose such numbers are of this class.
    """

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text


def _dump(value: Any) -> Any:
    return msgspec.Raw(value.text) if type(value) is Verbatim else models.dump(value, "json")


dumps = msgspec.json.Encoder(enc_hook=_dump).encode
loads = msgspec.json.Decoder().decode
_loads_verbatim = msgspec.json.Decoder(float_hook=Verbatim).decode
_check_finite = json.JSONEncoder(allow_nan=False, skipkeys=True, default=str).encode


def encode(value: object, max_depth: int = MAX_DEPTH) -> bytes:
    """A user's value as JSON. Raises ``InvalidMessage`` or ``TooLarge``."""
    try:
        data = dumps(value)
        # msgspec writes NaN and infinity as null. To find is quicker than ``in``, for bytes.
        if not (len(data) > _LONG and _is_small_and_finite(value)) and data.find(b"null") >= 0:
            _check_finite(msgspec.to_builtins(value, enc_hook=_with_floats))
        if _ASTERISK in data and _MASK in data and _has_secret(value):
            raise ValueError(
                "Pydantic would send a secret as asterisks: give its field a serializer"
            )
    except RecursionError:
        raise TooLarge(TOO_DEEP) from None
    except Exception as error:  # properties and serializers raise what they like
        raise InvalidMessage(f"cannot encode as JSON: {summary_of(error)}") from None
    if nests_deeper(data, max_depth):
        raise TooLarge(TOO_DEEP)
    return data


def trimmed(data: bytes) -> bytes:
    """For JSON that is to be kept: msgspec leaves it in a block that is half as large again."""
    return bytes(memoryview(data)) if len(data) > _LONG else data


def model_as_plain(value: Any) -> Any:
    """For other formats' encoders: a Pydantic model as the values of its JSON."""
    if type(value) is not models.Upcast and not models.is_model(type(value)):
        raise TypeError(f"it has no form for a value of type {type(value).__qualname__}")
    return loads(encode(value))


def _is_small_and_finite(value: object) -> bool:
    """Whether it is a few plain values, of which none is NaN or infinity."""
    found = [value]
    for each in found:
        if (type(each) is dict or type(each) is list) and len(found) + len(each) <= _FEW:
            found += each.values() if isinstance(each, dict) else each
        elif not (type(each) in _WITHOUT_FLOATS or (type(each) is float and math.isfinite(each))):
            return False
    return True


def _with_floats(value: Any) -> Any:
    if type(value) is not models.Upcast and not models.is_model(type(value)):
        return None
    try:  # in its JSON mode, Pydantic has already made None of a NaN in an untyped field
        return models.dump(value, "python")
    except TypeError:  # a set of models, which only that mode can write
        return models.dump(value, "json")


def _has_secret(value: object) -> bool:
    def describe(each: Any) -> str:
        return "" if type(each) is Verbatim else repr(models.dump(each, "python"))

    return _SECRET.search(repr(msgspec.to_builtins(value, enc_hook=describe))) is not None


def check_size(body: bytes, limit: int) -> bytes:
    if len(body) > limit:
        raise TooLarge(f"the message takes {len(body)} bytes, and max_message_size is {limit}")
    return body


def decode(data: bytes, max_depth: int = MAX_DEPTH, verbatim: bool = False) -> Any:
    """Received JSON as plain values. Raises ``Malformed``."""
    if nests_deeper(data, max_depth):
        raise Malformed(TOO_DEEP)
    try:
        return (_loads_verbatim if verbatim else loads)(data.removeprefix(codecs.BOM_UTF8))
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise Malformed(f"not valid UTF-8 JSON: {error}") from None


def nests_deeper(data: bytes, limit: int) -> bool:
    """Whether JSON nests deeper than ``limit``, in linear time and without parsing it."""
    if data.find(_BRACKET, limit) < 0 and data.find(_BRACE, limit) < 0:  # quicker than to count
        return False
    if _openings(data, limit + 1) <= limit:
        return False
    if b"\\" in data:
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    # Most strings have no bracket, and go at once. No other quote changes sides.
    marks = data.translate(_ONE_BRACKET, _NOT_STRUCTURE).replace(b'""', b"")
    brackets = b"".join(marks.split(b'"')[::2])
    # Joining neighbours, "][", changes no depth. Each round about halves them, down to one nest.
    too_deep = b"[" * (limit + 1)
    while too_deep not in brackets:
        if b"][" not in brackets:
            return False
        for valley in _VALLEYS:
            brackets = brackets.replace(valley, b"")
    return True


def _openings(data: bytes, enough: int) -> int:
    """How many opening brackets it has, or at least ``enough``."""
    start = data[:_LONG]
    count = (_BRACKET in start and start.count(b"[")) + start.count(b"{")
    for bracket in b"[{" if len(data) > _LONG else b"":  # to find is far quicker than to count
        at = _LONG
        while count < enough and (at := data.find(bracket, at) + 1):
            count += 1
    return count
