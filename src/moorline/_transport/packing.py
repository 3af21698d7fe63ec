"""A delivered message as bytes, for a temporary file. It comes back the same, type for type."""

from collections.abc import Callable
from datetime import datetime
from decimal import Decimal
from typing import Any

import msgspec
from msgspec import msgpack

from moorline._transport.amqp091.tables import Long
from moorline._transport.interface import Message

# The types of header that MessagePack would change. Each is kept as its text, under its index.
_EXTENSIONS: dict[type, Callable[[str], object]] = {
    Long: Long,
    Decimal: Decimal,
    datetime: datetime.fromisoformat,
}
_CODES = {kind: code for code, kind in enumerate(_EXTENSIONS)}
_PARSERS = list(_EXTENSIONS.values())
# The memory broker hands back a sender's own subclass of str or int.
_ENCODER = msgpack.Encoder(enc_hook=lambda it: "".join(it) if isinstance(it, str) else int(it))
_DECODER = msgpack.Decoder(ext_hook=lambda code, text: _PARSERS[code](str(text, "ascii")))


def pack(message: Message) -> bytes:
    marked = msgspec.structs.replace(message, headers=_marked(message.headers))
    return _ENCODER.encode(msgspec.structs.astuple(marked))


def unpack(packed: bytes) -> Message:
    return Message(*_DECODER.decode(packed))


def _marked(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: each if type(each) is str else _marked(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(_marked, value))
    code = _CODES.get(type(value))
    return value if code is None else msgpack.Ext(code, str(value).encode())
