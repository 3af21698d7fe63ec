"""Bodies as oslo.messaging and kombu write them: maybe compressed, and not quite JSON."""

import bz2
import codecs
import json
import lzma
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

from kombu.utils import json as kombu_json

from moorline import _json
from moorline._codecs.compression import expand, expanded
from moorline._core import header
from moorline._errors import ConfigError
from moorline._json import Malformed
from moorline._transport.interface import Message

_HEADER = "compression"
_LZMA_MEMORY = 66 * 1024 * 1024  # what xz -9 needs. Otherwise the stream says how much to take.

# By kombu's name for each. What it calls gzip is a zlib stream.
_TYPES = {
    **dict.fromkeys(("gzip", "zlib"), "application/x-gzip"),
    **dict.fromkeys(("bz2", "bzip", "bzip2"), "application/x-bz2"),
    **dict.fromkeys(("lzma", "xz"), "application/x-lzma"),
}
_CODECS: dict[str, tuple[Callable[[bytes], bytes], Callable[[], Any]]] = {
    "application/x-gzip": (zlib.compress, zlib.decompressobj),
    "application/x-bz2": (bz2.compress, bz2.BZ2Decompressor),
    "application/x-lzma": (lzma.compress, partial(lzma.LZMADecompressor, memlimit=_LZMA_MEMORY)),
}
_loads_verbatim = partial(json.loads, parse_float=_json.Verbatim)


def check_compression(name: str | None) -> None:
    if name and name not in _TYPES:
        raise ConfigError(f"kombu_compression must be one of {', '.join(_TYPES)}, not {name!r}")


def compress(message: Message, name: str | None) -> Message:
    if name:
        message.headers = {**(message.headers or {}), _HEADER: _TYPES[name]}
        message.body = _CODECS[_TYPES[name]][0](message.body)
    return message


def plain_body(message: Message, max_size: int) -> bytes:
    if (kind := header.text(message.headers, _HEADER)) is None:
        return expanded(message, max_size).body
    if kind not in _CODECS:
        raise Malformed(f"it is compressed as {kind!r}, which is not supported")
    return expand(_CODECS[kind][1], message.body, max_size)


def decode(data: bytes, max_depth: int, verbatim: bool = False) -> Any:
    """As ``_json.decode``, but with NaN, which they write."""
    return _decode(_loads_verbatim if verbatim else json.loads, data, max_depth)


def decode_marked(data: bytes, max_depth: int, verbatim: bool = False) -> Any:
    """The same, with the dates and the like that kombu marks in a message without an envelope."""
    loads = partial(kombu_json.loads, _loads=_loads_verbatim) if verbatim else kombu_json.loads
    return _decode(loads, data, max_depth)


def _decode(loads: Callable[[bytes], Any], data: bytes, max_depth: int) -> Any:
    if _json.nests_deeper(data, max_depth):
        raise Malformed(f"arrays and objects nest more than {max_depth} levels deep")
    try:
        return loads(data.removeprefix(codecs.BOM_UTF8))
    except Exception as error:  # kombu's markers fail in many ways
        raise Malformed(f"not valid UTF-8 JSON: {error}") from None
