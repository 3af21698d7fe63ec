"""``moorline doctor``."""

import asyncio

import typer

from moorline._app.connect import connect
from moorline._cli.common import (
    AsJson,
    Management,
    OsloConfig,
    Url,
    management_of,
    oslo_without_exchange,
    start_logging,
)
from moorline._cli.doctor import examine
from moorline._cli.doctor.findings import print_findings


def doctor(
    url: Url = None,
    management: Management = None,
    oslo_config: OsloConfig = None,
    as_json: AsJson = False,
) -> None:
    """Check a broker, changing nothing. Exits with 1 if there is a problem."""
    start_logging("CRITICAL")
    settings = connect(url, **oslo_without_exchange(oslo_config))._settings
    print_findings(
        found := asyncio.run(examine(settings, management_of(management, settings))), as_json
    )
    raise typer.Exit(int(any(each.level == "problem" for each in found)))
