"""Two sites, and what tests of links do with them."""

import json
from contextlib import asynccontextmanager

import pytest

from moorline import links
from moorline._broker import declarations
from moorline._broker.queue_spec import QueueSpec
from moorline._transport.interface import Binding, Exchange, Topology
from moorline.testing import eventually

X = Exchange("x", "topic")


@pytest.fixture(name="far_url")
def far_url_fixture(far_cluster):
    vhost = far_cluster.add_vhost()
    yield far_cluster.url_for(vhost=vhost)
    far_cluster.start()
    far_cluster.api("DELETE", f"vhosts/{vhost}")


def between(upstream, downstream, **options):
    kind = (
        {}
        if "queue" in options
        else {"exchange": "x", "bindings": None if "follow" in options else ["#"]}
    )
    return links.Link(
        **{"name": "l", "upstream": upstream, "downstream": downstream} | kind | options
    )


def write(file, *tables):
    lines = (
        ["[[link]]", *(f"{key} = {json.dumps(value)}" for key, value in table.items())]
        for table in tables
    )
    file.write_text("\n".join(line for table in lines for line in table))
    return str(file)


@asynccontextmanager
async def running(*chosen, **options):
    async with links.Runner(chosen, **options) as runner:
        await eventually(lambda: set(runner.states.values()) <= {"running", "standby"}, 60)
        yield runner


async def status_when(link, **wanted):
    async def matches():
        status = await links.status(link)
        return all(getattr(status, name) == value for name, value in wanted.items()) and status

    return await eventually(matches, 60)


class Sink:
    """Collects what a queue gets, through any fault."""

    def __init__(self):
        self.messages = []

    @classmethod
    async def on(cls, bus, *keys, queue="sink", prefetch=1000):
        sink, bindings = cls(), tuple(Binding("x", queue, key) for key in keys)
        source = QueueSpec(queue, Topology((X,), (declarations.quorum(queue),), bindings))
        sink.consumer = bus._link()[0].consume(source, sink._take, prefetch)
        await sink.consumer.wait_started()
        return sink

    def _take(self, delivery):
        self.messages.append(delivery.message)
        delivery.receiver.ack(delivery.tag)

    @property
    def numbers(self):
        return [int(message.body) for message in self.messages]

    async def has(self, count, timeout=60):
        await eventually(
            lambda: len(self.messages) >= count and len(set(self.numbers)) >= count, timeout
        )


def numbered(*span):
    return [b"%d" % n for n in range(*span)]
