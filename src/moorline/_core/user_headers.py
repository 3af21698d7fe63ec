"""Checks of the headers, ids and keys that users give a message."""

import re
from collections.abc import Mapping
from typing import Any

from moorline._core import header
from moorline._errors import InvalidMessage

HeaderValue = str | int | bool

_SHORT_TEXT = 255
_UNSTORABLE = re.compile("[\\0\\ud800-\\udfff]")
_SURROGATE = re.compile("[\\ud800-\\udfff]")
_INTEGERS = range(-(2**63), 2**63)


def header_table(
    headers: Mapping[str, HeaderValue] | None, key: str | None
) -> dict[str, Any] | None:
    table = {_check_header(name, value): value for name, value in (headers or {}).items()}
    if key is not None:
        table[header.KEY] = check_text("a key", key)
    return table or None


def check_text(what: str, text: object) -> str:
    if (
        not isinstance(text, str)
        or _UNSTORABLE.search(text)
        or not 0 < len(text.encode()) <= _SHORT_TEXT
    ):
        raise InvalidMessage(f"{what} is a string of 1 to {_SHORT_TEXT} bytes, not {text!r:.300}")
    return text


def _check_header(name: str, value: object) -> str:
    check_text("a header's name", name)
    if header.is_ours(name) or header.is_brokers(name):
        raise InvalidMessage(f"the header {name!r} belongs to moorline or to the broker")
    if not isinstance(value, str) and not (isinstance(value, int) and int(value) in _INTEGERS):
        raise InvalidMessage(f"the header {name!r} must be a string, a 64-bit integer or a boolean")
    if isinstance(value, str) and not value.isascii() and _SURROGATE.search(value):
        raise InvalidMessage(f"the header {name!r} is not valid Unicode")
    return name
