"""``connect(oslo_config=...)``: a bus that joins an OpenStack fleet."""

import logging
import os
import re
from collections.abc import Sequence
from typing import Any

import oslo_messaging
from oslo_config import cfg
from oslo_messaging import transport
from oslo_messaging.notify import notifier
from oslo_messaging.rpc import client

from moorline._core.numbers import seconds
from moorline._core.settings import FilePath, Options, Settings
from moorline._errors import ConfigError
from moorline._oslo.format import FleetRpcFormat
from moorline._oslo.notifications import Notifications
from moorline._oslo.options import RabbitOptions

log = logging.getLogger("moorline")

_NO_EXCHANGE = (
    "the oslo configuration sets no control_exchange, so this uses %r. Most services set theirs in "
    "code, such as nova or neutron: give it as --oslo-exchange, or to connect() as oslo_exchange"
)
_NOTIFICATIONS = "oslo_messaging_notifications"
_SCHEMES = ("rabbit", "kombu", "moorline", "amqp")


def configure(
    files: FilePath | Sequence[FilePath], url: str | None, options: Options
) -> tuple[Settings, FleetRpcFormat, Notifications]:
    paths = [files] if isinstance(files, str | os.PathLike) else list(files)
    names = [os.path.expanduser(path) for path in paths]
    try:
        return _configure(_load(names), url, options)
    except cfg.ConfigFileParseError as error:
        line = getattr(error.__context__, "lineno", "?")
        problem = f"{error.config_file}, line {line}, is not in INI format"
    except (cfg.ConfigFilesNotFoundError, cfg.ConfigFilesPermissionDeniedError) as error:
        problem = str(error)
    except cfg.NoSuchOptError:
        problem = (
            f"an option in {', '.join(names)} refers to an unknown one: with $name (write $$ for a "
            "dollar sign), or in the query of transport_url"
        )
    except cfg.ConfigFileValueError as error:
        text = re.sub(r" from LocationInfo\(.*?\)(?= is)", "", str(error))
        problem = f"{', '.join(names)}: {text}"
    except UnicodeError:
        problem = f"{', '.join(names)} is not UTF-8 text"
    except (ValueError, oslo_messaging.InvalidTransportURL):
        problem = (
            "transport_url, or a value in its query, is malformed. Percent-encode , / ? # % [ ] in "
            "a password"
        )
    # Those errors quote the line or the value, which can hold a password. Out here they do not
    # become the __context__.
    raise ConfigError(problem)


def _load(names: list[str]) -> cfg.ConfigOpts:
    conf = cfg.ConfigOpts()
    conf.register_opts([*transport._transport_opts, *client._client_opts])
    conf.register_opts(notifier._notifier_opts, group=_NOTIFICATIONS)
    arguments = [f"--config-{'dir' if os.path.isdir(name) else 'file'}={name}" for name in names]
    conf(arguments, default_config_files=[], default_config_dirs=[])
    return conf


def _configure(
    conf: cfg.ConfigOpts, url: str | None, options: Options
) -> tuple[Settings, FleetRpcFormat, Notifications]:
    section: Any = conf[_NOTIFICATIONS]
    which = options.pop("oslo_transport", "rpc")
    if which not in ("rpc", "notifications"):
        raise ConfigError("oslo_transport must be 'rpc' or 'notifications'")
    for_events = section.transport_url or conf.transport_url
    text = url or (for_events if which == "notifications" else conf.transport_url)
    if text == "rabbit://":  # its default, which would be a silent guess at localhost
        raise ConfigError("the oslo configuration sets no transport_url")
    parsed = oslo_messaging.TransportURL.parse(conf, text)
    if parsed.transport.partition("+")[0] not in _SCHEMES:
        raise ConfigError(
            f"transport_url must be rabbit:// or moorline://, not {parsed.transport}://"
        )
    if not (exchange := options.pop("oslo_exchange", None)):
        if not (exchange := conf.control_exchange):
            raise ConfigError("control_exchange is empty")
        if (
            where := conf.get_location("control_exchange")
        ) and not where.location.is_user_controlled:
            log.warning(_NO_EXCHANGE, exchange)
    rabbit = RabbitOptions(conf, parsed)
    if "timeout" not in options:
        options["timeout"] = seconds("rpc_response_timeout", conf.rpc_response_timeout)
    settings = rabbit.settings(options)
    rpc_format = FleetRpcFormat(settings.tuning, rabbit.fleet(), exchange)
    elsewhere = url is None and _place(parsed) != _place(
        oslo_messaging.TransportURL.parse(conf, for_events)
    )
    enveloped = "messaging" not in section.driver
    return settings, rpc_format, Notifications(rpc_format, section.topics, enveloped, elsewhere)


def _place(url: Any) -> object:
    return url.virtual_host or "/", {(host.hostname, host.port or 5672) for host in url.hosts}
