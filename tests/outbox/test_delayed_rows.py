"""Rows with a delay, and keys with a backlog."""

import time
from datetime import UTC, datetime, timedelta

import pytest
import sqlalchemy as sa
from hypothesis import given
from hypothesis import strategies as st

import moorline
from moorline._transport.interface import Queue, Refused
from moorline.outbox import _intake
from moorline.outbox._tables import MESSAGES, QUEUED
from moorline.testing import eventually
from tests.support.matrix import on_database
from tests.support.stores import (  # noqa: F401
    Subscriber,
    open_outbox_fixture,
    outbox_fixture,
    status_when,
)


@pytest.fixture
def url(moorline_broker):
    return moorline_broker.url


async def test_a_delayed_row_arrives_at_its_time_and_its_key_does_not_wait(
    bus, outbox, db, moorline_broker
):
    outbox.add("e", "hour", key="k", delay=3600)
    outbox.add("e", "minute", key="k", at=datetime.now(UTC) + timedelta(minutes=1))
    outbox.add("e", "past", key="k", at=datetime.now(UTC) - timedelta(minutes=1))
    outbox.add("e", "now", key="k", delay=0)
    with db.connect() as connection:  # which is all that a relay of 0.1.0 reads
        assert connection.scalars(sa.select(QUEUED.c.body)).all() == [b'"now"']
    async with bus.serve((subscriber := Subscriber()).service), bus.relay(outbox):
        await status_when(outbox, backlog=0)
        for seconds, count in (40, 2), (21, 3), (3510, 3), (30, 4):
            await moorline_broker.advance(seconds)
            assert subscriber.got == ["past", "now", "minute", "hour"][:count]
    assert {(each.name, each.key) for each in subscriber.contexts} == {("e", "k")}


@on_database("sqlite")
async def test_the_time_in_the_database_counts_towards_the_delay(
    bus, raw, outbox, db, moorline_broker
):
    await raw.declare(Queue("q"))
    outbox.send(1, queue="q", delay=3600)
    with db.begin() as connection:
        connection.execute(sa.update(MESSAGES).values(created_at=MESSAGES.c.created_at - 3_000_000))
    async with bus.relay(outbox):
        await status_when(outbox, backlog=0)
    for seconds, count in (580, 0), (21, 1):
        await moorline_broker.advance(seconds)
        assert await raw.holds("q", ready=count)


@on_database("sqlite")
async def test_a_row_that_the_broker_will_not_delay_waits_in_the_database(bus, outbox, monkeypatch):
    async def refuse(*_):
        raise Refused("not for this login")

    monkeypatch.setattr("moorline._broker.delay_routes.DelayRoutes._declare_levels", refuse)
    async with bus.serve((subscriber := Subscriber()).service), bus.relay(outbox, max_pause=0.1):
        due = time.time() + 1
        outbox.add("e", "later", delay=1)
        outbox.add("e", "now")
        await subscriber.has(2)
        assert time.time() >= due
        status = await status_when(outbox, backlog=0)
    assert "it cannot be delayed: not for this login" in status.last_error


@on_database("sqlite")
def test_a_bad_time_is_refused_before_anything_is_written(outbox):
    for options in (
        {"delay": -1},
        {"at": datetime.fromisoformat("2030-01-01")},
        {"delay": 1, "require_subscriber": True},
    ):
        with pytest.raises(moorline.ConfigError):
            outbox.add("e", **options)
    assert outbox.status().backlog == 0


def fill(db, key, count, name="e", required=False):
    row = {"name": name, "event_key": key, "require_subscriber": required}
    rows = [row | {"message_id": f"{key}{n}", "body": b"%d" % n} for n in range(count)]
    with db.begin() as connection:
        connection.execute(sa.insert(QUEUED), rows)


async def test_keys_with_backlogs_hold_up_no_other(bus, outbox, db, moorline_broker):
    for key in "abc":
        fill(db, key, 3000)
    outbox.add("other", key="d")
    outbox.send(1, exchange="moorline.events", routing_key="other", require_subscriber=False)
    async with bus.relay(outbox):
        await eventually(lambda: bus.health().counters.confirmed > 600)
    sent = moorline_broker.published()
    assert [each.name for each in sent[:600]].count("other") == 2
    for key in "abc":
        payloads = [each.payload for each in sent if each.key == key]
        assert payloads == list(range(max(1, len(payloads))))


@on_database("sqlite")
async def test_a_key_that_waits_for_a_subscriber_holds_up_no_other(bus, outbox, db):
    fill(db, "a", 20_000, "unheard", required=True)
    outbox.add("e", 1, key="b")
    async with bus.serve((subscriber := Subscriber(pattern="e")).service), bus.relay(outbox):
        await subscriber.has(1)
        assert outbox.status().waiting < 10_000


runs = st.tuples(st.sampled_from([None, *"abcd"]), st.integers(1, 900), st.sampled_from([9, 10**6]))


@given(st.lists(runs, max_size=5))
def test_no_row_is_taken_before_another_of_its_key_nor_beyond_the_bounds(runs):
    rows = [(key, size) for key, count, size in runs for _ in range(count)]
    heads, intake = [(id, *row) for id, row in enumerate(rows)], _intake.Intake([], _intake.BATCH)
    intake.offer(heads)
    intake.begin_search()
    intake.offer(heads)
    for key in "abcd":
        taken = [id in intake.chosen for id, its, _ in heads if its == key]
        assert taken == sorted(taken, reverse=True)
    assert len(intake.chosen) <= _intake.MAX_IN_HAND
    assert sum(rows[id][1] for id in intake.chosen) <= _intake.MAX_BYTES_IN_HAND + 10**6
