"""Links that are stopped, cut, restarted and killed."""

import asyncio
import logging
import random

import pytest

from moorline import links
from moorline._broker.outgoing import Destination
from moorline._transport.interface import Message
from moorline.testing import Proxy, eventually
from tests.support.matrix import sized
from tests.support.sites import (  # noqa: F401
    Sink,
    between,
    far_url_fixture,
    numbered,
    running,
    status_when,
    write,
)
from tests.support.tools import ends_by, in_batches, logged


@pytest.fixture
def wan(far_cluster):
    with Proxy(far_cluster.nodes[0].address) as proxy:
        yield proxy


@pytest.fixture
def wan_url(far_cluster, far_url, wan):
    return far_cluster.url_for(wan.address, vhost=far_url.rpartition("/")[2])


def publish(bus, key, n):
    return bus._link()[0].send(Destination("test", None, 60, 60), Message("x", key, b"%d" % n), 60)


@sized("size", (4, 8), (20, 50))
async def test_stopping_at_any_moment_logs_no_error_and_leaves_and_loses_nothing(
    cluster, moorline_vhost, connect, bus, far_url, proxy, proxy_url, wan, wan_url, caplog, size
):
    (count, stops), chance, sent = size, random.Random(5), []
    sink = await Sink.on(await connect(far_url), "#")

    def chosen(cleanup):
        return [
            between(proxy_url, wan_url, name=f"l{n}", bindings=[f"k{n}"], cleanup=cleanup)
            for n in range(count)
        ]

    async def load():
        while True:
            batch = range(len(sent), len(sent) + count)
            sent.extend(batch)
            await asyncio.shield(asyncio.gather(*(publish(bus, f"k{n % count}", n) for n in batch)))
            await asyncio.sleep(0.02)

    async with running(*chosen("on-remove")):
        await publish(bus, "k0", -1)
    loading, tasks = asyncio.create_task(load()), None
    for stop in range(stops):
        async with links.Runner(chosen("on-remove")) as runner:
            goal = proxy.sent.total() + chance.randrange(40 * count)
            await eventually(lambda: proxy.sent.total() >= goal)  # noqa: B023
            if stop % 2:
                await eventually(lambda: "running" in runner.states.values())
                chance.choice([proxy, wan]).cut()
                await asyncio.sleep(chance.random() / 10)
        await eventually(lambda: proxy.open == wan.open == 0)
        names = {
            task.get_name()
            for task in asyncio.all_tasks()
            if task.get_name().startswith("moorline")
        }
        assert names == (tasks := tasks or names)
        assert not any("link" in name for name in names)
    loading.cancel()
    async with running(*chosen("on-stop")) as runner:
        await sink.has(len(sent) + 1)
    assert runner.left_behind == {}
    assert [queue["name"] for queue in cluster.api("GET", f"queues/{moorline_vhost}")] == []

    for _ in range(stops // 2):  # and with a clean-up that can meet a start half done
        async with links.Runner(chosen("on-stop")) as runner:
            goal = proxy.sent.total() + chance.randrange(30 * count)
            await eventually(lambda: proxy.sent.total() >= goal)  # noqa: B023
        assert (runner.left_behind, cluster.api("GET", f"queues/{moorline_vhost}")) == ({}, [])
    assert [each.getMessage() for each in caplog.records if each.levelno >= logging.ERROR] == []
    print(f"{len(sent)} messages, {len(sink.messages) - len(sent) - 1} duplicates")


@pytest.mark.parametrize("fault", ["refuse", "stall"])
async def test_with_the_upstream_unreachable_a_stop_ends_on_time_and_says_what_it_left(
    far_url, proxy, proxy_url, caplog, fault
):
    async with running(between(proxy_url, far_url, cleanup="on-stop"), grace=1) as runner:
        getattr(proxy, fault)()
        with ends_by(1 + 6):
            await runner.stop()
    assert "moorline.link.l" in runner.left_behind["l"]
    assert (len(logged(caplog, "left behind")), logged(caplog, "", logging.ERROR)) == (1, [])


@pytest.mark.usefixtures("frequent_checks")
@pytest.mark.each_broker
async def test_the_buffer_holds_through_a_cut_and_is_rebuilt_if_deleted(
    connect, url, far_url, raw, wan, wan_url
):
    sink, link = (
        await Sink.on(await connect(far_url), "#"),
        between(url, wan_url, prefetch=10, cleanup="on-stop"),
    )
    async with running(link) as runner:
        wan.refuse()
        await raw.publish("x", "k", *numbered(100))
        status = await status_when(link, state="downstream-down", backlog=100)
        assert (status.upstream, "not connected" in status.downstream) == ("up", True)
    assert "backlog of 100" in runner.left_behind["l"]
    wan.resume()
    async with running(link) as runner:
        await status_when(link, backlog=0, forwarded=100)
        await raw.delete("moorline.link.l")
        await eventually(lambda: raw.holds("moorline.link.l", consumers=1))
        await raw.publish("x", "k", *numbered(100, 200))
        await sink.has(200)
    assert sink.numbers == list(range(200))


@pytest.mark.parametrize(
    "count", [3_000, pytest.param(100_000, marks=[pytest.mark.drill, pytest.mark.own_cluster])]
)
async def test_numbered_messages_keep_their_order_through_cuts_restarts_and_kills(
    cluster, far_cluster, connect, bus, url, far_url, wan, wan_url, processes, tmp_path, count
):
    table = {
        "name": "l",
        "upstream": url,
        "downstream": wan_url,
        "exchange": "x",
        "bindings": ["#"],
    }
    file, sink = write(tmp_path / "links.toml", table), await Sink.on(await connect(far_url), "#")
    reference = await Sink.on(bus, "#")  # the order in which the upstream took them
    runners = [processes.start("-m", "moorline", "link", "run", file) for _ in range(2)]
    status = await status_when(link := links.load(file)[0], state="running")

    async def kill_the_runner_at_work():
        at_work = (await status_when(link, state="running")).runner
        for runner in [each for each in runners if at_work.endswith(f":{each.pid}")]:
            runner.kill()
            runners.append(processes.start("-m", "moorline", "link", "run", file))

    async def cut():
        wan.refuse()
        await status_when(link, state="downstream-down")
        wan.resume()

    def restart(node):
        return lambda: asyncio.to_thread(lambda: (node.kill(), node.start(), node.wait_caught_up()))

    nodes = [*cluster.nodes, *far_cluster.nodes] if count > 10_000 else far_cluster.nodes
    faults = [fault for node in nodes for fault in (cut, kill_the_runner_at_work, restart(node))]
    share = count // len(faults)
    for turn, fault in enumerate(faults):
        start, end = turn * share, count if fault is faults[-1] else (turn + 1) * share
        publishing = asyncio.create_task(
            in_batches(end - start, 200, lambda n, start=start: publish(bus, "k", start + n))
        )
        await sink.has(start + 100, 120)
        await asyncio.gather(publishing, fault())
    await asyncio.gather(sink.has(count, 300), reference.has(count, 300))
    status = await status_when(link, state="running", backlog=0)
    print(f"{count} messages, {len(sink.messages) - count} duplicates, {status.parked} parked")
    assert set(sink.numbers) == set(range(count))
    if nodes is far_cluster.nodes:  # otherwise the publisher's own re-sends differ between queues
        assert list(dict.fromkeys(sink.numbers)) == reference.numbers
