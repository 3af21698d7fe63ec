"""Handlers that write with the ORM in the inbox's transaction."""

import signal

import pytest
import sqlalchemy as sa

import moorline
from moorline.testing import eventually
from tests.support.django import entries, first_on, on, stored
from tests.support.tools import waiting_dead

FAULTS = None, "raise", "commit", "set_rollback", "swallow", "hook"


@pytest.fixture(autouse=True)
async def _with_an_inbox(project):
    project.settings = {"MOORLINE": {"INBOX": "default"}}


@on("postgresql", "mariadb", slow=["sqlite"])
async def test_writes_take_effect_once_through_copies_and_failures(project, processes, bus, db):
    await project.run()
    worker = await project.worker("books")
    for number, fault in enumerate(FAULTS):
        await bus.publish("payment", number, id=str(number), key=fault)
    await eventually(lambda: len(processes.noted("booked")) == len(FAULTS))
    for number in range(len(FAULTS) + 1):  # the last is new
        await bus.publish("payment", number, id=str(number))
    await eventually(lambda: len(FAULTS) in processes.noted("booked"))
    assert await bus.client("books").call("enter", number=7) == 1
    await worker.drain()
    assert entries(db) == [*range(8)]
    assert sorted(processes.noted("booked")) == [*range(7)]
    assert stored(db) == ["booked"] * 7
    assert await bus.dead_letters("books").count() == 0
    assert "is committed, but its on_commit() failed" in worker.output


@first_on("sqlite")
async def test_a_worker_that_dies_in_the_transaction_leaves_no_writes(project, processes, bus, db):
    await project.run()
    worker = await project.worker("books")
    await bus.publish("payment", 1, key="die")
    assert await worker.exit_code() == -signal.SIGKILL
    assert entries(db) == stored(db) == []
    await project.worker("books")
    await eventually(lambda: processes.noted("booked"))
    assert (entries(db), stored(db)) == ([1], ["booked"])


@on(slow=["postgresql", "mariadb", "sqlite"])
async def test_two_workers_share_copies_and_write_each_once(project, processes, bus, db):
    await project.run()
    workers = [await project.worker("books") for _ in range(2)]
    for number in range(100):
        for _ in range(3):
            await bus.publish("payment", number, id=str(number))
    await eventually(lambda: len(processes.noted("booked")) >= 100, 60)
    for worker in workers:
        await worker.drain()
    assert entries(db) == [*range(100)]


@on(slow=["postgresql", "sqlite"])
async def test_a_dependency_shares_the_transaction_under_an_async_middleware(project, bus, db):
    await project.run()
    await project.worker("guarded")
    with pytest.raises(moorline.RemoteError, match="on purpose"):
        await bus.client("guarded").call("enter_twice", fail=True)
    await bus.client("guarded").call("enter_twice", fail=False)
    assert entries(db) == [1, 2]


@on(slow=["sqlite"])
async def test_a_handler_that_is_async_or_takes_two_kinds_of_connection_is_refused(project):
    output = await project.run("""
        import pytest, sqlalchemy as sa

        def core(db: sa.Connection): ...
        def both(db: moorline.django.Connection, other=moorline.Depends(core)): ...
        async def on_loop(db: moorline.django.Connection): ...

        for handler in (both, on_loop):
            with moorline.blocking.connect("memory://") as bus:
                with pytest.raises(moorline.ConfigError) as refused:
                    (service := moorline.Service("s")).method(handler)
                    bus.serve(service, inbox=moorline.django.database_url()).__enter__()
            print(refused.value)
    """)
    assert "both takes both Django's connection and SQLAlchemy's" in output
    assert "on_loop takes Django's connection, so it cannot be async" in output


@on(slow=["postgresql"])
async def test_the_handler_gets_the_connection_of_the_inboxs_alias(
    project, processes, bus, db_url, db, database_servers
):
    default = sa.create_engine(database_servers.new_database("sqlite"), poolclass=sa.NullPool)
    project.databases = {"default": str(default.url), "other": db_url}
    project.settings = {"MOORLINE": {"INBOX": "other"}}
    await project.run()
    await project.worker("books")
    await bus.publish("payment", 1, key="raise")
    await eventually(lambda: processes.noted("booked"))
    assert (entries(db), entries(default)) == ([1], [])


@on("sqlite")
@pytest.mark.parametrize(
    ("inbox", "settings", "complaint"),
    [
        ("elsewhere.db", {}, "none of Django's DATABASES"),
        pytest.param(None, {"AUTOCOMMIT": False}, "AUTOCOMMIT is off", marks=pytest.mark.slow),
        pytest.param(None, {"NAME": ":memory:"}, "is in memory", marks=pytest.mark.slow),
    ],
)
async def test_an_inbox_that_atomic_cannot_commit_to_is_refused_at_the_start(
    project, tmp_path, inbox, settings, complaint
):
    project.database_settings = settings
    options = [f"--inbox=sqlite:///{tmp_path}/{inbox}"] if inbox else []
    worker = project.manage("moorline", "run", "tests.django.project.services:books", *options)
    assert await worker.exit_code() == 2
    assert complaint in worker.output
    assert "Traceback" not in worker.output


@on("postgresql", slow=["mariadb", "sqlite"])
async def test_a_batch_is_one_atomic_block_without_its_copies(project, processes, bus, db):
    await project.run()
    worker = await project.worker("bulk")
    for number in (0, 1, 1, 2, 3, 4, 0, 5):
        await bus.publish("payment", number, id=str(number))
    await waiting_dead(bus, "bulk", 1)
    await eventually(lambda: len(entries(db)) >= 5)
    await worker.drain()
    assert entries(db) == [0, 1, 2, 4, 5]
