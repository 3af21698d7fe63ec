"""``moorline dead``."""

import asyncio
import base64
import sys
from dataclasses import asdict, replace
from typing import Annotated, Any

import typer

from moorline import blocking
from moorline._app.connect import connect
from moorline._cli.common import (
    AsJson,
    OsloConfig,
    Url,
    check_found,
    chosen_or_all,
    oslo_without_exchange,
)
from moorline._cli.output import print_fields, print_json, print_table, printable, report
from moorline._errors import MoorlineError
from moorline._handling.dead_letters import DeadLetter

app = typer.Typer(help="Read, replay and purge a service's dead letters.", no_args_is_help=True)

Ids = Annotated[list[str] | None, typer.Argument(metavar="[ID]...", help="From `dead list`.")]
Everything = Annotated[bool, typer.Option("--all", help="Every dead letter of the service.")]


@app.command("list")
def list_(
    service: str,
    url: Url = None,
    oslo_config: OsloConfig = None,
    limit: Annotated[int, typer.Option(min=1, help="Show at most so many.")] = 100,
    as_json: AsJson = False,
) -> None:
    """List dead letters."""
    with blocking.connect(url, **oslo_without_exchange(oslo_config)) as bus:
        dead = bus.dead_letters(service)
        total, letters = dead.count(), dead.list(limit)
    if as_json:
        print_json([_plain(letter) for letter in letters], compact=True)
    elif letters:
        brief = (replace(each, error=each.error[:100]) for each in letters)
        print_table(brief, "id message_id time name queue attempts error")
    else:
        print("no dead letters")
    if total > limit:
        print(f"{total - limit} more not shown: raise --limit", file=sys.stderr)


@app.command()
def show(
    service: str, id: str, url: Url = None, oslo_config: OsloConfig = None, as_json: AsJson = False
) -> None:
    """Show one dead letter with its body, headers and traceback."""
    with blocking.connect(url, **oslo_without_exchange(oslo_config)) as bus:
        letter = bus.dead_letters(service).get(id)
    if letter is None:
        raise MoorlineError(f"{service} has no dead letter {id!r}")
    if as_json:
        print_json(_plain(letter), compact=True)
        return
    fields = _plain(letter)
    traceback = fields.pop("traceback")
    print_fields(fields)
    if traceback:
        print("\n" + printable(traceback, keep="\n"), end="")


@app.command()
def replay(
    service: str,
    ids: Ids = None,
    every: Everything = False,
    url: Url = None,
    oslo_config: OsloConfig = None,
    as_json: AsJson = False,
) -> None:
    """Send dead letters back to the queue that each failed in, and to no other."""
    chosen = chosen_or_all(ids, every)

    async def run() -> tuple[tuple[str, ...], int]:
        async with connect(url, **oslo_without_exchange(oslo_config)) as bus:
            return await bus.dead_letters(service)._replay(chosen)

    done, left = asyncio.run(run())
    report("replayed", done, as_json)
    if chosen is None and left:
        raise MoorlineError(f"{left} not replayed: their queues no longer exist")
    check_found(chosen, done, "not found, or its queue no longer exists")


@app.command()
def purge(
    service: str,
    ids: Ids = None,
    every: Everything = False,
    url: Url = None,
    oslo_config: OsloConfig = None,
    as_json: AsJson = False,
) -> None:
    """Delete dead letters for good."""
    chosen = chosen_or_all(ids, every)
    with blocking.connect(url, **oslo_without_exchange(oslo_config)) as bus:
        done = bus.dead_letters(service).purge(chosen)
    report("purged", done, as_json)
    check_found(chosen, done, "not found")


def _plain(letter: DeadLetter) -> dict[str, Any]:
    fields = asdict(letter)
    body = fields.pop("body")
    try:
        return fields | {"body": body.decode()}
    except UnicodeDecodeError:
        return fields | {"body_base64": base64.b64encode(body).decode()}
