"""``moorline run``."""

import asyncio
import importlib
import math
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from moorline._app.connect import connect
from moorline._app.worker import DEFAULT_GRACE
from moorline._cli.common import (
    LogLevel,
    OsloConfig,
    OsloExchange,
    StatusHost,
    StatusPort,
    Url,
    oslo,
    start_logging,
)
from moorline._cli.lifetime import run_until_signal, status_server
from moorline._errors import ConfigError
from moorline._handling.service import Service


def run(
    targets: Annotated[
        list[str], typer.Argument(metavar="MODULE:SERVICE...", help="Such as shop.billing:service.")
    ],
    url: Url = None,
    oslo_config: OsloConfig = None,
    oslo_exchange: OsloExchange = None,
    server: Annotated[
        str | None, typer.Option(help="Also take the requests addressed to this name.")
    ] = None,
    grace: Annotated[
        float, typer.Option(metavar="SECONDS", min=0, help="How long handlers get to finish.")
    ] = DEFAULT_GRACE,
    inbox: Annotated[
        str | None,
        typer.Option(
            metavar="DB_URL", envvar="MOORLINE_INBOX", help="A database that the workers share."
        ),
    ] = None,
    status_port: StatusPort = None,
    status_host: StatusHost = "127.0.0.1",
    log_level: LogLevel = "info",
) -> None:
    """Serve until SIGTERM or Ctrl-C, then drain. Waits for a broker that is down."""
    services = [load_service(target) for target in targets]
    options = oslo(oslo_config, oslo_exchange, events=not any(each.methods for each in services))
    options["wait"] = math.inf
    bus = connect(url, **options)
    start_logging(log_level.upper())
    workers = [bus.serve(each, server=server, grace=grace, inbox=inbox) for each in services]
    asyncio.run(run_until_signal(bus, workers, grace, status_server(bus, status_port, status_host)))


def load_service(target: str) -> Service:
    where, _, name = target.rpartition(":")
    if not where or not name or "://" in target:
        raise ConfigError(f"expected MODULE:SERVICE, such as shop.billing:service, not {target!r}")
    folder = Path.cwd()
    if where.endswith(".py") or os.sep in where:
        path = Path(os.path.abspath(os.path.expanduser(where)))
        folder = folder if path.is_relative_to(folder) else path.parent
        where = ".".join(path.relative_to(folder).parts).removesuffix(".py")
    if not where or where.startswith("."):
        raise ConfigError(f"{target!r} does not name a module")
    sys.path.insert(0, str(folder))
    try:
        module = importlib.import_module(where)
    except ModuleNotFoundError as error:
        if not f"{where}.".startswith(f"{error.name}."):
            raise  # a fault inside the module, where the traceback helps
        raise ConfigError(f"no module {where!r} in {folder} or on the Python path") from None
    if not isinstance(service := getattr(module, name, None), Service):
        found = [key for key, value in vars(module).items() if isinstance(value, Service)]
        raise ConfigError(
            f"{where} has no moorline.Service named {name!r}; it has {', '.join(found) or 'none'}"
        )
    return service
