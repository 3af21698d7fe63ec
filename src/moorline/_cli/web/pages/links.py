"""Each link's state and backlog, and replaying its parked messages."""

from functools import partial

from aiohttp import web

from moorline._cli.web import problems
from moorline._cli.web.console import CONSOLE, PERIOD, console_of, log_change
from moorline._cli.web.render import count, page, url
from moorline._cli.web.sampler import Sampler
from moorline._handling.dead_letters import DeadLetter
from moorline.links import Link, _inspection

_SHOWN = 100

_PARKED = web.AppKey("parked", dict[str, Sampler[list[DeadLetter]]])


def install(app: web.Application) -> None:
    app[_PARKED] = {
        each.name: Sampler(partial(_inspection.parked, each, _SHOWN), 12 * PERIOD, lazy=True)
        for each in app[CONSOLE].subjects.links
    }
    for sampler in app[_PARKED].values():
        app[CONSOLE].start("sampler", sampler.run())
    app.router.add_get("/links", _links)
    app.router.add_get("/links/parked", _parked)
    app.router.add_get("/links/replay", _confirm)
    app.router.add_post("/links/replay", _replay)


async def _links(request: web.Request) -> web.Response:
    return page(request, "links.html", problems_of=problems.of_link)


async def _parked(request: web.Request) -> web.Response:
    link = _chosen(request)
    request.app[_PARKED][link.name].want()
    return page(request, "link_parked.html", link=link, parked=request.app[_PARKED][link.name])


async def _confirm(request: web.Request) -> web.Response:
    link = _chosen(request)
    status = console_of(request).links[link.name].value
    return page(request, "link_replay.html", link=link, number=(status and status.parked) or 0)


async def _replay(request: web.Request) -> web.Response:
    link = _chosen(request)
    log_change(request, f"replaying the parked messages of the link {link.name}")
    done = await _inspection.replay(link)
    log_change(request, f"replayed {count(done, 'parked message')} of the link {link.name}")
    request.app[_PARKED][link.name].hurry()
    await console_of(request).links[link.name].refresh()
    raise web.HTTPSeeOther(url("/links", done=done))


def _chosen(request: web.Request) -> Link:
    for link in console_of(request).subjects.links:
        if link.name == request.query.get("link"):
            return link
    raise web.HTTPNotFound(text="The console has no such link.")
