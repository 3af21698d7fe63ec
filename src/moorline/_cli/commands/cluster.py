"""``moorline cluster``."""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Annotated

import typer

from moorline._cli.common import AsJson
from moorline._cli.output import print_json
from moorline.testing import Cluster

app = typer.Typer(help="A real, throw-away RabbitMQ cluster on loopback.", no_args_is_help=True)

Server = Annotated[
    Path | None, typer.Option(help="A rabbitmq-server script. [default: the installed one]")
]


@app.command()
def up(
    nodes: Annotated[int, typer.Option(min=1, max=9)] = 3,
    server: Server = None,
    as_json: AsJson = False,
) -> None:
    """Start a cluster and print its URL. Ctrl-C stops it and deletes its data.

    SIGUSR1 starts again any node that you have killed.
    """
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    asked: SimpleQueue[int] = SimpleQueue()
    signal.signal(signal.SIGUSR1, lambda number, _: asked.put(number))
    with suppress(KeyboardInterrupt), Cluster(nodes, server=server) as cluster:
        while True:
            _describe(cluster, as_json)
            asked.get()
            cluster.start()


def _describe(cluster: Cluster, as_json: bool) -> None:
    nodes = [
        {
            "name": node.name,
            "port": node.port,
            "management": f"http://{node.address[0]}:{node.management_port}/",
            "process_group": node.process_group,
            "log": str(node.log),
        }
        for node in cluster.nodes
    ]
    if as_json:
        print_json({"url": cluster.url, "nodes": nodes}, compact=True)
        return
    print(cluster.url, flush=True)
    for node in nodes:
        line = "{name}: port {port}, {management}, to crash it: kill -KILL -{process_group}"
        print(line.format_map(node), file=sys.stderr)
    print(f"To start crashed nodes again: kill -USR1 {os.getpid()}", file=sys.stderr)
