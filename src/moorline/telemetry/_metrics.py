"""Prometheus metrics. Every label's values come from the code or its settings, never from data."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Protocol

from prometheus_client import Histogram, registry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from moorline._broker import hooks
from moorline._core.health import Health

if TYPE_CHECKING:
    from moorline.telemetry._figures import Figures

_OWN_ID = re.compile(r"[._][0-9a-f]{32}$")

_handlers = Histogram(
    "moorline_handler_seconds", "How long handlers ran", ("handler", "outcome"), registry=None
)


class HasHealth(Protocol):
    def health(self) -> Health: ...


class Collector(registry.Collector):
    """A bus's metrics, to register with a Prometheus registry. Handlers are timed from then on."""

    def __init__(self, bus: HasHealth) -> None:
        self._bus = bus
        hooks.meter = _observe

    def describe(self) -> Iterable[Metric]:
        return ()  # or registering would ask a blocking bus, which may not be meant to connect yet

    def collect(self) -> Iterator[Metric]:
        health = self._bus.health()
        for name, total in asdict(health.counters).items():
            text = f"Counted as health().counters.{name}"
            yield CounterMetricFamily(f"moorline_{name}", text, total)
        yield _gauge("healthy", "Whether health() finds no problem", health.ok)
        yield _gauge("blocked", "Whether the broker has stopped the flow", bool(health.blocked))
        yield _gauge(
            "unconfirmed", "Messages waiting to be written or confirmed", health.unconfirmed
        )
        connections = {role: node is not None for role, node in health.connections.items()}
        yield _gauges("connection_up", "Whether it is open", "role", connections)
        subscriptions = {_lasting(queue): live for queue, live in health.subscriptions.items()}
        yield _gauges("subscription_up", "Whether it is consumed", "queue", subscriptions)
        yield from _handlers.collect()


def of_figures(figures: "Figures") -> Iterator[Metric]:
    queues = {_lasting(name): each for name, each in figures.queues.items() if each is not None}
    if queues:
        ready = {name: each.ready for name, each in queues.items()}
        yield _gauges("queue_ready", "Messages waiting", "queue", ready)
        consumers = {name: each.consumers for name, each in queues.items()}
        yield _gauges("queue_consumers", "Its consumers", "queue", consumers)
    if (outbox := figures.outbox) is not None:
        yield _gauge("outbox_backlog", "Events not yet confirmed", outbox.backlog)
        yield _gauge("outbox_oldest_seconds", "The age of the oldest", outbox.oldest_age or 0)
        yield _gauge("outbox_parked", "Events that cannot be sent", outbox.parked)
        states = {str(each): each is outbox.state for each in type(outbox.state)}
        yield _gauges("outbox_state", "1 for the state that it is in", "state", states)
    if links := figures.links:
        running = {name: each.state == "running" for name, each in links.items()}
        yield _gauges("link_running", "Whether this runner is moving messages", "link", running)
        for field in ("backlog", "parked"):
            values = {name: getattr(each, field) for name, each in links.items()}
            yield _gauges(f"link_{field}", f"Its {field} messages", "link", values)
        forwarded = CounterMetricFamily("moorline_link_forwarded", "Messages", labels=["link"])
        for name, each in links.items():
            if each.forwarded is not None:
                forwarded.add_metric([name], each.forwarded)
        yield forwarded


def _observe(handler: str, seconds: float, failed: bool) -> None:
    _handlers.labels(handler, "failed" if failed else "ok").observe(seconds)


def _lasting(queue: str) -> str:
    """A process's own queues have new names at each start."""
    return _OWN_ID.sub("", queue)


def _gauge(name: str, text: str, value: float) -> Metric:
    return GaugeMetricFamily(f"moorline_{name}", text, value)


def _gauges(name: str, text: str, label: str, values: Mapping[str, float | None]) -> Metric:
    family = GaugeMetricFamily(f"moorline_{name}", text, labels=[label])
    for key, value in values.items():
        if value is not None:
            family.add_metric([key], value)
    return family
