"""Dead letters: their groups, a page of them, one of them, and replaying or purging."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial, wraps
from typing import NamedTuple

from aiohttp import web
from aiohttp.typedefs import Handler

from moorline._cli.web.console import CONSOLE, log_change
from moorline._cli.web.payloads import preview
from moorline._cli.web.render import count, page, url
from moorline._cli.web.scans import Change, Scans, View
from moorline._core import header
from moorline._core.failures import clip
from moorline._core.topics import check_name
from moorline._errors import ConfigError
from moorline._handling.dead_letters.letter import opened, read
from moorline._handling.dead_letters.operations import Action
from moorline._handling.dead_letters.scan import Scan
from moorline._handling.dead_letters.selection import Filter, parse_time
from moorline._transport.interface import Message

_SCANS = web.AppKey("scans", Scans)
_PAGE = 50
_FILTERS = "group", "handler", "search", "since", "until"
_NAMED_GROUPS = 5  # in a confirmation


def install(app: web.Application) -> None:
    app[_SCANS] = Scans(app[CONSOLE])
    app.router.add_get("/dead", _index)
    app.router.add_get("/dead/letters", _letters)
    app.router.add_get("/dead/letter", _letter)
    app.router.add_get("/dead/body", _body)
    app.router.add_get("/dead/confirm", _confirm)
    app.router.add_post("/dead/confirm", _start_change)
    app.router.add_get("/dead/change", _change)


@dataclass(frozen=True, slots=True)
class _Query:
    """What an address asks of a service's scan."""

    request: web.Request
    view: View
    scan: Scan
    filter: Filter
    waiting: int | None  # in the queue now, if that is known

    @property
    def given(self) -> dict[str, str]:
        """The filters as they were typed, for the addresses of related views."""
        query = self.request.query
        return {name: query[name] for name in _FILTERS if query.get(name, "").strip()}

    def page(self, template: str, status: int = 200, **values: object) -> web.Response:
        values |= {"service": self.view.service, "view": self.view, "given": self.given}
        values["waiting"] = self.waiting
        return page(self.request, f"dead/{template}.html", status, **values)


class _Paging(NamedTuple):
    number: int
    pages: int

    @property
    def offset(self) -> int:
        return (self.number - 1) * _PAGE


def _scanned(show: Callable[[_Query], Awaitable[web.Response]], is_list: bool = False) -> Handler:
    """Until the service has a scan, its address shows the progress of one.

    A list may ask for a new one. A letter or a confirmation keeps to that which it was chosen from.
    """

    @wraps(show)
    async def handler(request: web.Request) -> web.Response:
        scans, service = request.app[_SCANS], _service(request)
        if "again" in request.query:
            scans.discard(service, request.query["again"])
            raise web.HTTPSeeOther(request.rel_url.without_query_params("again"))
        filter = _filter(request, datetime.now(UTC))  # a mistake in it should cost no reading
        waiting = await scans.waiting(service) if is_list else None
        scans.discard_if_outdated(service, waiting)
        view = await scans.view(service)
        if view.scan is None or view.busy_with:
            if request.method == "POST":
                raise _confirm_again(request)
            return page(request, "dead/scanning.html", service=service, view=view)
        # An age counts from the scan, so that a filter means the same letters each time.
        if filter.since or filter.until:
            filter = _filter(request, view.scan.time)
        return await show(_Query(request, view, view.scan, filter, waiting))

    return handler


async def _index(request: web.Request) -> web.StreamResponse:
    return await _groups(request) if "service" in request.query else _services(request)


def _services(request: web.Request) -> web.Response:
    console = request.app[CONSOLE]
    counts = {name: console.dead_count(name) for name in console.services}
    rows = sorted(counts.items(), key=lambda row: (row[1] == 0, -(row[1] or 0)))
    return page(request, "dead/services.html", rows=rows)


@partial(_scanned, is_list=True)
async def _groups(query: _Query) -> web.Response:
    letters, groups = await asyncio.to_thread(query.scan.count, query.filter)
    paging = _paging(query.request, groups)
    rows = await asyncio.to_thread(query.scan.groups, query.filter, _PAGE, paging.offset)
    return query.page("groups", rows=rows, letters=letters, groups=groups, paging=paging)


@partial(_scanned, is_list=True)
async def _letters(query: _Query) -> web.Response:
    scan, filter = query.scan, query.filter
    letters, _ = await asyncio.to_thread(scan.count, filter)
    paging = _paging(query.request, letters)
    rows = await asyncio.to_thread(scan.summaries, filter, _PAGE, paging.offset)
    group = None
    if filter.group and (found := await asyncio.to_thread(scan.groups, Filter(group=filter.group))):
        [group] = found
    return query.page("letters", rows=rows, letters=letters, paging=paging, group=group)


@_scanned
async def _letter(query: _Query) -> web.Response:
    if (message := await _message(query)) is None:
        return query.page("missing", 404)
    letter = read(message, query.view.service)
    properties = {
        "Key": header.key(message.headers),
        "Content type": message.content_type,
        "Content encoding": message.content_encoding,
        "Correlation id": message.correlation_id,
    }
    body = opened(message)
    return query.page(
        "letter",
        letter=letter,
        properties={name: value for name, value in properties.items() if value},
        headers=[(name, clip(str(value))) for name, value in letter.headers.items()],
        payload=preview(body),
        is_opened=body != message.body,
    )


@_scanned
async def _body(query: _Query) -> web.Response:
    """Never of the type that its sender gave it, which a browser might run."""
    if (message := await _message(query)) is None:
        return query.page("missing", 404)
    headers = {"Content-Disposition": 'attachment; filename="dead-letter.bin"'}
    return web.Response(body=message.body, content_type="application/octet-stream", headers=headers)


@_scanned
async def _confirm(query: _Query) -> web.Response:
    action, seen = _action(query.request), query.view.id
    if query.request.app[CONSOLE].read_only:
        raise web.HTTPForbidden(text="This console was started with --read-only.")
    selection = await asyncio.to_thread(query.scan.select, query.filter)
    groups = await asyncio.to_thread(query.scan.groups, query.filter, _NAMED_GROUPS)
    return query.page("confirm", action=action, selection=selection, groups=groups, seen=seen)


@_scanned
async def _start_change(query: _Query) -> web.Response:
    request, view, action = query.request, query.view, _action(query.request)
    seen = (await request.post()).get("seen")
    selection = await asyncio.to_thread(query.scan.select, query.filter)
    if seen != view.id or view.busy_with or not selection.keys:
        raise _confirm_again(request)

    def log_end(change: Change) -> None:
        end = f"{change.done:,} done" if change.result else f"failed: {change.error}"
        log_change(request, f"{what}: {end}")

    what = f"{action} of {count(len(selection.keys), 'dead letter')} of {view.service!r}"
    ids = {} if query.filter.ids is None else {"ids": query.filter.ids}
    log_change(request, f"{what}: started, for {query.given | ids or 'all'}")
    change = request.app[_SCANS].start_change(view, action, selection, log_end)
    raise web.HTTPSeeOther(url("/dead/change", id=change.id))


async def _change(request: web.Request) -> web.Response:
    if (change := request.app[_SCANS].changes.get(request.query.get("id", ""))) is None:
        raise web.HTTPNotFound(text="The console no longer has this result. Its log does.")
    await change.wait_briefly()
    return page(request, "dead/change.html", service=change.service, change=change)


async def _message(query: _Query) -> Message | None:
    found = await asyncio.to_thread(query.scan.messages, Filter(query.filter.ids or ()), 1)
    return found[0] if found else None


def _confirm_again(request: web.Request) -> web.HTTPSeeOther:
    return web.HTTPSeeOther(request.rel_url.update_query(recounted="1"))


def _service(request: web.Request) -> str:
    try:
        return check_name("service", request.query.get("service", ""))
    except ConfigError as error:
        raise web.HTTPBadRequest(text=str(error)) from None


def _filter(request: web.Request, now: datetime) -> Filter:
    """A list on which nothing is ticked means no letter, and not every one."""
    query = request.query
    group, handler, search, since, until = (query.get(each) or None for each in _FILTERS)
    ids = query.getall("id", []) if "id" in query or "ticked" in query else None
    try:
        return Filter(
            ids, group, handler, search or "", parse_time(since, now), parse_time(until, now)
        )
    except ConfigError as error:
        raise web.HTTPBadRequest(text=f"That filter is no good: {error}.") from None


def _action(request: web.Request) -> Action:
    match request.query.get("action"):
        case "replay":
            return "replay"
        case "purge":
            return "purge"
    raise web.HTTPBadRequest(text="The action must be replay or purge.")


def _paging(request: web.Request, total: int) -> _Paging:
    """A page that is no longer there, since letters have gone, stands for the last."""
    text, pages = request.query.get("page", ""), max(1, math.ceil(total / _PAGE))
    number = int(text[:9]) if text.isdecimal() else 1
    return _Paging(min(max(1, number), pages), pages)
