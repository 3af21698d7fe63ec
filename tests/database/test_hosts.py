"""The outbox and the inbox among poolers, forks, wrong clocks, locks and files that change."""

import asyncio
import os
import subprocess
import sys
import time
import traceback
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa
from sqlalchemy import orm
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, create_async_engine

import moorline
from moorline.inbox import Inbox
from moorline.outbox import Outbox, Suspend
from moorline.telemetry._figures import problems
from moorline.testing import eventually
from tests.support.matrix import on_database
from tests.support.pgbouncer import pooled_url_fixture  # noqa: F401
from tests.support.stores import (  # noqa: F401
    Subscriber,
    open_outbox_fixture,
    outbox_fixture,
    status_when,
)


@pytest.fixture
def url(moorline_broker):
    return moorline_broker.url


@pytest.fixture
async def subscriber(bus):
    subscriber = Subscriber(pattern="e")
    async with bus.serve(subscriber.service):
        yield subscriber


def run_python(source, *arguments):
    command = [sys.executable, "-c", "if True:" + source, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    return done.stdout + done.stderr


@on_database("postgresql")
@pytest.mark.parametrize("given", ["url", "async", "engine"])
async def test_events_pass_through_an_inbox_and_an_outbox_behind_pgbouncer(
    bus, pooled_url, subscriber, caplog, given
):
    engine, service = sa.create_engine(pooled_url), moorline.Service("s")
    target = engine if given == "engine" else pooled_url

    def plain(n: int, db: sa.Connection):
        outbox.add("e", n, connection=db)

    async def in_loop(n: int, db: AsyncConnection):
        await outbox.add("e", n, connection=db)

    service.on("in", retry=moorline.Retry(attempts=1))(in_loop if given == "async" else plain)
    with closing(Outbox(target)) as outbox, closing(Inbox(target, transactions=2)) as inbox:
        # With such a lease, a relay that waited for a notification would sleep through the test.
        async with bus.serve(service, inbox=inbox), bus.relay(outbox, lease=3600):
            await asyncio.gather(*(bus.publish("in", n) for n in range(30)))
            await eventually(lambda: len(subscriber.got) == 30, 20)
            for n in range(30, 45):
                with engine.begin() as db:
                    outbox.add("e", n, connection=db)
            await eventually(lambda: len(subscriber.got) == 45, 20)
    engine.dispose()
    assert [each.message for each in caplog.records if "prepared" in each.message] == []


@on_database("postgresql", "mariadb")
def test_a_child_forked_in_c_neither_uses_nor_closes_its_parents_connections(db_url):
    source = """
        import ctypes, gc, os, sys, moorline, sqlalchemy as sa
        engine = sa.create_engine(sys.argv[1])
        ask = "SELECT pg_backend_pid()" if engine.name == "postgresql" else "SELECT connection_id()"
        session = lambda: outbox._database.run(lambda db: db.exec_driver_sql(ask).scalar())
        for target in (sys.argv[1], engine):
            outbox = moorline.outbox.Outbox(target)
            parents = session()
            for act in (session, outbox.close):
                if not (child := ctypes.PyDLL(None).fork()):
                    shared = act() == parents
                    gc.collect()
                    os._exit(shared)
                print(os.waitpid(child, 0)[1] == 0, session() == parents)
    """
    assert run_python(source, db_url) == "True True\n" * 4


@on_database("sqlite")
def test_a_forked_childs_events_survive_its_parents_close(db_url):
    source = """
        import ctypes, os, sys, moorline
        outbox = moorline.outbox.Outbox(sys.argv[1])
        outbox.add("e")
        (opened, has_opened), (closed, has_closed) = os.pipe(), os.pipe()
        if not ctypes.PyDLL(None).fork():
            outbox.add("e")
            os.write(has_opened, b".")
            os.read(closed, 1)
            outbox.add("e")
            os._exit(0)
        os.read(opened, 1)
        outbox.close()
        os.write(has_closed, b".")
        os.wait()
        print(outbox.status().backlog)
    """
    assert run_python(source, db_url) == "3\n"


@pytest.mark.parametrize("error", [300, -300])
async def test_a_wrong_clock_breaks_no_lease_and_changes_no_age(
    connect, bus, open_outbox, moorline_broker, monkeypatch, error
):
    outbox, now = open_outbox(suspend=Suspend(after=100)), time.time
    async with bus.relay(outbox, lease=200):
        holder = (await status_when(outbox, state="flowing")).relay
        moorline_broker.block()
        with monkeypatch.context() as wrong:
            wrong.setattr(time, "time", lambda: now() + error)
            outbox.add("e")
            async with (await connect()).relay(outbox):
                status = await status_when(outbox, backlog=1)
            assert (status.relay, status.stalled_for < 100) == (holder, True)
            assert open_outbox(suspend=Suspend(after=100)).suspended() is None
        assert 0 < outbox.status().oldest_age < 100
        moorline_broker.unblock()


@on_database("sqlite")
async def test_a_relay_that_failed_to_start_leaves_the_process_ready(bus, open_outbox):
    with pytest.raises(moorline.ConfigError, match="no table"):
        await bus.relay(open_outbox(create=False)).__aenter__()
    async with bus.relay(open_outbox()):
        await eventually(lambda: not problems(bus, None), 10)


@on_database("postgresql")
async def test_health_is_false_while_the_database_does_not_answer(
    bus, outbox, db, db_url, monkeypatch
):
    monkeypatch.setattr("moorline._threads.queries._SILENCE", 0.2)
    worker = Subscriber()
    async with bus.serve(worker.service, inbox=db_url), bus.relay(outbox, lease=0.5):
        with db.begin() as blocker:
            blocker.exec_driver_sql("LOCK TABLE moorline_inbox, moorline_outbox")
            await bus.publish("e")
            await eventually(lambda: str(bus.health().problems).count("not answered") == 2, 10)
        await eventually(lambda: worker.got and bus.health())


@on_database("sqlite")
async def test_a_relay_takes_the_lease_again_after_its_table_was_emptied(
    bus, outbox, db, subscriber
):
    async with bus.relay(outbox, lease=0.2) as relay:
        await eventually(lambda: relay.state == "flowing")
        with db.begin() as connection:
            connection.exec_driver_sql("DELETE FROM moorline_outbox_relay")
        await eventually(lambda: outbox.status().state == "flowing", 10)


async def test_a_confirm_deletes_no_other_event_that_has_come_to_have_its_row(
    bus, moorline_broker, outbox, db, subscriber
):
    async with bus.relay(outbox) as relay:
        moorline_broker.block()
        outbox.add("e", 1)
        await eventually(lambda: relay._sender and relay._sender.in_hand)
        with db.begin() as connection:  # as after a failover to a replica that was behind
            change = sa.text("UPDATE moorline_outbox SET message_id = 'another', body = :body")
            connection.execute(change, {"body": b"2"})
        moorline_broker.unblock()
        await eventually(lambda: subscriber.got == [1, 2], 10)


@on_database("sqlite")
async def test_a_file_that_is_deleted_or_replaced_is_not_written_to_in_vain(
    bus, outbox, db, db_url, tmp_path
):
    path, worker, handled = Path(db.url.database), moorline.Service("s"), []

    @worker.on("e")
    async def handle(n: str, db: AsyncConnection):
        await outbox.add("onward", n, connection=db)

    worker.on("onward", name="onward")(lambda n: handled.append(n))
    with closing(Outbox(spare := f"sqlite:///{tmp_path}/spare.db")) as other:
        other.add("e", "restored")
    Inbox(spare).close()
    async with bus.serve(worker, inbox=db_url), bus.relay(outbox):
        outbox.add("e", "before")
        await eventually(lambda: handled)
        await status_when(outbox, backlog=0)
        path.unlink()
        with pytest.raises(moorline.DatabaseError, match="deleted or moved"):
            outbox.add("e", "refused")
        await eventually(lambda: "deleted" in str(bus.health().problems))
        os.replace(tmp_path / "spare.db", path)
        with pytest.raises(moorline.DatabaseError, match="-wal file"):
            outbox.add("e", "refused")
        for suffix in ("-shm", "-wal"):
            os.remove(f"{path}{suffix}")
        outbox.add("e", "after")
        await eventually(lambda: {"restored", "after"} <= set(handled) and bus.health())


def test_suspend_mode_needs_no_second_connection_from_the_pool(db_url):
    engine = sa.create_engine(db_url, pool_size=1, max_overflow=0, pool_timeout=0.1)
    outbox, strict = (Outbox(engine, suspend=Suspend(after=None, backlog=n)) for n in (2, 2))
    with engine.begin() as db:
        for _ in range(3):
            outbox.add("e", connection=db)
        Outbox(engine, create=False, suspend=Suspend(backlog=1, after=None)).add("e", connection=db)
    with pytest.raises(moorline.Suspended), engine.begin() as db:
        strict.add("e", connection=db)
    engine.dispose()


@on_database("sqlite")
async def test_an_event_in_a_released_savepoint_is_rolled_back_with_its_transaction(outbox, db):
    engine = create_async_engine(db.url.set(drivername="sqlite+aiosqlite"))
    for end, backlog in (("rollback", 0), ("commit", 3)):
        for make in (db.connect, orm.sessionmaker(db)):
            with make() as joined:
                with joined.begin_nested(), joined.begin_nested():
                    outbox.add("e", connection=joined)
                undone = joined.begin_nested()
                outbox.add("e", connection=joined)
                undone.rollback()
                getattr(joined, end)()
        async with AsyncSession(engine) as session:
            async with session.begin_nested():
                await outbox.add("e", connection=session)
            await getattr(session, end)()
        assert outbox.status().backlog == backlog
    await engine.dispose()


def test_a_connection_to_another_database_is_refused(outbox, db, database_servers):
    elsewhere = sa.create_engine(database_servers.new_database(db.name))
    Outbox(elsewhere)
    with pytest.raises(moorline.ConfigError, match="leads to"), elsewhere.begin() as connection:
        outbox.add("e", connection=connection)
    option = {"timeout": "9"} if db.name == "sqlite" else {"connect_timeout": "9"}
    alias = sa.create_engine(db.url.update_query_dict(option))
    with alias.begin() as connection:
        outbox.add("e", connection=connection)
    assert outbox.status().backlog == 1
    for engine in (elsewhere, alias):
        engine.dispose()


@on_database("postgresql", "mariadb")
@pytest.mark.parametrize(
    "rest",
    [
        ":hunter2\udcff@{}/db",
        ":hunter2%ff@{}/db",
        ":hunter2\u20ac@{}/db",
        "@{}/db?password=hunter2\udcff",
        "@{}/db&password=hunter2",
        "@{}/db?connect_timeout=5?password=hunter2",
        ":hunter2@{}/db?connect_timeout=hunter2",
        "@{}/db?password=hunter2&connect_timeout=hunter2",
    ],
)
def test_no_part_of_a_password_is_in_an_error(db, rest):
    with pytest.raises((moorline.ConfigError, moorline.DatabaseError)) as caught:
        Outbox(f"{db.name}://nobody" + rest.format(f"127.0.0.1:{db.url.port}"))
    shown = ascii("".join(traceback.format_exception(caught.value)))
    assert not any(part in shown for part in ("hunter2", "udcff", "u20ac")), shown
