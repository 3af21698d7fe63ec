from datetime import UTC, datetime

import proton
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moorline import _json
from moorline._transport.amqp10 import codec, values
from moorline._transport.interface import Message, Unencodable

names = st.text(min_size=1, max_size=8)
ascii_names = st.text("abc/+", min_size=1, max_size=8)
scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**63), 2**64 - 1),
    st.floats(allow_nan=False),
    st.text(max_size=8),
    st.binary(max_size=8),
    st.integers(0, 2**32).map(lambda n: datetime.fromtimestamp(n, UTC)),
)
nested = st.recursive(scalars, lambda v: st.lists(v) | st.dictionaries(names, v), max_leaves=4)
symbols = ascii_names.map(proton.symbol)
alike = [kind(1) for kind in (bool, int, float, proton.int32, proton.uint, proton.timestamp)]
items = st.sampled_from([None, *alike, "é" * 127 + "a", "é" * 128]) | symbols | names
items |= nested.map(values.typed)
messages = st.builds(
    Message,
    exchange=names,
    routing_key=names,
    body=st.binary(),
    message_id=st.none() | names | st.uuids().map(lambda id: id.urn),
    headers=st.none() | st.dictionaries(names | st.just("x-own"), nested, min_size=1, max_size=4),
    content_type=st.none() | ascii_names,
    content_encoding=st.none() | ascii_names,
    expiration=st.none() | st.integers(0, 2**32 - 1),
    timestamp=st.none() | st.integers(0, 2**40),
    type=st.none() | names,
    correlation_id=st.none() | names,
    reply_to=st.none() | names,
    app_id=st.none() | names,
    priority=st.none() | st.integers(0, 255),
    delivery_mode=st.sampled_from([1, 2]),
)


@given(messages)
def test_a_message_comes_back_as_it_went(message):
    payload = codec.encode(message, message.exchange, rabbitmq=False)
    assert codec.decode(payload, "q", rabbitmq=False) == (message, 0, None)


@given(messages, st.data())
def test_damaged_bytes_are_a_defect_and_never_an_error(message, data):
    payload = bytearray(codec.encode(message, "x", rabbitmq=True))
    payload[data.draw(st.integers(0, len(payload) - 1))] = data.draw(st.integers(0, 255))
    cut = bytes(payload[: data.draw(st.integers(0, len(payload)))])
    for each in (bytes(payload), cut):
        found, redeliveries, defect = codec.decode(each, "q", rabbitmq=True)
        assert redeliveries >= 0
        assert defect is None or found.body == each


@given(st.lists(items, max_size=5) | st.dictionaries(names | symbols, items, max_size=3))
def test_a_section_is_written_as_proton_writes_it(value):
    data = proton.Data()
    data.put_object(proton.Described(proton.ulong(values.PROPERTIES), value))
    assert values.write_sections((values.PROPERTIES, value)) == bytes(data.encode())


def test_a_body_of_several_sections_is_kept_whole():
    payload = values.write_sections((values.DATA, b"one "), (values.DATA, b"two"))
    assert codec.decode(payload, "q", False)[0].body == b"one two"
    sequences = values.write_sections((values.SEQUENCE, [1]), (values.SEQUENCE, ["two"]))
    assert values.as_json(codec.decode(sequences, "q", False)[0].body) == b'[1,"two"]'


def test_other_brokers_are_not_told_to_group_an_applications_messages():
    theirs = proton.Message()
    theirs.decode(codec.encode(Message("x", "k", b"", app_id="shop"), "x", rabbitmq=False))
    assert (theirs.group_id, theirs.subject, theirs.address) == (None, "k", "x")


def test_what_cannot_cross_is_named():
    with pytest.raises(Unencodable):
        codec.encode(Message("x", "k", b"", headers={"h": object()}), "x", True)
    with pytest.raises(_json.Malformed, match="is damaged"):
        values.as_json(b"\0\x53\x77\xff")


def test_a_message_of_too_many_sections_is_refused_and_kept():
    payload = values.write_sections((values.DATA, b"x")) * 5000
    message, _, defect = codec.decode(payload, "q", False)
    assert (message.body == payload, "over 4096 sections" in str(defect)) == (True, True)
