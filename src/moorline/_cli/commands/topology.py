"""``moorline topology``."""

import asyncio
from collections.abc import Sequence
from typing import Annotated

import typer

from moorline._app import needs
from moorline._app.bus import Bus
from moorline._app.connect import connect
from moorline._broker import declaring
from moorline._broker.management import Api, Inventory
from moorline._cli.commands.run import load_service
from moorline._cli.common import AsJson, Management, Url, management_of, start_logging
from moorline._cli.doctor.findings import print_findings
from moorline._cli.output import print_json, printable
from moorline._cli.topology import export as exporting
from moorline._cli.topology import plan as planning
from moorline._cli.topology import prune as pruning
from moorline._core.settings import Tuning
from moorline._core.topics import check_name
from moorline._core.waiting import OPERATION_TIMEOUT
from moorline._errors import ConfigError, NotSent
from moorline._events.format import EventFormat
from moorline._handling.service import Service
from moorline._rpc.format import RpcFormat
from moorline._transport.interface import Fault, Forbidden, Topology

app = typer.Typer(help="What a service needs on the broker.", no_args_is_help=True)

Target = Annotated[str, typer.Argument(metavar="MODULE:SERVICE")]
Servers = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="A name that a worker is served under. Repeatable."),
]
Publishes = Annotated[bool, typer.Option("--publishes", help="It publishes events.")]
Delays = Annotated[
    bool,
    typer.Option(
        "--delays", help="It sends with a delay, is sent delayed casts, or raises RetryLater."
    ),
]


@app.command()
def plan(
    target: Target,
    url: Url = None,
    management: Management = None,
    server: Servers = None,
    publishes: Publishes = False,
    delays: Delays = False,
    as_json: AsJson = False,
) -> None:
    """Compare that with what is there, changing nothing. Exits with 1 if there is a problem."""
    service, wanted = _load(target, server, publishes, delays)
    found = asyncio.run(_inventory(bus := _connect(url), management))
    findings = list(planning.findings(service.name, wanted, found, bus._settings.tuning.declare))
    print_findings(findings, as_json, True)
    raise typer.Exit(int(any(each.level == "problem" for each in findings)))


@app.command()
def export(
    target: Target,
    user: Annotated[
        str | None, typer.Option(metavar="NAME", help="Its login. [default: the service's name]")
    ] = None,
    vhost: Annotated[str, typer.Option(metavar="NAME")] = "/",
    server: Servers = None,
    publishes: Publishes = False,
    delays: Delays = False,
    calls: Annotated[
        list[str] | None,
        typer.Option(metavar="SERVICE", help="It calls, casts or broadcasts there. Repeatable."),
    ] = None,
    sends_to: Annotated[
        list[str] | None, typer.Option(metavar="EXCHANGE", help="It sends there. Repeatable.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Print RabbitMQ's definitions of it, with the narrowest permissions for declare=False."""
    service, wanted = _load(target, server, publishes, delays, sends_to or ())
    called = [check_name("service", each) for each in calls or ()]
    granted = exporting.permissions(
        service, wanted, exporting.Sending(publishes, called, sends_to or ())
    )
    permissions = [{"user": user or service.name, "vhost": vhost, **granted}]
    print_json(exporting.definitions(wanted, vhost) | {"permissions": permissions}, compact=as_json)


@app.command()
def apply(
    target: Target,
    url: Url = None,
    server: Servers = None,
    publishes: Publishes = False,
    delays: Delays = False,
) -> None:
    """Declare what is missing, with a login that may. It changes and deletes nothing."""
    _, wanted = _load(target, server, publishes, delays)
    queues = [each for each in wanted.queues if not each.passive]
    steps = [
        Topology(wanted.exchanges),
        *(Topology(queues=(each,)) for each in queues),
        *(Topology(bindings=(each,)) for each in wanted.bindings),
    ]

    async def declare(bus: Bus) -> None:
        async with bus, bus._link()[0].borrow() as connection:
            for step in steps:
                async with asyncio.timeout(OPERATION_TIMEOUT):
                    await declaring.declare(connection, step, shared=True)

    asyncio.run(declare(_connect(url)))
    counts = len(wanted.exchanges), len(queues), len(wanted.bindings)
    print("{} exchanges, {} queues and {} bindings are in place".format(*counts))


@app.command()
def prune(
    target: Target,
    url: Url = None,
    management: Management = None,
    yes: Annotated[bool, typer.Option("--yes", help="Delete them.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Even queues that hold messages.")] = False,
    as_json: AsJson = False,
) -> None:
    """List the queues and bindings that it no longer uses. Exits with 1 if one has to be kept."""
    if force and not yes:
        raise ConfigError("--force needs --yes")
    service, wanted = _load(target, None, False, True)

    async def work(bus: Bus) -> dict[str, str | None]:
        found = await _inventory(bus, management)
        stale = planning.leftovers(service.name, wanted, found)
        if not yes:
            queues = {f"queue {q.name}": f"{q.messages or 0} messages" for q in stale.queues}
            return {**queues, **dict.fromkeys(map(planning.label, stale.bindings))}
        async with bus, bus._link()[0].borrow() as connection:
            return await pruning.prune(connection, stale, found, force)

    outcomes = asyncio.run(work(_connect(url)))
    rows = [
        {"name": name, "action": "listed" if not yes else "kept" if why else "deleted", "note": why}
        for name, why in outcomes.items()
    ]
    if as_json:
        print_json(rows, compact=True)
    else:
        for row in rows:
            note = f": {row['note']}" if row["note"] else ""
            print(printable(f"{row['action']:8} {row['name']}{note}"))
        if not (rows and yes):
            print("Give --yes to delete them." if rows else "There is nothing to prune.")
    raise typer.Exit(int(yes and any(outcomes.values())))


def _load(
    target: str,
    servers: list[str] | None,
    publishes: bool,
    delays: bool,
    sends_to: Sequence[str] = (),
) -> tuple[Service, Topology]:
    service, names = load_service(target), [check_name("server", each) for each in servers or ()]
    own = needs.topology_of(service, names, RpcFormat(Tuning()), EventFormat(), delays)
    return service, needs.merged((own, exporting.Sending(publishes, (), sends_to, delays).topology))


def _connect(url: str | None) -> Bus:
    start_logging("CRITICAL")
    return connect(url, resubscribe_wait=0)


async def _inventory(bus: Bus, management: list[str] | None) -> Inventory:
    settings = bus._settings
    if not (urls := management_of(management, settings)):
        raise ConfigError("give --management, such as http://node1:15672: AMQP cannot list queues")
    api = Api(urls, await settings.endpoint(settings.url.hosts[0], "topology"))
    try:
        return await asyncio.to_thread(api.inventory)
    except Fault as fault:
        raise (ConfigError if isinstance(fault, Forbidden) else NotSent)(
            f"cannot read the management API: {fault}. Check the port, and that the user has the "
            "monitoring tag"
        ) from None
