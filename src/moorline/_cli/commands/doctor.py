"""``moorline doctor``."""

import asyncio
from typing import Annotated

import typer

from moorline._app.connect import connect
from moorline._cli.common import AsJson, OsloConfig, Url, oslo_without_exchange, start_logging
from moorline._cli.doctor import examine
from moorline._cli.output import print_json, printable
from moorline._core.url import is_management_url
from moorline._errors import ConfigError


def doctor(
    url: Url = None,
    management: Annotated[
        list[str] | None,
        typer.Option(
            metavar="URL", help="RabbitMQ's management API, such as http://node1:15672. Repeatable."
        ),
    ] = None,
    oslo_config: OsloConfig = None,
    as_json: AsJson = False,
) -> None:
    """Check a broker, changing nothing. Exits with 1 if there is a problem."""
    urls = [each.strip() for each in management or ()]
    if not all(map(is_management_url, urls)):
        raise ConfigError(
            "--management takes a URL that starts with http:// or https://, such as "
            "http://node1:15672, without credentials: those of the broker's URL are used"
        )
    start_logging("CRITICAL")
    found = asyncio.run(examine(connect(url, **oslo_without_exchange(oslo_config))._settings, urls))
    if as_json:
        print_json(found, compact=True)
    else:
        for each in found:
            print(f"{each.level:8} {printable(each.text)}")
            if each.cure:
                print(f"{'':8} → {printable(each.cure)}")
        if not urls:
            print("Give --management to have alarms, queues and connections checked too.")
    raise typer.Exit(int(any(each.level == "problem" for each in found)))
