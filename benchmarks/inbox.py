"""How fast a worker drains a backlog with an inbox, beside the same worker without one.

    uv run python -m benchmarks.inbox [--database postgresql] [--seconds 1] [--rounds 1]

One worker, in a process of its own and with default settings, takes 200-byte events from a quorum
queue. Each handler is measured against the one above it that has no inbox. Those that do nothing
show the inbox's whole cost. Those that write insert one row, in a transaction of their own or in
the inbox's. Calls come from 64 callers in the worker's process.
"""

import argparse
import asyncio
import multiprocessing
import statistics
import time

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncConnection

import moorline
from moorline.testing import Cluster
from tests.support.databases import KINDS, Servers
from tests.support.tools import in_batches

TEXT = "x" * 200
INSERT = sa.text("INSERT INTO notes VALUES (:text)")
WARM_UP = 0.4


def cases(engine):
    """By name: the handler, whether it has an inbox, and a backlog that lasts a second or so."""

    async def idle(text: str): ...

    async def idle_within(text: str, db: AsyncConnection): ...

    def plain(text: str): ...

    def plain_within(text: str, db: sa.Connection): ...

    def write_within(text: str, db: sa.Connection):
        db.execute(INSERT, {"text": text})

    def write(text: str):
        with engine.begin() as db:
            write_within(text, db)

    return {
        "async": (idle, False, 30_000),
        "async, inbox": (idle, True, 12_000),
        "async, in its transaction": (idle_within, True, 4000),
        "plain": (plain, False, 20_000),
        "plain, inbox": (plain, True, 10_000),
        "plain, in its transaction": (plain_within, True, 4000),
        "writes": (write, False, 4000),
        "writes, in its transaction": (write_within, True, 4000),
        "calls": (idle, False, 0),
        "calls, inbox": (idle, True, 0),
    }


async def rate_of(bus, seconds, most):
    def handled():
        return bus.health().counters.handled

    await asyncio.sleep(WARM_UP)
    before, started = handled(), time.monotonic()
    while time.monotonic() < started + seconds and handled() < most:
        await asyncio.sleep(0.02)
    return (handled() - before) / (time.monotonic() - started)


async def measure(url, db_url, name, seconds):
    engine = sa.create_engine(db_url, pool_size=8, max_overflow=0)
    with engine.begin() as db:
        db.exec_driver_sql("CREATE TABLE notes (note text)")
    handler, has_inbox, backlog = cases(engine)[name]
    service, inbox = moorline.Service("s"), moorline.inbox.Inbox(db_url) if has_inbox else None
    async with moorline.connect(url) as bus:
        if backlog := int(backlog * (seconds + WARM_UP)):
            service.on("e", name="h")(handler)
            async with bus.serve(service, inbox=inbox):
                pass
            await in_batches(backlog, 1000, lambda _: bus.publish("e", TEXT))
            async with bus.serve(service, inbox=inbox):
                return await rate_of(bus, seconds, 0.95 * backlog)

        async def call():
            while not measuring.done():
                await client.call("m", text=TEXT)

        service.method(handler, name="m")
        async with bus.serve(service, inbox=inbox):
            client, measuring = bus.client("s"), asyncio.create_task(rate_of(bus, seconds, 1e9))
            await asyncio.gather(*(call() for _ in range(64)))
            return await measuring


def run(*arguments):
    return asyncio.run(measure(*arguments))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--database", choices=KINDS, default="postgresql")
    parser.add_argument("--seconds", type=float, default=1.0)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--only", nargs="+", default=[""], help="the cases that begin so")
    options, known = parser.parse_args(), cases(None)
    rates = {name: [] for name in known if name.startswith(tuple(options.only))}
    with (
        multiprocessing.get_context("spawn").Pool(1) as pool,
        Cluster(1) as cluster,
        Servers() as servers,
    ):
        print(f"RabbitMQ {'.'.join(map(str, cluster.version))}, {vars(options)}")
        for name in [*rates] * options.rounds:
            url = cluster.url_for(vhost=cluster.add_vhost())
            db_url = servers.new_database(options.database)
            rates[name].append(pool.apply(run, (url, db_url, name, options.seconds)))
    for name, found in rates.items():
        rate, without = statistics.median(found), rates.get(name.partition(",")[0])
        ratio = rate / statistics.median(without or found)
        versus = f", {ratio:.3f} of that without (1/{1 / ratio:.1f})" if "," in name else ""
        print(f"{name:27} {rate:6.0f} a second ({min(found):.0f} to {max(found):.0f}){versus}")


if __name__ == "__main__":
    main()
