"""A link's settings, and the file that lists them."""

import os
import tomllib
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal

import msgspec

from moorline._core.numbers import seconds, whole_number
from moorline._core.settings import FilePath, Options, Settings, load_settings
from moorline._core.topics import MAX_KEY_BYTES, check_name, check_pattern
from moorline._core.url import is_management_url, parse_url
from moorline._errors import ConfigError

End = Literal["upstream", "downstream"]

MAX_FILE_SIZE = 1024 * 1024

_FOR_EXCHANGES = ("downstream_exchange", "bindings", "follow", "expires", "message_ttl")


class Link(msgspec.Struct, frozen=True, kw_only=True):
    """docs/links.md describes each field. Times are in seconds."""

    name: str
    upstream: str
    downstream: str
    exchange: str | None = None
    queue: str | None = None
    downstream_exchange: str | None = None
    downstream_queue: str | None = None
    exchange_type: Literal["topic", "direct", "fanout", "headers"] = "topic"
    bindings: Sequence[str] | None = None
    follow: str | Sequence[str] | None = None
    unbind_after: float = 60.0
    max_hops: int = 1
    expires: float | None = None
    message_ttl: float | None = None
    prefetch: int = 1000
    unroutable: Literal["park", "drop"] = "park"
    cleanup: Literal["on-remove", "on-stop", "never"] = "on-remove"
    upstream_password_env: str | None = None
    upstream_password_file: str | None = None
    downstream_password_env: str | None = None
    downstream_password_file: str | None = None

    def __post_init__(self) -> None:
        try:
            self._check()
        except ConfigError as error:
            raise ConfigError(f"link {self.name!r}: {error}") from None

    def __repr__(self) -> str:
        return f"Link({self.name!r})"

    @property
    def source(self) -> str:
        return self.exchange or self.queue or ""

    @property
    def target(self) -> str:
        return self.downstream_exchange or self.downstream_queue or self.source

    @property
    def management_urls(self) -> tuple[str, ...]:
        return (self.follow,) if isinstance(self.follow, str) else tuple(self.follow or ())

    def settings(self, end: End) -> Settings:
        url, variable, file = (
            getattr(self, end + key) for key in ("", "_password_env", "_password_file")
        )
        # Only the brokers limit the size of what crosses.
        options: Options = {"name": f"link {self.name}", "max_message_size": 2**29}
        try:
            if file is not None:
                options["password_file"] = file
            if variable is not None:
                if variable not in os.environ:
                    raise ConfigError(f"the variable named in {end}_password_env is not set")
                options["credentials"] = (
                    parse_url(url).hosts[0].username or "guest",
                    os.environ[variable],
                )
            if not (settings := load_settings(url, options)).tuning.declare:
                raise ConfigError("a link declares its own queues, and cannot have declare=false")
            return settings
        except ConfigError as error:
            raise ConfigError(f"{end}: {error}") from None

    def _check(self) -> None:
        check_name("link", self.name)
        if "." in self.name:
            raise ConfigError("name cannot have a dot")
        if (self.exchange is None) == (self.queue is None):
            raise ConfigError("give either exchange or queue")
        for key in ("exchange", "queue", "downstream_exchange", "downstream_queue"):
            if (name := getattr(self, key)) is not None and not 0 < len(
                name.encode()
            ) <= MAX_KEY_BYTES:
                raise ConfigError(f"{key} must be 1 to {MAX_KEY_BYTES} bytes")
        if self.queue and self.max_hops != 1:
            raise ConfigError("max_hops does not apply to a queue link")
        foreign = _FOR_EXCHANGES if self.queue else ("downstream_queue",)
        if stray := [key for key in foreign if getattr(self, key) is not None]:
            raise ConfigError(
                f"{stray[0]} does not apply to {'a queue' if self.queue else 'an exchange'} link"
            )
        if self.exchange:
            self._check_bindings()
        whole_number("max_hops", self.max_hops, 100)
        whole_number("prefetch", self.prefetch, 65_535)
        for key in ("expires", "message_ttl", "unbind_after"):
            if getattr(self, key) is not None:
                seconds(key, getattr(self, key))
        up, down = self.settings("upstream"), self.settings("downstream")
        shared = set(map(up.address, up.url.hosts)) & set(map(down.address, down.url.hosts))
        if shared and up.url.vhost == down.url.vhost and self.source == self.target:
            raise ConfigError("downstream is the same as upstream: it would link onto itself")

    def _check_bindings(self) -> None:
        if bool(self.bindings) == bool(self.follow) or isinstance(self.bindings, str):
            raise ConfigError('give either bindings, such as ["order.#"], or follow')
        for key in self.bindings or ():
            if len(key.encode()) > MAX_KEY_BYTES:
                raise ConfigError(f"bindings: a key is at most {MAX_KEY_BYTES} bytes")
            if self.exchange_type == "topic":
                check_pattern(key)
        for url in self.management_urls:
            if not is_management_url(url):
                raise ConfigError(
                    "follow takes the downstream's management URL without credentials, such as "
                    "http://us1:15672"
                )


def load(path: FilePath) -> list[Link]:
    """Read a TOML file of ``[[link]]`` tables. Raises ``ConfigError`` for any fault in it."""
    file = Path(path).expanduser()
    try:
        with file.open(encoding="utf-8-sig") as opened:
            text = opened.read(MAX_FILE_SIZE + 1)
        if len(text) > MAX_FILE_SIZE:
            raise ConfigError(f"it is over the limit of {MAX_FILE_SIZE} characters")
        document = tomllib.loads(text)
        tables = document.pop("link", [])
        if document:
            raise ConfigError(f"unknown key {min(document)!r}: each link starts with [[link]]")
        if not isinstance(tables, list) or not all(isinstance(each, dict) for each in tables):
            raise ConfigError("each link starts with [[link]], in double brackets")
        if not tables:  # an editor may have just emptied it, which must not remove every link
            raise ConfigError("it has no [[link]]")
        return distinct(_link(table, place, file.parent) for place, table in enumerate(tables, 1))
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeError:
        raise ConfigError(f"{file} is not UTF-8 text") from None
    except RecursionError:
        raise ConfigError(f"{file}: its values nest too deeply") from None
    except (ConfigError, ValueError) as error:
        raise ConfigError(f"{file}: {error}") from None


def distinct(links: Iterable[Link]) -> list[Link]:
    found: dict[str, Link] = {}
    for link in links:
        if link.name in found:
            raise ConfigError(f"link {link.name!r}: another link has the same name")
        found[link.name] = link
    return list(found.values())


def _link(table: dict[str, Any], place: int, folder: Path) -> Link:
    label = (
        f"link {table['name']!r}" if isinstance(table.get("name"), str) else f"link number {place}"
    )
    for key in table.keys() - set(Link.__struct_fields__):
        hint = "".join(
            f"; did you mean {near}?" for near in get_close_matches(key, Link.__struct_fields__, 1)
        )
        raise ConfigError(f"{label}: unknown key {key!r}{hint}")
    for key in ("upstream_password_file", "downstream_password_file"):
        if isinstance(table.get(key), str):
            table[key] = str((folder / os.path.expanduser(table[key])).absolute())
    try:
        return msgspec.convert(table, Link)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{label}: {error}") from None
