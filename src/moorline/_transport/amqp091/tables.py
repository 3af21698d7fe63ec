"""Field tables, such as a message's headers, as RabbitMQ reads and writes them. No I/O.

pika 1.3, which OpenStack pins, rounds floats, misreads negative integers and has no limit on
nesting. tests/transport/test_frames.py holds these bytes to those of a later pika.
"""

import calendar
import math
import struct
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import lru_cache
from typing import Any

MAX_DEPTH = 32

#: What either direction raises for a table that it cannot take.
ERRORS = ValueError, IndexError, struct.error

_SIZE, _DECIMAL, _SECONDS = struct.Struct(">I"), struct.Struct(">Bi"), struct.Struct(">Q")
_NUMBERS = {
    ord(kind): struct.Struct(f">{code}")
    for kind, code in zip("tbBsUuIilLfd", "?bBhhHiIqqfd", strict=True)
}
_STRING, _VOID = b"SV"
_EXACT = frozenset((str, bool, int))  # equal values of one of these types have equal bytes
_EPOCH = datetime.fromtimestamp(0, UTC)


class Long(int):
    """Written in 64 bits, however small it is. RabbitMQ ignores some arguments otherwise."""


def short_string(text: str | bytes) -> bytes:
    encoded = text.encode() if isinstance(text, str) else text
    if not isinstance(encoded, bytes) or len(encoded) > 255:
        raise ValueError(f"{text!r:.60} is not text within the limit of 255 bytes")
    return len(encoded).to_bytes() + encoded


def text_or_bytes(packed: bytes) -> Any:
    try:
        return packed.decode()
    except UnicodeDecodeError:
        return packed


_name = lru_cache(maxsize=1024)(text_or_bytes)
common_string = lru_cache(maxsize=1024)(short_string)


def encode(table: Mapping[Any, Any], depth: int = 0) -> bytes:
    _check_depth(depth)
    return _sized(b"".join([common_string(k) + _encode(v, depth + 1) for k, v in table.items()]))


def decode(packed: bytes, at: int, depth: int = 0) -> tuple[dict[Any, Any], int]:
    """The table that starts there, and where it ends."""
    _check_depth(depth)
    table, (at, end) = {}, span(packed, at)
    while at < end:
        name = _name(packed[at + 1 : (at := at + 1 + packed[at])])
        # Most values are strings or void, and Celery sends twenty with each task.
        if (kind := packed[at]) == _STRING:
            start = at + 5
            at = start + _SIZE.unpack_from(packed, at + 1)[0]
            table[name] = text_or_bytes(packed[start:at])
        elif kind == _VOID:
            table[name], at = None, at + 1
        else:
            table[name], at = _decode(packed, at, depth + 1)
    return table, end


def span(packed: bytes, at: int) -> tuple[int, int]:
    """Where the contents of a table, array or long string start and end."""
    return at + 4, at + 4 + _SIZE.unpack_from(packed, at)[0]


def _encode(value: Any, depth: int) -> bytes:
    if isinstance(value, str):
        return b"S" + _sized(value.encode())
    if isinstance(value, dict):
        if depth <= MAX_DEPTH and _EXACT.issuperset(map(type, value.values())):
            return _flat_table(tuple(value), *value.values())
        return b"F" + encode(value, depth)
    if isinstance(value, list):
        _check_depth(depth)
        return b"A" + _sized(b"".join([_encode(each, depth + 1) for each in value]))
    if isinstance(value, bool):
        return b"t\1" if value else b"t\0"
    if isinstance(value, int):
        is_short = -(2**31) <= value < 2**31 and not isinstance(value, Long)
        return struct.pack(">ci", b"I", value) if is_short else struct.pack(">cq", b"l", value)
    if isinstance(value, bytes):
        return b"x" + _sized(value)
    if isinstance(value, float) and math.isfinite(value):  # RabbitMQ 3 disconnects on NaN
        return struct.pack(">cd", b"d", value)
    if isinstance(value, Decimal) and value.is_finite() and -256 < value.adjusted() < 10:
        sign, digits, exponent = value.as_tuple()
        whole = Decimal((sign, digits, max(0, int(exponent))))
        return b"D" + _DECIMAL.pack(max(0, -int(exponent)), int(whole))
    if isinstance(value, datetime):
        return b"T" + _SECONDS.pack(calendar.timegm(value.utctimetuple()))
    if value is None:
        return b"V"
    raise ValueError(f"it has no form for this {type(value).__name__}")


@lru_cache(maxsize=64, typed=True)
def _flat_table(names: tuple[Any, ...], *values: object) -> bytes:
    """Such as the record of a hop, which is the same in message after message."""
    return b"F" + encode(dict(zip(names, values, strict=True)))


def _decode(packed: bytes, at: int, depth: int) -> tuple[Any, int]:
    kind, at = packed[at], at + 1
    if (number := _NUMBERS.get(kind)) is not None:
        [value] = number.unpack_from(packed, at)
        return Long(value) if kind in b"lL" else value, at + number.size
    match chr(kind):
        case "S" | "x" as letter:
            start, end = span(packed, at)
            return text_or_bytes(packed[start:end]) if letter == "S" else packed[start:end], end
        case "F":
            return decode(packed, at, depth)
        case "A":
            _check_depth(depth)
            items, (at, end) = [], span(packed, at)
            while at < end:
                item, at = _decode(packed, at, depth + 1)
                items.append(item)
            return items, end
        case "T":
            [seconds] = _SECONDS.unpack_from(packed, at)
            with suppress(OverflowError):  # some clients write milliseconds
                return _EPOCH + timedelta(seconds=seconds), at + 8
            return seconds, at + 8
        case "D":
            places, whole = _DECIMAL.unpack_from(packed, at)
            return Decimal(f"{whole}E-{places}"), at + _DECIMAL.size
        case "V":
            return None, at
    raise ValueError(f"a field is of the unknown type {chr(kind)!r}")


def _sized(packed: bytes) -> bytes:
    return _SIZE.pack(len(packed)) + packed


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"tables and arrays nest more than {MAX_DEPTH} deep")
