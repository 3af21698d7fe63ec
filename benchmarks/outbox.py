"""How fast a relay drains a backlog, beside direct confirmed publishing.

    uv run python -m benchmarks.outbox [--backlog 100000 1000000] [--rounds 3]

Both publish 200-byte events with 1,000 different keys to one quorum queue, from a process of their
own. The direct side keeps as many publishes in flight as the relay's window. The queue keeps only
its newest messages, so that the broker is in the same state whatever the backlog.
"""

import argparse
import asyncio
import itertools
import multiprocessing
import re
import statistics
import time
from pathlib import Path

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
DIRECT = 100_000


async def direct(url, count):
    async def publisher():
        for n in numbers:
            await bus.publish("e", TEXT, key=str(n % 1000))

    numbers = iter(range(count))
    async with moorline.connect(url) as bus:
        started = time.monotonic()
        await asyncio.gather(*(publisher() for _ in range(MAX_WINDOW)))
        return count / (time.monotonic() - started)


async def relay(url, count, db_url):
    outbox = moorline.outbox.Outbox(db_url)
    async with moorline.connect(url) as bus:
        started = time.monotonic()
        async with bus.relay(outbox):
            while bus.health().counters.confirmed < count:
                await asyncio.sleep(0.05)
        rate = count / (time.monotonic() - started)
    assert outbox.status().backlog == 0
    return rate


def fill(db_url, count):
    outbox = moorline.outbox.Outbox(db_url)
    for _ in range(count // 1000):
        rows = [_rows.of_event("e", TEXT, {"key": str(n)}, 2**20) for n in range(1000)]
        outbox._database.run(lambda db, rows=rows: db.execute(QUEUED.insert(), rows))
    outbox.close()


def run(function, *arguments):
    rate = asyncio.run(function(*arguments))
    return rate, int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(cluster, function, *arguments):
    vhost, events = cluster.add_vhost(), Exchange("moorline.events", "topic")
    url, sink = cluster.url_for(vhost=vhost), declarations.quorum("sink", {"x-max-length": 10_000})
    asyncio.run(
        Raw(url).declare(sink, exchanges=(events,), bindings=(Binding(events.name, "sink", "#"),))
    )
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        figures = pool.apply(run, (function, url, *arguments))
    cluster.api("DELETE", f"vhosts/{vhost}")
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--backlog", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--databases", nargs="+", default=["sqlite", "postgresql"])
    parser.add_argument("--rounds", type=int, default=3)
    options, results = parser.parse_args(), {"direct": []}
    with Cluster(1) as cluster, Servers() as servers:
        print(f"RabbitMQ {'.'.join(map(str, cluster.version))}, {vars(options)}")
        for _ in range(options.rounds):
            results["direct"].append(measure(cluster, direct, DIRECT))
            for kind, backlog in itertools.product(options.databases, options.backlog):
                fill(db_url := servers.new_database(kind), backlog)
                results.setdefault(f"{kind} {backlog:,}", []).append(
                    measure(cluster, relay, backlog, db_url)
                )
    baseline = statistics.median(rate for rate, _ in results["direct"])
    for name, figures in results.items():
        rates, memory = zip(*figures, strict=True)
        rate = statistics.median(rates)
        print(
            f"{name:22} {rate:6.0f} events/s ({min(rates):.0f} to {max(rates):.0f}), "
            f"{rate / baseline:4.0%} of direct, peak {max(memory):.0f} MB"
        )


if __name__ == "__main__":
    main()
