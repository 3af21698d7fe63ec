"""RabbitMQ 3 cleans up after a dead node while clients bind again, and breaks their bindings."""

import asyncio
import time
from asyncio import to_thread
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import oslo_messaging
import pytest

from moorline._transport.interface import Binding, Exchange, Queue, Topology
from moorline.testing import Proxy
from tests.support.fleet import Held, fleet_fixture, serve  # noqa: F401
from tests.support.raw import Raw

SERVERS, OTHER_QUEUES = 20, 3000
WATCHED = 45.0  # a binding can also break after it has worked


@pytest.mark.drill
@pytest.mark.own_cluster
@pytest.mark.transient_queues
@pytest.mark.parametrize("run", range(5))
async def test_servers_answer_after_their_node_dies_with_thousands_of_other_queues(
    cluster, moorline_vhost, fleet, run
):
    if cluster.version >= (4, 0):
        pytest.skip("later versions hold a dead node's queues until it returns")
    node, survivor, _ = cluster.nodes
    fleet.options, fleet.threads = {}, 1
    async with Raw(cluster.url_for(node.address, vhost=moorline_vhost)).connection() as connection:
        names = [f"other.{n}" for n in range(OTHER_QUEUES)]
        exchanges = (Exchange("cloud", "topic", durable=False),)
        queues = tuple(Queue(name, durable=False) for name in names)
        await connection.declare(
            Topology(exchanges, queues, tuple(Binding("cloud", n, n) for n in names))
        )
    with Proxy(survivor.address) as later:
        later.refuse()  # so that the servers' queues are made on the first node
        url = cluster.url_for(node.address, later.address, vhost=moorline_vhost)
        for n in range(SERVERS):
            await to_thread(fleet.enter_context, serve(fleet, Held(), "agent", f"a{n}", url))
        later.resume()
        client = fleet.client(
            "plugin", "agent", cluster.url_for(survivor.address, vhost=moorline_vhost), timeout=1
        )

        def last_deaf(n):
            """Seconds after the kill."""
            deaf = 0.0
            while (started := time.monotonic()) < killed + WATCHED:
                with suppress(oslo_messaging.MessagingException):
                    client.prepare(server=f"a{n}").call({}, "echo", value=1)
                    started = None
                    time.sleep(0.5)
                deaf = deaf if started is None else time.monotonic() - killed
            return round(deaf, 1)

        await to_thread(client.call, {}, "echo", value=1)
        node.kill()
        killed = time.monotonic()
        with ThreadPoolExecutor(SERVERS) as pool:
            pauses = await asyncio.gather(
                *(asyncio.wrap_future(pool.submit(last_deaf, n)) for n in range(SERVERS))
            )
        print(f"each server answers from {sorted(pauses)} s")
        await to_thread(fleet.close)
    assert max(pauses) <= 30
