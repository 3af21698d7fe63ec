"""How fast a relay drains a backlog, and how fast 16 writers add to an outbox.

    uv run python -m benchmarks.outbox [relay] [--backlog 50000 ...] [--rounds N]
    uv run python -m benchmarks.outbox key
    uv run python -m benchmarks.outbox add [--seconds 1]

relay: 200-byte events with 1,000 different keys go to one quorum queue, from a process of their
own. The relay is measured against ``bus.publish`` with as many in flight as the relay's window.
The queue keeps only its newest messages, so the broker is in the same state whatever the backlog.

key: they all have one key, and the relay is measured against bare pika, which awaits each confirm.

add: 16 threads each commit one event at a time, with 1,000 keys, to PostgreSQL, whose commits take
2 ms. They are measured against a plain insert of the same row, by SQLAlchemy's Core or by Django's
ORM. For half of the cases a relay runs, and it and the broker share the cores with the writers.
"""

import argparse
import asyncio
import itertools
import multiprocessing
import re
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path

import pika
import sqlalchemy as sa

import moorline
from moorline._broker import declarations
from moorline._broker.send_window import MAX_WINDOW
from moorline._transport.interface import Binding, Exchange
from moorline.outbox import _rows
from moorline.outbox._tables import QUEUED
from moorline.testing import Cluster
from tests.support.databases import Servers
from tests.support.raw import Raw

TEXT = "x" * 200
EVENTS = Exchange("moorline.events", "topic")
DIRECT, ONE_KEY, WRITERS = 50_000, 3000, 16
SPAWN = multiprocessing.get_context("spawn")


async def rate_of(bus, count):
    """From the first confirm, so that connecting and declaring count on neither side."""
    while not (before := bus.health().counters.confirmed):
        await asyncio.sleep(0.001)
    started = time.monotonic()
    while bus.health().counters.confirmed < count:
        await asyncio.sleep(0.01)
    return (count - before) / (time.monotonic() - started)


async def direct(url, count):
    async def publisher():
        for n in numbers:
            await bus.publish("e", TEXT, key=str(n % 1000))

    numbers = iter(range(count))
    async with moorline.connect(url) as bus:
        publishers = (publisher() for _ in range(MAX_WINDOW))
        return (await asyncio.gather(rate_of(bus, count), *publishers))[0]


async def bare(url, count):
    with pika.BlockingConnection(pika.URLParameters(url)) as connection:
        channel, started = connection.channel(), time.monotonic()
        channel.confirm_delivery()
        for n in range(count):
            properties = pika.BasicProperties(delivery_mode=2, message_id=str(n))
            channel.basic_publish(EVENTS.name, "e", TEXT.encode(), properties)
        return count / (time.monotonic() - started)


async def relay(url, count, db_url):
    outbox = moorline.outbox.Outbox(db_url)
    async with moorline.connect(url) as bus, bus.relay(outbox):
        rate = await rate_of(bus, count)
    assert outbox.status().backlog == 0
    return rate


def fill(db_url, count, keys):
    outbox = moorline.outbox.Outbox(db_url)
    columns = [each for each in QUEUED.c if each.name != "id"]
    rows = [_rows.of_event("e", TEXT, {"key": str(n % keys)}, 2**20) for n in range(1000)]
    outbox._database.run(lambda db: db.execute(QUEUED.insert(), rows))
    for done in range(1000, count, 1000):  # copies, which are quicker to make
        first = sa.select(*columns).order_by(QUEUED.c.id).limit(min(1000, count - done))
        outbox._database.run(sa.Connection.execute, QUEUED.insert().from_select(columns, first))
    outbox.close()


def run(function, *arguments):
    rate = asyncio.run(function(*arguments))
    return rate, int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


@contextmanager
def sink(cluster):
    vhost = cluster.add_vhost()
    url, queue = cluster.url_for(vhost=vhost), declarations.quorum("sink", {"x-max-length": 10_000})
    bindings = (Binding(EVENTS.name, "sink", "#"),)
    asyncio.run(Raw(url).declare(queue, exchanges=(EVENTS,), bindings=bindings))
    yield url
    cluster.api("DELETE", f"vhosts/{vhost}")


def measure(pool, cluster, function, *arguments):
    with sink(cluster) as url:
        return pool.apply(run, (function, url, *arguments))


def relaying(cluster, servers, options):
    """Yields each case's name, its baseline's, its rate and its peak memory."""

    def alone(*arguments):
        with SPAWN.Pool(1) as pool:
            return measure(pool, cluster, *arguments)

    alone(direct, DIRECT // 5)  # the broker is slower at first
    for _ in range(options.rounds or 2):
        yield "direct", "direct", *alone(direct, DIRECT)
        for kind, backlog in itertools.product(options.databases, options.backlog):
            fill(db_url := servers.new_database(kind), backlog, 1000)
            yield f"{kind} {backlog:,}", "direct", *alone(relay, backlog, db_url)


def relaying_one_key(cluster, servers, options):
    with SPAWN.Pool(1) as pool:
        for _ in range(options.rounds or 5):
            yield "bare loop", "bare loop", measure(pool, cluster, bare, ONE_KEY)[0], None
            for kind in options.databases:
                fill(db_url := servers.new_database(kind), ONE_KEY, 1)
                yield kind, "bare loop", measure(pool, cluster, relay, ONE_KEY, db_url)[0], None


@cache
def writers(db_url):
    """By name, what commits one row."""
    import django
    from django.conf import settings

    url, outbox = sa.make_url(db_url), moorline.outbox.Outbox(db_url)
    login = {"NAME": url.database, "USER": url.username, "HOST": url.host, "PORT": url.port}
    settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.postgresql", **login}})
    django.setup()
    from django.db import models, transaction

    from moorline.django import publish

    class Plain(models.Model):
        id = models.BigAutoField(primary_key=True)
        message_id, name, event_key = (models.CharField() for _ in range(3))
        body, require_subscriber = models.BinaryField(), models.BooleanField()
        created_at = models.BigIntegerField()

        class Meta:
            app_label, db_table = "benchmark", "plain"

    engine = sa.create_engine(db_url, pool_size=WRITERS)
    plain = QUEUED.to_metadata(sa.MetaData(), name="plain")
    plain.create(engine)
    row = _rows.of_event("e", TEXT, {"key": "k"}, 2**20) | {"created_at": 0}
    del row["headers"]

    key = itertools.cycle(map(str, range(1000))).__next__

    def in_transaction(write):
        with engine.begin() as db:
            write(db)

    return {
        "insert": lambda: in_transaction(lambda db: db.execute(plain.insert(), row)),
        "add": lambda: in_transaction(lambda db: outbox.add("e", TEXT, key=key(), connection=db)),
        "Django's create": transaction.atomic(lambda: Plain.objects.create(**row)),
        "Django's publish": transaction.atomic(lambda: publish("e", TEXT, key=key())),
    }


async def write(db_url, name, seconds):
    def writer(commit):
        count = 0
        while (now := time.monotonic()) < start + seconds:
            commit()
            count += now >= start  # until then, it connects and warms up
        return count

    commit = writers(db_url)[name]
    start = time.monotonic() + 0.3
    with ThreadPoolExecutor(WRITERS) as threads:
        return sum(threads.map(writer, [commit] * WRITERS)) / seconds


def serve_relay(url, db_url, started, stop):
    with moorline.blocking.connect(url) as bus, bus.relay(moorline.outbox.Outbox(db_url)):
        started.set()
        stop.wait()


@contextmanager
def running_relay(cluster, db_url):
    started, stop = SPAWN.Event(), SPAWN.Event()
    with sa.create_engine(db_url, poolclass=sa.NullPool).begin() as db:
        db.execute(QUEUED.delete())
    with sink(cluster) as url:
        process = SPAWN.Process(target=serve_relay, args=(url, db_url, started, stop), daemon=True)
        process.start()
        assert started.wait(30)
        yield
        stop.set()
        process.join()


def adding(cluster, servers, options):
    for setting in ("commit_delay = 2000", "commit_siblings = 0"):
        servers.server("postgresql").execute(f"ALTER ROLE app SET {setting}")
    db_url = servers.new_database("postgresql")
    pairs = [("insert", "add"), ("Django's create", "Django's publish")] * (options.rounds or 2)
    with SPAWN.Pool(1) as pool:
        for suffix in ("", ", with a relay"):
            with running_relay(cluster, db_url) if suffix else nullcontext():
                for pair in pairs:
                    for name in pair:
                        rate, _ = pool.apply(run, (write, db_url, name, options.seconds))
                        yield name + suffix, pair[0] + suffix, rate, None


MODES = {"relay": relaying, "key": relaying_one_key, "add": adding}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("what", nargs="?", choices=MODES, default="relay")
    parser.add_argument("--backlog", type=int, nargs="+", default=[50_000])
    parser.add_argument("--databases", nargs="+", default=["sqlite", "postgresql"])
    parser.add_argument("--seconds", type=float, default=1.0)
    parser.add_argument("--rounds", type=int)
    options, rates, memory, baselines = parser.parse_args(), {}, {}, {}
    with Cluster(1) as cluster, Servers() as servers:
        print(f"RabbitMQ {'.'.join(map(str, cluster.version))}, {vars(options)}")
        for name, baseline, rate, peak in MODES[options.what](cluster, servers, options):
            rates.setdefault(name, []).append(rate)
            baselines[name], memory[name] = baseline, peak
    for name, found in rates.items():
        rate, baseline = statistics.median(found), baselines[name]
        print(
            f"{name:31} {rate:6.0f} a second ({min(found):.0f} to {max(found):.0f}), "
            f"{rate / statistics.median(rates[baseline]):.2f} of {baseline}"
            + (f", peak {memory[name]:.0f} MB" if memory[name] else "")
        )


if __name__ == "__main__":
    main()
