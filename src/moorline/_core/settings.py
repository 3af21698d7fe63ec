"""What ``connect()`` was told, by its URL and its options, checked and put in one place."""

import asyncio
import inspect
import logging
import math
import os
import re
import ssl
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Generic, Literal, TypedDict, TypeVar

import msgspec

from moorline._core.numbers import seconds
from moorline._core.url import Host, Url, management_urls, parse_url
from moorline._errors import ConfigError

log = logging.getLogger("moorline")

T = TypeVar("T")

DEFAULT_MESSAGE_SIZE = 16 * 1024 * 1024
_LONGEST_NAME = 255  # bytes, as AMQP 0-9-1 has it
_LONGEST_PASSWORD = 32 * 1024  # room for a token

Login = tuple[str, str]
Credentials = Login | Callable[[], Login | Awaitable[Login]]
Mechanism = Literal["plain", "external", "anonymous"]
FilePath = str | os.PathLike[str]
InThread = Callable[[Callable[[], Any]], Awaitable[Any]]


class Unreadable(ConfigError):
    """A file is missing or malformed, as it can be for a moment while it is replaced."""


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
    declare: bool
    management: str | None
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
    declare: bool = True
    management: str | None = None
    password_file: str | None = None
    auth_mechanism: Mechanism = "plain"
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None

    @property
    def hold_time(self) -> float:
        """Workers that declare nothing cannot subscribe again, so nobody waits for them."""
        return self.resubscribe_wait if self.declare else 0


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
    heartbeat: int  # by which we judge the node
    broker_heartbeat: int  # the heartbeat by which the node judges us. With 0, it never does.
    label: str  # what the broker's tools call the connection
    hostname: str | None  # what AMQP 1.0 asks for in place of the host
    ip: str | None = None  # to dial in place of the host, which TLS still verifies


class Reloaded(Generic[T]):
    """What some files hold. While they cannot be read, it is what they held last."""

    def __init__(self, load: Callable[[], T], last: T | None = None) -> None:
        self.changed = False
        self._load = load
        self._last = last
        self._complained = False

    def __call__(self) -> T:
        try:
            loaded = self._load()
        except Unreadable as error:
            if self._last is None:
                raise
            if not self._complained:
                self._complained = True
                log.warning("%s; going on with what was read before", error)
            return self._last
        self.changed |= self._last not in (None, loaded)
        self._last, self._complained = loaded, False
        return loaded


@dataclass(frozen=True, slots=True)
class Settings:
    url: Url
    tuning: Tuning
    tls: ssl.SSLContext | None = field(repr=False)
    credentials: Credentials | None = field(repr=False)
    password_file: Reloaded[str] | None = field(default=None, repr=False)
    tls_files: Reloaded[ssl.SSLContext] | None = field(default=None, repr=False)
    # These two come from oslo.messaging's options.
    broker_heartbeat: int | None = None  # see Endpoint
    reconnect_delay: tuple[float, float] = 0.0, 0.0  # at least and at most, after a loss

    def port_of(self, host: Host) -> int | None:
        return None if self.url.scheme == "memory" else self._port(host)

    def address(self, host: Host) -> str:
        name = f"[{host.name}]" if ":" in host.name else host.name
        return name if self.url.scheme == "memory" else f"{name}:{self._port(host)}"

    async def endpoint(self, host: Host, role: str, run: InThread = asyncio.to_thread) -> Endpoint:
        """Credentials and certificates are fetched anew each time, so that they can be rotated."""
        return Endpoint(
            host.name,
            self._port(host),
            self.url.vhost,
            self.tuning.auth_mechanism,
            await self.login(host, run),
            self.tls if self.tls_files is None else await run(self.tls_files),
            self.tuning.heartbeat,
            self.tuning.heartbeat if self.broker_heartbeat is None else self.broker_heartbeat,
            f"{self.tuning.name} {role} (pid {os.getpid()})",
            self.tuning.hostname,
            host.ip,
        )

    @property
    def rotates_password(self) -> bool:
        return callable(self.credentials) or self.password_file is not None

    def _port(self, host: Host) -> int:
        return host.port or (5671 if self.url.secure else 5672)

    async def login(self, host: Host, run: InThread) -> Login | None:
        if self.tuning.auth_mechanism != "plain":
            return None
        if self.credentials is not None:
            return await _fetch(self.credentials, run)
        username = host.username or "guest"
        if self.password_file is not None:
            return username, await run(self.password_file)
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
    _check_text("the virtual host", parsed.vhost, _LONGEST_NAME)
    for host in parsed.hosts:
        _check_login((host.username or "", host.password or ""))
    if credentials is not None and not callable(credentials):
        _check_login(credentials)

    tls, password_file, tls_files = _tls_context(secure, context, tuning), None, None
    if tuning.password_file is not None:
        password_file = Reloaded(partial(read_password, _absolute(tuning.password_file)))
    if tls is not None and (tuning.ca_file or tuning.cert_file):
        files = (tuning.ca_file, tuning.cert_file, tuning.key_file)
        tls_files = Reloaded(partial(_reload_tls, tls, *(f and _absolute(f) for f in files)), tls)
    return Settings(parsed, tuning, tls, credentials, password_file, tls_files)


def _absolute(path: str) -> str:
    """So that it survives a ``chdir``. Symbolic links stay, since rotation often swaps them."""
    return str(Path(path).absolute())


def _check_text(what: str, text: str, longest: int) -> None:
    """It never quotes the text, and so provokes no ``UnicodeError``, which would hold it."""
    if re.search("[\ud800-\udfff]", text):
        raise ConfigError(f"{what} is not UTF-8 text")
    if "\0" in text:
        raise ConfigError(f"{what} has a NUL character, which AMQP cannot carry")
    if len(text.encode()) > longest:
        raise ConfigError(f"{what} is longer than {longest} bytes")


def _check_login(login: object) -> Login:
    match login:
        case (str(username), str(password)):
            _check_text("the user name", username, _LONGEST_PASSWORD)
            _check_text("the password", password, _LONGEST_PASSWORD)
            return username, password
    raise ConfigError("credentials must be (user name, password), or a function that returns them")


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
    for name in ("name", "hostname"):
        _check_text(name, getattr(tuning, name) or "", _LONGEST_NAME)
    for name in ("password_file", "ca_file", "cert_file", "key_file"):
        if "\0" in (getattr(tuning, name) or ""):
            raise ConfigError(f"{name} has a NUL character")
    if tuning.management is not None:
        management_urls(tuning.management)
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
    return _load_tls(tuning.ca_file, tuning.cert_file, tuning.key_file)


def _load_tls(ca_file: str | None, cert_file: str | None, key_file: str | None) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise Unreadable(f"cannot load ca_file {ca_file} as PEM: {error}") from None
    if cert_file:
        try:
            # Without a password OpenSSL would prompt on the terminal for an encrypted key.
            context.load_cert_chain(cert_file, key_file, password="")
        except OSError as error:
            raise Unreadable(
                f"cannot load cert_file {cert_file} with the unencrypted PEM key in "
                f"{key_file or 'the same file'}: {error}"
            ) from None
    return context


def _reload_tls(first: ssl.SSLContext, *files: str | None) -> ssl.SSLContext:
    """With what oslo.messaging's options have changed in the ``first`` context."""
    context = _load_tls(*files)
    context.check_hostname = first.check_hostname
    context.minimum_version, context.maximum_version = first.minimum_version, first.maximum_version
    return context


def read_password(path: str) -> str:
    try:
        lines = Path(path).read_text(encoding="utf-8-sig", errors="surrogateescape").split("\n")
    except OSError as error:
        raise Unreadable(f"cannot read password_file {path}: {error.strerror}") from None
    try:
        _check_text(f"password_file {path}", "".join(lines), _LONGEST_PASSWORD)
    except ConfigError as error:
        raise Unreadable(str(error)) from None
    if len(lines := [line for line in lines if line.strip()]) != 1:
        raise Unreadable(f"password_file {path} must hold one line: the password")
    if lines[0] != lines[0].strip():
        raise Unreadable(
            f"the password in password_file {path} starts or ends with a space. Remove it or, if "
            "it is meant, give the password another way"
        )
    return lines[0]


async def _fetch(credentials: Credentials, run: InThread) -> Login:
    if not callable(credentials):
        return _check_login(credentials)
    try:
        login = (
            credentials() if inspect.iscoroutinefunction(credentials) else await run(credentials)
        )
        login = await login if inspect.isawaitable(login) else login
    except (Exception, asyncio.CancelledError) as error:
        task = asyncio.current_task()
        if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
            raise
        kind = type(error).__name__
    else:
        return _check_login(login)
    # Out here the error, whose text might hold a secret, does not become the __context__.
    raise ConfigError(f"the credentials callback raised {kind}")
