"""Events as they are published. All who look at one pattern share a watcher."""

import asyncio
import time
from collections import deque
from dataclasses import dataclass

from aiohttp import web

from moorline import _json
from moorline._app.bus import Bus
from moorline._cli.output import as_json_event
from moorline._cli.web.console import CONSOLE, console_of
from moorline._cli.web.render import page
from moorline._core.failures import clip
from moorline._core.ids import new_id
from moorline._core.topics import check_pattern
from moorline._errors import ConfigError, MoorlineError
from moorline._events.watch import Event

_SHOWN = 50
_MOST_PATTERNS = 8
#: A watcher makes the broker store each event once more, so it ends when nobody has looked so long.
UNSEEN = 20.0
_BEFORE_ANOTHER_TRY = 2.0


@dataclass(frozen=True, slots=True)
class Seen:
    """What is kept of an event, which may be large."""

    number: int
    time: float
    name: str
    text: str
    is_readable: bool
    id: str | None
    key: str | None
    headers: str


class Tail:
    def __init__(self) -> None:
        self.id = new_id()
        self.events: deque[Seen] = deque(maxlen=_SHOWN)
        self.count = 0
        self.is_watching = False
        self.trouble: str | None = None
        self._deadline: asyncio.Timeout | None = None

    def keep(self) -> None:
        if self._deadline is not None and not self._deadline.expired():
            self._deadline.reschedule(asyncio.get_running_loop().time() + UNSEEN)

    async def run(self, bus: Bus, pattern: str) -> None:
        try:
            async with asyncio.timeout(UNSEEN) as self._deadline:
                while True:
                    try:
                        await self._watch(bus, pattern)
                    except MoorlineError as error:
                        self.trouble = str(error)
                    self.is_watching = False
                    await asyncio.sleep(_BEFORE_ANOTHER_TRY)
        except TimeoutError:
            self._deadline = None

    async def _watch(self, bus: Bus, pattern: str) -> None:
        async with bus.watch(pattern) as events:
            self.is_watching, self.trouble = True, None
            async for event in events:
                self.count += 1
                self.events.appendleft(_seen(self.count, as_json_event(event)))
                await asyncio.sleep(0)  # a backlog of events must not keep the pages waiting


_TAILS = web.AppKey("tails", dict[str, Tail])


def install(app: web.Application) -> None:
    app[_TAILS] = {}
    app[CONSOLE].bus._event_format.verbatim = True
    app.router.add_get("/tail", _tail)


async def _tail(request: web.Request) -> web.Response:
    console, tails = console_of(request), request.app[_TAILS]
    pattern = request.query.get("pattern", "").strip() or "#"
    try:
        check_pattern(pattern)
    except ConfigError as error:
        return page(request, "tail.html", 400, pattern=pattern, tail=None, mistake=str(error))
    if pattern not in tails:
        if len(tails) >= _MOST_PATTERNS:
            mistake = (
                f"{len(tails)} patterns are being watched. Each ends {UNSEEN:g} s after its page"
            )
            return page(request, "tail.html", 429, pattern=pattern, tail=None, mistake=mistake)
        tails[pattern] = Tail()
        watching = console.start("tail", tails[pattern].run(console.bus, pattern))
        watching.add_done_callback(lambda _: tails.pop(pattern))
    tails[pattern].keep()
    return page(request, "tail.html", pattern=pattern, tail=tails[pattern], mistake=None)


def _seen(number: int, event: Event) -> Seen:
    text = event.error or _json.dumps(event.payload).decode(errors="backslashreplace")
    headers = "\n".join(f"{name}: {value}" for name, value in event.headers.items())
    key = event.key and clip(event.key)
    return Seen(
        number, time.time(), event.name, clip(text), not event.error, event.id, key, clip(headers)
    )
