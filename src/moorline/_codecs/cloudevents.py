"""CloudEvents 1.0, by its AMQP binding and its JSON format."""

import base64
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any, ClassVar, Literal

import msgspec

from moorline import _json
from moorline._codecs import plain
from moorline._codecs.base import Contents, MessageCodec, media_type
from moorline._errors import ConfigError, InvalidMessage
from moorline._transport.interface import Message

_STRUCTURED = "application/cloudevents+json"
_REQUIRED = "specversion", "id", "source", "type"
_OURS = "specversion", "id", "type", "datacontenttype", "data"
_ATTRIBUTE = re.compile("[a-z0-9]+")
# The second and third are what the SDKs' RabbitMQ and Kafka bindings write.
_PREFIXED = re.compile("(?:cloudevents[_:]|ce-|ce_)([a-z0-9]+)", re.IGNORECASE)
_PREFIXES = "cloudEvents_", "cloudEvents:", "ce-"


@dataclass(frozen=True, kw_only=True, repr=False)
class CloudEvents(MessageCodec):
    """It reads both modes. It writes the binary one, whose body is the data, unless ``structured``.

    ``source`` is by default the bus's name. ``prefix`` is that of the binary mode's headers.
    """

    name: ClassVar[str] = "cloudevents"  # type: ignore[misc]
    content_type: ClassVar[str] = "application/json"  # type: ignore[misc]

    source: str | None = None
    structured: bool = False
    prefix: Literal["cloudEvents_", "cloudEvents:", "ce-"] = "cloudEvents_"

    def __post_init__(self) -> None:
        if self.prefix not in _PREFIXES:
            raise ConfigError(f"prefix is one of {', '.join(_PREFIXES)}, not {self.prefix!r}")
        if self.source is not None and not (self.source and isinstance(self.source, str)):
            raise ConfigError(f"source is a URI reference, such as '/shop', not {self.source!r}")

    def write(self, message: Message, payload: Any) -> None:
        headers, attributes = self._attributes(message)
        is_bytes = isinstance(payload, bytes | bytearray | memoryview)
        message.content_type = (plain.Bytes if is_bytes else plain.Json).content_type
        message.body = bytes(payload) if is_bytes else _json.encode(payload)
        if self.structured:
            data = (
                {"data_base64": message.body} if is_bytes else {"data": msgspec.Raw(message.body)}
            )
            attributes["datacontenttype"] = message.content_type
            message.body, message.content_type = _json.dumps(attributes | data), _STRUCTURED
        else:
            headers |= {self.prefix + name: value for name, value in attributes.items()}
        message.headers = headers or None

    def read(self, message: Message, body: bytes) -> Contents:
        kind = media_type(message)
        if kind == _STRUCTURED:
            attributes, data, reread = _structured(body)
        elif kind.startswith("application/cloudevents"):
            raise _json.Malformed(f"of CloudEvents' formats only JSON is read, and not {kind!r}")
        else:
            attributes, data, reread = _binary(message, kind, body)
        for name in _REQUIRED:
            if not (isinstance(value := attributes.get(name), str) and value):
                raise _json.Malformed(f"it is not a CloudEvent: it has no {name}")
        if (version := attributes["specversion"]) != "1.0":
            raise _json.Malformed(f"it has CloudEvents' version {version!r}, and not 1.0")
        name, id, source = attributes["type"], attributes["id"], attributes["source"]
        return Contents(name, id, data, attributes, {}, reread, source)

    def converter(self, annotation: Any, where: str) -> _json.Converter:
        """Only JSON data can be read again, and only there are bytes in base64."""
        of_json, native = (_json.converter(annotation, where, native=n) for n in (False, True))
        return lambda value, reread=None: of_json(value, reread) if reread else native(value)

    def _attributes(self, message: Message) -> tuple[dict[str, Any], dict[str, Any]]:
        """The headers that cannot be attributes, and the attributes."""
        if message.type is None:
            raise InvalidMessage("a CloudEvent needs a type: give it as name=")
        headers = dict(message.headers or ())
        attributes: dict[str, Any] = {
            "specversion": "1.0",
            "id": message.message_id,
            "source": self.source or message.app_id or "moorline",
            "type": message.type,
            "time": datetime.now(UTC).isoformat().replace("+00:00", "Z"),
        }
        for name in filter(_ATTRIBUTE.fullmatch, list(headers)):
            if name in _OURS:
                raise InvalidMessage(f"a CloudEvent's {name} cannot be given as a header")
            attributes[name] = headers.pop(name)
        return headers, attributes


_Read = tuple[dict[str, Any], Any, _json.Reread | None]


def _structured(body: bytes) -> _Read:
    if not isinstance(event := _json.decode(body, _json.MAX_DEPTH + 1), dict):
        raise _json.Malformed("it is not a CloudEvent: it is no JSON object")
    data, encoded = event.pop("data", None), event.pop("data_base64", None)
    described = Message("", "", b"", content_type=event.get("datacontenttype"))
    if encoded is None and isinstance(data, str) and not _is_json(media_type(described)):
        return event, data, None
    if encoded is None:
        return event, data, lambda: _json.decode(body, _json.MAX_DEPTH + 1, True).get("data")
    if data is not None:
        raise _json.Malformed("it has both data and data_base64")
    try:
        raw = base64.b64decode(encoded, validate=True)
    except (TypeError, ValueError) as error:
        raise _json.Malformed(f"its data_base64 is not base64: {error}") from None
    return event, *_data(described, media_type(described) or "binary", raw)


def _binary(message: Message, kind: str, body: bytes) -> _Read:
    found = ((_PREFIXED.fullmatch(str(k)), v) for k, v in (message.headers or {}).items())
    attributes = {name[1].lower(): value for name, value in found if name}
    if message.content_type is not None:
        attributes["datacontenttype"] = message.content_type
    if "time" in attributes:
        attributes["time"] = _as_text(attributes["time"])
    return attributes, *_data(message, kind, body)


def _data(message: Message, kind: str, body: bytes) -> tuple[Any, _json.Reread | None]:
    if kind.startswith("text/") and not _is_json(kind):
        return plain.text_of(message, body), None
    if kind in plain.MSGPACK_TYPES:
        return plain.unpack(body), None
    if not _is_json(kind):
        return body, None
    if not body:
        return None, None
    return _json.decode(body), partial(_json.decode, body, _json.MAX_DEPTH, True)


def _is_json(kind: str) -> bool:
    return not kind or kind.endswith(("/json", "+json"))


def _as_text(time: Any) -> Any:
    """AMQP 1.0's clients write a timestamp, in milliseconds."""
    if isinstance(time, int) and 0 <= time < 2**45:
        time = datetime.fromtimestamp(time / 1000, UTC)
    return time.isoformat().replace("+00:00", "Z") if isinstance(time, datetime) else time
