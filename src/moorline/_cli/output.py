"""What commands print."""

import json
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime
from typing import TYPE_CHECKING, Any

import msgspec

from moorline import _json
from moorline._core.failures import clip
from moorline._errors import NotSent
from moorline._events.watch import Event

if TYPE_CHECKING:
    from rich.console import Console


def complain(problem: object) -> None:
    print(f"moorline: {printable(str(problem))}", file=sys.stderr)


def printable(text: str, keep: str = "") -> str:
    """Others' text, with nothing in it that a terminal would obey."""
    return "".join(c if c.isprintable() or c in keep else repr(c)[1:-1] for c in text)


def json_text(value: Any, *, compact: bool) -> str:
    text = msgspec.json.format(_json.dumps(value), indent=-1 if compact else 2).decode()
    # JSON leaves some control characters as they are. As escapes they mean the same.
    return "".join(c if c.isprintable() or c == "\n" else json.dumps(c)[1:-1] for c in text)


def as_json_event(event: Event) -> Event:
    """MessagePack has values that JSON lacks."""
    try:
        _json.encode(event.payload)
    except NotSent:
        return replace(event, payload=None, error=f"not JSON: {clip(repr(event.payload))}")
    return event


def print_json(value: Any, *, compact: bool) -> None:
    print(json_text(value, compact=compact), flush=True)


def console(*, stderr: bool = False, width: int | None = None) -> "Console":
    from rich.console import Console  # late, because it would cost every worker 3 MB

    return Console(stderr=stderr, width=width)


@contextmanager
def showing(progress: object) -> Iterator[None]:
    """Meanwhile, a terminal shows what it says of itself, on a line that is then erased."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.live import Live

    with Live(console=console(stderr=True), get_renderable=progress.__str__, transient=True):
        yield


def print_table(rows: Iterable[object], fields: str, **titles: str) -> None:
    """A column for each of the rows' ``fields``, under its own name unless it is given a title."""
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for place, name in enumerate(names := fields.split()):
        title = titles.get(name, name).replace("_", " ")
        table.add_column(title.upper(), overflow="fold", no_wrap=place == 0)
    for row in rows:
        table.add_row(*(Text(_cell(getattr(row, name))) for name in names))
    console(width=None if sys.stdout.isatty() else 10_000).print(table)


def print_fields(fields: Mapping[str, object]) -> None:
    width = max(map(len, fields)) + 1
    for name, value in fields.items():
        print(f"{name.replace('_', ' ') + ':':{width}} {_cell(value)}")


def _cell(value: object) -> str:
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%dT%H:%M:%SZ}"
    return "-" if value is None else printable(str(value))


def report(verb: str, done: Sequence[object], as_json: bool) -> None:
    if as_json:
        print_json({verb: done}, compact=True)
    else:
        print(f"{verb} {len(done)}")
