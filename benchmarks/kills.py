"""How many ordinary calls a node's death leaves with an unknown outcome, beside an earlier commit.

    uv run python -m benchmarks.kills [--against d168cdc] [--callers 8 64] [--kills 9]

Both versions run at once on one cluster of three, each with two workers and a process of callers,
which call back to back. Each node in turn gets SIGKILL and a restart.
"""

import argparse
import asyncio
import json
import os
import statistics
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import moorline
from benchmarks.earlier import check_out
from moorline.testing import Cluster

TIMEOUT = 6  # so that a caller whose outcome is unknown is back at work before the next kill
SERVICE = "benchmarks.subjects.with_moorline:service"


async def call(url, callers):
    """Answers each line of its input with the outcomes since the last."""
    outcomes = Counter()

    async def lane(client):
        while True:
            try:
                await client.call("echo", text="x" * 200)
                outcomes["answered"] += 1
            except moorline.MoorlineError as error:
                outcomes["unknown" if isinstance(error, moorline.OutcomeUnknown) else "unsent"] += 1

    async with moorline.connect(url) as bus:
        client = bus.client("echo", timeout=TIMEOUT)
        lanes = asyncio.gather(*(lane(client) for _ in range(callers)))
        while not lanes.done() and await asyncio.to_thread(sys.stdin.readline):
            print(json.dumps(outcomes), flush=True)
            outcomes.clear()


def start(stack, cluster, source, callers):
    """Gives a function that takes the outcomes."""
    url = cluster.url_for(vhost=cluster.add_vhost())
    options = {"env": os.environ | {"PYTHONPATH": source}, "text": True}

    def run(*arguments, **pipes):
        process = subprocess.Popen([sys.executable, "-m", *arguments], **options, **pipes)
        stack.callback(process.kill)
        return process

    for _ in range(2):
        worker = run("moorline", "run", SERVICE, "--url", url, stderr=subprocess.PIPE)
        assert any("serving" in line for line in worker.stderr)
        worker.stderr.close()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    calling = run("benchmarks.kills", "--url", url, "--callers", str(callers), **pipes)

    def take():
        print(file=calling.stdin, flush=True)
        return Counter(json.loads(calling.stdout.readline()))

    return take


def compare(cluster, sources, callers, kills):
    with ExitStack() as stack:
        versions = {name: start(stack, cluster, path, callers) for name, path in sources.items()}
        found = {name: [] for name in versions}
        for take in versions.values():
            take()
        time.sleep(2)
        for number, node in enumerate((cluster.nodes * kills)[:kills], 1):
            print(f"{callers} callers: kill {number} of {kills}", file=sys.stderr)
            node.kill()
            settled = time.monotonic() + TIMEOUT + 2
            node.start()
            node.wait_caught_up()
            time.sleep(max(1, settled - time.monotonic()))
            for name, take in versions.items():
                found[name].append(take())
    for name, each in found.items():
        total, unknown = sum(each, Counter()), [one["unknown"] for one in each]
        print(f"{callers} callers, {name}: {sum(unknown) / kills:.1f} a kill, {unknown}, {total}")
    more = [now["unknown"] - then["unknown"] for now, then in zip(*found.values(), strict=True)]
    error = statistics.pstdev(more) / kills**0.5
    print(f"{callers} callers: {statistics.mean(more):+.1f} a kill, standard error {error:.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--against", metavar="COMMIT", default="d168cdc")
    parser.add_argument("--callers", type=int, nargs="+", default=[8, 64])
    parser.add_argument("--kills", type=int, default=9)
    parser.add_argument("--url", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.url:
        asyncio.run(call(options.url, *options.callers))
        return
    earlier = check_out(options.against, Path("build/benchmarks/against"))
    with Cluster(3) as cluster:
        for callers in options.callers:
            compare(cluster, {"now": "src", options.against: earlier}, callers, options.kills)


if __name__ == "__main__":
    main()
