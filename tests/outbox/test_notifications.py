"""When a writer notifies on PostgreSQL. A relay that missed an event would sleep through a test."""

import asyncio

import psycopg
import pytest
import sqlalchemy as sa

from moorline.testing import eventually
from tests.outbox.test_outbox import subscriber, url  # noqa: F401
from tests.support.matrix import on_database
from tests.support.stores import open_outbox_fixture, outbox_fixture  # noqa: F401

# ruff: noqa: F811

pytestmark = on_database("postgresql")

LEASE = 3600


@pytest.fixture
def notifies(db_url, db, outbox):
    """Adds an event after those statements, and says whether that notified."""

    def add(*statements):
        with db.begin() as connection:
            for statement in statements:
                connection.exec_driver_sql(statement)
            outbox.add("e", connection=connection)
        listener.execute("NOTIFY moorline_outbox, 'last'")
        heard = []
        while "last" not in heard:
            heard += [each.payload for each in listener.notifies(timeout=10, stop_after=1)]
        return len(heard) > 1

    with psycopg.connect(db_url.replace("+psycopg", ""), autocommit=True) as listener:
        listener.execute("LISTEN moorline_outbox")
        yield add


async def asleep(relay):
    await eventually(lambda: relay._listener.listening and not relay._sender.in_hand, 10)


async def test_only_a_relay_that_sleeps_is_notified(bus, outbox, db, notifies, subscriber):
    assert not notifies()
    with db.connect() as unfinished:
        outbox.add("e", connection=unfinished)
        async with bus.relay(outbox, lease=LEASE) as relay:
            await subscriber.has(1)
            assert not notifies()
            unfinished.rollback()
            await asleep(relay)
            assert notifies()


async def test_a_relay_stays_awake_for_a_transaction_that_will_not_notify(
    bus, outbox, db, subscriber
):
    with db.connect() as late:
        outbox.add("e", "late", connection=late)
        async with bus.relay(outbox, lease=LEASE) as relay:
            await eventually(lambda: relay._listener.connected)
            outbox.add("e", "early")
            await subscriber.has(1)
            await asyncio.sleep(0.2)  # in which it would have gone to sleep
            late.commit()
            await eventually(lambda: subscriber.got == ["early", "late"], 10)


async def test_an_open_transaction_keeps_no_other_from_waking_the_relay(
    bus, outbox, db, subscriber
):
    async with bus.relay(outbox, lease=LEASE) as relay:
        await asleep(relay)
        with db.connect() as unfinished:
            outbox.add("e", "never", connection=unfinished)
            for n in range(3):
                outbox.add("e", n)
                await eventually(lambda n=n: n in subscriber.got, 10)


async def test_no_event_is_missed_while_the_relay_falls_asleep(bus, outbox, subscriber):
    async with bus.relay(outbox, lease=LEASE):
        for n in range(20):
            await asyncio.to_thread(outbox.add, "e", n, key="k")
            await eventually(lambda n=n: n in subscriber.got, 10)
            await asyncio.sleep(n / 2000)
    assert subscriber.got == [*range(20)]


async def test_a_relay_of_0_1_0_is_always_notified(notifies):
    assert notifies("UPDATE moorline_outbox_relay SET relay = 'host:1:abcde2', lease_until = 1")
    assert not notifies("UPDATE moorline_outbox_relay SET lease_until = 0")  # as when it stops


async def test_a_serializable_transaction_does_not_read_the_lease(outbox, db):
    with db.execution_options(isolation_level="SERIALIZABLE").begin() as connection:
        outbox.add("e", connection=connection)
        read = "SELECT relation::regclass::text FROM pg_locks WHERE mode = 'SIReadLock'"
        assert "moorline_outbox_relay" not in connection.scalars(sa.text(read)).all()


async def test_a_login_that_may_not_read_the_lease_can_add(notifies, db):
    role = f"writer_{db.url.database}"
    assert notifies(
        f"CREATE ROLE {role}",
        f"GRANT SELECT, INSERT ON moorline_outbox TO {role}",
        f"GRANT USAGE ON moorline_outbox_id_seq TO {role}",
        f"SET LOCAL ROLE {role}",
    )


async def test_a_login_can_add_after_it_changes_to_a_role_that_may_not_read_the_lease(notifies, db):
    role = f"writer_{db.url.database}"
    notifies(
        f"CREATE ROLE {role}",
        f"GRANT SELECT, INSERT ON moorline_outbox TO {role}",
        f"GRANT USAGE ON moorline_outbox_id_seq TO {role}",
    )
    assert notifies(f"SET LOCAL ROLE {role}")
