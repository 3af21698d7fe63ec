"""``moorline link``."""

import asyncio
import logging
import signal
from contextlib import AbstractAsyncContextManager, suppress
from pathlib import Path
from typing import Annotated

import typer

from moorline import links
from moorline._cli import common, output
from moorline._cli.common import AsJson, LogFormat, LogLevel, StatusHost, StatusPort
from moorline._cli.lifetime import on_signal, status_server
from moorline._errors import ConfigError, MoorlineError
from moorline.links._runner import DEFAULT_GRACE

log = logging.getLogger("moorline")

app = typer.Typer(help="Links between brokers, listed in a TOML file.", no_args_is_help=True)

Names = Annotated[
    list[str] | None, typer.Argument(metavar="[NAME]...", help="[default: every link]")
]

_UNCHANGED_FOR = 1.0
_GOODBYES = 4.0  # beyond the grace period, with brokers that have gone silent


@app.command()
def run(
    file: Path,
    grace: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long a link gets to settle and clean up.")
    ] = DEFAULT_GRACE,
    status_port: StatusPort = None,
    status_host: StatusHost = "127.0.0.1",
    log_level: LogLevel = "info",
    log_format: LogFormat = "text",
) -> None:
    """Run the links until SIGTERM or Ctrl-C. SIGHUP reloads the file."""
    common.start_logging(log_level.upper(), log_format)
    runner = links.Runner(_chosen(file, None), grace=grace)
    asyncio.run(_run(runner, file, grace, status_server(runner, status_port, status_host)))


@app.command()
def status(file: Path, names: Names = None, as_json: AsJson = False) -> None:
    """Show each link's state, backlog and counts. Exits with 1 unless all are running."""

    async def ask(chosen: list[links.Link]) -> list[links.Status]:
        return await asyncio.gather(*map(links.status, chosen))

    found = asyncio.run(ask(_chosen(file, names)))
    if as_json:
        output.print_json(found, compact=True)
    else:
        counts = "backlog forwarded skipped parked last_transfer last_error"
        output.print_table(found, f"name state upstream downstream {counts}", name="link")
    raise typer.Exit(0 if all(each.state == "running" for each in found) else 1)


@app.command()
def replay(file: Path, names: Names = None) -> None:
    """Give parked messages back to their links."""
    for link in _chosen(file, names):
        print(f"{link.name}: replayed {asyncio.run(links.replay(link))}")


@app.command()
def remove(
    file: Path,
    names: Annotated[list[str] | None, typer.Argument(metavar="[NAME]...")] = None,
    every: Annotated[bool, typer.Option("--all", help="Every link in the file.")] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Even with a backlog or parked messages.")
    ] = False,
) -> None:
    """Delete stopped links' queues from their upstream brokers."""
    kept = []
    for link in _chosen(file, common.chosen_or_all(names, every)):
        if (left := asyncio.run(links.remove(link, force=force))) is None:
            print(f"{link.name}: removed")
        else:
            kept.append(f"{link.name}: kept {left}")
    if kept:
        raise MoorlineError("; ".join(kept) + ". Only --force deletes messages")


async def _run(
    runner: links.Runner, file: Path, grace: float, status: AbstractAsyncContextManager[object]
) -> None:
    stop, reload, has_run = on_signal(grace + _GOODBYES), asyncio.Event(), False
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reload.set)
    async with status, runner:
        while not (await asyncio.wait([stop], timeout=0.1))[0]:
            has_run = has_run or "running" in runner.states.values()
            if not has_run and set(runner.states.values()) == {"refused"}:
                raise ConfigError("every link was refused")
            if reload.is_set():
                reload.clear()
                try:
                    if not await _is_settled(file, found := links.load(file)):
                        reload.set()
                        continue
                    await runner.update(found)
                    log.info("reloaded %s", file)
                except ConfigError as error:
                    log.error("not reloaded, and the links run on as they were: %s", error)


async def _is_settled(file: Path, found: list[links.Link]) -> bool:
    """A file that is being written can be valid and lack links, whose queues would be deleted."""
    await asyncio.sleep(_UNCHANGED_FOR)
    with suppress(ConfigError):
        return links.load(file) == found
    return False


def _chosen(file: Path, names: list[str] | None) -> list[links.Link]:
    found = {link.name: link for link in links.load(file)}
    if unknown := set(names or ()) - found.keys():
        raise ConfigError(f"{file} has no link {min(unknown)!r}; it has {', '.join(found)}")
    return [found[name] for name in names or found]
