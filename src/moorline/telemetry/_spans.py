"""Spans by OpenTelemetry's conventions for messaging and for RabbitMQ."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from opentelemetry import context, propagate, trace
from opentelemetry.trace import Span, SpanKind, StatusCode

from moorline._broker import hooks
from moorline._core import header
from moorline._handling.acknowledger import routing_key_of
from moorline._transport.interface import Message


def enable_tracing(provider: trace.TracerProvider | None = None, system: str = "rabbitmq") -> None:
    """For every bus, outbox and link in this process. ``system`` is the spans' messaging.system."""
    hooks.tracer = _Tracer(trace.get_tracer("moorline", tracer_provider=provider), system)


def disable_tracing() -> None:
    hooks.tracer = None


class Instrumentor:
    """How ``opentelemetry-instrument`` switches tracing on."""

    def instrument(self, tracer_provider: trace.TracerProvider | None = None, **_: object) -> None:
        enable_tracing(tracer_provider)


class _Tracer:
    def __init__(self, tracer: trace.Tracer, system: str) -> None:
        self._tracer = tracer
        self._system = system

    @contextmanager
    def sending(
        self, message: Message, operation: str, method: str | None = None
    ) -> Iterator[None]:
        kind = SpanKind.CLIENT if operation == "call" else SpanKind.PRODUCER
        more = {} if method is None else {"rpc.method": method}
        with _current(self._start(message, operation, _destination(message), kind, None, more)):
            message.headers = dict(message.headers or ())
            propagate.inject(message.headers)
            yield

    def passing_on(self, message: Message) -> Callable[[BaseException | None], None]:
        parent = _context_of(message)
        span = self._start(message, "send", _destination(message), SpanKind.CLIENT, parent, {})

        def end(error: BaseException | None) -> None:
            if error is not None:
                _mark(span, error)
            span.end()

        return end

    @contextmanager
    def processing(self, message: Message, queue: str, name: str) -> Iterator[None]:
        more = {
            "messaging.destination.subscription.name": queue,
            "moorline.handler": name,
            "moorline.attempt": header.number(message.headers, header.ATTEMPT) or 1,
        }
        token = context.attach(parent := _context_of(message))  # which has its baggage too
        try:
            with _current(self._start(message, "process", queue, SpanKind.CONSUMER, parent, more)):
                yield
        finally:
            context.detach(token)

    def failed(self, error: BaseException) -> None:
        _mark(trace.get_current_span(), error)

    def _start(
        self,
        message: Message,
        operation: str,
        target: str,
        kind: SpanKind,
        parent: context.Context | None,
        more: dict[str, Any],
    ) -> Span:
        attributes = {
            "messaging.system": self._system,
            "messaging.operation.name": operation,
            "messaging.operation.type": operation if operation in ("create", "process") else "send",
            "messaging.destination.name": _destination(message),
            "messaging.rabbitmq.destination.routing_key": routing_key_of(message),
            "messaging.message.id": message.message_id,
            "messaging.message.body.size": len(message.body),
            **more,
        }
        given = {name: value for name, value in attributes.items() if value not in (None, "")}
        return self._tracer.start_span(f"{operation} {target}", parent, kind, given)


@contextmanager
def _current(span: Span) -> Iterator[None]:
    with trace.use_span(span, True, record_exception=False, set_status_on_exception=False):
        try:
            yield
        except Exception as error:
            _mark(span, error)
            raise


def _mark(span: Span, error: BaseException) -> None:
    span.set_attribute("error.type", type(error).__qualname__)
    span.set_status(StatusCode.ERROR)
    span.record_exception(error)


def _destination(message: Message) -> str:
    exchange = message.exchange or header.text(message.headers, header.EXCHANGE)
    return ":".join(filter(None, (exchange, routing_key_of(message))))


def _context_of(message: Message) -> context.Context:
    texts = {k: v for k, v in (message.headers or {}).items() if isinstance(v, str)}
    return propagate.extract(texts, context.Context())
