"""moorline beside its peers, on one real broker.

    uv run --group benchmarks python -m benchmarks [--rounds 3] [--seconds 2] [--against COMMIT]

Every subject has quorum queues, persistent messages, confirms, acknowledgements and a prefetch of
128, unless its module says otherwise. Subjects take turns in a new order each round, so that a
noisy machine hurts all alike. An event counts once it has been handled.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import queue
import random
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

from benchmarks import play, results
from moorline.testing import Cluster

SUBJECTS = {
    "bare pika": "bare_pika",
    "moorline": "with_moorline",
    "moorline, middleware": "with_moorline_middleware",
    "moorline, blocking": "with_moorline_blocking",
    "oslo.messaging on moorline": "with_oslo_on_moorline",
    "aio-pika": "with_aio_pika",
    "FastStream": "with_faststream",
    "kombu": "with_kombu",
    "oslo.messaging": "with_oslo",
}
LOADS = ["1x200", "64x200", "1000x200", "64x10000", "64x1000000"]
PATIENCE = 90


def check_out(commit, folder):
    """The folder from which to import moorline as it was then."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    archive = subprocess.run(["git", "archive", commit, "src"], capture_output=True, check=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return str(folder.resolve() / "src")


def measure(cluster, subject, work, load, seconds):
    """None if it did not finish."""
    spawn, vhost = multiprocessing.get_context("spawn"), cluster.add_vhost()
    common = f"benchmarks.subjects.{SUBJECTS[subject]}", cluster.url_for(vhost=vhost)
    (near, far), found = spawn.Pipe(), spawn.Queue()
    server = spawn.Process(target=play.serve, args=(*common, far))
    client = spawn.Process(
        target=play.drive, args=(*common, near, found, work, *map(int, load.split("x")), seconds)
    )
    try:
        server.start()
        assert near.poll(PATIENCE), f"the server of {subject} did not start"
        near.recv()
        client.start()
        return found.get(timeout=PATIENCE + seconds)
    except queue.Empty:
        return None
    finally:
        for process in (client, server):
            if process.pid:
                process.kill()
        cluster.api("DELETE", f"vhosts/{vhost}")
        os.sync()  # or the next subject would wait on this one's writes


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument(
        "--work", nargs="+", choices=["calls", "events"], default=["calls", "events"]
    )
    parser.add_argument("--loads", nargs="+", default=LOADS, metavar="CALLERSxBYTES")
    parser.add_argument("--subjects", nargs="+", choices=SUBJECTS, default=list(SUBJECTS))
    parser.add_argument("--against", metavar="COMMIT", help="Also run moorline as it was then.")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"))
    options, found = parser.parse_args(), {}
    paths = {}  # a spawned process starts with its parent's
    if options.against:
        options.subjects.append(earlier := f"moorline at {options.against}")
        SUBJECTS[earlier] = SUBJECTS["moorline"]
        paths[earlier] = [check_out(options.against, options.out / "against"), *sys.path]
    cells = itertools.product(range(options.rounds), options.work, options.loads)
    with Cluster(1) as cluster:
        print("RabbitMQ {}.{}".format(*cluster.version))
        for number, work, load in cells:
            subjects = [each for each in options.subjects if (work, each) != ("calls", "kombu")]
            cell = found.setdefault(work, {}).setdefault(load, {each: [] for each in subjects})
            for subject in random.Random(number).sample(subjects, len(subjects)):
                with patch.object(sys, "path", paths.get(subject, sys.path)):
                    figures = measure(cluster, subject, work, load, options.seconds)
                cell[subject] += filter(None, [figures])
                outcome = round(figures["rate"]) if figures else "did not finish"
                print(number + 1, work, load, subject, outcome, file=sys.stderr)
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "rounds.json").write_text(json.dumps(found))
    print(table := results.table(found))
    (options.out / "table.md").write_text(table)
    results.chart(found, options.out / "chart.svg")
    print(f"The table, the chart and every round's figures are in {options.out}")


main()
