"""Follows each message's operations, and gives them to the spans and the metrics that are on."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, cast

from opentelemetry import context, metrics, trace
from opentelemetry.trace import SpanKind

from moorline._broker import hooks
from moorline._broker.connector import Connector
from moorline._broker.queue_spec import QueueSpec
from moorline._transport.interface import FILLER, Delivery, Fault, Message, Receiver, Trace
from moorline.telemetry import _conventions, _spans
from moorline.telemetry._conventions import Description
from moorline.telemetry._instruments import Instruments
from moorline.telemetry._spans import Spans

_processing: ContextVar["_Operation | None"] = ContextVar("moorline processing", default=None)


def enable_tracing(
    provider: trace.TracerProvider | None = None,
    system: str = "rabbitmq",
    *,
    body_size: bool = False,
) -> None:
    """For every bus, outbox and link in this process. ``system`` is the spans' messaging.system."""
    _switch(spans=Spans(provider, system, body_size))


def disable_tracing() -> None:
    _switch(spans=None)


def enable_metrics(provider: metrics.MeterProvider | None = None, system: str = "rabbitmq") -> None:
    """OpenTelemetry's metrics for messaging, for every bus, outbox and link in this process."""
    _switch(instruments=Instruments(provider, system))


def disable_metrics() -> None:
    _switch(instruments=None)


class Instrumentor:
    """How ``opentelemetry-instrument`` switches both on."""

    def instrument(
        self,
        tracer_provider: trace.TracerProvider | None = None,
        meter_provider: metrics.MeterProvider | None = None,
        **_: object,
    ) -> None:
        enable_tracing(tracer_provider)
        enable_metrics(meter_provider)


def _switch(**change: Any) -> None:
    tracer = replace(hooks.tracer if isinstance(hooks.tracer, _Tracer) else _Tracer(), **change)
    hooks.tracer = tracer if tracer.spans or tracer.instruments else None


@dataclass(frozen=True, slots=True)
class _Tracer:
    spans: Spans | None = None
    instruments: Instruments | None = None

    @contextmanager
    def sending(
        self,
        message: Message,
        operation: str,
        via: Connector | None = None,
        method: str | None = None,
    ) -> Iterator[None]:
        given = self.creation_context(message)
        creates = not _spans.has_span(given)
        if operation == "create" and not creates:
            yield
            return
        what = _conventions.of_sending(message, operation, method)
        kind = SpanKind.PRODUCER if creates else SpanKind.CLIENT
        with _Operation(self, what, message, via, kind, None, [given]).current():
            if creates and self.spans is not None:
                _spans.inject(message)
            yield

    def passing_on(
        self, message: Message, via: Connector
    ) -> Callable[[BaseException | None], None]:
        what, created = _conventions.of_sending(message, "send"), self.creation_context(message)
        return _Operation(self, what, message, via, SpanKind.CLIENT, created, [created]).end

    def received(self, delivery: Delivery, source: QueueSpec, via: Connector | None) -> None:
        if delivery.message.type == FILLER:  # no application sent it
            return
        delivery.trace = followed = _Received(self, delivery, source, via)
        if via is not None:
            delivery.receiver = cast(Receiver, followed)

    def failed(self, error: BaseException) -> None:
        if (operation := _processing.get()) is not None:
            operation.error = error

    def creation_context(self, message: Message) -> context.Context:
        return context.Context() if self.spans is None else _spans.creation_context(message)


class _Operation:
    """It begins when it is made. Its span and its metrics have the same duration and error."""

    def __init__(
        self,
        tracer: _Tracer,
        what: Description,
        message: Message | None,
        via: Connector | None,
        kind: SpanKind,
        parent: context.Context | None,
        linked: Iterable[context.Context],
    ) -> None:
        self.error: BaseException | None = None
        self.span: trace.Span | None = None
        if tracer.spans is not None:
            server = _conventions.of_server(via)
            self.span = tracer.spans.start(what, message, kind, parent, linked, server)
        self._instruments, self._what, self._via = tracer.instruments, what, via
        self._started = time.perf_counter()

    @contextmanager
    def current(self, within: context.Context | None = None) -> Iterator[None]:
        span = self.span
        token = None if span is None else context.attach(trace.set_span_in_context(span, within))
        try:
            yield
        except BaseException as error:
            self.error = error
            raise
        finally:
            self.end(self.error)
            self.error = None  # its traceback refers back to this
            if token is not None:
                context.detach(token)

    def end(self, error: BaseException | None) -> None:
        outcome = _conventions.of_server(self._via)  # which may be another node by now
        if error is not None:
            outcome["error.type"] = type(error).__qualname__
        if self._instruments is not None:
            self._instruments.record(self._what, time.perf_counter() - self._started, outcome)
        if self.span is not None:
            self.span.set_attributes(outcome)
            if error is not None and self.span.is_recording():
                _spans.mark_failed(self.span, error)
            self.span.end()


@contextmanager
def _as_processing(operation: _Operation, within: context.Context) -> Iterator[None]:
    token = _processing.set(operation)
    try:
        with operation.current(within):
            yield
    finally:
        _processing.reset(token)


class _Received:
    """Stands in for one delivery's receiver, and so sees it settled, whoever does that."""

    def __init__(
        self, tracer: _Tracer, delivery: Delivery, source: QueueSpec, via: Connector | None
    ) -> None:
        self._tracer, self._source, self._via = tracer, source, via
        self._delivery = copy(delivery)  # with the true receiver, and no cycle to keep its body
        self._queue: str | None = None
        self._parent = self._created = tracer.creation_context(delivery.message)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._delivery.receiver, name)

    @contextmanager
    def processing(self, queue: str, handler: str) -> Iterator[None]:
        self._queue = queue
        what = _conventions.of_consuming(self._delivery, self._source, "process", queue, handler)
        operation = self._begin(what, SpanKind.CONSUMER, context.get_current())
        with _as_processing(operation, self._created):
            self._parent = context.get_current()
            yield

    @contextmanager
    def processing_batch(self, traces: Sequence[Trace], queue: str, handler: str) -> Iterator[None]:
        members = [each for each in traces if isinstance(each, _Received)]
        for each in members:
            each._queue = queue
        what = _conventions.of_batch(self._source, queue, handler, len(members))
        links, root = [each._created for each in members], context.Context()
        operation = _Operation(self._tracer, what, None, self._via, SpanKind.CONSUMER, root, links)
        with _as_processing(operation, root):
            yield

    def ack(self, tag: int) -> None:
        self._settle("ack", self._delivery.receiver.ack, tag)

    def requeue(self, tag: int) -> None:
        self._settle("nack", self._delivery.receiver.requeue, tag)

    def reject(self, tag: int) -> None:
        self._settle("reject", self._delivery.receiver.reject, tag)

    def _settle(self, name: str, settle: Callable[[int], None], tag: int) -> None:
        what = _conventions.of_consuming(self._delivery, self._source, name, self._queue)
        operation, live = self._begin(what, SpanKind.CLIENT), self._delivery.live
        settle(tag)
        operation.end(None if live else Fault("the broker had taken the message back"))

    def _begin(self, what: Description, kind: SpanKind, *ambient: context.Context) -> _Operation:
        message, linked = self._delivery.message, (self._created, *ambient)
        return _Operation(self._tracer, what, message, self._via, kind, self._parent, linked)
