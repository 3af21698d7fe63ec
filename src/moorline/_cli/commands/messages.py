"""``moorline call``, ``publish`` and ``tail``."""

import logging
import os
import sys
from contextlib import suppress
from datetime import datetime
from itertools import islice
from typing import Annotated, Any

import typer

from moorline import _json, blocking
from moorline._cli.common import AsJson, OsloConfig, OsloExchange, Timeout, Url, oslo, start_logging
from moorline._cli.output import as_json_event, json_text, print_json, printable
from moorline._errors import ConfigError
from moorline._handling.methods import stub

Pairs = list[str] | None
Delay = Annotated[
    float | None, typer.Option(metavar="SECONDS", help="Have it arrive after so long.")
]
At = Annotated[
    str | None,
    typer.Option(metavar="TIME", help="Have it arrive then, as in 2030-01-31T09:00+01:00."),
]


def call(
    service: str,
    method: str,
    arguments: Annotated[
        Pairs,
        typer.Argument(
            metavar="[KEY=VALUE]...",
            help="A value is read as JSON if it is JSON, else as a string: "
            "n=1, account=cash, zip='\"10115\"'.",
        ),
    ] = None,
    url: Url = None,
    oslo_config: OsloConfig = None,
    oslo_exchange: OsloExchange = None,
    timeout: Timeout = None,
    server: Annotated[str | None, typer.Option(help="Only the worker with this name.")] = None,
    version: Annotated[str | None, typer.Option(help="The API version to ask for.")] = None,
    namespace: Annotated[str | None, typer.Option(help="The method's namespace.")] = None,
    context: Annotated[
        Pairs, typer.Option(metavar="KEY=VALUE", help="Request context. Repeatable.")
    ] = None,
    cast: Annotated[bool, typer.Option("--cast", help="Do not wait for a result.")] = False,
    broadcast: Annotated[bool, typer.Option("--broadcast", help="Cast to every worker.")] = False,
    delay: Delay = None,
    at: At = None,
    as_json: AsJson = False,
) -> None:
    """Call a method and print its result."""
    if cast and broadcast:
        raise ConfigError("give --cast or --broadcast, not both")
    if not cast and (delay is not None or at is not None):
        raise ConfigError("--delay and --at need --cast")
    values, bus = _values(arguments), blocking.connect(url, **oslo(oslo_config, oslo_exchange))
    client = bus.client(
        service,
        timeout=timeout,
        server=server,
        version=version,
        namespace=namespace,
        context=_values(context),
        delay=delay,
        at=_time(at),
    )

    def verbatim(**arguments: Any) -> _json.Verbatim:
        raise NotImplementedError

    with bus:
        if cast or broadcast:
            (client.cast if cast else client.broadcast)(method, **values)
        else:
            print_json(client.call(stub(method, verbatim), **values), compact=as_json)


def publish(
    event: str,
    payload: Annotated[
        str, typer.Argument(metavar="[JSON]", help="Or - for standard input.")
    ] = "null",
    url: Url = None,
    oslo_config: OsloConfig = None,
    oslo_exchange: OsloExchange = None,
    timeout: Timeout = None,
    id: Annotated[str | None, typer.Option(help="The message id. [default: a new one]")] = None,
    key: Annotated[str | None, typer.Option(help="The key that keeps events in order.")] = None,
    header: Annotated[Pairs, typer.Option(metavar="KEY=TEXT", help="Repeatable.")] = None,
    priority: Annotated[str | None, typer.Option(help="Of a notification. [default: info]")] = None,
    require_subscriber: Annotated[
        bool, typer.Option("--require-subscriber", help="Fail if no queue takes it.")
    ] = False,
    delay: Delay = None,
    at: At = None,
    as_json: AsJson = False,
) -> None:
    """Publish an event, and print its id once the broker has confirmed it."""
    data = sys.stdin.buffer.read() if payload == "-" else os.fsencode(payload)
    try:
        value = _json.decode(data, verbatim=True)
    except _json.Malformed as error:
        raise ConfigError(
            f"bad payload: {error}. Quote it for the shell, as in '{{\"n\": 1}}'"
        ) from None
    headers, when = _pairs(header), _time(at)
    with blocking.connect(url, **oslo(oslo_config, oslo_exchange, events=True)) as bus:
        id = bus.publish(
            event,
            value,
            id=id,
            key=key,
            headers=headers,
            timeout=timeout,
            require_subscriber=require_subscriber,
            priority=priority,
            delay=delay,
            at=when,
        )
    print(json_text({"id": id}, compact=True) if as_json else printable(id))


def tail(
    patterns: Annotated[
        list[str] | None,
        typer.Argument(metavar="[PATTERN]...", help="Such as 'order.*'. [default: every event]"),
    ] = None,
    url: Url = None,
    oslo_config: OsloConfig = None,
    oslo_exchange: OsloExchange = None,
    count: Annotated[int | None, typer.Option(min=1, help="Stop after so many events.")] = None,
    as_json: AsJson = False,
) -> None:
    """Print events as they are published, taking none from their subscribers."""
    start_logging(logging.WARNING)
    bus = blocking.connect(url, **oslo(oslo_config, oslo_exchange, events=True))
    bus._core._event_format.verbatim = True
    with bus, bus.watch(*patterns or ()) as events:
        print("watching; press Ctrl-C to stop", file=sys.stderr, flush=True)
        for event in map(as_json_event, islice(events, count)):
            if as_json:
                print_json(event, compact=True)
            else:
                body = f"<{event.error}>" if event.error else json_text(event.payload, compact=True)
                print(printable(f"{event.name} {body}"), flush=True)


def _time(text: str | None) -> datetime | None:
    if text is None:
        return None
    with suppress(ValueError):
        if (time := datetime.fromisoformat(text)).tzinfo is not None:
            return time
    raise ConfigError(f"--at takes a time with its offset, as in 2030-01-31T09:00Z, not {text!r}")


def _pairs(items: Pairs) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for item in items or ():
        name, equals, text = item.partition("=")
        if not name or not equals:
            raise ConfigError(f"expected KEY=VALUE, not {item!r}")
        if name in pairs:
            raise ConfigError(f"{name!r} is given twice")
        pairs[name] = text
    return pairs


def _values(items: Pairs) -> dict[str, Any]:
    return {name: _value(name, text) for name, text in _pairs(items).items()}


def _value(name: str, text: str) -> Any:
    try:
        return _json.decode(os.fsencode(text), verbatim=True)
    except _json.Malformed as error:
        if text.startswith(("{", "[", '"')):  # more likely broken JSON than a string
            raise ConfigError(f"bad value for {name!r}: {error}") from None
        return text
