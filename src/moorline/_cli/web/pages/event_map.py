"""Which service handles which events."""

from aiohttp import web

from moorline._cli.web.console import console_of
from moorline._cli.web.render import page
from moorline._cli.web.snapshot import ServiceState, WorkQueue
from moorline._core.topics import matches


def install(app: web.Application) -> None:
    app.router.add_get("/map", _map)


async def _map(request: web.Request) -> web.Response:
    snapshot, event = console_of(request).broker.value, request.query.get("event", "").strip()
    handlers: dict[str, list[tuple[ServiceState, WorkQueue]]] = {}
    for service in snapshot.services if snapshot else ():
        for queue in service.queues:
            for pattern in queue.patterns:
                if not event or matches(pattern, event):
                    handlers.setdefault(pattern, []).append((service, queue))
    patterns = {each: handlers[each] for each in sorted(handlers)}
    return page(request, "map.html", snapshot=snapshot, event=event, patterns=patterns)
