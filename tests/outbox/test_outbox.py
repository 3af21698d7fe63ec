"""What the outbox asks of each database. test_relay.py has what it asks of a broker."""

import asyncio
import os
import sqlite3
import subprocess
import sys
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy import orm
from sqlalchemy.ext.asyncio import AsyncSession, async_scoped_session, async_sessionmaker

import moorline
from moorline._broker.send_window import SendWindow
from moorline._database.engines import Database
from moorline.outbox import Outbox, State, Suspend
from moorline.outbox._store import Row
from moorline.testing import eventually
from tests.support.matrix import on_database
from tests.support.stores import (  # noqa: F401
    Subscriber,
    add_all,
    open_outbox_fixture,
    outbox_fixture,
    status_when,
)


@pytest.fixture
def url(moorline_broker):
    return moorline_broker.url


@pytest.fixture
async def subscriber(bus):
    subscriber = Subscriber()
    async with bus.serve(subscriber.service):
        yield subscriber


async def test_an_event_arrives_as_if_published_and_its_row_is_removed(bus, outbox, subscriber):
    text = "'); DROP TABLE x; -- \U0001f600 \x00"
    outbox.add("é.x", text, id="Id 1", key="\U0001f600", headers={"n": 1, "t": text})
    assert (outbox.status().backlog, outbox.status().state) == (1, State.NO_RELAY)
    async with bus.relay(outbox):
        await subscriber.has(1)
        status = await status_when(outbox, backlog=0, state="flowing")
    [context] = subscriber.contexts
    assert (subscriber.got, context.headers) == ([text], {"n": 1, "t": text})
    assert (context.name, context.id, context.key) == ("é.x", "Id 1", "\U0001f600")
    assert (status.oldest_age, status.last_error, str(os.getpid()) in status.relay) == (
        None,
        None,
        True,
    )
    assert outbox.status().state is State.NO_RELAY


async def test_every_kind_of_connection_and_session_is_joined(bus, outbox, db, db_url, subscriber):
    engine = Database(db_url).async_engine()
    for end in ("rollback", "commit"):
        for make in (db.connect, orm.sessionmaker(db)):
            with make() as joined:
                outbox.add("e", f"{end} {type(joined).__name__}", connection=joined)
                getattr(joined, end)()
        for joining in (engine.connect(), AsyncSession(engine)):
            async with joining as joined:
                await outbox.add("e", f"{end} {type(joined).__name__}", connection=joined)
                await getattr(joined, end)()
    await engine.dispose()
    async with bus.relay(outbox):
        await status_when(outbox, backlog=0)
        await subscriber.has(4)
    kinds = ("Connection", "Session", "AsyncConnection", "AsyncSession")
    assert subscriber.got == [f"commit {kind}" for kind in kinds]


async def test_a_row_that_can_never_be_sent_is_parked_and_the_rest_go_on(
    connect, bus, outbox, db, subscriber
):
    add_all(outbox, db, ["before", "x" * 5000, "damaged", "after"], key="k")
    with db.begin() as connection:
        connection.exec_driver_sql("UPDATE moorline_outbox SET headers = body WHERE id = 3")
    async with (await connect(max_message_size=2000)).relay(outbox):
        await status_when(outbox, backlog=0, parked=2, state="flowing")
        await subscriber.has(2)
    large, damaged = outbox.parked()
    assert ("max_message_size" in large.reason, large.size, large.key) == (True, 5002, "k")
    assert "headers are damaged" in damaged.reason
    assert (outbox.purge([damaged.row, 99]), outbox.retry()) == ([damaged.row], [large.row])
    async with bus.relay(outbox):
        await subscriber.has(3)
    assert (subscriber.got, outbox.parked()) == (["before", "after", "x" * 5000], [])


async def test_an_event_without_its_subscriber_holds_up_only_its_own_key(bus, outbox, db):
    present, late = Subscriber("present", "known"), Subscriber("late", "new")
    async with bus.serve(present.service), bus.relay(outbox, max_pause=0.1) as relay:
        add_all(outbox, db, range(600), "new", key="k", require_subscriber=True)
        outbox.add("known", "behind", key="k")
        outbox.add("known", "free", key="K")
        await status_when(outbox, state="unroutable", waiting=601, backlog=601)
        outbox.add("known", "also behind", key="k")
        await status_when(outbox, waiting=602)
        assert (present.got, relay.state) == (["free"], "unroutable")
        assert "no queue takes" in bus.health().problems[0]
        async with bus.serve(late.service):
            await status_when(outbox, state="flowing", backlog=0)
            await late.has(600)
            await present.has(3)
    assert (late.got, present.got) == (list(range(600)), ["free", "behind", "also behind"])


async def test_suspend_mode_refuses_while_nothing_flows_and_ends_by_itself(
    bus, moorline_broker, open_outbox, db
):
    outbox = open_outbox(suspend=Suspend(after=0.5))
    async with bus.relay(outbox):
        await eventually(lambda: not outbox.suspended())
        moorline_broker.block()
        outbox.add("e")
        assert "flow-stopped" in await eventually(outbox.suspended)
        with pytest.raises(moorline.Suspended, match="flow-stopped"), db.begin() as connection:
            outbox.add("e", connection=connection)
        moorline_broker.unblock()
        await eventually(lambda: not outbox.suspended())
        await status_when(outbox, backlog=0)
    assert "no-relay" in await eventually(outbox.suspended)


async def test_suspend_mode_refuses_above_a_backlog(bus, outbox, open_outbox, db):
    limited = open_outbox(suspend=Suspend(after=None, backlog=3))
    add_all(outbox, db, range(3))
    limited.add("e")
    assert await eventually(limited.suspended) == "more than 3 events are waiting"
    assert outbox.suspended() is None
    async with bus.relay(outbox):
        await eventually(lambda: not limited.suspended())


@on_database("postgresql", "mariadb")
async def test_the_relay_and_add_outlive_a_database_restart(
    bus, outbox, db, database_servers, subscriber
):
    server = database_servers.server(db.name)
    async with bus.relay(outbox) as relay:
        await asyncio.to_thread(server.stop)
        try:
            await eventually(lambda: relay.state == "database-down")
            with pytest.raises(moorline.DatabaseError) as caught:
                outbox.add("e", "refused")
            assert "hunter2" not in f"{caught.value} {bus.health()} {outbox!r}"
        finally:
            await asyncio.to_thread(server.start)
        outbox.add("e", "stored")
        await subscriber.has(1)
        await eventually(bus.health)
    assert subscriber.got == ["stored"]


@on_database("postgresql")
async def test_postgresql_wakes_the_relay_without_polling(bus, outbox, subscriber):
    async with bus.relay(outbox, lease=3600) as relay:
        await eventually(lambda: relay._listener.listening)
        for n in range(3):
            await status_when(outbox, backlog=0)
            outbox.add("e", n)
            await subscriber.has(n + 1)


@on_database("sqlite")
async def test_large_events_pass_a_few_at_a_time(bus, outbox, db, subscriber, monkeypatch):
    monkeypatch.setattr("moorline.outbox._intake.MAX_BYTES_IN_HAND", 3000)
    add_all(outbox, db, (f"{n:1000}" for n in range(40)))
    async with bus.relay(outbox) as relay:
        while len(subscriber.got) < 40:
            assert len(relay._sender.in_hand if relay._sender else ()) <= 3
            await asyncio.sleep(0.001)


async def test_the_tables_can_be_left_to_alembic(bus, db, open_outbox, subscriber):
    outbox, metadata = open_outbox(create=False), sa.MetaData()
    with pytest.raises(moorline.ConfigError, match="no table moorline_"):
        outbox.add("e")
    moorline.outbox.define_tables(metadata)
    moorline.inbox.define_tables(metadata)
    with db.begin() as connection:
        assert len(compare_metadata(MigrationContext.configure(connection), metadata)) >= 6
        metadata.create_all(connection)
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []
    outbox.add("e", 1)
    async with bus.relay(outbox):
        await subscriber.has(1)


def test_many_processes_can_create_the_tables_at_once(db_url):
    with ThreadPoolExecutor(6) as pool:
        outboxes = list(pool.map(Outbox, [db_url] * 6))
    for outbox in outboxes:
        outbox.add("e")
        outbox.close()
    assert outboxes[0].status().backlog == 6
    outboxes[0].close()


def test_a_newer_schema_is_refused_and_left_alone(outbox, open_outbox, db):
    outbox.add("e")
    with db.begin() as connection:
        connection.exec_driver_sql("UPDATE moorline_schema SET version = 2")
    for use in (open_outbox, open_outbox(create=False).status):
        with pytest.raises(moorline.ConfigError, match=r"version 2.*upgrade moorline"):
            use()
    assert outbox.status().backlog == 1


def test_what_cannot_be_encoded_leaves_the_callers_transaction_whole(outbox, db):
    with db.begin() as connection:
        outbox.add("e", "good", connection=connection)
        for payload, options in [
            (object(), {}),
            (1, {"key": "\0"}),
            (1, {"headers": {"h": "\ud800"}}),
        ]:
            with pytest.raises(moorline.InvalidMessage):
                outbox.add("e", payload, connection=connection, **options)
        with pytest.raises(moorline.TooLarge):
            outbox.add("e", "x" * 2**24, connection=connection)
    with pytest.raises(moorline.ConfigError, match="not Engine"):
        outbox.add("e", connection=db)
    assert outbox.status().backlog == 1


def test_a_forked_child_leaves_its_parents_connections_alone(db_url):
    source = """if True:
        import os, sys, moorline
        outbox = moorline.outbox.Outbox(sys.argv[1])
        children = [os.fork() for _ in range(2)]
        for n in range(30):
            outbox.add("e", n)
        assert all(os.waitpid(child, 0)[1] == 0 for child in children[1:] if child)
        if all(children):
            assert os.wait()[1] == 0
            print(outbox.status().backlog)
    """
    done = subprocess.run([sys.executable, "-c", source, db_url], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("120\n", "")


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("app.db", "not a database URL"),
        ("amqp://u:hunter2@h/", "amqp is not supported"),
        ("postgresql://u:hunter2/db", "not a database URL"),
        ("postgresql://u:p@hunter2@h/db", "%40"),
        ("postgresql://u:p@hunter2?x@h/db", "%40"),
        ("mariadb://u:hunter2@127.0.0.1:1/db?sslmode=require", "sslmode"),
        ("postgresql+pg8000://u:hunter2@h/db", "pg8000, is not installed"),
        ("postgresql+typo://u:hunter2@h/db", "bad driver"),
        ("sqlite://", "needs a file"),
        ("sqlite://app.db", "needs a file"),
    ],
)
def test_a_wrong_url_is_refused_without_its_password(url, cause):
    with pytest.raises(moorline.ConfigError, match=cause) as caught:
        Outbox(url)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("package", "extra"), [("sqlalchemy", "outbox"), ("psycopg", "postgresql")]
)
def test_a_missing_extra_says_what_to_install(package, extra):
    source = f"import sys; sys.modules[{package!r}] = None; import moorline.__main__"
    command = [sys.executable, "-c", source, "outbox", "status", "postgres://u@127.0.0.1:1/db"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, f"[{extra}] extra\n" in done.stderr) == (2, True), done.stderr


@on_database("sqlite")
class TestSqlite:
    def test_a_commit_waits_for_the_disk(self, outbox):
        with outbox._database.engine.connect() as connection:
            settings = [
                connection.exec_driver_sql(f"PRAGMA {p}").scalar()
                for p in ("journal_mode", "synchronous")
            ]
        assert settings == ["wal", 2]

    def test_a_read_only_file_or_a_full_disk_reaches_the_caller(self, outbox, db, db_url):
        outbox.add("e")
        read_only = f"sqlite:///file:{db.url.database}?mode=ro&uri=true"
        with pytest.raises(moorline.DatabaseError, match="readonly"):
            Outbox(read_only).add("e")
        sa.event.listen(db, "connect", lambda raw, _: raw.execute("PRAGMA max_page_count = 20"))
        with pytest.raises(moorline.DatabaseError, match="disk is full") as caught:
            Outbox(db).add("e", "x" * 100_000)
        assert isinstance(caught.value.__cause__.orig, sqlite3.OperationalError)
        assert outbox.status().backlog == 1

    def test_what_is_not_a_database_is_named_and_left_alone(self, db_url, tmp_path):
        (tmp_path / "notes").write_text("precious " * 100)
        for path, cause in [("notes", "not a database"), ("no/folder.db", "unable to open")]:
            with pytest.raises(moorline.DatabaseError, match=f"{path}: .*{cause}"):
                Outbox(f"sqlite:///{tmp_path}/{path}")
        assert (tmp_path / "notes").read_text() == "precious " * 100


@given(st.lists(st.sampled_from([None, "a", "b"]), max_size=30), st.randoms())
def test_whatever_fails_each_key_first_arrives_in_order(keys, chance):
    line, flying, arrived = SendWindow(), [], defaultdict(list)
    unread = [Row(n, "", "", key, None, b"", False, 0) for n, key in enumerate(keys)]
    while True:
        if unread and (chance.random() < 0.5 or not flying):
            line.add(unread.pop(0))
        while row := line.take():
            flying.append(row)
        if not flying and not unread:
            break
        row = flying.pop(chance.randrange(len(flying)))
        if not row.tried and chance.random() < 0.3:
            row.tried = True
            line.failed(row)
            assert not flying or line.take() is None
        else:
            arrived[row.event_key].append(row.id)
            line.confirmed(row)
    arrived[None].sort()
    for key in (None, "a", "b"):
        assert arrived[key] == [n for n, each in enumerate(keys) if each == key]


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
async def test_a_connection_that_would_lose_or_keep_an_event_wrongly_is_refused(outbox, db, db_url):
    with (
        db.execution_options(isolation_level="AUTOCOMMIT").connect() as connection,
        pytest.raises(moorline.ConfigError, match="AUTOCOMMIT"),
    ):
        outbox.add("e", connection=connection)
    engine = Database(db_url).async_engine()
    scoped = async_scoped_session(async_sessionmaker(engine), asyncio.current_task)
    await outbox.add("e", connection=scoped)
    await scoped.commit()
    outbox.add("e", connection=scoped).close()
    with pytest.raises(moorline.ConfigError, match="not awaited"):
        await scoped.commit()
    await scoped.remove()
    await engine.dispose()
    assert outbox.status().backlog == 1


async def test_an_event_that_nobody_will_take_suspends_nothing_and_can_be_purged(bus, open_outbox):
    outbox, strict = open_outbox(), open_outbox(suspend=Suspend(after=0.001))
    async with bus.relay(outbox, lease=3):
        outbox.add("typo", require_subscriber=True)
        await status_when(outbox, state="unroutable", waiting=1)
        assert strict.suspended() is None
        assert outbox.purge(name="typo") == [1]
        await status_when(outbox, state="flowing", backlog=0)


async def test_suspend_mode_notices_that_no_relay_was_ever_started(db, open_outbox):
    moorline.outbox.define_tables(metadata := sa.MetaData())
    metadata.create_all(db)
    outbox = open_outbox(create=False, suspend=Suspend(after=0.01))
    outbox.add("e")
    assert "no-relay" in await eventually(outbox.suspended)


@on_database("postgresql", "mariadb")
async def test_a_relay_that_freezes_in_a_transaction_is_replaced(
    bus, outbox, db, subscriber, monkeypatch
):
    monkeypatch.setattr("moorline._database.engines._IDLE", 1)
    frozen, thaw = threading.Event(), threading.Event()

    def freeze(connection):
        connection.exec_driver_sql("UPDATE moorline_outbox_relay SET lease_until = 1")
        frozen.set()
        thaw.wait()

    # On the application's engine, whose sessions must not keep the limit.
    first = asyncio.create_task(asyncio.to_thread(Database(db).run_briefly, freeze))
    try:
        await eventually(frozen.is_set)
        outbox.add("e", 1)
        async with bus.relay(outbox):
            await subscriber.has(1)
    finally:
        thaw.set()
    with pytest.raises(moorline.DatabaseError):
        await first
    if db.name == "mariadb":
        Database(db).run_briefly(lambda _: None)
        with db.connect() as connection:
            assert connection.exec_driver_sql("SELECT @@idle_transaction_timeout").scalar() == 0
