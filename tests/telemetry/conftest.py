import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from moorline import telemetry


@pytest.fixture
def spans():
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    telemetry.enable_tracing(provider)
    exporter.provider, exporter.tracer = provider, provider.get_tracer("test")
    yield exporter
    telemetry.disable_tracing()


@pytest.fixture
def measured():
    """A function that gives OpenTelemetry's metrics by name."""
    reader = InMemoryMetricReader()
    telemetry.enable_metrics(MeterProvider([reader]))

    def read():
        [resource] = reader.get_metrics_data().resource_metrics
        return {each.name: each for scope in resource.scope_metrics for each in scope.metrics}

    yield read
    telemetry.disable_metrics()
