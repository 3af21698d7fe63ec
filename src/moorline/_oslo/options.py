"""From oslo.messaging's options, in any supported release, to moorline's settings."""

import dataclasses
import math
import ssl
from typing import Any

from oslo_config import cfg
from oslo_messaging._drivers import amqp, common, impl_rabbit

from moorline._core.settings import Options, Settings, settings_for
from moorline._core.url import Host, Url
from moorline._errors import ConfigError
from moorline._oslo.fleet import FleetOptions

GROUP = "oslo_messaging_rabbit"

_TLS_VERSIONS = {"1.2": ssl.TLSVersion.TLSv1_2, "1.3": ssl.TLSVersion.TLSv1_3}
_STOCK_HEARTBEAT = 60

# Some releases lack these. They mean the same in all.
_NOT_IN_EVERY_RELEASE = (
    cfg.BoolOpt("ssl_enforce_hostname_verification"),
    cfg.BoolOpt("heartbeat_in_pthread"),
    *(
        cfg.StrOpt(f"tls_{end}_version", choices=list(_TLS_VERSIONS))
        for end in ("minimum", "maximum")
    ),
)

#: They tune parts of the stock driver that have no counterpart here.
_NOT_NEEDED = (
    *("rpc_conn_pool_size", "conn_pool_min_size", "conn_pool_ttl"),
    *("heartbeat_rate", "kombu_failover_strategy"),
)


class RabbitOptions:
    """``[oslo_messaging_rabbit]``, with the URL's query on top."""

    def __init__(self, conf: cfg.ConfigOpts, url: Any) -> None:
        # oslo.config refuses a second definition of a name, so these are the stock driver's own.
        stock = [*impl_rabbit.rabbit_opts, *amqp.amqp_opts]
        known = {each.dest for each in stock}
        conf.register_opts(
            [*stock, *(o for o in _NOT_IN_EVERY_RELEASE if o.dest not in known)], GROUP
        )
        self._conf = conf
        self._url = url
        self._values = common.ConfigOptsProxy(conf, url, GROUP)[GROUP]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._values, name)

    def is_set(self, name: str) -> bool:
        where = self._conf.get_location(name, GROUP)
        return name in self._url.query or (
            where is not None and where.location != cfg.Locations.opt_default
        )

    def not_needed(self) -> list[str]:
        return list(filter(self.is_set, _NOT_NEEDED))

    def fleet(self) -> FleetOptions:
        return FleetOptions(
            **{each.name: getattr(self, each.name) for each in dataclasses.fields(FleetOptions)}
        )

    def patience(self, retry: int | None) -> float:
        """For how long the stock driver would retry. Our tries come more often."""
        if retry is None or retry < 0:
            return math.inf
        first, step = self.rabbit_retry_interval, self.rabbit_retry_backoff
        longest = self.rabbit_interval_max
        return float(sum(min(first + n * step, longest) for n in range(min(retry, 10**5))))

    def settings(self, overrides: Options, *, green: bool = False) -> Settings:
        hosts = [Host(h.hostname, h.port, h.username, h.password) for h in self._url.hosts]
        texts = [self._url.virtual_host, *(t for h in hosts for t in (h.username, h.password))]
        if any("\ufffd" in text for text in texts if text):  # what oslo.messaging makes of %FF
            raise ConfigError(
                "the user name, password or virtual host in transport_url is not UTF-8 text. "
                "Write a percent sign as %25"
            )
        query = {"ssl": str(self.ssl)}
        url = Url(
            "rabbit", tuple(hosts) or (Host("localhost"),), self._url.virtual_host or "/", query
        )
        reply_retry = self.direct_mandatory_flag and self.kombu_missing_consumer_retry_timeout
        options: Options = {"reply_retry": max(0.001, reply_retry)}
        if self.is_set("heartbeat_timeout_threshold"):
            options["heartbeat"] = self.heartbeat_timeout_threshold or _STOCK_HEARTBEAT
        if self.rabbit_login_method == "EXTERNAL":
            options["auth_mechanism"] = "external"
        elif self.rabbit_login_method not in ("PLAIN", "AMQPLAIN"):
            raise ConfigError("rabbit_login_method must be PLAIN, AMQPLAIN or EXTERNAL")
        if self.ssl and "tls" not in overrides:
            files: Any = {
                name: getattr(self, f"ssl_{name}") or None
                for name in ("ca_file", "cert_file", "key_file")
            }
            options.update(files)
        options.update(overrides)
        settings = settings_for(url, options)
        if settings.tls is not None and "tls" not in overrides:
            self._restrict(settings.tls)
        delay = self.kombu_reconnect_delay if self.is_set("kombu_reconnect_delay") else 0.0
        return dataclasses.replace(
            settings,
            broker_heartbeat=None if "heartbeat" in overrides else self._broker_heartbeat(green),
            reconnect_delay=(delay, delay + self.kombu_reconnect_splay),
        )

    def _broker_heartbeat(self, green: bool) -> int | None:
        """A green thread that is busy, or a WSGI server that is idle, holds up our heartbeats."""
        if green and self.heartbeat_in_pthread:
            return 0
        threshold: int = self.heartbeat_timeout_threshold
        return threshold if green or not threshold else None

    def _restrict(self, context: ssl.SSLContext) -> None:
        if self.is_set("ssl_enforce_hostname_verification"):
            context.check_hostname = self.ssl_enforce_hostname_verification
        if self.ssl_enforce_fips_mode:
            raise ConfigError(
                "ssl_enforce_fips_mode is not supported: turn on FIPS in OpenSSL itself"
            )
        if (version := (self.ssl_version or "sslv23").lower()) == "tlsv1_2":
            context.minimum_version = context.maximum_version = ssl.TLSVersion.TLSv1_2
        elif version != "sslv23":
            raise ConfigError(f"ssl_version must be TLSv1_2 or SSLv23, not {self.ssl_version!r}")
        if self.tls_minimum_version:
            context.minimum_version = _TLS_VERSIONS[self.tls_minimum_version]
        if self.tls_maximum_version:
            context.maximum_version = _TLS_VERSIONS[self.tls_maximum_version]
