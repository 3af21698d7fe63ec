"""Broker URLs: ``scheme://[user:password@]host[:port][,more hosts][/vhost][?option=value]``.

``urlsplit`` is of no use here: it cannot take a host list, and its errors quote the password. No
error in this module quotes the part before the path, since a mistyped password could be anywhere
in it.
"""

import ipaddress
import re
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote

from moorline._errors import ConfigError

SCHEMES = ("amqp", "amqps", "amqp10", "amqp10s", "rabbit", "memory")

_HOST = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<name>[\w.-]+))(?::(?P<port>[0-9]{1,5}))?")
_MANAGEMENT = re.compile(rf"https?://{_HOST.pattern}(/[^@?#\s]*)?")
_ENCODE = (
    "Percent-encode special characters in the user name, password and virtual host "
    "(# as %23, / as %2F, ? as %3F, @ as %40, a comma as %2C), or give the credentials separately"
)


@dataclass(frozen=True, slots=True)
class Host:
    name: str
    port: int | None = None
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    ip: str | None = None  # one of the name's addresses, once that has been resolved


@dataclass(frozen=True, slots=True)
class Url:
    scheme: str
    hosts: tuple[Host, ...]
    vhost: str
    query: dict[str, str] = field(repr=False)

    @property
    def secure(self) -> bool:
        return self.scheme in ("amqps", "amqp10s")


def parse_url(text: str) -> Url:
    scheme, separator, rest = text.strip().partition("://")
    scheme = scheme.lower()
    if not separator or scheme not in SCHEMES:
        known = ", ".join(f"{name}://" for name in SCHEMES)
        raise ConfigError(f"a broker URL starts with one of {known}, as in amqp://localhost/")
    location, _, query = rest.partition("?")
    authority, _, path = location.partition("/")
    if "#" in rest or "@" in path or "@" in query:
        raise ConfigError(f"the broker URL is ambiguous. {_ENCODE}")

    items = [item.strip() for item in authority.split(",")]
    hosts = [_parse_host(item, place) for place, item in enumerate(items, 1) if item]
    named = [host for host in hosts if host.username is not None]
    # Both shapes are what a raw comma in a password looks like.
    if named and (hosts[0] is not named[0] or any(h.password is None for h in named[1:])):
        raise ConfigError(
            "the broker URL is ambiguous: credentials start at the first host, "
            f"and later ones need a password. {_ENCODE}"
        )
    if scheme != "rabbit":  # oslo.messaging never carries credentials over
        hosts = _carry_credentials(hosts)
    if not hosts and scheme.startswith("amqp"):
        raise ConfigError(f"the broker URL names no host, as in {scheme}://localhost/")
    return Url(
        scheme, tuple(hosts) or (Host("localhost"),), _decode(path) or "/", _parse_query(query)
    )


def is_management_url(url: str) -> bool:
    """One with credentials is not, since they would be shown."""
    return _MANAGEMENT.fullmatch(url) is not None


def management_urls(text: str) -> list[str]:
    """Those of RabbitMQ's management API, parted by commas."""
    urls = [each.strip() for each in text.split(",")]
    if not all(map(is_management_url, urls)):
        raise ConfigError(
            "management takes a URL that starts with http:// or https://, such as "
            "http://node1:15672, without credentials: those of the broker's URL are used"
        )
    return urls


def _parse_host(item: str, place: int) -> Host:
    userinfo, at, address = item.rpartition("@")
    match = _HOST.fullmatch(address)
    if match is None or not _valid(match["ipv6"], match["port"]):
        raise ConfigError(
            f"host {place} in the broker URL is not HOST, HOST:PORT or [IPV6]:PORT "
            f"with a port from 1 to 65535. {_ENCODE}"
        )
    username, colon, password = userinfo.partition(":")
    return Host(
        match["ipv6"] or match["name"],
        int(match["port"]) if match["port"] else None,
        _decode(username) if at else None,
        _decode(password) if colon else None,
    )


def _decode(text: str) -> str:
    """A byte that is not UTF-8 stays what it is in the environment, for the settings to refuse."""
    return unquote(text, errors="surrogateescape")


def _valid(ipv6: str | None, port: str | None) -> bool:
    try:
        ipaddress.IPv6Address(ipv6 or "::")
    except ValueError:
        return False
    return port is None or 0 < int(port) <= 65535


def _carry_credentials(hosts: list[Host]) -> list[Host]:
    carried: list[Host] = []
    for host in hosts:
        source = carried[-1] if carried and host.username is None else host
        carried.append(Host(host.name, host.port, source.username, source.password))
    return carried


def _parse_query(query: str) -> dict[str, str]:
    pairs = parse_qsl(query, keep_blank_values=True, errors="surrogateescape")
    options = dict(pairs)
    if len(options) < len(pairs):
        raise ConfigError("the broker URL gives an option more than once")
    return options
