"""The processes of the scale run: ``python -m benchmarks.openstack.scale_roles FILE [AGENTS]``.

Without a number it is the server that takes state reports. With one it is so many agents, each with
a transport of its own, as if it were a process.
"""

import logging
import os
import random
import sys
import threading
import time

import oslo_messaging
from futurist._thread import ThreadWorker
from oslo_messaging import Target

from tests.support.oslo_peer import rpc_transport
from tests.support.processes import note

#: Those of Neutron's Open vSwitch agent. It serves each by itself, by its host and by fanout.
TOPICS = [
    f"q-agent-notifier-{each}"
    for each in (
        *("port-update", "port-delete", "network-update"),
        *("security_group-update", "tunnel-update", "l2population-update"),
    )
]
REPORTS, REPORT_INTERVAL = "q-reports-plugin", 30
PROCESSES = 20


class Endpoint:
    def ping(self, ctxt):
        return True

    def report_state(self, ctxt, agent_state):
        return "alive"


def serve(transport, topic, host):
    oslo_messaging.get_rpc_server(transport, Target(topic=topic, server=host), [Endpoint()]).start()


def start_agent(file, host):
    transport = rpc_transport(file)
    for topic in TOPICS:
        serve(transport, topic, host)
    client = oslo_messaging.get_rpc_client(transport, Target(topic=REPORTS), timeout=60)
    report(client, host)
    threading.Thread(target=keep_reporting, args=(client, host)).start()


def report(client, host):
    try:
        client.call({}, "report_state", agent_state={"host": host, "configurations": "x" * 600})
    except oslo_messaging.MessagingException:
        note("failed report", host)


def keep_reporting(client, host):
    time.sleep(random.uniform(0, REPORT_INTERVAL))
    while True:
        report(client, host)
        time.sleep(REPORT_INTERVAL)


def run_agents(file, numbers):
    for n in numbers:
        start_agent(file, f"agent-{n}")
        note("agent", n)


def main(file, agents=None):
    logging.basicConfig(format="%(asctime)s %(name)s %(message)s")
    # Idle executor threads wake every second. Hundreds of them would only fight for the GIL.
    ThreadWorker.MAX_IDLE_FOR = 3600
    if agents is None:
        serve(rpc_transport(file), REPORTS, "controller")
        print("serving")
    else:
        first = next((n for n in range(1, PROCESSES) if os.fork() == 0), 0)
        run_agents(file, range(first, int(agents), PROCESSES))
    threading.Event().wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
