"""Spans, and the context that travels in a message's headers."""

import re
from collections.abc import Iterable

from opentelemetry import context, propagate, trace
from opentelemetry.trace import Span, SpanKind, StatusCode

from moorline._core import failures
from moorline._transport.interface import Message
from moorline.telemetry._conventions import SCHEMA, Attributes, Description

_PASSWORD = re.compile(r"(://[^\s/:@]*:)[^\s/]*@")


class Spans:
    def __init__(self, provider: trace.TracerProvider | None, system: str, body_size: bool) -> None:
        self._tracer = trace.get_tracer("moorline", tracer_provider=provider, schema_url=SCHEMA)
        self._system = system
        self._body_size = body_size

    def start(
        self,
        what: Description,
        message: Message | None,  # a batch has none
        kind: SpanKind,
        parent: context.Context | None,
        linked: Iterable[context.Context],
        server: Attributes,
    ) -> Span:
        attributes = what.common(self._system) | what.of_span | server
        if self._body_size and message is not None:
            attributes["messaging.message.body.size"] = len(message.body)
        given = {name: value for name, value in attributes.items() if value not in (None, "")}
        links = [trace.Link(_span_context(each)) for each in linked if has_span(each)]
        name = f"{what.operation} {what.target}".rstrip()
        return self._tracer.start_span(name, parent, kind, given, links)


def mark_failed(span: Span, error: BaseException) -> None:
    text = _redacted(failures.message_of(error))
    span.set_status(StatusCode.ERROR, text or None)
    kind = type(error)
    module = "" if kind.__module__ == "builtins" else f"{kind.__module__}."
    details = {
        "exception.type": module + kind.__qualname__,
        "exception.message": text,
        "exception.stacktrace": _redacted(failures.traceback_of(error)),
    }
    span.add_event("exception", details)


def creation_context(message: Message) -> context.Context:
    """With its baggage too. It is empty if the message has none."""
    texts = {k: v for k, v in (message.headers or {}).items() if isinstance(v, str)}
    return propagate.extract(texts, context.Context())


def inject(message: Message) -> None:
    message.headers = dict(message.headers or ())
    propagate.inject(message.headers)


def has_span(within: context.Context) -> bool:
    return _span_context(within).is_valid


def _span_context(within: context.Context) -> trace.SpanContext:
    return trace.get_current_span(within).get_span_context()


def _redacted(text: str) -> str:
    """An application's error may quote the URL of its database."""
    return _PASSWORD.sub(r"\1***@", text)
