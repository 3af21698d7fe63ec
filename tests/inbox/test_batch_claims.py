"""Batches with an inbox, on each database."""

import asyncio
import threading
from contextlib import closing, suppress

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncConnection

import moorline
from moorline.inbox import Inbox
from moorline.testing import eventually
from tests.inbox.test_inbox import ONCE, claims, duplicates, effects, rows, service, url  # noqa: F401
from tests.support.matrix import on_database
from tests.support.tools import Gate, logged, waiting_dead

# ruff: noqa: F811


@pytest.fixture
def inbox(db_url):
    with closing(Inbox(db_url, lease=1)) as inbox:
        yield inbox


async def publish(bus, numbers):
    await asyncio.gather(*(bus.publish("e", n, id=str(n)) for n in numbers))


@pytest.mark.parametrize("kind", ["plain", "async", "no transaction"])
async def test_each_event_takes_effect_once_through_copies_and_splits(
    connect, inbox, service, db, effects, kind, moorline_broker
):
    def plain(numbers: list[int], db: sa.Connection, context: moorline.Context):
        assert [int(each.id) for each in context.batch] == numbers
        db.execute(effects.insert(), [{"n": n} for n in numbers])
        assert 7 not in numbers

    async def in_loop(numbers: list[int], db: AsyncConnection, context: moorline.Context):
        await db.run_sync(lambda db: plain(numbers, db, context))

    def alone(numbers: list[int], context: moorline.Context):
        with db.begin() as connection:
            plain(numbers, connection, context)

    handler = {"plain": plain, "async": in_loop, "no transaction": alone}[kind]
    service.on("e", name="h", batch=10, batch_wait=0.02, retry=ONCE)(handler)
    one, two = await connect(), await connect()
    good = [n for n in range(20) if n != 7]
    async with one.serve(service, inbox=inbox), two.serve(service, inbox=inbox):
        await publish(one, [7, *sorted(good * 3)])
        await waiting_dead(one, "s", 1)
        await moorline_broker.wait_idle(30)
    assert (rows(db, effects), claims(db), duplicates(one, two)) == (good, 19, 38)
    assert await one.dead_letters("s").count() == 1


async def test_a_batch_is_one_transaction_of_a_few_statements(bus, inbox, service, moorline_broker):
    statements, got = [], []

    @service.on("e", batch=200, batch_wait=60)
    def store(numbers: list[int], db: sa.Connection):
        got.append(numbers)

    def note(connection, cursor, statement, parameters, context, many):
        if "moorline_inbox " in statement and "expires_at <" not in statement:
            statements.extend([statement] * (len(parameters) if many else 1))

    sa.event.listen(inbox._database.engine, "before_cursor_execute", note)
    async with bus.serve(service, inbox=inbox):
        await publish(bus, range(200))
        await moorline_broker.wait_idle()
        await publish(bus, range(100, 300))
        await moorline_broker.wait_idle()
    assert got == [[*range(200)], [*range(200, 300)]]
    assert len(statements) <= 8


@on_database("postgresql", "mariadb")
async def test_an_open_transaction_holds_up_only_a_batch_with_one_of_its_events(
    bus, inbox, service, caplog, moorline_broker
):
    got, release = [], threading.Event()

    @service.on("e", batch=2, batch_wait=60, concurrency=3)
    def store(numbers: list[int], db: sa.Connection):
        got.append(numbers)
        if db.dialect.name == "postgresql":
            assert db.exec_driver_sql("SHOW lock_timeout").scalar() == "0"
        if 1 in numbers:
            release.wait(30)

    async with bus.serve(service, inbox=inbox):
        await publish(bus, [1, 2])
        await eventually(lambda: got)
        await publish(bus, [2, 3, 4, 5])
        await eventually(lambda: claims(inbox._database.engine) == 2)
        await asyncio.sleep(0.2)  # past the insert's wait for the lock
        release.set()
        await moorline_broker.wait_idle()
    assert got == [[1, 2], [4, 5], [3]]
    assert not logged(caplog, "the inbox failed")


@on_database("sqlite")
@pytest.mark.parametrize("has_inbox", [True, False])
async def test_a_middleware_that_swallows_a_failure_drops_only_the_event_that_failed(
    bus, inbox, service, db, effects, moorline_broker, has_inbox
):
    @service.middleware
    def swallow(context, call_next):
        with suppress(AssertionError):
            call_next()

    def store(numbers: list[int], db: sa.Connection):
        db.execute(effects.insert(), [{"n": n} for n in numbers])
        assert 2 not in numbers

    def alone(numbers: list[int]):
        with db.begin() as connection:
            store(numbers, connection)

    service.on("e", batch=4, batch_wait=60)(store if has_inbox else alone)
    async with bus.serve(service, inbox=inbox if has_inbox else None):
        await publish(bus, range(4))
        await moorline_broker.wait_idle()
    assert (rows(db, effects), claims(db)) == ([0, 1, 3], 4 * has_inbox)
    assert bus.health().counters.retried == 0


async def test_a_dead_workers_claims_are_taken_over(connect, inbox, service, moorline_broker):
    gate = Gate()

    @service.on("e", batch=3, batch_wait=60)
    async def store(numbers: list[int]):
        await gate.wait(sorted(numbers))

    bus = await connect()
    async with bus.serve(service, inbox=inbox, grace=0):
        await publish(bus, range(3))
        await gate.reached()
    gate.open()
    async with bus.serve(service, inbox=inbox):
        await moorline_broker.wait_idle()
    assert gate.arrived == [[0, 1, 2]] * 2
