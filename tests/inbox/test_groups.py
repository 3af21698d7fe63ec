"""Claims and records that share a commit, and records that are written ahead of their handlers."""

import asyncio
import time
from contextlib import closing, suppress

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncConnection

import moorline
from moorline.inbox import Inbox, _store
from moorline.inbox._groups import GroupCommit
from moorline.testing import eventually
from tests.inbox.test_inbox import duplicates, effects, rows, service, url  # noqa: F401
from tests.inbox.test_leases import execute, records
from tests.support.matrix import on_database
from tests.support.tools import Gate, logged

# ruff: noqa: F811

SOON = moorline.Retry(delay=0.01)


@pytest.fixture
def inbox(db_url):
    with closing(Inbox(db_url)) as inbox:
        yield inbox


@pytest.fixture
def groups(monkeypatch):
    """The size of each group of claims."""
    sizes, take_all = [], _store.take_all
    monkeypatch.setattr(_store, "take_all", lambda db, c: sizes.append(len(c)) or take_all(db, c))
    return sizes


async def publish(bus, numbers):
    await asyncio.gather(*(bus.publish("e", n, id=str(n)) for n in numbers))


@on_database("postgresql", "sqlite")
async def test_events_share_commits_and_keep_their_own_outcomes(bus, inbox, service, db, groups):
    gate, ran = Gate(), []

    @service.on("e", retry=SOON)
    async def handle(n: int, context: moorline.Context):
        if n == 0:
            await gate.wait()
        assert n != 1 or context.attempt == 2
        ran.append(n)

    async with bus.serve(service, inbox=inbox):
        await publish(bus, [*range(30), 2, 3])
        await eventually(lambda: records(db) == 29 and duplicates(bus) == 2)
        gate.open()
    assert (sorted(ran), records(db)) == ([*range(30)], 30)
    assert max(groups) > 1


@on_database("postgresql")
async def test_calls_in_a_group_store_their_own_replies(bus, inbox, service, db):
    service.method(lambda n: f"<{n}>" + "'\\\0é" * 1000 * n, name="m")
    async with bus.serve(service, inbox=inbox):
        await asyncio.gather(*(bus.client("s").call("m", n=n) for n in range(8)))
    with db.connect() as connection:
        stored = connection.scalars(sa.text("SELECT outcome FROM moorline_inbox")).all()
    assert [f"<{n}>".encode() in each for n, each in enumerate(sorted(stored, key=len))] == [
        True
    ] * 8


@on_database("postgresql")
async def test_a_locked_row_holds_up_no_other_member_of_its_group(bus, inbox, service, db, groups):
    ran = []
    service.on("e", name="h")(lambda n: ran.append(n))
    async with bus.serve(service, inbox=inbox):
        await publish(bus, [0])
        await eventually(lambda: records(db))
        with db.connect() as other:
            other.exec_driver_sql("DELETE FROM moorline_inbox")
            await publish(bus, range(10))
            await eventually(lambda: records(db) == 10, 10)
        await eventually(lambda: duplicates(bus))
    assert sorted(ran) == [*range(10)]
    assert max(groups) > 1


@on_database("postgresql", "sqlite")
@pytest.mark.parametrize("step", ["take_all", "finish_all"])
@pytest.mark.parametrize("is_committed", [False, True])
async def test_each_call_runs_once_when_its_group_fails(
    bus, inbox, service, db, monkeypatch, step, is_committed
):
    ran, run = [], inbox._database.run_stepwise

    def failing(statement, *arguments):
        if statement is not getattr(_store, step):
            return run(statement, *arguments)
        if is_committed:
            run(statement, *arguments)
        raise moorline.DatabaseError("the connection was lost")

    monkeypatch.setattr(inbox._database, "run_stepwise", failing)
    service.method(lambda n: ran.append(n), name="m", idempotent=step == "take_all")
    async with bus.serve(service, inbox=inbox):
        await asyncio.gather(*(bus.client("s").call("m", n=n) for n in range(5)))
        assert (sorted(ran), records(db)) == ([*range(5)], 5)


@on_database("postgresql")
def test_a_group_does_not_record_over_a_claim_that_was_taken_over(inbox, db):
    ours, kept = (_store.Claim(id, "we", "ours", 60, bool) for id in "ab")
    inbox._database.run_stepwise(_store.take_all, [ours, kept])
    execute(db, "UPDATE moorline_inbox SET token = 'theirs' WHERE id = 'a'")
    inbox._database.run_stepwise(_store.finish_all, [(ours, b""), (kept, b"")])
    assert execute(db, "SELECT string_agg(id, '') FROM moorline_inbox WHERE outcome = ''") == "b"


async def test_a_member_that_is_cancelled_while_it_waits_is_not_claimed():
    connections, committed = asyncio.Semaphore(0), []

    async def commit(members):
        committed.extend(members)
        return [True] * len(members)

    group = GroupCommit(connections, commit)
    first, second = group.join(1), group.join(2)
    first.cancel()
    connections.release()
    assert (await second, committed) == (True, [2])


@pytest.mark.parametrize("has_started", [False, True])
async def test_a_group_that_is_stopped_leaves_no_member_waiting(has_started):
    async def commit(members):
        return [True] * len(members)

    group = GroupCommit(connections := asyncio.Semaphore(0), commit)
    early = group.join(1)
    if has_started:
        await asyncio.sleep(0)
    await group.stop()
    connections.release()
    assert await asyncio.wait_for(asyncio.gather(early, group.join(2)), 10) == [False, True]


@on_database("postgresql")
@pytest.mark.parametrize("mistake", ["catches an error", "commits by the driver, and fails"])
@pytest.mark.parametrize("kind", ["plain", "async"])
async def test_a_record_that_is_written_ahead_does_not_hide_a_failure(
    bus, inbox, service, db, effects, mistake, kind
):
    def plain(db: sa.Connection, context: moorline.Context):
        if context.attempt == 1 and mistake != "catches an error":
            db.connection.commit()
            raise ValueError
        db.execute(effects.insert(), {"n": context.attempt})
        with suppress(sa.exc.DataError):
            db.exec_driver_sql(f"SELECT 1 / {context.attempt - 1}")

    async def in_loop(db: AsyncConnection, context: moorline.Context):
        await db.run_sync(plain, context)

    service.on("e", name="h", retry=SOON)(plain if kind == "plain" else in_loop)
    async with bus.serve(service, inbox=inbox):
        await bus.publish("e")
        await eventually(lambda: rows(db, effects), 10)
    assert (rows(db, effects), records(db)) == ([2], 1)


@on_database("postgresql")
async def test_the_retention_counts_from_the_end_of_a_slow_handler(
    bus, inbox, service, db, monkeypatch
):
    monkeypatch.setattr(_store, "AHEAD", 0.01)
    ended = []

    @service.on("e")
    def handle(db: sa.Connection):
        db.exec_driver_sql("SELECT pg_sleep(0.05)")
        ended.append(time.time())

    async with bus.serve(service, inbox=inbox):
        await bus.publish("e")
        await eventually(lambda: records(db))
    expires = execute(db, "SELECT expires_at FROM moorline_inbox")
    assert expires + 1 >= (ended[0] + inbox.retention) * 1000


@on_database("postgresql")
@pytest.mark.parametrize("was_idle", [False, True])
async def test_a_connection_that_the_server_has_closed_uses_no_attempt(
    bus, inbox, service, db, monkeypatch, caplog, was_idle
):
    monkeypatch.setattr("moorline._database.engines._JUST_USED", 0 if was_idle else 60)
    attempts = []

    @service.on("e", retry=SOON)
    def handle(db: sa.Connection, context: moorline.Context):
        attempts.append(context.attempt)

    async with bus.serve(service, inbox=inbox):
        execute(
            db,
            "SELECT count(pg_terminate_backend(pid, 5000)) FROM pg_stat_activity "
            "WHERE datname = current_database() AND pid <> pg_backend_pid() AND state = 'idle'",
        )
        await bus.publish("e")
        await eventually(lambda: attempts)
    assert attempts == [1]
    assert not (was_idle and logged(caplog, "the inbox failed"))


@on_database("postgresql")
@pytest.mark.parametrize("takes_transaction", [False, True])
async def test_an_engine_that_translates_schemas_keeps_its_records_in_one_table(
    bus, inbox, service, db, takes_transaction
):
    with db.begin() as connection:
        connection.exec_driver_sql("CREATE SCHEMA tenant")
    tenants = db.execution_options(schema_translate_map={None: "tenant"})
    for table in _store.SCHEMA.tables.values():
        table.create(tenants)
    ran = []

    def in_transaction(n: int, db: sa.Connection):
        ran.append(n)

    service.on("e", name="h")(in_transaction if takes_transaction else lambda n: ran.append(n))
    async with bus.serve(service, inbox=tenants):
        await publish(bus, [0, 0])
        await eventually(lambda: duplicates(bus) or len(ran) > 1)
    assert (ran, records(db)) == ([0], 0)
