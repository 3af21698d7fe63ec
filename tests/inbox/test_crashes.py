"""The inbox on a real cluster, while workers and nodes die."""

import asyncio

import pytest

import moorline
from examples import ledger
from moorline.testing import eventually
from tests.support.matrix import on_database, sized
from tests.support.tools import waiting_dead
from tests.support.traffic import Traffic


async def test_a_worker_that_dies_holding_claims(bus, processes, db_url):
    source = """
        import os, time, moorline
        from tests.support.services import shop

        inbox = moorline.inbox.Inbox(os.environ["DB"], lease=1)
        with moorline.blocking.connect() as bus, bus.serve(shop, inbox=inbox):
            print("serving")
            time.sleep(999)
    """
    first, client = processes.script(source, DB=db_url), bus.client("shop", timeout=100)
    await first.says("serving")
    await client.cast("once", n=0, seconds=99)
    started = [asyncio.create_task(client.call("once", n=n, seconds=99)) for n in range(1, 7)]
    repeatable = asyncio.create_task(client.call("again", n=7, seconds=1))
    await eventually(lambda: (len(processes.noted("once")), processes.noted("again")) == (7, [7]))
    unstarted = asyncio.create_task(client.call("once", n=8))
    await eventually(lambda: bus.health().counters.confirmed == 9)
    first.kill()
    processes.script(source, DB=db_url)
    assert (await repeatable, await unstarted) == (7, 8)
    for error in await asyncio.gather(*started, return_exceptions=True):
        assert (type(error), "a worker died" in str(error)) == (moorline.OutcomeUnknown, True)
    assert "a worker died" in (await waiting_dead(bus, "shop", 1))[0].error
    assert sorted(processes.noted("once")) == [*range(7), 8]


@on_database("postgresql")
@sized("kills", 1, 15)
@pytest.mark.own_cluster
async def test_with_an_inbox_node_kills_fail_no_call_and_repeat_no_method(
    cluster, url, processes, db_url, kills
):
    await asyncio.gather(*(processes.worker("shop", "--inbox", db_url) for _ in range(2)))
    async with Traffic(url, processes) as traffic:
        for node in (cluster.nodes * 5)[:kills]:
            node.kill()
            await traffic.flowing()
            await asyncio.to_thread(node.start)
            await asyncio.to_thread(node.wait_caught_up)
    await traffic.check_guarantees()
    print({kind: len(numbers) for kind, numbers in traffic.succeeded.items()})
    assert not any(traffic.errors.values())
    for kind in ("again", "tick"):
        assert sorted(processes.noted(kind)) == sorted(traffic.succeeded[kind])


@pytest.mark.parametrize(
    ("kind", "transfers"),
    [
        ("sqlite", 600),
        *(
            pytest.param(kind, 10_000, marks=pytest.mark.drill)
            for kind in ("sqlite", "postgresql", "mariadb")
        ),
    ],
)
@pytest.mark.own_cluster
def test_the_ledger_example_ends_with_the_right_balances(
    cluster, url, database_servers, kind, transfers
):
    teller, books = (database_servers.new_database(kind) for _ in range(2))
    expected, found, kills = ledger.run(cluster, url, teller, books, transfers)
    print(kind, dict(kills))
    assert found == expected
    assert kills.keys() == {"node", "relay", "worker"}
