"""moorline beside its peers, on one real broker.

    uv run --group benchmarks python -m benchmarks [--rounds 3] [--seconds 1] [--against COMMIT]

Every subject has quorum queues, persistent messages, confirms, acknowledgements and a prefetch of
128, unless its module says otherwise. For each load, all subjects start afresh, and then take turns
in a new order each round, so that a noisy machine hurts all alike. An event counts once it has been
handled. Unless ``--subjects`` names them, the slower peers run only at 64x200 and 64x1000000.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import random
import re
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import wait
from pathlib import Path
from unittest.mock import patch

import psutil

from benchmarks import play, results
from benchmarks.earlier import check_out
from benchmarks.subjects import SUBJECTS, WORK
from moorline.testing import Cluster

LOADS = ["1x200", "64x200", "1000x200", "64x10000", "64x1000000"]
LOADS_FOR_ALL = "64x200", "64x1000000"
WARM_UP = 0.4
PATIENCE = 30  # with a subject that hangs: one that fails is noticed at once


class Failed(Exception):
    pass


class Pair:
    """A subject's two processes, on a virtual host of their own until ``cleanup`` closes."""

    def __init__(self, cleanup, cluster, subject, work, load):
        settings = {"default_queue_type": "quorum"} if subject.quorum_by_default else {}
        vhost = cluster.add_vhost(**settings)
        cleanup.callback(cluster.api, "DELETE", f"vhosts/{vhost}")
        for path in (f"queues/%2F/{vhost}.{name}" for name in subject.queues):
            cluster.api("PUT", path, {"durable": True, "arguments": {"x-queue-type": "quorum"}})
            cleanup.callback(cluster.api, "DELETE", path)
        spawn = multiprocessing.get_context("spawn")
        (near, far), (self.pipe, orders) = spawn.Pipe(), spawn.Pipe()
        common = f"benchmarks.subjects.{subject.module}", cluster.url_for(vhost=vhost)
        driving = near, orders, work, *map(int, load.split("x"))
        self.processes = [
            spawn.Process(target=play.serve, args=(*common, far)),
            spawn.Process(target=play.drive, args=(*common, *driving)),
        ]
        for process in self.processes:
            process.start()
        cleanup.callback(self.kill)

    def family(self):
        """For each of the two that is still there, itself and its descendants."""
        alive = [psutil.Process(each.pid) for each in self.processes if each.is_alive()]
        return [[each, *each.children(recursive=True)] for each in alive]

    def kill(self):
        for process in itertools.chain(*self.family()):
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def answer(self, seconds=0):
        ends = [each.sentinel for each in self.processes]
        ready = wait([self.pipe, *ends], PATIENCE + seconds)
        try:
            if ready == [self.pipe]:
                return self.pipe.recv()
        except (EOFError, OSError):
            pass
        raise Failed("a process ended" if ready else "it hung")

    def send_for(self, seconds):
        with suppress(OSError):  # the answer says why
            self.pipe.send(seconds)
        return self.answer(seconds)

    def cpu(self):
        return sum(map(cpu_seconds, itertools.chain(*self.family())))

    def measure(self, seconds):
        before = self.cpu()
        count, elapsed, p50, p99 = self.send_for(seconds)
        return {
            "rate": count / elapsed,
            "p50": p50,
            "p99": p99,
            "cpu": 1e6 * (self.cpu() - before) / count,
            "memory": max(sum(map(peak_megabytes, side)) for side in self.family()),
        }


def cpu_seconds(process):
    """With those of its children that have ended."""
    clock = ~process.pid << 3 | 2  # Linux's clock_getcpuclockid(3), finer than psutil's ticks
    times = process.cpu_times()
    return time.clock_gettime(clock) + times.children_user + times.children_system


def peak_megabytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024


def compare(cluster, names, work, load, options, paths):
    """Each subject's figures for the rounds that it finished."""
    found, pairs = {name: [] for name in names}, {}

    @contextmanager
    def dropping_on_failure(name):
        try:
            yield
        except Failed as failure:
            print(work, load, name, f"did not finish: {failure}", file=sys.stderr)
            pairs.pop(name).kill()

    with ExitStack() as cleanup:
        for name in names:
            with patch.object(sys, "path", paths.get(name, sys.path)):
                pairs[name] = Pair(cleanup, cluster, SUBJECTS[name], work, load)
        for name in names:  # none is measured while another starts
            with dropping_on_failure(name):
                pairs[name].answer()
        for number in range(options.rounds):
            for name in random.Random(number).sample(list(pairs), len(pairs)):
                os.sync()  # or it would wait on the last subject's writes
                with dropping_on_failure(name):
                    if number == 0:
                        pairs[name].send_for(WARM_UP)
                    found[name].append(figures := pairs[name].measure(options.seconds))
                    print(number + 1, work, load, name, round(figures["rate"]), file=sys.stderr)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1)
    parser.add_argument("--work", nargs="+", choices=WORK, default=WORK)
    parser.add_argument("--loads", nargs="+", default=LOADS, metavar="CALLERSxBYTES")
    parser.add_argument("--subjects", nargs="+", choices=SUBJECTS)
    parser.add_argument("--against", metavar="COMMIT", help="Also run moorline as it was then.")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"))
    options, found, started = parser.parse_args(), {}, time.monotonic()
    paths = {}  # a spawned process starts with its parent's
    if options.against:
        SUBJECTS[earlier := f"moorline at {options.against}"] = SUBJECTS["moorline"]
        paths[earlier] = [check_out(options.against, options.out / "against"), *sys.path]
    options.out.mkdir(parents=True, exist_ok=True)
    with Cluster(1) as cluster:
        print("RabbitMQ {}.{}".format(*cluster.version))
        for work, load in itertools.product(options.work, options.loads):
            usual = [n for n, each in SUBJECTS.items() if each.every_load or load in LOADS_FOR_ALL]
            chosen = [*options.subjects, *paths] if options.subjects else usual
            if names := [name for name in chosen if work in SUBJECTS[name].work]:
                cell = compare(cluster, names, work, load, options, paths)
                found.setdefault(work, {})[load] = cell
                # After each load, so that a run which is cut short leaves what it has found.
                (options.out / "rounds.json").write_text(json.dumps(found))
                (options.out / "table.md").write_text(results.table(found))
    if not found:
        parser.error("none of those subjects does that work")
    print(results.table(found))
    results.chart(found, options.out / "chart.svg")
    print(f"The table, the chart and every round's figures are in {options.out}")
    print(f"That took {time.monotonic() - started:.0f} s")


main()
