"""examples/shop, run as its README says."""

import asyncio
import re
import shlex
import time
from contextlib import ExitStack

import pytest
import sqlalchemy as sa

from moorline.testing import eventually
from tests.support.django import column, on
from tests.support.processes import ROOT
from tests.support.tools import in_batches, waiting_dead
from tests.support.web import request, reserved_port

FOLDER = ROOT / "examples/shop"


class Shop:
    def __init__(self, site, gateway, servers):
        self._site, self._gateway, self.servers = site, gateway, servers

    def order(self, id, cents=250):
        return request(self._site, f"orders/{id}", {"item": "anchor", "cents": cents}, "PUT")

    def restock(self, count):
        return request(self._gateway, f"stock/anchor?count={count}", method="POST", token="sesame")

    def track(self, id, token="sesame"):
        return request(self._gateway, f"orders/{id}", token=token)

    async def shows(self, id, **progress):
        async def does():
            return await self.track(id) == (200, progress)

        await eventually(does, 60)


@pytest.fixture
async def shop(processes, db_url):
    url, processes.cwd = sa.make_url(db_url), FOLDER
    env = {"PGHOST": url.host, "PGPORT": str(url.port), "PGUSER": url.username}
    env |= {"PGDATABASE": url.database, "SHOP_TOKEN": "sesame"}
    env |= {"DJANGO_SETTINGS_MODULE": "settings"}
    with ExitStack() as stack:
        site, gateway = (stack.enter_context(reserved_port()) for _ in range(2))
        text = (FOLDER / "README.md").read_text().partition("```sh")[2]
        text = re.sub("800[01]", lambda m: str(site if m[0] == "8000" else gateway), text)
        migrate, *commands = (
            shlex.split(line.removeprefix("python") if "manage.py" in line else f"-m {line}")
            for line in re.findall("^(?:python|moorline|gunicorn|uvicorn) .*", text, re.M)
        )
        assert await processes.start(*migrate, **env).exit_code() == 0
        servers = [processes.start(*each, **env) for each in commands]
        ready = "relaying", "serving", "serving", "Booting worker", "running on"
        await asyncio.gather(*(each.says(text) for each, text in zip(servers, ready, strict=True)))
        yield Shop(site, gateway, servers)


@on("postgresql")
async def test_an_order_is_charged_waits_for_stock_and_is_shipped(shop, bus):
    assert await shop.track(1, token="guess") == (403, {"error": "wrong token"})
    assert await shop.track(1) == (404, {"error": "order 1 has not been charged"})
    assert (await shop.order(1, cents=-1))[0] == 400
    assert [(await shop.order(1))[0] for _ in range(2)] == [201, 200]
    await shop.shows(1, cents=250, parcels=0)
    await shop.order(2, cents=10**6)
    [letter] = await waiting_dead(bus, "billing", 1)
    assert "needs a person's approval" in repr(letter)
    assert await shop.restock(5) == (200, None)
    await shop.shows(1, cents=250, parcels=1)


@on(slow=["postgresql"])
@pytest.mark.own_cluster
@pytest.mark.timeout(240)
async def test_each_order_is_charged_once_through_a_database_restart_and_node_kills(
    shop, bus, cluster, database_servers, db_url
):
    db = sa.create_engine(db_url, poolclass=sa.NullPool)
    server, placed, refused, total = database_servers.server("postgresql"), [], [], 600
    assert await shop.restock(1000) == (200, None)  # enough to ship some twice
    allowed = 0  # so that every fault has orders left to meet

    async def place(id):
        async def is_taken():
            if (status := (await shop.order(id, cents=100 + id))[0]) not in (200, 201):
                refused.append(status)
            return status in (200, 201)

        await eventually(lambda: id < allowed, 200)
        await eventually(is_taken, 60)
        placed.append(id)

    def charges():
        return column(db, "SELECT order_id FROM orders_charge ORDER BY 1")

    def parcels():
        return column(db, "SELECT shipped_for FROM units WHERE shipped_for >= 0 ORDER BY 1")

    ordering, took = asyncio.create_task(in_batches(total, 4, place)), []
    for node in (None, *cluster.nodes):  # the database first
        allowed += 100
        await eventually(lambda: len(charges()) >= allowed - 80, 60)  # noqa: B023
        struck = time.monotonic()
        await asyncio.to_thread(node.kill if node else server.stop)
        allowed += 50
        if not node:
            await eventually(lambda: refused)
            await asyncio.to_thread(server.start)
        await eventually(lambda: len(set(parcels())) == allowed, 90)  # noqa: B023
        took.append(round(time.monotonic() - struck, 1))
        if node:
            await asyncio.to_thread(node.start)
            await asyncio.to_thread(node.wait_caught_up)
    await ordering
    await shop.shows(total - 1, cents=99 + total, parcels=1)
    assert [each.poll() for each in shop.servers] == [None] * 5
    await eventually(lambda: not column(db, "SELECT id FROM moorline_outbox"))
    assert [await bus.dead_letters(name).count() for name in ("billing", "warehouse")] == [0, 0]
    for each in shop.servers[:3]:
        await each.drain()
    print(f"{len(placed)} orders, {len(refused)} HTTP errors; all shipped {took} s after faults")
    assert charges() == parcels() == [*range(total)]
