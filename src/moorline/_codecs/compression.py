"""Compressed bodies, expanded in bounded time and memory."""

import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec.structs import replace

from moorline._json import Malformed
from moorline._transport.interface import Message

_CHUNK = 16 * 1024
_MAX_STREAMS = 4096

# RabbitMQ takes no larger message, so this limit means none. A small message must not fill it.
_UNLIMITED = 512 * 1024 * 1024
_ALWAYS_ALLOWED, _MAX_RATIO = 32 * 1024 * 1024, 100

_BY_ENCODING: dict[str, Callable[[], Any]] = {
    **dict.fromkeys(("gzip", "x-gzip"), partial(zlib.decompressobj, zlib.MAX_WBITS | 16)),
    "deflate": zlib.decompressobj,
}


def expanded(message: Message, max_size: int) -> Message:
    """The message without the compression that its ``content_encoding`` names, if any."""
    if (encoding := message.content_encoding) is None or encoding == "utf-8":
        return message
    # Spring AMQP adds the character set: "gzip, UTF-8" or "gzip:UTF-8".
    name = str(encoding).replace(":", ",").partition(",")[0].strip().lower()
    if name not in _BY_ENCODING:
        return message
    body = expand(_BY_ENCODING[name], message.body, max_size)
    return replace(message, body=body, content_encoding=None)


def expand(start: Callable[[], Any], body: bytes, max_size: int) -> bytes:
    """Raises ``Malformed``. Streams may follow one another, as parallel compressors write them."""
    if max_size >= _UNLIMITED:
        max_size = min(max_size, max(_ALWAYS_ALLOWED, _MAX_RATIO * len(body)))
    parts, room, at = [], max_size, 0
    for _ in range(_MAX_STREAMS):
        stream = start()
        while not stream.eof:
            if at >= len(body):
                raise Malformed("it cannot be decompressed: it is cut short")
            chunk = body[at : at + _CHUNK]  # since what follows a stream's end is copied
            try:
                parts.append(stream.decompress(chunk, room + 1))
            except Exception as error:  # each library has its own, and memory may run out
                raise Malformed(f"it cannot be decompressed: {error!r}") from None
            at, room = at + len(chunk), room - len(parts[-1])
            if room < 0:
                raise Malformed(f"it decompresses to more than the limit, {max_size} bytes")
        at -= len(stream.unused_data)
        if at == len(body):
            return b"".join(parts)
    raise Malformed(f"it is made of more than {_MAX_STREAMS} compressed streams")
