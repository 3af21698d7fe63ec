"""How a payload becomes a message's body, and back. No I/O."""

from moorline._codecs.base import Codec, Contents, MessageCodec
from moorline._codecs.plain import JSON
from moorline._codecs.registry import CodecLike, for_content_type, lookup

__all__ = ["JSON", "Codec", "CodecLike", "Contents", "MessageCodec", "for_content_type", "lookup"]
