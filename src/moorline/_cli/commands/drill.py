"""``moorline drill``."""

import asyncio
import random
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from moorline._cli.commands.cluster import Server
from moorline._cli.common import AsJson
from moorline._cli.output import console, print_json, print_table, printable
from moorline._errors import ConfigError
from moorline.testing import Cluster

if TYPE_CHECKING:
    from moorline._cli.drill.checker import Verdict
    from moorline._cli.drill.plan import Plan
    from moorline._cli.drill.real import ClusterInjector
    from moorline._cli.drill.report import Report


def drill(
    context: typer.Context,
    minutes: Annotated[float, typer.Option(min=0, max=1440, help="For how long to strike.")] = 4,
    faults: Annotated[
        str, typer.Option(metavar="KIND,...", help="Or none. A wrong one lists them all.")
    ] = "all",
    seed: Annotated[int | None, typer.Option(min=0, help="[default: a random one]")] = None,
    rate: Annotated[
        float, typer.Option(min=5, max=1000, help="Messages per second of each kind.")
    ] = 40,
    full_load: Annotated[
        bool, typer.Option("--full-load", help="Send calls and events as fast as they go.")
    ] = False,
    hold: Annotated[
        float | None, typer.Option(min=0, max=600, metavar="SECONDS", help="How long faults last.")
    ] = None,
    simulate: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Instead, run N seeds on memory:// in virtual time."),
    ] = None,
    server: Server = None,
    out: Annotated[
        Path | None, typer.Option(help="A new folder for the report. [default: drill-SEED]")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Inject faults into a throw-away cluster. Exits with 1 if a guarantee is violated."""
    from moorline._cli.drill.plan import Plan  # it needs an extra

    kinds, seed = _kinds(faults), random.randrange(10**6) if seed is None else seed
    if simulate is not None:
        for name in ("minutes", "rate", "full_load", "hold", "server", "out"):
            if (source := context.get_parameter_source(name)) and source.name != "DEFAULT":
                raise ConfigError(f"--{name.replace('_', '-')} does not apply to --simulate")
        raise typer.Exit(0 if _simulate(range(seed, seed + simulate), kinds, as_json) else 1)
    if full_load and {"cut", "black-hole"} & set(kinds):
        raise ConfigError("--full-load has no proxies: choose --faults without cut and black-hole")
    cluster, folder = Cluster(server=server), _new_folder(out or Path(f"drill-{seed}"))
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    print(f"seed {seed}; starting three nodes", file=sys.stderr)
    with cluster:
        plan = Plan(60 * minutes, seed, kinds, rate, hold, full_load)
        report = asyncio.run(_run(cluster, plan, folder))
    if as_json:
        print_json(report, compact=True)
    else:
        _print(report.verdicts)
        print(f"\n{len(report.faults)} faults in {report.seconds} s: {folder / 'report.html'}")
    raise typer.Exit(0 if report.passed else 1)


async def _run(cluster: Cluster, plan: "Plan", folder: Path) -> "Report":
    from moorline._cli.drill.plan import run

    async def show(injector: "ClusterInjector") -> None:
        screen, started, said = console(stderr=True), time.monotonic(), ""
        with screen.status("") as status:
            while True:
                elapsed, history = int(time.monotonic() - started), injector.history
                sent = sum(map(len, history.sent.values()))
                line = f"{elapsed // 60}:{elapsed % 60:02} {sent:,} messages: {injector.doing}"
                status.update(line)
                if injector.doing != said:
                    screen.print(line, highlight=False, soft_wrap=True)
                    said = injector.doing
                await asyncio.sleep(0.25)

    showing: list[asyncio.Task[None]] = []
    try:
        return await run(
            cluster,
            plan,
            folder,
            lambda injector: showing.append(asyncio.create_task(show(injector))),
        )
    finally:
        for task in showing:
            task.cancel()


def _simulate(seeds: range, kinds: Sequence[str], as_json: bool) -> bool:
    from moorline._cli.drill.checker import check
    from moorline._cli.drill.simulation import simulate

    failed: dict[int, list[Verdict]] = {}
    named = ",".join(kinds) or "none"
    with console(stderr=True).status("") as status:
        for seed in seeds:
            status.update(f"seed {seed}: {seed - seeds.start} of {len(seeds)} done")
            if violated := [each for each in check(simulate(seed, kinds)) if each.violations]:
                failed[seed] = violated
            if violated and not as_json:
                _print(violated)
                print(f"replay: moorline drill --simulate 1 --seed {seed} --faults {named}\n")
    if as_json:
        print_json({"passed": not failed, "seeds": len(seeds), "failed": failed}, compact=True)
    else:
        print(f"{len(seeds) - len(failed)} of {len(seeds)} passed, from seed {seeds.start}")
    return not failed


def _kinds(text: str) -> list[str]:
    from moorline._cli.drill.injector import FAULTS

    names = [name.strip() for name in text.lower().split(",") if name.strip()]
    if names in (["all"], ["none"]):
        return list(FAULTS) if names == ["all"] else []
    if not names or set(names) - FAULTS.keys():
        raise ConfigError(f"--faults takes all, none, or some of {', '.join(FAULTS)}")
    return names


def _new_folder(folder: Path) -> Path:
    try:
        (folder := folder.expanduser().absolute()).mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise ConfigError(f"{folder} is not empty: give another with --out")
    except OSError as error:
        raise ConfigError(f"cannot use {folder}: {error.strerror}") from None
    return folder


def _print(verdicts: "list[Verdict]") -> None:
    print_table(verdicts, "verdict guarantee checked violations")
    for verdict in verdicts:
        for example in verdict.examples:
            print(f"  {printable(example)}")
