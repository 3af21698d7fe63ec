"""What runs for a message once it is to run: middleware, dependencies, and then the handler."""

from collections.abc import Callable
from functools import partial
from typing import Any

from moorline._errors import ConfigError
from moorline._handling import dependencies, middleware
from moorline._handling.invocation import Invocation
from moorline._handling.service import Service
from moorline._handling.signature import BatchSignature, Signature
from moorline._threads.nesting import Step


class Recovered(Exception):
    """A middleware made a result of a failure. This rolls a transaction back, or splits a batch."""

    def __init__(self, result: object) -> None:
        self.result = result


class Chain:
    """Raises ``ConfigError`` now, where the first message would have."""

    def __init__(self, service: Service, handler: Signature, timeout: float | None) -> None:
        handler.check()
        self.timeout = timeout
        self._service, self._handler = service, handler
        signatures = handler, *dependencies.resolve(handler, {}).values()
        takers = [each for each in signatures if each.transaction_parameter is not None]
        #: The first that takes the inbox's transaction, which says what kind it is.
        self.transaction = next(iter(takers), None)
        if any(each.transaction_is_async != handler.runs_on_loop for each in takers):
            raise ConfigError(
                f"{handler.name}: async handlers take an AsyncConnection, plain ones a Connection"
            )
        if len({each.transaction_is_djangos for each in takers}) > 1:
            raise ConfigError(f"{handler.name} takes both Django's connection and SQLAlchemy's")
        self._has_rate = any(
            h.limits.rate for h in service.event_handlers if h.signature is handler
        )
        #: Whether the handler can just be called with its arguments.
        self.is_bare = not (service.middlewares or handler.is_supplied or timeout or self._has_rate)
        self._compose()

    def step(self) -> Step[Invocation]:
        if self._overrides is not self._service.overrides:
            try:
                self._compose()
            except ConfigError as error:  # a test's mistake, which is to fail the message
                return Step(partial(_raise, error), self._step.is_async)
        return self._step

    def in_transaction(self, job: Invocation, db: object) -> Any:
        """A function of the transaction's kind, and so of the handler's."""
        job.provided[None], job.has_failed = db, False
        return self.step().called_from(self._handler.runs_on_loop)(job)

    def _compose(self) -> None:
        service, handler = self._service, self._handler
        providers = dependencies.resolve(handler, service.overrides)
        self.wants_context = bool(service.middlewares) or any(
            each.context_parameter for each in (handler, *providers.values())
        )
        step = dependencies.around(handler, providers, tells_start=self._has_rate)
        if service.middlewares and (self.transaction or isinstance(handler, BatchSignature)):
            step = step.within(_note_async if step.is_async else _note, step.is_async)
            step = middleware.around(step, service.middlewares)
            step = step.within(_undo_async if step.is_async else _undo, step.is_async)
        else:
            step = middleware.around(step, service.middlewares)
        self._step, self._overrides = step, service.overrides


def _raise(error: Exception, job: Invocation) -> None:
    raise error


def _note(next: Callable[[Invocation], Any], job: Invocation) -> Any:
    job.has_failed = True
    result, job.has_failed = next(job), False
    return result


async def _note_async(next: Callable[[Invocation], Any], job: Invocation) -> Any:
    job.has_failed = True
    result, job.has_failed = await next(job), False
    return result


def _undo(next: Callable[[Invocation], Any], job: Invocation) -> Any:
    return _kept(next(job), job)


async def _undo_async(next: Callable[[Invocation], Any], job: Invocation) -> Any:
    return _kept(await next(job), job)


def _kept(result: object, job: Invocation) -> object:
    if job.has_failed:
        raise Recovered(result)
    return result
