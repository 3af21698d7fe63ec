"""The frames that moorline packs and unpacks itself are pika's, however the bytes are cut up."""

import asyncio
from itertools import pairwise

import pika
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from pika import frame, spec

from moorline._transport.amqp091 import frames
from moorline._transport.amqp091.stream import RawChannel, Stream
from moorline._transport.interface import Message, Oversized, Unencodable

FRAME_MAX = 4096

texts = st.text(max_size=20)
values = st.one_of(st.none(), st.booleans(), st.integers(-(2**63), 2**63 - 1), texts)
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

    def on_pikas_confirm(confirm):
        method = confirm.method
        got.append((method.delivery_tag, method.multiple, type(method) is spec.Basic.Ack))

    async def read():
        stream = Stream(pika.ConnectionParameters(heartbeat=5))
        channel = stream._channels[1] = RawChannel(stream, 1, print)
        channel._set_state(channel.OPEN)
        channel.on_message = channel.on_confirm = lambda *found: got.append(found)
        channel.add_callback(on_pikas_confirm, [spec.Basic.Ack, spec.Basic.Nack], one_shot=False)
        for start, end in pairwise(cuts):
            stream.data_received(wire[start:end])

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
