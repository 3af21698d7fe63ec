"""OpenTelemetry spans and metrics, Prometheus metrics and a status server. Each is opt-in."""

from importlib.util import find_spec as _find_spec

from moorline._errors import MissingExtra as _MissingExtra

for _package in ("aiohttp", "opentelemetry", "prometheus_client"):
    if _find_spec(_package) is None:
        raise _MissingExtra(_package, "telemetry")

from moorline.telemetry._metrics import Collector  # noqa: E402
from moorline.telemetry._operations import (  # noqa: E402
    disable_metrics,
    disable_tracing,
    enable_metrics,
    enable_tracing,
)
from moorline.telemetry._server import StatusServer  # noqa: E402

__all__ = [
    "Collector",
    "StatusServer",
    "disable_metrics",
    "disable_tracing",
    "enable_metrics",
    "enable_tracing",
]
