"""No tick runs twice, through restarts and kills of workers and of nodes."""

import asyncio
import itertools
import random
import signal
import time
from collections import Counter
from functools import partial

import pytest

from moorline.testing import eventually
from tests.support.matrix import sized

LOST_BY_A_KILL = 3


@pytest.mark.own_cluster
@pytest.mark.slow
@pytest.mark.timeout(900)
@sized("seconds", 20, 600)
async def test_three_workers_through_restarts_and_kills(cluster, processes, seconds):
    chance = random.Random(17)
    workers = list(await asyncio.gather(*(processes.worker("clockwork") for _ in range(3))))

    def runs():
        return processes.noted("second")

    async def catch_up():
        """Returns the tick that was the latest when it was called."""
        now = time.time() // 1
        await eventually(lambda: runs() and runs()[-1][0] > now, 60)
        return now

    async def replace(end):
        """Mostly the leader, and at any moment of its round."""
        leaders = [each for each in workers if each.pid == runs()[-1][2]]
        victim = chance.choice(leaders * 6 + workers)
        await asyncio.sleep(1 - time.time() % 1 + chance.choice([0, 0.005, 0.01, 0.03, 0.5]))
        await end(victim)
        workers[workers.index(victim)] = await processes.worker("clockwork")

    async def restart():
        await replace(lambda worker: worker.drain())

    async def kill_worker():
        await replace(lambda worker: asyncio.to_thread(worker.kill))

    async def kill_node():
        node = cluster.nodes[next(nodes)]
        await asyncio.sleep(1 - time.time() % 1 + chance.choice([0, 0.005, 0.5]))
        await asyncio.to_thread(node.kill)
        await catch_up()
        await asyncio.to_thread(cluster.start)
        await asyncio.to_thread(node.wait_caught_up)

    nodes, missed = itertools.cycle(range(3)), {}
    faults = itertools.cycle([restart, kill_worker, restart, kill_node])
    start = since = await catch_up()
    while since < start + seconds or len(missed) < 3:
        await (fault := next(faults))()
        until = await catch_up()
        lost = set(range(int(since) + 1, int(until) + 1)) - {run[0] for run in runs()}
        missed.setdefault(fault.__name__, []).append(len(lost))
        since = until

    late = sorted(at - tick for tick, at, _ in runs())
    print(f"{len(late)} ticks in {since - start:.0f} s; missed by each fault: {missed}")
    print(f"late: median {late[len(late) // 2]:.3f} s, most {late[-1]:.1f} s")
    assert [tick for tick, n in Counter(run[0] for run in runs()).items() if n > 1] == []
    assert not any(missed["restart"])
    assert max(missed["kill_worker"] + missed["kill_node"]) <= LOST_BY_A_KILL
    assert late[0] >= 0
    assert not [each.output for each in workers if "Traceback" in each.output]


@pytest.fixture
def node(cluster, moorline_vhost):
    """RabbitMQ 3 stays split after a minute's silence, until that node is restarted."""
    yield (node := cluster.nodes[0])
    cluster.heal()
    node.kill()
    cluster.start()
    node.wait_caught_up()


@pytest.mark.own_cluster
@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.parametrize("fault", ["frozen worker", "frozen node", "partition"])
async def test_a_leader_that_is_cut_off_is_replaced_and_repeats_nothing_on_its_return(
    cluster, node, processes, moorline_vhost, fault
):
    def runs():
        return processes.noted("second")

    async def run_more(count):
        enough = len(runs()) + count
        await eventually(lambda: len(runs()) >= enough and runs()[-1][0] > time.time() - 2, 120)

    urls = [cluster.url_for(each.address, vhost=moorline_vhost) for each in cluster.nodes]
    leader, *others = [await processes.worker("clockwork", "--url", url) for url in urls]
    await run_more(1)
    begin, end = {
        "frozen worker": [partial(leader.send_signal, s) for s in (signal.SIGSTOP, signal.SIGCONT)],
        "frozen node": (node.freeze, node.thaw),
        "partition": (partial(cluster.partition, node), cluster.heal),
    }[fault]
    await asyncio.to_thread(begin)
    await eventually(lambda: runs()[-1][2] != leader.pid, 120)
    await asyncio.to_thread(end)
    await run_more(10)
    for each in others:
        await each.drain()
    await run_more(2)
    ticks = sorted(run[0] for run in runs())
    pause, lost = max(at - tick for tick, at, _ in runs()), ticks[-1] - ticks[0] + 1 - len(ticks)
    print(f"{fault}: at most {pause:.1f} s late, and {lost:.0f} missed")
    assert len(set(ticks)) == len(ticks)
    assert lost <= LOST_BY_A_KILL
