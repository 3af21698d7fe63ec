"""Bodies as other programs write them: marked, compressed, or past a limit."""

import bz2
import codecs
import gzip
import json
import lzma
import math
import struct
import sys
import tracemalloc
import zlib
from asyncio import to_thread
from contextlib import suppress
from decimal import Decimal
from typing import Literal

import proton
import pydantic
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import moorline
from moorline import _json
from moorline._oslo import codec
from moorline._rpc import wire
from moorline._transport.amqp10 import values
from moorline._transport.interface import Message
from moorline.testing import eventually
from tests.oslo.test_driver import Held, serve
from tests.support.fleet import fleet_fixture  # noqa: F401
from tests.support.raw import envelope
from tests.support.tools import waiting_dead

MIB = 1024 * 1024
DRIVERS_LIMIT = 512 * MIB
COMPRESSORS = {"gzip": zlib.compress, "bz2": bz2.compress, "lzma": lzma.compress}


def expand(kind, body, limit=DRIVERS_LIMIT):
    message = Message("x", "k", body, headers={"compression": f"application/x-{kind}"})
    return codec.plain_body(message, limit)


async def test_marked_and_compressed_bodies_are_handled_within_the_limit(connect, raw):
    service, got = moorline.Service("s"), []

    @service.method
    def note(n: int):
        got.append(n)

    @service.on("e", retry=moorline.Retry(attempts=1))
    def handle(n: int):
        got.append(n)

    bus = await connect(max_message_size=10_000)
    event = "moorline.events", "e"
    async with bus.serve(service):
        await raw.publish(*event, codecs.BOM_UTF8 + b"1")
        await raw.publish("", "s", codecs.BOM_UTF8 + envelope(method="note", args={"n": 2}))
        request = gzip.compress(envelope(method="note", args={"n": 3}))
        await raw.publish("", "s", request, content_encoding="gzip")
        await raw.publish(*event, zlib.compress(b"4"), content_encoding="deflate")
        await raw.publish(*event, b"5", headers={"compression": "application/x-gzip"})
        two_streams = gzip.compress(b"6") + gzip.compress(b"7")
        bad = gzip.compress(b" " * 10_000 + b"8"), gzip.compress(b"9")[:-4]
        await raw.publish(*event, two_streams, *bad, content_encoding="GZIP, UTF-8")
        large, short = await waiting_dead(bus, "s", 2)
        await eventually(lambda: sorted(got) == [1, 2, 3, 4, 5, 67], 5)
    assert ("more than the limit" in large.error, "cut short" in short.error) == (True, True)
    assert (large.body, short.body) == bad


@pytest.mark.parametrize("kind", COMPRESSORS)
def test_every_stream_is_read_and_none_in_part(kind):
    compress, data = COMPRESSORS[kind], bytes(range(256)) * 999
    assert expand(kind, compress(data) + compress(b"end")) == data + b"end"
    for damaged in (compress(b"12345")[:-1], compress(b"1") + b"x", b"", compress(b"") * 4097):
        with pytest.raises(_json.Malformed):
            expand(kind, damaged)


@given(st.lists(st.binary(), min_size=1, max_size=4), st.integers(0, 40), st.binary(max_size=2))
def test_a_body_expands_whole_or_is_refused(parts, limit, tail):
    body, whole = b"".join(map(zlib.compress, parts)) + tail, b"".join(parts)
    found = None
    with suppress(_json.Malformed):
        found = expand("gzip", body, limit)
    assert found == (whole if len(whole) <= limit and not tail else None)


def bombs(content):
    """400 MiB of gzip, and lzma that asks for a dictionary of 1 GiB."""
    compressor = zlib.compressobj()
    start, more = (
        compressor.compress(b" " * MIB) + compressor.flush(zlib.Z_FULL_FLUSH) for _ in "12"
    )
    greedy = lzma.compress(content, lzma.FORMAT_ALONE)
    return {
        "gzip": start + more * 399,
        "lzma": greedy[:1] + struct.pack("<I", 1024 * MIB) + greedy[5:],
    }


async def test_an_oslo_server_refuses_bombs_and_goes_on(fleet, raw):
    endpoint = Held()
    endpoint.release.set()
    with serve(fleet, endpoint):
        for kind, body in bombs(envelope(method="hold", version="2.0")).items():
            await raw.publish("cloud", "t", body, headers={"compression": f"application/x-{kind}"})
        await eventually(lambda: raw.holds("moorline.dead.t", 2), 20)
        assert await to_thread(fleet.client("plugin", "t").call, {}, "echo", value=1) == 1
    assert not endpoint.started


def test_a_small_message_takes_little_memory():
    bodies = bombs(b"1")
    tracemalloc.start()
    try:
        for kind, body in bodies.items():
            with pytest.raises(_json.Malformed, match="limit"):
                expand(kind, body)
        assert tracemalloc.get_traced_memory()[1] < 64 * MIB
    finally:
        tracemalloc.stop()
    largest = lzma.compress(b"1", lzma.FORMAT_ALONE)
    assert expand("lzma", largest[:1] + struct.pack("<I", 64 * MIB) + largest[5:]) == b"1"  # xz -9


@given(st.lists(st.integers(-70, 70), max_size=12), st.integers(0, 80))
@example([65, -65], 64)
@example([64, -64, 64, -1, 1], 64)
def test_depth_is_measured_whatever_the_shape(runs, limit):
    text, depth, deepest = b"", 0, 0
    for run in runs:
        run = max(run, -depth)
        text += b"[" * run + b"]" * -run
        deepest = max(deepest, depth := depth + run)
    assert _json.nests_deeper(text + b"]" * depth, limit) == (deepest > limit)


def test_brackets_past_the_limit_are_refused_in_a_few_passes():
    passes = []

    def count(frame, event, function):
        if event == "c_call" and isinstance(getattr(function, "__self__", None), bytes):
            passes.append(function)

    previous = sys.getprofile()
    sys.setprofile(count)
    try:
        refused = _json.nests_deeper(b"[" * MIB + b"]" * MIB, 64)
    finally:
        sys.setprofile(previous)
    assert (refused, len(passes) < 10) == (True, True)


def test_an_error_does_not_grow_with_its_input():
    class Counts(pydantic.BaseModel):
        counts: list[int]

    for annotation, value in ((Counts, {"counts": ["x"] * 500}), (Literal["a"], "b" * MIB)):
        with pytest.raises(_json.Malformed) as caught:
            _json.converter(annotation, "it")(value)
        assert len(str(caught.value)) < 2000


def from_oslo(inner):
    body = json.dumps({"oslo.version": "2.0", "oslo.message": inner}).encode()
    return wire.unwrap(body, codec.decode)


def test_what_only_oslo_writes_is_not_changed():
    class Reading(pydantic.BaseModel):
        value: float | None

    assert math.isnan(_json.converter(Reading, "it")(from_oslo('{"value": NaN}')).value)
    assert from_oslo('{"text": "\ud800"}')["text"] == "\ud800"
    fields = from_oslo('{"a": 0.10, "b": NaN}')
    assert str(_json.converter(Decimal, "it")(0.1, lambda: wire.reread(fields, "a"))) == "0.10"


@pytest.mark.parametrize("key", ["_msg_id", "_reply_q"])
def test_a_call_that_no_reply_could_name_is_malformed(key):
    fields = {"method": "m", "_msg_id": "id", "_reply_q": "q", key: "\ud800"}
    with pytest.raises(_json.Malformed):
        wire.parse_request(from_oslo(json.dumps(fields)))


@pytest.mark.parametrize(
    ("number", "text"),
    [
        (proton.decimal32(0x318002EE), "7.50"),
        (proton.decimal32(0x77F8967F), "9.999999E+96"),
        (proton.decimal64(0xB1800000000002EE), "-7.50"),
        (proton.decimal128(bytes.fromhex("303c" + "00" * 12 + "02ee")), "7.50"),
    ],
)
def test_an_amqp10_decimal_keeps_its_digits(number, text):
    assert json.loads(values.as_json(values.write_sections((values.VALUE, [number])))) == [text]


def test_an_amqp10_body_is_limited_over_all_its_sections_and_loses_no_key():
    section = values.write_sections((values.SEQUENCE, [None] * 30_000))
    clash = values.write_sections((values.VALUE, {1: "a", "1": "b"}))
    for body in (section * 3, values.write_sections((values.SEQUENCE, [])) * 5000, clash):
        with pytest.raises(_json.Malformed):
            values.as_json(body)
