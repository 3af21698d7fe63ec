"""Each outbox's backlog and relay, and sending its parked events again."""

import asyncio
from functools import partial
from typing import TYPE_CHECKING

from aiohttp import web

from moorline._cli.web import problems
from moorline._cli.web.console import CONSOLE, PERIOD, console_of, log_change
from moorline._cli.web.render import count, page, url
from moorline._cli.web.sampler import Sampler
from moorline._threads.detached import Detached

if TYPE_CHECKING:
    from moorline.outbox import Outbox, Parked

_SHOWN = 100

_HELD: web.AppKey[dict[str, Sampler[tuple[list["Parked"], list["Parked"]]]]] = web.AppKey("held")


def install(app: web.Application) -> None:
    app[_HELD] = {
        str(each._database): Sampler(partial(_read, each, Detached()), PERIOD, lazy=True)
        for each in app[CONSOLE].subjects.outboxes
    }
    for sampler in app[_HELD].values():
        app[CONSOLE].start("sampler", sampler.run())
    app.router.add_get("/outboxes", _outboxes)
    app.router.add_get("/outboxes/retry", _confirm)
    app.router.add_post("/outboxes/retry", _retry)


async def _outboxes(request: web.Request) -> web.Response:
    for sampler in request.app[_HELD].values():
        sampler.want()
    return page(
        request,
        "outboxes.html",
        held=request.app[_HELD],
        problems_of=problems.of_outbox,
    )


async def _confirm(request: web.Request) -> web.Response:
    name, outbox, rows = _chosen(request)
    return page(request, "outbox_retry.html", name=name, number=await _count(outbox, rows))


async def _count(outbox: "Outbox", rows: set[int] | None) -> int:
    return (await asyncio.to_thread(outbox.status)).parked if rows is None else len(rows)


async def _retry(request: web.Request) -> web.Response:
    name, outbox, rows = _chosen(request)
    if (await request.post()).get("seen") != str(await _count(outbox, rows)):
        raise web.HTTPSeeOther(request.rel_url.update_query(recounted="1"))
    which = "all parked rows" if rows is None else f"the rows {sorted(rows)}"
    log_change(request, f"queueing {which} of the outbox {name} again")
    done = await asyncio.to_thread(outbox.retry, rows)
    log_change(request, f"queued {count(len(done), 'row')} of the outbox {name} again")
    request.app[_HELD][name].want()
    samplers = console_of(request).outboxes[name], request.app[_HELD][name]
    await asyncio.gather(*(each.refresh() for each in samplers))
    raise web.HTTPSeeOther(url("/outboxes", done=len(done)))


def _chosen(request: web.Request) -> tuple[str, "Outbox", set[int] | None]:
    """With None for all of its parked rows."""
    outboxes = {str(each._database): each for each in console_of(request).subjects.outboxes}
    if (name := request.query.get("outbox", "")) not in outboxes:
        raise web.HTTPNotFound(text="The console has no such outbox.")
    if "all" in request.query:
        return name, outboxes[name], None
    rows = request.query.getall("row", [])
    if not rows or not all(each.isdecimal() and len(each) < 19 for each in rows):
        raise web.HTTPBadRequest(text="Go back, and tick the events that are to be sent again.")
    return name, outboxes[name], set(map(int, rows))


async def _read(outbox: "Outbox", detached: Detached) -> tuple[list["Parked"], list["Parked"]]:
    """The parked, and those that wait for a subscriber."""
    return await detached.call(lambda: (outbox.parked(_SHOWN), outbox.parked(_SHOWN, waiting=True)))
