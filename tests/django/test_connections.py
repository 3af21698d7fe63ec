"""The ORM's connections around handlers, which need nothing of moorline's app."""

import asyncio

import pytest
import sqlalchemy as sa

from moorline.testing import eventually
from tests.support.django import column, entries, on


@on("postgresql", slow=["mariadb"])
@pytest.mark.parametrize("max_age", [pytest.param(0, marks=pytest.mark.slow), None])
async def test_no_handler_fails_after_the_database_restarts(
    project, processes, bus, db_url, db, database_servers, max_age
):
    project.settings = {"INSTALLED_APPS": ["tests.django.project"], "ROOT_URLCONF": None}
    project.database_settings = {"CONN_MAX_AGE": max_age}
    await project.run()
    run = "import django; django.setup(); from moorline._cli import main; main()"
    await project.start("-c", run, "run", "tests.django.project.services:journal").says("serving")
    dead = bus.dead_letters("journal")

    async def handle(numbers):
        async def settled():
            return len(processes.noted("entered")) + await dead.count() == numbers.stop

        for number in numbers:
            await bus.publish("plain" if number % 2 else "async", number)
        await eventually(settled)

    await handle(range(20))
    server = database_servers.server(sa.make_url(db_url).get_backend_name())
    await asyncio.to_thread(server.stop)
    await asyncio.to_thread(server.start)
    await handle(range(20, 40))
    assert entries(db) == [*range(40)]


@on(slow=["postgresql"])
async def test_no_connection_outlives_its_handler_by_default(project, processes, bus, db):
    await project.run()
    await project.worker("journal")
    for number in range(20):
        await bus.publish("plain" if number % 2 else "async", number)
    await eventually(lambda: len(processes.noted("entered")) == 20)
    others = (
        "SELECT pid FROM pg_stat_activity WHERE datname = current_database() "
        "AND backend_type = 'client backend' AND pid <> pg_backend_pid()"
    )
    await eventually(lambda: not column(db, others), 10)
    assert len(entries(db)) == 20


async def test_django_is_not_imported_for_handlers_and_need_not_be_configured(processes):
    script = processes.script("""
        import sys, threading, moorline

        service = moorline.Service("s")

        @service.method
        def plain() -> None: ...

        @service.method
        async def threads() -> int:
            return threading.active_count()

        with moorline.blocking.connect("memory://") as bus, bus.serve(service):
            client = bus.client("s")
            client.call(plain)
            before = client.call(threads)
            assert not {"django", "asgiref"} & sys.modules.keys()
            import django.db

            client.call(plain)
            assert client.call(threads) == before
    """)
    assert await script.exit_code() == 0, script.output
