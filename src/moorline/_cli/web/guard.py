"""Who may look, and who may change anything. Each request passes here before any page."""

import hashlib
import hmac
import ipaddress
from collections.abc import Iterable
from contextlib import suppress
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler

from moorline._errors import ConfigError

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",  # with no-referrer, a form's Origin would be null
    "X-Content-Type-Options": "nosniff",
}

_LOOPBACK = "localhost", "127.0.0.1", "::1"


class Guard:
    def __init__(self, token: str, address: str, names: Iterable[str], read_only: bool) -> None:
        self._digest = _digest(token)
        self._names = {*_LOOPBACK, address.lower(), *map(_host_of, names)}
        self._on_every_address = is_every_address(address)
        self._read_only = read_only
        # A host's ports share their cookies, and two consoles must not replace each other's.
        self._cookie = f"moorline-{_digest(self._digest)[:8]}"

    @web.middleware
    async def check(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if not self._is_ours(request.headers.get("Host", "")):
            raise web.HTTPMisdirectedRequest(
                text="The console does not answer to this host name. If the name is yours, start "
                "the console with --allow-host NAME."
            )
        looks = request.method in ("GET", "HEAD")
        if looks and request.match_info.route.name == "static":  # the refusal's own style
            return await handler(request)
        if looks and self._is_valid(_digest(request.query.get("token", ""))):
            return self._sign_in(request)
        if not self._is_valid(request.cookies.get(self._cookie, "")):
            raise web.HTTPForbidden(
                text="Open the link that moorline console printed when it started. It has a "
                "token, which is new at each start."
            )
        if not looks and not _is_from_our_page(request):
            raise web.HTTPForbidden(text="A change must come from one of the console's own pages.")
        if not looks and self._read_only:
            raise web.HTTPForbidden(text="This console was started with --read-only.")
        return await handler(request)

    def _is_ours(self, host: str) -> bool:
        """Another site can point its own name at us, but an address is nobody's name.

        Any port will do, since a tunnel changes it.
        """
        with suppress(ValueError):
            name = urlsplit(f"//{host}").hostname or "?"
            return name in self._names or (
                self._on_every_address and bool(ipaddress.ip_address(name))
            )
        return False

    def _is_valid(self, digest: str) -> bool:
        return digest.isascii() and hmac.compare_digest(digest, self._digest)

    def _sign_in(self, request: web.Request) -> web.Response:
        """The token leaves the address bar, so that a view's address can be shared."""
        rest = request.rel_url.without_query_params("token")
        response = web.Response(status=303, headers={"Location": "/" + str(rest).lstrip("/")})
        secure = request.headers.get("X-Forwarded-Proto") == "https"
        response.set_cookie(
            self._cookie, self._digest, httponly=True, samesite="Lax", secure=secure
        )
        return response


def is_every_address(address: str) -> bool:
    return address in ("", "0.0.0.0", "::")


def _host_of(name: str) -> str:
    """As it may be typed: with a port, or as a whole URL."""
    with suppress(ValueError):
        return str(ipaddress.ip_address(name))
    with suppress(ValueError):
        if host := urlsplit(name if "//" in name else f"//{name}").hostname:
            return host
    raise ConfigError(f"--allow-host takes a host name, not {name!r}")


def _is_from_our_page(request: web.Request) -> bool:
    """Browsers send both headers with each change, and no page can set either."""
    origin = request.headers.get("Origin", "").lower()
    return (
        origin in (f"{scheme}://{request.host.lower()}" for scheme in ("http", "https"))
        and request.headers.get("Sec-Fetch-Site", "same-origin") == "same-origin"
    )


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()
