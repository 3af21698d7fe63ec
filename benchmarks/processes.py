"""CPU-bound handlers under ``moorline run --processes 1`` and ``--processes 2``.

    uv run python -m benchmarks.processes [--rounds 3] [--seconds 3]

Each call is a fixed amount of pure Python, about a tenth of a second, so the caller and the broker
have next to nothing to do. Both groups stay up on a service each, and are called in turn, so that a
machine whose speed drifts slows both alike. The ratio is of the medians.
"""

import argparse
import asyncio
import os
import statistics
import tempfile
import time
from pathlib import Path

import moorline
from moorline.testing import Cluster, eventually
from tests.support.processes import Processes

STEPS = 2_000_000
CALLERS = 8  # enough that no process runs dry

service = moorline.Service(os.environ.get("SERVICE", "crunch"), concurrency=1)


@service.method
def crunch() -> int:
    return sum(n * n % 7 for n in range(STEPS))


async def rate(client, seconds):
    """Calls a second, while every caller is still at work."""

    async def caller():
        while time.monotonic() < deadline:
            await client.call("crunch")
            ends.append(time.monotonic())

    ends, deadline = [], time.monotonic() + seconds
    await asyncio.gather(*(caller() for _ in range(CALLERS)))
    # Two processes may finish in step, so an even number of gaps is counted, from the second end.
    steady = [each for each in ends if each < deadline][1:]
    gaps = (len(steady) - 1) // 2 * 2
    if gaps < 2:
        raise SystemExit("too few calls finished: give more --seconds")
    return gaps / (steady[gaps] - steady[0])


async def measure(url, processes, rounds, seconds):
    rates = {1: [], 2: []}
    command = "-m", "moorline", "run", "benchmarks.processes:service"
    runs = [processes.start(*command, f"--processes={n}", SERVICE=f"crunch{n}") for n in rates]
    await eventually(lambda: [run.output.count("serving") for run in runs] == [1, 2])
    async with moorline.connect(url) as bus:
        for _ in range(rounds):
            for count, found in rates.items():
                found.append(await rate(bus.client(f"crunch{count}"), seconds))
    for run in runs:
        await run.drain()
    return rates


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3.0)
    options = parser.parse_args()
    with (
        Cluster(1) as cluster,
        tempfile.TemporaryDirectory() as folder,
        Processes(cluster.url, Path(folder), quiet=True) as processes,
    ):
        rates = asyncio.run(measure(cluster.url, processes, options.rounds, options.seconds))
    for count, found in rates.items():
        each = ", ".join(f"{one:.1f}" for one in found)
        print(f"--processes {count}: {statistics.median(found):.1f} calls a second ({each})")
    print(f"ratio: {statistics.median(rates[2]) / statistics.median(rates[1]):.2f}")


if __name__ == "__main__":
    main()
