"""Whether work is moving, what is stuck, and why."""

from aiohttp import web

from moorline._cli.web.render import page


def install(app: web.Application) -> None:
    app.router.add_get("/", _overview)
    app.router.add_get("/status", _status)


async def _overview(request: web.Request) -> web.Response:
    return page(request, "overview.html")


async def _status(request: web.Request) -> web.Response:
    return page(request, "status.html")
