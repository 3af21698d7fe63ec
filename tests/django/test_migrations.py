"""The tables that ``migrate`` makes are the stored format of the outbox and the inbox."""

import pytest
import sqlalchemy as sa

import moorline
from tests.formats import releases
from tests.formats.database import Database
from tests.support.django import first_on, on, stored
from tests.support.stores import Subscriber


def structure(url):
    return {name: table for name, table in Database(url).structure().items() if "moorline" in name}


def create_without_django(url):
    moorline.inbox.Inbox(url)
    return moorline.outbox.Outbox(url)


async def test_the_tables_are_those_made_without_django(project, db_url, database_servers):
    await project.run("call_command('makemigrations', 'moorline', check=True, dry_run=True)")
    plain = database_servers.new_database(sa.make_url(db_url).get_backend_name())
    create_without_django(plain)
    assert len(structure(plain)) == 7
    assert structure(db_url) == structure(plain)


@first_on("mariadb")
async def test_a_database_that_has_some_of_the_tables_migrates_and_keeps_its_rows(
    project, db_url, db
):
    outbox = create_without_django(db_url)
    outbox.add("before")
    outbox.close()
    complete = structure(db_url)
    Database(db_url).execute("DROP TABLE moorline_outbox_messages")  # which 0.1.0 lacks
    output = await project.run("""
        publish("after")
        call_command("migrate", "moorline", "zero", verbosity=0)
        call_command("migrate", verbosity=0)
        call_command("sqlmigrate", "moorline", "0001")
    """)
    assert stored(db) == ["before", "after"]
    assert structure(db_url) == complete
    assert output.count("CREATE TABLE moorline_") == 7


@on(slow=["sqlite"])
async def test_a_router_keeps_the_tables_out_of_a_database(project, db_url, database_servers):
    other = project.databases["other"] = database_servers.new_database("sqlite")
    await project.run(
        """
        class Router:
            def allow_migrate(self, alias, app_label, **hints):
                return alias == "other"

        django.db.router.routers = [Router()]
        for alias in connections:
            call_command("migrate", database=alias)
        """,
        migrate=False,
    )
    assert (len(structure(db_url)), len(structure(other))) == (0, 7)


@first_on("sqlite")
@pytest.mark.parametrize("release", releases.RELEASES)
async def test_a_released_relay_publishes_what_django_stored(
    project, db_url, bus, release, tmp_path
):
    await project.run("publish('e', 'é', key='k', headers={'n': 1})")
    (folder := tmp_path / "release").mkdir()
    old = {"PYTHONPATH": str(releases.install(release, folder))}
    await project.start("-c", "import moorline; print(moorline.__file__)", **old).says(str(folder))
    subscriber = Subscriber()
    async with bus.serve(subscriber.service):
        relay = project.start("-m", "moorline", "relay", db_url, "--no-create", **old)
        await subscriber.has(1)
        await relay.drain()
    [context] = subscriber.contexts
    assert (subscriber.got, context.key, context.headers) == (["é"], "k", {"n": 1})
