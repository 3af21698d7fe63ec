"""Every node of a cluster is replaced, by the commands of docs/operations.md."""

import asyncio
import re
import shlex

import pytest

from moorline.testing import Cluster, ClusterError, eventually
from tests.support.processes import ROOT, Processes
from tests.support.traffic import Traffic

STEPS = re.search(
    r"## Replacing a node.*?```sh\n(.*?)```", (ROOT / "docs/operations.md").read_text(), re.S
)[1].splitlines()


@pytest.mark.slow
@pytest.mark.broker
@pytest.mark.own_cluster
@pytest.mark.timeout(900)
async def test_replacing_each_node_under_load_loses_nothing(tmp_path):
    with Cluster(3) as cluster:
        old, new = list(cluster.nodes), [cluster.add_node() for _ in range(3)]
        with Processes(cluster.url, tmp_path) as processes:
            workers = [await processes.worker("shop") for _ in range(2)]
            async with Traffic(cluster.url, processes) as traffic:
                for leaving, coming in zip(old, new, strict=True):
                    await asyncio.to_thread(coming.start)
                    await replace(leaving, coming, processes, traffic)
            await traffic.check_guarantees()
            print(
                {
                    kind: (len(done), len(traffic.errors[kind]))
                    for kind, done in traffic.succeeded.items()
                }
            )
            assert traffic.errors["again"] == traffic.errors["tick"] == []
            assert [worker.poll() for worker in workers] == [None, None]
        assert {each["name"] for each in cluster.api("GET", "nodes")} == {n.name for n in new}


async def replace(old, new, processes, traffic):
    async def plan(*arguments):
        management = f"http://127.0.0.1:{new.management_port}"
        target = "tests.support.services:shop"
        _, said, _ = await processes.command(*arguments[:2], target, "--management", management)
        return "no queues with too few replicas" in said

    async def run(tool, *arguments):
        node, arguments = (old, arguments[2:]) if arguments[0] == "--node" else (new, arguments)
        try:
            await asyncio.to_thread(node.ctl, *arguments, tool=tool)
        except ClusterError:
            if "check_if_node_is_quorum_critical" not in arguments:
                raise
            return False
        return True

    for step in STEPS:
        tool, *arguments = shlex.split(step.replace("NEW", new.name).replace("OLD", old.name), True)
        if tool == "moorline":
            await eventually(lambda: plan(*arguments))  # noqa: B023
        elif tool == "systemctl":
            await asyncio.to_thread(old.stop)
        else:
            await eventually(lambda: run(tool, *arguments), 120)  # noqa: B023
        await traffic.flowing(20)
