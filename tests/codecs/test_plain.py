"""JSON, MessagePack, bytes, text and a user's own codec, as events on the memory broker."""

import json
import math
import pickle
import zlib
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any
from uuid import UUID

import msgpack
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

import moorline
from moorline import _codecs, _json
from moorline._codecs import celery
from moorline._transport.interface import Message
from moorline.testing import eventually
from tests.support.tools import waiting_dead


@pytest.fixture
def url(moorline_broker):
    return moorline_broker.url


@dataclass
class Record:
    id: UUID
    raw: bytes
    at: datetime
    price: Decimal
    by_number: dict[int, float]


class Model(pydantic.BaseModel):
    name: str = pydantic.Field(alias="Name")
    raw: bytes
    at: datetime


class Point:
    """A class that only its codec knows, as one of Protocol Buffers' would be."""

    def __init__(self, x):
        self.x = x

    def __eq__(self, other):
        return self.x == other.x


class Lines(moorline.Codec):
    content_type = "text/csv"

    def encode(self, value):
        return str(value.x if isinstance(value, Point) else value["id"]).encode()

    def decode(self, body, annotation):
        return Point(int(body)) if annotation is Point else {"id": int(body), "extra": 1}


@dataclass
class Plain:
    id: int


NOW = datetime(2030, 1, 2, 3, 4, 5, 6, UTC)
RECORD = Record(UUID(int=7), b"\xff\0", NOW, Decimal("0.1234567890123456789012"), {1: math.inf})
MODEL = Model(Name="n", raw=b"abcd", at=NOW)


def hearing(annotation, codec):
    service, got = moorline.Service("s"), []

    def hear(payload):
        got.append(payload)

    hear.__annotations__ = {"payload": annotation}
    service.on("#", codec=codec)(hear)
    return service, got


@pytest.mark.parametrize(
    ("codec", "annotation", "sent", "expected"),
    [
        ("msgpack", Record, RECORD, RECORD),
        ("msgpack", list[Model], [MODEL], [MODEL]),
        ("msgpack", Any, {1: b"x", "at": NOW}, {1: b"x", "at": NOW}),
        ("msgpack", Model, {"Name": "n", "raw": b"abcd", "at": NOW}, MODEL),
        ("msgpack", Decimal, 0.1, Decimal("0.1")),
        ("bytes", bytes, bytearray(b"\xff"), b"\xff"),
        ("bytes", bytes, b"", b""),
        ("cloudevents", pydantic.RootModel[bytes], b"test", pydantic.RootModel[bytes](b"test")),
        ("cloudevents", list[bytes], [b"\xff"], [b"\xff"]),
        ("celery", bytes, [bytearray(b"\xff")], b"\xff"),
        ("text", str, "naïve 1", "naïve 1"),
        (Lines(), Point, Point(3), Point(3)),
        (Lines(), Plain, {"id": 3}, Plain(3)),
    ],
)
async def test_a_value_arrives_as_it_was_sent(bus, codec, annotation, sent, expected):
    service, got = hearing(annotation, codec)
    async with bus.serve(service):
        await bus.publish("e", sent, codec=codec)
        assert await eventually(lambda: got) == [expected]


AN_EVENT = {"headers": {f"ce-{name}": "1.0" for name in ("specversion", "id", "source", "type")}}
PICKLED = pickle.dumps(1), {"content_type": "application/x-python-serialize"}


@pytest.mark.parametrize(
    ("codec", "annotation", "body", "properties", "reason"),
    [
        ("msgpack", Any, b"\xc1", {"content_type": None}, "not valid MessagePack"),
        ("msgpack", Any, b"\xdd\xff\xff\xff\xff", {"content_type": None}, "not valid MessagePack"),
        ("msgpack", Any, b"\x91" * 65 + b"\0", {"content_type": None}, "nest more than 64"),
        ("msgpack", Any, b"\x91" * 10**6, {"content_type": None}, "nest more than 64"),
        ("msgpack", bytes, msgpack.packb("abcd"), {"content_type": None}, "Expected `bytes`"),
        ("msgpack", int, b"1", {}, "it is JSON"),
        ("json", int, msgpack.packb(49), {"content_type": "application/msgpack"}, "MessagePack"),
        ("text", str, b"\xff", {}, "not valid text"),
        ("text", bytes | None, b"test", {}, "Expected `bytes"),
        (
            "cloudevents",
            bytes,
            b"test",
            AN_EVENT | {"content_type": "text/plain"},
            "Expected `bytes",
        ),
        ("text", str, b"x", {"content_type": "text/plain; charset=punycode"}, "not supported"),
        (Lines(), Point, b"x", {}, "Lines raised ValueError"),
        *((codec, Any, *PICKLED, "never unpickles") for codec in ("json", "msgpack", "text")),
        *(
            (codec, Any, *PICKLED, "never unpickles")
            for codec in ("cloudevents", "celery", Lines())
        ),
    ],
    ids=lambda each: repr(each)[:20] if isinstance(each, bytes) else None,
)
async def test_a_body_that_cannot_be_decoded_is_kept_byte_for_byte(
    bus, raw, codec, annotation, body, properties, reason
):
    service, got = hearing(annotation, codec)
    async with bus.serve(service):
        await raw.publish("moorline.events", "e", body, **properties)
        [letter] = await waiting_dead(bus, "s", 1)
    assert (letter.body, reason in letter.error, got) == (body, True, []), letter.error


@pytest.mark.parametrize(
    ("body", "properties"),
    [
        ("é".encode("latin-1"), {"content_type": 'text/plain; Charset="ISO-8859-1"'}),
        ("é".encode("utf-16"), {"content_type": "text/plain", "content_encoding": "utf-16"}),
        (zlib.compress("é".encode()), {"content_type": None, "content_encoding": "deflate"}),
    ],
)
async def test_text_is_read_by_its_charset(bus, raw, body, properties):
    service, got = hearing(str, "text")
    async with bus.serve(service):
        await raw.publish("moorline.events", "e", body, **properties)
        assert await eventually(lambda: got) == ["é"]


class Secretive(pydantic.BaseModel):
    password: pydantic.SecretStr


def nested(depth):
    return [nested(depth - 1)] if depth else 0


@pytest.mark.parametrize(
    ("codec", "value", "error"),
    [
        ("msgpack", object(), moorline.InvalidMessage),
        ("msgpack", 2**64, moorline.InvalidMessage),
        ("msgpack", Secretive(password="x"), moorline.InvalidMessage),
        ("msgpack", nested(65), moorline.TooLarge),
        ("celery", [nested(65)], moorline.TooLarge),
        ("celery", 1, moorline.InvalidMessage),
        ("bytes", "text", moorline.InvalidMessage),
        ("text", b"bytes", moorline.InvalidMessage),
        ("text", "\ud800", moorline.InvalidMessage),
        (Lines(), None, moorline.InvalidMessage),
    ],
    ids=lambda each: type(each).__name__,
)
async def test_a_value_that_would_not_arrive_is_not_sent(bus, codec, value, error):
    with pytest.raises(error):
        await bus.publish("e", value, codec=codec)


async def test_a_compressed_task_is_held_to_the_workers_limit(connect, raw):
    bus, (service, _) = await connect(max_message_size=2000), hearing(str, "celery")
    headers = {"task": "e", "id": "1", "compression": "application/x-gzip"}
    async with bus.serve(service):
        await raw.publish("moorline.events", "e", zlib.compress(b" " * 3000), headers=headers)
        [letter] = await waiting_dead(bus, "s", 1)
    assert "more than the limit, 2000 bytes" in letter.error


@pytest.mark.parametrize(
    "args", [(10**5000,), (object(),), ("\ud800",), ()], ids=["huge", "opaque", "surrogate", "none"]
)
def test_any_exception_has_a_form_for_celery(args):
    assert (
        json.loads(celery.failure(Message("", "", b""), ValueError(*args)))["status"] == "FAILURE"
    )


async def test_a_handler_that_no_bytes_could_fit_is_refused_at_the_start(bus):
    with pytest.raises(moorline.ConfigError, match="must be bytes"):
        await bus.serve(hearing(str, "bytes")[0]).__aenter__()


async def test_a_watcher_goes_by_the_content_type(bus):
    codecs = "json", "msgpack", "text", "cloudevents", moorline.CloudEvents(structured=True)
    async with bus.watch() as events:
        for codec in codecs:
            await bus.publish("e", "a", codec=codec)
        assert [(await anext(events)).payload for _ in codecs] == ["a"] * 5


values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.text() | st.binary(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=20,
)


@given(values)
def test_messagepack_is_that_of_its_own_library(value):
    codec, message = _codecs.lookup("msgpack"), Message("", "", b"")
    codec.write(message, value)
    assert msgpack.unpackb(message.body) == value
    assert codec.read(message, msgpack.packb(value)).payload == value


@given(
    st.sampled_from(["json", "msgpack", "text", "cloudevents", "celery"]),
    st.binary(max_size=40)
    | values.map(lambda v: _json.dumps([[v], {}, {}]))
    | values.map(_json.dumps),
    st.sampled_from(
        [None, "application/json", "application/cloudevents+json", "application/msgpack"]
    ),
    st.dictionaries(
        st.sampled_from(["eta", "timelimit", "compression", "ce-time", "ce-id"]), values
    ),
)
def test_any_message_is_read_or_called_malformed(name, body, content_type, headers):
    message = Message("", "", body, None, {"task": "t", "id": "1"} | headers, content_type)
    try:
        assert isinstance(_codecs.lookup(name).read(message, body), _codecs.Contents)
    except _json.Malformed as error:
        assert str(error)  # noqa: PT017
