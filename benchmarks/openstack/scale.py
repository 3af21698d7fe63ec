"""What many agents cost three nodes, and how soon they all answer after one is killed.

    uv run python -m benchmarks.openstack.scale [--agents 1000] [--queues classic]

Each agent serves six of Neutron's topics, and reports its state every 30 s. The node stays dead.
Whichever driver the agents have, they are called by the same asyncio client on a surviving node.
An agent has answered once it has done so on all of its topics.
"""

import asyncio
import os
import resource
import time
from contextlib import suppress

import psutil

import moorline
from benchmarks.openstack import common
from benchmarks.openstack.scale_roles import TOPICS

ROLES = "benchmarks.openstack.scale_roles"
CALLS_AT_ONCE, PAUSE = 200, 5
SETTLE, IDLE = 5, 60


def members(groups):
    for each in psutil.process_iter():
        with suppress(ProcessLookupError):
            if os.getpgid(each.pid) in groups:
                yield each


async def usage(groups):
    """The share of one core that they take over a minute, and their memory."""
    processes = list(members(groups))
    before = sum(sum(each.cpu_times()[:2]) for each in processes)
    await asyncio.sleep(IDLE)
    cpu = sum(sum(each.cpu_times()[:2]) for each in processes) - before
    return f"{cpu / IDLE:.0%}, {sum(each.memory_info().rss for each in processes) / 1e6:,.0f} MB"


async def call_everybody(bus, agents, patience):
    """Says how long that took."""
    started, turn = time.monotonic(), asyncio.Semaphore(CALLS_AT_ONCE)

    async def answers(host):
        topics = list(TOPICS)
        while topics and time.monotonic() < started + patience:
            try:
                async with turn:
                    await bus.client(topics[-1], server=host, timeout=5).call("ping")
                topics.pop()
            except moorline.MoorlineError:
                await asyncio.sleep(PAUSE)
        return not topics

    deaf = (await asyncio.gather(*(answers(f"agent-{n}") for n in range(agents)))).count(False)
    return f"{deaf} deaf after {patience} s" if deaf else f"{time.monotonic() - started:.0f} s"


async def measure(driver, queues, agents, patience):
    with common.deployment(driver) as (cluster, processes):
        victim, survivor, _ = cluster.nodes
        file, callers = processes.folder / "agents.conf", processes.folder / "caller.conf"
        threads = "[DEFAULT]\nexecutor_thread_pool_size = 2\n"
        file.write_text(common.messaging(driver, cluster.nodes, queues) + threads)
        callers.write_text(common.messaging("moorline", [survivor], queues))
        await processes.start("-m", ROLES, file).says("serving")
        started, running = time.monotonic(), processes.start("-m", ROLES, file, str(agents))
        while (count := len(processes.noted("agent"))) < agents:
            print(f"{driver}: {count} agents have started", end="\r", flush=True)
            assert running.poll() is None, running.output
            await asyncio.sleep(1)
        result = {"Time to start": f"{time.monotonic() - started:.0f} s"}
        await asyncio.sleep(SETTLE)
        result["Broker's CPU and memory"], result["Agents' CPU and memory"] = await asyncio.gather(
            usage({node.process_group for node in cluster.nodes}),
            usage({running.pid}),
        )
        ports = {node.port for node in cluster.nodes}  # the broker's own count lags
        sockets = (each for each in psutil.net_connections() if each.status == "ESTABLISHED")
        result["Connections"] = f"{sum(each.laddr.port in ports for each in sockets):,}"
        result["Queues"] = f"{cluster.api('GET', 'overview')['object_totals']['queues']:,}"
        async with moorline.connect(oslo_config=callers) as bus:
            result["All answer, with no fault"] = await call_everybody(bus, agents, patience)
            victim.kill()
            result["All answer after a kill"] = await call_everybody(bus, agents, patience)
        return result | {"State reports that failed": len(processes.noted("failed report"))}


def main():
    parser = common.arguments(__doc__, "classic")
    parser.add_argument("--agents", type=int, default=1000)
    parser.add_argument("--patience", type=int, default=300, help="seconds for all to answer")
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    common.print_table(
        {
            each: asyncio.run(measure(each, options.queues, options.agents, options.patience))
            for each in options.drivers
        }
    )


if __name__ == "__main__":
    main()
