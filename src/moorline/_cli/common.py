"""Options and exit codes that the commands share."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, TypeVar

import typer

from moorline._cli import logs
from moorline._core.settings import Options, Settings
from moorline._core.url import management_urls
from moorline._errors import (
    ConfigError,
    InvalidMessage,
    MoorlineError,
    NotSent,
    OutcomeUnknown,
    TooLarge,
)

T = TypeVar("T")

Url = Annotated[
    str | None, typer.Option("--url", metavar="URL", help="The broker. [default: $MOORLINE_URL]")
]
OsloConfig = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="FILE", help="Join the oslo.messaging fleet that this file describes. Repeatable."
    ),
]
OsloExchange = Annotated[
    str | None, typer.Option(metavar="NAME", help="Its control_exchange, if the file does not say.")
]
Management = Annotated[
    list[str] | None,
    typer.Option(
        metavar="URL", help="RabbitMQ's management API, such as http://node1:15672. Repeatable."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print compact JSON, for programs.")]
LogLevel = Annotated[
    Literal["debug", "info", "warning", "error"], typer.Option(case_sensitive=False)
]
LogFormat = Annotated[
    Literal["text", "json"],
    typer.Option(case_sensitive=False, help="With json, each line is one object."),
]
StatusPort = Annotated[
    int | None,
    typer.Option(min=0, max=65535, help="Serve /live, /ready, /metrics and /status over HTTP."),
]
StatusHost = Annotated[str, typer.Option(help="The address that --status-port listens on.")]
Timeout = Annotated[float | None, typer.Option(metavar="SECONDS", help="[default: 30]")]


def oslo(files: list[Path] | None, exchange: str | None, *, events: bool = False) -> Options:
    options: Options = {"oslo_config": files or None, "oslo_exchange": exchange}
    if files and events:
        options["oslo_transport"] = "notifications"
    return options


def oslo_without_exchange(files: list[Path] | None) -> Options:
    """For a command that uses none, and so must not ask for one."""
    return oslo(files, "unused" if files else None)


def management_of(given: list[str] | None, settings: Settings) -> list[str]:
    """From the option or else from the broker's URL."""
    text = ",".join(given) if given else settings.tuning.management
    return [] if text is None else management_urls(text)


def exit_code(error: MoorlineError) -> int:
    if isinstance(error, ConfigError | InvalidMessage | TooLarge):
        return 2
    if isinstance(error, NotSent):
        return 3
    return 4 if isinstance(error, OutcomeUnknown) else 1


def start_logging(level: int | str, form: str = "text") -> None:
    logs.start(level, form)


def chosen_or_all(ids: list[T] | None, every: bool) -> list[T] | None:
    if bool(ids) == every:
        raise ConfigError("say which ones, or give --all, but not both")
    return ids or None


def check_found(chosen: list[T] | None, done: Sequence[T], why: str) -> None:
    if missing := set(chosen or ()) - set(done):
        raise MoorlineError(f"{why}: {', '.join(sorted(map(str, missing)))}")
