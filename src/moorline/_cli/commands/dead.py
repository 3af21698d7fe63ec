"""``moorline dead``."""

import asyncio
import base64
import sys
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from moorline import blocking
from moorline._app.connect import connect
from moorline._cli.common import (
    AsJson,
    OsloConfig,
    Url,
    check_found,
    chosen_or_all,
    oslo_without_exchange,
)
from moorline._cli.output import (
    complain,
    print_fields,
    print_json,
    print_table,
    printable,
    report,
    showing,
)
from moorline._errors import ConfigError, MoorlineError
from moorline._handling.dead_letters import DeadLetter, DeadLetters
from moorline._handling.dead_letters.operations import Action
from moorline._handling.dead_letters.progress import Progress
from moorline._handling.dead_letters.selection import Filter, Result, Selection, parse_time

T = TypeVar("T")

app = typer.Typer(help="Read, replay and purge a service's dead letters.", no_args_is_help=True)

Ids = Annotated[list[str] | None, typer.Argument(metavar="[ID]...", help="From `dead list`.")]
Everything = Annotated[bool, typer.Option("--all", help="Every dead letter of the service.")]
InGroup = Annotated[str | None, typer.Option(metavar="ID", help="Only this one of `dead groups`.")]
Handler = Annotated[
    str | None, typer.Option(metavar="NAME", help="Only those of this subscription or method.")
]
Search = Annotated[
    str | None,
    typer.Option(metavar="WORDS", help="Only those with all of these somewhere, in any case."),
]
Since = Annotated[
    str | None,
    typer.Option(metavar="TIME", help="Only from then: 2h for an age, or 2030-01-31T09:00 in UTC."),
]
Until = Annotated[str | None, typer.Option(metavar="TIME", help="Only from before then.")]
Limit = Annotated[int, typer.Option(min=1, max=2**31, clamp=True, help="Show at most so many.")]
Yes = Annotated[bool, typer.Option("--yes", help="Do not ask, even in a terminal.")]


@dataclass(frozen=True, slots=True)
class _Target:
    service: str
    url: str | None
    oslo_config: list[Path] | None

    def run(self, work: Callable[[DeadLetters, Progress], Awaitable[T]]) -> T:
        async def run() -> T:
            async with connect(self.url, **oslo_without_exchange(self.oslo_config)) as bus:
                return await work(bus.dead_letters(self.service), progress)

        with showing(progress := Progress()):
            return asyncio.run(run())


@app.command()
def groups(
    service: str,
    handler: Handler = None,
    search: Search = None,
    since: Since = None,
    until: Until = None,
    url: Url = None,
    oslo_config: OsloConfig = None,
    limit: Limit = 100,
    as_json: AsJson = False,
) -> None:
    """Count dead letters by handler and error, the largest group first."""
    filter = _filter(None, handler, search, since, until)
    scan = _Target(service, url, oslo_config).run(DeadLetters._scan)
    found = scan.groups(filter, limit)
    if as_json:
        print_json([group._asdict() for group in found], compact=True)
    elif found:
        brief = (each._replace(error=each.error[:100]) for each in found)
        print_table(brief, "id letters may_have_run first last handler error", id="group")
    else:
        _say_none(filter)
    _say_more(scan.count(filter)[1] - limit)


@app.command("list")
def list_(
    service: str,
    group: InGroup = None,
    handler: Handler = None,
    search: Search = None,
    since: Since = None,
    until: Until = None,
    url: Url = None,
    oslo_config: OsloConfig = None,
    limit: Limit = 100,
    as_json: AsJson = False,
) -> None:
    """List dead letters, the oldest first."""
    filter = _filter(group, handler, search, since, until)

    async def find(dead: DeadLetters, progress: Progress) -> tuple[int, list[DeadLetter]]:
        if filter == Filter():
            return await dead._oldest(limit, progress)
        scan = await dead._scan(progress)
        return scan.count(filter)[0], scan.letters(filter, limit)

    total, letters = _Target(service, url, oslo_config).run(find)
    if as_json:
        print_json([_plain(letter) for letter in letters], compact=True)
    elif letters:
        brief = (replace(each, error=each.error[:100]) for each in letters)
        print_table(brief, "id message_id time name queue attempts error")
    else:
        _say_none(filter)
    _say_more(total - limit)


@app.command()
def show(
    service: str, id: str, url: Url = None, oslo_config: OsloConfig = None, as_json: AsJson = False
) -> None:
    """Show one dead letter with its body, headers and traceback."""
    with blocking.connect(url, **oslo_without_exchange(oslo_config)) as bus:
        letter = bus.dead_letters(service).get(id)
    if letter is None:
        raise MoorlineError(f"{service} has no dead letter {id!r}")
    if as_json:
        print_json(_plain(letter), compact=True)
        return
    fields = _plain(letter)
    traceback = fields.pop("traceback")
    print_fields(fields)
    if traceback:
        print("\n" + printable(traceback, keep="\n"), end="")


@app.command()
def replay(
    service: str,
    ids: Ids = None,
    every: Everything = False,
    group: InGroup = None,
    handler: Handler = None,
    search: Search = None,
    since: Since = None,
    until: Until = None,
    yes: Yes = False,
    url: Url = None,
    oslo_config: OsloConfig = None,
    as_json: AsJson = False,
) -> None:
    """Send dead letters back to the queue that each failed in, and to no other."""
    filter = _chosen(ids, every, _filter(group, handler, search, since, until))
    result = _apply(_Target(service, url, oslo_config), "replay", filter, yes)
    report("replayed", result.ids, as_json)
    result.check()
    check_found(ids or None, result.ids, "not found, or its queue no longer exists")
    if result.no_queue:
        raise MoorlineError(f"{result.no_queue} not replayed: their queues no longer exist")


@app.command()
def purge(
    service: str,
    ids: Ids = None,
    every: Everything = False,
    group: InGroup = None,
    handler: Handler = None,
    search: Search = None,
    since: Since = None,
    until: Until = None,
    yes: Yes = False,
    url: Url = None,
    oslo_config: OsloConfig = None,
    as_json: AsJson = False,
) -> None:
    """Delete dead letters for good."""
    filter = _chosen(ids, every, _filter(group, handler, search, since, until))
    result = _apply(_Target(service, url, oslo_config), "purge", filter, yes)
    report("purged", result.ids, as_json)
    check_found(ids or None, result.ids, "not found")


def _filter(
    group: str | None, handler: str | None, search: str | None, since: str | None, until: str | None
) -> Filter:
    if any(
        each is not None and not each.strip() for each in (group, handler, search, since, until)
    ):
        raise ConfigError("a filter is empty")  # as from a variable that a script has not set
    now = datetime.now(UTC)
    return Filter(
        None, group, handler, search or "", parse_time(since, now), parse_time(until, now)
    )


def _chosen(ids: list[str] | None, every: bool, filter: Filter) -> Filter:
    if filter == Filter():
        return Filter(chosen_or_all(ids, every))
    if ids or every:
        raise ConfigError("give ids, filters or --all, but only one of these")
    return filter


def _apply(target: _Target, action: Action, filter: Filter, yes: bool) -> Result:
    """In a terminal it asks first, if a filter chose the letters or a cast may have run."""
    can_ask = not yes and sys.stdin.isatty() and sys.stderr.isatty()
    is_filtered = filter.ids is None and filter != Filter()
    if action == "purge" and not is_filtered:  # which needs no look at what the letters say
        return target.run(lambda dead, progress: dead._apply(action, filter.ids, progress))

    def approve(selection: Selection) -> bool:
        warning = selection.warning if action == "replay" else None
        if warning:
            complain(warning)
        return not (can_ask and selection.keys and (warning or is_filtered))

    found = target.run(lambda dead, progress: dead._apply_if(action, filter, approve, progress))
    if isinstance(found, Result):
        return found
    # Others can read meanwhile, and letters that come are not among those counted.
    question = f"{action.capitalize()} {len(found.keys):,} of {target.service}'s dead letters?"
    if not typer.confirm(question, err=True):
        raise MoorlineError("nothing was changed")
    return target.run(lambda dead, progress: dead._apply(action, found, progress))


def _say_none(filter: Filter) -> None:
    print("no dead letters" if filter == Filter() else "no dead letters match")


def _say_more(count: int) -> None:
    if count > 0:
        print(f"{count} more not shown: raise --limit", file=sys.stderr)


def _plain(letter: DeadLetter) -> dict[str, Any]:
    fields: dict[str, Any] = asdict(letter) | {"group": letter.group}
    body = fields.pop("body")
    try:
        return fields | {"body": body.decode()}
    except UnicodeDecodeError:
        return fields | {"body_base64": base64.b64encode(body).decode()}
