"""How late delayed events arrive, while many are pending.

    uv run python -m benchmarks.delays [--pending 100000] [--due 20000] [--over 40] [--nodes 1]

All are published first. Some fall due at random within the seconds that are then watched, and the
rest at any time from a few minutes to a year later. Lateness runs to the start of the handler.
"""

import argparse
import asyncio
import random
import time
from datetime import UTC, datetime

import moorline
from moorline.testing import Cluster, eventually

YEAR = 365 * 24 * 3600
SLOWEST_PUBLISHING = 7000  # events a second, on one node


async def measure(url, options):
    service, late, rng = moorline.Service("bench"), [], random.Random(1)

    @service.on("e")
    async def arrive(due: float):
        late.append(time.time() - due)

    async def publisher():
        for due in times:
            await bus.publish("e", due, at=datetime.fromtimestamp(due + 1e-6, UTC))

    async with moorline.connect(url) as bus, bus.serve(service):
        await bus.publish("unheard", delay=YEAR, timeout=60)
        started = time.time()
        first = started + 1 + options.pending * options.nodes / SLOWEST_PUBLISHING
        soon = [first + rng.uniform(0, options.over) for _ in range(options.due)]
        later = (
            first + 600 * (YEAR / 600) ** rng.random() for _ in range(options.pending - len(soon))
        )
        times = iter(rng.sample([*soon, *later], options.pending))
        await asyncio.gather(*(publisher() for _ in range(500)))
        took, spare = time.time() - started, first - time.time()
        print(f"published {options.pending / took:.0f} a second, {spare:.0f} s before any was due")
        await eventually(lambda: len(late) >= options.due, spare + 10 * options.over)
    return sorted(late)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name, default in {"pending": 100_000, "due": 20_000, "over": 40, "nodes": 1}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    with Cluster(options.nodes) as cluster:
        print(f"RabbitMQ {'.'.join(map(str, cluster.version))}, {vars(options)}")
        late = asyncio.run(measure(cluster.url, options))
    shares = {"least": 0, "median": 0.5, "99th percentile": 0.99, "most": 1}
    figures = (f"{name} {late[round(at * (len(late) - 1))]:.3f} s" for name, at in shares.items())
    print(f"lateness: {', '.join(figures)}; {sum(s <= 1 for s in late) / len(late):.2%} within 1 s")


if __name__ == "__main__":
    main()
