"""A handler that commits to PostgreSQL, one event at a time and with batch=500.

    uv run python -m benchmarks.batches [--events 60000] [--rounds 3] [--concurrency N]

One worker, in a process of its own, drains a backlog of small events from a quorum queue. Both
handlers are plain functions that insert their rows with one statement and commit: in a transaction
of their own, or in the inbox's. All else is at its default.
Without batches, the backlog is a tenth as long.
"""

import argparse
import asyncio
import itertools
import multiprocessing
import statistics
import time
from dataclasses import dataclass

import sqlalchemy as sa

import moorline
from moorline.testing import Cluster
from tests.support.databases import Servers
from tests.support.tools import in_batches

INSERT_ONE = sa.text("INSERT INTO clicks VALUES (:id, :page)")
INSERT_ALL = sa.text(
    "INSERT INTO clicks SELECT * FROM unnest(CAST(:ids AS bigint[]), CAST(:pages AS text[]))"
)


@dataclass
class Click:
    id: int
    page: str


def service_for(engine, batch, inbox, concurrency):
    def one(click: Click, db: sa.Connection):
        db.execute(INSERT_ONE, {"id": click.id, "page": click.page})

    def many(clicks: list[Click], db: sa.Connection):
        db.execute(INSERT_ALL, {"ids": [c.id for c in clicks], "pages": [c.page for c in clicks]})

    def commit_one(click: Click):
        with engine.begin() as db:
            one(click, db)

    def commit_many(clicks: list[Click]):
        with engine.begin() as db:
            many(clicks, db)

    handler = (many if batch else one) if inbox else (commit_many if batch else commit_one)
    service = moorline.Service("clicks")
    service.on("click", name="store", batch=batch, concurrency=concurrency)(handler)
    return service


async def drain(url, db_url, count, batch, inbox, concurrency):
    engine = sa.create_engine(db_url, pool_size=16, max_overflow=0)
    with engine.begin() as db:
        db.exec_driver_sql("CREATE TABLE clicks (id bigint PRIMARY KEY, page text)")
    service = service_for(engine, batch, inbox, concurrency)
    options = {"inbox": moorline.inbox.Inbox(db_url) if inbox else None}

    def stored():
        with engine.connect() as db:
            return db.exec_driver_sql("SELECT count(*) FROM clicks").scalar()

    async with moorline.connect(url) as bus:
        async with bus.serve(service, **options):
            pass
        await in_batches(count, 500, lambda n: bus.publish("click", Click(n, f"/page/{n}")))
        async with bus.serve(service, **options):
            started = time.monotonic()
            while bus.health().counters.handled < count // (batch or 1) or stored() < count:
                await asyncio.sleep(0.02)
            return count / (time.monotonic() - started)


def run(*arguments):
    return asyncio.run(drain(*arguments))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--events", type=int, default=60_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--concurrency", type=int)
    options = parser.parse_args()
    rates = {case: [] for case in itertools.product((False, True), (None, 500))}
    with Cluster(1) as cluster, Servers() as servers:
        print(f"RabbitMQ {'.'.join(map(str, cluster.version))}, {vars(options)}")
        for _, (inbox, batch) in itertools.product(range(options.rounds), rates):
            url, db_url = (
                cluster.url_for(vhost=cluster.add_vhost()),
                servers.new_database("postgresql"),
            )
            count = options.events if batch else options.events // 10
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                arguments = url, db_url, count, batch, inbox, options.concurrency
                rates[inbox, batch].append(pool.apply(run, arguments))
    for (inbox, batch), found in rates.items():
        rate = statistics.median(found)
        print(
            f"{'inbox' if inbox else 'no inbox':9} batch={batch!s:5} {rate:6.0f} events/s "
            f"({min(found):.0f} to {max(found):.0f}), "
            f"{rate / statistics.median(rates[inbox, None]):.1f} times"
        )


if __name__ == "__main__":
    main()
