"""The outbox against a real broker that is down, full or blocked, and relays that die."""

import asyncio
import json
import random
from collections import Counter

import pytest

from moorline._broker import declarations
from moorline._transport.interface import Binding, Exchange
from moorline.testing import eventually
from tests.support.databases import KINDS
from tests.support.matrix import on_database, sized, slow
from tests.support.stores import (  # noqa: F401
    Subscriber,
    add_all,
    open_outbox_fixture,
    outbox_fixture,
    status_when,
)

EVENTS = Exchange("moorline.events", "topic")


@pytest.fixture
async def subscriber(bus):
    subscriber = Subscriber()
    async with bus.serve(subscriber.service):
        yield subscriber


@pytest.fixture
def relay(processes, db_url):
    return lambda *options: processes.start(
        "-m", "moorline", "relay", db_url, "--lease", "0.5", *options
    )


@on_database("sqlite")
async def test_a_queue_held_full_costs_no_connections_floods_nobody_and_drains(
    connect, cluster, moorline_vhost, proxy, proxy_url, raw, outbox, db, subscriber
):
    full = declarations.quorum("full", {"x-max-length": 5, "x-overflow": "reject-publish"})
    bindings = tuple(Binding(EVENTS.name, name, "#") for name in ("full", "roomy"))
    await raw.declare(full, declarations.quorum("roomy"), exchanges=(EVENTS,), bindings=bindings)
    add_all(outbox, db, range(300))
    bus = await connect(proxy_url, name="relay")
    async with bus.relay(outbox, max_pause=0.01) as relay:
        assert "full" in (await status_when(outbox, state="flow-stopped")).last_error
        goal = proxy.sent["Basic.Publish"] + 200
        await eventually(lambda: proxy.sent["Basic.Publish"] >= goal)
        listed = await asyncio.to_thread(
            cluster.nodes[0].ctl, "list_connections", "client_properties"
        )
        assert (listed.count("relay publishing"), listed.count("relay consuming")) == (1, 0)
        assert (relay.state, outbox.status().parked) == ("flow-stopped", 0)
        assert len(subscriber.firsts) < 30  # one event is retried, not the backlog
        assert max(Counter(subscriber.got).values()) <= 2

        taken = set()
        async with raw.connection() as connection:
            receiver = await connection.receiver("full")
            await receiver.consume(
                lambda d: (taken.add(int(d.message.body)), receiver.ack(d.tag)), 100
            )
            await eventually(lambda: taken == set(range(300)), 60)
        await status_when(outbox, state="flowing", backlog=0)
    await subscriber.has(300)
    assert (proxy.accepted, proxy.peak) == (1, 1)


@on_database(slow("sqlite"), "postgresql", slow("mariadb"))
async def test_what_was_committed_in_an_outage_arrives_and_a_repeat_keeps_its_id(
    connect, proxy, proxy_url, outbox, db, relay, subscriber
):
    proxy.refuse()
    ids = {}
    for n in range(110):
        with db.connect() as connection:
            id = outbox.add("e", n, connection=connection)
            if n % 11:
                connection.commit()
                ids[n] = id
    failures = []
    async with (await connect(proxy_url, wait=0, timeout=0.005)).relay(outbox) as failing:
        await eventually(lambda: failing._sender)
        complain = failing._sender._complain
        failing._sender._complain = lambda error: (failures.append(error), complain(error))
        await eventually(lambda: len(failures) >= 100)
        status = await status_when(outbox, state="broker-down")
    assert (status.backlog, status.parked, "not connected" in status.last_error) == (100, 0, True)

    doomed = relay("--url", proxy_url)
    await doomed.says("broker-down")
    with db.begin() as blocker:  # so that the relay cannot mark anything as sent
        blocker.exec_driver_sql("UPDATE moorline_outbox SET name = name")
        proxy.resume()
        await subscriber.has(1)
        doomed.kill()
    relay()
    await status_when(outbox, backlog=0)
    await eventually(lambda: len(subscriber.got) > len(subscriber.firsts) == 100)
    assert {
        (n, each.id) for n, each in zip(subscriber.got, subscriber.contexts, strict=True)
    } == set(ids.items())


async def test_a_transaction_that_commits_late_is_not_passed_over(bus, outbox, db, subscriber):
    async with bus.relay(outbox):
        with db.begin() as slow:
            outbox.add("e", "A", connection=slow)
            second = asyncio.create_task(asyncio.to_thread(outbox.add, "e", "B"))
            if db.name != "sqlite":  # which has one writer, so there B waits
                await subscriber.has(1)
                await status_when(outbox, backlog=0)
        await second
        await subscriber.has(2)
    assert subscriber.got == (["A", "B"] if db.name == "sqlite" else ["B", "A"])


@pytest.mark.parametrize(
    ("db_url", "leases"),
    [
        *((kind, "kept") for kind in KINDS),
        slow("sqlite", "ignored"),
        ("postgresql", "ignored"),
        slow("mariadb", "ignored"),
    ],
    indirect=["db_url"],
)
async def test_two_relays_keep_the_order_of_a_key(connect, outbox, subscriber, monkeypatch, leases):
    if leases == "ignored":
        monkeypatch.setattr("moorline.outbox._store.lead", lambda *_: True)
    count = 1000 if leases == "ignored" else 200
    async with (await connect()).relay(outbox) as one, (await connect()).relay(outbox) as two:
        await asyncio.to_thread(lambda: [outbox.add("e", n, key="k") for n in range(count)])
        await subscriber.has(count)
        states = {one.state, two.state}
    assert subscriber.firsts == list(range(count))
    if leases == "kept":
        assert (len(subscriber.got), states) == (count, {"flowing", "standby"})


@on_database("sqlite")
async def test_a_relay_with_a_broker_takes_over_from_one_without(
    connect, bus, proxy, proxy_url, outbox, subscriber
):
    async with (await connect(proxy_url)).relay(outbox):
        await status_when(outbox, state="flowing")
        async with bus.relay(outbox) as second:
            proxy.refuse()
            outbox.add("e", 1)
            await subscriber.has(1)
            assert second.state == "flowing"


@on_database("sqlite", slow("postgresql"), slow("mariadb"))
@sized("kills", 3, 20)
async def test_a_relay_that_is_killed_at_random_moments_loses_nothing(
    outbox, db, relay, subscriber, kills
):
    chance, count = random.Random(kills), 0
    for _ in range(kills):
        with db.begin() as connection:
            for n in range(count, count := count + 700):
                outbox.add("e", n, key=f"k{n % 50}", connection=connection)
        running, moment = relay(), len(subscriber.got) + chance.randrange(1, 600)
        await eventually(lambda: len(subscriber.got) >= moment)  # noqa: B023
        running.kill()
    last = relay()
    await last.says("relaying from")  # the one before may have sent everything
    await subscriber.has(count)
    await status_when(outbox, backlog=0, state="flowing")
    await last.drain()
    print(f"{db.name}: {count} events, {len(subscriber.got) - count} duplicates")
    for key in range(50):
        assert [n for n in subscriber.firsts if n % 50 == key] == list(range(key, count, 50))


@on_database("sqlite")
async def test_the_commands_show_the_status_and_retry_parked_rows(
    url, outbox, db_url, processes, relay, subscriber
):
    outbox.add("e", "x" * 5 * 2**20)  # over the broker's limit, and under ours
    outbox.add("e", "small")
    running = relay()
    await status_when(outbox, parked=1, backlog=0)
    _, out, _ = await processes.command("outbox", "status", db_url, "--json")
    assert json.loads(out).items() >= {"state": "flowing", "parked": 1, "backlog": 0}.items()
    await running.drain()
    assert "no-relay" in (await processes.command("outbox", "status", MOORLINE_OUTBOX=db_url))[1]
    assert "larger than" in (await processes.command("outbox", "parked", db_url))[1]
    assert await processes.command("outbox", "retry", db_url, "--row", "1") == (0, "queued 1\n", "")
    assert (await processes.command("outbox", "status", db_url + "x"))[0] == 2
    code, _, error = await processes.command("relay", db_url, "--url", url + "typo")
    assert (code, "virtual host" in error, subscriber.got) == (2, True, ["small"])
