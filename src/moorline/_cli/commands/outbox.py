"""``moorline relay`` and ``moorline outbox``."""

import asyncio
import math
import os
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

import moorline
from moorline._cli import common, output
from moorline._cli.common import AsJson, LogFormat, LogLevel, StatusHost, StatusPort, Url
from moorline._cli.lifetime import run_until_signal, status_server
from moorline._errors import ConfigError

if TYPE_CHECKING:
    from moorline.outbox import Outbox

app = typer.Typer(help="Inspect an outbox, and deal with its parked rows.", no_args_is_help=True)

DbUrl = Annotated[
    str,
    typer.Argument(metavar="DB_URL", envvar="MOORLINE_OUTBOX", help="Such as sqlite:///app.db."),
]
Rows = Annotated[list[int] | None, typer.Option("--row", help="From `outbox parked`. Repeatable.")]
Everything = Annotated[bool, typer.Option("--all", help="Every parked row.")]

_RELAY_GRACE = 4.0


def relay(
    database: DbUrl,
    url: Url = None,
    create: Annotated[bool, typer.Option(help="Create the tables if they are missing.")] = True,
    lease: Annotated[
        float, typer.Option(metavar="SECONDS", help="How soon another relay replaces a dead one.")
    ] = 5.0,
    max_pause: Annotated[
        float, typer.Option(metavar="SECONDS", help="The longest pause between tries.")
    ] = 30.0,
    status_port: StatusPort = None,
    status_host: StatusHost = "127.0.0.1",
    log_level: LogLevel = "info",
    log_format: LogFormat = "text",
) -> None:
    """Publish an outbox's events until SIGTERM or Ctrl-C. Run as many as you like."""
    common.start_logging(log_level.upper(), log_format)
    bus = moorline.connect(url, wait=math.inf)
    outbox = moorline.outbox.Outbox(database) if create else existing(database)
    running = bus.relay(outbox, lease=lease, max_pause=max_pause)
    asyncio.run(
        run_until_signal(bus, [running], _RELAY_GRACE, status_server(bus, status_port, status_host))
    )


@app.command()
def status(database: DbUrl, as_json: AsJson = False) -> None:
    """Show the backlog, the relay's state and the last error."""
    found = existing(database).status()
    if as_json:
        output.print_json(found, compact=True)
        return
    fields = asdict(found) | {
        "stalled_for": f"{found.stalled_for:.0f} s" if found.stalled_for else None,
        "oldest_age": None if found.oldest_age is None else f"{found.oldest_age:.1f} s",
    }
    output.print_fields(fields)


@app.command()
def parked(
    database: DbUrl,
    waiting: Annotated[
        bool, typer.Option("--waiting", help="Those that wait for a subscriber.")
    ] = False,
    limit: Annotated[int, typer.Option(min=1, max=10**6, help="Show at most so many.")] = 100,
    as_json: AsJson = False,
) -> None:
    """List the rows that can never be sent as they are, with the reasons."""
    rows = existing(database).parked(limit, waiting=waiting)
    if as_json:
        output.print_json(rows, compact=True)
    elif rows:
        output.print_table(
            rows, "row created_at name id size reason", created_at="time", size="bytes"
        )
    else:
        print("no such rows")


@app.command()
def retry(
    database: DbUrl, rows: Rows = None, every: Everything = False, as_json: AsJson = False
) -> None:
    """Queue parked rows again."""
    chosen = common.chosen_or_all(rows, every)
    output.report("queued", done := existing(database).retry(chosen), as_json)
    common.check_found(chosen, done, "not parked")


@app.command()
def purge(
    database: DbUrl,
    rows: Rows = None,
    name: Annotated[
        str | None, typer.Option(help="Every parked or waiting row of this event.")
    ] = None,
    every: Everything = False,
    as_json: AsJson = False,
) -> None:
    """Delete parked rows, or rows that wait for a subscriber, for good."""
    chosen = rows or None if name else common.chosen_or_all(rows, every)
    output.report("purged", done := existing(database).purge(chosen, name=name), as_json)
    common.check_found(chosen, done, "neither parked nor waiting")


def existing(database: str) -> "Outbox":
    outbox = moorline.outbox.Outbox(database, create=False)
    file = outbox._database.engine.url.database or ""
    if outbox._database.is_sqlite and not os.path.exists(file):  # connecting would create it
        raise ConfigError(f"there is no file {os.path.abspath(file)}")
    return outbox
