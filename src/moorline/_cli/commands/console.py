"""``moorline console``."""

import asyncio
import os
import secrets
from contextlib import AbstractAsyncContextManager, nullcontext
from pathlib import Path
from typing import Annotated

import typer

from moorline._app.bus import Bus
from moorline._app.connect import connect
from moorline._cli import common
from moorline._cli.commands.outbox import existing
from moorline._cli.commands.run import load_service
from moorline._cli.common import LogFormat, LogLevel, Management, Url
from moorline._cli.lifetime import on_signal
from moorline._core.topics import check_name
from moorline._errors import ConfigError
from moorline.links import load

_GRACE = 4.0
_TOKEN = "MOORLINE_CONSOLE_TOKEN"
_SHORTEST_TOKEN = 16


def console(
    targets: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODULE:SERVICE]...", help="Show its queues even without the management API."
        ),
    ] = None,
    url: Url = None,
    management: Management = None,
    service: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Show a service by its name alone. Repeatable."),
    ] = None,
    outbox: Annotated[
        list[str] | None,
        typer.Option(metavar="DB_URL", help="Show it. Repeatable. [default: $MOORLINE_OUTBOX]"),
    ] = None,
    links: Annotated[Path | None, typer.Option(metavar="FILE", help="Show its links.")] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="With 0, a free one.")] = 8672,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    allow_host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A host name by which browsers reach it. Repeatable."),
    ] = None,
    read_only: Annotated[bool, typer.Option("--read-only", help="Refuse every change.")] = False,
    demo: Annotated[
        bool, typer.Option("--demo", help="Show a busy example, which needs no broker.")
    ] = False,
    log_level: LogLevel = "info",
    log_format: LogFormat = "text",
) -> None:
    """Serve the web console, and print the link that opens it."""
    from moorline._cli.web.console import Console, Subjects, log  # it needs an extra
    from moorline._cli.web.server import serving

    # Each look at a link opens connections, and the example's handlers fail on purpose.
    rest = "critical" if demo else "warning" if log_level == "info" else log_level
    common.start_logging(rest.upper(), log_format)
    log.setLevel(log_level.upper())
    token = _token()
    if demo:
        from moorline._cli.web.demo import running_demo

        if targets or url or management or service or outbox or links:
            raise ConfigError("--demo has its own broker, services, outbox and link")
        subject: AbstractAsyncContextManager[tuple[Bus, Subjects]] = running_demo()
    else:
        bus, databases = connect(url), outbox or filter(None, [os.environ.get("MOORLINE_OUTBOX")])
        told = Subjects(
            [*map(load_service, targets or ()), *(check_name("service", s) for s in service or ())],
            common.management_of(management, bus._settings),
            list(map(existing, databases)),
            load(links) if links else (),
        )
        subject = nullcontext((bus, told))

    async def run() -> None:
        stop = on_signal(_GRACE)
        async with subject as (bus, subjects):
            shown = Console(bus, subjects, read_only)
            try:  # the bus is not entered: the console is needed most while the broker is away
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
