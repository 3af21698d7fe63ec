"""Templates, which escape all that they are given, and the words for numbers and times."""

import re
import time
from datetime import UTC, datetime
from urllib.parse import quote, urlencode

import jinja2
from aiohttp import web

from moorline._cli.output import printable
from moorline._cli.web.console import console_of

UNKNOWN = "\N{EN DASH}"

_PASSWORD = re.compile(r"(://[^\s/:]{0,256}:)[^\s/]{1,256}@")
_UNITS = (86400, "d"), (3600, "h"), (60, "min")


def page(request: web.Request, template: str, status: int = 200, **values: object) -> web.Response:
    """The template also gets ``console`` and ``request``."""
    text = _templates.get_template(template).render(
        {"console": console_of(request), "request": request, "code": status} | values
    )
    body = text.encode(errors="backslashreplace")  # a sender's text may have a lone surrogate
    return web.Response(body=body, status=status, content_type="text/html", charset="utf-8")


def url(path: str, **query: object) -> str:
    """Names belong in the query: a browser would take one such as ``..`` for part of the path."""
    given = {key: value for key, value in query.items() if value not in (None, "")}
    text = urlencode(given, doseq=True, quote_via=quote, errors="backslashreplace")
    return f"{path}?{text}" if text else path


def number(value: float | None) -> str:
    return UNKNOWN if value is None else f"{value:,.0f}"


def count(value: int, noun: str, plural: str = "") -> str:
    return f"{value:,} {noun if value == 1 else plural or noun + 's'}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    size, unit = next((each for each in _UNITS if seconds >= 2 * each[0]), (1, "s"))
    return f"{seconds / size:,.0f}\N{NO-BREAK SPACE}{unit}"


def ago(when: datetime | float | None) -> str:
    if when is None:
        return UNKNOWN
    past = time.time() - (when.timestamp() if isinstance(when, datetime) else when)
    if abs(past) < 1:
        return "just now"
    return f"{duration(past)} ago" if past > 0 else f"in {duration(-past)}"


def moment(when: datetime | float | None) -> str:
    if when is None:
        return UNKNOWN
    at = when.astimezone(UTC) if isinstance(when, datetime) else datetime.fromtimestamp(when, UTC)
    return f"{at:%Y-%m-%d %H:%M:%S} UTC"


def visible(text: object) -> str:
    """Control characters, such as those that reverse the text, are shown as escapes.

    An error or a payload may have a URL, whose password is left out.
    """
    return printable(_PASSWORD.sub(r"\1***@", str(text)), keep="\n\t")


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.globals["url"] = url
_templates.filters |= {each.__name__: each for each in (number, duration, ago, moment, visible)}
_templates.filters["counted"] = count
