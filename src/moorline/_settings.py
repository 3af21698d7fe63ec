"""What ``connect()`` was told, by its URL and its options, checked and put in one place."""

import inspect
import math
import os
import ssl
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypedDict

import msgspec

from moorline._errors import ConfigError
from moorline._numbers import seconds
from moorline._url import Host, Url, parse_url

DEFAULT_MESSAGE_SIZE = 16 * 1024 * 1024

Login = tuple[str, str]
Credentials = Login | Callable[[], Login | Awaitable[Login]]
Mechanism = Literal["plain", "external", "anonymous"]
FilePath = str | os.PathLike[str]


class Options(TypedDict, total=False):
    """Keyword options of ``connect()``. docs/connecting.md describes each."""

    name: str
    timeout: float
    wait: float
    connect_timeout: float
    heartbeat: int
    hostname: str
    max_message_size: int
    reply_retry: float
    idle_queue_expiry: float
    resubscribe_wait: float
    credentials: Credentials
    password_file: FilePath
    auth_mechanism: Mechanism
    tls: ssl.SSLContext
    ca_file: FilePath
    cert_file: FilePath
    key_file: FilePath
    oslo_config: FilePath | Sequence[FilePath] | None
    oslo_exchange: str | None
    oslo_transport: Literal["rpc", "notifications"]


class Tuning(msgspec.Struct, frozen=True, kw_only=True):
    """The options that a URL's query can set too, with their defaults."""

    name: str = "moorline"
    timeout: float = 30.0
    wait: float = 5.0
    connect_timeout: float = 5.0
    heartbeat: int = 5
    hostname: str | None = None
    max_message_size: int = DEFAULT_MESSAGE_SIZE
    reply_retry: float = 60.0
    idle_queue_expiry: float = 300.0
    resubscribe_wait: float = 30.0
    password_file: str | None = None
    auth_mechanism: Mechanism = "plain"
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None


# The same options as RabbitMQ's and oslo.messaging's URLs spell them.
_ALIASES = {
    "cacertfile": "ca_file",
    "certfile": "cert_file",
    "keyfile": "key_file",
    "ssl_ca_file": "ca_file",
    "ssl_cert_file": "cert_file",
    "ssl_key_file": "key_file",
    "heartbeat_timeout_threshold": "heartbeat",
}


@dataclass(frozen=True, slots=True)
class Endpoint:
    """One broker node, and all that a transport needs to open a connection to it."""

    host: str
    port: int
    vhost: str
    mechanism: Mechanism
    login: Login | None = field(repr=False)  # for the plain mechanism
    tls: ssl.SSLContext | None = field(repr=False)
    heartbeat: int
    label: str  # what the broker's tools call the connection
    hostname: str | None  # what AMQP 1.0 asks for in place of the host


@dataclass(frozen=True, slots=True)
class Settings:
    url: Url
    tuning: Tuning
    tls: ssl.SSLContext | None = field(repr=False)
    credentials: Credentials | None = field(repr=False)

    def address(self, host: Host) -> str:
        name = f"[{host.name}]" if ":" in host.name else host.name
        return name if self.url.scheme == "memory" else f"{name}:{self._port(host)}"

    async def endpoint(self, host: Host, role: str) -> Endpoint:
        """Credentials are fetched anew for each connection, so that they can be rotated."""
        return Endpoint(
            host.name,
            self._port(host),
            self.url.vhost,
            self.tuning.auth_mechanism,
            await self._login(host),
            self.tls,
            self.tuning.heartbeat,
            f"{self.tuning.name} {role} (pid {os.getpid()})",
            self.tuning.hostname,
        )

    def _port(self, host: Host) -> int:
        return host.port or (5671 if self.url.secure else 5672)

    async def _login(self, host: Host) -> Login | None:
        if self.tuning.auth_mechanism != "plain":
            return None
        if self.credentials is not None:
            return await _fetch(self.credentials)
        username = host.username or "guest"
        if self.tuning.password_file is not None:
            return username, read_password(self.tuning.password_file)
        return username, "guest" if host.password is None else host.password


def load_settings(url: str | None, options: Options) -> Settings:
    text = os.environ.get("MOORLINE_URL") if url is None else url
    if not text or not isinstance(text, str):
        raise ConfigError("no broker URL: pass one as a string, or set MOORLINE_URL")
    return settings_for(parse_url(text), options)


def settings_for(parsed: Url, options: Options) -> Settings:
    if stray := [name for name, value in options.items() if name.startswith("oslo_") and value]:
        raise ConfigError(f"{stray[0]} needs oslo_config")
    query = {_ALIASES.get(key, key): value for key, value in parsed.query.items()}
    secure = parsed.secure
    if parsed.scheme == "rabbit":
        secure = _oslo_boolean("ssl", query.pop("ssl", "false"))

    given: dict[str, Any] = {k: v for k, v in options.items() if not k.startswith("oslo_")}
    context, credentials = given.pop("tls", None), given.pop("credentials", None)
    given = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in given.items()}
    tuning = _load_tuning(query | given)
    if tuning.hostname is not None and (parsed.vhost != "/" or "amqp10" not in parsed.scheme):
        raise ConfigError("hostname is for an amqp10:// URL without a virtual host")
    if tuning.auth_mechanism == "anonymous" and "amqp10" not in parsed.scheme:
        raise ConfigError("the anonymous auth_mechanism is for an amqp10:// URL")
    if credentials is not None and tuning.password_file is not None:
        raise ConfigError("give credentials or password_file, not both")
    return Settings(parsed, tuning, _tls_context(secure, context, tuning), credentials)


def _load_tuning(values: dict[str, Any]) -> Tuning:
    if unknown := values.keys() - set(Tuning.__struct_fields__):
        known = ", ".join(Tuning.__struct_fields__)
        raise ConfigError(f"unknown connection option {min(unknown)!r}; the options are {known}")
    try:
        tuning = msgspec.convert(values, Tuning, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"bad connection option: {error}") from None
    for name in ("timeout", "connect_timeout", "reply_retry", "idle_queue_expiry"):
        seconds(name, getattr(tuning, name))
    if tuning.resubscribe_wait != 0:
        seconds("resubscribe_wait", tuning.resubscribe_wait)
    if math.isnan(tuning.wait) or tuning.wait < 0:
        raise ConfigError("wait must be 0 or more seconds")
    if not 1 <= tuning.heartbeat <= 65535:
        raise ConfigError("heartbeat must be 1 to 65535 seconds: it is how a dead node is noticed")
    if tuning.max_message_size < 1024:
        raise ConfigError("max_message_size must be at least 1024 bytes")
    return tuning


def _oslo_boolean(name: str, text: str) -> bool:
    if text.lower() not in ("true", "1", "on", "yes", "false", "0", "off", "no"):
        raise ConfigError(f"the URL option {name} must be true or false")
    return text.lower() in ("true", "1", "on", "yes")


def _tls_context(secure: bool, given: object, tuning: Tuning) -> ssl.SSLContext | None:
    files = tuning.ca_file or tuning.cert_file or tuning.key_file
    if not secure:
        if given is not None or files or tuning.auth_mechanism == "external":
            raise ConfigError(
                "TLS options, or the external auth_mechanism, were given for a plain-text URL: "
                "use amqps:// or amqp10s://"
            )
        return None
    if given is not None:
        if files or not isinstance(given, ssl.SSLContext):
            raise ConfigError("tls takes an ssl.SSLContext, in place of the certificate files")
        return given
    if tuning.key_file and not tuning.cert_file:
        raise ConfigError("key_file needs cert_file")
    try:
        context = ssl.create_default_context(cafile=tuning.ca_file)
    except OSError as error:
        raise ConfigError(f"cannot load ca_file {tuning.ca_file} as PEM: {error}") from None
    if tuning.cert_file:
        try:
            # Without a password OpenSSL would prompt on the terminal for an encrypted key.
            context.load_cert_chain(tuning.cert_file, tuning.key_file, password="")
        except OSError as error:
            raise ConfigError(
                f"cannot load cert_file {tuning.cert_file} with the unencrypted PEM key in "
                f"{tuning.key_file or 'the same file'}: {error}"
            ) from None
    return context


def read_password(path: str) -> str:
    try:
        lines = Path(path).read_text(encoding="utf-8-sig").split("\n")
    except OSError as error:
        raise ConfigError(f"cannot read password_file {path}: {error.strerror}") from None
    except UnicodeError:
        raise ConfigError(f"password_file {path} is not UTF-8 text") from None
    if len(lines := [line for line in lines if line.strip()]) != 1:
        raise ConfigError(f"password_file {path} must hold one line: the password")
    if lines[0] != lines[0].strip():
        raise ConfigError(
            f"the password in password_file {path} starts or ends with a space. Remove it or, if "
            "it is meant, give the password another way"
        )
    return lines[0]


async def _fetch(credentials: Credentials) -> Login:
    try:
        login = credentials() if callable(credentials) else credentials
        login = await login if inspect.isawaitable(login) else login
    except Exception as error:  # its text might hold a secret
        raise ConfigError(f"the credentials callback raised {type(error).__name__}") from None
    match login:
        case (str(username), str(password)):
            return username, password
    raise ConfigError("credentials must be (user name, password), or a function that returns them")
