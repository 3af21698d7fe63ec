"""An inbox among wrong clocks, purged records, and workers that are busy or frozen."""

import asyncio
import threading
import time
from contextlib import ExitStack, closing

import pytest
import sqlalchemy as sa

import moorline
from moorline.inbox import Inbox, _store
from moorline.testing import eventually
from tests.support.matrix import on_database
from tests.support.raw import envelope
from tests.support.tools import Gate, logged

RESENT = {"x-moorline-resent": True}


@pytest.fixture
def url(moorline_broker):
    return moorline_broker.url


@pytest.fixture
def open_inbox(db_url):
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(closing(Inbox(db_url, **options)))


@pytest.fixture
def asked(monkeypatch):
    """The inbox's answers to attempts to claim."""
    answers, take = [], _store.take
    monkeypatch.setattr(_store, "take", lambda *a: answers.append(found := take(*a)) or found)
    return answers


def execute(db, statement):
    with db.begin() as connection:
        result = connection.exec_driver_sql(statement)
        return result.scalar() if result.returns_rows else None


def records(db):
    return execute(db, "SELECT count(*) FROM moorline_inbox WHERE outcome IS NOT NULL")


def subscriber(handler):
    service = moorline.Service("s")
    service.on("e", name="h")(handler)
    return service


async def cast(raw, id, sent, headers=None):
    request = envelope(method="m", args={}, _unique_id=id)
    await raw.publish("", "s", request, headers=headers, timestamp=int(sent))


@on_database("sqlite")
@pytest.mark.parametrize("meanwhile", ["waits", "is handed back"])
async def test_a_copy_of_a_cast_does_not_run_once_its_record_is_purged(
    connect, bus, raw, db, open_inbox, meanwhile
):
    service, gate, runs = moorline.Service("s", concurrency=1, prefetch=10), Gate(), []
    service.method(gate.wait)
    service.method(lambda: runs.append(1), name="m")
    inbox, sent = open_inbox(retention=2), time.time()
    async with bus.serve(service, inbox=inbox):
        await cast(raw, "1", sent)
        await eventually(lambda: runs)

    async def ended():
        return len(runs) > 1 or await bus.dead_letters("s").count()

    async with (await connect()).serve(service, inbox=inbox) as second:
        await bus.client("s").cast("wait")
        await gate.reached()
        await cast(raw, "1", sent, RESENT)
        await eventually(lambda: not records(db))
        if meanwhile == "waits":
            gate.open()
            await eventually(ended)
        else:
            async with bus.serve(service, inbox=inbox):
                stopping = asyncio.create_task(second.stop())
                await eventually(ended)
                gate.open()
                await stopping
    assert runs == [1]


async def test_a_casts_record_outlasts_its_copies_when_the_senders_clock_is_ahead(
    bus, raw, db, open_inbox
):
    service, runs = subscriber(lambda: None), []
    service.method(lambda: runs.append(1), name="m")
    inbox, sent = open_inbox(retention=0.1), time.time() + 300
    async with bus.serve(service, inbox=inbox):
        await cast(raw, "1", sent)
        await eventually(lambda: runs)
        await bus.publish("e")  # whose record is the younger
        await eventually(lambda: bus.health().counters.handled == 2)
    async with bus.serve(service, inbox=inbox):
        await eventually(lambda: records(db) <= 1)
        await cast(raw, "1", sent, RESENT)
        await eventually(lambda: len(runs) > 1 or bus.health().counters.duplicates)
    assert runs == [1]


async def test_a_worker_whose_clock_is_ahead_breaks_no_lease_and_purges_nothing(
    connect, bus, raw, db, open_inbox, asked, monkeypatch
):
    gate, runs, inbox, now = Gate(), [], open_inbox(retention=120, lease=100), time.time
    first, second = subscriber(gate.wait), subscriber(gate.wait)
    first.on("quick", name="quick")(lambda: None)
    second.method(lambda: runs.append(1), name="m")
    async with bus.serve(first, inbox=inbox):
        await bus.publish("quick")
        await bus.publish("e", id="1")
        await eventually(lambda: gate.arrived and records(db))
        monkeypatch.setattr(time, "time", lambda: now() + 300)
        async with (await connect()).serve(second, inbox=inbox):
            try:
                await asyncio.gather(*(bus.publish("e", id="1") for _ in range(4)))
                await eventually(lambda: len(asked) >= 6)
                assert (len(gate.arrived), records(db)) == (1, 1)
            finally:
                gate.open()
            await cast(raw, "2", now(), RESENT)  # too old only by that clock
            await eventually(lambda: runs)


@on_database("sqlite")
async def test_a_handler_that_blocks_the_event_loop_keeps_its_claim(bus, db, open_inbox):
    margins = []

    async def block():
        time.sleep(0.3)
        ends = "SELECT expires_at FROM moorline_inbox_workers"
        before, deadline = execute(db, ends), time.monotonic() + 10
        while execute(db, ends) == before and time.monotonic() < deadline:
            time.sleep(0.02)
        margins.append(execute(db, ends) - before)

    async with bus.serve(subscriber(block), inbox=open_inbox(lease=0.25)):
        await bus.publish("e")
        await eventually(lambda: margins)
    assert margins[0] > 0


@on_database("postgresql")
async def test_an_outage_longer_than_the_lease_does_not_make_the_living_look_dead(
    bus, open_inbox, asked, monkeypatch
):
    gate, inbox, renew, down = Gate(), open_inbox(lease=1), _store.renew, []

    def unless_down(db, *arguments):
        if down:
            down.append(1)
            db.exec_driver_sql("SELECT out_of_reach")
        renew(db, *arguments)

    monkeypatch.setattr(_store, "renew", unless_down)
    async with bus.serve(subscriber(gate.wait), inbox=inbox):
        await bus.publish("e", id="1")
        await gate.reached()
        down.append(1)
        await eventually(lambda: len(down) > 7)
        await bus.publish("e", id="1")  # the database is back, and no renewal has reached it yet
        await eventually(lambda: len(asked) >= 3 or len(gate.arrived) > 1)
        gate.open()
    assert len(gate.arrived) == 1


@on_database("postgresql", "mariadb")
@pytest.mark.parametrize("frozen_in", ["its claim", "its handler"])
async def test_a_frozen_worker_holds_up_only_its_own_messages(
    bus, open_inbox, monkeypatch, frozen_in
):
    frozen, thaw, got = [], threading.Event(), []
    monkeypatch.setattr("moorline.inbox._processor.BOOKKEEPING_CONNECTIONS", 1)

    def freeze():
        if not frozen:
            frozen.append(1)
            thaw.wait()

    def in_transaction(n: int, db: sa.Connection):
        freeze()
        got.append(n)

    for name in ("take", "take_all") if frozen_in == "its claim" else ():
        take = getattr(_store, name)
        monkeypatch.setattr(_store, name, lambda *a, take=take: (take(*a), freeze())[0])
    service = subscriber(in_transaction if frozen_in == "its handler" else lambda n: got.append(n))
    async with bus.serve(service, inbox=open_inbox(transactions=1)) as first:
        await bus.publish("e", 1, id="1")
        await eventually(lambda: frozen)
        stopping = asyncio.create_task(first.stop())  # so that the rest goes to the other
        try:
            async with bus.serve(service, inbox=open_inbox(transactions=1), grace=0):
                await bus.publish("e", 1, id="1")
                await bus.publish("e", 2, id="2")
                await eventually(lambda: got == [2], 20)
        finally:
            thaw.set()
            await stopping


@on_database("sqlite")
async def test_health_stays_false_while_claims_fail_though_the_lease_is_renewed(
    bus, db, open_inbox, caplog
):
    got = []
    async with bus.serve(subscriber(lambda: got.append(1)), inbox=open_inbox(lease=0.1)):
        execute(db, "ALTER TABLE moorline_inbox RENAME TO aside")
        await bus.publish("e")
        await eventually(lambda: logged(caplog, "the inbox failed"))
        ends = set()
        while len(ends) < 5:
            ends.add(execute(db, "SELECT expires_at FROM moorline_inbox_workers"))
            assert "no such table" in str(bus.health().problems)
            await asyncio.sleep(0.01)
        execute(db, "ALTER TABLE aside RENAME TO moorline_inbox")
        await eventually(lambda: got and bus.health())


@on_database("sqlite")
async def test_an_outcome_that_cannot_be_stored_holds_up_no_other(bus, db, open_inbox):
    service = moorline.Service("s")
    service.method(lambda size: "x" * size, name="m")
    refuse = (
        "CREATE TRIGGER {} BEFORE UPDATE ON moorline_inbox {} BEGIN SELECT RAISE(FAIL, ''); END"
    )
    async with bus.serve(service, inbox=open_inbox(lease=0.1)):
        execute(db, refuse.format("large", "WHEN length(new.outcome) > 1000"))
        execute(db, refuse.format("outage", ""))
        for size in (2000, 1):
            await bus.client("s").call("m", size=size)
        execute(db, "DROP TRIGGER outage")
        await eventually(lambda: records(db) == 1, 10)


@on_database("sqlite")
@pytest.mark.parametrize("transactional", [False, True])
async def test_a_call_that_expires_while_it_is_being_claimed_does_not_start(
    bus, open_inbox, monkeypatch, transactional
):
    service, runs, thaw, take = moorline.Service("s"), [], threading.Event(), _store.take

    def in_transaction(db: sa.Connection):
        runs.append(1)

    service.method(
        in_transaction if transactional else lambda: runs.append(1), name="m", idempotent=True
    )
    monkeypatch.setattr(_store, "take", lambda *arguments: thaw.wait() and take(*arguments))
    async with bus.serve(service, inbox=open_inbox()):
        with pytest.raises(moorline.MoorlineError):
            await bus.client("s", timeout=0.2).call("m")
        await asyncio.sleep(0.25)  # the worker may count the timeout from the call's arrival
        thaw.set()
    assert runs == []
