"""AMQP 1.0's typed values as Python's plain ones, and back."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import lru_cache
from itertools import chain
from typing import Any
from uuid import UUID

import proton

from moorline import _json
from moorline._errors import NotSent

HEADER, _, ANNOTATIONS, PROPERTIES, APPLICATION, DATA, SEQUENCE, VALUE, _ = range(0x70, 0x79)

_NAMES = (
    *("header:list", "delivery-annotations:map", "message-annotations:map", "properties:list"),
    *("application-properties:map", "data:binary", "amqp-sequence:list", "amqp-value:*"),
    "footer:map",
)
_CODES = {f"amqp:{name}": code for code, name in enumerate(_NAMES, HEADER)}
# Proton gives binary values as views of memory that it frees soon after.
_GETTERS = proton.Data.get_mappings | {proton.Data.BINARY: lambda data: bytes(data.get_binary())}
_EPOCH = datetime.fromtimestamp(0, UTC)
_MILLISECOND = timedelta(milliseconds=1)
# The width, the exponent's width, its bias, and the most digits.
_DECIMALS = {
    proton.decimal32: (32, 8, 101, 7),
    proton.decimal64: (64, 10, 398, 16),
    proton.decimal128: (128, 14, 6176, 34),
}
_MAX_VALUES = 2**16  # what Proton takes in one section
_SECTION_COST = 16  # in values

_SECTION = struct.Struct(">HBBII")  # two for its descriptor; list or map; size; count
_SMALL_NUMBER, _LIST, _MAP, _NULL, _SHORT_STRING = 0x53, 0xD0, 0xD1, b"\x40", b"\xa1"
_FEW = 256
# Equal values of one of these types have equal bytes.
_EXACT = frozenset((type(None), bool, int, str, proton.symbol)).union(
    (proton.timestamp, proton.int32, proton.ubyte, proton.uint)
)

#: What reading or writing a value can raise, when it is not one that AMQP and Python both have.
ERRORS = (proton.ProtonException, ValueError, TypeError, KeyError, OverflowError, RecursionError)


def section_code(payload: memoryview) -> int:
    if payload[0] != 0:
        raise ValueError("it is not made of AMQP sections")
    descriptor, _ = _read(payload[1:])
    return _CODES[descriptor] if isinstance(descriptor, str) else int(descriptor)


def read_section(payload: memoryview) -> tuple[Any, memoryview]:
    """The value of the first section, and what follows it."""
    section, size = _read(payload)
    return section.value, payload[size:]


def read_sections(payload: bytes) -> dict[int, Any]:
    sections, rest = {}, memoryview(payload)
    while rest:
        code = section_code(rest)
        sections[code], rest = read_section(rest)
    return sections


def write_sections(*sections: tuple[int, Any]) -> bytes:
    return b"".join([_section(code, value) for code, value in sections])


def symbols(field: Any) -> Sequence[str]:
    """A field that can hold several symbols may hold one bare."""
    return [field] if isinstance(field, str) else list(field or ())


def plain(value: Any) -> Any:
    """A value that AMQP 0-9-1 can carry too."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, proton.timestamp):
        with suppress(OverflowError):  # some mean "never", and stay numbers
            return _EPOCH + int(value) * _MILLISECOND
    if (layout := _DECIMALS.get(type(value))) is not None:
        return str(_decimal(int.from_bytes(value) if isinstance(value, bytes) else value, *layout))
    if isinstance(value, dict):
        return {str(key): plain(each) for key, each in value.items()}
    if isinstance(value, list | proton.Array):
        return [plain(each) for each in value]
    if isinstance(value, proton.Described):
        return plain(value.value)
    if isinstance(value, bytes):
        return bytes(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    return str(value)[:]  # a symbol is its own str()


def _decimal(bits: int, width: int, exponent_width: int, bias: int, digits: int) -> Decimal:
    """Proton gives only the bits: IEEE 754's decimal, with a binary integer as its coefficient."""
    sign, rest = divmod(int(bits) % 2**width, 2 ** (width - 1))
    if (special := rest >> (width - 6)) >= 0b11110:
        return Decimal("NaN" if special & 1 else "-Infinity" if sign else "Infinity")
    size, implied = width - 1 - exponent_width, 0
    if special >= 0b11000:  # the exponent moves two bits down, and the coefficient starts with 100
        size, implied = size - 2, 1 << size
    exponent, coefficient = (rest >> size) % 2**exponent_width, implied | rest % 2**size
    return Decimal(
        f"{'-' * sign}{coefficient if coefficient < 10**digits else 0}E{exponent - bias}"
    )


def typed(value: Any) -> Any:
    """A header's value for Proton. Small integers take 32 bits, which JMS reads as either type."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        if int(value) >= 2**63:
            return proton.ulong(value)
        return proton.int32(value) if -(2**31) <= value < 2**31 else int(value)
    if isinstance(value, dict):
        return {key: typed(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [typed(each) for each in value]
    if isinstance(value, datetime):
        return proton.timestamp((value.astimezone(UTC) - _EPOCH) // _MILLISECOND)
    return str(value) if isinstance(value, str | Decimal | UUID) else value


def as_json(body: bytes) -> bytes:
    """Text or bytes, as JMS sends them, are the JSON itself. Any other value is the payload."""
    try:
        found = list(_body_values(memoryview(body)))
        [value] = found if section_code(memoryview(body)) == VALUE else [list(chain(*found))]
        if isinstance(value, bytes | str):
            return value.encode() if isinstance(value, str) else value
        return _json.encode(value)
    except (*ERRORS, IndexError, NotSent) as error:
        text = f"its AMQP 1.0 body is damaged, or has over 65,000 values: {error}"
        raise _json.Malformed(text) from None


def _body_values(rest: memoryview) -> Iterator[Any]:
    """Counted over all sections, since a few bytes of an array can stand for many values."""
    room = _MAX_VALUES
    while rest and section_code(rest) in (SEQUENCE, VALUE):
        value, rest = read_section(rest)
        if (room := room - _SECTION_COST - _count(value)) < -_SECTION_COST:
            raise ValueError("there are too many")
        yield plain(value)


def _count(value: Any) -> int:
    if isinstance(value, proton.Described):
        return _count(value.value)
    if isinstance(value, dict):
        if len(set(map(str, value))) < len(value):
            raise ValueError("two keys of a map are the same as text")
        return 1 + sum(map(_count, value.values()))
    return 1 + sum(map(_count, value)) if isinstance(value, list | proton.Array) else 1


def _section(code: int, value: Any) -> bytes:
    """Proton's own bytes. A flat list or map is put together here, which is much quicker."""
    is_map = type(value) is dict
    items = list(chain(*value.items()) if is_map else value if type(value) is list else ())
    if not (0 < len(items) < _FEW and _EXACT.issuperset(map(type, items))):
        return _write(proton.Described(proton.ulong(code), value))
    packed, kind = b"".join(map(_item, items)), _MAP if is_map else _LIST
    return _SECTION.pack(_SMALL_NUMBER, code, kind, len(packed) + 4, len(items)) + packed


def _item(value: Any) -> bytes:
    if value is None:
        return _NULL
    if type(value) is not str:
        return _write_common(value)
    text = value.encode()  # ids differ each time
    return _SHORT_STRING + len(text).to_bytes() + text if len(text) < 256 else _write(value)


def _write(value: Any) -> bytes:
    data = proton.Data()
    data.put_object(value)
    return bytes(data.encode())


_write_common = lru_cache(maxsize=1024, typed=True)(_write)


def _read(payload: memoryview) -> tuple[Any, int]:
    data = proton.Data()
    data.get_mappings = _GETTERS
    size = data.decode(payload)
    data.rewind()
    data.next()
    return data.get_object(), size
