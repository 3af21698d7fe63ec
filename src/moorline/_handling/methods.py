"""Methods, and how a call by function finds the one that its function stands for."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from types import MethodType
from typing import Any

from moorline._core import versions
from moorline._errors import ConfigError
from moorline._handling.retry import Retry
from moorline._handling.signature import Signature

_REGISTRATIONS = "__moorline_methods__"


@dataclass(frozen=True, slots=True)
class Method:
    name: str
    signature: Signature
    idempotent: bool = False
    version: str | None = None
    namespace: str | None = None
    raises: tuple[type[Exception], ...] = ()
    timeout: float | None = None
    retry: Retry | None = None  # of casts

    @property
    def variant(self) -> tuple[str | None, int]:
        """What tells it from a service's other methods of its name."""
        return self.namespace, versions.major(self.version or versions.DEFAULT)


@dataclass(frozen=True, slots=True)
class _Registration:
    service: str | None  # a stub has none
    instance: int  # the id of what a bound method is bound to
    method: Method


def describe(
    function: Callable[..., Any],
    service: str | None = None,
    version: str | None = None,
    namespace: str | None = None,
) -> Method:
    """The method that a function stands for, to such a client. An undecorated stub will do."""
    found: tuple[_Registration, ...] = getattr(function, _REGISTRATIONS, ())
    if len(found) == 1:
        return found[0].method
    if not found:
        return remember(function, None, Method(name_of(function), Signature(function)))
    instance = id(getattr(function, "__self__", None))

    def fit(each: _Registration) -> tuple[bool, ...]:
        return (
            each.service == service,
            namespace in (None, each.method.namespace),
            version is None or versions.serves(each.method.version or versions.DEFAULT, version),
            each.instance == instance,
        )

    return max(reversed(found), key=fit).method


def stub(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Have ``function`` stand for the method of that name, which need not be an identifier."""
    remember(function, None, Method(name, Signature(function)))
    return function


def remember(function: Callable[..., Any], service: str | None, method: Method) -> Method:
    """Keep a method with its function, where a call by function finds it."""
    holder, instance = function, id(getattr(function, "__self__", None))
    if isinstance(function, MethodType):  # each is a new object, and its instance must not be kept
        holder = function.__func__
        method = replace(method, signature=Signature(MethodType(holder, object())))
    same = service, method.name, method.variant
    kept = (
        each
        for each in getattr(holder, _REGISTRATIONS, ())
        if each.service is not None
        and (each.service, each.method.name, each.method.variant) != same
    )
    with suppress(AttributeError, TypeError):  # it takes no attributes
        setattr(holder, _REGISTRATIONS, (*kept, _Registration(service, instance, method)))
    return method


def name_of(function: object) -> str:
    if not callable(function):
        raise ConfigError(f"{function!r} is not a function. Pass options by keyword")
    name: str = getattr(function, "__name__", "")
    if not name.isidentifier():
        raise ConfigError(f"{function!r} has no name of its own: give it one with name=")
    return name
