"""Tasks per second from a real Celery client: a moorline worker beside Celery's own.

    uv run python -m benchmarks.celery_tasks [--tasks 5000] [--size 200] [--rounds 3]

Each worker acknowledges late, and sends ``rpc://`` results that the client then checks. The tasks
are sent before the worker starts, since the client is slower than some of the workers. The rate is
that at which the last four fifths of the results reach the client's queue.
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import time

import pika
from celery import Celery

import moorline
from moorline.testing import Cluster

service = moorline.Service("tasks")
app = Celery(broker=os.environ.get("MOORLINE_URL"), backend="rpc://")
app.conf.update(task_acks_late=True, worker_enable_remote_control=False)


@app.task(name="echo")
@service.consume("celery", "echo", codec="celery")
def echo(text: str) -> str:
    return text


async def echo_on_the_loop(text: str) -> str:
    return text


asynchronous, tuned = moorline.Service("tasks"), moorline.Service("tasks", prefetch=256)
for each in (asynchronous, tuned):
    each.consume("celery", "echo", codec="celery")(echo_on_the_loop)

QUIET = "--without-mingle", "--without-gossip", "--without-heartbeat", "--loglevel=error"
CELERY = "celery", "--quiet", "-A", "benchmarks.celery_tasks", "worker", *QUIET
MOORLINE = "moorline", "run", "--log-level=error"
WORKERS = {
    "Celery, prefork": CELERY,
    "Celery, prefork, prefetch 256": (*CELERY, "--prefetch-multiplier=128", "--concurrency=2"),
    "Celery, solo, prefetch 256": (*CELERY, "--prefetch-multiplier=256", "--pool=solo"),
    "moorline, def": (*MOORLINE, "benchmarks.celery_tasks:service"),
    "moorline, async def": (*MOORLINE, "benchmarks.celery_tasks:asynchronous"),
    "moorline, async, prefetch 256": (*MOORLINE, "benchmarks.celery_tasks:tuned"),
}


def one_round(url, command, count, text):
    with (
        Celery(broker=url, backend="rpc://") as client,
        pika.BlockingConnection(pika.URLParameters(f"{url}?heartbeat=0")) as connection,
    ):
        results = [client.send_task("echo", (text,)) for _ in range(count)]
        channel, queue = connection.channel(), client.backend.oid

        def reached(goal):
            while (found := channel.queue_declare(queue, passive=True).method.message_count) < goal:
                assert worker.poll() is None
                time.sleep(0.01)
            return found, time.monotonic()

        environment = os.environ | {"MOORLINE_URL": url, "C_FORCE_ROOT": "1"}
        arguments = [sys.executable, "-W", "ignore", "-m", *command]
        with subprocess.Popen(arguments, env=environment, stdout=subprocess.DEVNULL) as worker:
            try:
                (first, started), (last, ended) = reached(count // 5), reached(count)
            finally:
                worker.terminate()
        assert all(each.get(timeout=60) == text for each in results)
    return (last - first) / (ended - started)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name, default in {"tasks": 5000, "size": 200, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options, rates = parser.parse_args(), {name: [] for name in WORKERS}
    with Cluster(1) as cluster:
        for _, name in itertools.product(range(options.rounds), WORKERS):
            url = cluster.url_for(vhost=(vhost := cluster.add_vhost()))
            rates[name].append(one_round(url, WORKERS[name], options.tasks, "x" * options.size))
            cluster.api("DELETE", f"vhosts/{vhost}")
    medians = {name: statistics.median(found) for name, found in rates.items()}
    default = medians["Celery, prefork"]
    best = max(rate for name, rate in medians.items() if name.startswith("Celery"))
    for name, found in rates.items():
        ratios = (
            f"{medians[name] / default:.1f}x Celery's default, {medians[name] / best:.1f}x its best"
        )
        spread = f"({min(found):.0f} to {max(found):.0f})"
        print(f"{name:30} {medians[name]:6.0f}/s {spread:16} {ratios}")


if __name__ == "__main__":
    main()
