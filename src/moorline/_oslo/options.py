"""From oslo.messaging's options to moorline's settings."""

import dataclasses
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


class RabbitOptions:
    """``[oslo_messaging_rabbit]``, with the URL's query on top."""

    def __init__(self, conf: cfg.ConfigOpts, url: Any) -> None:
        # oslo.config refuses a second definition of a name, so these are the stock driver's own.
        conf.register_opts([*impl_rabbit.rabbit_opts, *amqp.amqp_opts], group=GROUP)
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

    def fleet(self) -> FleetOptions:
        return FleetOptions(
            **{each.name: getattr(self, each.name) for each in dataclasses.fields(FleetOptions)}
        )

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
        options: Options = {"reply_retry": max(0.001, self.kombu_missing_consumer_retry_timeout)}
        if green or self.is_set("heartbeat_timeout_threshold"):  # a busy green thread starves ours
            options["heartbeat"] = self.heartbeat_timeout_threshold or _STOCK_HEARTBEAT
        if self.rabbit_login_method == "EXTERNAL":
            options["auth_mechanism"] = "external"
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
        return settings

    def _restrict(self, context: ssl.SSLContext) -> None:
        context.check_hostname = self.ssl_enforce_hostname_verification
        if self.ssl_enforce_fips_mode:
            raise ConfigError(
                "ssl_enforce_fips_mode is not supported: turn on FIPS in OpenSSL itself"
            )
        if self.tls_minimum_version:
            context.minimum_version = _TLS_VERSIONS[self.tls_minimum_version]
        if self.tls_maximum_version:
            context.maximum_version = _TLS_VERSIONS[self.tls_maximum_version]
