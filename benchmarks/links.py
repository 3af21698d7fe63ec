"""How fast an exchange link drains a backlog, beside RabbitMQ's federation plugin.

    uv run python -m benchmarks.links [--messages 50000] [--rounds 3]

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
            for goal in (count // 10, count):  # timed from when it is under way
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
    for name, default in {"messages": 50_000, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options, rates = parser.parse_args(), {}
    plugins = ["rabbitmq_federation"]
    with Cluster(1, plugins=plugins) as up, Cluster(1, plugins=plugins) as down:
        print(f"RabbitMQ {'.'.join(map(str, up.version))}, {vars(options)}")
        for _, delay, subject in itertools.product(
            range(options.rounds), (0, 0.05), ("plugin", "moorline")
        ):
            rate = asyncio.run(measure(up, down, subject, delay, options.messages))
            rates.setdefault((delay, subject), []).append(rate)
    for (delay, subject), found in rates.items():
        rate, plugin = statistics.median(found), statistics.median(rates[delay, "plugin"])
        spread = f"({min(found):.0f} to {max(found):.0f})"
        print(f"{delay * 1000:2.0f} ms {subject:9} {rate:6.0f}/s {spread}, {rate / plugin:.0%}")


if __name__ == "__main__":
    main()
