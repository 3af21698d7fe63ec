"""Order on a real cluster, while workers and nodes come and go."""

import asyncio
import itertools
import os
import random
import signal
import time

import pytest

import moorline
from moorline.testing import eventually
from tests.support.matrix import sized, slow
from tests.support.ordering import Runs, overtaken
from tests.support.processes import note

service = moorline.Service("s")
RETRY = moorline.Retry(attempts=100, delay=0.2, factor=1)


@service.on("e", ordered=True, partitions=int(os.environ.get("PARTITIONS", 0)) or None, retry=RETRY)
async def handle(n: int):
    await asyncio.sleep(random.uniform(0, 0.004))
    if random.random() < 0.002:
        raise OSError("on purpose")
    note("ran", n, time.time())


async def start_worker(processes, partitions, **env):
    command = "-m", "moorline", "run", "tests.faults.test_order_under_faults:service"
    await (worker := processes.start(*command, PARTITIONS=str(partitions), **env)).says("serving")
    return worker


class Load:
    """Each key's events one after another, and only as many as it has been allowed."""

    def __init__(self, bus, count, keys):
        self.allowed, self.confirmed, self._bus = 0, 0, bus
        self.done = asyncio.gather(*(self._one_key(key, count, keys) for key in range(keys)))

    async def _one_key(self, key, count, keys):
        for n in range(key, count, keys):
            while n >= self.allowed:
                await asyncio.sleep(0.1)
            await self._bus.publish("e", n, key=str(key), timeout=150)
            self.confirmed += 1


@sized("count", 2000, 100_000)
@pytest.mark.parametrize("partitions", [slow(0), 8])
@pytest.mark.own_cluster
@pytest.mark.timeout(1200)
async def test_no_event_is_overtaken_or_lost(
    cluster, moorline_vhost, bus, processes, count, partitions
):
    keys, chance = count // 100, random.Random(count)
    on_the_first = cluster.url_for(cluster.nodes[0].address, vhost=moorline_vhost)
    workers = [await start_worker(processes, partitions, MOORLINE_URL=on_the_first)]
    workers.append(await start_worker(processes, partitions))
    nodes = itertools.cycle(cluster.nodes)

    async def join():
        workers.append(await start_worker(processes, partitions))

    async def stop():
        await workers.pop(0).drain()

    async def kill():
        workers.pop(0).kill()

    async def kill_node():
        (node := next(nodes)).kill()
        await eventually(lambda: len({n for n, _ in processes.noted("ran")}) == load.allowed, 100)
        await asyncio.to_thread(node.start)
        await asyncio.to_thread(node.wait_caught_up)

    async def freeze_node():
        (node := next(nodes)).freeze()
        await asyncio.sleep(20)
        node.thaw()
        await asyncio.to_thread(node.wait_caught_up)

    faults = [kill_node, join, kill, stop]
    if count > 2000:
        faults = [kill_node, join, stop, join, kill, freeze_node] * 3
    load = Load(bus, count, keys)
    for step, fault in enumerate(faults, 1):
        before, load.allowed = load.allowed, count * step // len(faults)
        part = before + (load.allowed - before) * chance.uniform(0.1, 0.5)
        await eventually(lambda part=part: len(processes.noted("ran")) > part, 200)
        await fault()
    await load.done
    await eventually(lambda: len({n for n, _ in processes.noted("ran")}) == count, 200)
    ran = [n for n, _ in processes.noted("ran")]
    print(f"{count} events on {keys} keys, {len(faults)} faults, {len(ran) - count} repeats")
    assert list(overtaken(ran, count, keys)) == []
    assert await bus.dead_letters("s").count() == 0


@pytest.mark.drill
@pytest.mark.own_cluster
@pytest.mark.timeout(600)
@pytest.mark.parametrize("fault", ["stop", "kill", "freeze", "kill node", "freeze node"])
@pytest.mark.parametrize("partitions", [0, 4])
async def test_the_queue_is_handed_over(
    cluster, moorline_vhost, connect, processes, fault, partitions
):
    """It prints the longest pause of a key, as the figure for that fault."""
    node, *others = cluster.nodes
    here = cluster.url_for(node.address, vhost=moorline_vhost)
    elsewhere = cluster.url_for(*(each.address for each in others), vhost=moorline_vhost)
    first = await start_worker(processes, partitions, MOORLINE_URL=here)
    await start_worker(processes, partitions, MOORLINE_URL=elsewhere)
    load = Load(await connect(elsewhere), 4000, 4)
    load.allowed = 4000
    await eventually(lambda: len(processes.noted("ran")) > 300)
    {
        "stop": first.terminate,
        "kill": first.kill,
        "freeze": lambda: first.send_signal(signal.SIGSTOP),
        "kill node": node.kill,
        "freeze node": node.freeze,
    }[fault]()
    await eventually(lambda: len({n for n, _ in processes.noted("ran")}) == 4000, 200)
    if fault == "freeze node":
        node.kill()
    ran = processes.noted("ran")
    times = ([at for n, at in ran if n % 4 == key] for key in range(4))
    longest = max(b - a for each in times for a, b in itertools.pairwise(each))
    print(f"{fault}, {partitions} partitions: {longest:.1f} s")
    assert list(overtaken([n for n, _ in ran], 4000, 4)) == []


@pytest.mark.own_cluster
@pytest.mark.rabbitmq4
@pytest.mark.slow
@pytest.mark.parametrize("partitions", [None, 1])
async def test_a_worker_does_not_carry_on_beside_its_successor_after_a_short_split(
    cluster, moorline_vhost, connect, partitions
):
    node, *others = cluster.nodes
    cut_off, bus = [
        await connect(cluster.url_for(each.address, vhost=moorline_vhost))
        for each in (node, others[0])
    ]
    runs, ordered = Runs(), moorline.Service("s")
    ordered.on("e", name="h", ordered=True, partitions=partitions)(runs.handler(0.02))
    async with bus.serve(ordered):  # so that its node leads the queues
        pass
    async with cut_off.serve(ordered), bus.serve(ordered):
        await asyncio.gather(*(bus.publish("e", n, key="0") for n in range(900)))
        await eventually(lambda: len(runs) > 50)
        await asyncio.to_thread(cluster.partition, node)
        names = ",".join(f"'{each.name}'" for each in others)
        for each, command in (
            (others[0], f"rpc:multicall([{names}], erlang, disconnect_node, ['{node.name}'])."),
            (node, f"[erlang:disconnect_node(N) || N <- [{names}]]."),
        ):
            await asyncio.to_thread(each.ctl, "eval", command)
        await eventually(lambda: runs.went_back)
        await asyncio.to_thread(cluster.heal)
        await eventually(lambda: runs.has(899), 100)
    assert runs.faults(900, 1) == []
