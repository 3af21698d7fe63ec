"""What the Neutron drill and the scale run share: a cluster, its configuration file, the table."""

import argparse
import tempfile
from contextlib import contextmanager
from pathlib import Path

from moorline.testing import Cluster
from tests.support.processes import Processes

SCHEMES = {"stock": "rabbit", "moorline": "moorline"}

_QUORUM = ["rabbit_quorum_queue", "rabbit_transient_quorum_queue"]
QUEUES = {"classic": [], "quorum": _QUORUM, "streams": [*_QUORUM, "rabbit_stream_fanout"]}


def arguments(description, queues):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--drivers", nargs="+", choices=SCHEMES, default=list(SCHEMES))
    parser.add_argument("--queues", choices=QUEUES, default=queues)
    return parser


@contextmanager
def deployment(driver):
    """Three nodes, and the processes that use them. Their folder stays, for the logs."""
    folder = Path(tempfile.mkdtemp(prefix=f"moorline-openstack-{driver}-"))
    print(f"{driver}: the logs are in {folder}", flush=True)
    with Cluster(3) as cluster, Processes(cluster.url, folder, quiet=True) as processes:
        yield cluster, processes


def messaging(driver, nodes, queues):
    """The part of a service's configuration that is oslo.messaging's."""
    hosts = ",".join("guest:guest@{}:{}".format(*node.address) for node in nodes)
    return "\n".join(
        [
            f"[DEFAULT]\ntransport_url = {SCHEMES[driver]}://{hosts}/",
            "control_exchange = neutron",
            "[oslo_messaging_notifications]\ndriver = messagingv2",
            "[oslo_messaging_rabbit]",
            *(f"{option} = true" for option in QUEUES[queues]),
            "",
        ]
    )


def print_table(results):
    """``results`` has, for each driver, its value in each row."""
    print(f"\n| | {' | '.join(results)} |\n{'|---' * (1 + len(results))}|")
    for row in dict.fromkeys(row for result in results.values() for row in result):
        print(f"| {row} | {' | '.join(str(each.get(row, '')) for each in results.values())} |")
