"""Which method a request is for, and whether its arguments and result fit."""

import logging
from contextlib import suppress
from functools import partial
from typing import Any

from moorline import _json
from moorline._core import failures, versions
from moorline._errors import (
    InvalidArguments,
    InvalidResult,
    NoSuchMethod,
    NotSent,
    OutcomeUnknown,
    RemoteError,
    UnsupportedVersion,
)
from moorline._handling.methods import Method
from moorline._handling.pipeline import TimeLimit
from moorline._handling.service import Service
from moorline._rpc import declared
from moorline._rpc.wire import Request, failure_body, outcome_unknown, refusal, reread, result_body

log = logging.getLogger("moorline")


def check_results(service: Service) -> None:
    """Raises ``ConfigError`` now, where the first request would have."""
    for method in _methods(service):
        _ = method.signature.result_converter, method.signature.result_projector
        declared.check(method.raises)


def find(service: Service, request: Request) -> Method:
    for method in service.methods.get(request.method, ()):
        if _serves(method, request):
            return method
    if offered := sorted({each.name for each in _methods(service) if _serves(each, request)}):
        text = f"{service.name} has no method {request.method!r}; it has {', '.join(offered)}"
        raise refusal(NoSuchMethod, failures.clip(text))
    served = sorted({_label(each.version, each.namespace) for each in _methods(service)})
    raise refusal(
        UnsupportedVersion,
        f"{service.name} does not serve {_label(request.version, request.namespace)}; "
        f"it serves {', '.join(served)}",
    )


def bind(method: Method, request: Request) -> dict[str, Any]:
    try:
        return method.signature.bind(request.arguments, partial(reread, request.fields, "args"))
    except _json.Malformed as error:
        raise refusal(InvalidArguments, failures.clip(f"{method.name}: {error}")) from None


def reply_with(method: Method, call_id: str, result: object, max_size: int) -> bytes:
    """The reply that carries ``result``, or says why none can."""
    convert, project = method.signature.result_converter, method.signature.result_projector
    try:
        data = _json.encode(result if project is None else project(result))
        if convert is not _json.unchecked:
            arrives = convert(result if type(result) in _json.SCALARS else _json.decode(data))
            if arrives is not result and type(result) in (str, bytes):
                _json.check_text(method.signature.annotation("return"), result)
        return _json.check_size(result_body(call_id, data), max_size)
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # the method has run, so even a serializer's exit is answered
        known = isinstance(error, NotSent | _json.Malformed)
        unfit = bad_result(method.name, error if known else failures.summary_of(error))
        log.error("%s", unfit.message)
        return failure_body(call_id, unfit)


def bad_result(method: str, error: object) -> RemoteError:
    return refusal(
        InvalidResult, failures.clip(f"{method} ran, but its result is unusable: {error}")
    )


def failure(method: Method, error: BaseException, is_call: bool) -> RemoteError:
    """What its caller, or its dead letter, is told of a method's exception."""
    described = remote(error)
    if is_call and (doubt := doubt_in(error, deep=not isinstance(error, method.raises))):
        return outcome_unknown(f"in {method.name}: {failures.message_of(doubt)}")
    try:
        if (fields := declared.describe(error, method.raises)) is not None:
            described._fields[declared.KEY] = fields
    except NotSent as unfit:
        log.error("%s cannot reach the caller as itself: %s", type(error).__name__, unfit)
    return described


def doubt_in(error: BaseException, deep: bool = False) -> BaseException | None:
    """What leaves it unknown how far the method got, or how far its own calls did.

    ``deep`` also looks at what was being handled when it was raised, as in a failed clean-up.
    """
    pending, seen = [error], set()
    while pending:
        if isinstance(each := pending.pop(), OutcomeUnknown | TimeLimit):
            return each
        if id(each) not in seen:
            seen.add(id(each))
            pending += each.exceptions if isinstance(each, BaseExceptionGroup) else ()
            if deep and each.__context__ and not each.__suppress_context__:
                pending.append(each.__context__)
    return None


def remote(error: BaseException) -> RemoteError:
    kind, message = type(error), failures.message_of(error)
    described = RemoteError(kind.__name__, message, kind.__module__, failures.traceback_of(error))
    if isinstance(error, UnicodeError):  # its args hold the whole text, which its message does not
        return described
    with suppress(Exception, SystemExit):  # then its message stands in for them
        parts = {"args": error.args, "kwargs": getattr(error, "kwargs", {})}
        described._fields = _json.decode(_json.check_size(_json.encode(parts), 10_000))
    return described


def _methods(service: Service) -> list[Method]:
    return [method for same_name in service.methods.values() for method in same_name]


def _serves(method: Method, request: Request) -> bool:
    implemented = method.version or versions.DEFAULT
    return method.namespace == request.namespace and versions.serves(implemented, request.version)


def _label(version: str | None, namespace: str | None) -> str:
    return f"version {version!r}" + ("" if namespace is None else f" in namespace {namespace!r}")
