"""A handler within its dependencies, each made once for a message and before those that need it."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from moorline._errors import ConfigError
from moorline._handling.invocation import Invocation
from moorline._handling.middleware import is_async
from moorline._handling.signature import Signature
from moorline._threads.nesting import Step

Function = Callable[..., Any]
Next = Callable[[Invocation], Any]


def resolve(
    handler: Signature, overrides: Mapping[Function, Function]
) -> dict[Function, Signature]:
    """All that it needs, in order, each with what stands for it. Raises ``ConfigError``."""
    found: dict[Function, Signature] = {}

    def visit(signature: Signature, path: tuple[Function, ...]) -> None:
        for function in signature.dependencies.values():
            if function in path:
                names = (Signature(each, provides=True).name for each in (*path, function))
                raise ConfigError(
                    f"{handler.name} has a cycle of dependencies: {' -> '.join(names)}"
                )
            if function not in found:
                provider = Signature(overrides.get(function, function), provides=True)
                provider.check()
                visit(provider, (*path, function))
                found[function] = provider

    visit(handler, ())
    return found


def around(
    handler: Signature, providers: Mapping[Function, Signature], *, tells_start: bool
) -> Step[Invocation]:
    step = Step(partial(_tell_and_call if tells_start else _call, handler), handler.runs_on_loop)
    for function, provider in reversed(list(providers.items())):
        make = provider.function
        if not (inspect.isroutine(make) or isinstance(make, type | partial)):
            make = make.__call__  # type: ignore[operator]
        inner = inspect.unwrap(make)
        if inspect.isasyncgenfunction(inner):
            make = asynccontextmanager(make) if inspect.isasyncgenfunction(make) else make
            step = step.within(partial(_enter_async, function, provider, make), True)
        elif inspect.isgeneratorfunction(inner):
            make = contextmanager(make) if inspect.isgeneratorfunction(make) else make
            step = step.within(partial(_enter, function, provider, make), False)
        elif is_async(make) or is_async(inner):
            step = step.within(partial(_provide_async, function, provider), True)
        else:
            step = step.within(partial(_provide, function, provider), False)
    return step


def _supplies(signature: Signature, job: Invocation) -> dict[str, Any]:
    supplies = {name: job.provided[each] for name, each in signature.dependencies.items()}
    if signature.context_parameter is not None:
        supplies[signature.context_parameter] = job.context
    if signature.transaction_parameter is not None:
        supplies[signature.transaction_parameter] = job.provided[None]
    return supplies


def _call(handler: Signature, job: Invocation) -> Any:
    if job.overdue:
        raise job.overdue
    result = handler.function(**job.arguments, **_supplies(handler, job))
    if not handler.runs_on_loop and inspect.isawaitable(result):  # behind a plain decorator
        return job.bridge.on_loop(partial(_same, result))
    return result


def _tell_and_call(handler: Signature, job: Invocation) -> Any:
    job.on_start()
    return _call(handler, job)


def _same(value: Any) -> Any:
    return value


def _provide(function: Function, provider: Signature, next: Next, job: Invocation) -> Any:
    made = provider.function(**_supplies(provider, job))
    if isinstance(made, GeneratorType | AsyncGeneratorType):
        raise ConfigError(f"the dependency {provider.name} returns a generator: it must be one")
    if isinstance(made, CoroutineType):  # behind a lambda or a plain decorator
        made = job.bridge.on_loop(partial(_same, made))
    job.provided[function] = made
    return next(job)


async def _provide_async(
    function: Function, provider: Signature, next: Next, job: Invocation
) -> Any:
    job.provided[function] = await provider.function(**_supplies(provider, job))
    return await next(job)


def _enter(
    function: Function, provider: Signature, make: Function, next: Next, job: Invocation
) -> Any:
    with make(**_supplies(provider, job)) as job.provided[function]:
        try:
            return next(job)
        except BaseException as error:
            failure = error
            raise
    raise failure  # a dependency that swallows it must not make a success of it


async def _enter_async(
    function: Function, provider: Signature, make: Function, next: Next, job: Invocation
) -> Any:
    async with make(**_supplies(provider, job)) as job.provided[function]:
        try:
            return await next(job)
        except BaseException as error:
            failure = error
            raise
    raise failure
