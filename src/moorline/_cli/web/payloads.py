"""A message's body as text of a bounded length, whatever is in it. No I/O."""

import codecs
from contextlib import suppress
from typing import Literal, NamedTuple

import msgspec

from moorline import _json

_TEXT, _BINARY, _ROW = 32 * 1024, 512, 16


class Preview(NamedTuple):
    kind: Literal["JSON", "text", "binary"]
    text: str
    is_cut: bool


def preview(body: bytes) -> Preview:
    is_cut = len(body) > _TEXT
    if not is_cut:
        with suppress(ValueError, msgspec.DecodeError):
            _json.decode(body)  # which limits the depth, and so the indentation
            text = msgspec.json.format(body).decode()
            return Preview("JSON", text[: 4 * _TEXT], len(text) > 4 * _TEXT)
    with suppress(UnicodeDecodeError):
        text = codecs.getincrementaldecoder("utf-8")().decode(body[:_TEXT], final=not is_cut)
        if "\0" not in text:
            return Preview("text", text, is_cut)
    rows = (_row(at, body[at : at + _ROW]) for at in range(0, min(len(body), _BINARY), _ROW))
    return Preview("binary", "\n".join(rows), len(body) > _BINARY)


def _row(offset: int, row: bytes) -> str:
    letters = "".join(chr(byte) if 32 <= byte < 127 else "." for byte in row)
    return f"{offset:04x}  {row.hex(' '):{3 * _ROW}} {letters}"
