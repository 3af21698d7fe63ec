"""From Django's ``DATABASES`` to the URLs that relays and inboxes connect to, and back."""

import os
from contextlib import suppress
from typing import Any

import sqlalchemy as sa
from django.db import connections

from moorline._database import urls
from moorline._database.django import connection_of
from moorline._errors import ConfigError

# Django acts on these itself, or they are only of use to its own queries.
_DJANGOS_OPTIONS = {
    "assume_role",
    "isolation_level",
    "pool",
    "prepare_threshold",
    "server_side_binding",
}
# Besides its host, port and name, these decide which tables a URL leads to.
_PLACING_OPTIONS = "host", "options", "read_default_file", "service", "unix_socket"


def url_of(alias: str) -> sa.URL:
    connection: Any = connection_of(alias)
    given = connection.settings_dict
    if connection.vendor == "sqlite":
        if connection.is_in_memory_db():
            raise ConfigError(f"Django's database {alias!r} is in memory: moorline needs a file")
        name = str(given["NAME"])
        if name.startswith("file:"):
            return sa.make_url(f"sqlite:///{name}").update_query_dict({"uri": "true"})
        return sa.URL.create("sqlite", database=os.path.abspath(name))
    host, query = given["HOST"], _query(given["OPTIONS"])
    if host.startswith("/"):
        host, query["host" if connection.vendor == "postgresql" else "unix_socket"] = "", host
    return sa.URL.create(
        f"{connection.vendor}+{connection.Database.__name__.lower()}",
        given["USER"] or None,
        given["PASSWORD"] or None,
        host or None,
        int(given["PORT"]) if given["PORT"] else None,
        given["NAME"] or None,
        query,
    )


def _query(options: dict[str, Any]) -> dict[str, str]:
    tls = options.get("ssl")
    flat = options | {f"ssl_{k}": v for k, v in (tls if isinstance(tls, dict) else {}).items()}
    query = {
        name: str(value)
        for name, value in flat.items()
        if name not in _DJANGOS_OPTIONS and isinstance(value, str | int | float | os.PathLike)
    }
    if role := options.get("assume_role"):
        escaped = role.replace("\\", "\\\\").replace(" ", "\\ ")
        query["options"] = f"{query.get('options', '')} -c role={escaped}".strip()
    return query


def alias_of(url: sa.URL) -> str:
    """The first that leads to the same tables."""
    for alias in connections:
        with suppress(ConfigError):  # one that moorline cannot use
            if _place(url_of(alias)) == _place(url):
                return alias
    raise ConfigError(
        f"a handler takes Django's connection, but the inbox is in {urls.describe(url)}, which is "
        "none of Django's DATABASES. Use moorline.django.database_url()"
    )


def _place(url: sa.URL) -> object:
    return url.host, url.port, url.database, [url.query.get(each) for each in _PLACING_OPTIONS]
