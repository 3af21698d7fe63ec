"""Confirmed messages per second over AMQP 1.0: moorline beside a bare Proton sender.

    uv run python -m benchmarks.amqp10 [--messages 30000] [--rounds 3]

It needs RabbitMQ 4. Both send durable 200-byte messages through a topic exchange to one quorum
queue, as fast as credit allows, and count outcomes. The bare sender runs on Proton's own reactor.
"""

import argparse
import asyncio
import itertools
import statistics
import time

from proton import Message
from proton.handlers import MessagingHandler
from proton.reactor import Container

import moorline
from moorline._broker import declarations
from moorline._events.topology import EXCHANGE
from moorline._transport.interface import Binding
from moorline.testing import Cluster
from tests.support.raw import Raw, over_amqp10
from tests.support.tools import in_batches


class Bare(MessagingHandler):
    def __init__(self, node, vhost, count):
        super().__init__()
        self.node, self.vhost, self.unsent, self.unconfirmed = node, vhost, count, count

    def on_start(self, event):
        connection = event.container.connect(
            "amqp://guest:guest@{}:{}".format(*self.node.address),
            virtual_host=f"vhost:{self.vhost}",
            allow_insecure_mechs=True,
            allowed_mechs="PLAIN",
        )
        event.container.create_sender(connection, f"/exchanges/{EXCHANGE.name}/e")

    def on_sendable(self, event):
        while event.sender.credit and self.unsent:
            self.unsent -= 1
            event.sender.send(Message(b"x" * 200, inferred=True, durable=True))

    def on_accepted(self, event):
        self.unconfirmed -= 1
        if not self.unconfirmed:
            event.connection.close()


async def publish(url, count):
    async with moorline.connect(over_amqp10(url)) as bus:
        await in_batches(count, 512, lambda _: bus.publish("e", "x" * 198))


def one_round(cluster, subject, count):
    url = cluster.url_for(vhost=(vhost := cluster.add_vhost()))
    binding = Binding(EXCHANGE.name, "q", "#")
    asyncio.run(
        Raw(url).declare(declarations.quorum("q"), exchanges=(EXCHANGE,), bindings=(binding,))
    )
    started = time.monotonic()
    if subject == "moorline":
        asyncio.run(publish(url, count))
    else:
        Container(Bare(cluster.nodes[0], vhost, count)).run()
    rate = count / (time.monotonic() - started)
    cluster.api("DELETE", f"vhosts/{vhost}")
    return rate


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name, default in {"messages": 30_000, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options, rates = parser.parse_args(), {"bare Proton": [], "moorline": []}
    with Cluster(1) as cluster:
        for _, subject in itertools.product(range(options.rounds), rates):
            rates[subject].append(one_round(cluster, subject, options.messages))
    for subject, found in rates.items():
        rate, bare = statistics.median(found), statistics.median(rates["bare Proton"])
        print(
            f"{subject:12} {rate:6.0f}/s ({min(found):.0f} to {max(found):.0f}), {rate / bare:.0%}"
        )


if __name__ == "__main__":
    main()
