"""How fast an exchange link drains a backlog, beside RabbitMQ's federation plugin.

    uv run python -m benchmarks.links [--messages 35000] [--rounds 3] [--delay 0.05]

Both carry persistent 200-byte messages between two one-node brokers into a quorum queue, with a
prefetch of 1,000, acknowledging on confirm. The delay is added between the downstream's site, where
both run, and the upstream. From RabbitMQ 4, the plugin's buffer is a quorum queue too.
"""

import argparse
import asyncio
import itertools
import multiprocessing
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from moorline import links
from moorline._broker import declarations
from moorline._transport.interface import Binding
from moorline.testing import Cluster, Proxy, eventually
from tests.support.raw import Raw
from tests.support.sites import X, between, running


def run_link(link):
    async def forever():
        async with links.Runner([link]):
            await asyncio.Event().wait()

    asyncio.run(forever())


async def measure(up, down, subject, delay, count):
    vhosts = up.add_vhost(), down.add_vhost()
    source, sink = Raw(up.url_for(vhost=vhosts[0])), Raw(down.url_for(vhost=vhosts[1]))
    await sink.declare(
        declarations.quorum("sink"), exchanges=(X,), bindings=(Binding("x", "sink", "#"),)
    )
    await source.declare(exchanges=(X,))
    with Proxy(up.nodes[0].address, delay=delay) as wan:
        uri, runner = up.url_for(wan.address, vhost=vhosts[0]), None
        if subject == "plugin":
            upstream = {
                "uri": uri,
                "reconnect-delay": 1,
                "resource-cleanup-mode": "never",
                "queue-type": "quorum",
            }
            down.api("PUT", f"parameters/federation-upstream/{vhosts[1]}/up", {"value": upstream})
            policy = {
                "pattern": "^x$",
                "apply-to": "exchanges",
                "definition": {"federation-upstream": "up"},
            }
            down.api("PUT", f"policies/{vhosts[1]}/federate", policy)
            await eventually(lambda: up.api("GET", f"exchanges/{vhosts[0]}/x/bindings/source"))
            await asyncio.sleep(1)
            [buffer] = up.api("GET", f"queues/{vhosts[0]}")
            assert buffer["type"] == "quorum" or up.version < (4, 0)
        else:
            async with running(link := between(uri, sink.url)):
                runner = multiprocessing.get_context("spawn").Process(
                    target=run_link, args=[link], daemon=True
                )
        wan.refuse()
        for _ in range(count // 5000):
            await source.publish("x", "k", *[b"x" * 200] * 5000)
        wan.resume()
        if runner is not None:
            runner.start()
        async with sink.connection() as connection:
            marks = []
            for goal in (0.1 * count, 0.9 * count):  # timed while it is under way
                while (arrived := (await connection.inspect("sink")).ready) < goal:
                    await asyncio.sleep(0.05)
                marks.append((arrived, time.monotonic()))
        if runner is not None:
            runner.kill()
        for cluster, vhost in zip((down, up), reversed(vhosts), strict=True):
            cluster.api("DELETE", f"vhosts/{vhost}")
    return (marks[1][0] - marks[0][0]) / (marks[1][1] - marks[0][1])


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name, default in {"messages": 35_000, "rounds": 3, "delay": 0.0}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    options, rates = parser.parse_args(), {"plugin": [], "moorline": []}
    with ExitStack() as stack:
        with ThreadPoolExecutor() as threads:
            sites = [Cluster(1, plugins=["rabbitmq_federation"]) for _ in range(2)]
            up, down = threads.map(stack.enter_context, sites)
        print(f"RabbitMQ {'.'.join(map(str, up.version))}, {vars(options)}")
        for _, subject in itertools.product(range(options.rounds), rates):
            rate = asyncio.run(measure(up, down, subject, options.delay, options.messages))
            rates[subject].append(rate)
    for subject, found in rates.items():
        rate, plugin = statistics.median(found), statistics.median(rates["plugin"])
        spread = f"({min(found):.0f} to {max(found):.0f})"
        print(f"{subject:9} {rate:6.0f}/s {spread}, {rate / plugin:.0%}")


if __name__ == "__main__":
    main()
