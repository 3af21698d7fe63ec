"""Workers that share an inbox, on each database."""

import asyncio
import time
from contextlib import closing

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncConnection

import moorline
from moorline.inbox import Inbox
from moorline.testing import eventually
from tests.support.matrix import on_database
from tests.support.raw import envelope
from tests.support.stores import Subscriber, open_outbox_fixture, outbox_fixture  # noqa: F401
from tests.support.tools import Gate, waiting_dead

ONCE = moorline.Retry(attempts=1)
RESENT = {"x-moorline-resent": True}


@pytest.fixture
def url(moorline_broker):
    return moorline_broker.url


@pytest.fixture
def inbox(db_url):
    with closing(Inbox(db_url, lease=1)) as inbox:
        yield inbox


@pytest.fixture
def service():
    return moorline.Service("s")


@pytest.fixture
def effects(db):
    table = sa.Table("effects", sa.MetaData(), sa.Column("n", sa.Integer))
    table.create(db)
    return table


def rows(db, table):
    with db.connect() as connection:
        return sorted(connection.scalars(sa.select(sa.table(str(table), sa.column("n")).c.n)))


def claims(db):
    with db.connect() as connection:
        return connection.exec_driver_sql("SELECT count(*) FROM moorline_inbox").scalar()


def duplicates(*buses):
    return sum(bus.health().counters.duplicates for bus in buses)


@pytest.mark.parametrize("kind", ["plain", "async", "no transaction"])
async def test_copies_of_an_event_take_effect_once_across_workers(
    connect, inbox, service, db, effects, kind
):
    def plain(n: int, db: sa.Connection):
        db.execute(effects.insert(), {"n": n})

    async def in_loop(n: int, db: AsyncConnection):
        await db.execute(effects.insert(), {"n": n})

    def alone(n: int):
        with db.begin() as connection:
            plain(n, connection)

    service.on("*", name="h")({"plain": plain, "async": in_loop, "no transaction": alone}[kind])
    one, two = await connect(), await connect()
    async with one.serve(service, inbox=inbox), two.serve(service, inbox=inbox):
        await asyncio.gather(
            *(one.publish("e", n, id=f"id{n}") for n in range(10) for _ in range(4))
        )
        await one.publish("another", 10, id="id0")
        await eventually(lambda: duplicates(one, two) == 30 and len(rows(db, effects)) == 11)
    assert rows(db, effects) == list(range(11))


async def test_a_failed_handler_leaves_no_write_and_no_event_and_is_retried(
    bus, inbox, outbox, service, db, effects
):
    @service.on("in", retry=moorline.Retry(delay=0.01))
    def handle(context: moorline.Context, db: sa.Connection):
        db.execute(effects.insert(), {"n": context.attempt})
        outbox.add("out", context.attempt, connection=db)
        assert context.attempt == 3

    onward = Subscriber(pattern="out")
    async with bus.serve(service, inbox=inbox), bus.serve(onward.service), bus.relay(outbox):
        await bus.publish("in")
        await onward.has(1)
    assert (rows(db, effects), onward.got) == ([3], [3])


@pytest.mark.parametrize("mistake", ["commit", "rollback"])
async def test_a_handler_that_ends_the_transaction_itself_has_no_effect(
    bus, inbox, service, db, effects, mistake
):
    @service.on("e", retry=ONCE)
    def handle(db: sa.Connection):
        db.execute(effects.insert(), {"n": 1})
        getattr(db, mistake)()

    async with bus.serve(service, inbox=inbox):
        await bus.publish("e")
        await waiting_dead(bus, "s", 1)
    assert (rows(db, effects), claims(db)) == ([], 0)


async def test_a_marked_request_runs_if_no_worker_has_claimed_it(bus, inbox, service, raw):
    ran, now = [], int(time.time())
    service.method(lambda n: ran.append(n), name="m")
    async with bus.serve(service, inbox=inbox):
        for n, sent in enumerate([now, now - 8 * 24 * 3600]):
            request = envelope(method="m", args={"n": n}, _unique_id=str(n))
            await raw.publish("", "s", request, headers=RESENT, timestamp=sent)
        [letter] = await waiting_dead(bus, "s", 1)  # older than any record of it would be
        await eventually(lambda: ran == [0])
    assert "may have run it" in letter.error


async def test_another_worker_answers_from_the_inbox_when_the_reply_is_lost(
    connect, bus, moorline_broker, inbox, service, db, effects
):
    @service.method
    def charge(db: sa.Connection) -> str:
        db.execute(effects.insert(), {"n": 1})
        moorline_broker.block()  # so the reply never leaves
        return "receipt"

    first = await connect()
    async with first.serve(service, inbox=inbox, grace=0):
        call = asyncio.create_task(bus.client("s").call(charge))
        await eventually(lambda: first.health().blocked)
    await first.close()
    moorline_broker.unblock()
    async with bus.serve(service, inbox=inbox):
        assert await call == "receipt"
    assert (rows(db, effects), duplicates(bus)) == ([1], 1)


async def test_a_failure_is_an_outcome_too_and_a_replay_runs_again(
    bus, inbox, service, db, effects
):
    runs = []

    @service.method
    def fragile(db: sa.Connection):
        runs.append(1)
        db.execute(effects.insert(), {"n": len(runs)})
        assert len(runs) == 3, "not yet"

    async with bus.serve(service, inbox=inbox):
        with pytest.raises(moorline.RemoteError, match="not yet"):
            await bus.client("s").call(fragile)
        await bus.client("s").cast(fragile)
        assert "not yet" in (await waiting_dead(bus, "s", 1))[0].traceback
        await bus.dead_letters("s").replay()
        await eventually(lambda: rows(db, effects) == [3])


async def test_every_worker_runs_a_broadcast(connect, inbox, service):
    gate = Gate()
    gate.open()
    service.method(gate.wait)
    one, two = await connect(), await connect()
    async with one.serve(service, inbox=inbox), two.serve(service, inbox=inbox):
        await one.client("s").broadcast("wait")
        await gate.reached(2)


async def test_ids_are_forgotten_after_the_retention(bus, db_url, db, service, monkeypatch):
    monkeypatch.setattr("moorline.inbox._store.SWEEP_BATCH", 3)
    service.on("e", name="h")(lambda: None)
    with closing(Inbox(db_url, retention=0.5)) as inbox:
        async with bus.serve(service, inbox=inbox):
            await asyncio.gather(*(bus.publish("e") for _ in range(10)))
            await eventually(lambda: bus.health().counters.handled == 10)
            await eventually(lambda: claims(db) == 0)


@on_database("postgresql", "mariadb")
async def test_a_database_outage_uses_no_attempt_and_withholds_no_reply(
    bus, inbox, service, db, database_servers, effects
):
    gate, server = Gate(), database_servers.server(db.name)
    service.method(gate.wait)

    @service.on("e", retry=ONCE)
    def handle(db: sa.Connection):
        db.execute(effects.insert(), {"n": 1})

    async with bus.serve(service, inbox=inbox):
        running = asyncio.create_task(bus.client("s").call("wait"))
        await gate.reached()
        await asyncio.to_thread(server.stop)
        try:
            gate.open()
            await running
            await bus.publish("e")
            waiting = asyncio.create_task(bus.client("s").call("wait"))
            await eventually(lambda: "inbox" in str(bus.health().problems))
        finally:
            await asyncio.to_thread(server.start)
        await waiting
        db.dispose()
        await eventually(lambda: rows(db, effects) == [1])
        await eventually(bus.health)
        assert await bus.dead_letters("s").count() == 0


@on_database("sqlite")
async def test_a_transaction_needs_an_inbox_and_the_matching_kind_of_handler(bus, db, db_url):
    def plain(db: sa.Connection): ...

    async def blocking_the_loop(db: sa.Connection): ...

    async def in_loop(db: AsyncConnection): ...

    for handler, inbox, cause in [
        (plain, None, "serve it with an inbox"),
        (blocking_the_loop, db_url, "take an AsyncConnection"),
        (in_loop, db, "needs Inbox"),
        (plain, db.execution_options(isolation_level="AUTOCOMMIT"), "AUTOCOMMIT"),
        (plain, "nonsense", "not a database URL"),
    ]:
        (service := moorline.Service("s")).method(handler)
        with pytest.raises(moorline.ConfigError, match=cause):
            await bus.serve(service, inbox=inbox).__aenter__()


@on_database("mariadb")
@pytest.mark.parametrize("statement", ["ROLLBACK", "CREATE TABLE other (n integer)"])
async def test_a_transaction_that_the_database_ended_is_a_failure(
    bus, inbox, service, db, effects, statement
):
    @service.on("e", retry=moorline.Retry(delay=0.01))
    def handle(db: sa.Connection, context: moorline.Context):
        if context.attempt == 1:
            db.exec_driver_sql(statement)  # as a deadlock that the handler catches does
        db.execute(effects.insert(), {"n": context.attempt})

    async with bus.serve(service, inbox=inbox):
        await bus.publish("e")
        await eventually(lambda: rows(db, effects))
    assert rows(db, effects) == [2]


async def test_a_claim_outlasts_the_retention_while_its_handler_runs(bus, db_url, db, service):
    gate = Gate()
    service.on("slow")(gate.wait)
    service.on("quick", name="quick")(lambda: None)
    with closing(Inbox(db_url, retention=0.05)) as inbox:
        async with bus.serve(service, inbox=inbox):
            await bus.publish("slow")
            await gate.reached()
            await bus.publish("quick")
            await eventually(lambda: bus.health().counters.handled and claims(db) <= 1)
            assert claims(db) == 1
            gate.open()
