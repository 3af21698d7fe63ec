"""Rows for other queues and exchanges, or in other codecs, which have a table of their own."""

import json

import msgspec
import pytest
import sqlalchemy as sa

import moorline
from moorline._transport.interface import Binding, Exchange, Queue
from moorline.testing import eventually
from tests.support.matrix import on_database
from tests.support.stores import open_outbox_fixture, outbox_fixture, status_when  # noqa: F401

EVENTS = Exchange("moorline.events", "topic")


@pytest.fixture
def url(moorline_broker):
    return moorline_broker.url


async def taken(raw, queue, count):
    await eventually(lambda: raw.holds(queue, ready=count))
    return [await raw.take(queue) for _ in range(count)]


async def test_they_keep_their_keys_order_among_events_and_their_transaction(bus, raw, outbox, db):
    await raw.declare(Queue("q"), exchanges=[EVENTS], bindings=[Binding(EVENTS.name, "q", "#")])
    with db.connect() as connection:
        outbox.send(-1, queue="q", connection=connection)
        connection.rollback()
        for n in range(0, 60, 3):
            outbox.add("e", n, key="k", connection=connection)
            outbox.send(n + 1, queue="q", key="k", connection=connection, priority=2, name="n")
            outbox.add("e", n + 2, key="k", codec="msgpack", connection=connection)
        connection.commit()
    assert outbox.status().backlog == 60
    async with bus.relay(outbox):
        sent = await taken(raw, "q", 60)
        await status_when(outbox, backlog=0)
    read = {"application/json": json.loads, "application/msgpack": msgspec.msgpack.decode}
    assert [read[each.content_type](each.body) for each in sent] == list(range(60))
    assert [(m.exchange, m.type, m.priority) for m in sent[1:3]] == [
        ("", "n", 2),
        (EVENTS.name, "e", None),
    ]


async def test_what_has_nowhere_to_go_waits_with_its_key_and_holds_up_no_other(bus, raw, outbox):
    await raw.declare(Queue("q"), exchanges=[EVENTS], bindings=[Binding(EVENTS.name, "q", "#")])
    outbox.send(1, exchange="later", key="k")
    outbox.add("e", 2, key="k")
    outbox.send(3, queue="q", key="k")
    outbox.send(4, queue="q")
    outbox.send(5, queue="never")
    async with bus.relay(outbox, max_pause=0.1):
        await status_when(outbox, state="unroutable", waiting=4, backlog=4)
        assert "there is no exchange 'later'" in outbox.parked(waiting=True)[0].reason
        assert len(outbox.purge(name="never")) == 1
        await raw.declare(
            exchanges=[Exchange("later", "fanout")], bindings=[Binding("later", "q", "")]
        )
        assert [each.body for each in await taken(raw, "q", 4)] == [b"4", b"1", b"2", b"3"]
        await status_when(outbox, state="flowing", backlog=0)


async def test_a_parked_one_is_retried(connect, raw, outbox):
    await raw.declare(Queue("q"))
    outbox.send(b"x" * 2000, queue="q", codec="bytes")
    async with (await connect(max_message_size=1024)).relay(outbox):
        await status_when(outbox, parked=1, backlog=0)
    assert (outbox.retry(), outbox.parked()) == ([1], [])
    async with (await connect()).relay(outbox):
        assert len((await taken(raw, "q", 1))[0].body) == 2000


async def test_only_those_who_send_need_the_table(bus, raw, open_outbox, db):
    await raw.declare(Queue("q"))
    open_outbox()
    with db.begin() as connection:
        connection.execute(sa.text("DROP TABLE moorline_outbox_messages"))
    outbox = open_outbox(create=False)
    outbox.add("e")
    with pytest.raises(moorline.ConfigError, match="need the table moorline_outbox_messages"):
        outbox.send(1, queue="q")
    async with bus.relay(outbox, lease=20):
        await status_when(outbox, backlog=0)
        await raw.declare(bindings=[Binding(EVENTS.name, "q", "#")])
        open_outbox()
        outbox.send(1, queue="q", key="k")
        outbox.add("e", 2, key="k")
        assert [each.body for each in await taken(raw, "q", 2)] == [b"1", b"2"]


@on_database("sqlite")
async def test_a_full_queue_holds_up_only_its_own_rows(bus, raw, outbox):
    await raw.declare(
        Queue("full", {"x-max-length": 2, "x-overflow": "reject-publish"}), Queue("q")
    )
    for n in range(4):
        outbox.send(n, queue="full", key="k")
    outbox.send(4, queue="q")
    async with bus.relay(outbox, max_pause=0.1):
        await status_when(outbox, state="unroutable", backlog=2, waiting=2)
        sent = [
            *await taken(raw, "q", 1),
            *await taken(raw, "full", 2),
            *await taken(raw, "full", 2),
        ]
    assert [int(each.body) for each in sent] == [4, 0, 1, 2, 3]
