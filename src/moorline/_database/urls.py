"""Database URLs: what is accepted, and keeping their passwords out of sight."""

import os
import re
from urllib.parse import unquote

import sqlalchemy as sa
from sqlalchemy import exc

from moorline._errors import ConfigError

_BACKENDS = "sqlite", "postgresql", "mariadb", "mysql"
_EXAMPLES = "such as sqlite:///app.db, postgresql://user:password@host/db or mariadb://user:password@host/db"
_PASSWORD = "password|passwd|pwd"


def parse(target: str | sa.URL) -> sa.URL:
    try:
        url = sa.make_url(target.strip() if isinstance(target, str) else target)
    except (exc.ArgumentError, ValueError):  # their text can hold the password
        raise ConfigError(f"that is not a database URL, {_EXAMPLES}") from None
    name, plus, driver = url.drivername.lower().partition("+")
    url = url.set(drivername=("postgresql" if name == "postgres" else name) + plus + driver)
    check_supported(url)
    if name == "sqlite":
        return (
            url
            if "uri" in url.query
            else url.set(database=os.path.abspath(os.path.expanduser(url.database or "")))
        )
    query = target.partition("?")[2] if isinstance(target, str) and url.password else ""
    names = (
        [pair.partition("=")[0] for pair in query.split("&")]
        if "?" not in (url.password or "")
        else []
    )
    if "@" in f"{url.host}{url.database}{names}":
        raise ConfigError("the database URL is ambiguous: write an @ in the password as %40")
    # SQLAlchemy turns such an escape into U+FFFD, and libpq ends a value at a NUL.
    text = unquote(target, errors="surrogateescape") if isinstance(target, str) else ""
    if re.search("[\0\ud800-\udfff]", "".join([text, *_passwords(url)])):
        raise ConfigError("the database URL, or its password, has a NUL or is not UTF-8")
    options = [value for key, value in _options(url) if not re.search(_PASSWORD, key, re.I)]
    if re.search(f"({_PASSWORD})=", f"{url.host} {url.database} {options}", re.I):
        raise ConfigError(
            "the database URL has its password inside another part: "
            "put ? before the first option, and & before each of the others"
        )
    return url


def check_supported(url: sa.URL) -> None:
    backend = url.get_backend_name()
    if backend not in _BACKENDS:
        raise ConfigError(f"{backend} is not supported: use a database URL {_EXAMPLES}")
    if backend == "sqlite" and (url.host or url.database in (None, "", ":memory:")):
        raise ConfigError(
            "SQLite needs a file, as in sqlite:///relative.db or sqlite:////absolute/path.db"
        )


def describe(url: sa.URL) -> str:
    """Without the query, since a password can be there too."""
    return url.set(drivername=url.get_backend_name(), query={}).render_as_string()


def redact(url: sa.URL, error: BaseException) -> str:
    """The text of a driver's error, which may quote what the driver was given."""
    if isinstance(error, UnicodeEncodeError):  # which quotes one character, perhaps of the password
        return f"the driver cannot encode a character as {error.encoding}"
    text = str(error)
    for password in sorted(_passwords(url), key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(password)}(?![^\W_])", "***", text)
    return text


def _passwords(url: sa.URL) -> list[str]:
    in_query = (value for key, value in _options(url) if re.search(_PASSWORD, key, re.I))
    return [str(each) for each in (url.password, *in_query) if each]


def _options(url: sa.URL) -> list[tuple[str, str]]:
    return [(key, value) for key, values in url.normalized_query.items() for value in values]
