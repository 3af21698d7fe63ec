"""The frames that moorline packs and unpacks itself are pika's, however the bytes are cut up."""

import asyncio
import re
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from itertools import pairwise
from pathlib import Path

import pika
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from pika import frame, spec

from moorline._transport.amqp091 import frames, tables
from moorline._transport.amqp091.stream import Stream
from moorline._transport.interface import Message, Oversized, Unencodable

FRAME_MAX = 4096

texts = st.text(max_size=20)
values = st.one_of(st.none(), st.booleans(), st.integers(-(2**31), 2**63 - 1), texts)
messages = st.builds(
    Message,
    exchange=texts,
    routing_key=texts,
    body=st.binary() | st.sampled_from([FRAME_MAX - 8, FRAME_MAX - 7, 9000]).map(bytes),
    message_id=st.none() | texts,
    headers=st.none() | st.dictionaries(texts, values | st.lists(values, max_size=3), max_size=3),
    content_type=st.none() | texts,
    content_encoding=st.none() | texts,
    expiration=st.none() | st.integers(0, 2**32),
    timestamp=st.none() | st.integers(0, 2**64 - 1),
    type=st.none() | texts,
    correlation_id=st.none() | texts,
    reply_to=st.none() | texts | st.just(b"\xff"),
    app_id=st.none() | texts,
    priority=st.none() | st.integers(0, 255),
    delivery_mode=st.sampled_from([None, 1, 2]),
)


def by_pika(method, message, **more):
    fields = {name: getattr(message, name) for name in message.__struct_fields__[3:]}
    fields["expiration"] = None if message.expiration is None else str(message.expiration)
    header = frame.Header(1, len(message.body), spec.BasicProperties(**fields, **more))
    starts = range(0, len(message.body), FRAME_MAX - 8)
    bodies = (frame.Body(1, message.body[at : at + FRAME_MAX - 8]) for at in starts)
    return b"".join(each.marshal() for each in (frame.Method(1, method), header, *bodies))


@given(messages, st.booleans())
def test_a_publication_is_packed_as_pika_packs_it(message, mandatory):
    method = spec.Basic.Publish(0, message.exchange, message.routing_key, mandatory)
    assert b"".join(frames.publication(1, message, mandatory, FRAME_MAX)) == by_pika(
        method, message
    )


@given(st.lists(st.tuples(messages, st.booleans()), max_size=4), st.data())
def test_deliveries_and_confirms_come_in_order_wherever_the_reads_end(sent, data):
    wire, wanted, got = b"", [], []
    for tag, (message, flag) in enumerate(sent, 1):
        deliver = spec.Basic.Deliver("consumer", tag, flag, message.exchange, message.routing_key)
        confirm = spec.Basic.Ack(tag, flag) if tag % 2 else spec.Basic.Nack(tag, flag, True)
        wire += by_pika(deliver, message, user_id="u" if tag == 3 else None)
        wire += frame.Method(1, confirm).marshal()
        wanted += [(message, tag, flag, None), (tag, flag, bool(tag % 2))]
    cuts = sorted(data.draw(st.sets(st.integers(0, len(wire)), max_size=8)) | {0, len(wire)})

    class Channel:
        def on_content(self, method, message, defect):
            got.append((message, method.delivery_tag, method.redelivered, defect))

        def on_delivery(self, *found):
            got.append((*found, None))

        def on_confirm(self, *found):
            got.append(found)

    async def read():
        stream = Stream(5)
        assert [stream.add(Channel()) for _ in range(2)] == [0, 1]
        for start, end in pairwise(cuts):
            buffer = stream.get_buffer(-1)
            buffer[: end - start] = wire[start:end]
            stream.buffer_updated(end - start)
            buffer[: end - start] = bytes(end - start)  # as by another connection

    asyncio.run(read())
    assert got == wanted


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"type": "é" * 128}, Unencodable),
        ({"routing_key": "k" * 256}, Unencodable),
        ({"headers": {"h": object()}}, Unencodable),
        ({"timestamp": -1}, Unencodable),
        ({"priority": 256}, Unencodable),
        ({"headers": {"h": "x" * FRAME_MAX}}, Oversized),
    ],
)
def test_what_does_not_fit_is_refused(change, fault):
    with pytest.raises(fault):
        frames.publication(1, replace(Message("", "q", b""), **change), True, FRAME_MAX)


fields = st.recursive(
    values
    | st.integers(-(2**63), 2**63 - 1)
    | st.binary(max_size=8)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.builds(
        lambda n, places: Decimal(n).scaleb(-places),
        st.integers(-(2**31), 2**31 - 1),
        st.integers(0, 255),
    )
    | st.integers(0, 2**35).map(lambda seconds: datetime.fromtimestamp(seconds, UTC)),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
)


@given(st.dictionaries(texts | st.just(b"\xff"), fields, max_size=4))
def test_a_table_comes_back_as_it_was_and_in_the_bytes_of_a_recent_pika(table):
    packed = tables.encode(table)
    assert tables.decode(b"-" + packed, 1) == (table, len(packed) + 1)
    if tuple(map(int, pika.__version__.split(".")[:2])) >= (1, 5):
        pika.data.encode_table(pieces := [], table)
        assert packed == b"".join(pieces)


def test_nested_tables_that_are_equal_but_of_other_types_stay_apart():
    for value in (1, True, 1.0, tables.Long(1), Decimal("1.0"), Decimal("1.00"), 0.0, -0.0):
        found = tables.decode(tables.encode({"hop": {"n": value}}), 0)[0]["hop"]["n"]
        assert (type(found), str(found)) == (type(value), str(value))


@given(st.dictionaries(texts, fields, max_size=3), st.data())
def test_a_damaged_table_is_read_or_refused(table, data):
    packed = bytearray(tables.encode(table))
    packed[data.draw(st.integers(0, len(packed) - 1))] = data.draw(st.integers(0, 255))
    with suppress(*tables.ERRORS):
        assert isinstance(tables.decode(bytes(packed), 0)[0], dict)


def test_headers_that_cannot_be_read_cost_a_message_nothing_else():
    packed = b"".join(frames.publication(1, Message("", "q", b"", "id", {"h": None}), True, 4096))
    header = packed[packed.index(b"\xce") + 8 : -1].replace(b"hV", b"h?")
    message, defect = frames.Content(spec.Basic.GetOk(1, False, "", "q")).add(header)
    assert (message, defect) == (Message("", "q", b"", "id"), "a field is of the unknown type '?'")


def test_no_private_name_of_pika_is_used():
    source = "".join(each.read_text() for each in Path(frames.__file__).parent.glob("*.py"))
    assert set(re.findall(r"from pika(.*) import (.*)", source)) == {
        ("", "spec"),
        ("", "exceptions, frame, spec"),
    }
    assert not re.findall(r"\b(?:spec|frame|exceptions|method)(?:\.\w+)*\._\w+", source)
