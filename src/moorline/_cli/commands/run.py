"""``moorline run``."""

import asyncio
import importlib
import math
import os
import sys
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from moorline._app.connect import connect
from moorline._app.worker import DEFAULT_GRACE
from moorline._cli import logs
from moorline._cli.command_line import CommandLine
from moorline._cli.common import (
    LogFormat,
    LogLevel,
    OsloConfig,
    OsloExchange,
    StatusHost,
    StatusPort,
    Url,
    oslo,
)
from moorline._cli.lifetime import run_until_signal, status_server
from moorline._cli.processes import VARIABLE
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
    processes: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Run N worker processes, and replace any that dies."),
    ] = None,
    reload: Annotated[
        bool, typer.Option("--reload", help="Restart when a Python file changes. For development.")
    ] = False,
    status_port: StatusPort = None,
    status_host: StatusHost = "127.0.0.1",
    log_level: LogLevel = "info",
    log_format: LogFormat = "text",
) -> None:
    """Serve until SIGTERM or Ctrl-C, then drain. Waits for a broker that is down."""
    parent = None
    if VARIABLE in os.environ:
        from moorline._cli.processes.parent import Parent

        parent = Parent()
        parent.follow(grace)
    command = CommandLine.of_this_process()
    start_logging = partial(logs.start, log_level.upper(), log_format, with_pid=bool(processes))
    if parent is None and (processes or reload):
        start_logging()
        watched = {Path.cwd(), *(_locate(each)[0] for each in targets)} if reload else set()
        code = _supervise(command, processes or 1, grace, watched, status_port, status_host)
        raise typer.Exit(code)
    if log_format == "json":
        start_logging()  # for what the import logs, and again after it for the handlers it adds
    services = [load_service(target) for target in targets]
    options = oslo(oslo_config, oslo_exchange, events=not any(each.methods for each in services))
    options["wait"] = math.inf
    bus = connect(url, **options)
    start_logging()
    workers = [bus.serve(each, server=server, grace=grace, inbox=inbox) for each in services]
    serve = partial(run_until_signal, bus, workers, grace)
    if parent is None:
        asyncio.run(serve(status_server(bus, status_port, status_host), replace=command.execute))
    else:
        status = parent.reporting(bus, with_status=status_port is not None)
        asyncio.run(serve(status, replace=lambda: os._exit(1), tell_supervisor=parent.tell_serving))


def _supervise(
    command: CommandLine, count: int, grace: float, watched: set[Path], port: int | None, host: str
) -> int:
    from moorline._cli.processes.supervisor import Supervisor

    supervisor, changes = Supervisor(command, count, grace), None
    status: AbstractAsyncContextManager[object] = nullcontext()
    if port is not None:  # this needs an extra, as does the next
        from moorline.telemetry._group_report import GroupReport
        from moorline.telemetry._server import ReportServer

        status = ReportServer(GroupReport(supervisor.children), port, host)
    if watched:
        from moorline._cli.processes import reload

        changes = reload.changes(watched)
    return asyncio.run(supervisor.run(status, changes))


def _locate(target: str) -> tuple[Path, str, str]:
    """The folder to import from, the module, and the service's name in it."""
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
    return folder, where, name


def load_service(target: str) -> Service:
    folder, where, name = _locate(target)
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
