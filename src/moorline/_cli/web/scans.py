"""Each service's latest scan of its dead letters, and the changes that are made from it.

Every reading counts as a delivery, so all viewers share one scan for as long as it will do. A
service has one scan or change under way at a time, and its pages show the progress of that.
"""

import asyncio
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TypeVar

from moorline._cli.web.console import Console
from moorline._errors import MoorlineError
from moorline._handling.dead_letters.operations import Action
from moorline._handling.dead_letters.progress import Progress
from moorline._handling.dead_letters.scan import Scan
from moorline._handling.dead_letters.selection import Result, Selection
from moorline._transport.interface import Fault

T = TypeVar("T")

_AT_ONCE = 2  # readings, each of which takes memory for every letter
_KEPT_SCANS, _KEPT_CHANGES = 8, 50
_PATIENCE = 0.4  # a page waits so long for the broker, and then shows what it has
# A scan is replaced after the first if the queue's count differs, and else after the second,
_YOUNG, _OLD = 10.0, 60.0
_IDLE_PER_SCAN = 20  # but not before it is this many times as old as it took
_UNEXPECTED = "The console's log has the cause."


def _new_id() -> str:
    return secrets.token_hex(8)


@dataclass(slots=True)
class Work:
    service: str
    id: str = field(default_factory=_new_id)
    progress: Progress = field(default_factory=Progress)
    error: str | None = None
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    async def wait_briefly(self) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self.ended.wait(), _PATIENCE)


@dataclass(slots=True, kw_only=True)
class Change(Work):
    action: Action
    count: int
    done: int = 0
    result: Result | None = None  # without its keys, which may be many


@dataclass(slots=True, kw_only=True)
class View(Work):
    """Its id is new whenever its letters may be others, so a confirmation can name what it saw."""

    scan: Scan | None = None
    change: Change | None = None  # under way
    scanned_at: float = 0.0
    took: float = 0.0

    @property
    def busy_with(self) -> Work | None:
        return self.change or (None if self.ended.is_set() else self)


class Scans:
    def __init__(self, console: Console) -> None:
        self.changes: dict[str, Change] = {}
        self._console = console
        self._views: dict[str, View] = {}
        self._slots = asyncio.Semaphore(_AT_ONCE)
        self._now = asyncio.get_running_loop().time

    async def view(self, service: str) -> View:
        """Starts a scan if there is none, or if the last one failed a while ago."""
        view = self._views.pop(service, None)
        if view is None or (view.error and self._now() - view.scanned_at > _YOUNG):
            view = View(service)
            self._console.start(f"scan of {service}", self._scan(view))
        self._views[service] = view
        _trim(self._views, _KEPT_SCANS, lambda each: not each.busy_with)
        if work := view.busy_with:
            await work.wait_briefly()
        return view

    def discard(self, service: str, id: str) -> None:
        """Of several who ask for a scan in place of the same one, only the first causes it."""
        if (view := self._views.get(service)) and view.id == id and not view.busy_with:
            del self._views[service]

    async def waiting(self, service: str) -> int | None:
        """How many letters there are now, if the broker says so at once."""
        with suppress(MoorlineError, Fault, TimeoutError):
            async with asyncio.timeout(_PATIENCE):
                async with self._console.dead_letters(service) as dead:
                    return await dead._waiting()
        return None

    def discard_if_outdated(self, service: str, waiting: int | None) -> None:
        """Not while the broker is away, when the last scan is all there is to show."""
        if waiting is None or not (view := self._views.get(service)) or not view.scan:
            return
        lasts = max(_OLD if waiting == view.scan.total else _YOUNG, _IDLE_PER_SCAN * view.took)
        if self._now() - view.scanned_at > lasts or (waiting and not view.scan.total):
            self.discard(service, view.id)

    def start_change(
        self, view: View, action: Action, selection: Selection, then: Callable[[Change], None]
    ) -> Change:
        change = Change(view.service, action=action, count=len(selection.keys))
        view.id, view.change, self.changes[change.id] = _new_id(), change, change
        _trim(self.changes, _KEPT_CHANGES, lambda each: each.ended.is_set())
        task = self._console.start(
            f"{action} for {view.service}", self._change(view, change, selection)
        )
        task.add_done_callback(lambda _: then(change))
        return change

    async def _scan(self, view: View) -> None:
        try:
            async with self._slots, self._console.dead_letters(view.service) as dead:
                started = self._now()
                view.scan = await dead._scan(view.progress)
                view.took = self._now() - started
        except MoorlineError as error:
            view.error = str(error)
        finally:
            view.error = None if view.scan else view.error or _UNEXPECTED
            view.scanned_at = self._now()
            view.ended.set()

    async def _change(self, view: View, change: Change, selection: Selection) -> None:
        assert view.scan is not None
        try:
            async with self._slots, self._console.dead_letters(view.service) as dead:
                result = await dead._apply(change.action, selection, change.progress)
            await asyncio.to_thread(view.scan.forget, result.done)
            change.done, change.result = len(result.done), replace(result, done=[])
        except MoorlineError as error:
            change.error = str(error)
        except asyncio.CancelledError:
            change.error = "The console was stopped."
            raise
        finally:
            change.error = None if change.result else change.error or _UNEXPECTED
            view.change = None
            if change.result is None or change.result.missing:  # the scan is no longer true
                self.discard(view.service, view.id)
            change.ended.set()
            self._console.sample_soon()


def _trim(items: dict[str, T], size: int, may_go: Callable[[T], bool]) -> None:
    for key in list(items)[:-size]:
        if may_go(items[key]):
            del items[key]
