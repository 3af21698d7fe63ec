"""From a URL and options, or from oslo.messaging's configuration, to a bus."""

from typing import Unpack

from moorline._app.bus import Bus
from moorline._core.settings import Options, load_settings
from moorline._events.format import EventFormat
from moorline._rpc.format import RpcFormat
from moorline._transport import dialler


def connect(url: str | None = None, **options: Unpack[Options]) -> Bus:
    """A bus for the broker at ``url``, or at ``MOORLINE_URL``.

    The URL and options are checked here. Entering or awaiting the bus waits for its first
    connection; from then on it keeps itself connected until it is closed.
    """
    if (files := options.pop("oslo_config", None)) is not None:
        from moorline._oslo.native import configure  # it needs an extra

        return Bus(*configure(files, url, options))
    settings = load_settings(url, options)
    dialler(settings.url.scheme)  # which may need one too, and says so now
    return Bus(settings, RpcFormat(settings.tuning), EventFormat())
