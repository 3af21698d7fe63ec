"""Each link's state and backlog. Its parked messages are dead letters, and have those pages."""

from aiohttp import web

from moorline._cli.web import problems
from moorline._cli.web.render import page


def install(app: web.Application) -> None:
    app.router.add_get("/links", _links)


async def _links(request: web.Request) -> web.Response:
    return page(request, "links.html", problems_of=problems.of_link)
