"""What waits for its time: schedules, retries and delays."""

from aiohttp import web

from moorline._cli.web.console import CONSOLE, PERIOD, Console, console_of
from moorline._cli.web.render import page
from moorline._cli.web.sampler import Sampler
from moorline._cli.web.snapshot import total
from moorline._schedules.status import read_record
from moorline._schedules.wire import Record

Records = dict[tuple[str, str], Record]  # by service and schedule

_RECORDS = web.AppKey("records", Sampler[Records])


def install(app: web.Application) -> None:
    console = app[CONSOLE]
    records: Sampler[Records] = Sampler(lambda: _read(console, records.value or {}), PERIOD, True)
    app[_RECORDS] = records
    console.start("sampler", records.run())
    app.router.add_get("/timers", _timers)


async def _timers(request: web.Request) -> web.Response:
    snapshot, records = console_of(request).broker.value, request.app[_RECORDS]
    if snapshot:
        records.want()
    services, levels = (snapshot.services, snapshot.delays) if snapshot else ((), ())
    occupied = [each.arguments.get("x-message-ttl", 0) / 1000 for each in levels if each.total]
    return page(
        request,
        "timers.html",
        snapshot=snapshot,
        records=records,
        schedules=[(each, name) for each in services for name in sorted(each.schedules)],
        retries=[(each, queue) for each in services for queue in each.queues if queue.retrying],
        delayed=total(each.total for each in levels),
        longest=2 * max(occupied, default=0),  # a level, and all the shorter ones after it
    )


async def _read(console: Console, known: Records) -> Records:
    """Each reading counts as a delivery, so a record that nobody replaces is read only once."""
    connection = await console.session.consuming.wait_connected(0)
    found = {}
    for service in console.broker.value.services if console.broker.value else ():
        for name, claims in service.schedules.items():
            record = known.get((service.name, name))
            if record is None or claims.consumers != 0:
                record = await read_record(connection, service.name, name) or record
            if record is not None:
                found[service.name, name] = record
    return found
