"""The codec that a user has named. Those that are seldom used are imported on demand."""

from functools import cache
from inspect import iscoroutinefunction

from moorline._codecs import plain
from moorline._codecs.base import NO_PICKLE, Codec, MessageCodec
from moorline._errors import ConfigError

CodecLike = str | Codec | MessageCodec

_PLAIN = {
    each.name: each for each in (plain.JSON, plain.MessagePack(), plain.Bytes(), plain.Text())
}


def lookup(codec: CodecLike) -> MessageCodec:
    if isinstance(codec, str):
        return _named(codec)
    if isinstance(codec, MessageCodec):
        return codec
    if isinstance(codec, Codec):
        if iscoroutinefunction(codec.encode) or iscoroutinefunction(codec.decode):
            raise ConfigError(f"the methods of {type(codec).__name__} cannot be async")
        return plain.Custom(codec)
    raise ConfigError(f"codec takes a name or an instance of moorline.Codec, not {codec!r:.100}")


def for_content_type(content_type: str | None) -> list[MessageCodec]:
    """Those that a watcher tries. Other publishers label JSON with all kinds of types."""
    found = str(content_type).lower()
    if found in plain.MSGPACK_TYPES:
        return [_named("msgpack")]
    if found.startswith("application/cloudevents"):
        return [_named("cloudevents")]
    return [plain.JSON, _named("text")] if found.startswith("text/") else [plain.JSON]


@cache
def _named(name: str) -> MessageCodec:
    if name == "cloudevents":
        from moorline._codecs.cloudevents import CloudEvents

        return CloudEvents()
    if name == "celery":
        from moorline._codecs.celery import Celery

        return Celery()
    if name == "pickle":
        raise ConfigError(f"there is no pickle codec: {NO_PICKLE}")
    if name not in _PLAIN:
        raise ConfigError(
            f"there is no codec {name!r:.100}: use {', '.join(_PLAIN)}, cloudevents, celery, or a "
            "moorline.Codec of your own"
        )
    return _PLAIN[name]
