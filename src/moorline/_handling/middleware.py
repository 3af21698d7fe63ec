"""Users' functions around a handler or a send."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import CoroutineType
from typing import Any, Protocol, TypeVar

from moorline._errors import ConfigError
from moorline._threads.nesting import Bridged, Step


class Call(Bridged, Protocol):
    @property
    def subject(self) -> object:
        """What a middleware is shown."""


C = TypeVar("C", bound=Call)


@dataclass(frozen=True, slots=True)
class Middleware:
    function: Callable[..., Any]
    is_async: bool

    @classmethod
    def of(cls, function: Callable[..., Any], subject: str) -> "Middleware":
        try:
            inspect.signature(function).bind(None, None)
        except TypeError:
            raise ConfigError(f"a middleware is a function of ({subject}, call_next)") from None
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ConfigError("a middleware returns what call_next() gives, and does not yield")
        return cls(function, is_async(function))


def is_async(function: Callable[..., Any]) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def around(
    inner: Step[C], middleware: Sequence[Middleware], *, may_repeat: bool = False
) -> Step[C]:
    """The first is the outermost."""
    for each in reversed(middleware):
        stage = _await if each.is_async else _call
        inner = inner.within(partial(stage, each.function, may_repeat), each.is_async)
    return inner


def _once() -> ConfigError:
    return ConfigError("call_next() can be called once, and only until its middleware returns")


def _finished(result: object) -> object:
    if isinstance(result, CoroutineType | asyncio.Future):
        result.close() if isinstance(result, CoroutineType) else result.cancel()
        raise ConfigError("a middleware returned something to await: it lacks an await or an async")
    return result


async def _await(
    function: Callable[..., Awaitable[Any]], may_repeat: bool, next: Callable[[C], Any], call: C
) -> Any:
    may_call = True

    async def call_next() -> Any:
        nonlocal may_call
        if not may_call:
            raise _once()
        may_call = may_repeat
        return await next(call)

    try:
        return _finished(await function(call.subject, call_next))
    finally:
        may_call = False


def _call(function: Callable[..., Any], may_repeat: bool, next: Callable[[C], Any], call: C) -> Any:
    may_call = True

    def call_next() -> Any:
        nonlocal may_call
        if not may_call:
            raise _once()
        may_call = may_repeat
        return next(call)

    try:
        return _finished(function(call.subject, call_next))
    finally:
        may_call = False
