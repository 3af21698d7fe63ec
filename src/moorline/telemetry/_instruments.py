"""OpenTelemetry's four metrics for messaging clients."""

from opentelemetry import metrics

from moorline.telemetry._conventions import SCHEMA, Attributes, Description

_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)


class Instruments:
    def __init__(self, provider: metrics.MeterProvider | None, system: str) -> None:
        meter = metrics.get_meter("moorline", meter_provider=provider, schema_url=SCHEMA)

        def histogram(name: str, text: str) -> metrics.Histogram:
            return meter.create_histogram(
                name, "s", text, explicit_bucket_boundaries_advisory=_BUCKETS
            )

        self._system = system
        self._operations = histogram(
            "messaging.client.operation.duration", "How long sending and settling took"
        )
        self._processing = histogram("messaging.process.duration", "How long handling took")
        self._counters = {
            "send": meter.create_counter(
                "messaging.client.sent.messages", "{message}", "Attempts to send a message"
            ),
            "process": meter.create_counter(
                "messaging.client.consumed.messages", "{message}", "Messages given to handlers"
            ),
        }

    def record(self, what: Description, seconds: float, outcome: Attributes) -> None:
        if what.type == "create":  # the broker had no part in it
            return
        attributes = what.common(self._system) | what.of_metrics | outcome
        (self._processing if what.type == "process" else self._operations).record(
            seconds, attributes
        )
        if (counter := self._counters.get(what.type)) is not None:
            counter.add(what.messages, attributes)
