"""Events and messages in Django's transactions."""

import time
from contextlib import closing

import pytest
import sqlalchemy as sa

import moorline
from moorline.testing import eventually
from tests.support.django import column, entries, first_on, on, stored
from tests.support.stores import Subscriber


async def test_an_event_shares_the_fate_of_its_atomic_block(project, db):
    await project.run("""
        import asyncio, contextlib, django.test, sqlalchemy as sa

        @contextlib.contextmanager
        def failing():
            with contextlib.suppress(KeyError), transaction.atomic():
                yield
                raise KeyError

        def others_see():
            with sa.create_engine(moorline.django.database_url()).connect() as db:
                return db.scalar(sa.text("SELECT count(*) FROM moorline_outbox"))

        assert publish("alone", id="mine") == "mine"
        assert others_see() == 1
        with failing():
            Entry.objects.create(number=1)
            publish("rolled.back")
            send(1, queue="rolled.back")
        with transaction.atomic():
            with transaction.atomic():
                publish("released")
            with failing():
                publish("savepoint.rolled.back")
                send(1, queue="savepoint.rolled.back")
            with contextlib.suppress(moorline.MoorlineError):
                publish("unencodable", object())  # which leaves the block usable
            Entry.objects.create(number=2)
            send(2, queue="kept")
            assert others_see() == 1
        with failing(), transaction.atomic():
            publish("released.then.rolled.back")
        assert asyncio.run(django.test.AsyncClient().get("/announce/3")).status_code == 200
    """)
    assert stored(db) == ["alone", "released", "announced"]
    assert column(db, "SELECT name FROM moorline_outbox_messages ORDER BY id") == ["kept", "legacy"]
    assert entries(db) == [2]


@first_on("postgresql")
async def test_manage_py_relays_from_any_alias_to_the_broker_of_the_settings(
    project, db_url, database_servers, bus, url
):
    project.databases = {"default": database_servers.new_database("sqlite"), "other": db_url}
    project.settings = {"MOORLINE": {"URL": url}}
    await project.run("""
        with transaction.atomic("other"):
            publish("e", "100% é", using="other", id="1", key="k", headers={"h": True})
            publish("e", "stays in default")
            publish("e", "second", using="other", key="k")
    """)
    subscriber = Subscriber()
    async with bus.serve(subscriber.service):
        relay = project.manage(
            "moorline", "relay", "--database", "other", "--lease=3", MOORLINE_URL="not this"
        )
        await subscriber.has(2)
        await relay.drain()
    assert subscriber.got == ["100% é", "second"]
    first = subscriber.contexts[0]
    assert (first.id, first.key, first.headers) == ("1", "k", {"h": True})
    assert "hunter2" not in relay.output


@on("sqlite")
async def test_mistakes_are_named_and_a_failed_insert_dooms_the_block(project, db):
    project.settings = {"MOORLINE": {"MAX_MESSAGE_SIZE": 100}}
    output = await project.run("""
        import asyncio, django.db, django.test, pytest
        from django.core.exceptions import SynchronousOnlyOperation

        with pytest.raises(moorline.ConfigError, match="alias in Django's DATABASES: default$"):
            publish("e", using="postgresql://app:hunter2@db/app")
        with pytest.raises(moorline.TooLarge):
            publish("e", "x" * 100)

        async def view():
            publish("e")

        with pytest.raises(SynchronousOnlyOperation):
            asyncio.run(view())
        for wrong in ("amqp://a:hunter2@b", {"url": ""}, {"URL": 1}, {"INBOX": "x://a:hunter2@b"}):
            with django.test.override_settings(MOORLINE=wrong):
                print(pytest.raises(moorline.ConfigError, publish, "e").value)

        connection.cursor().execute("DROP TABLE moorline_outbox")
        with transaction.atomic():
            Entry.objects.create(number=1)
            with pytest.raises(django.db.DatabaseError, match="moorline_outbox"):
                publish("e")
    """)
    assert output.count("MOORLINE") == 4
    assert "hunter2" not in output
    assert entries(db) == []


@on(slow=["sqlite"])
async def test_a_test_case_takes_one_query_for_an_event_and_rolls_it_back(project, db):
    output = await project.run(
        """
        import django.test, unittest

        connection.creation.create_test_db(verbosity=0)  # in memory

        class Orders(django.test.TestCase):
            def test_publishing(self):
                with self.assertNumQueries(1):
                    publish("e")

        assert unittest.main(exit=False).result.wasSuccessful()
        print("left:", *connection.cursor().execute("SELECT count(*) FROM moorline_outbox"))
        """,
        migrate=False,
    )
    assert "Ran 1 test" in output
    assert "left: (0,)" in output


@on(slow=["sqlite"])
async def test_the_relay_leaves_the_tables_to_migrations(project, db):
    await project.run("connection.cursor().execute('CREATE TABLE t (n integer)')", migrate=False)
    relay = project.manage("moorline", "relay", "--settings=tests.django.project.settings")
    assert await relay.exit_code() == 2
    assert "has no table moorline_" in relay.output
    assert "Traceback" not in relay.output
    assert sa.inspect(db).get_table_names() == ["t"]


@on(slow=["postgresql"])
@pytest.mark.parametrize("options", [{"server_side_binding": True}, {"assume_role": "clerk"}])
async def test_djangos_own_options_do_not_reach_the_relays_driver(project, db, options):
    with db.begin() as connection:
        if "assume_role" in options:
            connection.exec_driver_sql("CREATE ROLE clerk SUPERUSER")
    project.database_settings = {"OPTIONS": options | {"application_name": "shop"}}
    await project.run("""
        import sqlalchemy as sa

        publish("e")
        send(1, queue="q")
        who = "SELECT current_user, current_setting('application_name')"
        with sa.create_engine(moorline.django.database_url()).connect() as db:
            assert db.execute(sa.text(who)).one() == connection.cursor().execute(who).fetchone()
    """)
    relay = project.manage("moorline", "relay")
    await eventually(lambda: stored(db) == [])
    await relay.drain()


@first_on("postgresql")
async def test_a_delayed_event_arrives_after_its_delay(project, db_url, bus):
    await project.run('import time; publish("e", time.time() + 1, delay=1)')
    with closing(moorline.outbox.Outbox(db_url, create=False)) as outbox:
        async with bus.serve((subscriber := Subscriber()).service), bus.relay(outbox):
            await subscriber.has(1)
            assert time.time() >= subscriber.got[0]
