"""A real drill from its start to its report."""

import asyncio
import random
import shutil
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path

from moorline._cli.drill.injector import schedule
from moorline._cli.drill.real import ClusterInjector
from moorline._cli.drill.report import Report
from moorline.testing import Cluster, ClusterError

_BETWEEN = 4.0  # seconds of calm around each fault


@dataclass(frozen=True, slots=True)
class Plan:
    seconds: float
    seed: int
    faults: Sequence[str]
    rate: float = 40.0
    hold: float | None = None  # in place of each fault's own time
    full_load: bool = False


async def run(
    cluster: Cluster,
    plan: Plan,
    folder: Path,
    watch: Callable[[ClusterInjector], None] = lambda _: None,
) -> Report:
    """At least one fault is struck, and none begins after the time is up."""
    broker = "RabbitMQ {}.{}".format(*cluster.version)
    watch(injector := ClusterInjector(cluster, folder, plan.seed, plan.rate, plan.full_load))
    async with AsyncExitStack() as stack:
        for node in cluster.nodes:
            stack.callback(shutil.copy, node.log, folder / f"{node.folder.name}.log")
        await stack.enter_async_context(injector)
        end = injector.now() + plan.seconds
        await asyncio.sleep(_BETWEEN if plan.faults else plan.seconds)
        for kind in schedule(random.Random(plan.seed), plan.faults):
            recovered = await injector.inject(kind, plan.hold)
            await asyncio.sleep(_BETWEEN)
            if not recovered or injector.unrecovered or injector.now() >= end:
                break
        await injector.finish()
    (report := Report.of(injector.history, broker, plan.seed)).write(folder)
    if injector.unrecovered:
        raise ClusterError(
            f"the drill ended early, with {'no' if report.passed else 'a'} violation "
            f"({folder / 'report.html'}), because {injector.unrecovered}"
        )
    return report
