"""``moorline console``."""

import asyncio
import os
import secrets
from typing import Annotated

import typer

from moorline._app.connect import connect
from moorline._cli import common
from moorline._cli.common import LogFormat, LogLevel, Management, Url
from moorline._cli.lifetime import on_signal
from moorline._core.topics import check_name
from moorline._errors import ConfigError

_GRACE = 4.0
_TOKEN = "MOORLINE_CONSOLE_TOKEN"
_SHORTEST_TOKEN = 16


def console(
    url: Url = None,
    management: Management = None,
    service: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Show it even without the management API. Repeatable."),
    ] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="With 0, a free one.")] = 8672,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    allow_host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A host name by which browsers reach it. Repeatable."),
    ] = None,
    read_only: Annotated[bool, typer.Option("--read-only", help="Refuse every change.")] = False,
    log_level: LogLevel = "info",
    log_format: LogFormat = "text",
) -> None:
    """Serve the web console, and print the link that opens it."""
    from moorline._cli.web.console import Console, Subjects  # it needs an extra
    from moorline._cli.web.server import serving

    common.start_logging(log_level.upper(), log_format)
    token, bus = _token(), connect(url)
    subjects = Subjects(
        [check_name("service", each) for each in service or ()],
        common.management_of(management, bus._settings),
    )

    async def run() -> None:
        stop, shown = on_signal(_GRACE), Console(bus, subjects, read_only)
        try:  # the bus is not entered, since the console is needed most while the broker is away
            async with serving(shown, token, host, port, allow_host or ()) as link:
                print(link, flush=True)
                await stop
        finally:
            await bus.close()

    asyncio.run(run())


def _token() -> str:
    token = os.environ.get(_TOKEN) or secrets.token_urlsafe(24)
    if len(token) < _SHORTEST_TOKEN or not token.isascii():
        raise ConfigError(f"{_TOKEN} must have at least {_SHORTEST_TOKEN} characters, all ASCII")
    return token
