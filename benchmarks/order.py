"""What order costs, and what partitions give.

    uv run python -m benchmarks.order [--rounds 3] [--events 20000]

Cost: one worker, in a process of its own, handles events of 1,000 keys as 64 publishers send them.
Gain: one and four workers with ``concurrency=8`` and handlers that wait 10 ms, on 16 partitions,
get events faster than they can handle them. Subjects take turns, and the ratios are of the medians.
"""

import argparse
import asyncio
import os
import statistics
import tempfile
import time
from pathlib import Path

import moorline
from moorline.testing import Cluster
from tests.support.processes import Processes
from tests.support.tools import in_batches

KEYS = 1000
OPTIONS = {
    "unordered": {},
    "ordered": {"ordered": True},
    "partitions": {"ordered": True, "partitions": 16},
    "waiting": {"ordered": True, "partitions": 16, "concurrency": 8},
}

kind, name = os.environ.get("KIND", "unordered"), os.environ.get("NAME", "none")
service, handled = moorline.Service(name), []


@service.on(name, **OPTIONS[kind])
async def handle(text: str) -> None:
    if kind == "waiting":
        await asyncio.sleep(0.01)
    handled.append(None)


@service.method
async def count() -> int:
    return len(handled)


async def rate(bus, name, workers, events):
    async def total():
        clients = (bus.client(name, server=str(n)) for n in range(workers))
        return sum(await asyncio.gather(*(each.call("count") for each in clients)))

    goal, started = await total() + events, time.monotonic()
    await in_batches(events, 64, lambda n: bus.publish(name, "x" * 200, key=str(n % KEYS)))
    while await total() < goal:
        await asyncio.sleep(0.02)
    return events / (time.monotonic() - started)


async def measure(url, processes, rounds, events):
    subjects = [(kind, 1) for kind in OPTIONS] + [("waiting", 4)]
    rates = {subject: [] for subject in subjects}
    for kind, workers in subjects:
        for n in range(workers):
            command = "-m", "moorline", "run", "benchmarks.order:service", "--server", str(n)
            await processes.start(*command, KIND=kind, NAME=f"{kind}{workers}").says("serving")
    async with moorline.connect(url) as bus:
        await rate(bus, "waiting4", 4, events // 2)  # meanwhile they share out the partitions
        for _ in range(rounds):
            for (kind, workers), found in rates.items():
                size = events // 10 * workers if kind == "waiting" else events
                found.append(await rate(bus, f"{kind}{workers}", workers, size))
    return {subject: statistics.median(found) for subject, found in rates.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--events", type=int, default=20_000)
    options = parser.parse_args()
    with (
        Cluster(1) as cluster,
        tempfile.TemporaryDirectory() as folder,
        Processes(cluster.url, Path(folder), quiet=True) as processes,
    ):
        rates = asyncio.run(measure(cluster.url, processes, options.rounds, options.events))
    for (kind, workers), found in rates.items():
        base = "waiting" if kind == "waiting" else "unordered"
        print(
            f"{kind}, {workers}: {found:,.0f} a second, {found / rates[base, 1]:.2f} of {base}, 1"
        )


if __name__ == "__main__":
    main()
