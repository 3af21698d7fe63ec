"""Real Neutron on three nodes, while each node in turn is killed, and then each is frozen.

    scripts/openstack-drill [--queues streams] [--drivers moorline] [--faults freeze]

Neutron's API, its RPC server, a DHCP agent and a notification listener run on one driver and then
on the other. Three clients keep making ports, making networks and deleting them. Each of these must
arrive: a port and a network at the agent by a cast, the network's details by the agent's call, a
deletion by a fanout, and a notification of each port at the listener.

The exit status is 1 if, on moorline, something did not arrive or a process ended.
"""

import asyncio
import itertools
import json
import sys
import time
import urllib.request
from contextlib import suppress

from benchmarks.openstack import common
from moorline.testing import eventually

ROLES = "benchmarks.openstack.neutron_roles"
KINDS = "ports", "notifications", "networks", "deletions"
DOWN = {"kill": 15, "freeze": 40}  # seconds until the node is brought back
CALM, CATCH_UP = 10, 60

NEUTRON = """
[DEFAULT]
host = drill
auth_strategy = noauth
core_plugin = ml2
notify_nova_on_port_status_changes = false
notify_nova_on_port_data_changes = false
rpc_workers = 2
rpc_state_report_workers = 0
state_path = {folder}
api_paste_config = {prefix}/etc/neutron/api-paste.ini
dhcp_driver = {roles}.RecordingDhcp
[database]
connection = {database}
[oslo_concurrency]
lock_path = {folder}
[quotas]
quota_port = -1
quota_network = -1
quota_subnet = -1
"""


class Client:
    """Remembers when it asked for each thing that the API then accepted."""

    def __init__(self, port, processes):
        self.asked = {kind: {} for kind in KINDS}
        self.failures, self.stopping = [], False
        self._url, self._processes = f"http://127.0.0.1:{port}/v2.0/", processes
        self._deleted = set()

    def request(self, method, path, **body):
        data = json.dumps(body).encode() if body else None
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self._url + path, data, headers, method=method)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            request, timeout=120
        ) as response:
            return json.loads(response.read() or "{}")

    def create(self, kind, **fields):
        body = {kind: fields | {"project_id": "drill"}}
        return self.request("POST", f"{kind}s", **body)[kind]["id"]

    def add_network(self):
        network = self.create("network")
        self.create("subnet", network_id=network, cidr="10.0.0.0/16", ip_version=4)
        # With no L2 agent, the scheduler finds no host.
        agent, started = self.request("GET", "agents")["agents"][0]["id"], time.monotonic()
        self.request("POST", f"agents/{agent}/dhcp-networks", network_id=network)
        self.asked["networks"][network] = started
        return network

    def keep_doing(self, pace, request, *arguments):
        while not self.stopping:
            started = time.monotonic()
            try:
                request(*arguments)
            except OSError:
                self.failures.append(request.__name__)
            time.sleep(max(0, started + pace - time.monotonic()))

    def add_port(self, network):
        started = time.monotonic()
        port = self.create("port", network_id=network)
        self.asked["ports"][port] = self.asked["notifications"][port] = started

    def delete_network(self, spared):
        """One that the agent has: it ignores the deletion of any other."""
        for network in self.arrived("networks").keys() - self._deleted - {spared}:
            started = time.monotonic()
            self._deleted.add(network)
            self.request("DELETE", f"networks/{network}")
            self.asked["deletions"][network] = started
            break

    def arrived(self, kind):
        noted = reversed(self._processes.noted(kind))
        return {id: at for id, at in noted if id in self.asked[kind]}

    def missing(self, kind):
        return len(self.asked[kind]) - len(self.arrived(kind))


async def start_neutron(processes, messaging):
    database, file = f"sqlite:///{processes.folder}/neutron.db", processes.folder / "neutron.conf"
    values = {"folder": processes.folder, "prefix": sys.prefix, "database": database}
    file.write_text(messaging + NEUTRON.format(**values, roles=ROLES))
    tables = processes.start("-m", ROLES, "tables", DATABASE=database)
    assert await tables.exit_code() == 0, tables.output

    def start(role):
        return processes.start("-m", ROLES, role, f"--config-file={file}")

    running = [start("api")]  # alone, since it fills some tables
    [port] = await eventually(lambda: processes.noted("api"), 120)
    running += map(start, ("rpc", "dhcp", "listener"))
    client = Client(port, processes)
    await eventually(lambda: client.request("GET", "agents")["agents"], 120)
    return running, client


async def strike(node, fault):
    """Returns from when until when it counts."""
    getattr(node, fault)()
    struck = time.monotonic()
    await asyncio.sleep(DOWN[fault])
    await asyncio.to_thread(node.thaw if fault == "freeze" else node.start)
    await asyncio.to_thread(node.wait_caught_up)
    await asyncio.sleep(CALM)
    return struck, time.monotonic()


def longest_pause(client, kind, since, until):
    times = sorted(at for at in client.arrived(kind).values() if since < at < until)
    return max(b - a for a, b in itertools.pairwise([since, *times, until]))


def longest_wait(client):
    return max(
        at - client.asked[kind][id] for kind in KINDS for id, at in client.arrived(kind).items()
    )


async def drill(driver, queues, faults):
    with common.deployment(driver) as (cluster, processes):
        messaging = common.messaging(driver, cluster.nodes, queues)
        running, client = await start_neutron(processes, messaging)
        network = await asyncio.to_thread(client.add_network)
        await eventually(lambda: client.arrived("networks"))
        working = asyncio.gather(
            asyncio.to_thread(client.keep_doing, 0.4, client.add_port, network),
            asyncio.to_thread(client.keep_doing, 1.5, client.add_network),
            asyncio.to_thread(client.keep_doing, 1.0, client.delete_network, network),
        )
        try:
            await asyncio.sleep(CALM)  # Neutron declares the rest of its queues
            started = time.monotonic()
            await asyncio.sleep(CALM)
            spans = {"with no fault": (started, time.monotonic())}
            for fault, node in itertools.product(faults, cluster.nodes):
                print(f"{driver}: {time.strftime('%X')} {fault} {node.name}", flush=True)
                spans[f"{fault} of {node.folder.name}"] = await strike(node, fault)
        finally:
            client.stopping = True
        await working
        with suppress(TimeoutError):
            await eventually(lambda: not any(map(client.missing, KINDS)), CATCH_UP)
        ended = sum(each.poll() is not None for each in running)
        result = {
            **{
                f"{kind.capitalize()} that arrived": f"{len(client.arrived(kind))} of {len(asked)}"
                for kind, asked in client.asked.items()
            },
            "Requests that failed": len(client.failures),
            "Processes that ended": ended,
            "Slowest to arrive": f"{longest_wait(client):.1f} s",
        }
        for name, span in spans.items():
            pauses = (f"{longest_pause(client, kind, *span):.1f}" for kind in KINDS)
            result[f"Longest pause of each, {name}"] = f"{', '.join(pauses)} s"
        return result, not ended and not any(map(client.missing, KINDS))


def main():
    parser = common.arguments(__doc__, "quorum")
    parser.add_argument("--faults", nargs="+", choices=DOWN, default=list(DOWN))
    options, results, passed = parser.parse_args(), {}, {}
    for driver in options.drivers:
        results[driver], passed[driver] = asyncio.run(drill(driver, options.queues, options.faults))
    common.print_table(results)
    return not passed.get("moorline", True)


if __name__ == "__main__":
    sys.exit(main())
