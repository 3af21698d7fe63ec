"""Serving the pages."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from urllib.parse import quote

from aiohttp import web
from aiohttp.typedefs import Handler

from moorline._cli.web import guard
from moorline._cli.web.console import CONSOLE, Console, log
from moorline._cli.web.pages import PAGES
from moorline._cli.web.render import page
from moorline._errors import ConfigError, MoorlineError

_WITHOUT_SLASH = web.normalize_path_middleware(append_slash=False, remove_slash=True)


@asynccontextmanager
async def serving(
    console: Console, token: str, host: str = "127.0.0.1", port: int = 0, names: Sequence[str] = ()
) -> AsyncIterator[str]:
    """Gives the link that signs a browser in. The bus is the caller's to close."""
    check = guard.Guard(token, host, names, console.read_only).check
    app = web.Application(middlewares=[_explain, check, _WITHOUT_SLASH])
    app[CONSOLE] = console
    app.on_response_prepare.append(_add_headers)
    app.router.add_static("/static", Path(__file__).with_name("static"), name="static")
    for each in PAGES:
        each.install(app)
    # An access log would have the token.
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except (OSError, UnicodeError) as error:
            raise ConfigError(f"cannot serve the console on {host}:{port}: {error}") from None
        console.open()
        name = "localhost" if guard.is_every_address(host) else f"[{host}]" if ":" in host else host
        yield f"http://{name}:{runner.addresses[0][1]}/?token={quote(token, safe='')}"
    finally:
        await runner.cleanup()
        await console.stop()


@web.middleware
async def _explain(request: web.Request, handler: Handler) -> web.StreamResponse:
    """A page raises one of aiohttp's errors with a ``text``, or lets one of moorline's pass."""
    try:
        return await handler(request)
    except web.HTTPError as error:
        status, title, text = error.status, error.reason, error.text or ""
        if text.startswith(f"{status}: "):  # aiohttp's own, which repeats the title
            text = "The console has no such page."
    except MoorlineError as error:
        status, title, text = 503, "That did not work", str(error)
        if request.method == "POST":
            log.warning("%s: %s failed: %r", request.remote, request.rel_url, text)
    # Whoever is refused learns nothing of the broker.
    template = "refused.html" if status in (403, 421) else "error.html"
    return page(request, template, status, title=title, text=text)


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(guard.HEADERS)
    is_static = request.match_info.route.name == "static"
    response.headers["Cache-Control"] = "no-cache" if is_static else "no-store"
    response.headers["Server"] = "moorline"
